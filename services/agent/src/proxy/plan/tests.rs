use kuryr_proto::{EndpointSlice, endpoint_slice, pod::HostPort, service::NodePort};

use super::*;

fn place() -> Place {
    Place {
        node: id_of("a"),
        zone: Some(id_of("east")),
        translates: true,
        node_ports: true,
        ..Place::default()
    }
}

fn port(name: &str, protocol: &str, port: u32) -> ServicePort {
    ServicePort { name: name.into(), protocol: protocol.into(), port, ..Default::default() }
}

fn service() -> Service {
    Service {
        uid: "uid".into(),
        cluster_ips: vec!["10.96.0.9".into()],
        ports: vec![port("web", "TCP", 80)],
        node_ports: vec![NodePort { protocol: "TCP".into(), port: 80, node_port: 30080 }],
        ..Service::default()
    }
}

/// Each endpoint is the last byte of its address, its node, and words: its state, and whom it is hinted for.
fn slice(endpoints: &[(u8, &str, &str)]) -> Slice {
    let endpoint = |(last, node, words): &(u8, &str, &str)| {
        let hints =
            |kind| words.split(' ').filter_map(|word| Some(word.strip_prefix(kind)?.to_owned())).collect();
        endpoint_slice::Endpoint {
            address: format!("10.0.0.{last}"),
            node: (*node).into(),
            ready: words.contains("ready"),
            serving: words.contains("ready") || words.contains("draining"),
            terminating: words.contains("draining") || words.contains("ending"),
            for_zones: hints("zone="),
            for_nodes: hints("node="),
            ..Default::default()
        }
    };
    let endpoints = endpoints.iter().map(endpoint).collect();
    EndpointSlice { ports: vec![port("web", "TCP", 8080)], endpoints, ..Default::default() }.into()
}

/// The last bytes of the backends' addresses; `None` without such a frontend.
fn behind(plan: &Plan, node: u64, at: &str) -> Option<Vec<u8>> {
    let frontend = Frontend::new(node, at.parse().unwrap(), TCP);
    let (_, claim) = plan.claims.iter().find(|(each, _)| *each == frontend)?;
    let last = |backend: &bpf::Endpoint| match SocketAddr::from(*backend).ip() {
        IpAddr::V4(ip) => ip.octets()[3],
        IpAddr::V6(ip) => ip.octets()[15],
    };
    Some(plan.pools[&claim.pool].backends.iter().map(last).collect())
}

#[test]
fn new_connections_go_to_ready_backends_as_hinted_and_to_draining_ones_only_if_there_are_none() {
    for (endpoints, expected) in [
        (&[(1, "a", "ready"), (2, "b", "draining"), (3, "b", "")][..], &[1][..]),
        (&[(1, "a", "ending"), (2, "b", "draining"), (3, "b", "")], &[2]),
        (&[(1, "a", "ending")], &[]),
        (&[(1, "a", "ready zone=east"), (2, "b", "ready zone=west"), (3, "b", "")], &[1]),
        (&[(1, "a", "ready zone=east"), (2, "b", "ready")], &[1, 2]),
        (&[(1, "c", "ready zone=north"), (2, "b", "ready zone=west")], &[1, 2]),
        (&[(1, "a", "draining zone=east"), (2, "b", "draining zone=west")], &[1, 2]),
        (&[(1, "a", "ready zone=east node=a"), (2, "b", "ready zone=east node=b")], &[1]),
        (&[(1, "c", "ready zone=east node=c"), (2, "b", "ready zone=west node=b")], &[1]),
    ] {
        let plan = Plan::of_service(&service(), &[&slice(endpoints)], &place());
        assert_eq!(behind(&plan, 0, "10.96.0.9:80").unwrap(), expected, "{endpoints:?}");
        assert_eq!(behind(&plan, ANY_NODE, "0.0.0.0:30080").unwrap(), expected, "{endpoints:?}");
        assert_eq!(plan.on_node.openings.is_empty(), expected.is_empty(), "{endpoints:?}");
    }
}

