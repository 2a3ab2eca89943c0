use kuryr_proto::endpoint_slice::Endpoint;

use super::*;

pub fn capabilities() -> Capabilities {
    Capabilities {
        offer: kuryr_cloud::abilities::Offer { version: (2, 28), providers: Vec::new() },
        provider: "ovn".into(),
        service_subnets: vec![
            ("services".into(), "10.96.0.0/16".parse().unwrap()),
            ("services6".into(), "fd00:96::/64".parse().unwrap()),
        ],
        pools: Vec::new(),
        subnets: vec![("pods".into(), "10.244.0.0/16".parse().unwrap())],
        problems: Vec::new(),
    }
}

pub fn service() -> Service {
    let port = ServicePort { name: "http".into(), protocol: "TCP".into(), port: 80, ..Default::default() };
    Service {
        namespace: "ns".into(),
        name: "web".into(),
        uid: "u".into(),
        ports: vec![port],
        ..Default::default()
    }
}

/// Each endpoint is its address, then `r`eady, `s`erving and `t`erminating.
pub fn slice(target: u32, endpoints: &[(&str, &str)]) -> EndpointSlice {
    let endpoint = |(address, flags): &(&str, &str)| Endpoint {
        address: (*address).into(),
        ready: flags.contains('r'),
        serving: flags.contains('s'),
        terminating: flags.contains('t'),
        pod: "ns/pod".into(),
        ..Endpoint::default()
    };
    let ports = vec![ServicePort { port: target, ..service().ports.remove(0) }];
    EndpointSlice { ports, endpoints: endpoints.iter().map(endpoint).collect(), ..Default::default() }
}

pub fn desired(service: &Service, slices: &[EndpointSlice], provider: &str) -> Desired {
    let config =
        Config::from_text("[neutron_defaults]\nexternal_svc_net = 11111111-1111-4111-8111-111111111111")
            .unwrap();
    desire(
        service,
        capabilities().vip("10.96.0.9".parse().unwrap()).unwrap(),
        slices.iter(),
        &config,
        &capabilities(),
        provider,
    )
}

fn members(service: &Service, slices: &[EndpointSlice]) -> Vec<String> {
    desired(service, slices, "ovn").listeners[0]
        .members
        .keys()
        .map(|(ip, port)| format!("{ip}:{port}"))
        .collect()
}

#[test]
fn terminating_backends_serve_only_when_none_is_ready() {
    let ending = slice(8080, &[("10.244.0.1", "st"), ("10.244.0.2", "t"), ("10.244.0.3", "")]);
    assert_eq!(
        members(&service(), &[ending.clone(), slice(9090, &[("10.244.0.4", "rs")])]),
        ["10.244.0.4:9090"]
    );
    assert_eq!(members(&service(), std::slice::from_ref(&ending)), ["10.244.0.1:8080"]);
    assert_eq!(members(&Service { publish_not_ready: true, ..service() }, &[ending]).len(), 3);
}

#[test]
fn members_are_unique_of_the_vip_s_family_and_of_this_very_service() {
    let namesake = EndpointSlice { service_uid: "older".into(), ..slice(80, &[("10.244.0.7", "r")]) };
    let slices =
        [slice(80, &[("10.244.0.010", "r"), ("fd00::1", "r")]), slice(80, &[("10.244.0.10", "r")]), namesake];
    assert_eq!(members(&service(), &slices), ["10.244.0.10:80"]);
}

#[test]
fn each_provider_gets_the_algorithm_and_member_subnet_that_it_needs() {
    for (provider, monitored, algorithm, subnet) in [
        ("ovn", "false", "SOURCE_IP_PORT", "services"),
        ("ovn", "true", "SOURCE_IP_PORT", "pods"),
        ("amphora", "true", "ROUND_ROBIN", "services"),
    ] {
        let annotations = [("openstack.org/kuryr-health-monitor".into(), monitored.into())].into();
        let desired =
            desired(&Service { annotations, ..service() }, &[slice(80, &[("10.244.0.1", "r")])], provider);
        let listener = &desired.listeners[0];
        assert_eq!((listener.name.as_str(), listener.algorithm.as_str()), ("ns/web:TCP:80", algorithm));
        assert_eq!(
            listener.members.values().next(),
            Some(&Member { name: "ns/pod:80".into(), subnet: subnet.into() })
        );
        assert_eq!(desired.notes, BTreeMap::new());
    }
}

