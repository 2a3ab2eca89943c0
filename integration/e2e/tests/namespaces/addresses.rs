//! Fixed and sticky addresses.

use kuryr_integration::{
    Json, Lab,
    annotation::{FIXED_IP, STICKY_IP},
    client::Client,
    neutron,
    node::{NODE1, NODE2},
    pod::Pod,
    pool::{self, State},
    wait::{eventually, such_that},
};
use serde_json::json;

const UNAVAILABLE: &str = "KuryrAddressUnavailable";

/// Its port's ID, and the address and MAC at which it answers.
#[track_caller]
fn identity(pod: &Pod) -> [String; 3] {
    let ip = pod.serves();
    [pod.port().id, ip, Client::inside(pod).link("eth0")["address"].text().to_owned()]
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_pod_gets_the_address_that_it_names_or_is_told_why_not() {
        let lab = Lab::shared();
        let namespace = lab.home();
        let fixed = |name: &str, ip: &str| namespace.pod(name).on(NODE2).annotated(FIXED_IP, ip).create();
        let first = namespace.start("first", NODE1);
        let (in_use, network) = (first.serves(), namespace.first_network());
        let idle = pool::await_pool_on(NODE1, &network.await_routed()).remove(0);
        let foreign = neutron::port(&lab, &network.status("netId"));
        let (foreign_id, of_foreign) = (foreign["id"].text(), foreign["fixed_ips"][0]["ip_address"].text());
        let (gateway, outside) = (network.address(1), "203.0.113.5");

        let heir = fixed("heir", idle.ip());
        let (rival, squatter) = (fixed("rival", &in_use), fixed("squatter", of_foreign));
        let refused = [
            (rival.clone(), UNAVAILABLE, in_use.as_str()),
            (squatter.clone(), UNAVAILABLE, of_foreign),
            (fixed("gateway", &gateway), UNAVAILABLE, gateway.as_str()),
            (fixed("outside", outside), UNAVAILABLE, outside),
            (fixed("malformed", "10.0.0.256"), "KuryrInvalidAnnotation", "10.0.0.256"),
        ];

        assert_eq!(heir.serves(), idle.ip());
        let on_node1 = pool::ports(NODE1);
        assert!(on_node1.iter().all(|port| port.ip() != idle.ip()), "{on_node1:?}");
        for (pod, reason, cause) in &refused {
            pod.is_held_back(&[*reason], cause);
            assert!(pod.held_ports().is_empty(), "{} holds {:?}", pod.name, pod.held_ports());
        }
        heir.reaches(&first);
        assert_eq!(neutron::get("port", foreign_id)["fixed_ips"], foreign["fixed_ips"]);

        neutron::delete("port", foreign_id);
        first.remove();
        assert_eq!(rival.serves(), in_use);
        assert_eq!(squatter.serves(), of_foreign);

        let another = network.address(if idle.ip().ends_with(".250") { 251 } else { 250 });
        heir.annotate(FIXED_IP, Some(&another));
        heir.event("KuryrChangeNotApplied");
        assert_eq!(heir.serves(), idle.ip());
    }

    #[test]
    #[ignore = "needs the lab"]
    fn ordinals_get_listed_addresses_and_keep_sticky_ones_until_scaled_away() {
        let lab = Lab::shared();
        let namespace = lab.home();
        let network = namespace.add_network(&namespace.name, json!({}));
        let list = [network.address(20), network.address(10)];
        let listed =
            namespace.pod("listed").on(NODE2).annotated(FIXED_IP, &list.join(",")).create_stateful_set(2);
        assert_eq!([0, 1].map(|ordinal| listed.pod(ordinal).serves()), list);

        let sticky = namespace.pod("sticky").on(NODE1).annotated(STICKY_IP, "true").create_stateful_set(2);
        let before = [0, 1].map(|ordinal| identity(&sticky.pod(ordinal)));
        for node in [NODE1, NODE2] {
            sticky.place_on(node);
            sticky.pod(0).delete();
            let successor = sticky.pod(0);
            assert_eq!(successor.node(), node);
            assert_eq!(identity(&successor), before[0], "on {}", node.name);
            sticky.pod(1).reaches(&successor);
        }
        let (moved, on_node1) = (&before[0][0], pool::ids(&pool::ports(NODE1)));
        assert!(!on_node1.contains(moved), "node1 still lists {moved}");
        assert_eq!(neutron::get("port", moved)["binding:host_id"], NODE2.name);

        sticky.scale(1);
        let [port, ip, _] = &before[1];
        eventually("the port of the last ordinal is free", || {
            such_that(pool::state_of(port), |state| matches!(state, None | Some(State::Idle)))
        });
        assert_eq!(&namespace.pod("heir").on(NODE1).annotated(FIXED_IP, ip).create().serves(), ip);
        assert_eq!(identity(&sticky.pod(0)), before[0]);
    }
}
