//! lb: gives Services their Octavia load balancers and floating IPs. `router` serves Ingresses and Routes.
//!
//! ```text
//! watcher ─> view ─> need ─> desired ─┬─> plan ─> balancer ─> Octavia
//!                                     ├─> floating ─────────> Neutron
//!                                     └─> record ───────────> KuryrLoadBalancer, the Service's status
//! ```
//!
//! `reconcile` ties these together, and `gates` paces rollouts. `view`, `need`, `desired`, `plan` and `memory` are pure.

mod api;
mod balancer;
mod desired;
mod floating;
mod gates;
mod guard;
mod marks;
mod memory;
mod metrics;
mod need;
mod plan;
mod reconcile;
mod record;
mod router;
mod survey;
mod sweep;
mod view;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use kuryr_cloud::{Cloud, Origin, Priority, barbican::Barbican, neutron::Neutron, octavia::Octavia};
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
    process::grpc::RuntimeDir,
    sharding::shards::Shards,
    stream::subscription::{Source, Subscription, Versions},
};
use parking_lot::Mutex;

use crate::{
    gates::{Gates, webhook::Webhook},
    marks::Marks,
    memory::Memory,
    metrics::Metrics,
    router::Router,
    survey::Survey,
    view::View,
};
pub use crate::{plan::provider_name, survey::Surveyor};

const KINDS: [Kind; 4] = [Kind::Namespace, Kind::Service, Kind::EndpointSlice, Kind::KuryrLoadBalancer];
/// Long enough for Octavia to take a pool of thousands in one call.
const DEADLINE: Duration = Duration::from_secs(900);
const GATE_WORKERS: usize = 4;

struct Lb {
    config: Arc<Config>,
    marks: Marks,
    client: kube::Client,
    neutron: Neutron,
    octavia: Octavia,
    barbican: Barbican,
    router: Router,
    gates: Gates,
    shards: Shards,
    events: Events,
    brake: Brake,
    metrics: Metrics,
    view: Mutex<View>,
    versions: Versions,
    survey: tokio::sync::Mutex<Option<Arc<Survey>>>,
    memories: Mutex<HashMap<ObjectName, Arc<tokio::sync::Mutex<Memory>>>>,
    queue: Arc<Queue<ObjectName>>,
}

pub async fn run(
    config: Arc<Config>,
    cloud: Origin,
    cluster: Cluster,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new("lb", stop);
    let dir = RuntimeDir::claim(&config.default.runtime_dir, service.name)?;
    if !config.kubernetes.services {
        return service
            .idle(
                dir,
                "enabled_handlers has no handler for Services",
                config.lb.health_port,
                config.lb.metrics_port,
            )
            .await;
    }
    let defaults = &config.neutron_defaults;
    let cloud = Cloud::open(cloud, &mut service.registry)?;
    let brake = Brake::new(&config.kubernetes, &mut service.registry);
    let (queue, metrics) =
        (Queue::new("service", &mut service.registry), Metrics::new(&mut service.registry));
    let guarded = config.kubernetes.groups_driver == GroupsDriver::Policy;
    let mut kinds = Vec::from_iter(KINDS.into_iter().chain(guarded.then_some(Kind::KuryrGroupSet)));
    kinds.extend(router::kinds(&config.ingress));
    kinds.extend(config.lb.readiness_gate_timeout.map(|_| Kind::Pod));
    let (router, gates) =
        (Router::new(&config.ingress, &mut service.registry), Gates::new(&mut service.registry));
    let webhook = Webhook::start(&mut service, config.clone(), cluster.clone()).await?;
    let mut subscription = Subscription::new(&service, source, &kinds, "");
    service.serve_http(config.lb.health_port, config.lb.metrics_port).await?;
    let Some(Start { cluster_id, snapshot, candidate, .. }) =
        service.learn_cluster(&cluster, &config.kubernetes, &mut subscription).await
    else {
        return service.wait().await;
    };
    let mut view = View::default();
    for part in snapshot {
        router.apply(&part);
        gates.apply(&part);
        view.apply(part);
    }

    let client = cluster.client;
    let lb = Arc::new(Lb {
        marks: Marks::new(&cluster_id, defaults.tags(&cluster_id)),
        // No pod waits for these calls, but none of them is housekeeping either.
        neutron: cloud.neutron(Priority::Urgent),
        octavia: cloud.octavia(&config.octavia_defaults),
        barbican: cloud.barbican(),
        router,
        gates,
        shards: candidate.stand(&mut service),
        events: Events::start(&mut service, client.clone(), "kuryr-controller", config.kubernetes.use_events),
        view: Mutex::new(view),
        versions: subscription.versions.clone(),
        survey: Default::default(),
        memories: Mutex::default(),
        queue: queue.clone(),
        config: config.clone(),
        brake,
        client,
        metrics,
    });
    {
        let view = lb.view.lock();
        lb.enrol(&view, &mut view.names().into_iter().collect());
    }
    // Enough to keep Octavia's slots busy while others talk to Kubernetes or Neutron.
    let workers = 4 * config.octavia_defaults.max_concurrent_requests as usize;
    let (worker, sweeper, stop) = (lb.clone(), lb.clone(), service.stop.clone());
    service.spawn_draining(async move {
        queue.run(workers, DEADLINE, stop, |name| worker.clone().reconcile(name)).await;
        Ok(())
    });
    let (queue, worker, stop) = (lb.router.queue.clone(), lb.clone(), service.stop.clone());
    service.spawn_draining(async move {
        queue.run(1, DEADLINE, stop, |_| worker.clone().reconcile_router()).await;
        Ok(())
    });
    let (queue, worker, stop) = (lb.gates.queue.clone(), lb.clone(), service.stop.clone());
    service.spawn_draining(async move {
        queue
            .run(GATE_WORKERS, DEADLINE, stop, |task| worker.clone().reconcile_gate(task, webhook.clone()))
            .await;
        Ok(())
    });
    let follower = lb.clone();
    service.follow(subscription, &lb.shards, move |news| follower.hear(news));
    service.sweep_regularly("octavia", &lb.shards, config.kubernetes.watch_reconcile_period, move || {
        let lb = sweeper.clone();
        async move { lb.sweep(false, 0).await.map(drop) }
    });
    service.serve_locally(dir, api::routes(lb))?;
    service.wait().await
}

impl Lb {
    fn hear(&self, news: News) {
        let (touched, rerouted) = match news {
            News::Cluster(changes) => {
                let rerouted = self.router.apply(&changes);
                let gating = self.gates.apply(&changes);
                let mut touched = self.view.lock().apply(changes);
                let rerouted = rerouted || self.router.leads_to_any(&touched);
                self.enrol(&self.view.lock(), &mut touched);
                (Vec::from_iter(touched.into_iter().chain(gating)), rerouted)
            }
            News::Shards => {
                self.queue.push_behind(self.view.lock().names());
                self.gates.revisit();
                (Vec::new(), true)
            }
        };
        if rerouted {
            self.router.wake();
        }
        touched.into_iter().for_each(|name| self.queue.push(name));
    }
}
