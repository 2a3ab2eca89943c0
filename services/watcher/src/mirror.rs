//! Keeps the hub equal to the API server: a list, then watches, for each kind.
//!
//! kube's own watcher hides resource versions, which subscribers need in order never to go back in time.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use futures::StreamExt;
use kube::{
    Client,
    api::{GetParams, WatchEvent, WatchParams},
    core::Request,
};
use kuryr_config::Config;
use kuryr_proto::{Key, Kind, Version, object::Body, pod::Life};
use kuryr_runtime::{
    Service,
    k8s::{Cluster, describe, status, version},
    process::{
        backoff::Backoff,
        health::{Condition, Probe},
        telemetry::PodTrace,
    },
};
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    hub::Hub,
    listing,
    normalize::{Watched, resource},
    packed::Packed,
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(3));
/// How long after the API server should have ended a watch it counts as silently lost.
const OVERDUE: Duration = Duration::from_secs(3);
/// How long a kind may fail before its subscribers are sent to look for a better replica.
const STALE: Duration = Duration::from_secs(10);
/// How long a subscriber that is ahead waits for the watch, before it asks for a list.
const PATIENCE: Duration = Duration::from_millis(300);
/// The least time between two lists that subscribers asked for.
const LIST_SPACING: Duration = Duration::from_secs(5);

type ByKind = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Mirrors {
    pub hub: Arc<Mutex<Hub>>,
    pub subscribers: Gauge,
    kinds: HashMap<Kind, Arc<Progress>>,
    failed_at: Arc<Mutex<Option<Instant>>>,
    client: Client,
    timeout: Duration,
    changes: ByKind,
    lists: ByKind,
}

#[derive(Default)]
struct Progress {
    state: watch::Sender<State>,
    list_wanted: Notify,
}

#[derive(Default)]
struct State {
    /// When the last complete list began.
    listed: Option<Instant>,
    /// Why this kind cannot be served.
    fault: Option<String>,
}

impl Mirrors {
    pub fn new(service: &mut Service, config: &Config, cluster: &Cluster) -> Self {
        let (subscribers, changes, lists) = (Gauge::default(), ByKind::default(), ByKind::default());
        let registry = &mut service.registry;
        registry.register("kuryr_watcher_subscribers", "Open streams", subscribers.clone());
        let help = "Watch events that changed a field in use";
        registry.register("kuryr_watcher_changes", help, changes.clone());
        registry.register("kuryr_watcher_lists", "Full listings", lists.clone());
        let (client, timeout) = (cluster.client.clone(), config.kubernetes.watch_read_timeout);
        Self {
            hub: Arc::default(),
            subscribers,
            kinds: HashMap::new(),
            failed_at: Arc::default(),
            client,
            timeout,
            changes,
            lists,
        }
    }

    pub fn add<T: Watched>(&mut self, service: &mut Service, field_selector: Option<String>) {
        let (group, plural) = resource(T::KIND).unwrap_or_default();
        let mirror = Mirror {
            failed_at: self.failed_at.clone(),
            hub: self.hub.clone(),
            progress: self.kinds.entry(T::KIND).or_default().clone(),
            client: self.client.clone(),
            request: listing::request::<T>(),
            name: [plural, group].join(".").trim_end_matches('.').to_owned(),
            field_selector,
            timeout: self.timeout,
            condition: service.health.condition(plural, Probe::Ready),
            changes: self.changes.get_or_create_owned(&[("kind", plural)]),
            lists: self.lists.get_or_create_owned(&[("kind", plural)]),
        };
        service.spawn(mirror.run::<T>());
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.kinds.contains_key(&kind)
    }

    /// Waits until the kind is listed, and no older than what the subscriber has.
    pub async fn catch_up(&self, kind: Kind, seen: &[Version]) -> Result<(), String> {
        let wanted = seen.iter().filter(|it| it.kind() == kind).map(|it| it.resource_version).max();
        let (progress, asked) = (&self.kinds[&kind], Instant::now());
        let mut states = progress.state.subscribe();
        loop {
            let (listed, fault) = {
                let state = states.borrow_and_update();
                (state.listed, state.fault.clone())
            };
            // A list that began after the call is newer than anything that the caller can have seen,
            // even if its version is lower, as after a restore of etcd.
            match (listed, fault) {
                (_, Some(fault)) => return Err(fault),
                (Some(at), _) if at >= asked || Some(self.hub.lock().version(kind)) >= wanted => {
                    return Ok(());
                }
                // The watch of a quiet kind may not move on for a minute.
                (Some(_), _) if asked.elapsed() >= PATIENCE => progress.list_wanted.notify_waiters(),
                _ => {}
            }
            let _ = timeout(PATIENCE / 4, states.changed()).await;
        }
    }

