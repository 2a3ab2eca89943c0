//! `kuryr audit`: the records beside the cloud. It needs no service, and changes nothing.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::Client;
use kuryr_cloud::{Mark, Ownership, neutron::Port};
use kuryr_config::{Config, GroupsDriver};
use kuryr_ipam_port::Reservation;
use kuryr_records::{
    annotations::SECURITY_GROUPS,
    guardrails::Guardrails,
    ledger::{self, State},
    membership::{additions, memberships},
};
use kuryr_runtime::k8s::cluster_id;
use serde::Serialize;

use crate::{
    cli::OperatorArgs,
    installation::Installation,
    inventory::{Inventory, Resource},
    operator::connect,
    snapshot::Snapshot,
    terminal::{progress, table},
};

/// Longer than a change takes to reach both sides.
const SECOND_LOOK: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Difference {
    /// `orphan` or `drift`.
    finding: &'static str,
    kind: &'static str,
    id: String,
    details: String,
}

fn drift(kind: &'static str, id: &str, details: String) -> Difference {
    Difference { finding: "drift", kind, id: id.to_owned(), details }
}

pub async fn run(args: OperatorArgs) -> Result<ExitCode> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let installation = Installation::read(&client, &args.settings).await?;
    let id = cluster_id(&client, &installation.config.kubernetes).await?;
    let inventory = Inventory::new(&installation.config, &installation.cloud()?, &id).await?;
    let mut found = compare(&client, &installation.config, &inventory).await?;
    if !found.is_empty() {
        tokio::time::sleep(SECOND_LOOK).await;
        let again = compare(&client, &installation.config, &inventory).await?;
        found.retain(|difference| again.contains(difference));
    }
    let row =
        |it: &Difference| [it.finding.to_owned(), it.kind.to_owned(), it.id.clone(), it.details.clone()];
    args.output.show(&found, || match found.is_empty() {
        true => "The cloud agrees with the records.\n".into(),
        false => table(["FINDING", "RESOURCE", "ID", "DETAILS"], found.iter().map(row)),
    })?;
    Ok(ExitCode::from(u8::from(!found.is_empty())))
}

async fn compare(client: &Client, config: &Config, inventory: &Inventory) -> Result<BTreeSet<Difference>> {
    let (resources, cluster) = (inventory.list().await?, Snapshot::read(client, None).await?);
    let mut found = BTreeSet::from_iter(orphans(&resources, &cluster, &inventory.ownership));
    found.extend(drifted(&resources, &cluster, config));
    let records = Vec::from_iter(cluster.balancers.iter().filter(|(_, it)| !it.load_balancer_id.is_empty()));
    let bar = progress("Reading load balancers", records.len());
    let reads = stream::iter(records).map(async |(service, record)| {
        let (id, mut members) = (&record.load_balancer_id, BTreeSet::new());
        let state = inventory.octavia.load_balancer(id).await?.map(|balancer| balancer.provisioning_status);
        for pool in if state.is_some() { inventory.octavia.pools(id).await? } else { Vec::new() } {
            members
                .extend(inventory.octavia.members(&pool.id).await?.into_iter().map(|member| member.address));
        }
        bar.inc(1);
        let listed = BTreeSet::from_iter(record.member_addresses.iter().cloned());
        // Under policy, the record also lists the clients that a listener admits.
        let is_backend =
            |address: &&String| record.guarded_addresses.is_empty() || members.contains(*address);
        let differing = Vec::from_iter(listed.symmetric_difference(&members).filter(is_backend));
        let problem = match state.as_deref() {
            None => Some("it is missing".to_owned()),
            Some("ERROR") => Some("it is in ERROR".to_owned()),
            _ if differing.is_empty() => None,
            _ => Some(format!("its members and the record differ in {differing:?}")),
        };
        anyhow::Ok(problem.map(|problem| drift("load balancer", id, format!("of {service}: {problem}"))))
    });
    found.extend(reads.buffer_unordered(4).try_collect::<Vec<_>>().await?.into_iter().flatten());
    Ok(found)
}

fn orphans<'a>(
    resources: &'a [Resource],
    cluster: &'a Snapshot,
    ownership: &'a Ownership,
) -> impl Iterator<Item = Difference> {
    let mut known = HashSet::new();
    for (_, ledger) in cluster.ledgers() {
        known.extend(ledger.ports.iter().flat_map(|port| [&port.id, &port.qos_policy]));
        known.extend(ledger.host.iter().map(|host| &host.port_id));
    }
    known.extend(cluster.networks.values().flat_map(|network| [&network.network_id, &network.router_id]));
    known.extend(cluster.group_sets.values().flat_map(|set| set.groups.values().chain(&set.others)));
    for record in cluster.balancers.values() {
        known.extend(record.floating_ip.iter().map(|ip| &ip.id).chain([&record.load_balancer_id]));
    }
    let is_published = |it: Reservation| matches!(cluster.ledgers.get(it.node), Some(Ok(ledger)) if ledger.forwarding == it.addresses());
    let is_orphan = move |resource: &&Resource| match resource {
        // The HTTP router has its own record, and address pairs go with their ports.
        Resource::Certificate(_) | Resource::Pairs(..) => false,
        Resource::Balancer(it) if ownership.mark(&it.description) == Some(Mark::Router) => false,
        Resource::FloatingIp(it) if ownership.mark(&it.description) == Some(Mark::RouterIp) => false,
        Resource::FloatingIp(it) if it.port_id.as_ref().is_some_and(|port| known.contains(port)) => false,
        Resource::Port(it) if it.is_router_interface() => false,
        Resource::Port(it) if Reservation::of(it, ownership).is_some_and(is_published) => false,
        resource => !known.contains(&resource.label().id.to_owned()),
    };
    resources.iter().filter(is_orphan).map(Resource::label).map(|it| Difference {
        finding: "orphan",
        kind: it.kind,
        id: it.id.to_owned(),
        details: format!("no record names it ({})", it.name),
    })
}

