//! Sets of addresses, as lists of prefixes.

use std::collections::BTreeSet;

use ipnet::IpNet;

pub fn everyone() -> BTreeSet<IpNet> {
    [IpNet::V4(Default::default()), IpNet::V6(Default::default())].into()
}

pub fn subtract(whole: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    let within = Vec::from_iter(holes.iter().copied().filter(|hole| whole.contains(hole)));
    if holes.iter().any(|hole| hole.contains(&whole)) {
        Vec::new()
    } else if !within.is_empty() {
        let halves = whole.subnets(whole.prefix_len() + 1).into_iter().flatten();
        halves.flat_map(|half| subtract(half, &within)).collect()
    } else {
        vec![whole]
    }
}

/// Two prefixes are either apart, or one within the other.
pub fn intersect(a: &BTreeSet<IpNet>, b: &BTreeSet<IpNet>) -> BTreeSet<IpNet> {
    let within = |one: &IpNet, all: &BTreeSet<IpNet>| {
        std::iter::successors(Some(*one), IpNet::supernet).any(|wider| all.contains(&wider))
    };
    a.iter().filter(|it| within(it, b)).chain(b.iter().filter(|it| within(it, a))).copied().collect()
}

/// Without host bits.
pub fn parse(text: &str) -> Option<IpNet> {
    let prefix = text.parse().ok().as_ref().map(IpNet::trunc);
    prefix.or_else(|| text.parse::<std::net::IpAddr>().ok().map(IpNet::from))
}

pub fn is_host(prefix: &IpNet) -> bool {
    prefix.prefix_len() == prefix.max_prefix_len()
}

/// Kubernetes has accepted leading zeros, and reads them as decimal.
pub fn parse_ip(text: &str) -> Option<std::net::IpAddr> {
    text.parse().ok().or_else(|| {
        let octets: Vec<u8> = text.split('.').map(|octet| octet.parse().ok()).collect::<Option<_>>()?;
        Some(<[u8; 4]>::try_from(octets).ok()?.into())
    })
}
