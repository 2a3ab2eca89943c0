//! lb: gives Services their Octavia load balancers and floating IPs, and routes HTTP for Ingresses and Routes.
//!
//! A module imports only those above it. Those with `*` do no I/O and read no clock.
//!
//! | Module | Holds |
//! |---|---|
//! | `model`* | VIPs, capabilities, a load balancer's parts, writes and their pacing |
//! | `index`* | Services, slices, gated pods, Ingresses and Routes |
//! | `metrics` | what Prometheus is told |
//! | `octavia` | the calls to the cloud that the controllers share |
//! | `gates` | controller: readiness gates, and their webhook |
//! | `service` | controller: a Service's load balancer and floating IP |
//! | `ingress` | controller: the HTTP router |
//! | `sweep` | drift and orphans |
//! | `api` | the gRPC service |

mod api;
mod gates;
mod index;
mod ingress;
mod metrics;
mod model;
mod octavia;
mod service;
mod sweep;

use std::sync::Arc;

use anyhow::Result;
use kuryr_cloud::{Cloud, Origin, Ownership, Priority, shares::Shares};
use kuryr_config::{Config, GroupsDriver};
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

use crate::{
    gates::{GateController, Task, webhook::Webhook},
    index::{Index, Touched},
    ingress::controller::{IngressController, KEY},
    metrics::Metrics,
    octavia::Clients,
    service::controller::ServiceController,
    sweep::Sweep,
};
pub use crate::{octavia::discovery::Discovery, service::need::Need};

const GATE_WORKERS: usize = 4;

fn kinds(config: &Config) -> Vec<Kind> {
    let optional = [
        (Kind::KuryrGroupSet, config.kubernetes.groups_driver == GroupsDriver::Policy),
        (Kind::Ingress, config.ingress.ingresses),
        (Kind::IngressClass, config.ingress.ingresses),
        (Kind::OpenshiftRoute, config.ingress.routes),
    ];
    let always =
        [Kind::Namespace, Kind::Service, Kind::EndpointSlice, Kind::KuryrLoadBalancer, Kind::KuryrRouter];
    let holders = [Kind::Node, Kind::KuryrNode, Kind::Pod];
    let wanted = optional.into_iter().filter_map(|(kind, is_wanted)| is_wanted.then_some(kind));
    always.into_iter().chain(holders).chain(wanted).collect()
}

pub async fn run(
    config: Arc<Config>,
    cloud: Origin,
    cluster: Cluster,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new("lb", stop);
    let dir = service.claim(&config.default.runtime_dir)?;
    let ports = [config.lb.health_port, config.lb.metrics_port];
    if !config.kubernetes.services && !config.kubernetes.pods {
        return service.idle(dir, "enabled_handlers has no handler for pods or Services", ports).await;
    }
    let registry = &mut service.registry;
    let (cloud, metrics) = (Cloud::open(cloud, registry)?, Metrics::new(registry));
    let services = Handle::<ServiceController>::new(registry);
    let (gates, ingress) =
        (Handle::<GateController>::new(registry), Handle::<IngressController>::new(registry));
    let webhook = Webhook::start(&mut service, config.clone(), cluster.clone()).await?;
    let mut subscription = Subscription::new(&service, source, &kinds(&config), "");
    subscription.thin = Some(index::thin);
    let index = SharedIndex::new(Index::new(config.clone()));
    let records = RecordStore::start(&mut service, &cluster.client, &index, Index::set_records);
    let router = RecordStore::start(&mut service, &cluster.client, &index, Index::set_router);
    let (shared, stores) = (index.clone(), (records.clone(), router.clone()));
    let apply = move |changes| {
        let others = stores.0.observe(stores.1.observe(changes));
        shared.change(|index| index.apply(others));
    };
    let Some(start) = service.learn_cluster(&cluster, &config.kubernetes, subscription, ports, apply).await?
    else {
        return service.wait().await;
    };
    service.follow_credentials(&start.events, cloud.clone(), async |it| it.adopt_new_settings().await);
    service.health.report(cloud.outages());

    let (client, events) = (cluster.client, start.events);
    let queues = (services.clone(), gates.clone(), ingress.clone());
    index.wake_with(move |touched: Touched| {
        queues.0.push_all(touched.services);
        let dismissals = touched.gates.into_iter().map(Task::Dismiss);
        queues.1.push_all(dismissals.chain(touched.webhook.then_some(Task::Register)));
        queues.2.push_all(touched.router.then_some(KEY));
    });

    let tags = config.neutron_defaults.tags(&start.cluster_id);
    // No pod waits for these calls, but none of them is housekeeping either.
    let (neutron, octavia) = (cloud.neutron(Priority::Urgent), cloud.octavia(&config.octavia_defaults));
    let clients = Arc::new(Clients {
        config: config.clone(),
        kube: client.clone(),
        shares: Shares::new(neutron.clone(), Some(octavia.clone()), config.neutron_defaults.project.clone()),
        neutron,
        octavia,
        ownership: Ownership::new(&start.cluster_id, tags, start.follows_original),
        timeouts: metrics.timeouts.clone(),
        capabilities: Default::default(),
    });
    let shards = start.candidate.stand(&mut service);
    // Enough to keep Octavia's slots busy while others talk to Kubernetes or Neutron.
    let workers = 4 * config.octavia_defaults.max_concurrent_requests as usize;
    let (barbican, cloud) = (cloud.barbican(), clients);
    let of_gates = GateController { index: index.clone(), client, events: events.clone(), webhook };
    let of_services = ServiceController {
        rebuilding: Default::default(),
        index: index.clone(),
        cloud: cloud.clone(),
        records,
        events: events.clone(),
        metrics,
    };
    let of_ingress = IngressController { index, cloud, barbican, records: router, events };
    let sweep = Arc::new(Sweep {
        services: (services.clone(), services.run(&mut service, &shards, workers, of_services)),
        gates: (gates.clone(), gates.run(&mut service, &shards, GATE_WORKERS, of_gates)),
        ingress: (ingress.clone(), ingress.run(&mut service, &shards, 1, of_ingress)),
        limit: start.limit,
        shards,
    });
    service.health.report(move || {
        let problems = services.inspect(|name, state| {
            let has_failed = state?.found.as_ref()?.balancer.provisioning_status == "ERROR";
            has_failed.then(|| format!("service {name}: Octavia has its load balancer in ERROR"))
        });
        std::collections::BTreeSet::from_iter(problems).into_iter().take(3)
    });
    let period = config.kubernetes.watch_reconcile_period;
    service
        .sweep_regularly("octavia", &sweep.shards, period, sweep.clone(), async |it| it.run(false, 0).await);
    service.serve_locally(dir, api::routes(sweep))?;
    service.wait().await
}
