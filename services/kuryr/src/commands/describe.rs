//! `kuryr describe`: an object, joined through its records to what the cloud has now.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, anyhow};
use kube::Client;
use kuryr_cloud::{Priority, neutron::Neutron, octavia::Octavia};
use kuryr_proto::{Kind, ListPortsRequest, ObjectName, agent_client::AgentClient};
use kuryr_records::group_set::Owner;

use serde::Serialize;

use super::table::{self as node_table, Entry};
use crate::{
    cli::{DescribeArgs, Described, Output},
    installation::Installation,
    operator::{connect, dial, selector_of},
    pods,
    snapshot::Snapshot,
    terminal::{plain, table},
};

const MISSING: &str = "MISSING";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    name: String,
    waits_for: Option<String>,
    last_warning: Option<String>,
    /// What else is worth knowing, by its heading.
    facts: Vec<(&'static str, String)>,
    resources: Vec<Resource>,
    /// Why the resources are not all there.
    cloud_error: Option<String>,
    /// For a Service: a node, and what its table has of it; or why that is unknown.
    node: Option<String>,
    table: Vec<Entry>,
    node_error: Option<String>,
}

#[derive(Serialize)]
struct Resource {
    kind: &'static str,
    id: String,
    status: String,
    details: String,
}

struct Reader<'a> {
    cluster: &'a Snapshot,
    neutron: Neutron,
    octavia: Octavia,
    found: Vec<Resource>,
    /// For a node: what its agent says of each port.
    wired: BTreeMap<String, String>,
}

