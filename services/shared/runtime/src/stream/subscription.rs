//! The watcher's client: one stream of changes that outlives connections and replicas.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use kuryr_config::Config;
use kuryr_proto::{
    Key, Kind, Object, Removal, SubscribeRequest, Version,
    encoded::{SubscribeResponse, watcher_client::WatcherClient},
    object::Body,
};
use prost::Message as _;
use tokio::time::{sleep, timeout};
use tonic::{Request, Streaming, transport::Endpoint};

use super::{
    Change, Parts,
    assembler::{Assembler, Message},
};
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

/// No object may break a stream. The API server takes 3 MiB at most, and the watcher no more than doubles that.
const LARGEST_MESSAGE: usize = 16 << 20;
const RECONNECT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
/// Each agent's try costs the API server a list of Leases and two reviews, so all together try at most this often.
const TURN: Duration = Duration::from_millis(2);
/// A replica may have to list the cluster again before it answers.
const OPEN_DEADLINE: Duration = Duration::from_secs(40);

type Messages = Streaming<SubscribeResponse>;

/// Where the stream comes from.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "a service has one")]
pub enum Source {
    /// Any replica that the directory lists.
    Shared { directory: Directory, token_file: PathBuf },
    /// A watcher in this process, on its socket.
    Local(PathBuf),
    /// A watcher with no socket, as in a simulation. This gives the one to try next.
    #[cfg(feature = "simulation")]
    Direct(std::sync::Arc<dyn Fn() -> Result<tonic::service::Routes> + Send + Sync>),
}

impl Source {
    /// `None` for a process with no token, which no shared watcher would serve.
    pub fn shared(config: &Config, cluster: &Cluster) -> Option<Self> {
        let token_file = config.watcher.token_file.clone().or_else(|| k8s::token_file(&config.kubernetes))?;
        let directory = Directory::new(cluster.client.clone(), &config.kubernetes.lease_namespace);
        Some(Self::Shared { directory, token_file })
    }
}

