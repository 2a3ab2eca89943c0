//! Collects failed connections from the kernel, for `kuryr flows` and a metric.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::{Stream, StreamExt, future::ready, stream};
use kuryr_proto::{FailedFlow, ListFlowsRequest, ObjectName};
use kuryr_runtime::process::clock;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use tokio::{
    sync::{
        broadcast::{self, error::RecvError},
        watch,
    },
    task::spawn_blocking,
    time::sleep,
};

use super::{
    ebpf::{self, links::Links},
    failures::{Attempts, Ended, Failure, History},
};
use crate::index::Index;

const PERIOD: Duration = Duration::from_secs(1);
/// A reader that falls further behind misses some. The counts that follow include them.
const BACKLOG: usize = 256;
/// Seconds for which a namespace keeps its metric after its last failure on this node.
const SERIES_LIFE: i64 = 3600;

type Labels = [(&'static str, String); 2];

pub struct Flows {
    history: Mutex<History>,
    news: broadcast::Sender<FailedFlow>,
    counts: Family<Labels, Counter>,
}

struct Collector {
    kernel: ebpf::Attempts,
    links: Links,
    attempts: Attempts,
    /// By link, from when its attempt was first seen: a Job's pod may be gone by the time that it has failed.
    pods: BTreeMap<u16, ObjectName>,
    series: BTreeMap<Labels, i64>,
}

impl Flows {
    pub fn new(registry: &mut Registry) -> Arc<Self> {
        let flows = Self {
            history: Mutex::default(),
            news: broadcast::Sender::new(BACKLOG),
            counts: Family::default(),
        };
        let help = "Connections of this node's pods that were refused or never answered";
        registry.register("kuryr_failed_connections", help, flows.counts.clone());
        Arc::new(flows)
    }

    pub(super) async fn collect(
        self: Arc<Self>,
        kernel: ebpf::Attempts,
        links: Links,
        index: watch::Receiver<Index>,
    ) -> Result<()> {
        let (attempts, pods, series) = Default::default();
        let mut collector = Collector { kernel, links, attempts, pods, series };
        loop {
            sleep(PERIOD).await;
            let (flows, index) = (self.clone(), index.clone());
            collector = spawn_blocking(move || collector.round(&flows, &index)).await?;
        }
    }

    pub fn list(&self, request: ListFlowsRequest) -> impl Stream<Item = FailedFlow> + use<> {
        let history = self.history.lock();
        let news = stream::unfold(request.follow.then(|| self.news.subscribe()), async |mut news| {
            loop {
                match news.as_mut()?.recv().await {
                    Ok(flow) => return Some((flow, news)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return None,
                }
            }
        });
        stream::iter(history.list()).chain(news).filter(move |flow| {
            let fits = |wanted: &str, given: &str| wanted.is_empty() || wanted == given;
            ready(fits(&request.namespace, &flow.namespace) && fits(&request.pod, &flow.pod))
        })
    }
}

impl Collector {
    fn round(mut self, flows: &Flows, index: &watch::Receiver<Index>) -> Self {
        let (present, now) = (self.kernel.all(), clock::now().as_second());
        let links = BTreeSet::from_iter(present.keys().map(|key| key.link));
        self.pods.retain(|link, _| links.contains(link));
        // By the link, since a pod can forge its address.
        for link in links {
            let (mac, index) = (self.links.mac_of_pod(link.into()), index.borrow());
            let port =
                index.ledger().and_then(|it| it.ports.iter().find(|port| Some(&port.mac) == mac.as_ref()));
            let holder = port.and_then(|port| port.holder.as_ref());
            self.pods.extend(holder.map(|it| (link, ObjectName::new(&it.namespace, &it.name))));
        }
        for Ended { key, reason } in self.attempts.review(&present, now) {
            let (backend, destination) = (self.kernel.take(&key), key.tuple.destination());
            let Some((pod, reason)) = self.pods.get(&key.link).zip(reason) else { continue };
            // Nobody answers from such an address.
            if destination.ip().is_multicast() || destination.ip() == std::net::Ipv4Addr::BROADCAST {
                continue;
            }
            let labels = [("namespace", pod.namespace.clone()), ("reason", reason.into())];
            flows.counts.get_or_create(&labels).inc();
            self.series.insert(labels, now);
            let failure = Failure {
                source: key.tuple.source().ip(),
                destination,
                backend,
                protocol: key.protocol,
                reason,
            };
            let mut history = flows.history.lock();
            let _ = flows.news.send(history.add(pod, failure, now));
        }
        for (labels, _) in self.series.extract_if(.., |_, last| now - *last > SERIES_LIFE) {
            flows.counts.remove(&labels);
        }
        self
    }
}
