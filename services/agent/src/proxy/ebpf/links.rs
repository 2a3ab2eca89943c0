//! The links that translate. Each has a number, under which the program finds its routes and counts its connections.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
};

use anyhow::{Context, Result};
use aya::maps::{self, Array, LpmTrie, MapData, lpm_trie::Key};
use ipnet::IpNet;
use kuryr_bpf::{self as bpf, Address, FIRST_LINK};
use parking_lot::Mutex;
use rtnetlink::Handle;

use super::{
    filters::{self, Programs},
    patiently, put,
};
use crate::system::links::{Link, mac_bytes, mac_text};

/// For each destination, its gateway if it is not on the link.
pub type Routes = BTreeMap<IpNet, Option<IpAddr>>;

#[derive(Clone)]
pub struct Links {
    pub(super) programs: Arc<Programs>,
    registry: Arc<Mutex<Registry>>,
}

struct Registry {
    links: maps::HashMap<MapData, u32, bpf::Link>,
    routes: LpmTrie<MapData, bpf::Route, Address>,
    usage: Arc<Array<MapData, i64>>,
    known: HashMap<u32, Known>,
    last: u32,
}

#[derive(Default)]
struct Known {
    link: bpf::Link,
    /// By their length in bits and their destination.
    routes: BTreeMap<(u32, Address), Address>,
}

impl Links {
    pub(super) fn new(
        programs: Programs,
        links: maps::HashMap<MapData, u32, bpf::Link>,
        routes: LpmTrie<MapData, bpf::Route, Address>,
        usage: Arc<Array<MapData, i64>>,
    ) -> Result<Self> {
        let mut known = HashMap::<u32, Known>::new();
        for entry in &links {
            let (number, link) = entry?;
            known.entry(number).or_default().link = link;
        }
        for entry in routes.iter() {
            let (key, gateway) = entry?;
            let route = (key.prefix_len(), key.data().destination);
            known.entry(key.data().link).or_default().routes.insert(route, gateway);
        }
        let registry = Registry { links, routes, usage, known, last: 0 };
        Ok(Self { programs: Arc::new(programs), registry: Arc::new(Mutex::new(registry)) })
    }

    /// Makes a link in the handle's namespace translate. One that already does keeps its connections. `node` is 0
    /// for a pod's link.
    pub async fn attach(&self, handle: &Handle, link: &Link, node: u64, routes: &Routes) -> Result<()> {
        let mac = mac_bytes(&link.mac)?.try_into().ok();
        let mac = mac.with_context(|| format!("{} is not Ethernet", link.name))?;
        let present = filters::prepare(handle, link.index).await?;
        let class = present.map(|it| it.class);
        let number = self.registry.lock().register(class, bpf::Link::new(node, mac), routes)?;
        if present.is_none_or(|it| (it.class, it.program) != (number, self.programs.egress_id)) {
            filters::attach(handle, link.index, &self.programs, number).await?;
        }
        Ok(())
    }

    /// `None` for the node's own link.
    pub fn mac_of_pod(&self, number: u32) -> Option<String> {
        let link = self.registry.lock().known.get(&number)?.link;
        (link.node == 0).then(|| mac_text(&link.mac))
    }

    /// Forgets the pods' links whose MACs are out of use. Their connections then expire at once.
    pub fn retain(&self, is_used: impl Fn(&str) -> bool) -> Result<()> {
        self.registry.lock().remove(|link| link.node == 0 && !is_used(&mac_text(&link.mac)))
    }
}

impl Registry {
    fn register(&mut self, present: Option<u32>, link: bpf::Link, routes: &Routes) -> Result<u32> {
        let number = match present.filter(|number| self.known.contains_key(number)) {
            Some(number) => number,
            None => {
                // A port's earlier link, or the node's.
                self.remove(|other| other.node == link.node && (other.mac == link.mac || link.node != 0))?;
                self.free_number()?
            }
        };
        let known = self.known.entry(number).or_default();
        let key = |(bits, destination)| Key::new(bits, bpf::Route { link: number, destination });
        let wanted = BTreeMap::from_iter(routes.iter().map(|(to, gateway)| {
            let bits = 32 + 128 - u32::from(to.max_prefix_len() - to.prefix_len());
            ((bits, to.network().into()), gateway.map(Address::from).unwrap_or_default())
        }));
        for (route, gateway) in &wanted {
            if known.routes.get(route) != Some(gateway) {
                patiently(|| self.routes.insert(&key(*route), gateway, 0))
                    .context("cannot store a link's route")?;
                known.routes.insert(*route, *gateway);
            }
        }
        for (route, _) in known.routes.extract_if(.., |route, _| !wanted.contains_key(route)) {
            self.routes.remove(&key(route))?;
        }
        if known.link != link {
            put(&mut self.links, number, Some(link))?;
            known.link = link;
        }
        Ok(number)
    }

    /// One under which no connection of an earlier link is left.
    fn free_number(&mut self) -> Result<u32> {
        let all = FIRST_LINK..=u16::MAX.into();
        let mut in_turn = all.clone().skip_while(|number| *number <= self.last).chain(all);
        let is_free = |number: &u32| {
            !self.known.contains_key(number) && self.usage.get(number, 0).is_ok_and(|n| n == 0)
        };
        self.last = in_turn.find(is_free).context("the node has too many links")?;
        Ok(self.last)
    }

    fn remove(&mut self, is_gone: impl Fn(&bpf::Link) -> bool) -> Result<()> {
        for (number, known) in self.known.extract_if(|_, known| is_gone(&known.link)) {
            put(&mut self.links, number, None)?;
            for (bits, destination) in known.routes.into_keys() {
                self.routes.remove(&Key::new(bits, bpf::Route { link: number, destination }))?;
            }
        }
        Ok(())
    }
}