pub struct Subscription {
    source: Source,
    request: SubscribeRequest,
    /// The last that a watcher has given of each kind. After a restore of etcd, that is not the highest.
    pub versions: HashMap<Kind, u64>,
    condition: Condition,
    backoff: Backoff,
    stream: Option<Messages>,
    assembler: Assembler,
    hasher: RandomState,
    /// Cuts an object down to what this subscriber needs, before a snapshot holds it. It may leave pods out.
    pub thin: Option<fn(Body) -> Option<Body>>,
    /// The pods that it has let through.
    kept: HashSet<Key>,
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
            versions: HashMap::new(),
            condition: service.health.condition(name, Probe::Ready),
            backoff: RECONNECT,
            stream: None,
            assembler: Assembler::default(),
            hasher: RandomState::new(),
            thin: None,
            kept: HashSet::new(),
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
            if let Some(changes) = self.try_next(&mut |_| ()).await {
                return changes;
            }
        }
    }

    /// Takes a new snapshot, and gives each part as it comes, for an index that nothing reads before this returns.
    /// Held back, a snapshot would take as much room as the index. `see` gets each object, before `thin` does.
    pub(crate) async fn load(&mut self, mut apply: impl FnMut(Vec<Change>), mut see: impl FnMut(&Body)) {
        self.stream = None;
        loop {
            match self.try_next(&mut see).await {
                Some(rest) => return rest.into_iter().for_each(apply),
                None => self.assembler.release().into_iter().for_each(&mut apply),
            }
        }
    }

    /// `None` after part of a snapshot, or after a failure and its pause.
    async fn try_next(&mut self, see: &mut impl FnMut(&Body)) -> Option<Parts> {
        match self.receive(see).await {
            Ok(changes) => changes.inspect(|_| {
                self.backoff.reset();
                self.condition.pass();
            }),
            Err(error) => {
                let is_first = self.stream.take().is_some();
                self.condition.fail(error);
                sleep(self.backoff.failed().max(stagger(self.crowd, is_first))).await;
                None
            }
        }
    }

    async fn receive(&mut self, see: &mut impl FnMut(&Body)) -> Result<Option<Parts>> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                self.assembler.begin_snapshot();
                self.kept.clear();
                let version = |(kind, version): (&Kind, &u64)| Version {
                    kind: (*kind).into(),
                    resource_version: *version,
                };
                let not_older_than = self.versions.iter().map(version).collect();
                let request = SubscribeRequest { not_older_than, ..self.request.clone() };
                self.stream.insert(open(&self.source, request).await?)
            }
        };
        let message =
            stream.message().await.map_err(|status| anyhow!("the stream broke: {}", status.message()))?;
        let message = message.ok_or_else(|| anyhow!("the watcher stopped"))?;
        let changes = self.decode(message.removals, message.upserts, see)?;
        self.versions.extend(message.versions.iter().map(|it| (it.kind(), it.resource_version)));
        if !self.request.node.is_empty() || self.request.for_proxy {
            self.crowd = message.nodes;
        }
        let is_timed = message.changed_us > 0 && !self.assembler.is_in_snapshot();
        self.changed_at = Timestamp::from_microsecond(message.changed_us).ok().filter(|_| is_timed);
        Ok(self.assembler.accept(changes, message.snapshot_complete))
    }

    fn decode(
        &mut self,
        removals: Vec<Removal>,
        upserts: Vec<Vec<u8>>,
        see: &mut impl FnMut(&Body),
    ) -> Result<Message> {
        let mut changes = Vec::with_capacity(removals.len() + upserts.len());
        for key in removals.into_iter().map(Key::from) {
            self.kept.remove(&key);
            changes.push((Change::Remove(key), 0));
        }
        for bytes in upserts {
            // A newer watcher may know kinds that this release does not.
            let change = Object::decode(&*bytes)?.body.inspect(&mut *see).and_then(|body| self.cut(body));
            changes.extend(change.map(|change| (change, self.hasher.hash_one(bytes))));
        }
        Ok(changes)
    }

    /// A pod that is no longer let through counts as removed.
    fn cut(&mut self, body: Body) -> Option<Change> {
        let Some(thin) = self.thin else { return Some(Change::Upsert(body)) };
        let pod = (body.kind() == Kind::Pod).then(|| body.key());
        let Some(body) = thin(body) else { return self.kept.take(&pod?).map(Change::Remove) };
        self.kept.extend(pod);
        Some(Change::Upsert(body))
    }
}

/// The least wait before a try, for one of a crowd.
fn stagger(crowd: u32, is_first: bool) -> Duration {
    (TURN * crowd).mul_f64(fastrand::f64() + if is_first { 0.0 } else { 0.5 })
}

async fn open(source: &Source, request: SubscribeRequest) -> Result<Messages> {
    let (directory, token_file) = match source {
        Source::Local(socket) => {
            let endpoint = Endpoint::from_shared(format!("unix:{}", socket.display()))?;
            return subscribe(endpoint, Request::new(request)).await;
        }
        #[cfg(feature = "simulation")]
        Source::Direct(find) => {
            return ask(WatcherClient::new(find()?)
                .max_decoding_message_size(LARGEST_MESSAGE)
                .subscribe(request))
            .await;
        }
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

async fn subscribe(endpoint: Endpoint, request: Request<SubscribeRequest>) -> Result<Messages> {
    let endpoint = endpoint.http2_keep_alive_interval(KEEPALIVE).keep_alive_timeout(KEEPALIVE);
    let endpoint = endpoint.connect_timeout(KEEPALIVE);
    let channel = timeout(KEEPALIVE, endpoint.connect()).await?.map_err(|error| anyhow!(describe(&error)))?;
    ask(WatcherClient::new(channel).max_decoding_message_size(LARGEST_MESSAGE).subscribe(request)).await
}

async fn ask<T>(call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>) -> Result<T> {
    let response = timeout(OPEN_DEADLINE, call).await?;
    Ok(response.map_err(|status| anyhow!("{}", status.message()))?.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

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
