//! What large policies cost in rules, and what is refused.

use super::*;

#[test]
fn a_policy_past_a_limit_allows_nothing_and_says_so() {
    let outcome = |ports: u32, blocks: u32| {
        let mut world = to_and_from_db(vec![labelled(1, "db")]);
        let port = |first| Ports { protocol: "TCP".into(), first, last: first, ..Ports::default() };
        let block = |number| Peer { cidr: std::net::Ipv4Addr::from(number).to_string(), ..Peer::default() };
        let rule = network_policy::Rule {
            ports: (1..=ports).map(port).collect(),
            peers: (0..blocks).map(block).collect(),
        };
        (world.policies[0].ingress, world.policies[0].egress) = (Some(Rules { rules: vec![rule] }), None);
        let desired =
            desired_sets(&world.index(Vec::new()), false).remove(&Owner::Policy("1".into())).unwrap();
        (Vec::from_iter(desired.groups.values().map(BTreeSet::len)), desired.notes.first().map(|note| note.0))
    };
    let refused = (vec![0], Some("KuryrPolicyError"));
    assert_eq!([outcome(100, 1000), outcome(101, 1000)], [(vec![100_000], None), refused.clone()]);
    assert_eq!([outcome(1, 9998), outcome(1, 9999)], [(vec![9998], None), refused]);
}

#[test]
fn with_address_groups_five_hundred_peers_cost_the_rules_of_one() {
    let rules = |count| {
        let index =
            to_and_from_db((1..=count).map(|number| labelled(number, "db")).collect()).index(Vec::new());
        desired_sets(&index, true).remove(&Owner::Policy("1".into())).unwrap()
    };
    let (one, many) = (rules(1), rules(500));
    assert_eq!((many.addresses.len(), &many.groups), (1000, &one.groups));
}

#[test]
fn at_the_limit_a_policy_has_all_its_blocks() {
    let tenths: usize = std::env::var("KURYR_TENTHS").map_or(10, |it| it.parse().unwrap());
    let mut world = to_and_from_db(vec![labelled(1, "db")]);
    let block =
        |number| Peer { cidr: std::net::Ipv4Addr::from(2 * number as u32).to_string(), ..Peer::default() };
    let rule = network_policy::Rule { ports: Vec::new(), peers: (1..=999 * tenths).map(block).collect() };
    (world.policies[0].ingress, world.policies[0].egress) = (Some(Rules { rules: vec![rule] }), None);
    let desired = desired_sets(&world.index(Vec::new()), false).remove(&Owner::Policy("1".into())).unwrap();
    assert_eq!(desired.groups.values().flatten().count(), if tenths == 0 { 2 } else { 999 * tenths });
}

#[test]
fn at_the_limit_a_pod_has_a_group_for_each_named_port_however_often_its_policy_names_it() {
    let tenths: usize = std::env::var("KURYR_TENTHS").map_or(10, |it| it.parse().unwrap());
    let port = |port| ServicePort {
        name: "a".into(),
        protocol: "TCP".into(),
        port: port as u32,
        ..Default::default()
    };
    let pod = Pod { named_ports: (1..=100 * tenths).map(port).collect(), ..labelled(1, "db") };
    let mut world = to_and_from_db(vec![pod.clone()]);
    let ports = vec![Ports { protocol: "TCP".into(), name: "a".into(), ..Ports::default() }; 900 * tenths];
    (world.policies[0].ingress, world.policies[0].egress) =
        (Some(Rules { rules: vec![network_policy::Rule { ports, peers: Vec::new() }] }), None);
    let desired = desired_sets(&world.index(Vec::new()), false).remove(&Owner::Policy("1".into())).unwrap();
    assert_eq!((desired.groups.len(), desired.notes.len()), (1 + 100 * tenths, 0));
    assert_eq!(
        memberships(&pod, "node", world.policies.iter(), &Default::default()).unwrap().len(),
        3 + 100 * tenths
    );
}

#[test]
fn another_namespace_s_services_cost_a_policy_few_rules() {
    let mut world = to_and_from_db(vec![labelled(1, "db"), pod("y", 2)]);
    world.namespaces =
        NAMESPACES.map(|name| Namespace { name: name.into(), uid: name.into(), ..Default::default() }).into();
    let peers = vec![Peer { namespaces: Some(Selector::default()), ..Peer::default() }];
    (world.policies[0].ingress, world.policies[0].egress) =
        (None, Some(Rules { rules: vec![network_policy::Rule { peers, ports: Vec::new() }] }));
    let [Body::Service(mut service), slice, record] = service_of(&world.pods[1]) else { unreachable!() };
    service.ports = (1..=1000).map(|port| ServicePort { port, ..service.ports[0].clone() }).collect();
    let index = world.index(vec![Body::Service(service), slice, record]);
    let desired = desired_sets(&index, false).remove(&Owner::Policy("1".into())).unwrap();
    assert_eq!((desired.groups.values().flatten().count(), desired.notes.len()), (4 + 200, 1));
}
