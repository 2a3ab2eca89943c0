//! A plan as an nftables table. For each family:
//!
//! ```text
//! prerouting, output:  fib daddr type local, not loopback:  dnat to l4proto . dport map @ports
//! postrouting:         ct status dnat, oifname kuryr0:      snat to the forwarding address
//!                  or  ct status dnat, daddr @targets:      masquerade
//! ```

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv6Addr},
};

use kuryr_records::binding::HOST_LINK;

use super::{
    nftables::{Batch, Expression as E, Hook, Type},
    plan::{Family, Plan},
};

pub const TABLE: &str = "kuryr";
const DSTNAT: i32 = -100;
/// Ahead of portmap's masquerading, at 100, which would give a hostPort's clients the node's own address.
const SRCNAT: i32 = 90;

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// Each part of a concatenation fills whole registers.
fn port(number: u16) -> [u8; 4] {
    (u32::from(number) << 16).to_be_bytes()
}

pub fn of(plan: &Plan) -> Batch {
    let mut batch = Batch::replacing(TABLE);
    batch.nat_chain(Hook::Prerouting, DSTNAT);
    batch.nat_chain(Hook::Output, DSTNAT);
    batch.nat_chain(Hook::Postrouting, SRCNAT);
    for (&family, served) in &plan.families {
        let (address, loopback) = match family {
            Family::V4 => (Type::IPV4, vec![127]),
            Family::V6 => (Type::IPV6, Ipv6Addr::LOCALHOST.octets().into()),
        };
        let (ports, targets) = (format!("ports-{family}"), format!("targets-{family}"));
        let entries = served.ports.iter().map(|(&(protocol, node_port), to)| {
            (
                [[protocol, 0, 0, 0], port(node_port)].concat(),
                [octets(to.ip()), port(to.port()).into()].concat(),
            )
        });
        batch.set(&ports, Type::PROTOCOL.then(Type::PORT), Some(address.then(Type::PORT)), entries.collect());
        for hook in [Hook::Prerouting, Hook::Output] {
            let elsewhere = E::DestinationOutside(family, loopback.clone());
            batch.rule(hook, &[E::Is(family), elsewhere, E::ToLocalAddress, E::DnatBy(family, &ports)]);
        }
        let (is_forwarded, action) = match served.source {
            Some(source) => (E::LeavesBy(HOST_LINK), E::Snat(family, octets(source))),
            None => {
                let addresses =
                    BTreeSet::from_iter(served.ports.values().map(|to| (octets(to.ip()), Vec::new())));
                batch.set(&targets, address, None, addresses.into_iter().collect());
                (E::DestinationIn(family, &targets), E::Masquerade)
            }
        };
        batch.rule(Hook::Postrouting, &[E::Is(family), E::WasDnatted, is_forwarded, action]);
    }
    batch
}
