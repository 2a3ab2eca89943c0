//! Holds the planned groups, read as Neutron reads them, to the specification's verdict.

mod export;
mod guardrails;
mod limits;
mod services;

use kuryr_proto::{
    EndpointSlice, Namespace, Pod, Selector, Service as KubeService, ServicePort,
    endpoint_slice::Endpoint,
    network_policy::{Peer, Ports, Rules},
    object::Body,
    pod::Life,
    selector::Term,
};
use kuryr_records::{
    Ledger,
    ledger::{Address, Holder, Port, PortFields, State, Subnet},
    membership::memberships,
};
use kuryr_runtime::stream::Change;
use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    sample::select,
    test_runner::RngSeed,
};

use super::*;
use crate::{
    explain::{Connection, End},
    model::rule::Packet,
};

pub const NAMESPACES: [&str; 3] = ["x", "y", "z"];
pub const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];
pub const PORTS: [u32; 4] = [79, 80, 81, 82];
const NODE_ADDRESS: &str = "10.0.9.9";

#[derive(Clone, Debug)]
pub struct World {
    pub namespaces: Vec<Namespace>,
    pub pods: Vec<Pod>,
    pub policies: Vec<NetworkPolicy>,
}

fn word(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    select(words).prop_map(str::to_owned)
}

fn labels() -> impl Strategy<Value = BTreeMap<String, String>> {
    btree_map(word(&["a", "b"]), word(&["", "1", "2"]), 0..3)
}

fn selector() -> impl Strategy<Value = Selector> {
    let term = (word(&["a", "b"]), vec(word(&["", "1", "2"]), 0..3), any::<bool>());
    vec(term.prop_map(|(key, values, negated)| Term { key, values, negated }), 0..2)
        .prop_map(|terms| Selector { terms })
}

fn rules() -> impl Strategy<Value = Rules> {
    let by_label = (option::of(selector()), option::of(selector())).prop_map(|(pods, namespaces)| Peer {
        pods: pods.or_else(|| namespaces.is_none().then(Selector::default)),
        namespaces,
        ..Peer::default()
    });
    let v4 = (
        word(&["0.0.0.0/0", "10.0.0.0/29"]),
        vec(word(&["10.0.0.2/31", "10.0.0.4/30", "10.0.0.5/32"]), 0..3),
    );
    let v6 = (word(&["::/0", "fd00::/125"]), vec(word(&["fd00::2/127", "fd00::1/128"]), 0..3));
    let block = prop_oneof![v4, v6].prop_map(|(cidr, except)| Peer { cidr, except, ..Peer::default() });
    let range =
        select(&[("", 0, 0), ("", 80, 80), ("", 80, 81), ("", 1, 65_535), ("http", 0, 0), ("dns", 0, 0)][..]);
    let ports = (word(&PROTOCOLS), range).prop_map(|(protocol, (name, first, last))| Ports {
        protocol,
        name: name.into(),
        first,
        last,
    });
    let rule = (vec(prop_oneof![2 => by_label, 1 => block], 0..3), vec(ports, 0..3));
    vec(rule.prop_map(|(peers, ports)| network_policy::Rule { peers, ports }), 0..3)
        .prop_map(|rules| Rules { rules })
}

pub fn worlds() -> impl Strategy<Value = World> {
    let named = btree_map(word(&["http", "dns"]), (word(&PROTOCOLS), select(&PORTS[..])), 0..3);
    let pods = vec((word(&NAMESPACES), labels(), named), 2..7);
    let directions = (option::of(rules()), option::of(rules()));
    let policies = vec((word(&NAMESPACES), selector(), directions), 0..5);
    (vec(labels(), 3), pods, policies).prop_map(|(namespaces, pods, policies)| World {
        namespaces: Vec::from_iter(NAMESPACES.into_iter().zip(namespaces).map(|(name, labels)| Namespace {
            name: name.into(),
            uid: name.into(),
            labels,
            ..Namespace::default()
        })),
        pods: Vec::from_iter((1..).zip(pods).map(|(number, (namespace, labels, named))| {
            let port =
                |(name, (protocol, port))| ServicePort { name, protocol, port, ..ServicePort::default() };
            Pod { labels, named_ports: named.into_iter().map(port).collect(), ..pod(&namespace, number) }
        })),
        policies: Vec::from_iter((1..).zip(policies).map(
            |(number, (namespace, pods, (ingress, egress)))| NetworkPolicy {
                namespace,
                name: format!("policy-{number}"),
                uid: format!("{number}"),
                generation: 1,
                has_finalizer: false,
                match_labels: 0,
                pods: Some(pods),
                ingress: ingress.or_else(|| egress.is_none().then(Rules::default)),
                egress,
            },
        )),
    })
}