    /// Ends, with the reason, when one of the kinds has gone stale.
    pub async fn stale(&self, kinds: &[Kind]) -> String {
        let faults = kinds.iter().map(|kind| {
            Box::pin(async {
                let mut states = self.kinds[kind].state.subscribe();
                let state = states.wait_for(|state| state.fault.is_some()).await;
                state.ok().and_then(|state| state.fault.clone()).unwrap_or_default()
            })
        });
        futures::future::select_all(faults).await.0
    }
}

struct Mirror {
    /// When any kind last failed.
    failed_at: Arc<Mutex<Option<Instant>>>,
    hub: Arc<Mutex<Hub>>,
    progress: Arc<Progress>,
    client: Client,
    request: Request,
    name: String,
    field_selector: Option<String>,
    timeout: Duration,
    condition: Condition,
    changes: Counter,
    lists: Counter,
}

#[derive(Clone, Copy)]
enum Next {
    List,
    Watch,
    /// For a CRD to be installed.
    Wait,
}

impl Mirror {
    async fn run<T: Watched>(self) -> Result<()> {
        let (mut next, mut backoff, mut failing_since) = (Next::List, RETRY, None);
        let (mut may_list, mut is_repeat) = (Instant::now(), false);
        loop {
            let began = Instant::now();
            let result = match next {
                Next::List => self.list::<T>().await.map(|next| {
                    is_repeat = !is_repeat && self.may_predate_a_restore(began);
                    if is_repeat { Next::List } else { next }
                }),
                Next::Wait => {
                    failing_since = None;
                    self.condition.pass();
                    sleep(LIST_SPACING).await;
                    Ok(Next::List)
                }
                Next::Watch => tokio::select! {
                    result = self.watch::<T>(&mut failing_since) => result,
                    () = async { sleep_until(may_list).await; self.progress.list_wanted.notified().await } => {
                        may_list = Instant::now() + LIST_SPACING;
                        Ok(Next::List)
                    }
                },
            };
            match result {
                Ok(step) => {
                    // Only a watch that has worked shows that the failures are over.
                    if matches!(std::mem::replace(&mut next, step), Next::Watch | Next::Wait) {
                        backoff.reset();
                    }
                }
                Err(error) if is_uninstalled::<T>(&error) => next = Next::List,
                Err(error) => {
                    *self.failed_at.lock() = Some(Instant::now());
                    let reason = self.explain(&error);
                    self.condition.fail(&reason);

                    let stale = failing_since.get_or_insert_with(Instant::now).elapsed() > STALE;
                    self.progress.state.send_if_modified(|state| {
                        (stale || state.listed.is_none()) && state.fault.replace(reason).is_none()
                    });
                    // etcd may be restored while the API server is away, and a watch that resumes would not tell.
                    next = Next::List;
                    sleep(backoff.failed()).await;
                }
            }
        }
    }

    /// Whether the answer to a call made then may have been on its way while etcd was restored.
    fn may_predate_a_restore(&self, asked: Instant) -> bool {
        asked.elapsed() > LIST_SPACING && *self.failed_at.lock() > Some(asked)
    }

    fn explain(&self, error: &anyhow::Error) -> String {
        match error.downcast_ref().and_then(status) {
            Some(404) if self.name.ends_with(".openstack.org") => {
                format!("the CRD {} is missing; install it with `kuryr crds | kubectl apply -f -`", self.name)
            }
            Some(404) if self.name == "routes.route.openshift.io" => {
                "the cluster has no OpenShift Routes; take ocproute out of [kubernetes] enabled_handlers"
                    .into()
            }
            _ => format!("cannot watch {}: {}", self.name, describe(error.as_ref())),
        }
    }

    async fn list<T: Watched>(&self) -> Result<Next> {
        let began = Instant::now();
        let (listed, version, next) =
            match listing::list::<T>(&self.client, self.field_selector.clone(), self.timeout).await {
                Err(error) if is_uninstalled::<T>(&error) => (BTreeMap::new(), 0, Next::Wait),
                listed => listed.map(|(listed, version)| (listed, version, Next::Watch))?,
            };
        self.check_list(T::KIND, &listed).await?;
        let mut hub = self.hub.lock();
        hub.replace(T::KIND, listed);
        hub.advance(T::KIND, version);
        drop(hub);
        self.lists.inc();
        self.progress.state.send_replace(State { listed: Some(began), fault: None });
        Ok(next)
    }

