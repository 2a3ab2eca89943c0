use kuryr_proto::{
    KuryrNode, Node, Pod, Port, ServicePort,
    endpoint_slice::Endpoint,
    port::{Address, Holder, State},
};

use super::*;

fn index(ports: usize, written: i64, addresses: &[&str]) -> Index {
    let mut index = Index::new(Arc::new(Config::from_text("").unwrap()));
    let (namespace, name) = ("a".to_owned(), "web".to_owned());
    let service = Service {
        namespace: namespace.clone(),
        name: name.clone(),
        ports: vec![ServicePort::default(); ports],
        ..Default::default()
    };
    let endpoints =
        addresses.iter().map(|it| Endpoint { address: (*it).into(), ..Default::default() }).collect();
    let slice = EndpointSlice {
        namespace,
        name: "by-hand".into(),
        service: name,
        written,
        endpoints,
        ..Default::default()
    };
    let node = Node { name: "n".into(), addresses: vec!["192.168.0.1".into()], ..Default::default() };
    index.apply(
        [Body::Service(service), Body::EndpointSlice(slice), Body::Node(node)].map(Change::Upsert).into(),
    );
    index
}

/// Each port is its address, its holder's namespace if any, and since when.
fn ledger(ports: &[(&str, &str, i64)]) -> Vec<Change> {
    let port = |(ip, namespace, since): &(&str, &str, i64)| Port {
        addresses: vec![Address { ip: (*ip).into(), ..Default::default() }],
        state: if namespace.is_empty() { State::Cooling } else { State::Held }.into(),
        holder: Some(Holder { namespace: (*namespace).into(), ..Default::default() }),
        since_ms: since * 1000,
        ..Default::default()
    };
    vec![Change::Upsert(Body::KuryrNode(KuryrNode {
        name: "n".into(),
        ports: ports.iter().map(port).collect(),
        ..Default::default()
    }))]
}

/// With the number of refusals.
fn members(index: &Index, is_public: bool) -> (Vec<String>, usize) {
    let entry = index.vetted(&ObjectName::new("a", "web"), |_| is_public);
    (entry.slices["by-hand"].endpoints.iter().map(|it| it.address.clone()).collect(), entry.refusals.len())
}

#[test]
fn outside_reaches_only_the_namespace_s_own_pods_and_vms() {
    let all = ["10.0.0.1", "10.0.0.2", "192.168.0.1", "172.16.0.5"];
    let mut index = index(1, 100, &all);
    index.apply(ledger(&[("10.0.0.1", "a", 50), ("10.0.0.2", "b", 50)]));
    assert_eq!(members(&index, true), (vec!["10.0.0.1".into(), "172.16.0.5".into()], 2));
    assert_eq!(members(&index, false), (all.map(String::from).into(), 0));

    let pod = Pod {
        namespace: "a".into(),
        name: "p".into(),
        node: "n".into(),
        host_network: true,
        ..Default::default()
    };
    assert_eq!(index.apply(vec![Change::Upsert(Body::Pod(pod))]).services.len(), 1);
    assert!(members(&index, true).0.contains(&"192.168.0.1".into()));
}

#[test]
fn a_member_goes_with_its_pod_and_the_next_holder_does_not_inherit_it() {
    let mut index = index(1, 100, &["10.0.0.2"]);
    for (holder, since, count) in [("b", 50, 1), ("", 200, 0), ("c", 210, 0), ("a", 220, 1)] {
        assert_eq!(index.apply(ledger(&[("10.0.0.2", holder, since)])).services.len(), 1);
        assert_eq!(members(&index, false).0.len(), count, "{holder}");
    }
}

#[test]
fn ports_times_endpoints_stop_at_the_limit() {
    let addresses = Vec::from_iter((0..250).map(|at| format!("172.16.0.{at}")));
    let addresses = Vec::from_iter(addresses.iter().map(String::as_str));
    let served = |ports| {
        let (members, refusals) = members(&index(ports, 0, &addresses), true);
        (members.len(), refusals)
    };
    assert_eq!([served(80), served(1000)], [(250, 0), (20, 1)]);
}

#[test]
fn a_service_has_at_most_five_thousand_endpoints_and_publishes_no_other_namespace_s_cluster_ip() {
    let addresses = Vec::from_iter((0..5001).map(|at| format!("172.16.{}.{}", at / 250, at % 250)));
    let mut index = index(1, 0, &Vec::from_iter(addresses.iter().map(String::as_str)));
    assert!(matches!(members(&index, true), (all, 1) if all.len() == 5000));
    let other =
        Service { namespace: "b".into(), cluster_ips: vec![addresses[0].clone()], ..Default::default() };
    index.apply(vec![Change::Upsert(Body::Service(other))]);
    assert_eq!(members(&index, true), (addresses[1..].to_vec(), 1));
}
