//! `kuryr describe`: an object, joined through its records to what the cloud has now.

use std::time::Duration;

use anyhow::{Context, Result};
use kuryr_cloud::{Priority, neutron::Neutron, octavia::Octavia};
use kuryr_proto::ObjectName;
use serde::Serialize;
use tokio::time::timeout;

use super::table::{self as node_table, Entry};
use crate::{
    cli::{DescribeArgs, Described},
    operator::{Installation, connect},
    snapshot::Snapshot,
    terminal::{plain, table},
};

const MISSING: &str = "MISSING";
const NODE_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    name: String,
    waits_for: Option<String>,
    last_warning: Option<String>,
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
}

pub async fn run(DescribeArgs { kind, name, namespace, node, operator: args }: DescribeArgs) -> Result<()> {
    let client = connect(args.kubeconfig.as_deref(), &args.config.sources).await?;
    let key = match (kind, name.split_once('/')) {
        (Described::Namespace, _) => ObjectName::new(&name, &name),
        (_, Some((namespace, name))) => ObjectName::new(namespace, name),
        (_, None) => ObjectName::new(namespace.as_deref().unwrap_or(client.default_namespace()), &name),
    };
    let cluster = &Snapshot::read(&client, Some(&key.namespace)).await?;
    let (name, uid, waits_for) = match kind {
        Described::Pod => {
            let pod =
                cluster.pods.get(&key).with_context(|| format!("no pod {key} is on the pod network"))?;
            (format!("pod {key}"), &pod.uid, cluster.wait_of_pod(pod))
        }
        Described::Service => {
            let service = cluster.services.get(&key).with_context(|| format!("there is no Service {key}"))?;
            (format!("service {key}"), &service.uid, cluster.wait_of_service(service))
        }
        Described::Namespace => {
            let namespace =
                cluster.namespaces.get(&name).with_context(|| format!("there is no namespace {name}"))?;
            (format!("namespace {name}"), &namespace.uid, cluster.wait_of_namespace(namespace))
        }
    };
    // What it waits for is worth most when the cloud is down.
    let mut resources = Vec::new();
    let read = async {
        let installation = Installation::read(&client, &args.config.sources).await?;
        let cloud = installation.cloud()?;
        let (neutron, octavia) =
            (cloud.neutron(Priority::Urgent), cloud.octavia(&installation.config.octavia_defaults));
        let mut reader = Reader { cluster, neutron, octavia, found: Vec::new() };
        let result = match kind {
            Described::Pod => reader.pod(&key).await,
            Described::Service => reader.service(&key).await,
            Described::Namespace => reader.namespace(&key.namespace).await,
        };
        resources = reader.found;
        result
    };
    let cloud_error = read.await.err().map(|error| format!("{error:#}"));
    let last_warning = cluster.warnings.get(uid).cloned();
    let (mut on_node, mut table, mut node_error) = (None, Vec::new(), None);
    if matches!(kind, Described::Service) {
        let read = timeout(NODE_DEADLINE, node_table::of_service(&client, node.as_deref(), &key)).await;
        match read.context("the node does not answer").flatten() {
            Ok((name, entries)) => (on_node, table) = (Some(name), entries),
            Err(error) => node_error = Some(format!("{error:#}")),
        }
    }
    let node = on_node;
    let description =
        Description { name, waits_for, last_warning, resources, cloud_error, node, table, node_error };
    args.output.show(&description, || description.for_people())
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
        String::from_iter(lines.into_iter().filter_map(line)) + "\n" + &resources + &on_node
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

    async fn subnet(&mut self, id: &str) -> Result<()> {
        let found = self.neutron.subnets(&[("id", id)]).await?.pop();
        self.note("subnet", id, found.map(|subnet| ("", subnet.cidr.to_string())));
        Ok(())
    }

    async fn groups(&mut self, ids: &[String]) -> Result<()> {
        for id in ids {
            let found = self.neutron.security_groups(&[("id", id)]).await?.pop();
            let title = |name: &str| name.split(' ').next().unwrap_or_default().to_owned();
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
