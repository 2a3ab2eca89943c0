//! Runs one service, or several in one process.

use std::sync::Arc;

use anyhow::{Context, Result};
use kuryr_config::{Config, Sources};
use kuryr_runtime::{
    Stop, grpc::socket_path, host_name, kubernetes::Cluster, stop_on_signal, subscription::Source,
    telemetry::Telemetry,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Watcher,
    IpamPort,
    Agent,
    Controller,
}

pub async fn run(role: Role, sources: Sources) -> Result<()> {
    let config = Arc::new(sources.load()?);
    let mut warnings = config.warnings.clone();
    if matches!(role, Role::IpamPort | Role::Controller) {
        config.require_controller()?;
        warnings.extend(config.controller_warnings());
    }
    let name = match role {
        Role::Watcher => "kuryr-watcher",
        Role::IpamPort => "kuryr-ipam-port",
        Role::Agent => "kuryr-agent",
        Role::Controller => "kuryr-controller",
    };
    let telemetry = Telemetry::start(name, &config)?;
    tracing::info!("{name} {} is starting", env!("CARGO_PKG_VERSION"));
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let result = serve(role, config, sources, stop_on_signal()?).await;
    telemetry.finish().await;
    result
}

async fn serve(role: Role, config: Arc<Config>, sources: Sources, stop: Stop) -> Result<()> {
    let cluster = Cluster::new(&config.kubernetes).await?;
    let runtime_dir = &config.default.runtime_dir;
    let shared = Source::shared(&config, &cluster);
    let watcher = || kuryr_watcher::run(config.clone(), cluster.clone(), stop.clone());
    let ipam_port =
        |source| kuryr_ipam_port::run(config.clone(), sources, cluster.clone(), source, stop.clone());
    let agent = |node, source| kuryr_agent::run(config.clone(), cluster.clone(), node, source, stop.clone());
    match (role, shared) {
        (Role::Watcher, _) => watcher().await,
        (Role::Controller, _) => {
            both(&stop, watcher(), ipam_port(Source::Local(socket_path(runtime_dir, "watcher")))).await
        }
        (Role::IpamPort, shared) => {
            let source = shared.context(
                "ipam-port needs a token_file to show the watcher; without one, run `kuryr controller`",
            )?;
            ipam_port(source).await
        }
        (Role::Agent, Some(source)) => agent(host_name()?, source).await,
        (Role::Agent, None) => {
            tracing::info!(
                "with no token to show a shared watcher, this agent watches the API server itself"
            );
            let (node, own_dir) = (host_name()?, runtime_dir.join("agent"));
            let watcher = kuryr_watcher::run_for_node(&config, &cluster, &node, &own_dir, stop.clone());
            both(&stop, watcher, agent(node.clone(), Source::Local(socket_path(&own_dir, "watcher")))).await
        }
    }
}

/// When either ends, the other is stopped and waited for.
async fn both(
    stop: &Stop,
    first: impl Future<Output = Result<()>>,
    second: impl Future<Output = Result<()>>,
) -> Result<()> {
    async fn then_stop(stop: &Stop, service: impl Future<Output = Result<()>>) -> Result<()> {
        let _guard = stop.drop_guard_ref();
        service.await
    }
    let (first, second) = tokio::join!(then_stop(stop, first), then_stop(stop, second));
    first.and(second)
}
