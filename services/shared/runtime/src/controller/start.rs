//! What the services that write to the cloud have in common: how they start, and when they sweep.

use std::{fmt::Display, time::Duration};

use anyhow::{Result, ensure};
use kuryr_config::Kubernetes;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{sleep, timeout};
use tonic::service::Routes;

use crate::{
    Service,
    controller::{
        orphans::DeletionLimit,
        takeover::{self, Traces},
    },
    k8s::{
        Cluster, cluster_id,
        events::{Events, Subject},
    },
    process::{
        backoff::Backoff,
        health::{Condition, Probe},
        runtime_dir::RuntimeDir,
    },
    sharding::{
        lease::Leases,
        shards::{Candidate, Shards},
    },
    stream::{Change, subscription::Subscription},
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
const NEW_CREDENTIALS: Duration = Duration::from_secs(3);
const FIRST_SHARDS: Duration = Duration::from_millis(500);

/// What a service knows before it decides anything.
pub struct Start {
    pub cluster_id: String,
    pub follows_original: bool,
    pub candidate: Candidate,
    pub events: Events,
    pub limit: DeletionLimit,
}

impl Service {
    /// For a service that the configuration turns off: it is ready, so that one set of manifests serves all.
    pub async fn idle(mut self, dir: RuntimeDir, why: &str, ports: [u16; 2]) -> Result<()> {
        tracing::info!("{why}, so {} has nothing to do", self.name);
        self.serve_http(ports[0], ports[1]).await?;
        self.serve_locally(dir, Routes::default())?;
        self.wait().await
    }

    /// Serves the probes and the metrics on `ports`, then waits for the cluster's ID, the first whole snapshot and the
    /// original's end; `None` if the service is stopped first. Before these, nothing can be decided, and no shard should
    /// be taken from a replica that works. `apply` gets that snapshot, and from then on every change.
    pub async fn learn_cluster(
        &mut self,
        cluster: &Cluster,
        settings: &Kubernetes,
        mut subscription: Subscription,
        ports: [u16; 2],
        apply: impl Fn(Vec<Change>) + Send + Sync + 'static,
    ) -> Result<Option<Start>> {
        let events = Events::start(self, cluster.client.clone(), "kuryr-controller", settings.use_events);
        let withheld = Gauge::default();
        let help = "Orphans that wait for the operator's word";
        self.registry.register("kuryr_orphans_withheld", help, withheld.clone());
        let count = withheld.clone();
        self.health.report(move || {
            let count = Some(count.get()).filter(|count| *count > 0);
            count.map(|count| {
                format!("{count} orphans are not deleted until you consent; see `kuryr sweep --help`")
            })
        });
        let limit = DeletionLimit { max_orphans: settings.max_orphans, withheld, events: events.clone() };
        self.serve_http(ports[0], ports[1]).await?;
        let (name, leases) =
            (self.name, Leases::new(cluster.client.clone(), &settings.lease_namespace, self.name));
        let candidate = Candidate::new(self, leases);
        let [reachable, alone] =
            ["kubernetes", "takeover"].map(|name| self.health.condition(name, Probe::Ready));
        let learn = async {
            let id = persist(&reachable, || cluster_id(&cluster.client, settings)).await;
            tracing::info!("this cluster's ID is {id}");
            let (client, namespace) = (&cluster.client, &settings.lease_namespace);
            let mut traces = Traces::default();
            subscription.load(&apply, |body| traces.see(body)).await;
            let outlast_original = || async move {
                ensure!(
                    !takeover::is_running(client, namespace, name).await?,
                    "the original's controller is running; nothing is written until it has been silent for {:?}",
                    takeover::PATIENCE
                );
                Ok(())
            };
            if traces.has_finalizers
                && !persist(&alone, || takeover::has_been_succeeded(client, namespace)).await
            {
                persist(&alone, outlast_original).await;
                // It has made ports and load balancers meanwhile. Or the first snapshot was from before a restore of etcd.
                let mut traces = Traces::default();
                subscription.load(&apply, |body| traces.see(body)).await;
                if traces.are_the_original_s() {
                    persist(&alone, || takeover::note_takeover(client, namespace)).await;
                }
            }
            let follows_original = persist(&alone, || takeover::was_taken_over(client, namespace)).await;
            Start { cluster_id: id, follows_original, candidate, events, limit }
        };
        let Some(start) = self.stop.run_until_cancelled(learn).await else { return Ok(None) };
        self.spawn(async move {
            loop {
                apply(subscription.next().await);
            }
        });
        Ok(Some(start))
    }

    /// `adopt` takes up changed credentials, or says why the cloud refuses them.
    pub fn follow_credentials<S: Clone + Send + 'static, E: Display + Send, F>(
        &mut self,
        events: &Events,
        cloud: S,
        adopt: impl Fn(S) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<(), E>> + Send,
    {
        let (events, condition, name) =
            (events.clone(), self.health.condition("credentials", Probe::Advice), self.name);
        condition.pass();
        self.spawn(async move {
            loop {
                sleep(NEW_CREDENTIALS).await;
                let adopted = adopt(cloud.clone()).await;
                let adopted = adopted
                    .map_err(|error| format!("{name} keeps its old login, since the new one fails: {error}"));
                condition.set(&adopted);
                if let Err(message) = adopted {
                    events.warning(Subject::namespace("kube-system", ""), "KuryrCredentialsRefused", message);
                }
            }
        });
    }

    /// Sweeps at the start, on the timer, and when shards move, for what their last holder left unrecorded.
    /// The service is ready while the last sweep reached `cloud`.
    pub fn sweep_regularly<S: Clone + Send + 'static, T: Send, F>(
        &mut self,
        cloud: &str,
        shards: &Shards,
        period: Option<Duration>,
        sweeper: S,
        sweep: impl Fn(S) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<T>> + Send,
    {
        let (condition, mut shards, mut backoff) =
            (self.health.condition(cloud, Probe::Ready), shards.clone(), RETRY);
        self.spawn(async move {
            // Or the first shards would come during the first sweep, and call for another.
            let _ = timeout(FIRST_SHARDS, shards.changed()).await;
            loop {
                let result = sweep(sweeper.clone()).await;
                condition.set(&result);
                let pause = match result {
                    Ok(_) => {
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
