//! Whether the nodes are VMs of the project, and if so, on which subnets and which router.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail, ensure};
use kuryr_cloud::neutron::{Neutron, Port, Subnet, VALUES_PER_FILTER};
use kuryr_ipam_port::{find_parent, is_identified, ports_of_nodes};
use kuryr_proto::Node;

use crate::snapshot::Snapshot;

#[derive(Default)]
pub struct Vms {
    /// Their own ports.
    pub parents: Vec<Port>,
    /// Empty if the nodes are no VMs.
    pub subnets: Vec<Subnet>,
    pub router: Option<String>,
    /// The least of their networks'.
    pub mtu: Option<u32>,
}

/// `None` for a node that is no VM. `ports` are the project's.
fn parent_of(node: &Node, ports: &[Port], named: &BTreeSet<String>, project: &str) -> Result<Option<Port>> {
    let Node { name, server, addresses, .. } = node;
    ensure!(
        is_identified(node),
        "the node {name} has neither an address nor a providerID, so it may be a VM or not; give its kubelet --provider-id=openstack:///SERVER_ID or --node-ip"
    );
    let ports =
        Vec::from_iter(ports.iter().filter(|it| server.is_empty() || it.device_id == *server).cloned());
    let found = find_parent(node, &ports, named, Some(project));
    let found = found.map_err(|why| anyhow!("{why}; pass the nodes' own as --node-subnet"))?;
    ensure!(
        found.is_some() || !addresses.is_empty(),
        "the server {server} of the node {name} has no port that fits in the project {project}; log in to the cluster's own, and check --node-subnet"
    );
    Ok(found.cloned())
}

pub async fn find(neutron: &Neutron, project: &str, cluster: &Snapshot, named: &[String]) -> Result<Vms> {
    ensure!(
        !cluster.nodes.is_empty() || !named.is_empty(),
        "the cluster has no node yet; wait for one, or for VMs pass --node-subnet"
    );
    let (named, mut vms) = (BTreeSet::from_iter(named.iter().cloned()), Vms::default());
    for nodes in Vec::from_iter(cluster.nodes.values()).chunks(VALUES_PER_FILTER) {
        let mut ports = ports_of_nodes(neutron, nodes).await?;
        ports.retain(|port| port.project_id == project);
        for node in nodes {
            vms.parents.extend(parent_of(node, &ports, &named, project)?);
        }
    }
    let ips = vms.parents.iter().filter_map(|port| port.fixed_ips.iter().min_by_key(|ip| ip.ip_address));
    let ids = if named.is_empty() { ips.map(|ip| ip.subnet_id.clone()).collect() } else { named };
    let mut routers = BTreeSet::new();
    for id in &ids {
        let subnet = neutron.subnet(id).await?;
        routers.extend(neutron.gateways_of(&subnet).await?);
        vms.mtu = neutron.network(&subnet.network_id).await?.mtu.into_iter().chain(vms.mtu).min();
        vms.subnets.push(subnet);
    }
    match (ids.first(), routers.len()) {
        (Some(id), 0) => {
            bail!("the nodes' subnet is on no router; run `openstack router add subnet ROUTER {id}`")
        }
        (_, 0 | 1) => Ok(Vms { router: routers.pop_first(), ..vms }),
        _ => bail!(
            "the nodes' subnets {ids:?} lead to several routers, {routers:?}; pass those of one as --node-subnet"
        ),
    }
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::neutron::FixedIp;

    use super::*;

    #[test]
    fn a_node_s_port_goes_by_its_server_or_the_operator_s_word_and_is_never_a_guess() {
        let ports = ["a", "b"].map(|name| Port {
            device_id: name.into(),
            fixed_ips: vec![FixedIp { subnet_id: name.into(), ip_address: [10, 0, 0, 5].into() }],
            ..Port::default()
        });
        let found = |server: &str, address: Option<&str>, named: Option<&str>| {
            let node = Node {
                server: server.into(),
                addresses: Vec::from_iter(address.map(String::from)),
                ..Node::default()
            };
            let found = parent_of(&node, &ports, &BTreeSet::from_iter(named.map(String::from)), "");
            found.map_or("refused".into(), |port| port.map_or("no VM".into(), |port| port.device_id))
        };
        let address = Some("10.0.0.5");
        assert_eq!(
            [found("b", address, None), found("b", None, None), found("", address, Some("a"))],
            ["b", "b", "a"]
        );
        assert_eq!(found("elsewhere", address, None), "no VM");
        assert_eq!(
            [found("", address, None), found("", None, None), found("elsewhere", None, None)],
            ["refused"; 3]
        );
    }
}
