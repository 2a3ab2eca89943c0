//! `kuryr table`: where a node sends the connections to each Service. Only its agent knows, so this asks it.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::TryStreamExt;
use kube::Client;
use kuryr_proto::{Kind, ListTableRequest, ObjectName, TableEntry, agent_client::AgentClient};
use serde::{Deserialize, Serialize};

use crate::{
    cli::TableArgs,
    operator::dial,
    pods,
    terminal::{self, plain},
};

pub const DEADLINE: Duration = Duration::from_secs(10);

/// A Service, or a pod with hostPorts.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    object: String,
    frontends: Vec<Frontend>,
    problems: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Frontend {
    address: String,
    protocol: String,
    family: String,
    backends: Vec<String>,
    affinity_seconds: u32,
}

impl From<TableEntry> for Entry {
    fn from(entry: TableEntry) -> Self {
        let kind = if entry.kind() == Kind::Pod { "pod" } else { "service" };
        let frontends = entry.frontends.into_iter().map(|it| Frontend {
            address: it.address,
            protocol: it.protocol,
            family: it.family,
            backends: it.backends,
            affinity_seconds: it.affinity_seconds,
        });
        let object = format!("{kind} {}/{}", entry.namespace, entry.name);
        Self { object, frontends: frontends.collect(), problems: entry.problems }
    }
}

pub async fn run(TableArgs { name, runtime_dir, output }: TableArgs) -> Result<()> {
    let advice = "run this on a node, or use `kuryr describe service`";
    let mut agent = AgentClient::new(dial(&runtime_dir, "agent", "agent", advice).await?);
    let name = name.unwrap_or_default();
    let (namespace, name) = name.split_once('/').unwrap_or((&name, ""));
    let request = ListTableRequest { namespace: namespace.into(), name: name.into() };
    let read =
        async { agent.list_table(request).await?.into_inner().map_ok(Entry::from).try_collect().await };
    let entries: Vec<_> = read.await.map_err(|status: tonic::Status| anyhow!("{}", status.message()))?;
    output.show(&entries, || for_people(&entries))
}

pub fn for_people(entries: &[Entry]) -> String {
    let rows = entries.iter().flat_map(|entry| {
        entry.frontends.iter().map(|it| {
            let backends =
                if it.backends.is_empty() { "none: refused".into() } else { it.backends.join(" ") };
            let affinity =
                if it.affinity_seconds > 0 { format!("{} s", it.affinity_seconds) } else { String::new() };
            let protocol = format!("{} {}", it.protocol, it.family);
            [entry.object.clone(), it.address.clone(), protocol, affinity, backends]
        })
    });
    let problems =
        entries.iter().flat_map(|entry| entry.problems.iter().map(|it| format!("{}: {it}", entry.object)));
    terminal::table(["OBJECT", "FRONTEND", "PROTOCOL", "AFFINITY", "BACKENDS"], rows)
        + &String::from_iter(problems.map(|problem| plain(&problem) + "\n"))
}

/// Runs this command in an agent's pod, since an agent answers only on its own node. Gives that node's name too.
pub async fn of_service(
    client: &Client,
    node: Option<&str>,
    service: &ObjectName,
) -> Result<(String, Vec<Entry>)> {
    let agent = pods::agent(client, node).await?;
    let json =
        pods::run(client, &agent, &["table", "--output=json", "--", &service.to_string()], DEADLINE).await?;
    let mut entries: Vec<Entry> = serde_json::from_str(&json)?;
    entries.retain(|entry| entry.object.starts_with("service "));
    Ok((pods::node_of(&agent).to_owned(), entries))
}
