//! The watcher's client: one stream of changes that outlives connections and replicas.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use kuryr_config::Config;
use kuryr_proto::{Key, Kind, SubscribeRequest, SubscribeResponse, Version, watcher_client::WatcherClient};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Streaming, service::Routes, transport::Endpoint};

use super::{Change, Parts, assembler::Assembler};
use crate::{
    Service,
    k8s::{self, Cluster, describe},
    process::{
        backoff::Backoff,
        grpc::KEEPALIVE,
        health::{Condition, Probe},
    },
    stream::directory::Directory,
};

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
/// Each agent's try costs the API server a list of Leases and two reviews, so all together try at most this often.
const TURN: Duration = Duration::from_millis(2);
/// A replica may have to list the cluster again before it answers.
const OPEN_DEADLINE: Duration = Duration::from_secs(40);
/// How long the watcher may take to show an object that this process wrote.
const ECHO: Duration = Duration::from_secs(30);

/// Where the stream comes from.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "a service has one")]
pub enum Source {
    /// Any replica that the directory lists.
    Shared { directory: Directory, token_file: PathBuf },
    /// A watcher in this process, on its socket.
    Local(PathBuf),
    /// A watcher with no socket, as in a simulation. This gives the one to try next.
    Direct(Arc<dyn Fn() -> Result<Routes> + Send + Sync>),
}

impl Source {
    /// `None` for a process with no token, which no shared watcher would serve.
    pub fn shared(config: &Config, cluster: &Cluster) -> Option<Self> {
        let token_file = config.watcher.token_file.clone().or_else(|| k8s::token_file(&config.kubernetes))?;
        let directory = Directory::new(cluster.client.clone(), &config.kubernetes.lease_namespace);
        Some(Self::Shared { directory, token_file })
    }
}

/// The newest resource version of each kind that this process has seen or written.
#[derive(Clone, Default)]
pub struct Versions {
    newest: Arc<Mutex<HashMap<Kind, u64>>>,
    /// Own writes that the stream may have yet to show.
    unheard: Arc<Mutex<HashMap<Key, Instant>>>,
}

impl Versions {
    pub fn advance(&self, kind: Kind, version: u64) {
        self.newest.lock().entry(kind).and_modify(|known| *known = version.max(*known)).or_insert(version);
    }

    /// Call it after putting an own write into a view. The watcher says nothing of an object that came and went
    /// unseen, so if it does not show this one in time, the subscription gives its removal.
    pub fn wrote(&self, kind: Kind, namespace: &str, name: &str, version: u64) {
        self.advance(kind, version);
        let key = Key { kind, namespace: namespace.to_owned(), name: name.to_owned() };
        self.unheard.lock().insert(key, Instant::now());
    }

    fn take_overdue(&self, is_known: impl Fn(&Key) -> bool) -> Vec<Key> {
        let mut unheard = self.unheard.lock();
        unheard.retain(|key, _| !is_known(key));
        unheard.extract_if(|_, since| since.elapsed() >= ECHO).map(|(key, _)| key).collect()
    }

    fn all(&self) -> Vec<Version> {
        let versions = self.newest.lock();
        versions
            .iter()
            .map(|(kind, version)| Version { kind: (*kind).into(), resource_version: *version })
            .collect()
    }
}

pub struct Subscription {
    source: Source,
    request: SubscribeRequest,
    pub versions: Versions,
    condition: Condition,
    backoff: Backoff,
    stream: Option<Streaming<SubscribeResponse>>,
    assembler: Assembler,
    /// How many lose their streams when this one does.
    crowd: u32,
    /// For a proxy: when the watcher learnt of the changes last given. `None` for a snapshot.
    pub changed_at: Option<Timestamp>,
}

impl Subscription {
    /// An empty `node` asks for the objects of all nodes.
    pub fn new(service: &Service, source: Source, kinds: &[Kind], node: &str) -> Self {
        let kinds = kinds.iter().map(|kind| (*kind).into()).collect();
        let request = SubscribeRequest { kinds, node: node.to_owned(), ..Default::default() };
        Self::named("watcher", service, source, request)
    }

    /// For a service's second stream, which its readiness lists under `name`.
    pub fn named(name: &str, service: &Service, source: Source, request: SubscribeRequest) -> Self {
        Self {
            source,
            request,
            versions: Versions::default(),
            condition: service.health.condition(name, Probe::Ready),
            backoff: RECONNECT,
            stream: None,
            assembler: Assembler::default(),
            crowd: 0,
            changed_at: None,
        }
    }

    /// The next changes. The first call gives a whole snapshot, and the first after each reconnection gives all
    /// that a new one changes: no caller ever sees part of one.
    pub async fn next(&mut self) -> Vec<Change> {
        self.next_in_parts().await.into_iter().flatten().collect()
    }

    pub async fn next_in_parts(&mut self) -> Parts {
        loop {
            match self.receive().await {
                Ok(Some(changes)) => {
                    self.backoff.reset();
                    self.condition.pass();
                    return changes;
                }
                Ok(None) => {}
                Err(error) => {
                    let is_first = self.stream.take().is_some();
                    self.condition.fail(error);
                    sleep(self.backoff.failed().max(stagger(self.crowd, is_first))).await;
                }
            }
        }
    }