#[test]
fn each_traffic_policy_narrows_only_its_own_way_in() {
    let slice = slice(&[(1, "a", "draining"), (2, "b", "ready"), (3, "", "ready")]);
    let internal = Plan::of_service(&Service { internal_local: true, ..service() }, &[&slice], &place());
    assert_eq!(behind(&internal, 0, "10.96.0.9:80").unwrap(), [1]);
    assert_eq!(behind(&internal, ANY_NODE, "0.0.0.0:30080").unwrap(), [2, 3]);

    let (r#type, ingress) = ("LoadBalancer".into(), vec!["192.0.2.1".into()]);
    let service =
        Service { external_local: true, health_check_node_port: 31000, r#type, ingress, ..service() };
    let external = Plan::of_service(&service, &[&slice], &place());
    assert_eq!(["10.96.0.9:80", "192.0.2.1:80"].map(|at| behind(&external, 0, at).unwrap()), [[2, 3]; 2]);
    let on = |node| behind(&external, node, "0.0.0.0:30080").unwrap();
    assert_eq!([id_of("a"), id_of("b"), ANY_NODE].map(on), [vec![1], vec![2], vec![]]);
    // It drains, but tells the load balancer to stay away.
    assert_eq!((external.on_node.openings.len(), external.on_node.health_check), (1, Some((31000, 0))));
    let elsewhere = Plan::of_service(&service, &[&slice], &Place { node: id_of("c"), ..place() });
    assert_eq!(elsewhere.on_node.openings, []);
}

#[test]
fn an_outer_address_is_captured_only_where_that_is_safe() {
    let texts = |all: &[&str]| Vec::from_iter(all.iter().map(|it| (*it).to_owned()));
    let service = Service {
        r#type: "LoadBalancer".into(),
        ingress: texts(&["192.0.2.1", "192.0.2.2"]),
        proxied_ingress: texts(&["192.0.2.2"]),
        external_ips: texts(&["198.51.100.1", "8.8.8.8", "nonsense"]),
        ..service()
    };
    let place = Place { external_ip_ranges: vec!["198.51.100.0/24".parse().unwrap()], ..place() };
    let plan = Plan::of_service(&service, &[], &place);
    let is_captured = |ip| behind(&plan, 0, &format!("{ip}:80")).is_some();
    assert_eq!(
        ["192.0.2.1", "192.0.2.2", "198.51.100.1", "8.8.8.8"].map(is_captured),
        [true, false, true, false]
    );
    assert!(plan.problems.len() == 2 && plan.problems[0].contains("8.8.8.8"), "{:?}", plan.problems);
    let restricted =
        Plan::of_service(&Service { source_ranges: texts(&["10.1.0.0/16"]), ..service }, &[], &place);
    assert_eq!(behind(&restricted, 0, "192.0.2.1:80"), None);
}

#[test]
fn what_is_not_translated_keeps_its_node_port_by_way_of_the_cluster_ip() {
    let node_ports = vec![NodePort { protocol: "SCTP".into(), port: 80, node_port: 30080 }];
    let sctp = Service { ports: vec![port("", "SCTP", 80)], node_ports, ..service() };
    for (service, translates) in [(sctp, true), (service(), false)] {
        let plan = Plan::of_service(&service, &[], &Place { translates, ..place() });
        let targets = Vec::from_iter(plan.on_node.openings.iter().map(|(_, target)| *target));
        assert_eq!((plan.claims, targets), (vec![], vec![Target::Fixed("10.96.0.9:80".parse().unwrap())]));
    }
    assert_eq!(Plan::of_service(&Service { other_proxy: true, ..service() }, &[], &place()), Plan::default());
}

#[test]
fn a_service_at_the_limit_is_served_and_one_past_it_is_told_why_not() {
    let endpoint = |n: u32| Endpoint {
        address: Ipv4Addr::from_bits(0x0a00_0000 + n).into(),
        ready: true,
        draining: false,
        is_foreign: false,
        node: None,
        hints: None,
    };
    let mut slice = Slice { endpoints: (0..MOST_BACKENDS as u32).map(endpoint).collect(), ..slice(&[]) };
    let served = Plan::of_service(&service(), &[&slice], &place());
    assert_eq!(behind(&served, 0, "10.96.0.9:80").unwrap().len(), MOST_BACKENDS);
    slice.endpoints.push(endpoint(1 << 20));
    let refused = Plan::of_service(&service(), &[&slice], &place());
    assert!(refused.claims.is_empty() && refused.problems[0].contains("the limit is 65536"));
}

#[test]
fn a_host_port_is_open_on_its_own_node_and_captures_no_other_address() {
    let host_port = |host_ip: &str| HostPort {
        protocol: "TCP".into(),
        host_port: 53,
        port: 5353,
        host_ip: host_ip.into(),
    };
    let pod = Pod {
        node: "b".into(),
        addresses: vec!["10.0.0.7".into(), "fd00::8".into()],
        host_ports: vec![host_port(""), host_port("10.96.0.10")],
        ..Pod::default()
    };
    let plan = Plan::of_pod(&pod, &place(), |_, _| false);
    assert_eq!(["0.0.0.0:53", "[::]:53"].map(|at| behind(&plan, id_of("b"), at).unwrap()), [[7], [8]]);
    assert_eq!((behind(&plan, 0, "10.96.0.10:53"), plan.on_node.openings.len()), (None, 0));
    assert_eq!(
        Plan::of_pod(&pod, &Place { node: id_of("b"), ..place() }, |_, _| false).on_node.openings.len(),
        3
    );
}

#[test]
fn a_node_port_leads_to_no_foreign_endpoint_and_the_cluster_ip_to_all() {
    let mut slice = slice(&[(1, "a", "ready"), (2, "b", "ready")]);
    slice.endpoints[1].is_foreign = true;
    let plan = Plan::of_service(&service(), &[&slice], &place());
    assert_eq!(behind(&plan, 0, "10.96.0.9:80"), Some(vec![1, 2]));
    assert_eq!(behind(&plan, ANY_NODE, "0.0.0.0:30080"), Some(vec![1]));
    assert!(plan.problems[0].contains("10.0.0.2"));
    assert_eq!(
        Plan::of_service(&service(), &[&slice], &Place { translates: false, ..place() }).on_node.openings,
        []
    );
}

#[test]
fn a_host_port_gives_way_to_a_node_port() {
    let host_ports =
        vec![HostPort { protocol: "TCP".into(), host_port: 30080, port: 80, ..Default::default() }];
    let pod = Pod { node: "a".into(), addresses: vec!["10.0.0.1".into()], host_ports, ..Default::default() };
    let served = |taken| {
        let plan = Plan::of_pod(&pod, &place(), |number, _| number == taken);
        (plan.claims.len(), plan.on_node.openings.len(), plan.problems.len())
    };
    assert_eq!([served(30081), served(30080)], [(1, 1, 0), (0, 0, 1)]);
}
