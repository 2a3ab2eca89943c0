//! The router as Octavia has it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use kuryr_cloud::{
    Ownership,
    octavia::{L7Policy, L7Rule, Listener, LoadBalancer, Member, Pool},
};

use super::pools::namespace_of;
use crate::model::parse_ip;

pub type RuledPolicy = (L7Policy, Vec<L7Rule>);

/// Only our own policies have their rules here, and only our own pools their members.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub balancer: LoadBalancer,
    /// Each with its policies, in order.
    pub listeners: Vec<(Listener, Vec<RuledPolicy>)>,
    pub pools: Vec<(Pool, Vec<Member>)>,
}

pub fn socket(member: &Member) -> Option<SocketAddr> {
    Some((parse_ip(&member.address)?, member.protocol_port).into())
}

pub fn certificates(listener: &Listener) -> impl Iterator<Item = &String> {
    listener.default_tls_container_ref.iter().chain(&listener.sni_container_refs)
}

impl Layout {
    /// The members of our pools, by namespace.
    pub fn backends(&self, ownership: &Ownership) -> BTreeMap<String, BTreeSet<SocketAddr>> {
        let mut backends = BTreeMap::<_, BTreeSet<_>>::new();
        for (pool, members) in self.pools.iter().filter(|(_, members)| !members.is_empty()) {
            if let Some(namespace) = ownership.router_part(&pool.description).and_then(namespace_of) {
                backends.entry(namespace.to_owned()).or_default().extend(members.iter().filter_map(socket));
            }
        }
        backends
    }

    /// The listener that has a certificate.
    pub fn holder_of(&self, reference: &str) -> Option<&Listener> {
        let mut listeners = self.listeners.iter().map(|(listener, _)| listener);
        listeners.find(|listener| certificates(listener).any(|own| own == reference))
    }
}
