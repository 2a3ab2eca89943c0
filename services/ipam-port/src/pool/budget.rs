//! Shares out the room for pools among all nodes and classes. No I/O.
//! Every replica sees all ledgers and works out the same grants, so they need not talk.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use kuryr_proto::pod::Life;
use kuryr_records::{LARGEST_POOL, ledger::State};

use crate::{
    index::Snapshot,
    model::{class::Class, settings::Settings},
    pool::sizes::{self, Forecast, Grant, Sizing},
};

/// Up to so many nodes each keep a port on each spare network. With more, most of those would be made in vain.
const MOST_NODES_FOR_SPARES: u32 = 10;

/// Something that ports use up.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    Subnet(String),
    Project(String),
}

impl Scope {
    pub fn all_of(class: &Class) -> impl Iterator<Item = Self> {
        class.subnets.iter().cloned().map(Self::Subnet).chain([Self::Project(class.project.clone())])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The most ports that the cluster can have there, with headroom left.
    pub capacity: u64,
    /// A pool grows only on a fresh reading.
    pub fresh: bool,
}

#[derive(Default)]
pub struct Budget {
    pub grants: HashMap<String, BTreeMap<Class, Grant>>,
    pub forecasts: BTreeMap<Class, Forecast>,
    /// Where pools would grow, given a fresh reading.
    pub unread: BTreeSet<Scope>,
    /// When the oldest pod that waits for a port there was created, in Unix seconds.
    pub waits: BTreeMap<Scope, i64>,
}

struct Bid<'a> {
    node: &'a String,
    class: Class,
    /// Where the budget does not reach to a port for each pool, the likeliest to get a pod go first.
    is_likely: bool,
    spare: u32,
    desired_size: u32,
    granted: u32,
}

/// Pods come first: each that holds or awaits a port takes one from what is left for the pools.
pub fn share_budget(
    snapshot: &Snapshot,
    settings: &Settings,
    room: impl Fn(&Scope) -> Option<Room>,
    now: Timestamp,
) -> Budget {
    let (limits, none) = (&settings.limits, BTreeMap::new());
    let sizing = Sizing { settings, open: &snapshot.open, forecasts: &none, now };
    let forecasts = forecast(snapshot, &sizing);
    let sizing = Sizing { forecasts: &forecasts, ..sizing };

    let (mut budget, mut bids, mut for_pods) = (Budget::default(), Vec::new(), HashMap::<_, u64>::new());
    for (name, of_node, awaited) in &snapshot.nodes {
        let Some(node) = &of_node.node else { continue };
        let pools = sizing.pools(node, of_node, of_node.ports(), awaited);
        let pooled: BTreeSet<_> = pools.values().flat_map(|pool| &pool.ports).collect();
        let others = of_node.ports().iter().enumerate().filter(|(at, _)| !pooled.contains(at));
        let (mut subnets, mut projects) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for (_, port) in others.filter(|(_, port)| port.state != State::Deleting) {
            port.addresses.iter().for_each(|address| *subnets.entry(&address.subnet).or_default() += 1);
            *projects.entry(&port.project).or_default() += 1;
        }
        let subnets = subnets.into_iter().map(|(id, count)| (Scope::Subnet(id.clone()), count));
        let projects = projects.into_iter().map(|(id, count)| (Scope::Project(id.clone()), count));
        for (scope, count) in subnets.chain(projects) {
            *for_pods.entry(scope).or_default() += count;
        }
        for pod in of_node.waiting() {
            for (_, requests) in of_node.desired_of(pod).and_then(|it| it.requests()).unwrap_or_default() {
                for scope in BTreeSet::from_iter(requests.iter().flat_map(|it| Scope::all_of(&it.class))) {
                    *for_pods.entry(scope.clone()).or_default() += 1;
                    if !requests.iter().any(|request| request.is_particular()) {
                        let oldest = budget.waits.entry(scope).or_insert(pod.created);
                        *oldest = pod.created.min(*oldest);
                    }
                }
            }
        }
        let first = bids.len();
        bids.extend(pools.into_iter().map(|(class, pool)| Bid {
            node: name,
            is_likely: pool.is_in_use || snapshot.spare_classes.contains(&class),
            class,
            spare: pool.spare(),
            desired_size: pool.desired_size(),
            granted: pool.desired_size(),
        }));
        let own = Vec::from_iter(first..bids.len());
        limit(&mut bids, &own, LARGEST_POOL.into());
    }

    bids.sort_by_key(|bid| !bid.is_likely);
    let mut scopes = BTreeMap::<_, Vec<_>>::new();
    for (at, bid) in bids.iter().enumerate() {
        Scope::all_of(&bid.class).for_each(|scope| scopes.entry(scope).or_default().push(at));
    }
    for (scope, members) in &scopes {
        if let Some(room) = room(scope) {
            let taken = for_pods.get(scope).copied().unwrap_or(0);
            limit(&mut bids, members, room.capacity.saturating_sub(taken));
        }
    }
    let all = Vec::from_iter(0..bids.len());
    limit(&mut bids, &all, limits.budget.into());

    // What is still to be trimmed counts against the budget until it is.
    let mut left = limits.budget.saturating_sub(bids.iter().map(|bid| bid.spare).sum());
    for Bid { node, class, spare, desired_size, granted, .. } in bids {
        let growth = granted.saturating_sub(spare);
        let stale = Scope::all_of(&class)
            .filter(|scope| desired_size > spare && room(scope).is_none_or(|room| !room.fresh));
        let stale: Vec<_> = stale.collect();
        let may_grow = (1..=left).contains(&growth) && stale.is_empty();
        left -= if may_grow { growth } else { 0 };
        budget.unread.extend(stale.into_iter().filter(|_| growth > 0));
        let grant = Grant { desired_size, granted, may_grow };
        budget.grants.entry(node.clone()).or_default().insert(class, grant);
    }
    Budget { forecasts, ..budget }
}

