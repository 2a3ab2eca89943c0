//! Shares out the room for pools among all nodes and classes. No I/O.
//! Every replica sees all ledgers and works out the same grants, so they need not talk.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use hashbrown::HashMap;
use jiff::Timestamp;
use kuryr_proto::pod::Life;
use kuryr_records::LARGEST_POOL;

use crate::{
    index::Snapshot,
    model::{class::Class, settings::Settings},
    pool::{
        sizes::{self, Forecast, Forecasts, Grant, Grants, Sizing},
        tally::{Needs, Scope, Scopes, Tally},
    },
};

/// Up to so many nodes each keep a port on each spare network. With more, most of those would be made in vain.
const MOST_NODES_FOR_SPARES: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The most ports that the cluster can have there, with headroom left.
    pub capacity: u64,
    /// A pool grows only on a fresh reading.
    pub fresh: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Budget {
    pub grants: BTreeMap<String, Grants>,
    pub forecasts: Forecasts,
    /// Where pools would grow, given a fresh reading.
    pub unread: BTreeSet<Scope>,
    /// When the oldest pod that waits for a port there was created, in Unix seconds.
    pub waits: BTreeMap<Scope, i64>,
}

/// What the last sharing has worked out.
#[derive(Default)]
pub struct Tallies {
    /// In the order of the snapshot's nodes.
    pub of_nodes: Vec<Tally>,
    scopes: Scopes,
    forecasts: Forecasts,
    open: Arc<BTreeSet<String>>,
}

struct Bid<'a> {
    /// Its position in the snapshot.
    node: usize,
    class: &'a Arc<Class>,
    scopes: &'a [Arc<Scope>],
    is_in_use: bool,
    is_on_spare_network: bool,
    spare: u32,
    desired_size: u32,
    granted: u32,
}

impl Tallies {
    fn update(&mut self, snapshot: &Snapshot, settings: &Settings, now: Timestamp) {
        let sizing = Sizing { settings, open: &snapshot.open, forecasts: &BTreeMap::new(), now };
        let mut earlier =
            HashMap::<_, _>::from_iter(self.of_nodes.drain(..).map(|tally| (tally.entry(), tally)));
        self.of_nodes.extend(snapshot.nodes.iter().map(|(_, entry, _)| {
            let kept = earlier.remove(&Arc::as_ptr(entry)).filter(|tally| tally.holds_at(now));
            kept.unwrap_or_else(|| Tally::new(entry, &sizing))
        }));
        let forecasts = forecast(snapshot, &self.of_nodes, &sizing);
        let is_same = forecasts == self.forecasts && snapshot.open == self.open;
        (self.forecasts, self.open) = (forecasts, snapshot.open.clone());
        let sizing = Sizing { forecasts: &self.forecasts, ..sizing };
        for ((_, entry, awaited), tally) in snapshot.nodes.iter().zip(&mut self.of_nodes) {
            let Some(node) = &entry.node else { continue };
            if !is_same || tally.needs.as_ref().is_none_or(|needs| needs.awaited != *awaited) {
                tally.needs = Some(Needs::new(node, entry, awaited, &sizing, &mut self.scopes));
            }
        }
        self.scopes.forget_unused();
    }
}

/// Pods come first: each that holds or awaits a port takes one from what is left for the pools.
pub fn share_budget(
    snapshot: &Snapshot,
    settings: &Settings,
    tallies: &mut Tallies,
    room: impl Fn(&Scope) -> Option<Room>,
    now: Timestamp,
) -> Budget {
    tallies.update(snapshot, settings, now);
    let (mut budget, mut bids, mut for_pods) = (Budget::default(), Vec::new(), BTreeMap::<_, u64>::new());
    for (node, tally) in tallies.of_nodes.iter().enumerate() {
        let Some(Needs { taken, waits, pools, .. }) = &tally.needs else { continue };
        taken.iter().for_each(|(scope, count)| *for_pods.entry(scope).or_default() += count);
        for (scope, since) in waits {
            let oldest = budget.waits.entry(scope.clone()).or_insert(*since);
            *oldest = *since.min(oldest);
        }
        let first = bids.len();
        bids.extend(pools.iter().map(|(class, scopes, pool)| Bid {
            node,
            class,
            scopes,
            is_in_use: pool.is_in_use,
            is_on_spare_network: snapshot.spare_classes.contains(class),
            spare: pool.spare(),
            desired_size: pool.desired_size(),
            granted: pool.desired_size(),
        }));
        let own = Vec::from_iter(first..bids.len());
        limit(&mut bids, &own, LARGEST_POOL.into());
    }

    rank(&mut bids, settings.limits.budget);
    let mut scopes = BTreeMap::<_, Vec<_>>::new();
    for (at, bid) in bids.iter().enumerate() {
        bid.scopes.iter().for_each(|scope| scopes.entry(scope).or_default().push(at));
    }
    let rooms = BTreeMap::from_iter(scopes.keys().filter_map(|scope| Some((*scope, room(scope)?))));
    for (scope, room) in &rooms {
        let taken = for_pods.get(scope).copied().unwrap_or(0);
        limit(&mut bids, &scopes[scope], room.capacity.saturating_sub(taken));
    }
    let all = Vec::from_iter(0..bids.len());
    limit(&mut bids, &all, settings.limits.budget.into());

    // What is still to be trimmed counts against the budget until it is.
    let mut left = settings.limits.budget.saturating_sub(bids.iter().map(|bid| bid.spare).sum());
    let mut grants = vec![Grants::default(); snapshot.nodes.len()];
    for Bid { node, class, scopes, spare, desired_size, granted, .. } in bids {
        let growth = granted.saturating_sub(spare);
        let is_stale =
            |scope: &&Arc<Scope>| desired_size > spare && rooms.get(scope).is_none_or(|room| !room.fresh);
        let stale = Vec::from_iter(scopes.iter().filter(is_stale));
        let may_grow = (1..=left).contains(&growth) && stale.is_empty();
        left -= if may_grow { growth } else { 0 };
        budget.unread.extend(stale.into_iter().filter(|_| growth > 0).map(|scope| Scope::clone(scope)));
        let grant = Grant { desired_size, granted, may_grow };
        grants[node].0.push((class.clone(), grant));
    }
    let grants = snapshot.nodes.iter().zip(grants).filter(|(_, grants)| !grants.0.is_empty());
    let grants = grants.map(|((name, ..), grants)| (name.clone(), grants)).collect();
    Budget { grants, forecasts: tallies.forecasts.clone(), ..budget }
}

