//! The cluster's latest state, and what each subscriber has yet to hear of it. No I/O.
//!
//! A snapshot is a walk through the objects, node by node. What changes behind it goes into the subscriber's backlog,
//! which holds keys, never objects, and each key once. It is therefore bounded by the objects that exist plus those
//! that the subscriber knows, however slowly it reads.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    ops::Bound,
    sync::Arc,
};

use kuryr_proto::{Key, Kind, ObjectName, Version, encoded::SubscribeResponse, object::Body};
use kuryr_runtime::process::clock;
use tokio::sync::Notify;

use crate::{packed::Packed, vetting::Vetting};

/// Far below gRPC's limit of 4 MiB, which leaves room for the largest single object.
const MESSAGE_BYTES: usize = 128 * 1024;
/// A stream keeps a buffer twice the size of its largest message, and every node has these.
const PROXY_MESSAGE_BYTES: usize = 32 * 1024;

/// In place of a node: what all nodes' Service proxies share. No node has this name.
pub const PROXIES: &str = "*";

#[derive(Clone, Debug)]
pub struct Filter {
    pub kinds: Vec<Kind>,
    /// Empty for all nodes.
    pub node: String,
}

impl Filter {
    pub fn is_for_proxy(&self) -> bool {
        self.node == PROXIES
    }

    /// What the subscriber gets of an object.
    fn view<'a>(&self, key: &Key, body: &'a Packed) -> Option<&'a [u8]> {
        match self.node.as_str() {
            _ if !self.kinds.contains(&key.kind) => None,
            PROXIES => body.for_proxy(),
            node => (node.is_empty() || node == body.node()).then(|| body.bytes()),
        }
    }
}

#[derive(Default)]
pub struct Hub {
    /// `None` in a watcher for one node, which knows too little.
    pub vetting: Option<Vetting>,
    objects: HashMap<Arc<Key>, Arc<Packed>>,
    /// Also under `PROXIES`, if they get it. In this order a subscriber builds its index within its caches.
    by_node: BTreeMap<String, BTreeMap<Arc<Key>, Arc<Packed>>>,
    versions: BTreeMap<Kind, u64>,
    /// By the node that they ask for, so that a change costs the same at any number of agents.
    subscribers: HashMap<String, HashMap<u64, Subscriber>>,
    last_id: u64,
    nodes: u32,
}

#[derive(Clone)]
pub struct SubscriberId(String, u64);

struct Subscriber {
    filter: Filter,
    wake: Arc<Notify>,
    /// First changed, first sent, so that a busy key starves no other.
    backlog: BTreeMap<u64, Arc<Key>>,
    places: HashMap<Arc<Key>, Place>,
    last_place: u64,
    snapshot: Snapshot,
    /// When the backlog last ceased to be empty, for a proxy's measure of its lag.
    changed_us: i64,
}

enum Snapshot {
    /// It has passed this node and key, if any.
    Walking(Option<(String, Arc<Key>)>),
    /// The backlog up to this place belongs to it. An object may have moved behind the walk.
    Ending(u64),
    Sent,
}

struct Place {
    number: u64,
    /// The subscriber has an earlier state of the object.
    known: bool,
}

impl Subscriber {
    /// Whether it is to have the object by now.
    fn follows(&self, key: &Key, body: &Packed) -> bool {
        let node = if self.filter.is_for_proxy() { PROXIES } else { body.node() };
        let is_passed = match &self.snapshot {
            Snapshot::Walking(passed) => {
                passed.as_ref().is_some_and(|last| (node, key) <= (&last.0, &last.1))
            }
            _ => true,
        };
        is_passed && self.filter.view(key, body).is_some()
    }

    fn note(&mut self, key: &Arc<Key>, existed: bool, exists: bool) {
        match self.places.get(key) {
            // It came and went unseen.
            Some(Place { number, known: false }) if !exists => {
                self.backlog.remove(number);
                self.places.remove(key);
            }
            None if existed || exists => {
                self.last_place += 1;
                self.backlog.insert(self.last_place, key.clone());
                self.places.insert(key.clone(), Place { number: self.last_place, known: existed });
                self.wake.notify_one();
            }
            _ => {}
        }
    }
}

impl Hub {
    pub fn get(&self, key: &Key) -> Option<&Packed> {
        self.objects.get(key).map(Arc::as_ref)
    }

