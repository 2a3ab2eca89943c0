//! Where a node's ports go. For a node that is a VM, that is the VM's own port: the parent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kuryr_cloud::{
    Error, Priority,
    neutron::{Port, Trunk, VALUES_PER_FILTER},
};
use kuryr_config::VifDriver;
use kuryr_proto::{Machine, Node, ObjectName};

use crate::{
    index::{Index, NodeEntry},
    model::driver,
    neutron::Client,
};

type Machines = BTreeMap<ObjectName, Machine>;

#[derive(Clone, Debug)]
pub struct BindTarget {
    pub node: String,
    pub driver: VifDriver,
    /// Or why there is none.
    pub parent: Result<Port, String>,
    /// These two are as they were when the target was made.
    pub entry: Arc<NodeEntry>,
    machines: Arc<Machines>,
}

impl BindTarget {
    pub fn new(node: &str, driver: VifDriver, parent: Result<Port, String>) -> Self {
        Self { node: node.to_owned(), driver, parent, entry: Arc::default(), machines: Arc::default() }
    }

    pub fn trunk(&self) -> Option<&Trunk> {
        self.parent.as_ref().ok()?.trunk.as_ref()
    }

    /// With no parent yet.
    pub fn of(index: &Index, name: &str) -> Self {
        let (entry, default) = (index.node(name).clone(), index.config.kubernetes.pod_vif_driver);
        let driver =
            entry.node.as_ref().and_then(|node| driver::of_node(node, default).ok()).unwrap_or(default);
        let parent = Err(format!("the node {name} is gone, or has no address yet"));
        Self { node: name.to_owned(), driver, parent, entry, machines: index.machines.clone() }
    }
}

impl Client {
    /// Reads the parents afresh, since their subports and address pairs come with them.
    pub async fn find_parents(&self, targets: &mut [BindTarget], priority: Priority) -> Result<(), Error> {
        let Some(machines) = targets.first().map(|target| target.machines.clone()) else { return Ok(()) };
        let (subnets, project) =
            (self.node_subnets(&machines, priority).await?, &self.config.neutron_defaults.project);
        for targets in targets.chunks_mut(VALUES_PER_FILTER / 2) {
            let node = |target: &BindTarget| target.entry.node.clone().unwrap_or_default();
            let nodes: Vec<_> = targets.iter().map(node).collect();
            let addresses = nodes.iter().flat_map(|node| &node.addresses);
            let addresses: Vec<_> = addresses.map(|address| format!("ip_address={address}")).collect();
            if addresses.is_empty() {
                continue;
            }
            let filters: Vec<_> = addresses.iter().map(|address| ("fixed_ips", address.as_str())).collect();
            let mut ports = self.cloud.neutron(priority).ports(&filters).await?;
            ports.retain(|port| self.node_of(port).is_none());
            for (target, node) in targets.iter_mut().zip(&nodes).filter(|(_, it)| !it.addresses.is_empty()) {
                target.parent = choose_parent(node, &ports, &subnets, project.as_deref()).cloned();
            }
        }
        Ok(())
    }

    pub async fn find_parent(&self, target: &mut BindTarget, priority: Priority) -> Result<(), Error> {
        self.find_parents(std::slice::from_mut(target), priority).await
    }

    /// The least MTU of these VMs' networks. Neutron refuses a subport whose network has a larger one.
    pub async fn mtu_of_trunks(&self, mut targets: Vec<BindTarget>) -> Result<Option<u32>, Error> {
        let mut subnets = BTreeSet::from_iter(self.config.pod_vif_nested.worker_nodes_subnets.clone());
        if subnets.is_empty() {
            self.find_parents(&mut targets, Priority::Urgent).await?;
            let parents = targets.into_iter().filter_map(|target| target.parent.ok());
            subnets.extend(parents.flat_map(|port| port.fixed_ips).map(|ip| ip.subnet_id));
        }
        let mut mtus = Vec::new();
        for id in subnets {
            mtus.push(self.read_subnet(&id, Priority::Urgent).await?.mtu);
        }
        Ok(mtus.into_iter().filter(|mtu| *mtu > 0).min())
    }

