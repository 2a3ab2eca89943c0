use std::sync::Arc;

use kuryr_config::Config;
use kuryr_proto::{
    AttachmentDefinition, KuryrNetwork, Namespace, NetworkPolicy, Node, object::Body, pod::Life,
};
use kuryr_records::{
    annotations::{ATTACHMENTS, FIXED_IP, NETWORK, SECURITY_GROUPS},
    ledger::{Holder, PortFields, Subnet},
};
use kuryr_runtime::stream::Change;

use super::*;
use crate::{
    index::Index,
    model::lookup::{Answer, Resource},
};

const SERVICES: &str = "11111111-1111-4111-8111-111111111111";
const NODES: &str = "22222222-2222-4222-8222-222222222222";
const OPENED: &str = "33333333-3333-4333-8333-333333333333";

fn cloud(lookup: &Lookup) -> Answer {
    let subnet = |id: &str, project: &str, cidr: &str| Subnet {
        id: id.into(),
        network_id: id.into(),
        project: project.into(),
        cidr: cidr.parse().unwrap(),
        gateway: cidr.parse::<ipnet::IpNet>().unwrap().hosts().next(),
        ..Subnet::default()
    };
    let resource = |id: &str| {
        let project = if id.ends_with('9') { "other" } else { "tenant" }.into();
        Answer::Resource(Resource {
            id: id.into(),
            project,
            managed: id.ends_with('8'),
            ..Resource::default()
        })
    };
    Answer::Subnet(match lookup {
        Lookup::Subnet(id) => match id.as_str() {
            SERVICES => subnet(id, "tenant", "10.96.0.0/16"),
            NODES => subnet(id, "tenant", "10.250.0.0/24"),
            OPENED | "others" => subnet(id, "other", "10.2.0.0/24"),
            "first" => Subnet { namespace: "uid".into(), ..subnet(id, "cluster", "10.128.0.0/24") },
            "neighbours" => Subnet { namespace: "other".into(), ..subnet(id, "tenant", "10.128.1.0/24") },
            "own" => subnet(id, "tenant", "10.1.0.0/24"),
            "lookalike" => subnet(id, "tenant", "10.96.5.0/24"),
            "sibling" => Subnet { network_id: NODES.into(), ..subnet(id, "tenant", "10.3.0.0/24") },
            "hosts" => subnet(id, "tenant", "192.0.2.0/24"),
            "public" => Subnet { external: true, ..subnet(id, "tenant", "198.51.100.0/24") },
            _ => return Answer::Missing,
        },
        Lookup::Group { name, .. } => return resource(name),
        Lookup::FloatingIp(address) => return resource(&address.to_string()),
        Lookup::Claim { .. } => return Answer::Claim(Ok(())),
        Lookup::QosPolicy { .. } => return resource("qos"),
    })
}

fn network(name: &str, subnet: &str) -> KuryrNetwork {
    let (namespace, name, router_id) = ("ns".into(), name.into(), "router".into());
    KuryrNetwork { namespace, name, subnets: vec![subnet.into()], router_id, ..Default::default() }
}

fn desired(annotations: &[(&str, &str)], others: Vec<Body>) -> DesiredPorts {
    let config = format!(
        "[kubernetes]\npod_subnets_driver = namespace\npod_project_driver = annotation\n\
         multi_vif_drivers = npwg_multiple_interfaces\n[neutron_defaults]\nproject = cluster\n\
         service_subnet = {SERVICES}\n[pod_vif_nested]\nworker_nodes_subnets = {NODES}\n\
         [tenants]\nallowed_subnets = {OPENED}"
    );
    let mut index = Index::new(Arc::new(Config::from_text(&config).unwrap()));
    let annotations = annotations.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
    let (namespace, name, life) = ("ns".into(), "pod".into(), Life::Live.into());
    let pod = Pod { namespace, name, life, annotations, ..Default::default() };
    let project = Some("tenant".into());
    let usual = [
        Body::Namespace(Namespace { name: "ns".into(), uid: "uid".into(), project, ..Default::default() }),
        Body::Node(Node { name: "node".into(), addresses: vec!["192.0.2.11".into()], ..Default::default() }),
        Body::KuryrNetwork(network("ns", "first")),
        Body::Pod(pod.clone()),
    ];
    let mut lookups = index.apply(usual.into_iter().chain(others).map(Change::Upsert)).lookups;
    while let Some(lookup) = lookups.pop_first() {
        lookups.extend(index.change(|index, touched| index.learn(&lookup, cloud(&lookup), touched)).lookups);
    }
    index.node("").desired_of(&pod).unwrap().clone()
}

fn refusal(desired: DesiredPorts) -> (Reason, String) {
    assert!(desired.requests().is_none(), "{desired:?}");
    desired.notes[0].clone()
}

fn subnets(desired: &DesiredPorts) -> Vec<String> {
    desired
        .requests()
        .unwrap()
        .into_iter()
        .flat_map(|(_, requests)| requests)
        .flat_map(|request| request.class.subnets)
        .collect()
}

