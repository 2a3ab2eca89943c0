//! How many idle ports each node should keep: what it wishes for, and its part of what the cluster can afford.

use std::{collections::BTreeSet, time::Duration};

use kuryr_config::Config;
use kuryr_proto::Node;
use kuryr_records::{
    LARGEST_POOL, POOL_SIZE_ANNOTATION,
    ledger::{Port, State},
};

#[derive(Clone, Debug)]
pub struct Limits {
    pub min: u32,
    /// 0 if stocking is off.
    pub max: u32,
    pub batch: u32,
    pub budget: u32,
    pub expiry: Duration,
}

impl Limits {
    pub fn new(config: &Config) -> Self {
        let pool = &config.vif_pool;
        let max = pool.ports_pool_max.unwrap_or(LARGEST_POOL).min(LARGEST_POOL);
        Self {
            min: pool.ports_pool_min,
            max: if config.kubernetes.stocking { max } else { 0 },
            batch: pool.ports_pool_batch,
            budget: pool.ports_pool_idle_budget,
            expiry: pool.ports_pool_idle_expiry,
        }
    }
}

/// What one node asks for, in idle ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// Below this, refill.
    pub low: u32,
    /// Up to this, ports do not expire. It leaves room for a whole refill, or the two would take turns.
    pub resting: u32,
    pub ceiling: u32,
}

impl Demand {
    /// `expected` is the node's share of the pods that are not scheduled yet.
    pub fn of(limits: &Limits, node: &Node, expected: u32) -> Self {
        let fixed = |size| Self { low: size, resting: size, ceiling: size };
        let demand = match pinned_size(node) {
            Ok(Some(size)) if limits.max > 0 => fixed(size),
            _ if node.cordoned => fixed(0),
            _ => {
                let low = limits.min.max(expected).min(limits.max);
                let resting = if low == 0 { 0 } else { low.saturating_add(limits.batch) };
                Self { low, resting, ceiling: limits.max }
            }
        };
        // A node that is down keeps what it has, and could not plug more.
        if node.ready { demand } else { Self { low: 0, ..demand } }
    }

    /// The stock that the node would have after the refill that is due, if one is.
    pub fn wish(&self, spare: u32, batch: u32) -> u32 {
        let refill = if spare < self.low { batch.max(self.low - spare) } else { 0 };
        spare.saturating_add(refill).min(self.ceiling)
    }
}

/// The size that an operator has set for the node's stock.
pub fn pinned_size(node: &Node) -> Result<Option<u32>, String> {
    match node.pool_size.trim().parse() {
        _ if node.pool_size.is_empty() => Ok(None),
        Ok(size) if size <= LARGEST_POOL => Ok(Some(size)),
        _ => Err(format!(
            "{POOL_SIZE_ANNOTATION} is {:?}; expected a number from 0 to {LARGEST_POOL}",
            node.pool_size
        )),
    }
}

/// The ports that are idle or soon will be. `members` wait for lb, which may be down.
pub fn spare(ports: &[Port], members: &BTreeSet<String>) -> u32 {
    let ports = ports.iter().filter(|port| !members.contains(&port.id));
    ports.filter(|port| matches!(port.state, State::Idle | State::Changing | State::Cooling)).count() as u32
}

/// The cluster's answer to one node's wish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// The node's share of the unscheduled pods.
    pub expected: u32,
    pub wish: u32,
    /// Less than the wish if the budget is short; the node then gives up what it has beyond this.
    pub granted: u32,
    /// False until the room in the quota and the subnet is known.
    pub may_grow: bool,
}

/// Grants small wishes whole, and splits the rest evenly among the larger ones.
pub fn share_out(mut budget: u32, wishes: &[u32]) -> Vec<u32> {
    let mut order: Vec<_> = (0..wishes.len()).collect();
    order.sort_by_key(|node| wishes[*node]);
    let mut level = u32::MAX;
    for (done, node) in order.into_iter().enumerate() {
        let left = (wishes.len() - done) as u32;
        if wishes[node] > budget / left {
            (level, budget) = (budget / left, budget % left);
            break;
        }
        budget -= wishes[node];
    }
    // The odd ports go by position, not by wish, so that they do not move from node to node.
    let grant = |wish: &u32| {
        let odd = u32::from(*wish > level && budget > 0);
        budget -= odd;
        (*wish).min(level) + odd
    };
    wishes.iter().map(grant).collect()
}

/// How many ports the cluster may have in all before stock must give way, given that it has `ours` of the
/// `used`. The last tenth of a quota or a subnet is left to pods and to the project's other users.
pub fn capacity(limit: u64, used: u64, ours: u64) -> u64 {
    (limit - limit.div_ceil(10)).saturating_sub(used.saturating_sub(ours))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const LIMITS: Limits = Limits { min: 5, max: 30, batch: 10, budget: 100, expiry: Duration::ZERO };

    #[test]
    fn min_max_and_batch_mean_what_they_did_in_the_original() {
        let node = Node { ready: true, ..Default::default() };
        let wish = |limits: Limits, spare| Demand::of(&limits, &node, 0).wish(spare, limits.batch);
        assert_eq!([0, 4, 5, 29, 31].map(|spare| wish(LIMITS, spare)), [10, 14, 5, 29, 30]);
        assert_eq!(wish(Limits { min: 25, ..LIMITS }, 2), 25);
        assert_eq!(wish(Limits { max: 7, ..LIMITS }, 4), 7);
        assert_eq!(wish(Limits { max: 0, ..LIMITS }, 4), 0);
    }

    #[test]
    fn a_node_s_state_and_the_pods_to_come_shape_its_wish() {
        let wish = |ready, cordoned, size: &str, expected| {
            Demand::of(
                &LIMITS,
                &Node { ready, cordoned, pool_size: size.into(), ..Default::default() },
                expected,
            )
            .wish(3, 10)
        };
        assert_eq!(wish(true, false, "", 20), 20);
        assert_eq!(wish(true, true, "", 20), 0);
        assert_eq!(wish(false, false, "", 20), 3);
        assert_eq!(wish(true, false, "50", 0), 50);
        assert_eq!(wish(true, false, "4", 20), 4);
        assert_eq!(wish(true, false, "many", 0), 13);
    }

    #[test]
    fn stock_leaves_a_tenth_free() {
        assert_eq!(capacity(500, 120, 20), 350);
        assert_eq!(capacity(10, 10, 0), 0);
        assert_eq!(capacity(0, 3, 3), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_budget_is_used_up_fairly_and_never_passed(
            budget in 0..200u32,
            wishes in prop::collection::vec(0..40u32, 0..12),
        ) {
            let grants = share_out(budget, &wishes);
            prop_assert_eq!(grants.iter().sum::<u32>(), budget.min(wishes.iter().sum()));
            for (grant, wish) in grants.iter().zip(&wishes) {
                prop_assert!(grant == wish || (grant < wish && grants.iter().all(|other| *other <= grant + 1)));
            }
        }
    }
}
