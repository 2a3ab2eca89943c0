//! What the cloud under a VM can do to its subports.

use kuryr_integration::{
    Json, Lab, doctor, env, neutron,
    node::NODE3,
    proxy::Faults,
    vm,
    wait::{eventually, such_that},
    workload::{self, IPAM_PORT},
};
use serde_json::json;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_policy_and_doctor_say_that_the_hybrid_firewall_filters_no_subport() {
        let lab = Lab::exclusive();
        lab.neutron().inject(Faults { hybrid_parents: true, ..Faults::default() });
        lab.start("open", NODE3).serves();
        let policy = lab.home().set_policy("closed", json!({"podSelector": {}}));
        assert!(policy.event("KuryrPolicyNotEnforced").to_string().contains("iptables_hybrid"));
        doctor::with("").find("switches", "Failure", "iptables_hybrid").unwrap();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_new_network_fits_the_nodes_mtu_and_doctor_fails_for_one_that_does_not() {
        let lab = Lab::exclusive();
        let (nodes, usual) =
            (env("LAB_NODE_NET"), neutron::get("network", &env("LAB_NODE_NET"))["mtu"].take());
        neutron::update("network", &nodes, json!({"mtu": 1300}));
        lab.defer(move || neutron::update("network", &nodes, json!({"mtu": usual})));
        let namespace = lab.add_namespace(&[]);
        namespace.start("narrow", NODE3).serves();
        assert_eq!(neutron::get("network", &namespace.first_network().status("netId"))["mtu"], 1300);
        let flat = format!(
            "[kubernetes]\npod_subnets_driver = default\n[neutron_defaults]\nnetwork_device_mtu = 1300\npod_subnet = {}",
            env("LAB_POD_SUBNET")
        );
        doctor::with(&flat).find("MTU", "Failure", "no trunk").unwrap();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_port_whose_create_lost_its_reply_goes_with_its_node_though_it_has_no_tags() {
        let lab = Lab::exclusive();
        vm::Parent::provide(&lab, &neutron::get("subnet", &env("LAB_NODE_SUBNET")), Some("10.250.0.204"));
        vm::register(&lab, "brief", "10.250.0.204", "nested-vlan");
        lab.neutron().inject(Faults { withhold_replies: true, ..Faults::default() });
        let its_ports = || {
            let all = neutron::ports("device_owner=compute:kuryr").into_iter();
            Vec::from_iter(all.filter(|port| port["description"].text().contains("brief")))
        };
        let pod = lab.pod("lost").on_unattended("brief").create();
        eventually("Neutron has its port", || {
            such_that(its_ports(), |all| all.iter().any(|it| it["tags"] == json!([])))
        });
        let stopped = IPAM_PORT.stop(&lab);
        pod.force_delete();
        vm::unregister("brief");
        lab.neutron().heal();
        stopped.start();
        eventually("it is deleted", || workload::sweep().and_then(|_| such_that(its_ports(), Vec::is_empty)));
    }
}