#[test]
fn source_ranges_are_enforced_or_the_floating_ip_is_withheld() {
    let with = |ranges: &[&str], provider| {
        let source_ranges = ranges.iter().map(|range| (*range).into()).collect();
        let desired =
            desired(&Service { r#type: "LoadBalancer".into(), source_ranges, ..service() }, &[], provider);
        assert_eq!(desired.exposure == Exposure::None, desired.notes.contains_key("KuryrFloatingIPWithheld"));
        (
            desired.exposure,
            desired.listeners[0].allowed.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
        )
    };
    assert_eq!(with(&["192.0.2.7/24"], "ovn"), (Exposure::None, String::new()));
    assert_eq!(with(&["0.0.0.0/0"], "ovn"), (Exposure::Allocated, String::new()));
    assert_eq!(with(&["nonsense"], "amphora").0, Exposure::None);
    assert_eq!(with(&[" 192.0.2.7/24"], "amphora").1, "10.96.0.0/16 10.244.0.0/16 192.0.2.0/24");
    assert_eq!(with(&["::/0"], "amphora").1, "10.96.0.0/16 10.244.0.0/16");
}

#[test]
fn a_bad_annotation_is_named_and_the_service_still_works() {
    let annotations = [("timeout-client-data", "soon"), ("timeout-member-data", "7000")];
    let annotations =
        annotations.map(|(key, value)| (format!("openstack.org/kuryr-{key}"), value.to_owned()));
    let desired = desired(&Service { annotations: annotations.into(), ..service() }, &[], "amphora");
    assert_eq!(desired.listeners[0].timeouts, [None, Some(7000)]);
    assert!(
        desired.notes["KuryrInvalidAnnotation"][0]
            .starts_with("openstack.org/kuryr-timeout-client-data is \"soon\"")
    );
}

#[test]
fn a_restriction_on_the_floating_ip_is_obeyed_or_the_service_stays_closed() {
    let ours = "11111111-1111-4111-8111-111111111111";
    for (key, value, exposure, is_internal, is_told) in [
        (INTERNAL, "true", Exposure::None, true, false),
        (INTERNAL, " True", Exposure::None, true, false),
        (INTERNAL, "false", Exposure::Allocated, false, false),
        (INTERNAL, "yes", Exposure::None, false, true),
        (FLOATING_NETWORK, ours, Exposure::Allocated, false, false),
        (FLOATING_NETWORK, "another", Exposure::None, false, true),
        (FLOATING_SUBNET, ours, Exposure::None, false, true),
        (FLOATING_CHOICES[0], "office", Exposure::None, false, true),
    ] {
        let service = Service {
            r#type: "LoadBalancer".into(),
            annotations: [(key.into(), value.into())].into(),
            ..service()
        };
        let got = desired(&service, &[], "ovn");
        assert_eq!(
            (got.exposure, got.is_internal, got.notes.contains_key("KuryrFloatingIPWithheld")),
            (exposure, is_internal, is_told),
            "{key}={value}"
        );
    }
}

#[test]
fn a_service_with_over_a_thousand_ports_gets_no_load_balancer() {
    let need = |count| {
        let service = Service {
            ports: vec![service().ports[0].clone(); count],
            cluster_ips: vec!["10.96.0.9".into()],
            r#type: "LoadBalancer".into(),
            ..service()
        };
        let need = crate::service::need::Need::of(&service, &kuryr_config::Config::from_text("").unwrap());
        (need.balancer.is_some(), need.notes.len())
    };
    assert_eq!([need(1000), need(1001)], [(true, 0), (false, 1)]);
}

#[test]
fn at_the_limit_a_load_balancer_has_all_members() {
    let tenths: usize = std::env::var("KURYR_TENTHS").map_or(10, |it| it.parse().unwrap());
    let addresses = Vec::from_iter((0..500 * tenths).map(|at| format!("10.0.{}.{}", at / 250, at % 250)));
    let slices =
        addresses.chunks(100).map(|some| slice(8080, &Vec::from_iter(some.iter().map(|it| (&**it, "r")))));
    let mut service = service();
    service.ports = (1..=4).map(|port| ServicePort { port, ..service.ports[0].clone() }).collect();
    let listeners = desired(&service, &Vec::from_iter(slices), "ovn").listeners;
    assert_eq!(listeners.iter().map(|it| it.members.len()).sum::<usize>(), 2000 * tenths);
}
