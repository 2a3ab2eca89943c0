//! `kuryr pool`. It reads ledgers and annotates nodes, so it needs only a kubeconfig, and what it asks for
//! outlasts restarts.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use kuryr_records::{KuryrNode, Ledger, POOL_SIZE_ANNOTATION, ledger::Counts};
use kuryr_runtime::k8s::{describe, status};
use serde::Serialize;
use serde_json::json;

use crate::{
    cli::{Output, PoolAction, PoolArgs},
    operator::kube_config,
    terminal::{progress, table},
};

const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Pool {
    node: String,
    #[serde(flatten)]
    counts: Counts,
    /// The size that `fill` or `drain` has set.
    pinned: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
}

pub async fn run(args: PoolArgs) -> Result<()> {
    let client: Client = kube_config(args.kubeconfig.as_deref()).await?.try_into()?;
    let (names, size, patience) = match args.action {
        PoolAction::List { nodes, output } => return show(&read(&client, &nodes.names).await?, output),
        PoolAction::Fill { nodes, size, wait } => (nodes.names, Some(size), wait.timeout),
        PoolAction::Drain { nodes, wait } => (nodes.names, Some(0), wait.timeout),
        PoolAction::Reset { nodes } => (nodes.names, None, 0),
    };
    let annotations = json!({POOL_SIZE_ANNOTATION: size.map(|size| size.to_string())});
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    let api = Api::<Node>::all(client.clone());
    for pool in read(&client, &names).await? {
        let patched = api.patch_metadata(&pool.node, &PatchParams::default(), &patch).await;
        patched.map_err(|error| anyhow!("cannot annotate the node {}: {}", pool.node, describe(&error)))?;
    }
    if let Some(size) = size.filter(|_| patience > 0) {
        await_size(&client, &names, size, Duration::from_secs(patience)).await?;
    }
    show(&read(&client, &names).await?, Output::Table)
}

async fn await_size(client: &Client, names: &[String], size: u32, patience: Duration) -> Result<()> {
    let (mut last, mut moved) = (Vec::new(), Instant::now());
    let mut bar = None;
    loop {
        let mut pools = read(client, names).await?;
        pools.retain(|pool| pool.counts.idle != size || pool.counts.in_transit > 0);
        let to_go: u64 =
            pools.iter().map(|it| u64::from(it.counts.idle.abs_diff(size) + it.counts.in_transit)).sum();
        let bar = bar.get_or_insert_with(|| progress("Ports", to_go as usize));
        bar.set_position(bar.length().unwrap_or(0).saturating_sub(to_go));
        let Some(first) = pools.first() else { return Ok(()) };
        let (node, idle, nodes) = (&first.node, first.counts.idle, pools.len());
        let state = format!("{node} has {idle} of {size} idle ports; {nodes} node(s) to go");
        if pools != last {
            if bar.is_hidden() {
                eprintln!("{state}");
            }
            (last, moved) = (pools, Instant::now());
        } else if moved.elapsed() > patience {
            bail!(
                "no progress in {patience:?}: {state}. The size stays set. A pool needs a ready node, pools turned on, \
                 and room in ports_pool_idle_budget, the quota and the subnet; see `kubectl describe node`"
            );
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn read(client: &Client, names: &[String]) -> Result<Vec<Pool>> {
    let failed = |error: kube::Error| match status(&error) {
        Some(404) => anyhow!(
            "the CRD kuryrnodes.openstack.org is missing; install it with `kuryr crds | kubectl apply -f -`"
        ),
        _ => anyhow!("cannot read the cluster: {}", describe(&error)),
    };
    let all = ListParams::default();
    let nodes = Api::<Node>::all(client.clone()).list_metadata(&all).await.map_err(failed)?;
    let mut nodes: BTreeMap<_, _> = nodes.into_iter().map(|node| (node.name_any(), node)).collect();
    if let Some(unknown) = names.iter().find(|name| !nodes.contains_key(*name)) {
        bail!("the cluster has no node {unknown:?}");
    }
    nodes.retain(|name, _| names.is_empty() || names.contains(name));
    let ledgers = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::erase::<KuryrNode>(&()));
    let ledgers = ledgers.list(&all).await.map_err(failed)?;
    let mut ledgers: HashMap<_, _> =
        ledgers.into_iter().map(|record| (record.name_any(), Ledger::read(&record.data["spec"]))).collect();
    let pool = |(name, node): (String, kube::core::PartialObjectMeta<Node>)| {
        let ledger = ledgers.remove(&name).unwrap_or_else(|| Ok(Ledger::default()));
        Pool {
            counts: ledger.as_ref().map(Ledger::counts).unwrap_or_default(),
            pinned: node.annotations().get(POOL_SIZE_ANNOTATION).cloned(),
            problem: ledger.err().map(|problem| format!("its KuryrNode cannot be read: {problem}")),
            node: name,
        }
    };
    Ok(nodes.into_iter().map(pool).collect())
}

fn show(pools: &[Pool], output: Output) -> Result<()> {
    let row = |Pool { node, counts, pinned, problem }: &Pool| {
        problem.iter().for_each(|problem| eprintln!("warning: {node}: {problem}"));
        let [held, idle, in_transit] =
            [counts.held, counts.idle, counts.in_transit].map(|count| count.to_string());
        [node.clone(), held, idle, in_transit, pinned.clone().unwrap_or("auto".into())]
    };
    output.show(pools, || table(["NODE", "HELD", "IDLE", "IN-TRANSIT", "SIZE"], pools.iter().map(row)))
}
