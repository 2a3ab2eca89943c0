//! Trunks that are missing, come late, or go with their node.

use kuryr_integration::{
    Json, Lab, env, kube, neutron,
    node::NODE3,
    pool,
    vm::{self, Parent},
    wait::{eventually, such_that, within},
    workload::{self, IPAM_PORT},
};
use serde_json::{Value, json};

use crate::SLOW;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_pod_names_a_missing_port_or_trunk_and_starts_unaided_when_the_trunk_comes() {
        let lab = Lab::exclusive();
        pool::drain(&lab, &[NODE3]);
        let parent = Parent::of(NODE3);
        let restore = {
            let parent = parent.clone();
            move || {
                if parent.trunk_id().is_empty() {
                    neutron::create("trunk", json!({"name": NODE3.name, "port_id": parent.id}));
                }
            }
        };
        lab.defer(restore.clone());
        neutron::delete("trunk", &parent.trunk_id());
        vm::register(&lab, "portless", "10.250.0.201", "nested-vlan");

        let lost = lab.pod("lost").on_unattended("portless").create();
        let early = lab.start("early", NODE3);
        lost.is_held_back(&["PortCreateFailed"], "10.250.0.201");
        early.is_held_back(&["PortCreateFailed"], "trunk");

        restore();
        within(SLOW, "the pod has a subport", || {
            such_that(early.held_ports(), |held| held.iter().any(|port| port.active))
        });
        early.serves();
        eventually("every port is accounted for", pool::accounted_for);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_node_deleted_with_its_trunk_loses_its_ports_and_other_trunks_are_untouched() {
        let lab = Lab::exclusive();
        let nodes = neutron::get("subnet", &env("LAB_NODE_SUBNET"));
        let strangers = [None, Some("10.250.0.203")].map(|ip| {
            let subport = neutron::provide(&lab, "port", json!({"network_id": env("LAB_POD_NET")}));
            let stranger = Parent::provide(&lab, &nodes, ip);
            neutron::add_subport(&stranger.trunk_id(), subport["id"].text(), 7);
            (stranger.port(), stranger)
        });
        let doomed = Parent::provide(&lab, &nodes, Some("10.250.0.202"));
        vm::register(&lab, "doomed", "10.250.0.202", "nested-vlan");
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        kube::patch("/api/v1/nodes/doomed/status", &ready);
        lab.pod("resident").on_unattended("doomed").create().port();
        let ports = within(SLOW, "the node has idle ports beside the pod's port", || {
            kube::patch("/api/v1/nodes/doomed/status", &ready);
            such_that(doomed.subports(), |subports| subports.len() > 1)
        });

        let stopped = IPAM_PORT.stop(&lab);
        neutron::delete("trunk", &doomed.trunk_id());
        neutron::delete("port", &doomed.id);
        vm::unregister("doomed");
        let calls = lab.neutron().record();
        stopped.start();

        within(SLOW, "its ports and its ledger are gone", || {
            such_that(neutron::our_port_ids(), |left| !left.iter().any(|id| ports.contains_key(id)))?;
            such_that(kube::get(&format!("{}/kuryrnodes/doomed", kube::KURYR)), Value::is_null)
        });
        workload::sweep().unwrap();
        eventually("every port is accounted for", pool::accounted_for);
        for (before, stranger) in strangers {
            assert_eq!(stranger.port(), before);
            let trunk = stranger.trunk_id();
            assert!(!calls().iter().any(|call| call.is_write() && call.mentions(&trunk)), "{:?}", calls());
        }
    }
}
