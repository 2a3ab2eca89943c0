//! The node agent: wires the ports that its node's ledger lists, and moves them into sandboxes.
//!
//! ```text
//! watcher ─> view ─> upkeep, host ─┐                        ┌─> links, addressing ─> rtnetlink
//!                                  ├─> plumbing ─> binding ─┤
//! kuryr-cni ─> api ─> cni ─────────┘                        └─> switch ─> OVSDB
//!                      └─> proxy <─ watcher
//! ```
//!
//! It holds no cloud credentials, and all that it must remember is in the kernel, OVSDB and `attachments`.

mod addressing;
mod api;
mod attachments;
mod binding;
mod cni;
mod files;
mod host;
mod leftovers;
mod links;
mod netns;
mod ovsdb;
mod plumbing;
mod probes;
mod proxy;
mod switch;
mod upkeep;
mod view;
mod wiring;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use kuryr_config::Config;
use kuryr_proto::Kind;
use kuryr_runtime::{
    Service, Stop,
    controller::queue::Queue,
    k8s::{Cluster, events::Events},
    process::{grpc::RuntimeDir, health::Health},
    stream::subscription::{Source, Subscription},
};
use tokio::sync::watch;

pub use crate::leftovers::Leftovers;
use crate::{
    cni::Arrivals,
    plumbing::Plumbing,
    proxy::Proxy,
    view::View,
    wiring::{Defaults, Tag},
};

const NAME: &str = "agent";
const WORKERS: usize = 2;
const DEADLINE: Duration = Duration::from_secs(300);

struct Agent {
    config: Arc<Config>,
    defaults: Defaults,
    view: watch::Sender<View>,
    plumbing: Plumbing,
    proxy: Arc<Proxy>,
    arrivals: Arrivals,
    upkeep: Arc<Queue<Tag>>,
    events: Events,
    health: Health,
    stop: Stop,
}

pub async fn run(
    config: Arc<Config>,
    cluster: Cluster,
    node: String,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new(NAME, stop);
    let dir = RuntimeDir::claim(&config.default.runtime_dir, service.name)?;
    let plumbing = Plumbing::new(&mut service, config.clone(), &node, &dir.path)?;
    let agent = Arc::new(Agent {
        defaults: Defaults::new(&config),
        view: watch::Sender::default(),
        proxy: Proxy::open(&mut service, &plumbing, &node).await?,
        plumbing,
        arrivals: Arrivals::default(),
        upkeep: Queue::new("port", &mut service.registry),
        events: Events::start(&mut service, cluster.client, "kuryr-daemon", config.kubernetes.use_events),
        health: service.health.clone(),
        stop: service.stop.clone(),
        config: config.clone(),
    });
    tracing::info!("serving the node {node}");

    agent.proxy.start(&mut service, &agent, source.clone());
    let mut subscription = Subscription::new(&service, source, &[Kind::Pod, Kind::KuryrNode], &node);
    // A ledger from before an attachment would show its port as idle, and have the pod unplugged.
    let newest = agent.plumbing.attachments.all().iter().map(|it| it.ledger_version).max();
    subscription.versions.extend(newest.map(|version| (Kind::KuryrNode, version)));
    service.spawn(agent.clone().follow(subscription));
    service.spawn(agent.clone().inspect_regularly());
    service.spawn(agent.clone().probe_regularly());
    let (worker, stop) = (agent.clone(), service.stop.clone());
    service.spawn_draining(async move {
        worker.upkeep.clone().run(WORKERS, DEADLINE, stop, |tag| worker.clone().reconcile(tag)).await;
        Ok(())
    });
    let routes = api::routes(agent, &mut service.registry)?;
    service.serve_http(config.cni_health_server.port, config.prometheus_exporter.cni_exporter_port).await?;
    service.serve_locally(dir, routes)?;
    service.wait().await
}