    async fn node_subnets(&self, machines: &Machines, priority: Priority) -> Result<BTreeSet<String>, Error> {
        let mut ids = BTreeSet::from_iter(self.config.pod_vif_nested.worker_nodes_subnets.clone());
        let mut described = BTreeSet::new();
        for Machine { subnet_id, subnet_name, subnet_tags, .. } in machines.values() {
            if subnet_id.is_empty() {
                described.insert([("name", subnet_name), ("tags", subnet_tags)]);
            } else {
                ids.insert(subnet_id.clone());
            }
        }
        for filters in &described {
            let given = filters.iter().filter(|(_, value)| !value.is_empty());
            let filters: Vec<_> = given.map(|(key, value)| (*key, value.as_str())).collect();
            if !filters.is_empty() {
                let found = self.cloud.neutron(priority).subnets(&filters).await?;
                ids.extend(found.into_iter().map(|subnet| subnet.id));
            }
        }
        Ok(ids)
    }
}

/// An admin sees every project's ports, and tenants' ranges overlap, so an address alone proves nothing.
pub fn choose_parent<'a>(
    node: &Node,
    ports: &'a [Port],
    subnets: &BTreeSet<String>,
    project: Option<&str>,
) -> Result<&'a Port, String> {
    let of_its_server = |port: &Port| !node.server.is_empty() && port.device_id == node.server;
    // The node's first address is the one that kubelet uses.
    for address in &node.addresses {
        let fits = |port: &&Port| {
            let found = port.fixed_ips.iter().find(|ip| ip.ip_address.to_string() == *address);
            found.is_some_and(|ip| match subnets.is_empty() {
                true => of_its_server(port) || project == Some(&port.project_id),
                false => subnets.contains(&ip.subnet_id),
            })
        };
        let mut found: Vec<_> = ports.iter().filter(fits).collect();
        if found.iter().any(|port| of_its_server(port)) {
            found.retain(|port| of_its_server(port));
        }
        match found[..] {
            [] => {}
            [port] => return Ok(port),
            _ => {
                return Err(format!(
                    "several ports have the address {address} of the node {}; name only the nodes' subnets in \
                     [pod_vif_nested] worker_nodes_subnets",
                    node.name
                ));
            }
        }
    }
    let scope = if subnets.is_empty() { "of the project" } else { "on the nodes' subnets" };
    Err(format!(
        "no port {scope} has an address of the node {} ({}); check [pod_vif_nested] worker_nodes_subnets",
        node.name,
        node.addresses.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::neutron::FixedIp;

    use super::*;

    fn port(id: &str, project: &str, subnet: &str) -> Port {
        let fixed_ips = vec![FixedIp { subnet_id: subnet.into(), ip_address: [10, 0, 0, 5].into() }];
        let device_id = format!("server-{id}");
        Port { id: id.into(), project_id: project.into(), device_id, fixed_ips, ..Port::default() }
    }

    #[test]
    fn a_parent_needs_more_than_the_address_and_is_never_a_guess() {
        let ports =
            [port("a", "ours", "s1"), port("b", "other", "s2"), port("c", "ours", "s3"), Port::default()];
        let chosen = |ports: &[Port], server: &str, subnets: &[&str]| {
            let addresses = vec!["192.0.2.1".into(), "10.0.0.5".into()];
            let node = Node { addresses, server: server.into(), ..Node::default() };
            let subnets = subnets.iter().map(|id| id.to_string()).collect();
            choose_parent(&node, ports, &subnets, Some("ours")).map(|port| port.id.clone())
        };
        assert_eq!(chosen(&ports[..2], "", &[]).unwrap(), "a");
        assert_eq!(chosen(&ports, "", &["s0", "s2"]).unwrap(), "b");
        assert_eq!(chosen(&ports, "server-b", &[]).unwrap(), "b");
        assert_eq!(chosen(&ports, "server-b", &["s3"]).unwrap(), "c");
        assert!(chosen(&ports, "", &[]).unwrap_err().starts_with("several ports"));
        assert!(chosen(&ports[1..2], "", &[]).unwrap_err().starts_with("no port of the project"));
    }
}
