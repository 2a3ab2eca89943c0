//! `kuryr status`. It reads only the cluster, so it works while the cloud is down.

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use anyhow::Result;
use kube::Client;
use kuryr_records::ledger::Counts;
use kuryr_runtime::sharding::shards;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::{
    cli::StatusArgs,
    operator::connect,
    parts::{self, Part},
    snapshot::Snapshot,
    terminal::{plain, progress, table},
};

const PAUSE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    well: bool,
    services: BTreeMap<String, Part>,
    nodes: usize,
    ready_nodes: usize,
    ports: Counts,
    networks: usize,
    load_balancers: usize,
    security_groups: usize,
    waiting: Vec<Waiting>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Waiting {
    kind: &'static str,
    name: String,
    waits_for: String,
}

pub async fn run(StatusArgs { wait, timeout, operator: args }: StatusArgs) -> Result<ExitCode> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let (start, busy) = (Instant::now(), progress("Reading the cluster", 0));
    let status = loop {
        let (asked, status) = (Instant::now(), Status::read(&client).await);
        if !wait || status.as_ref().is_ok_and(|it| it.well) || start.elapsed() >= timeout.unsigned_abs() {
            break status?;
        }
        let first = status.map_or_else(|error| Some(format!("{error:#}")), |it| it.problems().next());
        busy.set_message(format!("Waiting: {:.100}", plain(&first.unwrap_or_default())));
        // A large cluster takes long to list, and is listed less often.
        sleep(PAUSE.max(2 * asked.elapsed())).await;
    };
    drop(busy);
    args.output.show(&status, || status.for_people())?;
    Ok(ExitCode::from(u8::from(!status.well)))
}

fn waiting(cluster: &Snapshot) -> Vec<Waiting> {
    let mut all = Vec::new();
    let mut add = |kind, name: &dyn ToString, wait: Option<String>| {
        all.extend(wait.map(|waits_for| Waiting { kind, name: name.to_string(), waits_for }));
    };
    cluster.nodes.iter().for_each(|(name, it)| add("node", name, cluster.wait_of_node(it)));
    cluster.namespaces.iter().for_each(|(name, it)| add("namespace", name, cluster.wait_of_namespace(it)));
    for (name, pod) in
        cluster.pods.iter().filter(|(_, it)| !it.node.is_empty() && !cluster.waits_for_kubelet(it))
    {
        add("pod", name, cluster.wait_of_pod(pod));
    }
    cluster.services.iter().for_each(|(name, it)| add("service", name, cluster.wait_of_service(it)));
    cluster.policies.iter().for_each(|(name, it)| add("networkpolicy", name, cluster.wait_of_policy(it)));
    cluster.identities.iter().for_each(|(name, it)| add("kuryridentity", name, cluster.wait_of_identity(it)));
    for (name, policy) in &cluster.cluster_policies {
        add("clusternetworkpolicy", name, cluster.wait_of_cluster_policy(policy));
    }
    let records = cluster.networks.keys().chain(cluster.ports.keys()).chain(cluster.balancers.keys());
    let mut vanished =
        Vec::from_iter(records.map(|it| &it.namespace).filter(|it| !cluster.namespaces.contains_key(*it)));
    vanished.sort();
    vanished.dedup();
    for name in vanished {
        add(
            "namespace",
            name,
            Some("a namespace of this name, without which its records cannot be removed".into()),
        );
    }
    all
}

impl Status {
    async fn read(client: &Client) -> Result<Self> {
        let cluster = &Snapshot::read_quietly(client, None).await?;
        let (services, waiting) = (parts::read(client, cluster).await?, waiting(cluster));
        let sum =
            |count: fn(Counts) -> u32| cluster.ledgers().map(|(_, ledger)| count(ledger.counts())).sum();
        let (held, idle, in_transit) = (sum(|it| it.held), sum(|it| it.idle), sum(|it| it.in_transit));
        Ok(Self {
            well: waiting.is_empty() && services.values().all(|part| part.problems.is_empty()),
            services,
            nodes: cluster.nodes.len(),
            ready_nodes: cluster.nodes.values().filter(|node| node.ready).count(),
            ports: Counts { held, idle, in_transit },
            networks: cluster.networks.len(),
            load_balancers: cluster.balancers.values().filter(|it| !it.load_balancer_id.is_empty()).count(),
            security_groups: cluster.group_sets.values().map(|set| set.groups.len()).sum(),
            waiting,
        })
    }

    fn problems(&self) -> impl Iterator<Item = String> {
        let of_parts = self
            .services
            .iter()
            .flat_map(|(name, part)| part.problems.iter().map(move |it| format!("{name}: {it}")));
        of_parts.chain(
            self.waiting.iter().map(|it| format!("{} {} waits for {}", it.kind, it.name, it.waits_for)),
        )
    }

    fn for_people(&self) -> String {
        let services = self.services.iter().map(|(name, part)| {
            let has_shards = part.replicas > 0 && name != "watcher";
            let shards =
                if has_shards { format!("{}/{}", part.shards, shards::COUNT) } else { String::new() };
            [
                name.clone(),
                part.wanted.map(|it| it.to_string()).unwrap_or_default(),
                part.ready.to_string(),
                shards,
            ]
        });
        let Counts { held, idle, in_transit } = self.ports;
        let totals = [
            format!("{}/{}", self.ready_nodes, self.nodes),
            format!("{held} held, {idle} idle, {in_transit} in transit"),
            self.networks.to_string(),
            self.load_balancers.to_string(),
            self.security_groups.to_string(),
        ];
        let services = table(["PART", "WANTED", "READY", "SHARDS"], services);
        let totals = table(["READY NODES", "PORTS", "NETWORKS", "LOAD BALANCERS", "GROUPS"], [totals]);
        let problems = String::from_iter(self.problems().map(|line| plain(&line) + "\n"));
        format!("{services}\n{totals}\n{}", if self.well { "All is well.\n" } else { &problems })
    }
}
