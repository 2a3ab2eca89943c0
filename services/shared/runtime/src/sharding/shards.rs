//! Splits keys among a service's replicas.
//!
//! Each shard has a Lease that names a replica. Only the replicas' own Leases are renewed, so the cost
//! does not grow with the shards. A Lease cannot stop a frozen holder: writers still compare and swap.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures::{StreamExt, future::join_all};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    ResourceExt,
    api::{WatchEvent, WatchParams},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    Service,
    process::health::Probe,
    sharding::lease::{self, Leases, Liveness},
};

/// Part of the stored format: replicas of different releases must agree on it, and on `shard_of`.
pub const COUNT: u32 = 8;

/// A holder that cannot renew stops this long before any other may take over.
const MARGIN: Duration = Duration::from_secs(1);

pub fn shard_of(key: &str) -> u32 {
    let digest = ring::digest::digest(&ring::digest::SHA256, key.as_bytes());
    u32::from(digest.as_ref()[0]) % COUNT
}

#[derive(Clone, Default)]
struct Held {
    /// Each shard, with when it was taken.
    shards: BTreeMap<u32, Instant>,
    until: Option<Instant>,
}

/// An unbroken time of holding one shard. What was learnt in an earlier one may be out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tenure(Instant);

/// The default holds none, for a process whose controllers have no shard keys.
#[derive(Clone)]
pub struct Shards(watch::Receiver<Held>);

/// A replica that only watches the others. It takes as long to tell that one is dead as to learn a large
/// cluster, so the two are done side by side.
pub struct Candidate {
    leases: Leases,
    liveness: Arc<Mutex<Liveness>>,
    moved: Arc<Notify>,
}

impl Candidate {
    pub fn new(service: &mut Service, mut leases: Leases) -> Self {
        leases.health = service.health.clone();
        let (moved, liveness) = (Arc::new(Notify::new()), Arc::<Mutex<Liveness>>::default());
        service.spawn(notice_moves(leases.clone(), liveness.clone(), moved.clone()));
        Self { leases, liveness, moved }
    }

    /// From now on it takes its share.
    pub fn stand(self, service: &mut Service) -> Shards {
        let Self { leases, liveness, moved } = self;
        let (held, receiver) = watch::channel(Held::default());
        let (condition, stop) = (service.health.condition("leases", Probe::Ready), service.stop.clone());
        let mut replica = Replica { identity: leases.new_identity(), leases, liveness, held, lease: None };
        service.spawn_draining(async move {
            while !stop.is_cancelled() {
                let started = Instant::now();
                condition.set(&replica.round().await);
                let renewal = started + lease::RENEWAL;
                let expiry = replica.liveness.lock().next_expiry(started);
                let next = expiry.map_or(renewal, |expiry| expiry.min(renewal));
                tokio::select! {
                    () = stop.cancelled() => {}
                    () = moved.notified() => {}
                    () = sleep_until(next) => {}
                }
            }
            // With our own Lease gone, the others take the shards at once.
            replica.held.send_replace(Held::default());
            replica.leases.remove(&replica.identity, None).await;
            Ok(())
        });
        Shards(receiver)
    }
}

impl Default for Shards {
    fn default() -> Self {
        Self(watch::channel(Held::default()).1)
    }
}

impl Shards {
    pub fn holds(&self, key: &str) -> bool {
        self.tenure(key).is_some()
    }

    /// `None` unless this replica may work on the key now.
    pub fn tenure(&self, key: &str) -> Option<Tenure> {
        let held = self.0.borrow();
        held.shards.get(&shard_of(key)).filter(|_| held.is_valid()).copied().map(Tenure)
    }

    pub fn held(&self) -> Vec<u32> {
        let held = self.0.borrow();
        held.shards.keys().filter(|_| held.is_valid()).copied().collect()
    }

    /// Waits until shards are taken, given up, or held again after a lapse.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Held {
    fn is_valid(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() < until)
    }
}

struct Replica {
    identity: String,
    lease: Option<Lease>,
    leases: Leases,
    liveness: Arc<Mutex<Liveness>>,
    held: watch::Sender<Held>,
}

