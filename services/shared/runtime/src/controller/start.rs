//! What the services that write to the cloud have in common: how they start, and when they sweep.

use std::time::Duration;

use anyhow::{Result, ensure};
use kuryr_config::Kubernetes;
use tokio::time::{sleep, timeout};
use tonic::service::Routes;

use crate::{
    Service,
    controller::takeover,
    k8s::{Cluster, cluster_id},
    process::{
        backoff::Backoff,
        grpc::RuntimeDir,
        health::{Condition, Probe},
    },
    sharding::{
        lease::Leases,
        shards::{Candidate, Shards},
    },
    stream::{Change, Parts, subscription::Subscription},
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
const FIRST_SHARDS: Duration = Duration::from_millis(500);

/// What a control service turns into work.
pub enum News {
    Cluster(Vec<Change>),
    /// The shards that it holds have changed, so anything may be its to do.
    Shards,
}

/// What a service knows before it decides anything.
pub struct Start {
    pub cluster_id: String,
    pub snapshot: Parts,
    pub follows_original: bool,
    pub candidate: Candidate,
}

impl Service {
    pub fn follow(
        &mut self,
        mut subscription: Subscription,
        shards: &Shards,
        hear: impl Fn(News) + Send + Sync + 'static,
    ) {
        let mut shards = shards.clone();
        self.spawn(async move {
            let cluster = async {
                loop {
                    hear(News::Cluster(subscription.next().await));
                }
            };
            let shards = async {
                loop {
                    hear(News::Shards);
                    shards.changed().await;
                }
            };
            tokio::select! {
                never = cluster => never,
                never = shards => never,
            }
        });
    }

    /// For a service that the configuration turns off: it is ready, so that one set of manifests serves all.
    pub async fn idle(
        mut self,
        dir: RuntimeDir,
        why: &str,
        health_port: u16,
        metrics_port: u16,
    ) -> Result<()> {
        tracing::info!("{why}, so {} has nothing to do", self.name);
        self.serve_http(health_port, metrics_port).await?;
        self.serve_locally(dir, Routes::default())?;
        self.wait().await
    }

    /// Waits for the cluster's ID, the first whole snapshot and the original's end; `None` if the service is
    /// stopped first. Before these, nothing can be decided, and no shard should be taken from a replica that works.
    pub async fn learn_cluster(
        &mut self,
        cluster: &Cluster,
        settings: &Kubernetes,
        subscription: &mut Subscription,
    ) -> Option<Start> {
        let (name, leases) =
            (self.name, Leases::new(cluster.client.clone(), &settings.lease_namespace, self.name));
        let candidate = Candidate::new(self, leases);
        let [reachable, alone] =
            ["kubernetes", "takeover"].map(|name| self.health.condition(name, Probe::Ready));
        let learn = async {
            let id = persist(&reachable, || cluster_id(&cluster.client, settings)).await;
            tracing::info!("this cluster's ID is {id}");
            let (client, namespace) = (&cluster.client, &settings.lease_namespace);
            let mut snapshot = subscription.next_in_parts().await;
            let look_for_original = || async move {
                if takeover::has_been_succeeded(client, namespace).await? {
                    return Ok(false);
                }
                ensure!(
                    !takeover::is_running(client, namespace, name).await?,
                    "the original's controller is running; nothing is written until it has been stopped"
                );
                takeover::note_takeover(client, namespace).await.map(|()| true)
            };
            if snapshot.iter().any(|part| takeover::has_left_traces(part))
                && persist(&alone, look_for_original).await
            {
                // It has made ports and load balancers meanwhile.
                snapshot = subscription.start_over().await;
            }
            let follows_original = persist(&alone, || takeover::was_taken_over(client, namespace)).await;
            Start { cluster_id: id, snapshot, follows_original, candidate }
        };
        self.stop.run_until_cancelled(learn).await
    }

    /// Sweeps at the start, on the timer, and when shards move, for what their last holder left unrecorded.
    /// The service is ready while the last sweep reached `cloud`.
    pub fn sweep_regularly<F>(
        &mut self,
        cloud: &str,
        shards: &Shards,
        period: Option<Duration>,
        sweep: impl Fn() -> F + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let (condition, mut shards, mut backoff) =
            (self.health.condition(cloud, Probe::Ready), shards.clone(), RETRY);
        self.spawn(async move {
            // Or the first shards would come during the first sweep, and call for another.
            let _ = timeout(FIRST_SHARDS, shards.changed()).await;
            loop {
                let result = sweep().await;
                condition.set(&result);
                let pause = match result {
                    Ok(()) => {
                        backoff.reset();
                        period.unwrap_or(Duration::MAX)
                    }
                    Err(_) => backoff.failed(),
                };
                tokio::select! {
                    () = sleep(pause) => {}
                    () = shards.changed() => {}
                }
            }
        });
    }
}

/// Tries until it succeeds, and shows meanwhile why it does not.
async fn persist<T, F: Future<Output = Result<T>>>(condition: &Condition, attempt: impl Fn() -> F) -> T {
    let mut backoff = RETRY;
    loop {
        let result = attempt().await;
        condition.set(&result);
        match result {
            Ok(value) => return value,
            Err(_) => sleep(backoff.failed()).await,
        }
    }
}
