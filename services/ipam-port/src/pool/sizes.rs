//! How many idle ports each node should keep: its pools' desired sizes, and its part of what the cluster can afford.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use kuryr_config::VifDriver;
use kuryr_proto::{Node, pod::Life};
use kuryr_records::{
    LARGEST_POOL, POOL_SIZE_ANNOTATION,
    ledger::{Port, State},
};

use crate::{
    index::NodeEntry,
    model::{
        class::Class,
        driver,
        settings::{PoolLimits, Settings},
    },
};

/// One node's share of the pods of a class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forecast {
    /// Of those that are not scheduled yet.
    pub expected: u32,
    /// Of those that have started lately, anywhere.
    pub trend: u32,
    /// Some of those are still starting, or waiting for their groups, and refills would slow that down.
    pub unsettled: bool,
}

pub type Forecasts = BTreeMap<Arc<Class>, Forecast>;

/// What speaks for a pool of a class on a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signs {
    /// It is the class that every node has a pool of.
    pub common: bool,
    /// The node's pods of the class, and those of them that have started lately.
    pub live: u32,
    pub recent: u32,
    pub forecast: Forecast,
}

/// What one node asks for in one class, in idle ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// Below this, refill.
    pub low: u32,
    pub batch: u32,
    /// Up to this, ports do not expire. It leaves room for a whole refill, or the two would take turns.
    pub resting: u32,
    pub ceiling: u32,
}

impl Demand {
    pub fn of(limits: &PoolLimits, node: &Node, signs: Signs) -> Self {
        let Signs { common, live, recent, forecast } = signs;
        let fixed = |size| Self { low: size, batch: limits.batch, resting: size, ceiling: size };
        let demand = match pinned_size(node) {
            Ok(Some(size)) if limits.max > 0 => fixed(if common || live > 0 { size } else { 0 }),
            _ if node.cordoned => fixed(0),
            _ => {
                // A full minimum for each node, namespace and group set is what ran the original out of ports.
                let earned = if common { limits.min } else { (live.min(1) + recent).max(forecast.trend) };
                let low = earned.min(limits.min).max(forecast.expected).min(limits.max);
                let batch = if common { limits.batch } else { limits.batch.min(low) };
                let resting = if low == 0 { 0 } else { low.saturating_add(batch) };
                Self { low, batch, resting, ceiling: limits.max }
            }
        };
        // A node that is down keeps what it has, and could not plug more.
        if node.ready { demand } else { Self { low: 0, ..demand } }
    }

    /// The size that the pool would have after the refill that is due, if one is.
    pub fn desired_size(&self, spare: u32) -> u32 {
        let refill = if spare < self.low { self.batch.max(self.low - spare) } else { 0 };
        spare.saturating_add(refill).min(self.ceiling)
    }
}

/// One node's pool of one class.
#[derive(Clone, Debug, Default)]
pub struct Pool {
    pub demand: Demand,
    /// It is the common class, or the node has pods of it.
    pub is_in_use: bool,
    /// The positions in the ledger of the ports that are idle or soon will be.
    pub ports: Vec<usize>,
}

impl Pool {
    pub fn spare(&self) -> u32 {
        self.ports.len() as u32
    }

    pub fn desired_size(&self) -> u32 {
        self.demand.desired_size(self.spare())
    }

    pub fn is_wanted(&self) -> bool {
        self.demand.resting > 0
    }
}

pub type Pools = BTreeMap<Arc<Class>, Pool>;

/// What is the same for the pools of every node.
#[derive(Clone, Copy)]
pub struct Sizing<'a> {
    pub settings: &'a Settings,
    pub open: &'a BTreeSet<String>,
    pub forecasts: &'a Forecasts,
    pub now: Timestamp,
}

