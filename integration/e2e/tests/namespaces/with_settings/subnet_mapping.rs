//! The subnet of an attachment that names none.

use kuryr_integration::{Json, Lab, annotation::ATTACHMENTS, env, node::NODE1};
use serde_json::json;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn an_attachment_falls_back_on_the_subnet_of_its_driver() {
        let lab = Lab::before_deploying();
        let mapped = lab.operator().subnet("10.201.5");
        let (id, other) = (mapped["id"].text(), env("LAB_POD_SUBNET"));
        lab.deploy(&[&format!("neutron_defaults.subnet_mapping=nested-vlan:{other},neutron-vif:{id}")]);
        NODE1.plug_vm(&lab, "e2e-mapped", mapped["network_id"].text(), "10.201.5.9");
        lab.home().define_attachment_with("typed", Some(json!({"driverType": "neutron-vif"})));
        let pod = lab.pod("two").on(NODE1).annotated(ATTACHMENTS, "typed").create();
        pod.serves();

        let ports = pod.held_ports();
        assert!(ports.iter().any(|port| port.holder.interface == "eth1" && port.is_on(id)), "{ports:?}");
        pod.pings("10.201.5.9");
    }
}
