//! The ledger as the watcher streams it. Nothing is lost either way, since ipam-port writes back what it read.

use std::{fmt::Display, str::FromStr};

use jiff::Timestamp;
use kuryr_proto::{self as proto, kuryr_node, port};

use crate::{
    Unreadable,
    binding::{Binding, Host, Kind, LinkAddress},
    ledger::{Address, Floating, Holder, Keep, Ledger, Port, Route, State, Subnet},
};

impl Ledger {
    pub fn to_wire(&self, name: String, resource_version: u64) -> proto::KuryrNode {
        proto::KuryrNode {
            name,
            resource_version,
            subnets: self.subnets.iter().map(Into::into).collect(),
            ports: self.ports.iter().map(Into::into).collect(),
            problem: String::new(),
            driver: self.driver.clone(),
            host: self.host.clone().map(Into::into),
            forwarding: self.forwarding.iter().map(ToString::to_string).collect(),
        }
    }

    pub fn from_wire(node: proto::KuryrNode) -> Result<Self, Unreadable> {
        if !node.problem.is_empty() {
            return Err(Unreadable(node.problem));
        }
        let ledger = Self {
            subnets: all(node.subnets, subnet)?,
            ports: all(node.ports, port)?,
            driver: node.driver,
            host: node.host.map(host).transpose()?,
            forwarding: all(node.forwarding, |address| parse(&address))?,
            ..Self::default()
        };
        Self { format: ledger.least_format(), ..ledger }.checked()
    }
}

impl From<&Subnet> for proto::Subnet {
    fn from(subnet: &Subnet) -> Self {
        Self {
            id: subnet.id.clone(),
            network_id: subnet.network_id.clone(),
            network_name: subnet.network_name.clone(),
            mtu: subnet.mtu,
            cidr: subnet.cidr.to_string(),
            gateway: text(subnet.gateway),
            dns: subnet.dns.iter().map(ToString::to_string).collect(),
            routes: subnet.routes.iter().map(Into::into).collect(),
            project: subnet.project.clone(),
            namespace: subnet.namespace.clone(),
            external: subnet.external,
            size: subnet.size,
        }
    }
}

impl From<&Route> for proto::Route {
    fn from(route: &Route) -> Self {
        Self { destination: route.destination.to_string(), gateway: text(route.gateway) }
    }
}

impl From<State> for port::State {
    fn from(state: State) -> Self {
        match state {
            State::Idle => Self::Idle,
            State::Changing => Self::Changing,
            State::Held => Self::Held,
            State::Cooling => Self::Cooling,
            State::Deleting => Self::Deleting,
            State::Kept => Self::Kept,
        }
    }
}

impl From<&Port> for proto::Port {
    fn from(port: &Port) -> Self {
        let Port {
            id,
            mac,
            addresses,
            project,
            groups,
            binding,
            state,
            holder,
            active,
            since,
            name,
            qos_policy,
            bespoke,
            keep,
            floating,
            recovered,
        } = port.clone();

        Self {
            id,
            mac,
            addresses: addresses
                .into_iter()
                .map(|Address { subnet, ip }| port::Address { subnet, ip: ip.to_string() })
                .collect(),
            project,
            groups,
            binding: Some(binding.into()),
            state: port::State::from(state).into(),
            holder: holder.map(|Holder { namespace, name, uid, is_static, interface, attachment }| {
                port::Holder { namespace, name, uid, is_static, interface, attachment }
            }),
            active,
            since_ms: since.as_millisecond(),
            name,
            qos_policy,
            bespoke,
            recovered,
            keep: keep.map(|Keep { namespace, stateful_set, ordinal, moving_to }| port::Keep {
                namespace,
                stateful_set,
                ordinal,
                moving_to,
            }),
            floating: floating.map(|Floating { named, attached }| port::Floating {
                named: text(named),
                attached: text(attached),
            }),
        }
    }
}

/// In the order of their numbers on the wire.
const KINDS: [Kind; 6] = [Kind::Veth, Kind::VhostUser, Kind::Vlan, Kind::Macvlan, Kind::Dpdk, Kind::Sriov];

impl From<Binding> for port::Binding {
    fn from(binding: Binding) -> Self {
        let Binding {
            bridge,
            hybrid,
            ovn,
            port_filter,
            kind,
            vlan,
            carrier,
            parent_mac,
            vhost_client,
            physnet,
        } = binding;
        let (kind, vlan) = (kind as i32, vlan.into());
        Self { bridge, hybrid, ovn, port_filter, kind, vlan, carrier, parent_mac, vhost_client, physnet }
    }
}

