//! ipam-port: gives each pod a Neutron port, from its node's stock if it can.
//!
//! ```text
//! watcher ─> view ─┬─> node ─── plan ──> the ledger, then jobs ─> Neutron ─> findings ─┐
//!   (with wants)   │    ^──────────────────────────────────────────────────────────────┘
//!                  ├─> pod ──> KuryrPort, finalizers, Events
//!                  ├─> networks ──> KuryrNetworks, and their networks, subnets and routers
//!                  ├─> inquiry ──> facts, back into the view
//!                  ├─> keeper ── stock ──> each node's grants
//!                  └─> sweep ──> nodes to audit
//! ```
//!
//! `view`, `wants`, `plan`, `work`, `stock` and `allotment` are pure.

mod allotment;
mod api;
mod audit;
mod class;
mod driver;
mod facts;
mod floating;
mod forwarding;
mod freshness;
mod host;
mod inheritance;
mod inquiry;
mod jobs;
mod keeper;
mod metrics;
mod nested;
mod networks;
mod node;
mod plan;
mod pod;
mod ports;
mod site;
mod stock;
mod sweep;
mod view;
mod wants;
mod work;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use kuryr_cloud::{Cloud, Origin};
use kuryr_config::{Config, GroupsDriver};
use kuryr_proto::{Kind, ObjectName};
use kuryr_runtime::{
    Service, Stop,
    controller::{
        orphans::Brake,
        queue::Queue,
        start::{News, Start},
    },
    k8s::{Cluster, events::Events},
    locks::Locks,
    process::grpc::RuntimeDir,
    sharding::shards::{Shards, Tenure},
    stream::subscription::{Source, Subscription, Versions},
};
use parking_lot::Mutex;

use crate::{
    facts::Question, keeper::Keeper, metrics::Metrics, networks::Networks, plan::Policy, pod::Echoes,
    ports::Ports, view::View, work::Work,
};
pub use crate::{
    forwarding::Reservation,
    inheritance::{Bequest, is_inherited},
    site::{Site, choose_parent},
};

const KINDS: [Kind; 7] = [
    Kind::Pod,
    Kind::Node,
    Kind::KuryrNode,
    Kind::KuryrPort,
    Kind::Namespace,
    Kind::StatefulSet,
    Kind::NetworkPolicy,
];
/// A reconcile calls only the API server; calls to the cloud run apart from it.
const DEADLINE: Duration = Duration::from_secs(10);
const NODE_WORKERS: usize = 32;
const POD_WORKERS: usize = 8;
/// For the work that does call the cloud.
const CLOUD_DEADLINE: Duration = Duration::from_secs(300);
const CLOUD_WORKERS: usize = 8;

/// What the parts of the service share. Lock `view` before `work`.
struct Ipam {
    config: Arc<Config>,
    follows_original: bool,
    policy: Policy,
    client: kube::Client,
    ports: Ports,
    shards: Shards,
    events: Events,
    brake: Brake,
    metrics: Metrics,
    versions: Versions,
    view: Mutex<View>,
    echoes: Echoes,
    work: Mutex<HashMap<String, (Tenure, Work)>>,
    keeper: Keeper,
    /// By node: one change at a time to its trunk, its address pairs or its NICs.
    carriers: Locks<String>,
    nodes: Arc<Queue<String>>,
    pods: Arc<Queue<ObjectName>>,
    questions: Arc<Queue<Question>>,
    networks: Networks,
}

