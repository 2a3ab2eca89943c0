//! A security group rule, in the one form in which equal rules are equal. No I/O.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use kuryr_cloud::neutron;
use kuryr_records::prefixes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    /// In the order of the pairs of a `Standing`.
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remote {
    Any,
    Prefix(IpNet),
    /// In a plan, the key of one of its own; in Neutron, and for anybody else's, an ID.
    AddressGroup(String),
    Group(String),
}

/// `None` stands for any.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Service {
    /// In lower case.
    pub protocol: Option<String>,
    /// For ICMP, these are the type and the code.
    pub ports: (Option<u16>, Option<u16>),
}

impl Service {
    /// A `first` of 0 means every port.
    pub fn new(protocol: &str, first: u32, last: u32) -> Self {
        // Neutron stores the whole range as none.
        let limited = first > 0 && (first, last) != (1, 65_535);
        let port = |number: u32| limited.then_some(number as u16);
        Self { protocol: Some(protocol.to_lowercase()), ports: (port(first), port(last)) }
    }

    pub fn range(&self) -> RangeInclusive<u32> {
        self.ports.0.map_or(0, u32::from)..=self.ports.1.map_or(u32::MAX, u32::from)
    }

    pub fn covers(&self, protocol: &str, port: u32) -> bool {
        let number = [("tcp", "6"), ("udp", "17"), ("sctp", "132")].into_iter();
        let mut names =
            number.filter(|(name, _)| name.eq_ignore_ascii_case(protocol)).flat_map(<[_; 2]>::from);
        self.protocol.as_ref().is_none_or(|own| names.any(|name| name == own)) && self.range().contains(&port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub direction: Direction,
    pub ipv6: bool,
    pub service: Service,
    pub remote: Remote,
}

/// One connection, as one of its two ends sees it.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub direction: Direction,
    pub remote: IpAddr,
    pub protocol: &'a str,
    pub port: u32,
}

impl Rule {
    pub fn for_prefix(direction: Direction, service: &Service, prefix: IpNet) -> Self {
        // To Neutron, the two are duplicates.
        let remote = if prefix.prefix_len() == 0 { Remote::Any } else { Remote::Prefix(prefix) };
        Self { direction, ipv6: prefix.addr().is_ipv6(), service: service.clone(), remote }
    }

    pub fn in_both_families(direction: Direction, service: &Service, remote: &Remote) -> [Self; 2] {
        [false, true].map(|ipv6| Self { direction, ipv6, service: service.clone(), remote: remote.clone() })
    }

    /// `has_remote` says whether a group or address group holds the packet's other end.
    pub fn admits(&self, packet: Packet, has_remote: impl Fn(&Remote) -> bool) -> bool {
        let remote = || match &self.remote {
            Remote::Any => true,
            Remote::Prefix(prefix) => prefix.contains(&packet.remote),
            group => has_remote(group),
        };
        (self.direction, self.ipv6) == (packet.direction, packet.remote.is_ipv6())
            && self.service.covers(packet.protocol, packet.port)
            && remote()
    }

    /// Whether it plainly allows all that the other does.
    pub fn contains(&self, other: &Self) -> bool {
        let remote = match (&self.remote, &other.remote) {
            (Remote::Prefix(own), Remote::Prefix(other)) => own.contains(other),
            (own, other) => *own == Remote::Any || own == other,
        };
        let (own, ports) = (self.service.range(), other.service.range());
        let protocol = self.service.protocol.is_none() || self.service.protocol == other.service.protocol;
        (self.direction, self.ipv6) == (other.direction, other.ipv6)
            && remote
            && protocol
            && own.contains(ports.start())
            && own.contains(ports.end())
    }

    /// Whether it admits anyone to any port.
    pub fn is_wide_open(&self) -> bool {
        let has_all = |protocol| self.service.covers(protocol, 1) && self.service.covers(protocol, 65_535);
        (self.direction, &self.remote) == (Direction::Ingress, &Remote::Any)
            && ["tcp", "udp", "sctp"].into_iter().any(has_all)
    }

    pub fn host(&self) -> Option<IpAddr> {
        match self.remote {
            Remote::Prefix(prefix) if prefixes::is_host(&prefix) => Some(prefix.addr()),
            _ => None,
        }
    }
}

impl From<&neutron::Rule> for Rule {
    fn from(rule: &neutron::Rule) -> Self {
        let prefix =
            rule.remote_ip_prefix.as_deref().and_then(prefixes::parse).filter(|it| it.prefix_len() > 0);
        let groups = rule.remote_address_group_id.clone().map(Remote::AddressGroup);
        let groups = groups.or_else(|| rule.remote_group_id.clone().map(Remote::Group));
        Self {
            direction: if rule.direction == "ingress" { Direction::Ingress } else { Direction::Egress },
            ipv6: rule.ethertype == "IPv6",
            service: Service {
                protocol: rule.protocol.as_deref().map(str::to_lowercase),
                ports: (rule.port_range_min, rule.port_range_max),
            },
            remote: groups.or(prefix.map(Remote::Prefix)).unwrap_or(Remote::Any),
        }
    }
}

impl From<&Rule> for neutron::Rule {
    fn from(Rule { direction, ipv6, service, remote }: &Rule) -> Self {
        let mut rule = Self {
            direction: if *direction == Direction::Ingress { "ingress" } else { "egress" }.into(),
            ethertype: if *ipv6 { "IPv6" } else { "IPv4" }.into(),
            protocol: service.protocol.clone(),
            port_range_min: service.ports.0,
            port_range_max: service.ports.1,
            ..Self::default()
        };
        match remote {
            Remote::Any => {}
            Remote::Prefix(prefix) => rule.remote_ip_prefix = Some(prefix.to_string()),
            Remote::AddressGroup(id) => rule.remote_address_group_id = Some(id.clone()),
            Remote::Group(id) => rule.remote_group_id = Some(id.clone()),
        }
        rule
    }
}