impl From<Host> for kuryr_node::Host {
    fn from(Host { port_id, mac, mtu, binding, addresses, forwarding, routes, adopted }: Host) -> Self {
        let address = |LinkAddress { address, gateway }| kuryr_node::Address {
            address: address.to_string(),
            gateway: text(gateway),
        };
        Self {
            port_id,
            mac,
            mtu,
            binding: Some(binding.into()),
            addresses: addresses.into_iter().map(address).collect(),
            forwarding: forwarding.iter().map(ToString::to_string).collect(),
            routes: routes.iter().map(ToString::to_string).collect(),
            adopted,
        }
    }
}

fn binding(binding: port::Binding) -> Result<Binding, Unreadable> {
    let port::Binding {
        bridge,
        hybrid,
        ovn,
        port_filter,
        kind,
        vlan,
        carrier,
        parent_mac,
        vhost_client,
        physnet,
    } = binding;
    let known =
        usize::try_from(kind).ok().and_then(|kind| KINDS.get(kind).copied()).zip(vlan.try_into().ok());
    let (kind, vlan) =
        known.ok_or_else(|| Unreadable(format!("a port has the unknown kind {kind}, or VLAN {vlan}")))?;
    Ok(Binding { bridge, hybrid, ovn, port_filter, kind, vlan, carrier, parent_mac, vhost_client, physnet })
}

fn host(host: kuryr_node::Host) -> Result<Host, Unreadable> {
    Ok(Host {
        port_id: host.port_id,
        mac: host.mac,
        mtu: host.mtu,
        binding: binding(host.binding.unwrap_or_default())?,
        addresses: all(host.addresses, |each| {
            Ok(LinkAddress { address: parse(&each.address)?, gateway: optional(&each.gateway)? })
        })?,
        forwarding: all(host.forwarding, |address| parse(&address))?,
        routes: all(host.routes, |route| parse(&route))?,
        adopted: host.adopted,
    })
}

fn subnet(subnet: proto::Subnet) -> Result<Subnet, Unreadable> {
    Ok(Subnet {
        cidr: parse(&subnet.cidr)?,
        gateway: optional(&subnet.gateway)?,
        dns: all(subnet.dns, |server| parse(&server))?,
        routes: all(subnet.routes, |route| {
            Ok(Route { destination: parse(&route.destination)?, gateway: optional(&route.gateway)? })
        })?,
        id: subnet.id,
        network_id: subnet.network_id,
        network_name: subnet.network_name,
        mtu: subnet.mtu,
        project: subnet.project,
        namespace: subnet.namespace,
        external: subnet.external,
        size: subnet.size,
    })
}

fn port(port: proto::Port) -> Result<Port, Unreadable> {
    let state = match port.state() {
        port::State::Idle => State::Idle,
        port::State::Changing => State::Changing,
        port::State::Held => State::Held,
        port::State::Cooling => State::Cooling,
        port::State::Deleting => State::Deleting,
        port::State::Kept => State::Kept,
        port::State::Unspecified => {
            return Err(Unreadable(format!("port {:?} has an unknown state", port.id)));
        }
    };

    Ok(Port {
        id: port.id,
        mac: port.mac,
        addresses: all(port.addresses, |address| {
            Ok(Address { ip: parse(&address.ip)?, subnet: address.subnet })
        })?,
        project: port.project,
        groups: port.groups,
        binding: binding(port.binding.unwrap_or_default())?,
        state,
        holder: port.holder.map(|port::Holder { namespace, name, uid, is_static, interface, attachment }| {
            Holder { namespace, name, uid, is_static, interface, attachment }
        }),
        active: port.active,
        since: Timestamp::from_millisecond(port.since_ms).map_err(|error| Unreadable(error.to_string()))?,
        name: port.name,
        qos_policy: port.qos_policy,
        bespoke: port.bespoke,
        recovered: port.recovered,
        keep: port.keep.map(|port::Keep { namespace, stateful_set, ordinal, moving_to }| Keep {
            namespace,
            stateful_set,
            ordinal,
            moving_to,
        }),
        floating: match port.floating {
            Some(each) => {
                Some(Floating { named: optional(&each.named)?, attached: optional(&each.attached)? })
            }
            None => None,
        },
    })
}

fn all<A, B>(items: Vec<A>, read: impl Fn(A) -> Result<B, Unreadable>) -> Result<Vec<B>, Unreadable> {
    items.into_iter().map(read).collect()
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, Unreadable> {
    text.parse().map_err(|error| Unreadable(format!("{text:?}: {error}")))
}

fn optional<T: FromStr<Err: Display>>(text: &str) -> Result<Option<T>, Unreadable> {
    (!text.is_empty()).then(|| parse(text)).transpose()
}

fn text(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
