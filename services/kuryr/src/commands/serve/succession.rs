//! How a new pod takes over from an old one, so that a bad rollout stalls and harms nothing.
//!
//! Beside a replica that works, the new process first proves its settings, and does nothing else. The startup probe
//! passes only then. If the old one is on the same host, the new one waits until Kubernetes has stopped it.

use std::{
    env, fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, api::ListParams};
use kuryr_cloud::{Cloud, Origin, Priority};
use kuryr_config::{Config, Sources};
use kuryr_runtime::{
    k8s::{Cluster, failed},
    process::{backoff::Backoff, runtime_dir},
    sharding::lease::{DURATION, ROLE_LABEL, is_replica},
};
use tokio::time::{sleep, timeout};

use super::Role;
use crate::{commands::doctor::layout::missing_resources, snapshot::is_fresh};

/// Names a file that is the pod's own, and so outlasts a restart of its container. Unset, nothing here happens.
const STARTED_FILE: &str = "KURYR_STARTED_FILE";
const STARTED: &str = "started";
const GLANCE: Duration = Duration::from_millis(25);
/// Within the probe's timeout. A probe that waits costs less than many that do not.
const PROBE_WAIT: Duration = Duration::from_secs(10);
const CHECK_DEADLINE: Duration = Duration::from_secs(20);
/// Slow enough in the end that a wrong password locks no account.
const RETRY: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));

pub(super) async fn await_turn(
    role: Role,
    config: &Config,
    cluster: &Cluster,
    sources: &Sources,
    node: &str,
) -> Result<()> {
    let Some(file) = env::var_os(STARTED_FILE).map(PathBuf::from) else { return Ok(()) };
    let dir = config.default.runtime_dir.join(role.name());
    let has_peer = async || runtime_dir::is_claimed(&dir) || has_live_replica(role, config, cluster).await;
    if !has_started(&file) && has_peer().await {
        let prove = async {
            let mut backoff = RETRY;
            let checked = || timeout(CHECK_DEADLINE, check(role, config, cluster, sources, node));
            while let Err(error) =
                checked().await.context("Kubernetes or the cloud does not answer").flatten()
            {
                tracing::warn!("the old pods serve on, since this one cannot: {error:#}");
                fs::write(&file, format!("{error:#}"))?;
                sleep(backoff.failed()).await;
            }
            anyhow::Ok(())
        };
        // With nobody to do better, it serves as well as it can.
        let alone = async {
            while has_peer().await {
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            proven = prove => proven?,
            () = alone => {}
        }
    }
    if runtime_dir::is_claimed(&dir) {
        tracing::info!("waiting until the {} that runs on this host has been stopped", role.name());
        runtime_dir::announce_successor(&dir)?;
    }
    fs::write(&file, STARTED).with_context(|| format!("cannot write {}", file.display()))?;
    while runtime_dir::is_claimed(&dir) {
        sleep(GLANCE).await;
    }
    Ok(())
}

/// A process that cannot read the Leases cannot take any shard either.
async fn has_live_replica(role: Role, config: &Config, cluster: &Cluster) -> bool {
    let api = Api::<Lease>::namespaced(cluster.client.clone(), &config.kubernetes.lease_namespace);
    let params = ListParams::default().labels(&format!("{ROLE_LABEL}={}", role.name()));
    let is_live = |lease: &Lease| is_replica(lease) && is_fresh(lease, DURATION);
    role.calls_cloud()
        && timeout(DURATION, api.list(&params))
            .await
            .is_ok_and(|all| all.is_ok_and(|all| all.iter().any(is_live)))
}

async fn check(role: Role, config: &Config, cluster: &Cluster, sources: &Sources, node: &str) -> Result<()> {
    cluster
        .client
        .apiserver_version()
        .await
        .map_err(failed("reach the API server at [kubernetes] api_root"))?;
    if role == Role::Agent {
        kuryr_agent::check_switch(config, node).await?;
    }
    if role.calls_cloud() {
        let neutron =
            Cloud::open(Origin::Files(sources.clone()), &mut Default::default())?.neutron(Priority::Urgent);
        let missing = missing_resources(&neutron, config).await?;
        ensure!(missing.is_empty(), "{}; correct kuryr.conf", missing.join(", and "));
    }
    Ok(())
}

fn has_started(file: &Path) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text == STARTED)
}

/// The startup probe. kubelet puts its message into an Event.
pub fn await_start() -> Result<()> {
    let (file, start) = (PathBuf::from(env::var(STARTED_FILE).context(STARTED_FILE)?), Instant::now());
    while !has_started(&file) {
        if start.elapsed() > PROBE_WAIT {
            bail!("{}", fs::read_to_string(file).unwrap_or_else(|_| "it is checking its settings".into()));
        }
        thread::sleep(GLANCE);
    }
    Ok(())
}
