//! All that the node needs to know of one port.

use std::{collections::HashSet, fmt, net::IpAddr};

use ipnet::IpNet;
use kuryr_config::Config;
use kuryr_records::{
    Ledger,
    binding::{Binding, Host, Kind, LinkAddress},
    is_default,
    ledger::{Port, Route, link_name},
};
use serde::{Deserialize, Serialize};

/// The start of a port's ID, which is all that fits in the names of its links.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(String);

impl Tag {
    pub fn of(port_id: &str) -> Self {
        Self(link_name("", port_id))
    }

    pub fn of_parked_link(name: &str) -> Option<Self> {
        name.strip_prefix("park").map(Self::of)
    }

    /// The host's end of the pod's veth.
    pub fn tap(&self) -> String {
        format!("tap{self}")
    }

    /// The pod's end, while no pod has it.
    pub fn parked(&self) -> String {
        format!("park{self}")
    }

    /// Under hybrid plug: the Linux bridge, and the ends of the veth from it to the switch.
    pub fn hybrid(&self) -> [String; 3] {
        ["qbr", "qvb", "qvo"].map(|prefix| format!("{prefix}{self}"))
    }

    pub fn vhost(&self) -> String {
        format!("vhu{self}")
    }

    /// The name on the switch: under direct plug, under hybrid plug, and for vhost-user.
    pub fn on_switch(&self) -> [String; 3] {
        let [_, _, qvo] = self.hybrid();
        [self.tap(), qvo, self.vhost()]
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Defaults {
    pub bridge: String,
    mtu: u32,
    mtu_cap: u32,
}

impl Defaults {
    pub fn new(config: &Config) -> Self {
        Self {
            bridge: config.neutron_defaults.bridge().to_owned(),
            mtu: config.os_vif_ovs.network_device_mtu,
            mtu_cap: config.neutron_defaults.network_device_mtu.unwrap_or(u32::MAX),
        }
    }
}

/// Part of the stored format of attachments.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wiring {
    pub port_id: String,
    pub mac: String,
    pub mtu: u32,
    pub bridge: String,
    pub hybrid: bool,
    pub ovn: bool,
    pub addresses: Vec<LinkAddress>,
    /// In the order in which they can be added.
    pub routes: Vec<Route>,
    pub nameservers: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "is_default")]
    pub vlan: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent_mac: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub vhost_client: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub physnet: String,
    /// Further addresses, which the host must never take as its own source.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forwarding: Vec<IpAddr>,
}

impl Wiring {
    pub fn new(ledger: &Ledger, port: &Port, defaults: &Defaults) -> Self {
        let subnets = || ledger.addresses(port).map(|(_, subnet)| subnet);
        let addresses = ledger.addresses(port).filter_map(|(ip, subnet)| {
            let address = IpNet::new(ip, subnet.cidr.prefix_len()).ok()?;
            Some(LinkAddress { address, gateway: subnet.gateway })
        });
        let default_routes = subnets().filter_map(|subnet| {
            Some(Route { destination: IpNet::new(subnet.gateway?, 0).ok()?.trunc(), gateway: subnet.gateway })
        });
        // The first route to a destination wins: the subnet itself, then its host routes, then its gateway.
        let mut destinations: HashSet<_> = subnets().map(|subnet| subnet.cidr).collect();
        let mut routes: Vec<_> =
            subnets().flat_map(|subnet| subnet.routes.clone()).chain(default_routes).collect();
        routes.retain(|route| destinations.insert(route.destination));
        routes.retain(|route| port.interface().is_empty() || route.destination.prefix_len() > 0);
        routes.sort_by_key(|route| route.gateway.is_some());
        let mut seen = HashSet::new();
        let nameservers = subnets().flat_map(|it| it.dns.clone()).filter(|it| seen.insert(*it)).collect();
        let mtu = subnets().map(|subnet| subnet.mtu).find(|mtu| *mtu > 0).unwrap_or_default();
        let link = Self::of_link(&port.id, &port.mac, mtu, &port.binding, defaults);
        Self { addresses: addresses.collect(), routes, nameservers, ..link }
    }

