//! The rules for load balancers and for the router.

use super::*;

#[test]
fn a_service_without_a_load_balancer_adds_no_rule() {
    let mut world = to_and_from_db(vec![labelled(1, "db")]);
    let policy = &mut world.policies[0];
    policy.egress.iter_mut().flat_map(|all| &mut all.rules).for_each(|rule| rule.ports.clear());
    let [service, slice, record] = service_of(&world.pods[0]);
    let groups =
        |bodies| desired_sets(&world.index(bodies), false).remove(&Owner::Policy("1".into())).unwrap().groups;
    assert_eq!(groups(vec![service.clone(), slice.clone()]), groups(Vec::new()));
    assert_ne!(groups(vec![service, slice, record]), groups(Vec::new()));
}

#[test]
fn a_load_balancer_is_open_only_if_all_its_backends_are_and_an_amphora_s_listener_takes_over_the_filtering() {
    let world =
        to_and_from_db(vec![labelled(1, "db"), labelled(2, "db"), labelled(3, "web"), labelled(4, "web")]);
    let desired_sets = |backends: &[u32]| {
        let port = |port| vec![ServicePort { protocol: "TCP".into(), port, ..ServicePort::default() }];
        let endpoint = |number| Endpoint {
            address: format!("10.0.0.{number}"),
            pod: format!("x/pod-{number}"),
            ..Endpoint::default()
        };
        let (namespace, name) = (String::from("x"), String::from("db"));
        let service = KubeService {
            namespace: namespace.clone(),
            name: name.clone(),
            uid: name.clone(),
            cluster_ips: vec!["10.96.0.9".into()],
            ports: port(80),
            ..Default::default()
        };
        let slice = EndpointSlice {
            namespace: namespace.clone(),
            service: name.clone(),
            ports: port(8080),
            endpoints: backends.iter().map(endpoint).collect(),
            ..Default::default()
        };
        let record = kuryr_proto::KuryrLoadBalancer {
            namespace,
            name,
            provider: "amphora".into(),
            ..Default::default()
        };
        let finished = Body::Pod(Pod { life: Life::Finished.into(), ..pod("x", 4) });
        desired_sets(
            &world.index(vec![
                Body::Service(service),
                Body::EndpointSlice(slice),
                Body::KuryrLoadBalancer(record),
                finished,
            ]),
            false,
        )
    };
    let opens = |backends, direction, port| {
        let packet = Packet { direction, remote: "10.96.0.9".parse().unwrap(), protocol: "TCP", port };
        desired_sets(backends)[&Owner::Policy("1".into())]
            .groups
            .values()
            .flatten()
            .any(|rule| rule.admits(packet, |_| false))
    };
    // The fourth is a pod that has just finished, and the fifth is none at all.
    assert!(!opens(&[1, 5], Direction::Egress, 80));
    assert!(opens(&[1, 2, 4], Direction::Egress, 80) && opens(&[1], Direction::Ingress, 8080));
    assert!(
        !opens(&[1, 3], Direction::Egress, 80)
            && !opens(&[], Direction::Egress, 80)
            && !opens(&[1], Direction::Egress, 8080)
    );
    assert_eq!(
        desired_sets(&[1, 3])[&Owner::Policy("1".into())].notes.first().unwrap().0,
        "KuryrServicePartlyAllowed"
    );
    let sources = format!("{:?}", desired_sets(&[3])[&Owner::Service("db".into())].sources);
    assert_eq!(sources, r#"{"TCP/80": {10.0.0.1/32, 10.0.0.2/32, fd00::1/128, fd00::2/128}}"#);
}

#[test]
fn only_the_backends_whose_policies_name_the_router_admit_it_and_only_on_their_ports() {
    let backend = |(namespace, number): (&str, u32)| kuryr_proto::kuryr_router::Backend {
        namespace: namespace.into(),
        address: format!("10.0.0.{number}"),
        port: 7000 + number,
    };
    let policy = |namespace: &str, peer: Peer| {
        let ports = vec![Ports { protocol: "TCP".into(), first: 7001, last: 7004, ..Ports::default() }];
        let ingress = Some(Rules { rules: vec![network_policy::Rule { peers: vec![peer], ports }] });
        NetworkPolicy {
            namespace: namespace.into(),
            uid: namespace.into(),
            ingress,
            ..NetworkPolicy::default()
        }
    };
    let routers = Selector { terms: vec![Term { key: ROUTER_LABEL.into(), ..Term::default() }] };
    let world = World {
        namespaces: Vec::new(),
        pods: vec![pod("x", 1), pod("x", 2), pod("x", 3), pod("y", 4), pod("x", 5), pod("z", 6)],
        policies: vec![
            policy("x", Peer { namespaces: Some(routers), ..Peer::default() }),
            policy("y", Peer { pods: Some(Selector::default()), ..Peer::default() }),
        ],
    };
    // The second pod is no backend, and the third is another namespace's. The policy of the fourth names other
    // peers, that of the fifth other ports, and the sixth has none.
    let backends = [("x", 1), ("y", 3), ("y", 4), ("x", 5), ("z", 6)].map(backend).into();
    let sources = vec!["10.96.128.7".into()];
    let router = kuryr_proto::KuryrRouter { name: "kuryr".into(), backends, sources, resource_version: 1 };
    let desired =
        desired_sets(&world.index(vec![Body::KuryrRouter(router)]), false).remove(&Owner::Router).unwrap();
    assert_eq!(desired.carriers, [("x/pod-1/1".to_owned(), vec!["TCP-7001".to_owned()])].into());
    assert_eq!(desired.shut_out, [(Subject::pod(&pod("y", 4)), 7004), (Subject::pod(&pod("x", 5)), 7005)]);
    let admits = |remote: &str, port| {
        let packet =
            Packet { direction: Direction::Ingress, remote: remote.parse().unwrap(), protocol: "TCP", port };
        desired.groups.values().flatten().any(|rule| rule.admits(packet, |_| false))
    };
    assert!(admits("10.96.128.7", 7001) && !admits("10.96.128.7", 7002) && !admits("10.96.128.8", 7001));
}
