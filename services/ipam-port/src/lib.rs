//! ipam-port: gives each pod a Neutron port, from its node's pool if it can.
//!
//! A module imports only those above it. Those with `*` do no I/O and read no clock.
//!
//! | Module | Holds |
//! |---|---|
//! | `model`* | classes of ports, drivers, pool limits, network names, lookups |
//! | `desired`* | the ports that a pod is to have |
//! | `index`* | the cluster, and which keys a change bears on |
//! | `live` | the time, and live reads of pods |
//! | `metrics` | what Prometheus is told |
//! | `neutron` | the calls to the cloud: ports, trunks, floating IPs, the takeover |
//! | `claims` | which namespace has each fixed address |
//! | `lookup` | controller: the subnets and groups that pods name |
//! | `pool` | the sizes of the port pools, and the cluster's budget for them |
//! | `node` | controller: a node's ledger, in which a pod gets its port |
//! | `pod` | controller: a pod's KuryrPort, finalizer and Events |
//! | `network` | controllers: namespaces and their KuryrNetworks |
//! | `sweep` | drift and orphans |
//! | `api` | the gRPC service |

mod api;
mod claims;
mod desired;
mod index;
mod live;
mod lookup;
mod metrics;
mod model;
mod network;
mod neutron;
mod node;
mod pod;
mod pool;
mod sweep;

use std::sync::Arc;

use anyhow::Result;
use kuryr_cloud::{Cloud, Origin, Ownership, shares::Shares};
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
use tokio::sync::{Notify, Semaphore};

pub use crate::neutron::{
    forwarding::Reservation,
    takeover::{Evidence, is_inherited},
    target::{BindTarget, choose_parent, find_parent, is_identified, ports_of_nodes},
};
use crate::{
    claims::AddressClaims,
    index::{Index, Touched},
    lookup::LookupController,
    metrics::Metrics,
    model::settings::Settings,
    network::{controller::NetworkController, namespace::NamespaceController},
    neutron::Client,
    node::{controller::NodeController, jobs::Jobs, state::Message},
    pod::PodController,
    pool::refresh::PoolBudget,
    sweep::Sweep,
};

const NODE_WORKERS: usize = 32;
const WORKERS: usize = 8;

fn kinds(config: &Config) -> Vec<Kind> {
    let settings = &config.kubernetes;
    let optional = [
        settings.services.then_some(Kind::EndpointSlice),
        (settings.groups_driver == kuryr_config::GroupsDriver::Policy).then_some(Kind::ClusterNetworkPolicy),
        settings.extra_interfaces.then_some(Kind::AttachmentDefinition),
        settings.openshift_machines.then_some(Kind::Machine),
    ];
    let of_nodes = [Kind::Node, Kind::KuryrNode, Kind::Pod, Kind::KuryrPort];
    let of_namespaces = [Kind::Namespace, Kind::StatefulSet, Kind::NetworkPolicy, Kind::KuryrIdentity];
    // Also of features that are off, since what those have made still names addresses.
    let records = [Kind::KuryrLoadBalancer, Kind::KuryrRouter, Kind::KuryrNetwork, Kind::KuryrGroupSet];
    of_nodes.into_iter().chain(of_namespaces).chain(records).chain(optional.into_iter().flatten()).collect()
}

#[derive(Clone)]
struct Handles {
    nodes: Handle<NodeController>,
    pods: Handle<PodController>,
    lookups: Handle<LookupController>,
    namespaces: Handle<NamespaceController>,
    networks: Handle<NetworkController>,
    budget: Arc<Notify>,
}

impl Handles {
    fn wake(&self, touched: Touched, settings: &Settings) {
        for node in touched.audits {
            if settings.forwards {
                self.nodes.leave(node.clone(), Message::DoubtForwarding);
            }
            self.nodes.leave(node.clone(), Message::DoubtServer);
            self.nodes.send(node, Message::RequireAudit);
        }
        touched.hosts.into_iter().for_each(|node| self.nodes.send(node, Message::DoubtHost));
        self.nodes.push_all(touched.nodes);
        self.pods.push_all(touched.pods.into_iter().map(Arc::new));
        self.lookups.push_all(touched.lookups);
        // With one class for all pods, there are no networks to make.
        self.namespaces.push_all(touched.namespaces.into_iter().filter(|_| settings.common.is_none()));
        self.networks.push_all(touched.networks);
        self.budget.notify_one();
    }
}

