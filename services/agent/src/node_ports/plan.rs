//! Where each node port leads, and under which source address. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, SocketAddr},
};

use kuryr_proto::Service;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub families: BTreeMap<Family, Served>,
    /// Those with node ports, and no source address that is safe for them.
    pub refused: BTreeSet<Family>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Served {
    /// `None` for the node's own address.
    pub source: Option<IpAddr>,
    /// By the IP protocol's number and the node port.
    pub ports: BTreeMap<(u8, u16), SocketAddr>,
}

impl Plan {
    /// If `policed`, pods admit their node's own address, so no outsider may be given it.
    pub fn new<'a>(
        services: impl Iterator<Item = &'a Service>,
        forwarding: &[IpAddr],
        policed: bool,
    ) -> Self {
        let mut plan = Self::default();
        for address in forwarding {
            plan.families.entry(Family::of(*address)).or_default().source = Some(*address);
        }
        // A Service that is being deleted is losing its load balancer.
        for service in services.filter(|service| !service.deleting) {
            let ports = service.node_ports.iter().filter_map(|port| {
                let key = (protocol_number(&port.protocol)?, u16::try_from(port.node_port).ok()?);
                Some((key, u16::try_from(port.port).ok()?))
            });
            for (key, port) in ports {
                for address in service.cluster_ips.iter().filter_map(|text| text.parse().ok()) {
                    let family = Family::of(address);
                    if policed && !plan.families.contains_key(&family) {
                        plan.refused.insert(family);
                    } else {
                        plan.families
                            .entry(family)
                            .or_default()
                            .ports
                            .insert(key, SocketAddr::new(address, port));
                    }
                }
            }
        }
        plan
    }
}

fn protocol_number(name: &str) -> Option<u8> {
    match name {
        "TCP" => Some(6),
        "UDP" => Some(17),
        "SCTP" => Some(132),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use kuryr_proto::service::NodePort;

    use super::*;

    fn service() -> Service {
        let port = |protocol: &str| NodePort { protocol: protocol.into(), port: 53, node_port: 30053 };
        Service {
            cluster_ips: vec!["10.96.0.10".into(), "fd00:96::10".into()],
            node_ports: vec![port("TCP"), port("UDP"), port("other")],
            ..Service::default()
        }
    }

    #[test]
    fn under_policy_only_a_family_with_a_forwarding_address_is_served() {
        let source = "10.250.0.9".parse().unwrap();
        let plan = Plan::new([service()].iter(), &[source], true);
        let target = "10.96.0.10:53".parse().unwrap();
        let served =
            Served { source: Some(source), ports: [((6, 30053), target), ((17, 30053), target)].into() };
        assert_eq!(plan, Plan { families: [(Family::V4, served)].into(), refused: [Family::V6].into() });
    }

    #[test]
    fn without_policy_the_node_lends_its_own_address_and_a_deleted_service_gets_nothing() {
        let plan = Plan::new([service()].iter(), &[], false);
        let sources =
            Vec::from_iter(plan.families.values().map(|served| (served.source, served.ports.len())));
        assert_eq!((sources, plan.refused.len()), (vec![(None, 2); 2], 0));
        assert_eq!(Plan::new([Service { deleting: true, ..service() }].iter(), &[], true), Plan::default());
    }
}
