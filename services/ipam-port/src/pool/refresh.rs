//! Keeps the pool budget up to date with the cluster's demand, and with the room in quotas and subnets.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::future::join_all;
use kuryr_cloud::{Error, ErrorKind, Priority};
use kuryr_config::Config;
use kuryr_runtime::{at_length, controller::queue::Queue, sharding::shards::Shards};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use super::{
    budget::{Budget, Room, Tallies, share_budget},
    sizes,
    tally::Scope,
};
use crate::{
    index::{Index, Shared},
    live::now,
    metrics::Metrics,
    model::{class::Class, settings::Settings},
    neutron::Client,
};

const FRESH: Duration = Duration::from_secs(30);
/// A pod that has waited this long may be another replica's, stuck on a quota that we do not know is full.
const LONG_WAIT: Duration = Duration::from_secs(5);
const LEAST_PAUSE: Duration = Duration::from_millis(100);
const NODES_AT_ONCE: usize = 2;
const PARALLEL_READS: usize = 4;
/// Up to this size every address matters, so ports are listed. Neutron's own count takes in the gateway's, and
/// ours that no ledger has yet.
const SMALL_SUBNET: u64 = 256;

pub struct PoolBudget {
    pub config: Arc<Config>,
    pub settings: Settings,
    pub index: Shared,
    pub neutron: Arc<Client>,
    pub metrics: Arc<Metrics>,
    pub shards: Shards,
    pub nodes: Arc<Queue<String>>,
    /// Told of every change of the index.
    pub changed: Arc<Notify>,
    pub budget: Mutex<Arc<Budget>>,
    /// Each capacity, and when it was read.
    pub readings: Mutex<HashMap<Scope, (u64, Instant)>>,
    pub doubted: Mutex<BTreeSet<Scope>>,
}

impl PoolBudget {
    pub fn budget(&self) -> Arc<Budget> {
        self.budget.lock().clone()
    }

    /// Neutron has refused a port of this class for want of room.
    pub fn doubt(&self, class: &Class) {
        self.doubted.lock().extend(Scope::all_of(class));
        self.changed.notify_one();
    }

    fn age(&self, scope: &Scope) -> Duration {
        self.readings.lock().get(scope).map_or(Duration::MAX, |(_, at)| at.elapsed())
    }

    fn room(&self, index: &Index, scope: &Scope) -> Option<Room> {
        // Others seldom have ports on a subnet from the pool, and a refusal makes us look.
        if let Scope::Subnet(id) = scope
            && let Some(subnet) = index.listed_subnet(id).filter(|subnet| !subnet.namespace.is_empty())
        {
            let capacity = sizes::capacity(subnet.size, index.usage(id).foreign, 0);
            return Some(Room { capacity, fresh: true });
        }
        let (capacity, at) = *self.readings.lock().get(scope)?;
        Some(Room { capacity, fresh: at.elapsed() < FRESH })
    }

    pub async fn run(self: Arc<Self>) -> Result<()> {
        let (mut next_read, mut tallies) = (Instant::now(), Tallies::default());
        loop {
            let began = Instant::now();
            let budget = Arc::new(at_length(|| self.share_budget(&mut tallies)));
            let earlier = std::mem::replace(&mut *self.budget.lock(), budget.clone());
            let changed = budget.grants.iter().filter(|(node, grants)| {
                earlier.grants.get(*node) != Some(grants) || earlier.forecasts != budget.forecasts
            });
            let changed = Vec::from_iter(changed.map(|(node, _)| node.clone()));
            // However large the cluster, this takes a small share of one core.
            let pause = LEAST_PAUSE.max(began.elapsed() * 15);
            // All at once, their plans and refills would stand before every pod that came meanwhile.
            let (start, turns) = (Instant::now(), changed.chunks(NODES_AT_ONCE));
            let spacing = pause / turns.len().max(1) as u32;
            for (turn, nodes) in (0..).zip(turns) {
                sleep_until(start + spacing * turn).await;
                self.nodes.push_behind(nodes.iter().cloned());
            }
            // The readings come after the pause, or in a large cluster they would be stale before they were used.
            sleep_until(start + pause).await;
            if Instant::now() >= next_read {
                let stuck = budget.waits.iter().filter(|(scope, since)| {
                    now().as_second() - **since >= LONG_WAIT.as_secs() as i64 && self.age(scope) >= LONG_WAIT
                });
                let mut wanted = std::mem::take(&mut *self.doubted.lock());
                wanted.extend(budget.unread.iter().chain(stuck.map(|(scope, _)| scope)).cloned());
                let mut wanted = Vec::from_iter(wanted);
                wanted.sort_by_key(|scope| std::cmp::Reverse(self.age(scope)));
                let reads =
                    join_all(wanted.iter().take(PARALLEL_READS).map(|scope| self.read_room(scope))).await;
                if let Some(Err(error)) = reads.iter().find(|read| read.is_err()) {
                    tracing::warn!("cannot learn the room for pools: {error}");
                }
                if !reads.is_empty() {
                    next_read = Instant::now()
                        + if reads.iter().any(Result::is_ok) { LONG_WAIT / 5 } else { LONG_WAIT };
                }
            }
            let _ = timeout(LONG_WAIT / 2, self.changed.notified()).await;
        }
    }