    /// A new snapshot, for a caller that has dropped all that it was given.
    pub(crate) async fn start_over(&mut self) -> Parts {
        (self.stream, self.assembler) = (None, Assembler::default());
        self.next_in_parts().await
    }

    async fn receive(&mut self) -> Result<Option<Parts>> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                self.assembler.begin_snapshot();
                let request =
                    SubscribeRequest { not_older_than: self.versions.all(), ..self.request.clone() };
                self.stream.insert(open(&self.source, request).await?)
            }
        };
        let mut changes = None;
        if let Ok(message) = timeout(ECHO / 3, stream.message()).await {
            let message = message.map_err(|status| anyhow!("the stream broke: {}", status.message()))?;
            let message = message.ok_or_else(|| anyhow!("the watcher stopped"))?;
            for version in &message.versions {
                self.versions.advance(version.kind(), version.resource_version);
            }
            if !self.request.node.is_empty() || self.request.for_proxy {
                self.crowd = message.nodes;
            }
            let is_timed = message.changed_us > 0 && !self.assembler.is_in_snapshot();
            self.changed_at = Timestamp::from_microsecond(message.changed_us).ok().filter(|_| is_timed);
            changes = self.assembler.accept(message);
        }
        if !self.assembler.is_in_snapshot() {
            for key in self.versions.take_overdue(|key| self.assembler.knows(key)) {
                changes.get_or_insert_default().push(vec![Change::Remove(key)]);
            }
        }
        Ok(changes)
    }
}

/// The least wait before a try, for one of a crowd.
fn stagger(crowd: u32, is_first: bool) -> Duration {
    (TURN * crowd).mul_f64(fastrand::f64() + if is_first { 0.0 } else { 0.5 })
}

async fn open(source: &Source, request: SubscribeRequest) -> Result<Streaming<SubscribeResponse>> {
    let (directory, token_file) = match source {
        Source::Local(socket) => {
            return subscribe(
                Endpoint::from_shared(format!("unix:{}", socket.display()))?,
                Request::new(request),
            )
            .await;
        }
        Source::Direct(find) => return ask(WatcherClient::new(find()?).subscribe(request)).await,
        Source::Shared { directory, token_file } => (directory, token_file),
    };
    let mut failures = Vec::new();
    for watcher in directory.watchers().await? {
        let headers = [(http::header::AUTHORIZATION, k8s::bearer(token_file)?)].into_iter().collect();
        let mut request = Request::new(request.clone());
        *request.metadata_mut() = tonic::metadata::MetadataMap::from_headers(headers);
        match subscribe(watcher.endpoint()?, request).await {
            Ok(stream) => {
                tracing::info!("subscribed to the watcher at {}", watcher.address);
                return Ok(stream);
            }
            Err(error) => failures.push(format!("{}: {error}", watcher.address)),
        }
    }
    if failures.is_empty() {
        bail!(
            "no watcher has a Lease; start `kuryr watcher` or kuryr-k8s-controller, with the same lease_namespace"
        );
    }
    failures.sort();
    bail!("no watcher serves this process: {}", failures.join("; "))
}

async fn subscribe(
    endpoint: Endpoint,
    request: Request<SubscribeRequest>,
) -> Result<Streaming<SubscribeResponse>> {
    let endpoint = endpoint
        .connect_timeout(KEEPALIVE)
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    let channel = timeout(KEEPALIVE, endpoint.connect()).await?.map_err(|error| anyhow!(describe(&error)))?;
    ask(WatcherClient::new(channel).subscribe(request)).await
}

async fn ask<T>(call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>) -> Result<T> {
    let response = timeout(OPEN_DEADLINE, call).await?;
    Ok(response.map_err(|status| anyhow!("{}", status.message()))?.into_inner())
}

#[cfg(test)]
mod tests {
    use kuryr_proto::Node;

    use super::*;

    fn node(name: &str) -> Body {
        Body::Node(Node { name: name.into(), ..Default::default() })
    }

    #[tokio::test(start_paused = true)]
    async fn an_own_write_that_the_stream_never_shows_is_taken_back_once() {
        let (versions, known) = (Versions::default(), |key: &Key| key.name == "shown");
        ["shown", "ghost"].into_iter().for_each(|name| versions.wrote(Kind::Node, "", name, 1));
        assert_eq!(versions.take_overdue(known), []);
        tokio::time::advance(ECHO).await;
        assert_eq!(versions.take_overdue(|_| false), [node("ghost").key()]);
        assert_eq!(versions.take_overdue(|_| false), []);
    }

    #[test]
    fn agents_come_back_at_the_same_rate_in_a_cluster_of_any_size() {
        fastrand::seed(1);
        for nodes in [1000, 5000] {
            let first_second = (0..nodes).filter(|_| stagger(nodes, true) < Duration::from_secs(1)).count();
            assert!((350..650).contains(&first_second), "{first_second} of {nodes}");
            assert!((0..100).all(|_| stagger(nodes, false) >= TURN * nodes / 2));
        }
    }
}
