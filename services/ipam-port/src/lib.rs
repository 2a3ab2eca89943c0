//! ipam-port: gives each pod a Neutron port, from its node's stock if it can.
//!
//! ```text
//! watcher ─> view ─┬─> node ─── plan ──> the ledger, then jobs ─> Neutron ─> findings ─┐
//!                  │    ^──────────────────────────────────────────────────────────────┘
//!                  ├─> pod ──> KuryrPort, finalizers
//!                  ├─> keeper ── stock ──> each node's grant
//!                  └─> sweep ──> nodes to audit
//! ```
//!
//! `view`, `plan`, `work` and `stock` are pure.

mod api;
mod jobs;
mod keeper;
mod metrics;
mod node;
mod plan;
mod pod;
mod ports;
mod stock;
mod sweep;
mod view;
mod work;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use kuryr_cloud::Cloud;
use kuryr_config::{Config, Sources};
use kuryr_proto::{Kind, ObjectName};
use kuryr_runtime::{
    Service, Stop,
    events::Events,
    grpc::RuntimeDir,
    kubernetes::Cluster,
    lease::Leases,
    queue::Queue,
    shards::{Shards, Tenure},
    subscription::{Source, Subscription, Versions},
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{keeper::Keeper, metrics::Metrics, plan::Policy, ports::Ports, view::View, work::Work};

const KINDS: [Kind; 4] = [Kind::Pod, Kind::Node, Kind::KuryrNode, Kind::KuryrPort];
/// A reconcile calls only the API server; calls to the cloud run apart from it.
const DEADLINE: Duration = Duration::from_secs(10);
const NODE_WORKERS: usize = 32;
const POD_WORKERS: usize = 8;

/// What the parts of the service share. Lock `view` before `work`.
struct Ipam {
    policy: Policy,
    default_bridge: String,
    client: kube::Client,
    ports: Ports,
    shards: Shards,
    events: Events,
    metrics: Metrics,
    versions: Versions,
    view: Mutex<View>,
    view_changed: Notify,
    work: Mutex<HashMap<String, (Tenure, Work)>>,
    keeper: Keeper,
    nodes: Arc<Queue<String>>,
    pods: Arc<Queue<ObjectName>>,
}

/// `sources` is read again for new credentials.
pub async fn run(
    config: Arc<Config>,
    sources: Sources,
    cluster: Cluster,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new("ipam-port", stop);
    if !config.kubernetes.pods {
        return service
            .idle("pods", config.health_server.port, config.prometheus_exporter.controller_exporter_port)
            .await;
    }
    let dir = RuntimeDir::claim(&config.default.runtime_dir, service.name)?;
    let policy = Policy::new(&config).context("[neutron_defaults] needs project and pod_subnet")?;
    let cloud = Cloud::from_sources(sources, &mut service.registry)?;
    let metrics = Metrics::new(&mut service.registry);
    let (nodes, pods) = (Queue::new("node", &mut service.registry), Queue::new("pod", &mut service.registry));
    let kinds = Vec::from_iter(
        KINDS.into_iter().chain(config.kubernetes.services.then_some(Kind::KuryrLoadBalancer)),
    );
    let mut subscription = Subscription::new(&service, source, &kinds, "");
    service
        .serve_http(config.health_server.port, config.prometheus_exporter.controller_exporter_port)
        .await?;

    let Some((cluster_id, snapshot)) =
        service.learn_cluster(&cluster, &config.kubernetes, &mut subscription).await
    else {
        return service.wait().await;
    };
    let mut view = View::default();
    view.apply(snapshot);

    let client = cluster.client;
    let leases = Leases::new(client.clone(), &config.kubernetes.lease_namespace, "ipam-port");
    let ipam = Arc::new(Ipam {
        ports: Ports::new(cloud, &cluster_id, &config.neutron_defaults.resource_tags, policy.class.clone()),
        default_bridge: config.neutron_defaults.ovs_bridge.clone().unwrap_or_else(|| "br-int".into()),
        shards: Shards::start(&mut service, leases),
        events: Events::start(&mut service, client.clone(), "kuryr-controller", config.kubernetes.use_events),
        versions: subscription.versions.clone(),
        view: Mutex::new(view),
        view_changed: Notify::new(),
        work: Mutex::default(),
        keeper: Keeper::default(),
        policy,
        client,
        metrics,
        nodes: nodes.clone(),
        pods: pods.clone(),
    });
    let (for_nodes, for_pods, stop) = (ipam.clone(), ipam.clone(), service.stop.clone());
    service.spawn_draining(async move {
        tokio::join!(
            nodes.run(NODE_WORKERS, DEADLINE, stop.clone(), |name| for_nodes.clone().reconcile_node(name)),
            pods.run(POD_WORKERS, DEADLINE, stop, |key| for_pods.clone().reconcile_pod(key)),
        );
        Ok(())
    });
    service.spawn(ipam.clone().follow(subscription));
    service.spawn(ipam.clone().keep_stock());
    let sweeper = ipam.clone();
    service.sweep_regularly("neutron", &ipam.shards, config.kubernetes.watch_reconcile_period, move || {
        let ipam = sweeper.clone();
        async move { ipam.sweep().await.map(drop) }
    });
    service.serve_locally(dir, api::routes(ipam))?;
    service.wait().await
}

impl Ipam {
    /// Turns changes in the cluster, and in the shards that we hold, into work.
    async fn follow(self: Arc<Self>, mut subscription: Subscription) -> Result<()> {
        let changes = async {
            loop {
                let changes = subscription.next().await;
                let touched = self.view.lock().apply(changes);
                for node in &touched.lost_ledgers {
                    self.with_work(node, Work::require_audit);
                }
                self.touch(touched);
            }
        };
        let shards = async {
            let mut shards = self.shards.clone();
            loop {
                self.work.lock().retain(|node, (tenure, _)| self.shards.tenure(node) == Some(*tenure));
                let everything = self.view.lock().everything();
                self.touch(everything);
                shards.changed().await;
            }
        };
        tokio::select! {
            never = changes => never,
            never = shards => never,
        }
    }

    fn touch(&self, touched: view::Touched) {
        touched.nodes.into_iter().for_each(|node| self.nodes.push(node));
        touched.pods.into_iter().for_each(|pod| self.pods.push(pod));
        self.view_changed.notify_waiters();
        self.keeper.wake();
    }

    /// `None` if the node is another replica's.
    fn with_work<T>(&self, node: &str, change: impl FnOnce(&mut Work) -> T) -> Option<T> {
        self.with_work_of(node, self.shards.tenure(node)?, change)
    }

    /// `None` if that tenure is over. What it learnt is then dropped; the next holder's audit finds it.
    fn with_work_of<T>(&self, node: &str, tenure: Tenure, change: impl FnOnce(&mut Work) -> T) -> Option<T> {
        self.shards.tenure(node).filter(|present| *present == tenure)?;
        let mut all = self.work.lock();
        let entry = all.entry(node.to_owned()).or_insert_with(|| (tenure, Work::default()));
        if entry.0 != tenure {
            *entry = (tenure, Work::default());
        }
        Some(change(&mut entry.1))
    }
}

/// To the millisecond, as the watcher carries times.
fn now() -> Timestamp {
    Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap_or_default()
}
