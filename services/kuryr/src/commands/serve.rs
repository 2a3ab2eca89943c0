//! Runs one service, or several in one process.

pub mod succession;

use std::sync::Arc;

use anyhow::{Context, Result};
use futures::{FutureExt, future::join_all};
use kuryr_cloud::Origin;
use kuryr_config::{Config, Sources};
use kuryr_runtime::{
    Stop, host_name,
    k8s::Cluster,
    process::{runtime_dir::socket_path, telemetry::Telemetry},
    stop_on_signal,
    stream::subscription::Source,
};

use crate::platform;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Watcher,
    IpamPort,
    Lb,
    Policy,
    Agent,
    Controller,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Watcher => "watcher",
            Self::IpamPort => "ipam-port",
            Self::Lb => "lb",
            Self::Policy => "policy",
            Self::Agent => "agent",
            Self::Controller => "controller",
        }
    }

    fn calls_cloud(self) -> bool {
        !matches!(self, Self::Watcher | Self::Agent)
    }
}

pub async fn run(role: Role, sources: Sources) -> Result<()> {
    let config = Arc::new(sources.load()?);
    let mut warnings = config.warnings.clone();
    if role.calls_cloud() {
        config.require_controller()?;
        warnings.extend(config.controller_warnings());
    }
    let name = format!("kuryr-{}", role.name()).leak();
    let telemetry = Telemetry::start(name, &config)?;
    tracing::info!("{name} {} is starting", env!("CARGO_PKG_VERSION"));
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    tokio::spawn(platform::return_freed_memory());
    let result = serve(role, config, sources, stop_on_signal()?).await;
    telemetry.finish().await;
    result
}

async fn serve(role: Role, config: Arc<Config>, sources: Sources, stop: Stop) -> Result<()> {
    let cluster = Cluster::new(&config.kubernetes).await?;
    let (runtime_dir, node) = (&config.default.runtime_dir, host_name()?);
    let turn = succession::await_turn(role, &config, &cluster, &sources, &node);
    let Some(()) = stop.run_until_cancelled(turn).await.transpose()? else { return Ok(()) };
    let (agent_dir, cloud) = (runtime_dir.join("agent"), Origin::Files(sources));
    let local = |dir| Source::Local(socket_path(dir, "watcher"));
    let shared = || {
        Source::shared(&config, &cluster).context(
            "this service needs a token_file to show the watcher; without one, run `kuryr controller`",
        )
    };
    let watcher = || kuryr_watcher::run(config.clone(), cluster.clone(), stop.clone()).boxed_local();
    let ipam_port = |source| {
        kuryr_ipam_port::run(config.clone(), cloud.clone(), cluster.clone(), source, stop.clone())
            .boxed_local()
    };
    let lb = |source| {
        kuryr_lb::run(config.clone(), cloud.clone(), cluster.clone(), source, stop.clone()).boxed_local()
    };
    let policy = |source| {
        kuryr_policy::run(config.clone(), cloud.clone(), cluster.clone(), source, stop.clone()).boxed_local()
    };
    let agent = |source| {
        kuryr_agent::run(config.clone(), cluster.clone(), node.clone(), source, stop.clone()).boxed_local()
    };
    let services = match role {
        Role::Watcher => vec![watcher()],
        Role::IpamPort => vec![ipam_port(shared()?)],
        Role::Lb => vec![lb(shared()?)],
        Role::Policy => vec![policy(shared()?)],
        Role::Controller => {
            vec![watcher(), ipam_port(local(runtime_dir)), lb(local(runtime_dir)), policy(local(runtime_dir))]
        }
        Role::Agent => match shared() {
            Ok(source) => vec![agent(source)],
            Err(_) => {
                tracing::info!(
                    "with no token to show a shared watcher, this agent watches the API server itself"
                );
                let watcher = kuryr_watcher::run_for_node(&config, &cluster, &node, &agent_dir, stop.clone());
                vec![watcher.boxed_local(), agent(local(&agent_dir))]
            }
        },
    };
    // When one ends, the others are stopped and waited for.
    let services = services.into_iter().map(|service| service.inspect(|_| stop.cancel()));
    join_all(services).await.into_iter().collect()
}