    /// A broken server can list nothing. Passed on, that would empty every pool and every policy's peers.
    async fn check_list(&self, kind: Kind, listed: &BTreeMap<Key, Packed>) -> Result<()> {
        ensure!(kind != Kind::Namespace || !listed.is_empty(), "its list lacks even kube-system");
        let missing = self.hub.lock().missing_from(kind, listed).next();
        let Some(Key { namespace, name, .. }) = missing.filter(|_| self.field_selector.is_none()) else {
            return Ok(());
        };
        let mut request = self.request.clone();
        if let Some((api, plural)) = request.url_path.rsplit_once('/').filter(|_| !namespace.is_empty()) {
            request.url_path = format!("{api}/namespaces/{namespace}/{plural}");
        }
        let read = self.client.request_text(request.get_metadata(&name, &GetParams::default())?);
        match timeout(self.timeout, read).await? {
            Ok(_) => bail!("its list lacks {name:?}, which exists"),

            Err(error) if status(&error) == Some(404) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// One watch, which the API server ends after `timeout`. So a silent loss shows as a missing end.
    async fn watch<T: Watched>(&self, failing_since: &mut Option<Instant>) -> Result<Next> {
        let seconds = self.timeout.as_secs().clamp(1, 290);
        let mut params = WatchParams::default().timeout(seconds as u32);
        params.field_selector = self.field_selector.clone();
        let request = self.request.watch(&params, &self.hub.lock().version(T::KIND).to_string())?;
        let soonest_end = Instant::now() + Duration::from_millis(500);
        let watch = async {
            let mut events = std::pin::pin!(self.client.request_events::<T>(request).await?);
            *failing_since = None;
            self.condition.pass();
            while let Some(event) = events.next().await {
                match event? {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => self.apply(object, true),
                    WatchEvent::Deleted(object) => self.apply(object, false),
                    WatchEvent::Bookmark(mark) => {
                        self.hub.lock().advance(T::KIND, mark.metadata.resource_version.parse()?)
                    }
                    WatchEvent::Error(status) => bail!(kube::Error::Api(status)),
                }
            }
            Ok(())
        };
        let result = timeout(Duration::from_secs(seconds) + OVERDUE, watch).await;
        sleep_until(soonest_end).await;
        match result.map_err(|_| anyhow!("the watch went silent"))? {
            // Our version is too old to resume from, or newer than the server's.
            Err(error) if matches!(error.downcast_ref().and_then(status), Some(410 | 504)) => {
                return Ok(Next::List);
            }
            // A proxy may cut a quiet connection.
            Err(error) if !matches!(error.downcast_ref(), Some(kube::Error::ReadEvents(_))) => {
                return Err(error);
            }
            _ => {}
        }
        // After a restore our version can be in the server's future. A watch from there is no error, and stays silent.
        let asked = Instant::now();
        let present = listing::version::<T>(&self.client, self.field_selector.clone(), self.timeout).await?;
        let is_behind = present < self.hub.lock().version(T::KIND);
        Ok(if is_behind || self.may_predate_a_restore(asked) { Next::List } else { Next::Watch })
    }

    fn apply<T: Watched>(&self, object: T, exists: bool) {
        let version = version(object.metadata());
        let body = object.normalize();
        let (key, mut hub) = (body.key(), self.hub.lock());
        let _span = exists.then(|| pod_start(hub.get(&key), &body));
        if hub.set(key, exists.then_some(body)) {
            self.changes.inc();
        }
        hub.advance(T::KIND, version);
    }
}

fn is_uninstalled<T: Watched>(error: &anyhow::Error) -> bool {
    T::IS_OPTIONAL && error.downcast_ref().and_then(status) == Some(404)
}

/// The root of a pod's trace, if this change is the pod's arrival on a node.
fn pod_start(old: Option<&Packed>, new: &Body) -> Option<tracing::Span> {
    let Body::Pod(pod) = new else { return None };
    let seen = matches!(old.and_then(|it| it.unpack().body), Some(Body::Pod(old)) if old.uid == pod.uid && !old.node.is_empty());
    (!seen && !pod.node.is_empty() && !pod.host_network && pod.life() == Life::Live).then(|| {
        let span =
            tracing::info_span!("pod scheduled", namespace = pod.namespace, pod = pod.name, node = pod.node);
        PodTrace::of(pod.runtime_uid()).begin(&span);
        span
    })
}