    fn share_budget(&self, tallies: &mut Tallies) -> Budget {
        let snapshot = {
            let index = self.index.lock();
            let subnets = index.listed_subnets();
            self.metrics.count_addresses(subnets.map(|it| (it, index.usage(&it.id).unused(it.size))));
            index.snapshot()
        };
        let budget = share_budget(
            &snapshot,
            &self.settings,
            tallies,
            |scope| self.room(&self.index.lock(), scope),
            now(),
        );
        let own =
            snapshot.nodes.iter().zip(&tallies.of_nodes).filter(|((name, ..), _)| self.shards.holds(name));
        self.metrics.count_ports(own.map(|((_, node, _), tally)| (node.counts, tally.waiting)));
        budget
    }

    /// Those in use, apart from subnets that only we have had ports on.
    pub async fn read_all_rooms(&self) -> Result<(), Error> {
        let mut scopes =
            BTreeSet::from_iter(self.config.neutron_defaults.project.clone().map(Scope::Project));
        scopes.extend(self.settings.common.iter().flat_map(|class| Scope::all_of(class)));
        let budget = self.budget();
        scopes.extend(
            budget.grants.values().flat_map(|grants| &grants.0).flat_map(|(class, _)| Scope::all_of(class)),
        );
        self.readings.lock().retain(|scope, _| scopes.contains(scope));
        for scope in scopes {
            let only_ours = |id| {
                let index = self.index.lock();
                index.listed_subnet(id).is_some_and(|it| !it.namespace.is_empty())
                    && index.usage(id).foreign == 0
            };
            if !matches!(&scope, Scope::Subnet(id) if only_ours(id)) {
                self.read_room(&scope).await?;
            }
        }
        Ok(())
    }

    pub async fn read_room(&self, scope: &Scope) -> Result<(), Error> {
        let capacity = match scope {
            Scope::Project(_) if self.settings.limits.max == 0 => Ok(u64::MAX),
            Scope::Project(project) => self.read_quota(project).await,
            Scope::Subnet(id) => self.read_addresses(id).await,
        };
        let capacity = match capacity {
            Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotFound) => u64::MAX,
            capacity => capacity?,
        };
        self.readings.lock().insert(scope.clone(), (capacity, Instant::now()));
        self.changed.notify_one();
        Ok(())
    }

    async fn read_quota(&self, project: &str) -> Result<u64, Error> {
        let ours = self.index.lock().ports_of_project(project);
        let quotas = self.neutron.background().quotas(project).await?;
        if self.config.neutron_defaults.project.as_deref() == Some(project) {
            self.metrics.record_quotas(&quotas);
        }
        let capacity = quotas.get("port").and_then(|quota| {
            let used = (quota.used + quota.reserved).try_into().ok()?;
            Some(sizes::capacity(quota.limit.try_into().ok()?, used, ours))
        });
        Ok(capacity.unwrap_or(u64::MAX))
    }

    async fn read_addresses(&self, id: &String) -> Result<u64, Error> {
        let (neutron, listed) = (self.neutron.background(), || self.index.lock().usage(id).listed);
        let (subnet, before) = (self.neutron.subnet(id, Priority::Background).await?, listed());
        let foreign = match subnet.size <= SMALL_SUBNET {
            true => {
                let pools = neutron.subnet(id).await?.allocation_pools;
                let ports = neutron.ports(&[("network_id", &subnet.network_id)]).await?;
                let others = ports.iter().filter(|port| self.neutron.node_of(port).is_none());
                let addresses = others.filter_map(|port| port.address_on(id));
                addresses.filter(|ip| pools.iter().any(|pool| (pool.start..=pool.end).contains(ip))).count()
                    as u64
            }
            // Only admins see others' use.
            false => {
                let addresses = neutron.address_use(&subnet.network_id, id).await?;
                addresses.map_or(0, |addresses| addresses.used.saturating_sub(before.max(listed())))
            }
        };
        self.index.change(|it| it.change(|index, touched| index.set_foreign(id, foreign, touched)));
        Ok(sizes::capacity(subnet.size, foreign, 0))
    }
}