impl Sizing<'_> {
    /// The class that a held port speaks for, and whether its pod has started lately.
    pub fn sign_of<'a>(&self, entry: &'a NodeEntry, port: &Port) -> Option<(&'a Arc<Class>, bool)> {
        let (_, desired) =
            entry.holder_of(port).filter(|(pod, _)| pod.life() == Life::Live && !port.bespoke)?;
        let class = desired.pool_classes.iter().find(|class| class.can_take(port))?;
        Some((class, self.now < port.since + self.settings.limits.expiry))
    }

    /// `awaited` ports wait for another service, which may be down, so they are in no pool.
    pub fn pools(&self, node: &Node, entry: &NodeEntry, ports: &[Port], awaited: &BTreeSet<String>) -> Pools {
        let mut signs = BTreeMap::<_, Signs>::new();
        if let Some(class) = &self.settings.common {
            signs.entry(class).or_default().common = true;
        }
        for (class, forecast) in self.forecasts {
            signs.entry(class).or_default().forecast = *forecast;
        }
        // Pods share their classes, and comparing one takes longer than sorting all by address.
        let mut held = Vec::from_iter(ports.iter().filter_map(|port| self.sign_of(entry, port)));
        held.sort_unstable_by_key(|(class, _)| Arc::as_ptr(class));
        for alike in held.chunk_by(|a, b| Arc::ptr_eq(a.0, b.0)) {
            let signs = signs.entry(alike[0].0).or_default();
            signs.live += alike.len() as u32;
            signs.recent += alike.iter().filter(|(_, recent)| *recent).count() as u32;
        }
        let pooled = self.pooled_driver(node).is_some();
        signs.retain(|class, _| pooled && class.subnets.is_subset(self.open));
        let pool = |signs: Signs| Pool {
            demand: Demand::of(&self.settings.limits, node, signs),
            is_in_use: signs.common || signs.live > 0,
            ports: Vec::new(),
        };
        let mut pools: BTreeMap<_, _> =
            signs.into_iter().map(|(class, signs)| (class.clone(), pool(signs))).collect();
        for (at, port) in ports.iter().enumerate() {
            let spare = matches!(port.state, State::Idle | State::Changing | State::Cooling);
            if spare && self.can_pool(node, port) && !awaited.contains(&port.id) {
                match pools.iter_mut().find(|(class, _)| class.has(port)) {
                    Some((_, known)) => known.ports.push(at),
                    None => {
                        drop(pools.insert(
                            Class::of(port).into(),
                            Pool { ports: vec![at], ..pool(Signs::default()) },
                        ))
                    }
                }
            }
        }
        pools
    }

    fn pooled_driver(&self, node: &Node) -> Option<VifDriver> {
        let driver = driver::of_node(node, self.settings.default_driver).ok();
        driver.filter(|driver| self.settings.pooled_drivers.contains(driver))
    }

    pub fn can_pool(&self, node: &Node, port: &Port) -> bool {
        let open = port.addresses.iter().any(|address| self.open.contains(&address.subnet));
        open && !port.bespoke
            && port.keep.is_none()
            && self.pooled_driver(node) == Some(driver::of_port(port))
    }
}

/// The size that an operator has set for the node's pool.
pub fn pinned_size(node: &Node) -> Result<Option<u32>, String> {
    let text = &node.pool_size;
    match text.trim().parse() {
        _ if text.is_empty() => Ok(None),
        Ok(size) if size <= LARGEST_POOL => Ok(Some(size)),
        _ => Err(format!("{POOL_SIZE_ANNOTATION} is {text:?}; expected a number from 0 to {LARGEST_POOL}")),
    }
}

/// The cluster's answer to one node's desired size for one class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub desired_size: u32,
    /// Less than desired if the budget is short; the node then gives up what it has beyond this.
    pub granted: u32,
    /// False until the room in the quota and the subnet is known.
    pub may_grow: bool,
}

/// Those of one node. Every node has these, and few classes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grants(pub Vec<(Arc<Class>, Grant)>);

impl Grants {
    pub fn get(&self, class: &Arc<Class>) -> Option<Grant> {
        self.0.iter().find(|(other, _)| other == class).map(|(_, grant)| *grant)
    }
}

