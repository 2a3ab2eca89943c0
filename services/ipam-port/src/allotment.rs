//! Shares out the room for stock among all nodes and classes. No I/O.
//! Every replica sees all ledgers and works out the same grants, so they need not talk.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use kuryr_proto::pod::Life;
use kuryr_records::{LARGEST_POOL, ledger::State};

use crate::{
    class::Class,
    plan::Policy,
    stock::{self, Forecast, Grant, Market},
    view::Census,
};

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
    /// Stock grows only on a fresh reading.
    pub fresh: bool,
}

#[derive(Default)]
pub struct Allotment {
    pub grants: HashMap<String, BTreeMap<Class, Grant>>,
    pub forecasts: BTreeMap<Class, Forecast>,
    /// Where stock would grow, given a fresh reading.
    pub unread: BTreeSet<Scope>,
    /// When the oldest pod that waits for a port there was created, in Unix seconds.
    pub waits: BTreeMap<Scope, i64>,
}

struct Bid<'a> {
    node: &'a String,
    class: Class,
    spare: u32,
    wish: u32,
    granted: u32,
}

/// Pods come first: each that holds or awaits a port takes one from what is left for stock.
pub fn allot(
    census: &Census,
    policy: &Policy,
    room: impl Fn(&Scope) -> Option<Room>,
    now: Timestamp,
) -> Allotment {
    let (limits, none) = (&policy.limits, BTreeMap::new());
    let market = Market {
        limits,
        drivers: &policy.drivers,
        common: policy.common.as_ref(),
        open: &census.open,
        forecasts: &none,
        now,
    };
    let forecasts = forecast(census, &market);
    let market = Market { forecasts: &forecasts, ..market };

    let (mut allotment, mut bids, mut for_pods) =
        (Allotment::default(), Vec::new(), HashMap::<_, u64>::new());
    for (name, of_node, awaited) in &census.nodes {
        let Some(node) = &of_node.node else { continue };
        let shelves = market.shelves(node, of_node, of_node.ports(), awaited);
        let stocked: BTreeSet<_> = shelves.values().flat_map(|shelf| &shelf.ports).collect();
        let others = of_node.ports().iter().enumerate().filter(|(at, _)| !stocked.contains(at));
        let (mut subnets, mut projects) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for (_, port) in others.filter(|(_, port)| port.state != State::Deleting) {
            port.addresses.iter().for_each(|address| *subnets.entry(&address.subnet).or_default() += 1);
            *projects.entry(&port.project).or_default() += 1;
        }
        let subnets = subnets.into_iter().map(|(id, count)| (Scope::Subnet(id.clone()), count));
        for (scope, count) in
            subnets.chain(projects.into_iter().map(|(id, count)| (Scope::Project(id.clone()), count)))
        {
            *for_pods.entry(scope).or_default() += count;
        }
        for pod in of_node.waiting() {
            for (_, orders) in of_node.wants_of(pod).and_then(|wants| wants.orders()).into_iter().flatten() {
                for scope in BTreeSet::from_iter(orders.iter().flat_map(|order| Scope::all_of(&order.class)))
                {
                    *for_pods.entry(scope.clone()).or_default() += 1;
                    if !orders.iter().any(|order| order.is_particular()) {
                        let oldest = allotment.waits.entry(scope).or_insert(pod.created);
                        *oldest = pod.created.min(*oldest);
                    }
                }
            }
        }
        let first = bids.len();
        bids.extend(shelves.into_iter().map(|(class, shelf)| Bid {
            node: name,
            class,
            spare: shelf.spare(),
            wish: shelf.wish(),
            granted: shelf.wish(),
        }));
        let own = Vec::from_iter(first..bids.len());
        limit(&mut bids, &own, LARGEST_POOL.into());
    }

    let mut scopes = BTreeMap::<_, Vec<_>>::new();
    for (at, bid) in bids.iter().enumerate() {
        Scope::all_of(&bid.class).for_each(|scope| scopes.entry(scope).or_default().push(at));
    }
    for (scope, members) in &scopes {
        if let Some(room) = room(scope) {
            limit(
                &mut bids,
                members,
                room.capacity.saturating_sub(for_pods.get(scope).copied().unwrap_or(0)),
            );
        }
    }
    let all = Vec::from_iter(0..bids.len());
    limit(&mut bids, &all, limits.budget.into());

    // What is still to be trimmed counts against the budget until it is.
    let mut left = limits.budget.saturating_sub(bids.iter().map(|bid| bid.spare).sum());
    for Bid { node, class, spare, wish, granted } in bids {
        let growth = granted.saturating_sub(spare);
        let stale =
            Scope::all_of(&class).filter(|scope| wish > spare && room(scope).is_none_or(|room| !room.fresh));
        let stale: Vec<_> = stale.collect();
        let may_grow = (1..=left).contains(&growth) && stale.is_empty();
        left -= if may_grow { growth } else { 0 };
        allotment.unread.extend(stale.into_iter().filter(|_| growth > 0));
        allotment.grants.entry(node.clone()).or_default().insert(class, Grant { wish, granted, may_grow });
    }
    Allotment { forecasts, ..allotment }
}

fn limit(bids: &mut [Bid], members: &[usize], budget: u64) {
    let asked: Vec<_> = members.iter().map(|at| bids[*at].granted).collect();
    for (at, granted) in members.iter().zip(stock::share_out(budget.try_into().unwrap_or(u32::MAX), &asked)) {
        bids[*at].granted = granted;
    }
}

fn forecast(census: &Census, market: &Market) -> BTreeMap<Class, Forecast> {
    let mut totals = BTreeMap::<_, Forecast>::new();
    let (unscheduled, expiry) = (&census.unscheduled, market.limits.expiry.as_secs() as i64);
    // A pod that nothing can schedule must not hold stock for ever.
    let recent = unscheduled.pods.values().filter(|pod| market.now.as_second() - pod.created < expiry);
    for wants in recent.filter(|pod| pod.life() == Life::Live).filter_map(|pod| unscheduled.wants_of(pod)) {
        wants.stock_classes.iter().take(1).for_each(|class| totals.entry(class).or_default().expected += 1);
    }
    for (_, node, _) in &census.nodes {
        for (port, (class, recent)) in
            node.ports().iter().filter_map(|port| Some((port, market.sign_of(node, port)?)))
        {
            let pod = port.holder.as_ref().and_then(|holder| node.pod_of(holder));
            let unsettled = !class.has(port) || (recent && pod.is_some_and(|pod| pod.addresses.is_empty()));
            let total = totals.entry(class).or_default();
            (total.trend, total.unsettled) = (total.trend + u32::from(recent), total.unsettled || unsettled);
        }
    }
    let nodes = census.nodes.iter().filter_map(|(_, view, _)| view.node.as_ref());
    let open = nodes.filter(|node| node.ready && !node.cordoned).count().max(1) as u32;
    // Rounded up, one pod of a namespace would put a port on every node of a large cluster.
    let rounded = |total: u32| (2 * total + open) / (2 * open);
    let share = |(class, Forecast { expected, trend, unsettled }): (&Class, Forecast)| {
        let share = match market.common == Some(class) {
            true => Forecast { expected: expected.div_ceil(open), ..Forecast::default() },
            false => Forecast {
                expected: rounded(expected),
                trend: rounded(trend),
                unsettled: unsettled && rounded(trend) > 0,
            },
        };
        (share != Forecast::default()).then(|| (class.clone(), share))
    };
    totals.into_iter().filter_map(share).collect()
}
