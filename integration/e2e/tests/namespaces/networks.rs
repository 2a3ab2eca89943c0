//! Several KuryrNetworks in one namespace.

use kuryr_integration::{
    Json, Lab,
    annotation::NETWORK,
    neutron,
    node::{NODE1, NODE2},
    workload,
};
use serde_json::json;

#[test]
#[ignore = "needs the lab"]
fn pods_spill_into_the_next_network_and_a_new_one_unless_they_have_chosen() {
    let lab = Lab::shared();
    let namespace = lab.home();
    // Each has room for one pod. The namespace's own comes first, though it is the younger.
    let [spare, own] = ["spare", namespace.name.as_str()]
        .map(|name| namespace.add_network(name, json!({"prefixLength": 30})));
    own.await_routed();
    spare.await_routed();

    let first = namespace.start("first", NODE1);
    own.hosts(&first);
    let second = namespace.start("second", NODE2);
    spare.hosts(&second);
    own.shows(1, 0);

    let choosy =
        namespace.pod("choosy").on(NODE1).annotated(NETWORK, &format!("{},spare", own.name)).create();
    choosy.is_held_back(&["SubnetExhausted"], "");
    workload::sweep().unwrap();
    namespace.has_pieces([2, 2, 2]).unwrap();

    let third = namespace.start("third", NODE1);
    namespace.network(&format!("{}-2", namespace.name)).hosts(&third);
    third.reaches(&first);
    third.reaches(&second);

    // The freed address is on the other node.
    second.remove();
    spare.hosts(&choosy);
    choosy.serves();
    namespace.has_pieces([3, 3, 3]).unwrap();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_pod_or_its_namespace_chooses_a_new_or_an_existing_subnet_and_the_existing_one_stays() {
        let lab = Lab::shared();
        let namespace = lab.add_namespace(&[(NETWORK, "small")]);
        let small = namespace.add_network("small", json!({"prefixLength": 28}));
        let subnet = lab.operator().subnet("10.201.1");
        let id = subnet["id"].text();
        let is_routed = || neutron::routed_subnets().iter().any(|routed| routed == id);
        let legacy = namespace.add_network("legacy", json!({"existingSubnets": [id]}));
        small.shows(0, 13);

        let by_default = namespace.start("by-default", NODE1);
        let choosing =
            |name: &str, choice: &str| namespace.pod(name).on(NODE2).annotated(NETWORK, choice).create();
        let (chosen, lost) = (choosing("chosen", "legacy,small"), choosing("lost", "absent"));

        small.hosts(&by_default);
        legacy.hosts(&chosen);
        lost.is_held_back(&["KuryrNetworkUnavailable"], "absent");
        small.shows(1, 12);
        assert_eq!(legacy.status("subnetCIDR"), "10.201.1.0/24");
        assert!(!is_routed(), "Kuryr has put {subnet} on the router");
        lab.operator().route(&subnet);
        chosen.reaches(&by_default);

        legacy.delete();
        by_default.reaches(&chosen);
        small.hosts(&choosing("late", "legacy,small"));
        assert!(legacy.object().is_object(), "the KuryrNetwork has gone before its pod");
        chosen.remove();
        legacy.await_gone();

        let (kept, ports) = (neutron::get("subnet", id), neutron::pod_ports_beside(&subnet));
        assert!(ports.is_empty(), "{ports:?}");
        for field in ["name", "description", "tags", "host_routes", "allocation_pools", "gateway_ip"] {
            assert_eq!(kept[field], subnet[field], "the subnet's {field}");
        }
        assert!(is_routed(), "Kuryr has taken {subnet} off the router");
    }
}
