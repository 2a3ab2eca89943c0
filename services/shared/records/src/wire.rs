//! The ledger as the watcher streams it. Nothing is lost either way, since ipam-port writes back what it read.

use std::{fmt::Display, str::FromStr};

use jiff::Timestamp;
use kuryr_proto::{self as proto, port};

use crate::{
    Unreadable,
    ledger::{Address, Binding, FORMAT, Floating, Holder, Keep, Ledger, Port, Route, State, Subnet},
};

impl Ledger {
    pub fn to_wire(&self, name: String, resource_version: u64) -> proto::KuryrNode {
        proto::KuryrNode {
            name,
            resource_version,
            subnets: self.subnets.iter().map(Into::into).collect(),
            ports: self.ports.iter().map(Into::into).collect(),
            problem: String::new(),
        }
    }

    pub fn from_wire(node: proto::KuryrNode) -> Result<Self, Unreadable> {
        if !node.problem.is_empty() {
            return Err(Unreadable(node.problem));
        }
        Self { format: FORMAT, subnets: all(node.subnets, subnet)?, ports: all(node.ports, port)? }.checked()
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
        } = port.clone();
        let Binding { bridge, hybrid, ovn, port_filter } = binding;
        Self {
            id,
            mac,
            addresses: addresses
                .into_iter()
                .map(|Address { subnet, ip }| port::Address { subnet, ip: ip.to_string() })
                .collect(),
            project,
            groups,
            binding: Some(port::Binding { bridge, hybrid, ovn, port_filter }),
            state: port::State::from(state).into(),
            holder: holder.map(|Holder { namespace, name, uid, is_static, interface, attachment }| {
                port::Holder { namespace, name, uid, is_static, interface, attachment }
            }),
            active,
            since_ms: since.as_millisecond(),
            name,
            qos_policy,
            bespoke,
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
    let port::Binding { bridge, hybrid, ovn, port_filter } = port.binding.unwrap_or_default();
    Ok(Port {
        id: port.id,
        mac: port.mac,
        addresses: all(port.addresses, |address| {
            Ok(Address { ip: parse(&address.ip)?, subnet: address.subnet })
        })?,
        project: port.project,
        groups: port.groups,
        binding: Binding { bridge, hybrid, ovn, port_filter },
        state,
        holder: port.holder.map(|port::Holder { namespace, name, uid, is_static, interface, attachment }| {
            Holder { namespace, name, uid, is_static, interface, attachment }
        }),
        active: port.active,
        since: Timestamp::from_millisecond(port.since_ms).map_err(|error| Unreadable(error.to_string()))?,
        name: port.name,
        qos_policy: port.qos_policy,
        bespoke: port.bespoke,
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
