//! What the services that write to the cloud have in common: how they start, and when they sweep.

use std::time::Duration;

use anyhow::Result;
use kuryr_config::Kubernetes;
use tokio::time::sleep;
use tonic::service::Routes;

use crate::{
    Service,
    backoff::Backoff,
    grpc::RuntimeDir,
    health::Probe,
    kubernetes::Cluster,
    shards::Shards,
    subscription::{Change, Subscription},
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));

/// What a control service turns into work.
pub enum News {
    Cluster(Vec<Change>),
    /// The shards that it holds have changed, so anything may be its to do.
    Shards,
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

    /// Waits for the cluster's ID and the first whole snapshot; `None` if the service is stopped first.
    /// Before these, nothing can be decided, and no shard should be taken from a replica that works.
    pub async fn learn_cluster(
        &self,
        cluster: &Cluster,
        settings: &Kubernetes,
        subscription: &mut Subscription,
    ) -> Option<(String, Vec<Change>)> {
        let (condition, mut backoff) = (self.health.condition("kubernetes", Probe::Ready), RETRY);
        let learn = async {
            loop {
                let id = cluster.id(settings).await;
                condition.set(&id);
                match id {
                    Ok(id) => {
                        tracing::info!("this cluster's ID is {id}");
                        return (id, subscription.next().await);
                    }
                    Err(_) => sleep(backoff.failed()).await,
                }
            }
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
