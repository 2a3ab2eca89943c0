//! The cluster's latest state, and what each subscriber has yet to hear of it. No I/O.
//!
//! A subscriber's backlog holds keys, never objects, and each key once. It is therefore bounded by the
//! objects that exist plus those that the subscriber knows, however slowly it reads.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    ops::Bound,
    sync::Arc,
};

use kuryr_proto::{Key, Kind, ObjectName, Version, encoded::SubscribeResponse, object::Body};
use kuryr_runtime::process::clock;
use tokio::sync::Notify;

use crate::{
    packed::Packed,
    vetting::{self, Vetting},
};

/// Far below gRPC's limit of 4 MiB, which leaves room for the largest single object.
const MESSAGE_BYTES: usize = 128 * 1024;
/// A stream keeps a buffer twice the size of its largest message, and every node has these.
const PROXY_MESSAGE_BYTES: usize = 8 * 1024;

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
    objects: HashMap<Arc<Key>, Packed>,
    by_node: HashMap<String, HashSet<Arc<Key>>>,
    /// What proxies get. Every node has one, so each walks through these in place of a backlog of them all.
    shared: BTreeSet<Arc<Key>>,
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
    /// The last place that belongs to the snapshot, until the marker is sent.
    snapshot_end: Option<u64>,
    /// Where in `Hub::shared` a proxy's snapshot goes on, until it has reached the end.
    cursor: Option<Bound<Arc<Key>>>,
    /// When the backlog last ceased to be empty, for a proxy's measure of its lag.
    changed_us: i64,
}

struct Place {
    number: u64,
    /// The subscriber has an earlier state of the object.
    known: bool,
}