    pub fn node_addresses(&self) -> HashSet<IpAddr> {
        let nodes = self.objects.iter().filter(|(key, _)| key.kind == Kind::Node);
        let addresses = |body| if let Some(Body::Node(node)) = body { node.addresses } else { Vec::new() };
        nodes.flat_map(|(_, it)| addresses(it.unpack().body)).filter_map(|text| text.parse().ok()).collect()
    }

    pub fn version(&self, kind: Kind) -> u64 {
        self.versions.get(&kind).copied().unwrap_or_default()
    }

    pub fn advance(&mut self, kind: Kind, version: u64) {
        self.versions.insert(kind, version);
    }

    /// Stores an object, or with `None` removes it. Says whether that changed anything.
    pub fn set(&mut self, key: Key, body: Option<Body>) -> bool {
        self.vet_and_store(key, body.as_ref().map(Packed::from), body)
    }

    /// `body` saves unpacking `new`.
    fn vet_and_store(&mut self, key: Key, mut new: Option<Packed>, body: Option<Body>) -> bool {
        let old = self.objects.get_key_value(&key).map(|(key, old)| (key.clone(), old.clone()));
        let (key, old) = old.map_or_else(|| (Arc::new(key), None), |(key, old)| (key, Some(old)));
        let is_slice = key.kind == Kind::EndpointSlice;
        let is_vetted = old.as_deref().into_iter().chain(&new).any(Packed::is_vetted);
        if let Some(vetting) = &mut self.vetting
            && is_vetted
            && (is_slice || old.as_deref() != new.as_ref())
        {
            let mut body = body.or_else(|| new.as_ref()?.unpack().body);
            for ObjectName { namespace, name } in vetting.apply(&key, body.as_mut()) {
                let slice = Key { kind: Kind::EndpointSlice, namespace, name };
                self.set(slice.clone(), self.get(&slice).and_then(|it| it.unpack().body));
            }
            new = body.as_ref().filter(|_| is_slice).map(Packed::from).or(new);
        }
        let is_news = old.as_deref() != new.as_ref();
        if is_news {
            let new = new.map(Arc::new);
            self.announce(&key, old.as_deref(), new.as_deref());
            self.store(key, old.as_deref(), new);
        }
        is_news
    }

    fn store(&mut self, key: Arc<Key>, old: Option<&Packed>, new: Option<Arc<Packed>>) {
        fn nodes_of(body: &Packed) -> impl Iterator<Item = &str> {
            body.for_proxy().map(|_| PROXIES).into_iter().chain([body.node()])
        }
        if key.kind == Kind::Node {
            self.nodes = self.nodes + u32::from(new.is_some()) - u32::from(old.is_some());
        }
        for node in old.into_iter().flat_map(nodes_of) {
            if self.by_node.get_mut(node).is_some_and(|all| all.remove(&key).is_some() && all.is_empty()) {
                self.by_node.remove(node);
            }
        }
        let Some(new) = new else { return drop(self.objects.remove(&key)) };
        for node in nodes_of(&new) {
            self.by_node.entry(node.to_owned()).or_default().insert(key.clone(), new.clone());
        }
        self.objects.insert(key, new);
    }

    fn announce(&mut self, key: &Arc<Key>, old: Option<&Packed>, new: Option<&Packed>) {
        let [from, to] = [old, new].map(|body| body.map_or("", Packed::node));
        let [before, after] = [old, new].map(|body| body.and_then(Packed::for_proxy));
        let (proxies, now) = if before == after { ("", 0) } else { (PROXIES, clock::now().as_microsecond()) };
        let mut nodes = vec!["", proxies, from, to];
        nodes.sort_unstable();
        nodes.dedup();
        for node in nodes {
            for subscriber in self.subscribers.get_mut(node).into_iter().flat_map(HashMap::values_mut) {
                if node == PROXIES && subscriber.backlog.is_empty() {
                    subscriber.changed_us = now;
                }
                let [existed, exists] = [old, new].map(|it| it.is_some_and(|it| subscriber.follows(key, it)));
                subscriber.note(key, existed, exists);
            }
        }
    }

    pub fn missing_from(&self, kind: Kind, listed: &BTreeMap<Key, Packed>) -> impl Iterator<Item = Key> {
        let keys = self.objects.keys().filter(move |key| key.kind == kind && !listed.contains_key(key));
        keys.map(|key| Key::clone(key))
    }

    /// Takes a full listing of one kind.
    pub fn replace(&mut self, kind: Kind, listed: BTreeMap<Key, Packed>) {
        for key in Vec::from_iter(self.missing_from(kind, &listed)) {
            self.set(key, None);
        }
        // After the first list, most are there already.
        self.objects.reserve(if self.versions.contains_key(&kind) { 0 } else { listed.len() });
        for (key, body) in listed {
            self.vet_and_store(key, Some(body), None);
        }
    }