/// It has the addresses that end in its number.
fn pod(namespace: &str, number: u32) -> Pod {
    let (name, uid, life) = (format!("pod-{number}"), number.to_string(), Life::Live.into());
    Pod { namespace: namespace.into(), name, uid, life, node: "node".into(), ..Pod::default() }
}

impl World {
    pub fn index(&self, more: Vec<Body>) -> Index {
        let port = |pod: &Pod| {
            let number: u32 = pod.uid.parse().unwrap();
            let ips = [format!("10.0.{}.{}", number / 256, number % 256), format!("fd00::{number}")];
            let Pod { namespace, name, uid, .. } = pod.clone();
            Port::from(PortFields {
                addresses: ips
                    .iter()
                    .map(|ip| Address { subnet: "s".into(), ip: ip.parse().unwrap() })
                    .collect(),
                state: State::Held,
                holder: Some(Holder { namespace, name, uid, ..Holder::default() }),
                ..PortFields::idle(format!("{:0>11}", pod.uid), Default::default())
            })
        };
        let subnets =
            vec![Subnet { id: "s".into(), cidr: "10.0.0.0/22".parse().unwrap(), ..Subnet::default() }];
        let ledger = Ledger { subnets, ports: self.pods.iter().map(port).collect(), ..Ledger::default() };
        let node = Node {
            name: "node".into(),
            uid: "node".into(),
            more_addresses: NODE_ADDRESS.into(),
            ..Node::default()
        };
        let mut bodies = vec![Body::Node(node), Body::KuryrNode(ledger.to_wire("node".into(), 1))];
        bodies.extend(self.namespaces.iter().cloned().map(Body::Namespace));
        bodies.extend(self.pods.iter().cloned().map(Body::Pod));
        bodies.extend(self.policies.iter().cloned().map(Body::NetworkPolicy));
        let mut index = Index::default();
        index.apply(bodies.into_iter().chain(more).map(Change::Upsert).collect());
        index
    }
}

fn desired_sets(index: &Index, address_groups: bool) -> BTreeMap<Owner, Desired> {
    let peers = if address_groups { "address_groups" } else { "prefixes" };
    let text = format!(
        "[kubernetes]\npod_security_groups_driver = policy\n[neutron_defaults]\nproject = p\n[policy]\npeers = {peers}"
    );
    let open = |direction| Rule::in_both_families(direction, &Service::default(), &Remote::Any);
    let defaults = &[Direction::Ingress, Direction::Egress].into_iter().flat_map(open).collect();
    let config = &Config::from_text(&text).unwrap();
    index
        .owners()
        .into_iter()
        .map(|owner| {
            (owner.clone(), resolve(index, config, defaults, &Answers::new(), &owner).unwrap().unwrap())
        })
        .map(|(owner, mut desired)| {
            desired.grant(|_, _| true);
            (owner, desired)
        })
        .collect()
}

