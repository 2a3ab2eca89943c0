//! Where a node's ports go. For a node that is a VM, that is the VM's own port: the parent.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use kuryr_cloud::{
    Error, Ownership, Priority,
    neutron::{FixedIp, Neutron, Port, Trunk, VALUES_PER_FILTER},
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
    /// Those of the parent, and of its server's other ports.
    pub addresses: BTreeSet<IpAddr>,
    /// These two are as they were when the target was made.
    pub entry: Arc<NodeEntry>,
    machines: Arc<Machines>,
}

impl BindTarget {
    pub fn new(node: &str, driver: VifDriver, parent: Result<Port, String>) -> Self {
        Self {
            node: node.to_owned(),
            driver,
            parent,
            addresses: BTreeSet::new(),
            entry: Arc::default(),
            machines: Arc::default(),
        }
    }

    pub fn trunk(&self) -> Option<&Trunk> {
        self.parent.as_ref().ok()?.trunk.as_ref()
    }

    /// With no parent yet.
    pub fn of(index: &Index, name: &str) -> Self {
        let (entry, default) = (index.node(name).clone(), index.config.kubernetes.pod_vif_driver);
        let driver =
            entry.node.as_ref().and_then(|node| driver::of_node(node, default).ok()).unwrap_or(default);
        let parent = Err(format!("the node {name} is gone, or has neither an address nor a providerID yet"));
        Self {
            node: name.to_owned(),
            driver,
            parent,
            addresses: BTreeSet::new(),
            entry,
            machines: index.machines.clone(),
        }
    }
}

impl Client {
    /// Reads the parents afresh, since their subports and address pairs come with them.
    pub async fn find_parents(&self, targets: &mut [BindTarget], priority: Priority) -> Result<(), Error> {
        let Some(machines) = targets.first().map(|target| target.machines.clone()) else { return Ok(()) };
        let (subnets, project) =
            (self.node_subnets(&machines, priority).await?, &self.config.neutron_defaults.project);
        for targets in targets.chunks_mut(VALUES_PER_FILTER / 2) {
            let nodes = Vec::from_iter(targets.iter().map(|it| it.entry.node.clone().unwrap_or_default()));
            let ports = ports_of_nodes(&self.cloud.neutron(priority), &Vec::from_iter(&nodes)).await?;
            for (target, node) in targets.iter_mut().zip(&nodes).filter(|(_, it)| is_identified(it)) {
                target.parent = choose_parent(node, &ports, &subnets, project.as_deref()).cloned();
                let own = ports.iter().filter(|port| is_of_server(port, node)).chain(&target.parent);
                target.addresses = own.flat_map(|port| &port.fixed_ips).map(|ip| ip.ip_address).collect();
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

/// A node that waits for a cloud controller has only its server's ID.
pub fn is_identified(node: &Node) -> bool {
    !node.addresses.is_empty() || !node.server.is_empty()
}

fn is_of_server(port: &Port, node: &Node) -> bool {
    !node.server.is_empty() && port.device_id == node.server
}

/// All that can be these nodes' own.
pub async fn ports_of_nodes(neutron: &Neutron, nodes: &[&Node]) -> Result<Vec<Port>, Error> {
    let addresses =
        Vec::from_iter(nodes.iter().flat_map(|node| &node.addresses).map(|it| format!("ip_address={it}")));
    let servers = Vec::from_iter(nodes.iter().map(|node| node.server.clone()).filter(|id| !id.is_empty()));
    let mut found = BTreeMap::new();
    for (key, values) in [("fixed_ips", addresses), ("device_id", servers)] {
        for values in values.chunks(VALUES_PER_FILTER) {
            let ports = neutron.ports(&Vec::from_iter(values.iter().map(|it| (key, it.as_str())))).await?;
            found.extend(ports.into_iter().map(|port| (port.id.clone(), port)));
        }
    }
    let is_a_vm_s = |port: &Port| {
        !Ownership::is_marked(&port.description)
            && !["network:", "compute:kuryr"].iter().any(|it| port.device_owner.starts_with(it))
    };
    Ok(found.into_values().filter(is_a_vm_s).collect())
}

/// `None` if no port fits. An admin sees every project's ports, and tenants' ranges overlap, so an address alone
/// proves nothing.
pub fn find_parent<'a>(
    node: &Node,
    ports: &'a [Port],
    subnets: &BTreeSet<String>,
    project: Option<&str>,
) -> Result<Option<&'a Port>, String> {
    // The node's first address is the one that kubelet uses. Last comes its server, with any address.
    for address in node.addresses.iter().map(Some).chain([None]) {
        let fits = |port: &&Port| {
            let is_meant = |ip: &&FixedIp| {
                address.map_or(is_of_server(port, node), |it| ip.ip_address.to_string() == *it)
            };
            port.fixed_ips.iter().filter(is_meant).any(|ip| match subnets.is_empty() {
                true => is_of_server(port, node) || project == Some(&port.project_id),
                false => subnets.contains(&ip.subnet_id),
            })
        };
        let mut found = Vec::from_iter(ports.iter().filter(fits));
        let is_preferred =
            |port: &&Port| if address.is_some() { is_of_server(port, node) } else { port.trunk.is_some() };
        if found.iter().any(is_preferred) {
            found.retain(is_preferred);
        }
        match found[..] {
            [] => {}
            [port] => return Ok(Some(port)),
            _ => {
                let subnets =
                    BTreeSet::from_iter(found.iter().flat_map(|it| &it.fixed_ips).map(|ip| &ip.subnet_id));
                return Err(format!(
                    "several ports can be that of the node {}, on the subnets {subnets:?}",
                    node.name
                ));
            }
        }
    }
    Ok(None)
}

pub fn choose_parent<'a>(
    node: &Node,
    ports: &'a [Port],
    subnets: &BTreeSet<String>,
    project: Option<&str>,
) -> Result<&'a Port, String> {
    const OPTION: &str = "[pod_vif_nested] worker_nodes_subnets";
    let found = find_parent(node, ports, subnets, project)
        .map_err(|why| format!("{why}; name only the nodes' own in {OPTION}"))?;
    let scope = if subnets.is_empty() { "of the project" } else { "on the nodes' subnets" };
    let Node { name, addresses, .. } = node;
    found.ok_or_else(|| {
        format!(
            "no port {scope} has an address of the node {name} ({}), or is its server's; check {OPTION}",
            addresses.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {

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

    #[test]
    fn a_node_with_only_a_server_gets_that_server_s_port_and_of_several_the_one_with_a_trunk() {
        let node = Node { server: "server-a".into(), ..Node::default() };
        let found = |ports: &[Port]| {
            find_parent(&node, ports, &BTreeSet::new(), Some("ours")).map(|it| it.map(|it| it.id.clone()))
        };
        let mut ports = ["a", "b", "second"].map(|id| port(id, "ours", id));
        assert_eq!([found(&ports), found(&ports[1..])], [Ok(Some("a".into())), Ok(None)]);
        ports[2].device_id.clone_from(&node.server);
        assert!(found(&ports).unwrap_err().starts_with("several ports"));
        ports[2].trunk =
            Some(serde_json::from_value(serde_json::json!({"trunk_id": "t", "sub_ports": []})).unwrap());
        assert_eq!(found(&ports), Ok(Some("second".into())));
    }
}