    /// `wake` is notified whenever `take` may have something new.
    pub fn subscribe(&mut self, filter: Filter, wake: Arc<Notify>) -> SubscriberId {
        self.last_id += 1;
        let id = SubscriberId(filter.node.clone(), self.last_id);
        let subscriber = Subscriber {
            filter,
            wake,
            backlog: BTreeMap::new(),
            places: HashMap::new(),
            last_place: 0,
            snapshot: Snapshot::Walking(None),
            changed_us: 0,
        };
        self.subscribers.entry(id.0.clone()).or_default().insert(id.1, subscriber);
        id
    }

    pub fn unsubscribe(&mut self, id: &SubscriberId) {
        if let Some(of_node) = self.subscribers.get_mut(&id.0) {
            of_node.remove(&id.1);
            if of_node.is_empty() {
                self.subscribers.remove(&id.0);
            }
        }
    }

    /// The subscriber's next message, if there is anything to say.
    pub fn take(&mut self, id: &SubscriberId) -> Option<SubscribeResponse> {
        let subscriber = self.subscribers.get_mut(&id.0)?.get_mut(&id.1)?;
        let (nodes, changed_us) = (self.nodes, subscriber.changed_us);
        let (mut message, mut bytes) = (SubscribeResponse { nodes, changed_us, ..Default::default() }, 0);
        let most = if subscriber.filter.is_for_proxy() { PROXY_MESSAGE_BYTES } else { MESSAGE_BYTES };
        if let Snapshot::Walking(passed) = &subscriber.snapshot {
            let mut rest = walk(&self.by_node, &subscriber.filter, passed.as_ref());
            let last = rest.find(|(_, key, body)| {
                let view = subscriber.filter.view(key, body);
                bytes += view.map_or(0, |it| 8 + message.upserts.push_mut(it.to_vec()).len());
                bytes >= most
            });
            let passed = last.map(|(node, key, _)| (node.clone(), key.clone()));
            drop(rest);
            subscriber.snapshot = if passed.is_some() {
                Snapshot::Walking(passed)
            } else {
                Snapshot::Ending(subscriber.last_place)
            };
        }
        while bytes < most {
            let Some((_, key)) = subscriber.backlog.pop_first() else { break };
            subscriber.places.remove(&key);
            bytes += 8 + key.namespace.len() + key.name.len();
            match self.objects.get(&key).and_then(|body| subscriber.filter.view(&key, body)) {
                Some(body) => bytes += message.upserts.push_mut(body.to_vec()).len(),
                None => message.removals.push(Key::clone(&key).into()),
            }
        }
        let next = subscriber.backlog.first_key_value().map_or(u64::MAX, |(number, _)| *number);
        message.snapshot_complete = matches!(subscriber.snapshot, Snapshot::Ending(end) if next > end);
        if message.snapshot_complete {
            subscriber.snapshot = Snapshot::Sent;
            subscriber.places.shrink_to_fit();
        }
        let versions = self.versions.iter().filter(|(kind, _)| subscriber.filter.kinds.contains(kind));
        message.versions =
            versions.map(|(kind, v)| Version { kind: (*kind).into(), resource_version: *v }).collect();
        (bytes > 0 || message.snapshot_complete).then_some(message)
    }
}

/// The objects of the filter's nodes that come after `passed`, each with its node.
fn walk<'a>(
    by_node: &'a BTreeMap<String, BTreeMap<Arc<Key>, Arc<Packed>>>,
    filter: &Filter,
    passed: Option<&(String, Arc<Key>)>,
) -> impl Iterator<Item = (&'a String, &'a Arc<Key>, &'a Packed)> {
    let first = passed.map_or(&filter.node, |(node, _)| node);
    let last = if filter.node.is_empty() { Bound::Unbounded } else { Bound::Included(first) };
    let nodes = by_node.range::<String, _>((Bound::Included(first), last));
    let objects = nodes.flat_map(move |(node, all)| {
        let after = passed.filter(|it| it.0 == *node).map_or(Bound::Unbounded, |it| Bound::Excluded(&*it.1));
        all.range::<Key, _>((after, Bound::Unbounded)).map(move |(key, body)| (node, key, &**body))
    });
    // A tenant can write any node's name into a KuryrPort, even `PROXIES`.
    objects.filter(|(node, _, body)| filter.is_for_proxy() || *node == body.node())
}

#[cfg(test)]
mod tests;