fn drifted(resources: &[Resource], cluster: &Snapshot, config: &Config) -> Vec<Difference> {
    let present: HashMap<_, _> = resources.iter().map(|resource| (resource.label().id, resource)).collect();
    let lost = |kind, id: &String, owner: String| {
        (!id.is_empty() && !present.contains_key(&**id))
            .then(|| drift(kind, id, format!("of {owner}: it is missing, or has lost its mark")))
    };
    let is_enforced = config.kubernetes.groups_driver == GroupsDriver::Policy;
    let guardrails = Guardrails::new(cluster.cluster_policies.values().filter(|_| is_enforced));
    let mut found = Vec::new();
    for (node, ledger) in &cluster.ledgers {
        let Ok(ledger) = ledger.as_ref().map_err(|why| found.push(drift("KuryrNode", node, why.to_string())))
        else {
            continue;
        };
        for port in ledger.ports.iter().filter(|port| port.state != State::Deleting) {
            let owner = port.holder.as_ref().map_or(node.clone(), |holder| holder.pod().to_string());
            found.extend(match present.get(&*port.id) {
                Some(Resource::Port(seen)) => change(port, seen)
                    .or_else(|| lacking_group(port, node, cluster, &guardrails, config))
                    .map(|it| drift("port", &port.id, format!("of {owner}: {it}"))),
                _ => lost("port", &port.id, owner),
            });
        }
        let host = ledger.host.iter().filter(|host| !host.adopted);
        found.extend(host.filter_map(|host| lost("port", &host.port_id, node.clone())));
    }
    for (name, network) in cluster.networks.iter().filter(|(_, network)| network.existing_subnets.is_empty())
    {
        found.extend(lost("network", &network.network_id, name.to_string()));
    }
    for set in cluster.group_sets.values() {
        let owner = if set.subject.is_empty() { &set.name } else { &set.subject };
        found.extend(set.groups.values().filter_map(|id| lost("security group", id, owner.clone())));
    }
    for (name, record) in &cluster.balancers {
        let Some(ip) = record.floating_ip.as_ref().filter(|ip| ip.allocated) else { continue };
        found.extend(match present.get(&*ip.id) {
            Some(Resource::FloatingIp(seen)) if seen.port_id.as_ref() != Some(&record.vip_port_id) => Some(
                drift("floating IP", &ip.id, format!("of {name}: it does not lead to the load balancer")),
            ),
            _ => lost("floating IP", &ip.id, name.to_string()),
        });
    }
    found
}

/// A ledger follows Neutron, so it can agree with a port that is wrong.
fn lacking_group(
    port: &ledger::Port,
    node: &str,
    cluster: &Snapshot,
    guardrails: &Guardrails,
    config: &Config,
) -> Option<String> {
    let pod = cluster.pods.get(&port.holder.as_ref()?.pod())?;
    let policies = cluster.policies.values().filter(|it| {
        it.namespace == pod.namespace && config.kubernetes.groups_driver == GroupsDriver::Policy
    });
    let standing =
        guardrails.standing(pod, &cluster.namespaces.get(&pod.namespace)?.labels, policies.clone());
    let has_chosen =
        pod.annotations.contains_key(SECURITY_GROUPS) && !policies.clone().any(|it| it.selects(pod));
    let (made, mut wanted) = match memberships(pod, &cluster.nodes.get(node)?.uid, policies, &standing) {
        _ if has_chosen => Default::default(),
        Some(all) => (all, Vec::new()),
        None => (Vec::new(), config.neutron_defaults.pod_security_groups.iter().collect()),
    };
    let made = made.into_iter().chain(additions(&standing));
    wanted.extend(made.filter_map(|it| cluster.group_sets.get(&it.owner.to_string())?.groups.get(&it.key)));
    wanted.into_iter().find(|id| !port.groups.contains(id)).map(|id| format!("it lacks the group {id}"))
}

fn change(listed: &ledger::Port, seen: &Port) -> Option<String> {
    let addresses = BTreeSet::from_iter(seen.fixed_ips.iter().map(|ip| ip.ip_address));
    if seen.is_unfiltered() {
        Some("its port security is off".to_owned())
    } else if BTreeSet::from_iter(&seen.security_groups) != BTreeSet::from_iter(listed.groups.iter()) {
        Some(format!("its groups are {:?}, not {:?}", seen.security_groups, listed.groups))
    } else if addresses != listed.addresses.iter().map(|address| address.ip).collect() {
        Some(format!("its addresses have become {addresses:?}"))
    } else {
        // That of a MACVLAN link only reserves an address.
        (!seen.admin_state_up && listed.binding.kind != kuryr_records::binding::Kind::Macvlan)
            .then(|| "it is disabled".to_owned())
    }
}
