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
    hub.set(body.key(), Some(body))
}

#[test]
fn a_subscriber_that_never_reads_costs_no_more_as_pods_come_and_go() {
    let mut hub = Hub::default();
    let id = subscribe(&mut hub, "");
    assert!(take(&mut hub, &id).unwrap().snapshot_complete);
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
    assert!(messages.len() > 1 && messages.iter().all(|message| message.encoded_len() < 2 * MESSAGE_BYTES));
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
    let id =
        hub.subscribe(Filter { kinds: vec![Kind::Pod, Kind::Service], node: PROXIES.into() }, Arc::default());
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
                    prop_assert!(!message.snapshot_complete || hub.by_node.get(PROXIES).into_iter().flatten().all(|(key, _)| copy.contains_key(key) || hub.subscribers[PROXIES][&id.1].places.contains_key(key)));
                }
            }
        }
        let shared = hub.objects.values().filter(|it| it.for_proxy().is_some()).flat_map(|it| it.unpack().body);
        prop_assert!(markers == 1 && copy == shared.map(|it| (it.key(), it)).collect());
    }

    /// A message holds two of these pods.
    #[test]
    fn however_it_reads_a_subscriber_ends_with_exactly_its_objects(
        steps in prop::collection::vec((0..5u8, 0..6u8, prop::sample::select(vec!["", "a", "b", PROXIES]), 0..3i64), 0..60),
        start in 0..20usize,
        node in prop::sample::select(vec!["", "a"]),
    ) {
        let (mut hub, mut id, mut copy) = (Hub::default(), None, HashMap::new());
        let ending = [(4, 0, "", 0); 28];
        for (at, (action, name, on, created)) in steps.into_iter().chain(ending).enumerate() {
            if at == start {
                id = Some(subscribe(&mut hub, node));
            }
            let Body::Pod(small) = pod(name, on, created) else { unreachable!() };
            let body = Body::Pod(Pod { uid: "u".repeat(MESSAGE_BYTES / 2), ..small });
            match action {
                0 | 1 => drop(put(&mut hub, body)),
                2 => drop(hub.set(body.key(), None)),
                3 => hub.replace(Kind::Pod, BTreeMap::from([(body.key(), Packed::from(&body))])),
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
        prop_assert!(copy == own.flat_map(|it| it.unpack().body).map(|body| (body.key(), body)).collect());
    }
}