fn limit(bids: &mut [Bid], members: &[usize], budget: u64) {
    let asked: Vec<_> = members.iter().map(|at| bids[*at].granted).collect();
    for (at, granted) in members.iter().zip(sizes::share_out(budget.try_into().unwrap_or(u32::MAX), &asked)) {
        bids[*at].granted = granted;
    }
}

fn forecast(snapshot: &Snapshot, sizing: &Sizing) -> BTreeMap<Class, Forecast> {
    let mut totals = BTreeMap::<_, Forecast>::new();
    let (unscheduled, expiry) = (&snapshot.unscheduled, sizing.settings.limits.expiry.as_secs() as i64);
    // A pod that nothing can schedule must not hold idle ports for ever.
    let recent = unscheduled.pods.values().filter(|pod| sizing.now.as_second() - pod.created < expiry);
    for desired in recent.filter(|it| it.life() == Life::Live).filter_map(|it| unscheduled.desired_of(it)) {
        desired.pool_classes.iter().take(1).for_each(|class| totals.entry(class).or_default().expected += 1);
    }
    for (_, node, _) in &snapshot.nodes {
        for port in node.ports() {
            let Some((class, recent)) = sizing.sign_of(node, port) else { continue };
            let pod = node.pod_on(port);
            let unsettled = !class.has(port) || (recent && pod.is_some_and(|pod| pod.addresses.is_empty()));
            let total = totals.entry(class).or_default();
            (total.trend, total.unsettled) = (total.trend + u32::from(recent), total.unsettled || unsettled);
        }
    }
    let nodes = snapshot.nodes.iter().filter_map(|(_, entry, _)| entry.node.as_ref());
    let open = nodes.filter(|node| node.ready && !node.cordoned).count().max(1) as u32;
    // Rounded up, one pod of a namespace would put a port on every node of a large cluster.
    let rounded = |total: u32| (2 * total + open) / (2 * open);
    let share = |(class, Forecast { expected, trend, unsettled }): (&Class, Forecast)| {
        let trend = rounded(trend);
        let share = match sizing.settings.common.as_ref() == Some(class) {
            true => Forecast { expected: expected.div_ceil(open), ..Forecast::default() },
            false => Forecast { expected: rounded(expected), trend, unsettled: unsettled && trend > 0 },
        };
        (share != Forecast::default()).then(|| (class.clone(), share))
    };
    let mut forecasts = BTreeMap::from_iter(totals.into_iter().filter_map(share));
    for class in snapshot.spare_classes.iter().filter(|_| open <= MOST_NODES_FOR_SPARES) {
        forecasts.entry(class.clone()).or_insert(Forecast { trend: 1, ..Forecast::default() });
    }
    forecasts
}