    pub fn of_host(host: &Host, defaults: &Defaults) -> Self {
        let route = |destination: &IpNet| {
            let is_ipv4 = destination.addr().is_ipv4();
            let own = host.addresses.iter().find(|own| own.address.addr().is_ipv4() == is_ipv4);
            Some(Route { destination: *destination, gateway: Some(own?.gateway?) })
        };
        Self {
            addresses: host.addresses.clone(),
            routes: host.routes.iter().filter_map(route).collect(),
            forwarding: host.forwarding.clone(),
            ..Self::of_link(&host.port_id, &host.mac, host.mtu, &host.binding, defaults)
        }
    }

    fn of_link(id: &str, mac: &str, mtu: u32, binding: &Binding, defaults: &Defaults) -> Self {
        let Binding { bridge, hybrid, ovn, kind, vlan, parent_mac, vhost_client, physnet, .. } =
            binding.clone();
        Self {
            port_id: id.to_owned(),
            mac: mac.to_owned(),
            mtu: if mtu > 0 { mtu } else { defaults.mtu }.min(defaults.mtu_cap),
            bridge: if bridge.is_empty() { defaults.bridge.clone() } else { bridge },
            hybrid,
            ovn,
            kind,
            vlan,
            parent_mac,
            vhost_client,
            physnet,
            ..Self::default()
        }
    }

    pub fn all_addresses(&self) -> impl Iterator<Item = IpNet> {
        self.addresses.iter().map(|each| each.address).chain(self.forwarding.iter().copied().map(IpNet::from))
    }

    pub fn tag(&self) -> Tag {
        Tag::of(&self.port_id)
    }

    pub fn link_on_switch(&self) -> String {
        let [direct, hybrid, vhost] = self.tag().on_switch();
        match self.kind {
            Kind::VhostUser => vhost,
            Kind::Veth if self.hybrid => hybrid,
            _ => direct,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn wiring(subnet: serde_json::Value, mtu_cap: u32) -> Wiring {
        let port = json!({
            "id": "0123abcd-4567-0000-0000-000000000000", "mac": "fa:16:3e:00:00:01", "project": "p", "binding": {},
            "addresses": [{"subnet": "s", "ip": "10.0.0.5"}], "state": "Idle", "since": "2026-01-01T00:00:00Z",
        });
        let ledger = Ledger::read(&json!({"format": 1, "subnets": [subnet], "ports": [port]})).unwrap();
        Wiring::new(&ledger, &ledger.ports[0], &Defaults { bridge: "br-int".into(), mtu: 1500, mtu_cap })
    }

    #[test]
    fn host_routes_win_over_the_gateway_and_routes_on_the_link_come_first() {
        let routes = json!([
            {"destination": "0.0.0.0/0", "gateway": "10.0.0.9"},
            {"destination": "10.0.0.0/24", "gateway": "10.0.0.9"},
            {"destination": "192.0.2.0/24"},
        ]);
        let subnet = json!({"id": "s", "networkId": "n", "mtu": 1442, "cidr": "10.0.0.0/24", "gateway": "10.0.0.1", "routes": routes});
        let wiring = wiring(subnet, 1400);
        assert_eq!(json!(wiring.routes), json!([routes[2], routes[0]]));
        assert_eq!(wiring.addresses[0].address.to_string(), "10.0.0.5/24");
        assert_eq!((wiring.mtu, wiring.link_on_switch().as_str()), (1400, "tap0123abcd-45"));
    }

    #[test]
    fn a_subnet_with_no_gateway_or_mtu_gives_no_route_and_the_fallback() {
        let wiring = wiring(json!({"id": "s", "networkId": "n", "mtu": 0, "cidr": "10.0.0.0/24"}), u32::MAX);
        assert_eq!((wiring.routes, wiring.mtu), (vec![], 1500));
    }
}
