//! The addresses that some objects list. There is an entry for nearly every pod, so it does not say which object.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::IpAddr,
};

use kuryr_proto::Key;

#[derive(Default)]
pub struct Listings {
    lists: HashMap<Key, Box<[IpAddr]>>,
    counts: HashMap<IpAddr, u32>,
}

impl Listings {
    pub fn has(&self, address: &IpAddr) -> bool {
        self.counts.contains_key(address)
    }

    /// Gives the addresses that no object lists any more.
    pub fn set<'a>(&mut self, key: Key, addresses: impl IntoIterator<Item = &'a String>) -> Vec<IpAddr> {
        let listed: Box<[IpAddr]> = addresses.into_iter().filter_map(|text| text.parse().ok()).collect();
        listed.iter().for_each(|address| *self.counts.entry(*address).or_default() += 1);
        let before = if listed.is_empty() { self.lists.remove(&key) } else { self.lists.insert(key, listed) };
        let mut dropped = before.map(Vec::from).unwrap_or_default();
        dropped.retain(|address| {
            let Entry::Occupied(mut count) = self.counts.entry(*address) else { return false };
            *count.get_mut() -= 1;
            *count.get() == 0 && count.remove() == 0
        });
        dropped
    }
}
