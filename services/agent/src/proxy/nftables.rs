//! Node ports and hostPorts, for callers whose packets no program has translated: outsiders, and the node itself.
//!
//! The kernel's own forwarding brings them to the node's link into the cloud, since it copes with any link that they
//! come by, and with its MTU. For each family, the table `inet kuryr` is:
//!
//! ```text
//! prerouting, output:  to a local address:  dnat to a hostPort's pod, or to the relay range
//! postrouting:         so dnatted, from the node:  masquerade
//!                                  from others:    snat to the forwarding address
//!                      dnatted by others, from the host's port, out of another link:  masquerade
//! ```

mod batch;
mod conntrack;
mod netlink;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use anyhow::Result;
use kuryr_bpf::{RELAY_V4, RELAY_V6};

use self::{
    batch::{Batch, Expression as E, Family, Hook, Type},
    conntrack::Connection,
};
use super::{
    plan::{Opening, Target, UDP, anywhere},
    uplink::relay_range,
};

const TABLE: &str = "kuryr";
/// Ahead of kube-proxy and portmap, at -100 and 100, which would give outsiders the node's own address.
const DSTNAT: i32 = -110;
const SRCNAT: i32 = 90;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Forwarding {
    pub openings: BTreeMap<Opening, Target>,
    /// The forwarding addresses. In a family that has none, the node lends its own.
    pub sources: Vec<IpAddr>,
    /// Pods admit their node's own address, so no outsider may be given it.
    pub policed: bool,
    /// Of the host's port.
    pub own: Vec<IpAddr>,
}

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

impl Forwarding {
    fn families(&self) -> BTreeSet<Family> {
        self.openings.keys().map(|opening| Family::of(opening.at.ip())).collect()
    }

    fn source(&self, family: Family) -> Option<IpAddr> {
        self.sources.iter().copied().find(|source| Family::of(*source) == family)
    }

    fn admits_outsiders(&self, family: Family) -> bool {
        !self.policed || self.source(family).is_some()
    }

