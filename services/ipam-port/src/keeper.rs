//! Keeps each node's grant of stock up to date with the cluster's demand, budget, quota and subnet.
//! Every replica sees all ledgers and works out the same grants, so they need not talk.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use kuryr_cloud::{Error, ErrorKind, Priority, neutron::AddressUse};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::{
    Ipam, now,
    stock::{self, Demand, Grant, Limits},
    view::View,
};

/// Stock grows only on a reading of the quota that is this fresh.
const FRESH: Duration = Duration::from_secs(30);
/// A pod that has waited this long may be another replica's, stuck on a quota that we do not know is full.
const LONG_WAIT: Duration = Duration::from_secs(5);
const LEAST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Keeper {
    grants: Mutex<HashMap<String, Grant>>,
    /// The most ports that the cluster can have with headroom left, and when that was read.
    capacity: Mutex<Option<(u64, Instant)>>,
    doubted: AtomicBool,
    changed: Notify,
}

impl Keeper {
    pub fn grant(&self, node: &str) -> Grant {
        self.grants.lock().get(node).copied().unwrap_or_default()
    }

    pub fn wake(&self) {
        self.changed.notify_one();
    }

    /// Neutron has refused a port for want of room.
    pub fn doubt_capacity(&self) {
        self.doubted.store(true, Ordering::Relaxed);
        self.wake();
    }
}

#[derive(Default)]
struct Allotment {
    grants: HashMap<String, Grant>,
    /// Some node is granted more than it has.
    growing: bool,
    oldest_wait: Option<i64>,
}

/// Pods come first: each that holds or awaits a port takes one from what is left for stock.
fn allot(view: &View, limits: &Limits, capacity: Option<u64>, may_grow: bool, now_seconds: i64) -> Allotment {
    let nodes: Vec<_> =
        view.nodes().filter_map(|(name, view)| Some((name, view.node.as_ref()?, view))).collect();
    let open = nodes.iter().filter(|(_, node, _)| node.ready && !node.cordoned).count().max(1);
    // A pod that nothing can schedule must not hold stock for ever.
    let recent = view.unscheduled().filter(|pod| now_seconds - pod.created < limits.expiry.as_secs() as i64);
    let expected = recent.count().div_ceil(open) as u32;

    let mut allotment = Allotment::default();
    let (mut for_pods, mut spares, mut wishes) = (0, Vec::new(), Vec::new());
    for (_, node, of_node) in &nodes {
        let members = view.still_members(of_node);
        let (spare, waiting) = (stock::spare(of_node.ports(), &members), of_node.waiting());
        for_pods += of_node.ledger().map_or(0, |ledger| u64::from(ledger.counts().held))
            + (waiting.len() + members.len()) as u64;
        allotment.oldest_wait = waiting.iter().map(|pod| pod.created).chain(allotment.oldest_wait).min();
        spares.push(spare);
        wishes.push(Demand::of(limits, node, expected).wish(spare, limits.batch));
    }
    let budget =
        capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(for_pods)).min(limits.budget.into());
    for (at, granted) in stock::share_out(budget as u32, &wishes).into_iter().enumerate() {
        let growing = granted > spares[at];
        allotment.growing |= growing;
        allotment.grants.insert(
            nodes[at].0.clone(),
            Grant { expected, wish: wishes[at], granted, may_grow: may_grow && growing },
        );
    }
    allotment
}

impl Ipam {
    pub(crate) async fn keep_stock(self: Arc<Self>) -> Result<()> {
        let keeper = &self.keeper;
        let mut next_read = Instant::now();
        loop {
            let (began, reading) = (Instant::now(), *keeper.capacity.lock());
            let older_than = |age| reading.is_none_or(|(_, at)| at.elapsed() >= age);
            let allotment = {
                let view = self.view.lock();
                self.metrics.count_ports(
                    view.nodes().filter(|(name, _)| self.shards.tenure(name).is_some()).map(|node| node.1),
                );
                allot(
                    &view,
                    &self.policy.limits,
                    reading.map(|reading| reading.0),
                    !older_than(FRESH),
                    now().as_second(),
                )
            };
            let earlier = std::mem::replace(&mut *keeper.grants.lock(), allotment.grants.clone());
            for (node, _) in allotment.grants.iter().filter(|(node, grant)| earlier.get(*node) != Some(grant))
            {
                self.nodes.push(node.clone());
            }
            // However large the cluster, this takes a small share of one core.
            let pause = LEAST_PAUSE.max(began.elapsed() * 20);

            let stuck = allotment
                .oldest_wait
                .is_some_and(|since| now().as_second() - since >= LONG_WAIT.as_secs() as i64);
            let wanted = (allotment.growing && older_than(FRESH)) || (stuck && older_than(LONG_WAIT));
            if began >= next_read && (keeper.doubted.swap(false, Ordering::Relaxed) || wanted) {
                let result = self.read_capacity().await;
                next_read = Instant::now() + if result.is_ok() { LONG_WAIT / 5 } else { LONG_WAIT };
                if let Err(error) = result {
                    tracing::warn!("cannot learn the room for stock: {error}");
                }
            }
            sleep(pause).await;
            let _ = timeout(LONG_WAIT / 2, keeper.changed.notified()).await;
        }
    }

    pub(crate) async fn read_capacity(&self) -> Result<(), Error> {
        if self.policy.limits.max == 0 {
            return Ok(());
        }
        let ours = self.view.lock().nodes().map(|(_, node)| node.ports().len() as u64).sum();
        let (neutron, class) = (self.ports.cloud.neutron(Priority::Background), &self.policy.class);
        let quotas = match neutron.quotas(&class.project).await {
            Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotFound) => {
                Default::default()
            }
            quotas => quotas?,
        };
        let subnet = self.ports.subnet(&class.subnet, Priority::Background).await?;
        let addresses = match neutron.address_use(&subnet.network_id, &subnet.id).await? {
            Some(addresses) => addresses,
            // Only admins see others' use; count at least our own.
            None => {
                let pools = neutron.subnet(&subnet.id).await?.allocation_pools;
                let sizes = pools
                    .iter()
                    .map(|pool| number(pool.end).saturating_sub(number(pool.start)).saturating_add(1));
                AddressUse {
                    total: sizes.fold(0, u128::saturating_add).try_into().unwrap_or(u64::MAX),
                    used: ours,
                }
            }
        };
        self.metrics.record_room(&quotas, &subnet, addresses.total.saturating_sub(addresses.used));
        let in_quota = quotas.get("port").and_then(|quota| {
            Some(stock::capacity(
                quota.limit.try_into().ok()?,
                (quota.used + quota.reserved).try_into().ok()?,
                ours,
            ))
        });
        let capacity =
            stock::capacity(addresses.total, addresses.used, ours).min(in_quota.unwrap_or(u64::MAX));
        *self.keeper.capacity.lock() = Some((capacity, Instant::now()));
        self.keeper.wake();
        Ok(())
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