impl Replica {
    async fn round(&mut self) -> Result<()> {
        let asked = Instant::now();
        let until = asked + lease::DURATION - MARGIN;
        let host = BTreeMap::from([("kuryr.openstack.org/host".to_owned(), crate::host_name()?)]);
        let is_unbroken =
            self.leases.renew(&self.leases.draft(self.identity.clone(), host), &mut self.lease).await?;
        // No other takes a shard while its holder's Lease exists, so they are kept even if the listing stalls.
        let kept = Vec::from_iter(self.held.borrow().shards.keys().copied().filter(|_| is_unbroken));
        self.publish(&kept, until);
        let listed = self.leases.list().await?;
        let (live, dead) = self.liveness.lock().sort(&listed, asked);
        for lease in dead.iter().filter(|lease| lease.name_any() != self.identity) {
            self.leases.remove(&lease.name_any(), lease.resource_version()).await;
        }
        let mut members: Vec<_> =
            live.iter().map(|lease| lease.name_any()).chain([self.identity.clone()]).collect();
        members.sort();
        members.dedup();

        let shards = (0..COUNT).map(|shard| {
            let name = self.leases.name(&format!("shard-{shard}"));
            let lease = listed.iter().find(|lease| lease.name_any() == name).cloned();
            let lease = lease.unwrap_or_else(|| self.leases.draft(name, BTreeMap::new()));
            // A dead replica counts until its Lease is gone: deleting that fails if it renews first.
            let holder =
                lease::holder(&lease).filter(|holder| listed.iter().any(|other| other.name_any() == *holder));
            (shard, step(shard, holder, &members, &self.identity), lease)
        });
        let shards: Vec<_> = shards.collect();
        let mut mine: Vec<_> =
            shards.iter().filter(|(_, step, _)| *step == Step::Keep).map(|each| each.0).collect();
        self.publish(&mine, until);
        let writes = shards.into_iter().map(async |(shard, step, lease)| match step {
            Step::Take => Ok(self.leases.write(lease, Some(&self.identity)).await?.map(|_| shard)),
            Step::Release => self.leases.write(lease, None).await.map(|_| None),
            Step::Keep | Step::Leave => Ok(None),
        });
        for taken in join_all(writes).await {
            mine.extend(taken?);
        }
        self.publish(&mine, until);
        Ok(())
    }