    pub fn problems(&self) -> Vec<String> {
        let problem = |family| {
            if !self.admits_outsiders(family) {
                return Some(format!(
                    "{family} node ports are closed to callers from outside: they would pass for the node, which \
                     policy always admits, and the node has no forwarding address"
                ));
            }
            // Not ours to turn on: it makes the node a router, and stops it from hearing router advertisements.
            let key =
                if family == Family::V4 { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
            let value = fs::read_to_string(format!("/proc/sys/{}", key.replace('.', "/"))).ok()?;
            (value.trim() == "0")
                .then(|| format!("only pods and the node reach {family} node ports; set {key} = 1"))
        };
        self.families().into_iter().filter_map(problem).collect()
    }

    fn rules(&self) -> Batch {
        let mut batch = Batch::replacing(TABLE);
        batch.nat_chain(Hook::Prerouting, DSTNAT);
        batch.nat_chain(Hook::Output, DSTNAT);
        batch.nat_chain(Hook::Postrouting, SRCNAT);
        self.families().into_iter().for_each(|family| self.add_family(&mut batch, family));
        // The node chooses its source by the route to the cluster IP. kube-proxy may then send the packet to a backend
        // outside the cloud, such as the API server, which has no way back to that address.
        for own in &self.own {
            let (family, own) = (Family::of(*own), octets(*own));
            let from_own = [E::Is(family), E::WasDnatted, E::From(family, &own)];
            let strays = [E::FromAnotherLink, E::ToLocalAddress(false), E::Masquerade];
            batch.rule(Hook::Postrouting, &[from_own, strays].concat());
        }
        batch
    }

    fn add_family(&self, batch: &mut Batch, family: Family) {
        let (address, loopback, relay) = match family {
            Family::V4 => (Type::IPV4, vec![127], RELAY_V4.into()),
            Family::V6 => (Type::IPV6, Ipv6Addr::LOCALHOST.octets().into(), RELAY_V6.into()),
        };
        let relay = octets(relay_range(relay).network());
        let [bound, fixed, relayed, targets] =
            ["bound", "fixed", "relayed", "targets"].map(|it| format!("{it}-{family}"));
        let (mut of_bound, mut of_fixed, mut of_relayed) = (Vec::new(), Vec::new(), Vec::new());
        let mut of_targets = BTreeSet::new();
        for (opening, target) in self.openings.iter().filter(|(it, _)| Family::of(it.at.ip()) == family) {
            let key = [[opening.protocol, 0, 0, 0], port(opening.at.port())].concat();
            let Target::Fixed(to) = target else {
                of_relayed.push((key, Vec::new()));
                continue;
            };
            let value = [octets(to.ip()), port(to.port()).into()].concat();
            match opening.at.ip() {
                ip if ip.is_unspecified() => of_fixed.push((key, value)),
                ip => of_bound.push(([key, octets(ip)].concat(), value)),
            }
            of_targets.insert((octets(to.ip()), Vec::new()));
        }
        let (key, value) = (Type::PROTOCOL.then(Type::PORT), address.then(Type::PORT));
        batch.set(&bound, key.then(address), Some(value), of_bound);
        batch.set(&fixed, key, Some(value), of_fixed);
        batch.set(&relayed, key, None, of_relayed);
        batch.set(&targets, address, None, of_targets.into_iter().collect());

        let elsewhere = E::DestinationStarts(family, &loopback, false);
        let mut entrances = vec![(Hook::Output, vec![E::Is(family), E::ToLocalAddress(true)])];
        if self.admits_outsiders(family) {
            // IPv6 lets in a packet that claims to be from the node.
            let from_outside =
                vec![E::Is(family), E::ToLocalAddress(true), elsewhere, E::FromLocalAddress(false)];
            entrances.push((Hook::Prerouting, from_outside));
        }
        for (hook, mut matches) in entrances {
            // Only IPv4 can route what a client sends from its loopback address.
            matches.extend((family == Family::V6).then_some(elsewhere));
            let mut rule = |rest: &[E]| batch.rule(hook, &[matches.as_slice(), rest].concat());
            rule(&[elsewhere, E::PortIn(&relayed), E::DnatNear(family, &relay)]);
            rule(&[E::DnatBy(family, &bound, true)]);
            rule(&[E::DnatBy(family, &fixed, false)]);
        }
        let source = self.source(family).map(octets);
        let for_others = source.as_ref().map_or(E::Masquerade, |source| E::Snat(family, source));
        let to_relay = E::DestinationStarts(family, &relay[..relay.len() - 1], true);
        for ours in [to_relay, E::DestinationIn(family, &targets)] {
            let matches = [E::Is(family), E::WasDnatted, ours];
            let mut rule = |rest: &[E]| batch.rule(Hook::Postrouting, &[matches.as_slice(), rest].concat());
            rule(&[E::FromLocalAddress(true), E::Masquerade]);
            rule(&[for_others]);
        }
    }

    fn udp_target(&self, at: SocketAddr) -> Option<Target> {
        let on =
            |ip| self.openings.get(&Opening { at: SocketAddr::new(ip, at.port()), protocol: UDP }).copied();
        let on_all = on(anywhere(at.ip()));
        on_all.filter(|target| *target == Target::Relay).or(on(at.ip())).or(on_all)
    }

    /// Whether a UDP flow to the node leads elsewhere than a new one would. It would stay so for as long as it is used.
    fn has_outdated(&self, before: &Self, flow: &Connection) -> bool {
        match self.udp_target(flow.called) {
            Some(Target::Relay) => !relay_range(flow.called.ip()).contains(&flow.answering.ip()),
            Some(Target::Fixed(to)) => flow.answering != to,
            None => before.udp_target(flow.called).is_some() && flow.answering != flow.called,
        }
    }
}

/// `written` is what this process last wrote; `local` are the node's addresses.
pub fn write(wanted: &Forwarding, written: Option<&Forwarding>, local: &BTreeSet<IpAddr>) -> Result<()> {
    // A NAT chain makes the kernel track every connection, so the table waits for its first port, or for somebody else
    // to track them. It then stays, because connections that are still open need it.
    let is_due = !wanted.openings.is_empty() || (!wanted.own.is_empty() && conntrack::is_at_work());
    if !is_due && !batch::exists(TABLE).unwrap_or_default() {
        return Ok(());
    }
    if written == Some(wanted) && batch::exists(TABLE)? {
        return Ok(());
    }
    wanted.rules().commit()?;
    let before = written.cloned().unwrap_or_default();
    let udp = |it: &Forwarding| {
        Vec::from_iter(it.openings.clone().into_iter().filter(|(at, _)| at.protocol == UDP))
    };
    if udp(wanted) != udp(&before) {
        conntrack::forget_udp(|it| local.contains(&it.called.ip()) && wanted.has_outdated(&before, it))?;
    }
    Ok(())
}

pub fn remove() -> Result<()> {
    // A kernel without nftables has no table either.
    if batch::exists(TABLE).unwrap_or_default() { Batch::deleting(TABLE).commit() } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forwarding(openings: &[(&str, Target)]) -> Forwarding {
        let open =
            |(at, target): &(&str, Target)| (Opening { at: at.parse().unwrap(), protocol: UDP }, *target);
        Forwarding { openings: openings.iter().map(open).collect(), ..Forwarding::default() }
    }

    #[test]
    fn under_policy_only_a_family_with_a_forwarding_address_is_open_to_outsiders() {
        let open = forwarding(&[("0.0.0.0:30053", Target::Relay), ("[::]:30053", Target::Relay)]);
        let policed =
            Forwarding { sources: vec!["10.250.0.9".parse().unwrap()], policed: true, ..open.clone() };
        assert_eq!([Family::V4, Family::V6].map(|it| policed.admits_outsiders(it)), [true, false]);
        assert!(policed.problems().iter().any(|it| it.starts_with("IPv6 node ports are closed")));
        assert!(open.admits_outsiders(Family::V6));
    }

    #[test]
    fn a_udp_flow_is_forgotten_only_if_its_port_now_leads_elsewhere() {
        let pod = |text: &str| Target::Fixed(text.parse().unwrap());
        let before = forwarding(&[("0.0.0.0:53", pod("10.0.0.5:53")), ("0.0.0.0:30001", Target::Relay)]);
        let after = forwarding(&[("0.0.0.0:53", pod("10.0.0.6:53")), ("0.0.0.0:30002", Target::Relay)]);
        for (port, answering, is_outdated) in [
            (53, "10.0.0.5:53", true),
            (53, "10.0.0.6:53", false),
            (30001, "169.254.75.1:30001", true),
            (30002, "192.0.2.1:30002", true),
            (30002, "169.254.75.1:30002", false),
            (8125, "172.17.0.2:8125", false),
        ] {
            let flow =
                Connection { called: ([192, 0, 2, 1], port).into(), answering: answering.parse().unwrap() };
            assert_eq!(after.has_outdated(&before, &flow), is_outdated, "{port} answered by {answering}");
        }
    }
}
