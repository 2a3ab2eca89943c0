//! ipam-port ends in the middle of making or removing a namespace's network.

use kuryr_integration::{
    Json, Lab, kube,
    namespace::Namespace,
    neutron,
    node::{NODE1, NODE2},
    pool,
    proxy::Faults,
    wait::{check, eventually, such_that},
    workload::{self, IPAM_PORT},
};
use serde_json::json;

/// Each call that makes a piece, and the pieces that exist after it.
const STEPS: [(&str, [usize; 3]); 3] =
    [("/networks", [1, 0, 0]), ("/subnets", [1, 1, 0]), ("/add_router_interface", [1, 1, 1])];

/// The call takes effect, and ipam-port never learns of it.
fn unanswered(call: &'static str) -> Faults {
    Faults { withhold_replies_to: Some(call), ..Faults::default() }
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_namespace_ends_with_one_of_each_piece_or_with_none_if_deleted_meanwhile() {
        let lab = Lab::exclusive();
        let survivor = lab.home();
        let mut doomed = Vec::new();
        let mut reach_with_another = |pieces: [usize; 3]| -> Namespace {
            let other = lab.add_namespace(&[]);
            other.start("doomed", NODE2);
            eventually(&format!("both namespaces have the pieces {pieces:?}"), || {
                survivor.has_pieces(pieces).and_then(|()| other.has_pieces(pieces))
            });
            doomed.push(other.clone());
            other
        };
        lab.neutron().inject(unanswered(STEPS[0].0));
        let pod = survivor.start("patient", NODE1);
        let calls = lab.neutron().record();

        for (index, (_, pieces)) in STEPS.into_iter().enumerate() {
            let other = reach_with_another(pieces);
            let ipam_port = IPAM_PORT.stop(&lab);
            other.delete();
            lab.neutron().inject(match STEPS.get(index + 1) {
                Some(&(next, _)) => unanswered(next),
                None => Faults { refuse_writes_to: Some("/tags"), ..Faults::default() },
            });
            ipam_port.start();
        }
        let untagged = reach_with_another([1, 1, 1]);
        let ids = ["network", "subnet"].map(|kind| untagged.made(kind)[0]["id"].text().to_owned());
        eventually("tagging has failed", || {
            let refused =
                calls().iter().any(|call| call.writes_to("/tags") && ids.iter().any(|id| call.mentions(id)));
            check(refused, calls())
        });
        untagged.delete();
        doomed.iter().for_each(Namespace::await_removed_whole);

        lab.neutron().heal();
        workload::sweep().unwrap();
        pod.serves();
        survivor.first_network().hosts(&pod);
        survivor.has_pieces([1, 1, 1]).unwrap();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn removal_takes_idle_and_detached_ports_and_outlasts_a_restart() {
        let lab = Lab::exclusive();
        let namespace = lab.home();
        namespace.start("last", NODE1).serves();
        let network = namespace.first_network();
        let subnet = network.await_routed();
        let idle = pool::await_pool_on(NODE1, &subnet);

        // One that no ledger lists, one that a ledger lists, and one that is already missing.
        let mut stray = neutron::marked_port(&kube::cluster_id(), NODE1.name);
        stray["network_id"] = json!(network.status("netId"));
        stray["device_owner"] = json!("");
        neutron::create("port", stray);
        neutron::update(
            "port",
            &idle[0].id,
            json!({"device_owner": "", "device_id": "", "binding:host_id": ""}),
        );
        neutron::delete("port", &idle[1].id);
        lab.neutron().inject(unanswered("/remove_router_interface"));
        namespace.delete();
        eventually("the subnet is off the router", || namespace.has_pieces([1, 1, 0]));

        let ipam_port = IPAM_PORT.stop(&lab);
        lab.neutron().heal();
        ipam_port.start();

        namespace.await_removed_whole();
        eventually("no ledger lists its ports", || {
            such_that(pool::all_ports(), |ports| !ports.iter().any(|port| port.is_on(&subnet)))
        });
    }
}
