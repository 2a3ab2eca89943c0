//! Subports that Neutron leaves DOWN.

use kuryr_integration::{
    Json, Lab,
    node::NODE3,
    pool,
    proxy::Faults,
    vm::Parent,
    wait::{eventually, such_that, within},
    workload::IPAM_PORT,
};

use crate::SLOW;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn no_pod_starts_on_a_subport_that_stays_down_and_it_is_reattached_after_a_restart() {
        let lab = Lab::with_settings(&["pod_vif_nested.activation_timeout=20"]);
        pool::drain(&lab, &[NODE3]);
        lab.neutron().inject(Faults { subports_stay_down: true, ..Faults::default() });
        let pod = lab.start("patient", NODE3);
        let port = pod.port();
        eventually("its port is on the trunk", || {
            such_that(Parent::of(NODE3).subports(), |all| all.contains_key(&port.id))
        });

        let stopped = IPAM_PORT.stop(&lab);
        assert!(!pod.port().active && pod.object()["status"]["podIP"].text().is_empty(), "{}", pod.object());
        let calls = lab.neutron().record();
        lab.neutron().heal();
        stopped.start();

        within(SLOW, "the port is taken off the trunk", || {
            such_that(calls(), |calls| {
                calls.iter().any(|call| call.subports("remove_subports").contains(&port.id))
            })
        });
        pod.event("SubportReattached");
        within(SLOW, "kubelet starts the pod", || {
            such_that(pod.object()["status"]["podIP"].take(), |ip| ip.is_string())
        });
        assert_eq!(pod.serves(), port.ip());
        assert_eq!(Parent::of(NODE3).subports()[&port.id], pod.port().binding.vlan);
    }
}