#[test]
fn a_subnet_is_judged_alike_by_whichever_way_it_is_named() {
    for (subnet, cause) in [
        ("own", None),
        (OPENED, None),
        ("others", Some("not one of the project tenant")),
        ("missing", Some("not one of the project tenant")),
        (SERVICES, Some("service network")),
        ("lookalike", Some("service network")),
        (NODES, Some("nodes' network")),
        ("sibling", Some("nodes' network")),
        ("hosts", Some("address of a node")),
        ("neighbours", Some("another namespace")),
        ("public", Some("external")),
    ] {
        let config = Some(format!(r#"{{"subnetId": "{subnet}"}}"#));
        let definition = AttachmentDefinition { namespace: "ns".into(), name: "x".into(), config };
        let existing = KuryrNetwork { existing_subnets: vec![subnet.into()], ..network("x", "first") };
        let ways = [
            (ATTACHMENTS, Body::AttachmentDefinition(definition)),
            (NETWORK, Body::KuryrNetwork(existing)),
            // A forged status.
            (NETWORK, Body::KuryrNetwork(network("x", subnet))),
        ];
        for desired in ways.map(|(key, body)| desired(&[(key, "x")], vec![body])) {
            match cause {
                None => assert_eq!(subnets(&desired).last().unwrap(), subnet),
                Some(cause) => {
                    let (reason, why) = refusal(desired);
                    assert!(reason == Reason::NotAllowed && why.contains(cause), "{subnet}: {why}");
                }
            }
        }
    }
}

#[test]
fn groups_and_floating_ips_must_be_the_project_s_own_and_not_kuryr_s() {
    let granted = desired(&[(SECURITY_GROUPS, "b, a"), (FLOATING_IP, "192.0.2.1")], vec![]);
    assert_eq!(granted.requests().unwrap()[0].1[0].class.groups, ["a", "b"]);
    let refused = [
        (SECURITY_GROUPS, "a,9"),
        (SECURITY_GROUPS, "8"),
        (FLOATING_IP, "192.0.2.9"),
        (FLOATING_IP, "192.0.2.8"),
    ];
    for annotation in refused {
        assert_eq!(refusal(desired(&[annotation], vec![])).0, Reason::NotAllowed, "{annotation:?}");
    }
    let policy = NetworkPolicy { namespace: "ns".into(), name: "deny".into(), ..Default::default() };
    let (_, why) = refusal(desired(&[(SECURITY_GROUPS, "a")], vec![Body::NetworkPolicy(policy)]));
    assert!(why.contains("NetworkPolicy deny"), "{why}");
}

#[test]
fn networks_come_in_order_and_a_fixed_address_picks_its_own() {
    let others = || vec![Body::KuryrNetwork(network("a", "own")), Body::KuryrNetwork(network("b", "others"))];
    assert_eq!(subnets(&desired(&[], others())), ["first", "own"]);
    assert_eq!(subnets(&desired(&[(NETWORK, "a,ns")], others())), ["own", "first"]);
    assert_eq!(subnets(&desired(&[(FIXED_IP, "10.1.0.7")], others())), ["own"]);
    assert_eq!(refusal(desired(&[(NETWORK, "c")], others())).0, Reason::Unavailable);
    for address in ["10.2.0.7", "10.1.0.0", "10.1.0.1", "10.1.0.255", "10.1.0.7,fd00::7"] {
        assert_eq!(refusal(desired(&[(FIXED_IP, address)], others())).0, Reason::Address, "{address}");
    }
}

#[test]
fn one_bad_annotation_leaves_the_other_parts_known() {
    let desired = desired(&[(STICKY_IP, "true"), (EGRESS_BANDWIDTH, "1M"), (FIXED_IP, "x")], vec![]);
    assert_eq!((desired.qos_policy.as_deref(), desired.notes.len()), (Some("qos"), 2));
    assert!(desired.groups.is_some() && desired.requests().is_none());
}

#[test]
fn a_port_meets_what_is_desired_exactly_if_it_has_the_class_that_it_is_to_have() {
    let groups = |id: &str| vec![id.to_owned()];
    let port = |interface: &str| {
        let holder = Some(Holder { interface: interface.into(), ..Holder::default() });
        Port::from(PortFields {
            groups: groups("a").into(),
            qos_policy: "a".into(),
            holder,
            ..PortFields::idle("p".into(), Default::default())
        })
    };
    let choices = [None, Some("a"), Some("b")];
    for (group, policy) in choices.into_iter().flat_map(|group| choices.map(|policy| (group, policy))) {
        let desired = DesiredPorts {
            groups: group.map(groups),
            qos_policy: policy.map(Into::into),
            ..Default::default()
        };
        for port in [port(""), port("net1")] {
            assert_eq!(desired.is_met_by(&port), desired.class_of(&port).has(&port), "{desired:?} {port:?}");
        }
    }
}
