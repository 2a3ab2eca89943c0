//! What each node adds to the budget. Working that out walks through all its pods, so it is kept while the node is the same.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use jiff::Timestamp;
use kuryr_proto::Node;
use kuryr_records::ledger::State;

use crate::{
    index::NodeEntry,
    model::class::Class,
    pool::sizes::{Forecast, Pool, Sizing},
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

/// One copy of each scope, so that adding up all nodes compares only what is in the processor's cache.
#[derive(Default)]
pub struct Scopes(BTreeSet<Arc<Scope>>);

impl Scopes {
    fn share(&mut self, scope: Scope) -> Arc<Scope> {
        self.0.get(&scope).cloned().unwrap_or_else(|| {
            let shared = Arc::new(scope);
            self.0.insert(shared.clone());
            shared
        })
    }

    pub fn forget_unused(&mut self) {
        self.0.retain(|scope| Arc::strong_count(scope) > 1);
    }
}

pub struct Tally {
    /// An edit moves the entry to which this points.
    entry: Weak<NodeEntry>,
    /// When a pod ceases to count as recent.
    until: Timestamp,
    /// Its part of the totals behind the forecasts.
    pub trends: Vec<(Arc<Class>, Forecast)>,
    pub waiting: usize,
    /// It rests on the forecasts too.
    pub needs: Option<Needs>,
}

#[derive(Default)]
pub struct Needs {
    pub awaited: BTreeSet<String>,
    /// The ports that its pods hold or await.
    pub taken: Vec<(Arc<Scope>, u64)>,
    /// When the oldest pod that waits for a port there was created, in Unix seconds.
    pub waits: BTreeMap<Scope, i64>,
    pub pools: Vec<(Arc<Class>, Vec<Arc<Scope>>, Pool)>,
}

impl Tally {
    pub fn new(entry: &Arc<NodeEntry>, sizing: &Sizing) -> Self {
        let (mut totals, mut until) = (BTreeMap::<_, Forecast>::new(), Timestamp::MAX);
        for port in entry.ports() {
            let Some((class, recent)) = sizing.sign_of(entry, port) else { continue };
            let unsettled = !class.has(port)
                || (recent && entry.pod_on(port).is_some_and(|pod| pod.addresses.is_empty()));
            if recent {
                until = until.min(port.since + sizing.settings.limits.expiry);
            }
            if recent || unsettled {
                let total = totals.entry(class).or_default();
                (total.trend, total.unsettled) =
                    (total.trend + u32::from(recent), total.unsettled || unsettled);
            }
        }
        let trends = totals.into_iter().map(|(class, total)| (class.clone(), total)).collect();
        Self { entry: Arc::downgrade(entry), until, trends, waiting: entry.waiting().len(), needs: None }
    }

    /// No other entry can have this address while the tally exists.
    pub fn entry(&self) -> *const NodeEntry {
        self.entry.as_ptr()
    }

    pub fn holds_at(&self, now: Timestamp) -> bool {
        now < self.until
    }
}

impl Needs {
    pub fn new(
        node: &Node,
        entry: &NodeEntry,
        awaited: &BTreeSet<String>,
        sizing: &Sizing,
        scopes: &mut Scopes,
    ) -> Self {
        let pools = sizing.pools(node, entry, entry.ports(), awaited);
        let pooled: BTreeSet<_> = pools.values().flat_map(|pool| &pool.ports).collect();
        let others = entry.ports().iter().enumerate().filter(|(at, _)| !pooled.contains(at));
        let (mut subnets, mut projects) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for (_, port) in others.filter(|(_, port)| port.state != State::Deleting) {
            port.addresses.iter().for_each(|address| *subnets.entry(&address.subnet).or_default() += 1);
            *projects.entry(&port.project).or_default() += 1;
        }
        let subnets = subnets.into_iter().map(|(id, count)| (Scope::Subnet(id.clone()), count));
        let projects = projects.into_iter().map(|(id, count)| (Scope::Project(id.clone()), count));
        let (mut taken, mut waits) = (BTreeMap::from_iter(subnets.chain(projects)), BTreeMap::new());
        for pod in entry.waiting() {
            for (_, requests) in entry.desired_of(pod).and_then(|it| it.requests()).unwrap_or_default() {
                for scope in BTreeSet::from_iter(requests.iter().flat_map(|it| Scope::all_of(&it.class))) {
                    *taken.entry(scope.clone()).or_default() += 1;
                    if !requests.iter().any(|request| request.is_particular()) {
                        let oldest = waits.entry(scope).or_insert(pod.created);
                        *oldest = pod.created.min(*oldest);
                    }
                }
            }
        }
        let taken = taken.into_iter().map(|(scope, count)| (scopes.share(scope), count)).collect();
        let with_scopes = |(class, pool): (Arc<Class>, _)| {
            let own = Scope::all_of(&class).map(|scope| scopes.share(scope)).collect();
            (class, own, pool)
        };
        Self { awaited: awaited.clone(), taken, waits, pools: pools.into_iter().map(with_scopes).collect() }
    }
}