impl Subscriber {
    fn has_yet_to_reach(&self, key: &Arc<Key>) -> bool {
        self.cursor.as_ref().is_some_and(|from| !matches!(from, Bound::Excluded(last) if key <= last))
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
        self.objects.get(key)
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
    pub fn set(&mut self, key: Key, new: Option<Packed>) -> bool {
        let is_news = key.kind == Kind::EndpointSlice || self.objects.get(&key) != new.as_ref();
        let Some(vetting) = self.vetting.as_mut().filter(|_| is_news && vetting::KINDS.contains(&key.kind))
        else {
            return self.store(key, new);
        };
        let mut body = new.as_ref().and_then(|it| it.unpack().body);
        for ObjectName { namespace, name } in vetting.apply(&key, body.as_mut()) {
            let slice = Key { kind: Kind::EndpointSlice, namespace, name };
            self.set(slice.clone(), self.objects.get(&slice).cloned());
        }
        self.store(key, body.filter(|it| it.kind() == Kind::EndpointSlice).map(Packed::from).or(new))
    }

    fn store(&mut self, key: Key, new: Option<Packed>) -> bool {
        if self.objects.get(&key) == new.as_ref() {
            return false;
        }
        let (key, old) = match self.objects.remove_entry(&key) {
            Some((key, old)) => (key, Some(old)),
            None => (Arc::new(key), None),
        };
        if key.kind == Kind::Node {
            self.nodes = self.nodes + u32::from(new.is_some()) - u32::from(old.is_some());
        }
        let [from, to] = [&old, &new].map(|body| body.as_ref().map(Packed::node));
        if from != to {
            if let Some((node, keys)) = from.and_then(|node| Some((node, self.by_node.get_mut(node)?))) {
                keys.remove(&key);
                if keys.is_empty() {
                    self.by_node.remove(node);
                }
            }
            if let Some(node) = to {
                self.by_node.entry(node.to_owned()).or_default().insert(key.clone());
            }
        }
        let [before, after] = [&old, &new].map(|body| body.as_ref().and_then(Packed::for_proxy));
        _ = match (before, after) {
            (None, Some(_)) => self.shared.insert(key.clone()),
            (Some(_), None) => self.shared.remove(&key),
            _ => false,
        };
        let (proxies, now) = if before == after { ("", 0) } else { (PROXIES, clock::now().as_microsecond()) };
        for node in HashSet::from(["", proxies, from.unwrap_or_default(), to.unwrap_or_default()]) {
            for subscriber in self.subscribers.get_mut(node).into_iter().flat_map(HashMap::values_mut) {
                if subscriber.has_yet_to_reach(&key) {
                    continue;
                }
                if node == PROXIES && subscriber.backlog.is_empty() {
                    subscriber.changed_us = now;
                }
                let admitted = |body: &Option<Packed>| {
                    body.as_ref().and_then(|it| subscriber.filter.view(&key, it)).is_some()
                };
                subscriber.note(&key, admitted(&old), admitted(&new));
            }
        }
        self.objects.extend(new.map(|new| (key, new)));
        true
    }

    pub fn missing_from(&self, kind: Kind, listed: &HashMap<Key, Packed>) -> impl Iterator<Item = Key> {
        let keys = self.objects.keys().filter(move |key| key.kind == kind && !listed.contains_key(key));
        keys.map(|key| Key::clone(key))
    }

    /// Takes a full listing of one kind.
    pub fn replace(&mut self, kind: Kind, mut listed: HashMap<Key, Packed>) {
        for key in Vec::from_iter(self.missing_from(kind, &listed)) {
            self.set(key, None);
        }
        for (key, body) in listed.drain() {
            self.set(key, Some(body));
        }
    }

    /// `wake` is notified whenever `take` may have something new.
    pub fn subscribe(&mut self, filter: Filter, wake: Arc<Notify>) -> SubscriberId {
        let mut candidates: Vec<_> = match filter.node.as_str() {
            "" => self.by_node.iter().collect(),
            PROXIES => Vec::new(),
            node => self.by_node.get_key_value(node).into_iter().collect(),
        };
        // Node by node, a subscriber builds its index in half the time, since it stays within its caches.
        candidates.sort_unstable_by_key(|(node, _)| *node);
        self.last_id += 1;
        let id = SubscriberId(filter.node.clone(), self.last_id);
        let mut subscriber = Subscriber {
            cursor: filter.is_for_proxy().then_some(Bound::Unbounded),
            filter,
            wake,
            backlog: BTreeMap::new(),
            places: HashMap::new(),
            last_place: 0,
            snapshot_end: None,
            changed_us: 0,
        };
        for (_, keys) in candidates {
            let mut keys =
                Vec::from_iter(keys.iter().filter(|key| subscriber.filter.kinds.contains(&key.kind)));
            keys.sort_unstable();
            keys.into_iter().for_each(|key| subscriber.note(key, false, true));
        }
        subscriber.snapshot_end = Some(subscriber.last_place);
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
        if let Some(from) = subscriber.cursor.take() {
            for key in self.shared.range((from, Bound::Unbounded)) {
                let Some(body) = subscriber.filter.view(key, &self.objects[key]) else { continue };
                bytes += 8 + message.upserts.push_mut(body.to_vec()).len();
                if bytes >= most {
                    subscriber.cursor = Some(Bound::Excluded(key.clone()));
                    break;
                }
            }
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
        message.snapshot_complete =
            subscriber.snapshot_end.take_if(|end| next > *end && subscriber.cursor.is_none()).is_some();
        if message.snapshot_complete {
            subscriber.places.shrink_to_fit();
        }
        let versions = self.versions.iter().filter(|(kind, _)| subscriber.filter.kinds.contains(kind));
        message.versions =
            versions.map(|(kind, v)| Version { kind: (*kind).into(), resource_version: *v }).collect();
        (bytes > 0 || message.snapshot_complete).then_some(message)
    }
}

#[cfg(test)]
mod tests {
    use kuryr_proto::{Object, Pod, Service, object::Body};
    use proptest::{prelude::*, test_runner::RngSeed};
    use prost::Message;

    use super::*;

    fn pod(name: impl ToString, node: &str, created: i64) -> Body {
        Body::Pod(Pod { name: name.to_string(), node: node.into(), created, ..Default::default() })
    }

    fn subscribe(hub: &mut Hub, node: &str) -> SubscriberId {
        hub.subscribe(Filter { kinds: vec![Kind::Pod], node: node.into() }, Arc::default())
    }

    /// As a subscriber decodes it.
    fn take(hub: &mut Hub, id: &SubscriberId) -> Option<kuryr_proto::SubscribeResponse> {
        hub.take(id).map(|message| Message::decode(&*message.encode_to_vec()).unwrap())
    }

    fn put(hub: &mut Hub, body: Body) -> bool {
        hub.set(body.key(), Some(body.into()))
    }

    #[test]
    fn a_subscriber_that_never_reads_costs_no_more_as_pods_come_and_go() {
        let mut hub = Hub::default();
        let id = subscribe(&mut hub, "");
        for n in 0..10_000 {
            put(&mut hub, pod("busy", "a", n));
            put(&mut hub, pod(n, "a", 0));
            hub.set(pod(n, "a", 0).key(), None);
        }
        let subscriber = &hub.subscribers[""][&id.1];
        assert_eq!((subscriber.backlog.len(), subscriber.places.len()), (1, 1));
        assert_eq!(take(&mut hub, &id).unwrap().upserts, [Object { body: Some(pod("busy", "a", 9999)) }]);
    }

    #[test]
    fn a_large_snapshot_comes_in_parts_with_the_marker_on_the_last_and_repeats_are_not_sent() {
        let mut hub = Hub::default();
        (0..30_000).for_each(|n| assert!(put(&mut hub, pod(n, "a", 0))));
        let id = subscribe(&mut hub, "a");
        let messages: Vec<_> = std::iter::from_fn(|| take(&mut hub, &id)).collect();
        assert!(
            messages.len() > 1 && messages.iter().all(|message| message.encoded_len() < 2 * MESSAGE_BYTES)
        );
        assert_eq!(messages.iter().position(|message| message.snapshot_complete), Some(messages.len() - 1));
        assert_eq!(messages.iter().map(|message| message.upserts.len()).sum::<usize>(), 30_000);
        assert!(!put(&mut hub, pod(1, "a", 0)));
        assert_eq!(take(&mut hub, &id), None);
    }

    #[test]
    fn a_proxy_hears_only_of_what_it_translates_and_of_no_pods_labels() {
        let service = |name: &str, ips| {
            let cluster_ips = vec!["10.96.0.9".into(); ips];
            Body::Service(Service { name: name.into(), cluster_ips, ..Default::default() })
        };
        let bare = Pod {
            name: "exporter".into(),
            addresses: vec!["10.0.0.5".into()],
            host_ports: vec![Default::default()],
            ..Default::default()
        };
        let labelled =
            |value: &str| Body::Pod(Pod { labels: [("a".into(), value.into())].into(), ..bare.clone() });
        let mut hub = Hub::default();
        for body in [service("headless", 0), service("web", 1), pod("plain", "a", 0), labelled("b")] {
            put(&mut hub, body);
        }
        let id = hub.subscribe(
            Filter { kinds: vec![Kind::Pod, Kind::Service], node: PROXIES.into() },
            Arc::default(),
        );
        let snapshot = take(&mut hub, &id).unwrap();
        let expected = [Body::Pod(bare.clone()), service("web", 1)].map(|body| Object { body: Some(body) });
        assert_eq!((snapshot.upserts, snapshot.removals), (expected.into(), vec![]));
        put(&mut hub, labelled("c"));
        assert_eq!(take(&mut hub, &id), None);
        put(&mut hub, service("web", 0));
        let change = take(&mut hub, &id).unwrap();
        assert_eq!(change.removals, [service("web", 0).key().into()]);
        assert!(change.changed_us > 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// A message holds two of these Services.
        #[test]
        fn a_proxy_misses_no_change_that_comes_during_its_snapshot(
            steps in prop::collection::vec((0..3u8, 0..8u8, 0..3usize), 0..20),
        ) {
            let service = |name: u8, ips| {
                let (cluster_ips, uid) = (vec!["10.96.0.9".into(); ips], "u".repeat(PROXY_MESSAGE_BYTES / 2));
                Body::Service(Service { name: name.to_string(), cluster_ips, uid, ..Default::default() })
            };
            let (mut hub, mut copy, mut markers) = (Hub::default(), BTreeMap::new(), 0);
            (1..7).for_each(|name| _ = put(&mut hub, service(name, 1)));
            let id = hub.subscribe(Filter { kinds: vec![Kind::Service], node: PROXIES.into() }, Arc::default());
            for (action, name, ips) in steps.into_iter().chain([(2, 0, 0); 10]) {
                match action {
                    0 => drop(put(&mut hub, service(name, ips))),
                    1 => drop(hub.set(service(name, 0).key(), None)),
                    _ => {
                        let message = take(&mut hub, &id).unwrap_or_default();
                        for removal in message.removals {
                            prop_assert!(copy.remove(&Key::from(removal)).is_some());
                        }
                        copy.extend(message.upserts.into_iter().flat_map(|it| it.body).map(|it| (it.key(), it)));
                        markers += u8::from(message.snapshot_complete);
                        prop_assert!(!message.snapshot_complete || hub.shared.last().is_none_or(|last| copy.contains_key(last) || hub.subscribers[PROXIES][&id.1].places.contains_key(last)));
                    }
                }
            }
            let shared = hub.objects.values().filter(|it| it.for_proxy().is_some()).flat_map(|it| it.unpack().body);
            prop_assert!(markers == 1 && copy == shared.map(|it| (it.key(), it)).collect());
        }

        #[test]
        fn however_it_reads_a_subscriber_ends_with_exactly_its_objects(
            steps in prop::collection::vec((0..5u8, 0..6u8, prop::sample::select(vec!["", "a", "b"]), 0..3i64), 0..60),
            start in 0..20usize,
            node in prop::sample::select(vec!["", "a"]),
        ) {
            let (mut hub, mut id, mut copy) = (Hub::default(), None, HashMap::new());
            let ending = [(4, 0, "", 0); 21];
            for (at, (action, name, on, created)) in steps.into_iter().chain(ending).enumerate() {
                if at == start {
                    id = Some(subscribe(&mut hub, node));
                }
                let body = pod(name, on, created);
                match action {
                    0 | 1 => drop(put(&mut hub, body)),
                    2 => drop(hub.set(body.key(), None)),
                    3 => hub.replace(Kind::Pod, HashMap::from([(body.key(), body.into())])),
                    _ => {
                        let message = id.as_ref().and_then(|id| take(&mut hub, id)).unwrap_or_default();
                        for removal in message.removals {
                            prop_assert!(copy.remove(&Key::from(removal)).is_some());
                        }
                        copy.extend(message.upserts.into_iter().flat_map(|o| o.body).map(|body| (body.key(), body)));
                    }
                }
            }
            let own = hub.objects.values().filter(|body| node.is_empty() || body.node() == node);
            prop_assert_eq!(copy, own.flat_map(|it| it.unpack().body).map(|body| (body.key(), body)).collect::<HashMap<_, _>>());
        }
    }
}
