//! `kuryr flows`. Each agent knows its pods' failed connections by address; this gathers them and adds the names.

mod naming;

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use kuryr_proto::{ListFlowsRequest, agent_client::AgentClient};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    sync::mpsc::{self, Sender},
    time::{Instant, timeout},
};

use self::naming::Flow;
use crate::{
    cli::{FlowsArgs, Output},
    operator::{connect, dial},
    pods::{self, RUNTIME_DIR},
    snapshot::Snapshot,
    terminal::{plain, print, table},
};

/// Each is a stream through the API server.
const MOST_FOLLOWED: usize = 256;
const PARALLEL: usize = 16;
const DEADLINE: Duration = Duration::from_secs(20);
/// How old the names and policies may be.
const REFRESH: Duration = Duration::from_secs(3);
const HEADER: [&str; 7] = ["TIME", "FROM", "TO", "PORT", "COUNT", "RESULT", "BECAUSE"];

pub async fn run(FlowsArgs { namespace, pod, node, follow, operator: args }: FlowsArgs) -> Result<()> {
    let client = &connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let pod = pod.unwrap_or_default();
    let (namespace, pod) = pod.split_once('/').unwrap_or((namespace.as_deref().unwrap_or_default(), &pod));
    let request = &ListFlowsRequest { namespace: namespace.into(), pod: pod.into(), follow };
    let agents = pods::serving(client, "agent", node.as_deref()).await?;
    ensure!(node.is_none() || !agents.is_empty(), "no agent's pod runs on that node");
    ensure!(
        !follow || agents.len() <= MOST_FOLLOWED,
        "--follow takes at most {MOST_FOLLOWED} nodes; choose one with --node"
    );

    let (sender, mut flows) = mpsc::channel(1024);
    let gather = async move {
        if agents.is_empty() {
            return read_agent(request.clone(), async |flow| Ok(sender.send(flow).await?)).await;
        }
        let ask = async |agent| {
            let limit = if follow { Duration::MAX } else { DEADLINE };
            let asked = timeout(limit, read_pod(client, agent, request, &sender))
                .await
                .context("no answer")
                .flatten();
            asked
                .inspect_err(|error| {
                    eprintln!("warning: {}: {}", pods::node_of(agent), plain(&format!("{error:#}")))
                })
                .is_err()
        };
        let answers =
            stream::iter(&agents).map(ask).buffer_unordered(if follow { MOST_FOLLOWED } else { PARALLEL });
        let silent = answers.filter(|failed| std::future::ready(*failed)).count().await;
        ensure!(silent == 0, "the flows of {silent} nodes are missing");
        Ok(())
    };
    let show = async {
        let (mut all, mut cluster, mut due) = (Vec::new(), Snapshot::default(), Instant::now());
        if follow && matches!(args.output, Output::Table) {
            print(&line(HEADER.map(String::from)))?;
        }
        while let Some(flow) = flows.recv().await {
            if Instant::now() >= due {
                let asked = Instant::now();
                cluster = Snapshot::for_traffic(client, &[]).await?;
                due = Instant::now() + REFRESH.max(5 * asked.elapsed());
            }
            match (flow.named(&cluster), follow, args.output) {
                (flow, false, _) => all.push(flow),
                (flow, true, Output::Json) => print(&(serde_json::to_string(&flow)? + "\n"))?,
                (flow, true, Output::Table) => print(&line(flow.row()))?,
            }
        }
        all.sort_by_key(|flow: &Flow| flow.last);
        let for_people = || {
            if all.is_empty() {
                "No connection has failed.\n".into()
            } else {
                table(HEADER, all.iter().map(Flow::row))
            }
        };
        if follow { Ok(()) } else { args.output.show(&all, for_people) }
    };
    // What the other nodes know is shown before one's silence fails the command.
    tokio::try_join!(async { anyhow::Ok(gather.await) }, show)?.0
}

/// The widths are fixed, since the rows to come are unknown.
fn line(row: [String; 7]) -> String {
    let [time, from, to, port, count, result, because] = row.map(|cell| plain(&cell));
    format!("{time:20}  {from:32}  {to:40}  {port:9}  {count:5}  {result:10}  {because}\n")
}

async fn read_pod(client: &Client, agent: &Pod, request: &ListFlowsRequest, to: &Sender<Flow>) -> Result<()> {
    let filters = [format!("--namespace={}", request.namespace), format!("--pod={}", request.pod)];
    let mut arguments = vec!["local", "flows", &filters[0], &filters[1]];
    arguments.extend(request.follow.then_some("--follow"));
    let mut process = pods::spawn(client, agent, &arguments, request.follow).await?;
    let (_input, errors) = (process.stdin(), pods::read_all(process.stderr()));
    let mut lines = BufReader::new(process.stdout().context("no output")?).lines();
    let pass_on = async {
        while let Some(line) = lines.next_line().await? {
            to.send(Flow { node: pods::node_of(agent).into(), ..serde_json::from_str(&line)? }).await?;
        }
        Ok(())
    };
    match pods::message(&tokio::try_join!(pass_on, errors)?.1) {
        "" if request.follow => bail!("its agent has stopped; run this again to follow the next"),
        "" => Ok(()),
        why => bail!("{why}"),
    }
}

async fn read_agent(request: ListFlowsRequest, each: impl AsyncFn(Flow) -> Result<()>) -> Result<()> {
    let advice = "no agent's pod runs either; run this on a node";
    let mut agent = AgentClient::new(dial(Path::new(RUNTIME_DIR), "agent", "agent", advice).await?);
    let message = |status: tonic::Status| anyhow!("{}", status.message());
    let mut flows = agent.list_flows(request).await.map_err(message)?.into_inner();
    while let Some(flow) = flows.try_next().await.map_err(message)? {
        each(flow.try_into()?).await?;
    }
    Ok(())
}

/// The end of the input is the only sign that the caller has gone.
pub async fn of_this_node(request: ListFlowsRequest) -> Result<()> {
    let follows = request.follow;
    tokio::select! {
        read = read_agent(request, async |flow| print(&(serde_json::to_string(&flow)? + "\n"))) => read,
        _ = async { tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink())).await }, if follows => Ok(()),
    }
}
