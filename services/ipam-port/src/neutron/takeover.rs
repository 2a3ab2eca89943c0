//! The ports that the original has left on a node. It marks none, so their place must show whose they are.

use std::collections::{BTreeSet, HashSet};

use kuryr_cloud::{
    Error,
    neutron::{Port, VALUES_PER_FILTER},
};

use super::{
    Client,
    ports::{DEVICE_OWNER, SUBPORT_OWNER},
    target::BindTarget,
};

/// Whether the original can have made the port: it is bound to the node, or on the node's trunk.
pub fn is_inherited(port: &Port, target: &BindTarget) -> bool {
    let trunk = target.trunk();
    port.description.is_empty()
        && match port.device_owner.as_str() {
            DEVICE_OWNER if port.host == target.node => true,
            DEVICE_OWNER | SUBPORT_OWNER => trunk.is_some_and(|trunk| trunk.vlan_of(&port.id).is_some()),
            _ => false,
        }
}

/// What tells the original's ports from others in the same place.
pub struct Evidence<'a> {
    /// The IDs and addresses that pods and their KuryrPorts show.
    pub signs: &'a HashSet<String>,
    /// Those for pods.
    pub subnets: &'a BTreeSet<String>,
    pub resource_tags: &'a [String],
}

impl Evidence<'_> {
    /// Whether a port in the right place is a pod's, or in a pool. One that is plugged into a node's own switch,
    /// and that no pod shows, is in somebody's use.
    pub fn includes(&self, port: &Port, is_subport: bool) -> bool {
        let is_pooled = (is_subport || port.status != "ACTIVE")
            && self.resource_tags.iter().all(|tag| port.tags.contains(tag))
            && port.fixed_ips.iter().any(|ip| self.subnets.contains(&ip.subnet_id));
        is_pooled || port.is_among(self.signs)
    }
}

impl Client {
    pub async fn left_on(&self, target: &BindTarget, subnets: &BTreeSet<String>) -> Result<Vec<Port>, Error> {
        let (neutron, mut ports) = (self.urgent(), Vec::new());
        for subports in target.trunk().iter().flat_map(|trunk| trunk.sub_ports.chunks(VALUES_PER_FILTER)) {
            let ids = Vec::from_iter(subports.iter().map(|it| ("id", &*it.port_id)));
            ports.extend(neutron.ports(&ids).await?);
        }
        if !target.driver.is_nested() {
            ports =
                neutron.ports(&[("device_owner", DEVICE_OWNER), ("binding:host_id", &target.node)]).await?;
        }

        let resource_tags = &self.config.neutron_defaults.resource_tags;
        let evidence = Evidence { signs: &target.entry.signs_of_ports(), subnets, resource_tags };
        ports.retain(|port| is_inherited(port, target) && evidence.includes(port, target.driver.is_nested()));
        Ok(ports)
    }
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::neutron::{FixedIp, Subport, Trunk};
    use kuryr_config::VifDriver;

    use super::*;

    fn pooled() -> Port {
        Port {
            id: "port".into(),
            device_owner: DEVICE_OWNER.into(),
            host: "node".into(),
            status: "DOWN".into(),
            tags: vec!["other".into(), "tag".into()],
            fixed_ips: vec![FixedIp { subnet_id: "pods".into(), ip_address: [10, 0, 0, 5].into() }],
            ..Port::default()
        }
    }

    #[test]
    fn only_an_unmarked_port_on_this_node_or_its_trunk_is_taken_over() {
        let trunk = Trunk { id: "trunk".into(), sub_ports: vec![Subport { port_id: "sub".into(), vlan: 7 }] };
        let parent = Ok(Port { trunk: Some(trunk), ..Port::default() });
        let target = BindTarget::new("node", VifDriver::NestedVlan, parent);
        let subport = |id: &str| Port { id: id.into(), device_owner: SUBPORT_OWNER.into(), ..pooled() };
        assert!(is_inherited(&pooled(), &target) && is_inherited(&subport("sub"), &target));
        for port in [
            subport("of-another-trunk"),
            Port { host: "another".into(), ..pooled() },
            Port { description: "kuryr cluster=another".into(), ..pooled() },
            Port { device_owner: "compute:nova".into(), ..pooled() },
        ] {
            assert!(!is_inherited(&port, &target), "{port:?}");
        }
    }

    #[test]
    fn a_port_that_no_pod_shows_must_be_tagged_unplugged_and_on_a_subnet_for_pods() {
        let (subnets, resource_tags) = (&["pods".into()].into(), &["tag".to_owned()]);
        let elsewhere = vec![FixedIp { subnet_id: "vms".into(), ip_address: [10, 0, 0, 5].into() }];
        let ports = [
            pooled(),
            Port { tags: Vec::new(), ..pooled() },
            Port { status: "ACTIVE".into(), ..pooled() },
            Port { fixed_ips: elsewhere, ..pooled() },
        ];
        let included = |signs: &[&str], is_subport| {
            let signs = &signs.iter().map(|sign| sign.to_string()).collect();
            ports.each_ref().map(|port| Evidence { signs, subnets, resource_tags }.includes(port, is_subport))
        };
        assert_eq!(included(&[], false), [true, false, false, false]);
        assert_eq!(included(&[], true), [true, false, true, false]);
        assert_eq!([included(&["port"], false), included(&["10.0.0.5"], false)], [[true; 4]; 2]);
    }
}