    fn publish(&self, mine: &[u32], until: Instant) {
        self.held.send_if_modified(|held| {
            let since = |shard| held.shards.get(shard).copied().filter(|_| held.is_valid());
            let shards: BTreeMap<_, _> =
                mine.iter().map(|shard| (*shard, since(shard).unwrap_or_else(Instant::now))).collect();
            let changed = shards != held.shards;
            if changed {
                tracing::info!("holding the shards {:?} of {COUNT}", shards.keys());
            }
            *held = Held { shards, until: Some(until) };
            changed
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Keep,
    Take,
    Release,
    Leave,
}

/// `members` is sorted and includes `me`; `holder` is absent if it is gone.
fn step(shard: u32, holder: Option<&str>, members: &[String], me: &str) -> Step {
    match (members[shard as usize % members.len()] == me, holder) {
        (true, None) => Step::Take,
        (true, Some(holder)) if holder == me => Step::Keep,
        (false, Some(holder)) if holder == me => Step::Release,
        _ => Step::Leave,
    }
}

/// Cuts the wait for the next round short when a replica comes or goes, or a shard is released. It also
/// dates renewals more closely than the rounds can.
async fn notice_moves(leases: Leases, liveness: Arc<Mutex<Liveness>>, moved: Arc<Notify>) -> Result<()> {
    const WATCH_SECONDS: u32 = 120;
    let params = WatchParams::default().labels(&leases.selector()).timeout(WATCH_SECONDS);
    loop {
        let watch = async {
            let mut events = leases.api().watch(&params, "0").await.ok()?.boxed();
            loop {
                match events.next().await?.ok()? {
                    WatchEvent::Added(lease) if lease::is_replica(&lease) => _ = liveness.lock().saw(&lease),
                    WatchEvent::Deleted(lease) if lease::is_replica(&lease) => {}
                    WatchEvent::Modified(lease) if lease::holder(&lease).is_none() => {}
                    WatchEvent::Modified(lease) if lease::is_replica(&lease) => {
                        liveness.lock().saw(&lease);
                        continue;
                    }
                    _ => continue,
                }
                moved.notify_one();
            }
        };
        // The rounds report faults, and do without this if they must.
        let _: Result<Option<()>, _> = timeout(Duration::from_secs((WATCH_SECONDS + 5).into()), watch).await;
        sleep(lease::RENEWAL).await;
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use kube::client::Body;
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;

    /// Stands in for the Leases.
    #[derive(Default)]
    pub struct Grants(watch::Sender<Held>);

    fn held(shards: std::ops::Range<u32>) -> Held {
        let now = Instant::now();
        Held {
            shards: shards.map(|shard| (shard, now)).collect(),
            until: Some(now + Duration::from_secs(3600)),
        }
    }

    impl Grants {
        pub fn of(shards: std::ops::Range<u32>) -> Self {
            Self(watch::Sender::new(held(shards)))
        }

        /// All shards in a new tenure, or none.
        pub fn hold(&self, all: bool) {
            self.0.send_replace(held(0..if all { COUNT } else { 0 }));
        }

        pub fn shards(&self) -> Shards {
            Shards(self.0.subscribe())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_holder_keeps_its_shards_while_lists_stall_and_gives_them_up_with_its_lease() {
        let (stored, stalls) =
            (Arc::new(Mutex::new(BTreeMap::<String, Value>::new())), Arc::new(AtomicBool::new(false)));
        let shared = (stored.clone(), stalls.clone());
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let (stored, stalls) = shared.clone();
            async move {
                let (head, body) = request.into_parts();
                let answer = if head.method == http::Method::GET {
                    if stalls.load(Relaxed) || head.uri.to_string().contains("watch") {
                        std::future::pending::<()>().await;
                    }
                    json!({"metadata": {}, "items": Vec::from_iter(stored.lock().values())})
                } else {
                    let mut lease: Value = serde_json::from_slice(&body.collect_bytes().await?)?;
                    let (name, mut stored) = (lease["metadata"]["name"].to_string(), stored.lock());
                    lease["metadata"]["uid"] = stored
                        .get(&name)
                        .map_or(json!(fastrand::u64(..).to_string()), |it| it["metadata"]["uid"].clone());
                    lease["metadata"]["resourceVersion"] = json!(fastrand::u32(1..).to_string());
                    stored.insert(name, lease.clone());
                    lease
                };
                anyhow::Ok(http::Response::new(Body::from(answer.to_string().into_bytes())))
            }
        });
        let mut service = Service::new("lb", Default::default());
        let shards = Candidate::new(&mut service, Leases::new(kube::Client::new(server, "ns"), "ns", "lb"))
            .stand(&mut service);
        sleep(lease::RENEWAL).await;
        let tenure = shards.tenure("key");
        assert!(tenure.is_some());
        stalls.store(true, Relaxed);
        for _ in 0..30 {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(shards.tenure("key"), tenure);
        }
        stored.lock().retain(|name, _| !name.contains("replica"));
        sleep(lease::DURATION).await;
        assert_eq!(shards.held(), [0; 0]);
    }

    #[test]
    fn keys_keep_their_shards_from_release_to_release() {
        // The first bytes of their SHA-256 are 0xe3 and 0xba.
        assert_eq!([shard_of(""), shard_of("abc")], [3, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn replicas_take_nothing_from_the_living_and_end_with_even_shares(
            replicas in 1..6usize,
            start in prop::collection::vec(prop::option::of(0..6usize), COUNT as usize),
        ) {
            let members: Vec<_> = (0..replicas).map(|n| n.to_string()).collect();
            let mut holders: Vec<_> = start.iter().map(|holder| members.get((*holder)?)).collect();
            for me in members.iter().chain(&members) {
                for (shard, holder) in (0..).zip(&mut holders) {
                    match step(shard, holder.map(String::as_str), &members, me) {
                        Step::Take => prop_assert_eq!(holder.replace(me), None),
                        Step::Release => prop_assert_eq!(holder.take(), Some(me)),
                        Step::Keep | Step::Leave => {}
                    }
                }
            }
            let shares: Vec<_> = members.iter().map(|me| holders.iter().filter(|h| **h == Some(me)).count()).collect();
            prop_assert_eq!(shares.iter().sum::<usize>(), COUNT as usize);
            prop_assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1);
        }
    }
}