pub async fn run(
    config: Arc<Config>,
    cloud: Origin,
    cluster: Cluster,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new("ipam-port", stop);
    let dir = RuntimeDir::claim(&config.default.runtime_dir, service.name)?;
    if !config.kubernetes.pods {
        return service
            .idle(
                dir,
                "enabled_handlers has no handler for pods",
                config.health_server.port,
                config.prometheus_exporter.controller_exporter_port,
            )
            .await;
    }
    let cloud = Cloud::open(cloud, &mut service.registry)?;
    let brake = Brake::new(&config.kubernetes, &mut service.registry);
    let metrics = Metrics::new(&mut service.registry);
    let (nodes, pods) = (Queue::new("node", &mut service.registry), Queue::new("pod", &mut service.registry));
    let (questions, networks) =
        (Queue::new("question", &mut service.registry), Networks::new(&mut service.registry));
    let optional = [
        config.kubernetes.services.then_some(Kind::KuryrLoadBalancer),
        config.kubernetes.services.then_some(Kind::EndpointSlice),
        config.ingress.is_on().then_some(Kind::KuryrRouter),
        config.kubernetes.namespace_subnets.then_some(Kind::KuryrNetwork),
        (config.kubernetes.groups_driver != GroupsDriver::Default).then_some(Kind::KuryrGroupSet),
        config.kubernetes.extra_interfaces.then_some(Kind::AttachmentDefinition),
        config.kubernetes.openshift_machines.then_some(Kind::Machine),
    ];
    let kinds = Vec::from_iter(KINDS.into_iter().chain(optional.into_iter().flatten()));
    let mut subscription = Subscription::new(&service, source, &kinds, "");
    service
        .serve_http(config.health_server.port, config.prometheus_exporter.controller_exporter_port)
        .await?;

    let Some(Start { cluster_id, snapshot, follows_original, candidate }) =
        service.learn_cluster(&cluster, &config.kubernetes, &mut subscription).await
    else {
        return service.wait().await;
    };
    let mut view = View::new(config.clone());
    view.apply(snapshot.into_iter().flatten());

    let client = cluster.client;
    let ipam = Arc::new(Ipam {
        ports: Ports::new(cloud, &cluster_id, &config),
        shards: candidate.stand(&mut service),
        events: Events::start(&mut service, client.clone(), "kuryr-controller", config.kubernetes.use_events),
        versions: subscription.versions.clone(),
        view: Mutex::new(view),
        echoes: Echoes::default(),
        work: Mutex::default(),
        keeper: Keeper::default(),
        carriers: Locks::default(),
        policy: Policy::new(&config),
        config: config.clone(),
        follows_original,
        brake,
        client,
        metrics,
        nodes,
        pods,
        questions,
        networks,
    });
    service.spawn_draining(ipam.clone().work_queues(service.stop.clone()));
    let follower = ipam.clone();
    service.follow(subscription, &ipam.shards, move |news| follower.hear(news));
    service.spawn(ipam.clone().keep_stock());
    let sweeper = ipam.clone();
    service.sweep_regularly("neutron", &ipam.shards, config.kubernetes.watch_reconcile_period, move || {
        let ipam = sweeper.clone();
        async move { ipam.sweep(0).await.map(drop) }
    });
    service.serve_locally(dir, api::routes(ipam))?;
    service.wait().await
}

impl Ipam {
    async fn work_queues(self: Arc<Self>, stop: Stop) -> Result<()> {
        let (Networks { namespaces, records, .. }, this) = (&self.networks, || self.clone());
        tokio::join!(
            self.nodes.clone().run(NODE_WORKERS, DEADLINE, stop.clone(), |name| this().reconcile_node(name)),
            self.pods.clone().run(POD_WORKERS, DEADLINE, stop.clone(), |key| this().reconcile_pod(key)),
            namespaces
                .clone()
                .run(POD_WORKERS, DEADLINE, stop.clone(), |name| this().reconcile_namespace(name)),
            records
                .clone()
                .run(CLOUD_WORKERS, CLOUD_DEADLINE, stop.clone(), |key| this().reconcile_network(key)),
            self.questions.clone().run(CLOUD_WORKERS, CLOUD_DEADLINE, stop, |each| this().inquire(each)),
        );
        Ok(())
    }

    fn hear(&self, news: News) {
        let touched = match news {
            News::Cluster(changes) => self.view.lock().apply(changes),
            News::Shards => {
                self.work.lock().retain(|node, (tenure, _)| self.shards.tenure(node) == Some(*tenure));
                let view = self.view.lock();
                self.nodes.push_behind(view.node_names());
                self.pods.push_behind(view.pod_names());
                view.pressing()
            }
        };
        for node in &touched.audits {
            self.with_work(node, |work| {
                work.require_audit();
                work.forwarding.doubted |= self.policy.forwards;
            });
        }
        self.touch(touched);
    }

    fn change_view(&self, change: impl FnOnce(&mut View, &mut view::Touched)) {
        let touched = self.view.lock().change(change);
        self.touch(touched);
    }

    fn touch(&self, touched: view::Touched) {
        touched.nodes.into_iter().for_each(|node| self.nodes.push(node));
        touched.pods.into_iter().for_each(|pod| self.pods.push(pod));
        touched.questions.into_iter().for_each(|question| self.questions.push(question));
        if self.config.kubernetes.namespace_subnets {
            touched.namespaces.into_iter().for_each(|name| self.networks.namespaces.push(name));
            touched.networks.into_iter().for_each(|key| self.networks.records.push(key));
        }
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
    Timestamp::from_millisecond(kuryr_runtime::process::clock::now().as_millisecond()).unwrap_or_default()
}
