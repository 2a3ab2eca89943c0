//! The pods' addresses that EndpointSlices list, and that nodes therefore send Services' traffic to.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::IpAddr,
};

use kuryr_proto::{EndpointSlice, ObjectName};

/// Nothing else is kept of a slice, since there is an entry for nearly every pod.
#[derive(Default)]
pub struct Backends {
    slices: HashMap<ObjectName, Box<[IpAddr]>>,
    counts: HashMap<IpAddr, u32>,
}

impl Backends {
    pub fn has(&self, address: &IpAddr) -> bool {
        self.counts.contains_key(address)
    }

    /// Gives the addresses that no slice lists any more.
    pub fn set(&mut self, key: ObjectName, slice: Option<&EndpointSlice>) -> Vec<IpAddr> {
        // Kubernetes' controller gives its slices to their Services. No other will follow a pod's end.
        let endpoints = slice.iter().filter(|it| !it.service_uid.is_empty()).flat_map(|it| &it.endpoints);
        let listed: Box<[IpAddr]> =
            endpoints.filter(|it| !it.pod.is_empty()).filter_map(|it| it.address.parse().ok()).collect();
        listed.iter().for_each(|address| *self.counts.entry(*address).or_default() += 1);
        let before =
            if listed.is_empty() { self.slices.remove(&key) } else { self.slices.insert(key, listed) };
        let mut dropped = before.map(Vec::from).unwrap_or_default();
        dropped.retain(|address| {
            let Entry::Occupied(mut count) = self.counts.entry(*address) else { return false };
            *count.get_mut() -= 1;
            *count.get() == 0 && count.remove() == 0
        });
        dropped
    }
}
