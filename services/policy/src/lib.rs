//! policy: keeps the security groups that NetworkPolicies come to. ipam-port puts them on the ports.
//!
//! ```text
//! watcher ─> cluster ─┬─> translate ─> reconcile ─┬─> groups ─> Neutron
//!                     │                           └─> record ─> KuryrGroupSet, KuryrNetworkPolicy
//!                     └─> verdict ─> api
//! ```
//!
//! `cluster`, `peers`, `preview`, `rule`, `translate` and `verdict` are pure.

mod api;
mod cluster;
mod groups;
mod inheritance;
mod peers;
pub mod preview;
mod reconcile;
mod record;
mod rule;
mod sweep;
mod translate;
mod verdict;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use kuryr_cloud::{Cloud, Marks, Origin, Priority, neutron::Neutron};
use kuryr_config::{Config, GroupsDriver};
use kuryr_proto::Kind;
use kuryr_records::group_set::Owner;
use kuryr_runtime::{
    Service, Stop,
    controller::{
        orphans::Brake,
        queue::Queue,
        start::{News, Start},
    },
    k8s::{self, events::Events},
    process::grpc::RuntimeDir,
    sharding::shards::Shards,
    stream::subscription::{Source, Subscription, Versions},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{cluster::Cluster, reconcile::Memory, rule::Rule};

const KINDS: [Kind; 6] =
    [Kind::Namespace, Kind::Node, Kind::Pod, Kind::KuryrNode, Kind::NetworkPolicy, Kind::KuryrGroupSet];
const SERVICE_KINDS: [Kind; 3] = [Kind::Service, Kind::EndpointSlice, Kind::KuryrLoadBalancer];
/// Long enough for a policy with thousands of rules.
const DEADLINE: Duration = Duration::from_secs(900);
const WORKERS: usize = 16;

struct Policy {
    config: Arc<Config>,
    marks: Marks,
    client: kube::Client,
    neutron: Neutron,
    shards: Shards,
    events: Events,
    brake: Brake,
    versions: Versions,
    cluster: Mutex<Cluster>,
    /// The rules of `pod_security_groups`, once they have been read.
    defaults: Mutex<Option<Arc<BTreeSet<Rule>>>>,
    memories: Mutex<HashMap<Owner, Arc<tokio::sync::Mutex<Memory>>>>,
    queue: Arc<Queue<Owner>>,
    started: Instant,
}

pub async fn run(
    config: Arc<Config>,
    cloud: Origin,
    kubernetes: k8s::Cluster,
    source: Source,
    stop: Stop,
) -> Result<()> {
    let (mut service, ports) = (Service::new("policy", stop), &config.policy);
    let dir = RuntimeDir::claim(&config.default.runtime_dir, service.name)?;
    if config.kubernetes.groups_driver == GroupsDriver::Default {
        return service
            .idle(dir, "pod_security_groups_driver is default", ports.health_port, ports.metrics_port)
            .await;
    }
    let cloud = Cloud::open(cloud, &mut service.registry)?;
    let brake = Brake::new(&config.kubernetes, &mut service.registry);
    let queue = Queue::new("groups", &mut service.registry);
    let mut kinds = Vec::from_iter(
        KINDS.into_iter().chain(SERVICE_KINDS.into_iter().filter(|_| config.kubernetes.services)),
    );
    kinds.extend(config.ingress.is_on().then_some(Kind::KuryrRouter));
    let mut subscription = Subscription::new(&service, source, &kinds, "");
    service.serve_http(ports.health_port, ports.metrics_port).await?;
    let Some(Start { cluster_id, snapshot, candidate, .. }) =
        service.learn_cluster(&kubernetes, &config.kubernetes, &mut subscription).await
    else {
        return service.wait().await;
    };
    let mut cluster = Cluster::default();
    snapshot.into_iter().for_each(|part| drop(cluster.apply(part)));

    let client = kubernetes.client;
    let policy = Arc::new(Policy {
        marks: Marks::new(&cluster_id, config.neutron_defaults.tags(&cluster_id)),
        neutron: cloud.neutron(Priority::Urgent),
        shards: candidate.stand(&mut service),
        events: Events::start(&mut service, client.clone(), "kuryr-controller", config.kubernetes.use_events),
        versions: subscription.versions.clone(),
        cluster: Mutex::new(cluster),
        defaults: Mutex::default(),
        memories: Mutex::default(),
        queue: queue.clone(),
        started: Instant::now(),
        config: config.clone(),
        brake,
        client,
    });
    let (worker, follower, sweeper, stop) =
        (policy.clone(), policy.clone(), policy.clone(), service.stop.clone());
    service.spawn_draining(async move {
        queue.run(WORKERS, DEADLINE, stop, |owner| worker.clone().reconcile(owner)).await;
        Ok(())
    });
    service.follow(subscription, &policy.shards, move |news| match news {
        News::Cluster(changes) => {
            let touched = follower.cluster.lock().apply(changes);
            touched.into_iter().for_each(|owner| follower.queue.push(owner));
        }
        News::Shards => {
            let owners = follower.cluster.lock().owners();
            follower.queue.push_behind(owners);
        }
    });
    service.sweep_regularly("neutron", &policy.shards, config.kubernetes.watch_reconcile_period, move || {
        let policy = sweeper.clone();
        async move { policy.sweep(0).await.map(drop) }
    });
    service.serve_locally(dir, api::routes(policy))?;
    service.wait().await
}