/// Where the budget does not reach to a port for each pool, the likeliest to get a pod go first. The spare networks
/// serve every namespace to come, so theirs lead, unless they would take over a tenth of it.
fn rank(bids: &mut [Bid], budget: u32) {
    let spares_lead = bids.iter().filter(|bid| bid.is_on_spare_network).count() <= budget as usize / 10;
    bids.sort_by_key(|bid| match (bid.is_on_spare_network, bid.is_in_use) {
        (true, _) if spares_lead => 0,
        (_, true) => 1,
        (true, false) => 2,
        (false, false) => 3,
    });
}

fn limit(bids: &mut [Bid], members: &[usize], budget: u64) {
    let asked: Vec<_> = members.iter().map(|at| bids[*at].granted).collect();
    for (at, granted) in members.iter().zip(sizes::share_out(budget.try_into().unwrap_or(u32::MAX), &asked)) {
        bids[*at].granted = granted;
    }
}

fn forecast(snapshot: &Snapshot, tallies: &[Tally], sizing: &Sizing) -> Forecasts {
    let mut totals = HashMap::<_, Forecast>::new();
    let (unscheduled, expiry) = (&snapshot.unscheduled, sizing.settings.limits.expiry.as_secs() as i64);
    // A pod that nothing can schedule must not hold idle ports for ever.
    let recent = unscheduled.desired().filter(|(pod, _)| sizing.now.as_second() - pod.created < expiry);
    for (_, desired) in recent.filter(|(pod, _)| pod.life() == Life::Live) {
        desired.pool_classes.iter().take(1).for_each(|class| totals.entry(class).or_default().expected += 1);
    }
    for (class, part) in tallies.iter().flat_map(|tally| &tally.trends) {
        let total = totals.entry(class).or_default();
        (total.trend, total.unsettled) = (total.trend + part.trend, total.unsettled || part.unsettled);
    }
    let nodes = snapshot.nodes.iter().filter_map(|(_, entry, _)| entry.node.as_ref());
    let open = nodes.filter(|node| node.ready && !node.cordoned).count().max(1) as u32;
    // Rounded up, one pod of a namespace would put a port on every node of a large cluster.
    let rounded = |total: u32| (2 * total + open) / (2 * open);
    let share = |(class, Forecast { expected, trend, unsettled }): (&Arc<Class>, Forecast)| {
        let trend = rounded(trend);
        let share = match sizing.settings.common.as_ref() == Some(class) {
            true => Forecast { expected: expected.div_ceil(open), ..Forecast::default() },
            false => Forecast { expected: rounded(expected), trend, unsettled: unsettled && trend > 0 },
        };
        (share != Forecast::default()).then(|| (class.clone(), share))
    };
    let mut forecasts = BTreeMap::from_iter(totals.into_iter().filter_map(share));
    for class in snapshot.spare_classes.iter().filter(|_| open <= MOST_NODES_FOR_SPARES) {
        forecasts.entry(class.clone().into()).or_insert(Forecast { trend: 1, ..Forecast::default() });
    }
    forecasts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ports that go to pools in use, on spare networks, and of neither kind, if each asks for two.
    fn shares(budget: u32, in_use: usize) -> [u32; 3] {
        let class = Arc::default();
        let kinds = [(true, false), (false, true), (false, false)];
        let bid = |(is_in_use, is_on_spare_network)| Bid {
            node: 0,
            class: &class,
            scopes: &[],
            is_in_use,
            is_on_spare_network,
            spare: 0,
            desired_size: 2,
            granted: 2,
        };
        let all = [vec![kinds[2]; 50], vec![kinds[0]; in_use], vec![kinds[1]; 4]].concat();
        let mut bids = Vec::from_iter(all.into_iter().map(bid));
        rank(&mut bids, budget);
        limit(&mut bids, &Vec::from_iter(0..in_use + 54), budget.into());
        let of_kind = |kind| bids.iter().filter(move |it| (it.is_in_use, it.is_on_spare_network) == kind);
        kinds.map(|kind| of_kind(kind).map(|it| it.granted).sum())
    }

    #[test]
    fn spare_networks_keep_their_ports_when_namespaces_outnumber_the_budget_but_starve_no_small_one() {
        assert_eq!(shares(100, 120), [96, 4, 0]);
        assert_eq!(shares(5, 120), [5, 0, 0]);
        assert_eq!(shares(5, 3), [3, 2, 0]);
    }
}