pub async fn run(DescribeArgs { kind, name, namespace, node, operator: args }: DescribeArgs) -> Result<()> {
    let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
    let key = match (kind, name.split_once('/')) {
        (Described::Namespace, _) => ObjectName::new(&name, &name),
        (_, Some((namespace, name))) => ObjectName::new(namespace, name),
        (_, None) => ObjectName::new(namespace.as_deref().unwrap_or(client.default_namespace()), &name),
    };
    let within = (!matches!(kind, Described::Node)).then_some(&*key.namespace);
    let (mut cluster, mut facts) = (Snapshot::read(&client, within).await?, Vec::new());
    if matches!(kind, Described::Service) {
        add_backends(&client, &mut cluster, &key).await?;
    }
    let cluster = &cluster;
    let (name, uid, waits_for) = match kind {
        Described::Pod => {
            let pod =
                cluster.pods.get(&key).with_context(|| format!("no pod {key} is on the pod network"))?;
            (format!("pod {key}"), &pod.uid, cluster.wait_of_pod(pod))
        }
        Described::Service => {
            let service = cluster.services.get(&key).with_context(|| format!("there is no Service {key}"))?;
            let node_ports = service
                .node_ports
                .iter()
                .map(|it| format!("{} for {}/{}", it.node_port, it.port, it.protocol));
            facts.extend(node_ports.map(|it| ("Node port", it)));
            let lack = |port| {
                Some(format!(
                    "a backend for its port {}: {}",
                    (port as &kuryr_proto::ServicePort).port,
                    cluster.lack_of_backends(service, port)?
                ))
            };
            let lack = service.ports.iter().filter(|_| service.r#type != "ExternalName").find_map(lack);
            (
                format!("service {key}"),
                &service.uid,
                cluster.wait_of_service(service).or(cluster.unadmitted_backend(service)).or(lack),
            )
        }
        Described::NetworkPolicy => {
            let policy =
                cluster.policies.get(&key).with_context(|| format!("there is no NetworkPolicy {key}"))?;
            let pods =
                Vec::from_iter(cluster.pods.values().filter(|pod| policy.selects(pod)).map(|pod| &*pod.name));
            let ways = [("ingress", &policy.ingress), ("egress", &policy.egress)];
            let ways = ways
                .iter()
                .filter_map(|(way, all)| Some(format!("{way}, with {} rules", all.as_ref()?.rules.len())));
            facts.push(("Selects", if pods.is_empty() { "no pod".into() } else { pods.join(" ") }));
            facts.extend(ways.map(|it| ("Isolates", it)));
            (format!("networkpolicy {key}"), &policy.uid, cluster.wait_of_policy(policy))
        }
        Described::Node => {
            let node = cluster.nodes.get(&name).with_context(|| format!("there is no node {name}"))?;
            // An agent's Events have the name in place of the UID.
            let uid = if cluster.warnings.contains_key(&node.uid) { &node.uid } else { &node.name };
            (format!("node {name}"), uid, cluster.wait_of_node(node))
        }
        Described::Namespace => {
            let namespace =
                cluster.namespaces.get(&name).with_context(|| format!("there is no namespace {name}"))?;
            (format!("namespace {name}"), &namespace.uid, cluster.wait_of_namespace(namespace))
        }
    };
    let (mut on_node, mut table, mut wired) = (None, Vec::new(), BTreeMap::new());
    let asked = match kind {
        Described::Service => node_table::of_service(&client, node.as_deref(), &key)
            .await
            .map(|(name, entries)| (on_node, table) = (Some(name), entries)),
        Described::Node => wired_ports(&client, &key.name).await.map(|ports| wired = ports),
        _ => Ok(()),
    };
    let node_error = asked.err().map(|error| format!("{error:#}"));
    // What it waits for is worth most when the cloud is down.
    let mut resources = Vec::new();
    let read = async {
        let installation = Installation::read(&client, &args.settings).await?;
        let cloud = installation.cloud()?;
        let (neutron, octavia) =
            (cloud.neutron(Priority::Urgent), cloud.octavia(&installation.config.octavia_defaults));
        let mut reader = Reader { cluster, neutron, octavia, found: Vec::new(), wired };
        let result = match kind {
            Described::Pod => reader.pod(&key).await,
            Described::Service => reader.service(&key).await,
            Described::Namespace => reader.namespace(&key.namespace).await,
            Described::NetworkPolicy => reader.group_set(Owner::Policy(uid.clone())).await,
            Described::Node => reader.node(&key.name).await,
        };
        resources = reader.found;
        result
    };
    let cloud_error = read.await.err().map(|error| format!("{error:#}"));
    let last_warning = cluster.warnings.get(uid).cloned();
    let node = on_node;
    let description =
        Description { name, waits_for, last_warning, facts, resources, cloud_error, node, table, node_error };
    args.output.show(&description, || description.for_people())
}

async fn add_backends(client: &Client, cluster: &mut Snapshot, key: &ObjectName) -> Result<()> {
    let Some(service) = cluster.services.get_mut(key) else { return Ok(()) };
    service.selector = selector_of(client, key).await?;
    let slices = kuryr_watcher::list_once(client, Kind::EndpointSlice, Some(&key.namespace), None).await?;
    slices.into_iter().for_each(|body| cluster.add(body));
    Ok(())
}

async fn wired_ports(client: &Client, node: &str) -> Result<BTreeMap<String, String>> {
    let agent = pods::agent(client, Some(node)).await?;
    Ok(serde_json::from_str(&pods::run(client, &agent, &["local", "ports"], node_table::DEADLINE).await?)?)
}

pub async fn ports_of_this_node() -> Result<()> {
    let mut agent =
        AgentClient::new(dial(Path::new(pods::RUNTIME_DIR), "agent", "agent", "it is starting").await?);
    let reply =
        agent.list_ports(ListPortsRequest {}).await.map_err(|status| anyhow!("{}", status.message()))?;
    let ports = reply.into_inner().ports.into_iter().map(|port| {
        let place = if port.attachment.is_some() { "in use" } else { "in no sandbox" };
        (port.id, format!("{place}, {}", if port.programmed { "programmed" } else { "not programmed" }))
    });
    Output::Json.show(&BTreeMap::from_iter(ports), String::new)
}

impl Description {
    fn for_people(&self) -> String {
        let lines = [
            ("Object", Some(self.name.as_str())),
            ("Waits for", self.waits_for.as_deref().or(Some("nothing"))),
            ("Last warning", self.last_warning.as_deref()),
            ("Cloud error", self.cloud_error.as_deref()),
            ("Node error", self.node_error.as_deref()),
        ];
        let line =
            |(key, text): (&str, Option<&str>)| Some(format!("{:14}{}\n", format!("{key}:"), plain(text?)));
        let row = |it: &Resource| [it.kind.to_owned(), it.id.clone(), it.status.clone(), it.details.clone()];
        let resources = table(["RESOURCE", "ID", "STATUS", "DETAILS"], self.resources.iter().map(row));
        let on_node =
            |node| format!("\nOn the node {}:\n{}", plain(node), node_table::for_people(&self.table));
        let on_node = self.node.as_deref().map(on_node).unwrap_or_default();
        let facts = self.facts.iter().map(|(key, text)| (*key, Some(text.as_str())));
        String::from_iter(lines.into_iter().chain(facts).filter_map(line)) + "\n" + &resources + &on_node
    }
}

impl Reader<'_> {
    /// `found` is the status and the details.
    fn note(&mut self, kind: &'static str, id: &str, found: Option<(&str, String)>) {
        let (status, details) = found.unwrap_or((MISSING, String::new()));
        self.found.push(Resource { kind, id: id.to_owned(), status: status.to_owned(), details });
    }

    async fn pod(&mut self, key: &ObjectName) -> Result<()> {
        let cluster = self.cluster;
        for held in cluster.held_by(&cluster.pods[key]) {
            let Some(port) = self.neutron.port(&held.id).await? else {
                self.note("port", &held.id, None);
                continue;
            };
            let addresses =
                Vec::from_iter(port.fixed_ips.iter().map(|ip| ip.ip_address.to_string())).join(" ");
            let link = Some(held.interface()).filter(|name| !name.is_empty()).unwrap_or("eth0");
            let binding = format!("{:?} on {}", held.binding.kind, cluster.pods[key].node);
            let details = format!("{link}: {addresses}, {}, {binding}", port.mac_address);
            self.note("port", &port.id, Some((&port.status, details)));
            for address in &port.fixed_ips {
                self.subnet(&address.subnet_id).await?;
            }
            self.groups(&port.security_groups).await?;
            self.floating_ips(&port.id).await?;
        }
        Ok(())
    }

    async fn service(&mut self, key: &ObjectName) -> Result<()> {
        let record = self.cluster.balancers.get(key).filter(|record| !record.load_balancer_id.is_empty());
        let Some(id) = record.map(|record| &record.load_balancer_id) else { return Ok(()) };
        let Some(balancer) = self.octavia.load_balancer(id).await? else {
            self.note("load balancer", id, None);
            return Ok(());
        };
        let details = format!("{}, provider {}", balancer.vip_address, balancer.provider);
        self.note("load balancer", id, Some((&balancer.provisioning_status, details)));
        self.floating_ips(&balancer.vip_port_id).await?;
        for listener in self.octavia.listeners(id).await? {
            let mut details = format!("{}/{}", listener.protocol_port, listener.protocol);
            if !listener.allowed_cidrs.is_empty() {
                details += &format!(" from {}", listener.allowed_cidrs.join(" "));
            }
            self.note("listener", &listener.id, Some((&listener.provisioning_status, details)));
            let Some(pool) = &listener.default_pool_id else { continue };
            for member in self.octavia.members(pool).await? {
                let details = format!("{} port {}, {}", member.address, member.protocol_port, member.name);
                self.note("member", &member.id, Some((&member.provisioning_status, details)));
            }
        }
        Ok(())
    }

    async fn namespace(&mut self, name: &str) -> Result<()> {
        let cluster = self.cluster;
        for record in cluster.networks_of(name).filter(|record| !record.network_id.is_empty()) {
            let found = self.neutron.networks(&[("id", &record.network_id)]).await?.pop();
            let usage =
                record.usage.map(|it| format!(", {} used, {} free", it.used, it.free)).unwrap_or_default();
            let details =
                |mtu: Option<u32>| format!("{}, MTU {}{usage}", record.name, mtu.unwrap_or_default());
            self.note("network", &record.network_id, found.map(|network| ("", details(network.mtu))));
            for id in record.subnets() {
                self.subnet(id).await?;
            }
            if !record.router_id.is_empty() {
                let found = self.neutron.routers(&[("id", &record.router_id)]).await?.pop();
                self.note("router", &record.router_id, found.map(|router| ("", router.name)));
            }
        }
        for set in cluster.group_sets.values().filter(|set| set.subject.split('/').next() == Some(name)) {
            self.groups(&Vec::from_iter(set.groups.values().cloned())).await?;
        }
        for (service, record) in cluster.balancers.iter().filter(|(_, it)| !it.load_balancer_id.is_empty()) {
            let found = self.octavia.load_balancer(&record.load_balancer_id).await?;
            let found =
                found.as_ref().map(|it| (&*it.provisioning_status, format!("{}, {service}", it.vip_address)));
            self.note("load balancer", &record.load_balancer_id, found);
        }
        Ok(())
    }

    async fn node(&mut self, name: &str) -> Result<()> {
        let cluster = self.cluster;
        if let Some(Ok(ledger)) = cluster.ledgers.get(name) {
            let own = ledger.host.iter().map(|host| (&host.port_id, "the node's own".to_owned()));
            let of_pods = ledger.ports.iter().map(|port| {
                let holder = port.holder.as_ref().map(|it| format!(" by {}/{}", it.namespace, it.name));
                (&port.id, format!("{:?}{}", port.state, holder.unwrap_or_default()).to_lowercase())
            });
            for some in Vec::from_iter(own.chain(of_pods)).chunks(kuryr_cloud::neutron::VALUES_PER_FILTER) {
                let found = self
                    .neutron
                    .ports(&Vec::from_iter(some.iter().map(|(id, _)| ("id", id.as_str()))))
                    .await?;
                for (id, state) in some {
                    let port = found.iter().find(|port| port.id == **id);
                    let addresses =
                        port.iter().flat_map(|it| &it.fixed_ips).map(|it| it.ip_address.to_string());
                    let details =
                        Vec::from_iter(addresses.chain([state.clone()]).chain(self.wired.remove(*id)))
                            .join(", ");
                    self.note("port", id, port.map(|port| (&*port.status, details)));
                }
            }
        }
        self.group_set(Owner::Node(cluster.nodes[name].uid.clone())).await
    }

    async fn group_set(&mut self, owner: Owner) -> Result<()> {
        let record = self.cluster.group_sets.get(&owner.to_string());
        self.groups(&Vec::from_iter(record.iter().flat_map(|it| it.groups.values().cloned()))).await
    }

    async fn subnet(&mut self, id: &str) -> Result<()> {
        let found = self.neutron.subnets(&[("id", id)]).await?.pop();
        self.note("subnet", id, found.map(|subnet| ("", subnet.cidr.to_string())));
        Ok(())
    }

    async fn groups(&mut self, ids: &[String]) -> Result<()> {
        for id in ids {
            let found = self.neutron.security_groups(&[("id", id)]).await?.pop();
            // Several groups of one owner differ only in the key at the name's end.
            let title = |name: &str| match (name.split_once(' '), name.rsplit_once('/')) {
                (Some((title, _)), Some((_, key))) => format!("{title} ({key})"),
                _ => name.to_owned(),
            };
            let found = found.map(|it| ("", format!("{}, {} rules", title(&it.name), it.rules.len())));
            self.note("security group", id, found);
        }
        Ok(())
    }

    async fn floating_ips(&mut self, port: &str) -> Result<()> {
        for ip in self.neutron.floating_ips(&[("port_id", port)]).await? {
            self.note("floating IP", &ip.id, Some((&ip.status, ip.floating_ip_address.clone())));
        }
        Ok(())
    }
}
