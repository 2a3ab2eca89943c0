//! `kuryr connectivity`: real packets, between pods of our own image.

mod checks;
pub mod packets;
mod stage;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use kuryr_runtime::stop_on_signal;
use tokio::time::{Instant, sleep};

use self::{
    checks::{Checks, Outcome},
    stage::Stage,
};
use crate::{
    cli::ConnectivityArgs,
    installation::Installation,
    operator::connect,
    pods::{self, node_of},
    snapshot::Snapshot,
    terminal::{progress, table},
};

const INTERRUPTED: u8 = 130;

pub async fn run(
    ConnectivityArgs { nodes, no_floating_ip, timeout, operator: args }: ConnectivityArgs,
) -> Result<ExitCode> {
    let client = &connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let (installation, agents) =
        (&Installation::read(client, &args.settings).await?, &choose_agents(client, &nodes).await?);
    // Before there is anything to clean up.
    let stop = stop_on_signal()?;
    let (stage, bar) = (&Stage::create(client).await?, &progress("Starting pods", checks::COUNT));
    let names = Vec::from_iter(agents.iter().map(node_of)).join(" and ");
    bar.suspend(|| eprintln!("Testing on {names}, in the namespace {}", stage.name));
    let checks = Checks {
        client,
        installation,
        stage,
        agents,
        patience: timeout.unsigned_abs(),
        wants_floating_ip: !no_floating_ip,
        bar,
    };
    let outcomes = stop.run_until_cancelled(checks.run()).await;
    bar.finish_and_clear();
    let deleted = stage.delete().await;
    let code = match outcomes.transpose()? {
        None => INTERRUPTED,
        Some(all) => {
            let row = |it: &Outcome| {
                [it.check.into(), it.result.into(), it.details.clone(), it.likely_cause.clone()]
            };
            args.output
                .show(&all, || table(["CHECK", "RESULT", "DETAILS", "LIKELY CAUSE"], all.iter().map(row)))?;
            all.iter().any(|it| it.result == "failed").into()
        }
    };
    deleted?;
    // Kubernetes goes on with it, so another Ctrl-C may end the wait.
    let _busy = progress("Removing the namespace", 0);
    stop_on_signal()?.run_until_cancelled(stage.await_gone()).await.transpose()?;
    Ok(code.into())
}

async fn choose_agents(client: &Client, named: &[String]) -> Result<Vec<Pod>> {
    let all = pods::serving(client, "agent", None).await?;
    ensure!(named.len() <= 2, "--nodes takes one node or two");
    if !named.is_empty() {
        let find = |name: &String| {
            all.iter()
                .find(|it| node_of(it) == name)
                .cloned()
                .with_context(|| format!("no agent's pod runs on {name}"))
        };
        return named.iter().map(find).collect();
    }
    let nodes = Snapshot::for_traffic(client, &[]).await?.nodes;
    let takes_pods = |agent: &Pod| nodes.get(node_of(agent)).is_some_and(|node| node.ready && !node.cordoned);
    let chosen = Vec::from_iter(all.into_iter().filter(takes_pods).take(2));
    ensure!(
        !chosen.is_empty(),
        "no ready node runs an agent's pod, whose image this needs; see `kuryr status`"
    );
    Ok(chosen)
}

/// Tries until it succeeds or the time is up.
async fn persist<T>(limit: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(_) if start.elapsed() < limit => sleep(Duration::from_millis(500)).await,
            result => return result,
        }
    }
}