/// What Neutron does, on a port that carries what ipam-port would give it.
fn passes(index: &Index, desired_sets: &BTreeMap<Owner, Desired>, pod: &Pod, packet: Packet) -> bool {
    memberships(pod, "node", index.policies.values(), &Default::default()).is_none_or(|memberships| {
        memberships.iter().any(|membership| {
            let desired = &desired_sets[&membership.owner];
            let holds = |remote: &Remote| matches!(remote, Remote::AddressGroup(key) if desired.address_groups[key].contains(&packet.remote));
            let as_stored = |rule| Rule::from(&kuryr_cloud::neutron::Rule::from(rule));
            desired.groups[&membership.key].iter().any(|rule| as_stored(rule).admits(packet, holds))
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn the_groups_give_every_connection_the_verdict_of_the_specification(world in worlds(), address_groups in any::<bool>()) {
        let index = world.index(Vec::new());
        let desired_sets = desired_sets(&index, address_groups);
        let outside = ["10.0.0.7", "192.0.2.1", "fd00::7", "2001:db8::1"].map(|text| End { address: text.parse().unwrap(), pod: None });
        let pods = world.pods.iter().flat_map(|pod| index.addresses(pod).iter().map(move |ip| End { address: *ip, pod: Some(pod) }));
        let ends: Vec<_> = pods.chain(outside).collect();
        for (&source, &destination) in ends.iter().flat_map(|a| ends.iter().map(move |b| (a, b))) {
            for (protocol, port) in PROTOCOLS.into_iter().flat_map(|protocol| PORTS.map(|port| (protocol, port))) {
                let connection = Connection { source, destination, protocol, port };
                for direction in [Direction::Egress, Direction::Ingress] {
                    let (own, other) = connection.ends(direction);
                    let Some(pod) = own.pod.filter(|_| own.address.is_ipv4() == other.address.is_ipv4()) else { continue };
                    let passes = passes(&index, &desired_sets, pod, Packet { direction, remote: other.address, protocol, port });
                    prop_assert_eq!(passes, connection.judge(&index, direction).is_allowed(), "{:?} {:?}", direction, connection);
                }
            }
        }
        for pod in &world.pods {
            let probe = Packet { direction: Direction::Ingress, remote: NODE_ADDRESS.parse().unwrap(), protocol: "TCP", port: 1 };
            prop_assert!(passes(&index, &desired_sets, pod, probe));
        }
    }

    #[test]
    fn every_change_queues_each_owner_whose_plan_it_changes(before in worlds(), after in worlds(), which in 0..3usize) {
        let mut index = before.index(Vec::new());
        let old = desired_sets(&index, false);
        let changes = [
            after.pods.iter().map(|pod| Body::Pod(Pod { namespace: before.pods[0].namespace.clone(), ..pod.clone() })).next(),
            after.namespaces.first().cloned().map(Body::Namespace),
            after.policies.first().cloned().map(Body::NetworkPolicy),
        ];
        let touched = index.apply(changes[which].clone().map(Change::Upsert).into_iter().collect());
        for (owner, desired) in desired_sets(&index, false) {
            prop_assert!(old.get(&owner) == Some(&desired) || touched.contains(&owner), "{owner}");
        }
    }

    #[test]
    fn in_whatever_order_objects_come_a_load_balancer_is_open_to_all_who_may_call_its_backend(
        world in worlds(),
        other in worlds(),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
    ) {
        let mut index = world.index(Vec::new());
        let mut changes = [
            world.pods.iter().flat_map(service_of).collect(),
            other.namespaces.into_iter().map(Body::Namespace).collect(),
            Vec::from_iter(other.policies.into_iter().map(|it| Body::NetworkPolicy(NetworkPolicy { uid: format!("new-{}", it.uid), ..it }))),
        ];
        let mut planned = desired_sets(&index, false);
        for body in order.into_iter().flat_map(|at: usize| std::mem::take(&mut changes[at])) {
            let touched = index.apply(vec![Change::Upsert(body)]);
            let old = std::mem::replace(&mut planned, desired_sets(&index, false));
            prop_assert!(planned.iter().all(|(owner, desired)| old.get(owner) == Some(desired) || touched.contains(owner)));
        }
        for (caller, backend) in world.pods.iter().flat_map(|a| world.pods.iter().map(move |b| (a, b))) {
            let [source, destination] = [caller, backend].map(|pod| End { address: index.addresses(pod)[0], pod: Some(pod) });
            let verdict = Connection { source, destination, protocol: "TCP", port: 80 }.judge(&index, Direction::Egress);
            let remote = format!("10.96.0.{}", backend.uid).parse().unwrap();
            let packet = Packet { direction: Direction::Egress, remote, protocol: "TCP", port: 443 };
            prop_assert!(!verdict.is_allowed() || passes(&index, &planned, caller, packet));
        }
    }
}

/// It has a load balancer, and leads from the port 443 to that pod's 80.
fn service_of(pod: &Pod) -> [Body; 3] {
    let port = |port| vec![ServicePort { protocol: "TCP".into(), port, ..ServicePort::default() }];
    let Pod { namespace, name, uid, .. } = pod.clone();
    let slice = EndpointSlice {
        namespace: namespace.clone(),
        name: name.clone(),
        service: name.clone(),
        ports: port(80),
        endpoints: vec![Endpoint { address: format!("10.0.0.{uid}"), ..Endpoint::default() }],
        ..Default::default()
    };
    let cluster_ips = vec![format!("10.96.0.{uid}")];
    let record = kuryr_proto::KuryrLoadBalancer {
        namespace: namespace.clone(),
        name: name.clone(),
        ..Default::default()
    };
    let service = KubeService { namespace, name, uid, cluster_ips, ports: port(443), ..Default::default() };
    [Body::Service(service), Body::EndpointSlice(slice), Body::KuryrLoadBalancer(record)]
}

fn labelled(number: u32, app: &str) -> Pod {
    Pod { labels: [("app".to_owned(), app.to_owned())].into(), ..pod("x", number) }
}

/// A policy for all pods of `x`, whose one rule in each direction names `app=db` on TCP port 8080.
fn to_and_from_db(pods: Vec<Pod>) -> World {
    let db = Selector { terms: vec![Term { key: "app".into(), values: vec!["db".into()], negated: false }] };
    let peers = vec![Peer { pods: Some(db), ..Peer::default() }];
    let ports = vec![Ports { protocol: "TCP".into(), first: 8080, last: 8080, ..Ports::default() }];
    let rules = Some(Rules { rules: vec![network_policy::Rule { peers, ports }] });
    let (namespace, uid) = ("x".into(), "1".into());
    let policy =
        NetworkPolicy { namespace, uid, ingress: rules.clone(), egress: rules, ..NetworkPolicy::default() };
    World { namespaces: Vec::new(), pods, policies: vec![policy] }
}

#[test]
fn only_groups_that_admit_everything_get_stand_ins() {
    let config = Config::from_text("[neutron_defaults]\nproject = p").unwrap();
    let admitting = |service, prefix: &str| {
        [Rule::for_prefix(Direction::Ingress, &service, prefix.parse().unwrap())].into()
    };
    let defaults = [
        ("all-tcp", admitting(Service::new("TCP", 1, 65_535), "0.0.0.0/0")),
        ("office", admitting(Service::default(), "192.0.2.0/24")),
        ("web", admitting(Service::new("TCP", 80, 80), "0.0.0.0/0")),
    ];
    let site = exposed::Site {
        defaults: defaults.map(|(id, rules)| (id.to_owned(), rules)).into(),
        inside: vec!["10.0.0.0/8".parse().unwrap()],
    };
    let desired = exposed::resolve(&Index::default(), &config, &Answers::new(), &site).unwrap();
    assert_eq!(Vec::from_iter(desired.carriers.values().map(Vec::len)), [2, 0, 0]);
    let admits = |remote: &str, port| {
        let packet =
            Packet { direction: Direction::Ingress, remote: remote.parse().unwrap(), protocol: "TCP", port };
        desired.groups[INGRESS].iter().any(|rule| rule.admits(packet, |_| false))
    };
    assert!(
        admits("10.1.1.1", 22)
            && admits("192.0.2.1", 22)
            && admits("203.0.113.1", 80)
            && !admits("203.0.113.1", 22)
    );
}
