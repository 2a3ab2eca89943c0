//! policy: keeps the security groups that policies and identities come to. ipam-port puts them on the ports.
//!
//! A module imports only those above it. Those with `*` do no I/O and read no clock.
//!
//! | Module | Holds |
//! |---|---|
//! | `model`* | rules and their ports; the order of a ClusterNetworkPolicy's |
//! | `index`* | the cluster, and whose groups a change bears on |
//! | `explain`* | Kubernetes' verdict on one connection |
//! | `desired`* | each owner's groups |
//! | `diff`* | desired against observed groups |
//! | `takeover`* | what waits for the takeover from the original, and what that will close |
//! | `controller` | the calls to Neutron, the KuryrGroupSet, the sweep |
//! | `api` | the gRPC service |

mod api;
mod controller;
mod desired;
mod diff;
pub mod explain;
mod index;
mod model;
mod takeover;

use std::sync::Arc;

use anyhow::Result;
use kuryr_cloud::{Cloud, Origin, Ownership, Priority, shares::Shares};
use kuryr_config::Config;
use kuryr_proto::Kind;
use kuryr_runtime::{
    Service, Stop,
    controller::Handle,
    k8s::Cluster,
    stream::{
        shared::SharedIndex,
        store::RecordStore,
        subscription::{Source, Subscription},
    },
};
use tokio::time::Instant;

use crate::{
    controller::{GroupController, sweep::Sweep},
    index::Index,
};
pub use crate::{
    model::rule::{Direction, Packet, Remote, Rule},
    takeover::preview,
};

const WORKERS: usize = 16;

pub async fn run(
    config: Arc<Config>,
    cloud: Origin,
    cluster: Cluster,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new("policy", stop);
    let dir = service.claim(&config.default.runtime_dir)?;
    let ports = [config.policy.health_port, config.policy.metrics_port];
    if !config.kubernetes.pods {
        return service.idle(dir, "enabled_handlers has no handler for pods", ports).await;
    }
    let cloud = Cloud::open(cloud, &mut service.registry)?;
    let groups = Handle::<GroupController>::new(&mut service.registry);
    let mut kinds = vec![Kind::Namespace, Kind::Node, Kind::Pod, Kind::KuryrNode];
    kinds.extend([Kind::NetworkPolicy, Kind::ClusterNetworkPolicy, Kind::KuryrIdentity, Kind::KuryrGroupSet]);
    if config.kubernetes.services {
        kinds.extend([Kind::Service, Kind::EndpointSlice, Kind::KuryrLoadBalancer]);
    }
    kinds.extend(config.ingress.is_on().then_some(Kind::KuryrRouter));
    let subscription = Subscription::new(&service, source, &kinds, "");
    let index = SharedIndex::new(Index::default());
    let records = RecordStore::start(&mut service, &cluster.client, &index, Index::set_records);
    let (shared, store) = (index.clone(), records.clone());
    let apply = move |changes| {
        let others = store.observe(changes);
        shared.change(|index| index.apply(others));
    };
    let Some(start) = service.learn_cluster(&cluster, &config.kubernetes, subscription, ports, apply).await?
    else {
        return service.wait().await;
    };
    service.follow_credentials(&start.events, cloud.clone(), async |it| it.adopt_new_settings().await);
    service.health.report(cloud.outages());

    let queue = groups.clone();
    index.wake_with(move |owners| queue.push_all(owners));

    let tags = config.neutron_defaults.tags(&start.cluster_id);
    let ownership = Ownership::new(&start.cluster_id, tags, start.follows_original);
    let (neutron, shards) = (cloud.neutron(Priority::Urgent), start.candidate.stand(&mut service));
    let controller = GroupController {
        config: config.clone(),
        index: index.clone(),
        client: cluster.client,
        records,
        ownership: ownership.clone(),
        neutron: neutron.clone(),
        octavia: cloud.octavia(&config.octavia_defaults),
        events: start.events,
        started: Instant::now(),
        shares: Shares::new(neutron.clone(), None, config.neutron_defaults.project.clone()),
        holdings: Default::default(),
    };
    groups.run(&mut service, &shards, WORKERS, controller);
    let period = config.kubernetes.watch_reconcile_period;
    let sweep = Arc::new(Sweep { config, index, ownership, neutron, shards, limit: start.limit, groups });
    service.sweep_regularly("neutron", &sweep.shards, period, sweep.clone(), async |it| it.run(0).await);
    service.serve_locally(dir, api::routes(sweep))?;
    service.wait().await
}
