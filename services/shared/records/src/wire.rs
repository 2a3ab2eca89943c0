//! The ledger as the watcher streams it. Nothing is lost either way, since ipam-port writes back what it read.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use jiff::Timestamp;
use kuryr_proto::{self as proto, kuryr_node, port};

use crate::{
    Unreadable,
    binding::{Binding, Host, Kind, LinkAddress},
    ledger::{Address, Floating, Holder, Keep, Ledger, Port, PortFields, Route, State, Subnet},
};

impl Ledger {
    pub fn to_wire(&self, name: String, resource_version: u64) -> proto::KuryrNode {
        proto::KuryrNode {
            name,
            resource_version,
            subnets: self.subnets.write(),
            ports: self.ports.write(),
            problem: String::new(),
            driver: self.driver.clone(),
            host: self.host.write(),
            forwarding: self.forwarding.write(),
            addresses: self.addresses.write(),
        }
    }

    pub fn from_wire(node: proto::KuryrNode) -> Result<Self, Unreadable> {
        if !node.problem.is_empty() {
            return Err(Unreadable(node.problem));
        }
        let ledger = Self {
            subnets: Wire::read(node.subnets)?,
            ports: Wire::read(node.ports)?,
            driver: node.driver,
            host: Wire::read(node.host)?,
            forwarding: Wire::read(node.forwarding)?,
            addresses: Wire::read(node.addresses)?,
            ..Self::default()
        };
        Self { format: ledger.least_format(), ..ledger }.checked()
    }
}

/// A part of the ledger that travels as a `W`.
trait Wire<W>: Sized {
    fn write(&self) -> W;
    fn read(wire: W) -> Result<Self, Unreadable>;
}

macro_rules! wire {
    (|$it:ident| $($($own:ty),+ as $wire:ty: $write:expr, $read:expr;)*) => {$($(
        impl Wire<$wire> for $own {
            fn write(&self) -> $wire {
                let $it = self;
                $write
            }

            fn read($it: $wire) -> Result<Self, Unreadable> {
                $read
            }
        }
    )+)*};
}

wire! { |it|
    String as String: it.clone(), Ok(it);
    bool as bool: *it, Ok(it);
    u32 as u32: *it, Ok(it);
    u64 as u64: *it, Ok(it);
    IpAddr, IpNet as String: it.to_string(), it.parse().map_err(|why| Unreadable(format!("{it:?}: {why}")));
    Option<IpAddr> as String:
        it.map(|ip| ip.to_string()).unwrap_or_default(), (!it.is_empty()).then(|| Wire::read(it)).transpose();
    Binding as Option<port::Binding>: Some(it.into()), Wire::<port::Binding>::read(it.unwrap_or_default());
    Arc<Binding> as Option<port::Binding>: Binding::write(it), Binding::read(it).map(Arc::new);
    Arc<[String]> as Vec<String>: it.to_vec(), Ok(it.into());
    Port as proto::Port: PortFields::write(it), PortFields::read(it).map(Port::from);
    Box<Keep> as port::Keep: Keep::write(it), Keep::read(it).map(Box::new);
}

/// Structs whose listed fields have the same name on both sides. The other fields follow: as they are
/// written, and as they are read.
macro_rules! twins {
    (|$it:ident| $($own:ident as $wire:path {
        $($field:ident),+ $(; write { $($to:ident: $write:expr),+ } read { $($from:ident: $read:expr),+ })?
    })*) => {$(
        impl From<&$own> for $wire {
            fn from($it: &$own) -> Self {
                Self { $($($to: $write,)+)? $($field: $it.$field.write()),+ }
            }
        }

        wire! { |$it| $own as $wire: $it.into(),
            Ok(Self { $($($from: $read,)+)? $($field: Wire::read($it.$field)?),+ });
        }
    )*};
}

twins! { |it|
    Subnet as proto::Subnet {
        id, network_id, network_name, mtu, cidr, gateway, dns, routes, project, namespace, external, size
    }
    Route as proto::Route { destination, gateway }
    PortFields as proto::Port {
        id, mac, addresses, project, groups, binding, holder, active, name, qos_policy, bespoke, keep,
        floating, recovered, unadmitted;
        write { state: port::State::from(it.state).into(), since_ms: it.since.as_millisecond() }
        read { state: state(&it)?, since: time(it.since_ms)? }
    }
    Address as port::Address { subnet, ip }
    Holder as port::Holder { namespace, name, uid, is_static, interface, attachment }
    Keep as port::Keep { namespace, stateful_set, ordinal, moving_to }
    Floating as port::Floating { named, attached }
    Binding as port::Binding {
        bridge, hybrid, ovn, port_filter, carrier, parent_mac, vhost_client, physnet;
        write { kind: it.kind as i32, vlan: it.vlan.into() }
        read { kind: kind_and_vlan(&it)?.0, vlan: kind_and_vlan(&it)?.1 }
    }
    Host as kuryr_node::Host { port_id, mac, mtu, binding, addresses, forwarding, routes, adopted }
    LinkAddress as kuryr_node::Address { address, gateway }
}

impl<W, T: Wire<W>> Wire<Vec<W>> for Vec<T> {
    fn write(&self) -> Vec<W> {
        self.iter().map(T::write).collect()
    }

    fn read(wire: Vec<W>) -> Result<Self, Unreadable> {
        // `collect` would leave room for four.
        let mut all = Vec::with_capacity(wire.len());
        for each in wire {
            all.push(T::read(each)?);
        }
        Ok(all)
    }
}

impl<W, T: Wire<W>> Wire<Option<W>> for Option<T> {
    fn write(&self) -> Option<W> {
        self.as_ref().map(T::write)
    }

    fn read(wire: Option<W>) -> Result<Self, Unreadable> {
        wire.map(T::read).transpose()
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

fn state(port: &proto::Port) -> Result<State, Unreadable> {
    let states = [State::Idle, State::Changing, State::Held, State::Cooling, State::Deleting, State::Kept];
    let known = states.into_iter().find(|state| port::State::from(*state) == port.state());
    known.ok_or_else(|| Unreadable(format!("port {:?} has an unknown state", port.id)))
}

fn time(milliseconds: i64) -> Result<Timestamp, Unreadable> {
    Timestamp::from_millisecond(milliseconds).map_err(|error| Unreadable(error.to_string()))
}

/// In the order of their numbers on the wire.
const KINDS: [Kind; 6] = [Kind::Veth, Kind::VhostUser, Kind::Vlan, Kind::Macvlan, Kind::Dpdk, Kind::Sriov];

fn kind_and_vlan(&port::Binding { kind, vlan, .. }: &port::Binding) -> Result<(Kind, u16), Unreadable> {
    let known = usize::try_from(kind).ok().and_then(|at| KINDS.get(at).copied()).zip(vlan.try_into().ok());
    known.ok_or_else(|| Unreadable(format!("a port has the unknown kind {kind}, or VLAN {vlan}")))
}
