//! The node agent: wires the ports that its node's ledger lists, and moves them into sandboxes. It holds no cloud
//! credentials, and all that it must remember is in the kernel, OVSDB and its attachments' files.
//!
//! A module imports only those above it. Those with `*` do no I/O and read no clock.
//!
//! | Module | Holds |
//! |---|---|
//! | `index`* | the node's pods and ledger, and how each port is to be wired |
//! | `system` | netlink, namespaces, Open vSwitch, attachments, and a lock for each port |
//! | `binding` | one file for each kind of port |
//! | `proxy` | Services, node ports and hostPorts |
//! | `port` | the CNI verbs, the controller of idle ports, and the host's port |
//! | `probes` | what the agent needs of its node |
//! | `api` | the gRPC service, which the CNI shim calls |

mod api;
mod binding;
mod index;
mod port;
mod probes;
mod proxy;
mod system;

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use kuryr_config::Config;
use kuryr_proto::Kind;
use kuryr_runtime::{
    Service, Stop,
    controller::Handle,
    k8s::{Cluster, events::Events},
    sharding::shards::Shards,
    stream::subscription::{Source, Subscription},
};
use tokio::sync::watch;

use crate::{
    index::Index,
    port::{cni::Cni, controller::PortController, leftovers::NAME},
    probes::Probes,
    proxy::Proxy,
    system::System,
};
pub use crate::{port::leftovers::Leftovers, probes::check_switch};

const WORKERS: usize = 2;

pub async fn run(
    config: Arc<Config>,
    cluster: Cluster,
    node: String,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new(NAME, stop);
    let dir = service.claim(&config.default.runtime_dir)?;
    let system = Arc::new(System::new(&mut service, config.clone(), &node, &dir.path)?);
    let events = Events::start(&mut service, cluster.client, "kuryr-daemon", config.kubernetes.use_events);
    let (writer, index) = watch::channel(Index::default());
    let proxy = Proxy::open(&mut service, &system, index.clone(), events.clone(), &node).await?;
    tracing::info!("serving the node {node}");
    proxy.start(&mut service, source.clone());

    let ports = Handle::new(&mut service.registry);
    let controller = PortController { index: index.clone(), system: system.clone(), proxy: proxy.clone() };
    let controller = ports.run(&mut service, &Shards::default(), WORKERS, controller);
    service.spawn(controller.inspect_regularly(Arc::clone(&ports)));

    let mut subscription = Subscription::new(&service, source, &[Kind::Pod, Kind::KuryrNode], &node);
    // A ledger from before an attachment would show its port as idle, and have the pod unplugged.
    let newest = system.attachments.all().iter().map(|it| it.ledger_version).max();
    subscription.versions.extend(newest.map(|version| (Kind::KuryrNode, version)));
    service.spawn(async move {
        loop {
            let (changes, mut changed) = (subscription.next().await, BTreeSet::new());
            writer.send_modify(|index| changed = index.apply(changes));
            ports.push_all(changed);
        }
    });

    let probes = Probes {
        index: index.clone(),
        system: system.clone(),
        health: service.health.clone(),
        events: events.clone(),
        node,
    };
    service.spawn(probes.run());
    let cni = Cni { index, system, proxy, events, arrivals: Default::default() };
    let routes = api::routes(cni, &mut service)?;
    service.serve_http(config.cni_health_server.port, config.prometheus_exporter.cni_exporter_port).await?;
    service.serve_locally(dir, routes)?;
    service.wait().await
}
