//! Whether the nodes are VMs of the project, and if so, on which subnets and which router.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use kuryr_cloud::neutron::{Neutron, Port, Subnet, VALUES_PER_FILTER};
use kuryr_proto::Node;

use crate::{operator::ports_at, snapshot::Snapshot};

#[derive(Default)]
pub struct Vms {
    /// Empty if the nodes are no VMs.
    pub subnets: Vec<Subnet>,
    pub router: Option<String>,
    /// The least of their networks'.
    pub mtu: Option<u32>,
}

/// The subnets on which the node has its addresses. Ranges overlap, so an address alone proves nothing.
fn subnets_of<'a>(node: &Node, ports: &'a [Port], named: &[String]) -> Result<Vec<&'a String>> {
    let is_its_own = |port: &&Port| match node.server.as_str() {
        "" => !["network:", "compute:kuryr"].iter().any(|owner| port.device_owner.starts_with(owner)),
        server => port.device_id == server,
    };
    let mut subnets = Vec::new();
    for address in &node.addresses {
        let ips = ports.iter().filter(is_its_own).flat_map(|port| &port.fixed_ips);
        let found = ips.filter(|ip| ip.ip_address.to_string() == *address).map(|ip| &ip.subnet_id);
        let found = Vec::from_iter(found.filter(|id| named.is_empty() || named.contains(id)));
        ensure!(
            found.len() <= 1,
            "several ports have the address {address} of the node {}, on the subnets {found:?}; pass the nodes' own \
             as --node-subnet",
            node.name
        );
        subnets.extend(found);
    }
    Ok(subnets)
}

pub async fn find(neutron: &Neutron, project: &str, cluster: &Snapshot, named: &[String]) -> Result<Vms> {
    let (mut ids, mut vms) = (BTreeSet::from_iter(named.iter().cloned()), Vms::default());
    for nodes in Vec::from_iter(cluster.nodes.values()).chunks(VALUES_PER_FILTER / 2) {
        let addresses = Vec::from_iter(nodes.iter().flat_map(|node| &node.addresses));
        if !addresses.is_empty() {
            let ports = ports_at(neutron, &addresses, Some(project)).await?;
            for node in nodes {
                ids.extend(subnets_of(node, &ports, named)?.into_iter().cloned());
            }
        }
    }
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
    fn a_node_s_subnet_goes_by_its_server_or_the_operator_s_word_and_is_never_a_guess() {
        let ports = ["a", "b"].map(|name| Port {
            device_id: name.into(),
            fixed_ips: vec![FixedIp { subnet_id: name.into(), ip_address: [10, 0, 0, 5].into() }],
            ..Port::default()
        });
        let found = |server: &str, named: &[String]| {
            let node = Node { server: server.into(), addresses: vec!["10.0.0.5".into()], ..Node::default() };
            subnets_of(&node, &ports, named).ok().map(|ids| String::from_iter(ids.into_iter().cloned()))
        };
        assert_eq!(found("b", &[]).unwrap(), "b");
        assert_eq!(found("elsewhere", &[]).unwrap(), "");
        assert_eq!(found("", &["a".into()]).unwrap(), "a");
        assert_eq!(found("", &[]), None);
    }
}
