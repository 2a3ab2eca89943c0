//! `kuryr status`. It reads only the cluster, so it works while the cloud is down.

use std::collections::BTreeMap;

use anyhow::Result;
use kuryr_records::ledger::Counts;
use kuryr_runtime::sharding::shards;
use serde::Serialize;

use crate::{
    cli::OperatorArgs,
    operator::connect,
    snapshot::{Snapshot, Workers},
    terminal::table,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    services: BTreeMap<String, Workers>,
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

pub async fn run(args: OperatorArgs) -> Result<()> {
    let client = connect(args.kubeconfig.as_deref(), &args.config.sources).await?;
    let status = Status::of(&Snapshot::read(&client, None).await?);
    args.output.show(&status, || status.for_people())
}

impl Status {
    fn of(cluster: &Snapshot) -> Self {
        let entry = |kind, name: String, wait: Option<String>| Some(Waiting { kind, name, waits_for: wait? });
        let namespaces = cluster.namespaces.iter();
        let namespaces = namespaces
            .filter_map(|(name, it)| entry("namespace", name.clone(), cluster.wait_of_namespace(it)));
        let pods = cluster.pods.iter().filter(|(_, pod)| !pod.node.is_empty());
        let pods = pods.filter_map(|(name, pod)| entry("pod", name.to_string(), cluster.wait_of_pod(pod)));
        let services = cluster.services.iter();
        let services =
            services.filter_map(|(name, it)| entry("service", name.to_string(), cluster.wait_of_service(it)));
        let mut workers = cluster.workers.clone();
        workers.entry("watcher".into()).or_default();
        let sum =
            |count: fn(Counts) -> u32| cluster.ledgers().map(|(_, ledger)| count(ledger.counts())).sum();
        let (held, idle, in_transit) = (sum(|it| it.held), sum(|it| it.idle), sum(|it| it.in_transit));
        Self {
            services: workers,
            nodes: cluster.nodes.len(),
            ready_nodes: cluster.nodes.values().filter(|node| node.ready).count(),
            ports: Counts { held, idle, in_transit },
            networks: cluster.networks.len(),
            load_balancers: cluster.balancers.values().filter(|it| !it.load_balancer_id.is_empty()).count(),
            security_groups: cluster.group_sets.values().map(|set| set.groups.len()).sum(),
            waiting: namespaces.chain(pods).chain(services).collect(),
        }
    }

    fn for_people(&self) -> String {
        let services = self.services.iter().map(|(name, Workers { replicas, shards })| {
            let shards =
                if name == "watcher" { String::new() } else { format!("{shards}/{}", shards::COUNT) };
            [name.clone(), replicas.to_string(), shards]
        });
        let Counts { held, idle, in_transit } = self.ports;
        let totals = [
            format!("{}/{}", self.ready_nodes, self.nodes),
            format!("{held} held, {idle} idle, {in_transit} in transit"),
            self.networks.to_string(),
            self.load_balancers.to_string(),
            self.security_groups.to_string(),
        ];
        let waiting =
            self.waiting.iter().map(|it| [format!("{} {}", it.kind, it.name), it.waits_for.clone()]);
        let services = table(["SERVICE", "REPLICAS", "SHARDS"], services);
        let totals = table(["READY NODES", "PORTS", "NETWORKS", "LOAD BALANCERS", "GROUPS"], [totals]);
        let waiting = table(["OBJECT", "WAITS FOR"], waiting);
        let waiting = if self.waiting.is_empty() { "Nothing waits.\n" } else { &waiting };
        format!("{services}\n{totals}\n{waiting}")
    }
}