/// Grants small sizes whole, and splits the rest evenly among the larger ones.
pub fn share_out(mut budget: u32, desired_sizes: &[u32]) -> Vec<u32> {
    let mut order: Vec<_> = (0..desired_sizes.len()).collect();
    order.sort_by_key(|node| desired_sizes[*node]);
    let mut level = u32::MAX;
    for (done, node) in order.into_iter().enumerate() {
        let left = (desired_sizes.len() - done) as u32;
        if desired_sizes[node] > budget / left {
            (level, budget) = (budget / left, budget % left);
            break;
        }
        budget -= desired_sizes[node];
    }
    // The odd ports go by position, not by size, so that they do not move from node to node.
    let grant = |desired_size: &u32| {
        let odd = u32::from(*desired_size > level && budget > 0);
        budget -= odd;
        (*desired_size).min(level) + odd
    };
    desired_sizes.iter().map(grant).collect()
}

/// How many ports the cluster may have in all before pools must give way, given that it has `ours` of the
/// `used`. The last tenth of a quota or a subnet is left to pods and to the project's other users.
pub fn capacity(limit: u64, used: u64, ours: u64) -> u64 {
    (limit - limit.div_ceil(10)).saturating_sub(used.saturating_sub(ours))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const LIMITS: PoolLimits = PoolLimits { min: 5, max: 30, batch: 10, budget: 100, expiry: Duration::ZERO };

    fn common(expected: u32) -> Signs {
        Signs { common: true, forecast: Forecast { expected, ..Forecast::default() }, ..Signs::default() }
    }

    #[test]
    fn any_other_class_earns_its_pool_by_use() {
        let node = Node { ready: true, ..Default::default() };
        let desired_size = |live, recent, trend| {
            let signs =
                Signs { common: false, live, recent, forecast: Forecast { trend, ..Forecast::default() } };
            Demand::of(&LIMITS, &node, signs).desired_size(0)
        };
        assert_eq!(
            [
                desired_size(0, 0, 0),
                desired_size(9, 0, 0),
                desired_size(1, 1, 0),
                desired_size(9, 9, 0),
                desired_size(0, 0, 3)
            ],
            [0, 1, 2, 5, 3]
        );
    }

    #[test]
    fn min_max_and_batch_mean_what_they_did_in_the_original() {
        let node = Node { ready: true, ..Default::default() };
        let desired_size =
            |limits: PoolLimits, spare| Demand::of(&limits, &node, common(0)).desired_size(spare);
        assert_eq!([0, 4, 5, 29, 31].map(|spare| desired_size(LIMITS, spare)), [10, 14, 5, 29, 30]);
        assert_eq!(desired_size(PoolLimits { min: 25, ..LIMITS }, 2), 25);
        assert_eq!(desired_size(PoolLimits { max: 7, ..LIMITS }, 4), 7);
        assert_eq!(desired_size(PoolLimits { max: 0, ..LIMITS }, 4), 0);
    }

    #[test]
    fn a_node_s_state_and_the_pods_to_come_shape_its_desired_size() {
        let desired_size = |ready, cordoned, size: &str, expected| {
            Demand::of(
                &LIMITS,
                &Node { ready, cordoned, pool_size: size.into(), ..Default::default() },
                common(expected),
            )
            .desired_size(3)
        };
        assert_eq!(desired_size(true, false, "", 20), 20);
        assert_eq!(desired_size(true, true, "", 20), 0);
        assert_eq!(desired_size(false, false, "", 20), 3);
        assert_eq!(desired_size(true, false, "50", 0), 50);
        assert_eq!(desired_size(true, false, "4", 20), 4);
        assert_eq!(desired_size(true, false, "many", 0), 13);
    }

    #[test]
    fn pools_leave_a_tenth_free() {
        assert_eq!(capacity(500, 120, 20), 350);
        assert_eq!(capacity(10, 10, 0), 0);
        assert_eq!(capacity(0, 3, 3), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_budget_is_used_up_fairly_and_never_passed(
            budget in 0..200u32,
            desired_sizes in prop::collection::vec(0..40u32, 0..12),
        ) {
            let grants = share_out(budget, &desired_sizes);
            prop_assert_eq!(grants.iter().sum::<u32>(), budget.min(desired_sizes.iter().sum()));
            for (grant, desired_size) in grants.iter().zip(&desired_sizes) {
                prop_assert!(grant == desired_size || (grant < desired_size && grants.iter().all(|other| *other <= grant + 1)));
            }
        }
    }
}