pub async fn run(
    config: Arc<Config>,
    cloud: Origin,
    cluster: Cluster,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new("ipam-port", stop);
    let dir = service.claim(&config.default.runtime_dir)?;
    let ports = [config.health_server.port, config.prometheus_exporter.controller_exporter_port];
    if !config.kubernetes.pods {
        return service.idle(dir, "enabled_handlers has no handler for pods", ports).await;
    }
    let registry = &mut service.registry;
    let (cloud, metrics) = (Cloud::open(cloud, registry)?, Arc::new(Metrics::new(registry)));
    let handles = Handles {
        nodes: Handle::new(registry),
        pods: Handle::new(registry),
        lookups: Handle::new(registry),
        namespaces: Handle::new(registry),
        networks: Handle::new(registry),
        budget: Arc::default(),
    };
    let subscription = Subscription::new(&service, source, &kinds(&config), "");
    let index = SharedIndex::new(Index::new(config.clone()));
    let ledgers = RecordStore::start(&mut service, &cluster.client, &index, Index::set_ledgers);
    let records = RecordStore::start(&mut service, &cluster.client, &index, Index::set_networks);
    let (shared, stores) = (index.clone(), (ledgers.clone(), records.clone()));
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

    let (client, events, settings) = (cluster.client, start.events, Settings::new(&config));
    let waker = (handles.clone(), settings.clone());
    index.wake_with(move |touched| waker.0.wake(touched, &waker.1));

    let Handles { nodes, pods, lookups, namespaces, networks, budget: changed } = handles;
    let tags = config.neutron_defaults.tags(&start.cluster_id);
    let ownership = Ownership::new(&start.cluster_id, tags, start.follows_original);
    let (neutron, shards) =
        (Arc::new(Client::new(cloud, ownership, config.clone())), start.candidate.stand(&mut service));
    let (budget, readings, doubted) = Default::default();
    let budget = Arc::new(PoolBudget {
        config: config.clone(),
        settings: settings.clone(),
        index: index.clone(),
        neutron: neutron.clone(),
        metrics: metrics.clone(),
        shards: shards.clone(),
        nodes: Arc::clone(&nodes),
        changed,
        budget,
        readings,
        doubted,
    });
    service.spawn(budget.clone().run());
    let controller = LookupController {
        index: index.clone(),
        neutron: neutron.clone(),
        shards: shards.clone(),
        queue: Arc::clone(&lookups),
        budgets: Default::default(),
        claims: AddressClaims::new(client.clone(), &config.kubernetes.lease_namespace),
    };
    let lookups = lookups.run(&mut service, &shards, WORKERS, controller);
    let turns = 8 * config.neutron.max_concurrent_requests as usize;
    let jobs = Arc::new(Jobs {
        index: index.clone(),
        neutron: neutron.clone(),
        limits: settings.limits.clone(),
        events: events.clone(),
        budget: budget.clone(),
        lookups: lookups.clone(),
        inspector: Default::default(),
        chores: Semaphore::new(turns),
        audits: Semaphore::new(turns),
        client: client.clone(),
        shares: Shares::new(neutron.urgent(), None, config.neutron_defaults.project.clone()),
    });
    let controller = NodeController {
        settings: settings.clone(),
        index: index.clone(),
        client: client.clone(),
        ledgers,
        jobs,
        events: events.clone(),
        metrics,
    };
    nodes.run(&mut service, &shards, NODE_WORKERS, controller);
    let controller = PodController {
        config: config.clone(),
        index: index.clone(),
        client: client.clone(),
        events: events.clone(),
    };
    let (controller, stop) = (pods.run(&mut service, &shards, WORKERS, controller), service.stop.clone());
    service.spawn_draining(async move {
        stop.cancelled().await;
        controller.let_drains_end().await;
        Ok(())
    });
    let controller = NamespaceController { index: index.clone(), records: records.clone() };
    namespaces.run(&mut service, &shards, WORKERS, controller);
    let (period, (allocating, routing)) = (config.kubernetes.watch_reconcile_period, Default::default());
    let controller = NetworkController {
        config,
        index: index.clone(),
        client,
        records,
        neutron: neutron.clone(),
        budget: budget.clone(),
        nodes: nodes.clone(),
        events,
        allocating,
        routing,
    };
    let networks = (networks.clone(), networks.run(&mut service, &shards, WORKERS, controller));
    let (pods, namespaces, limit) = (Arc::clone(&pods), Arc::clone(&namespaces), start.limit);
    let sweep =
        Sweep { settings, index, neutron, shards, limit, budget, lookups, nodes, pods, namespaces, networks };
    let sweep = Arc::new(sweep);
    service.sweep_regularly("neutron", &sweep.shards, period, sweep.clone(), async |it| it.run(0).await);
    service.serve_locally(dir, api::routes(sweep))?;
    service.wait().await
}
