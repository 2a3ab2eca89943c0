//! Neutron or the API server fails, or a node goes.

use kuryr_integration::{
    Lab,
    command::kubectl,
    kube, neutron,
    node::{NODE1, NODE2},
    pool::{self, BATCH},
    proxy::Faults,
    wait::{eventually, such_that, within},
    web,
    workload::{self, IPAM_PORT, WORKLOADS, Workload},
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab"]
fn with_neutron_down_pods_start_from_the_pool_and_deletions_finish() {
    let lab = Lab::exclusive();
    pool::one_batch(&lab, NODE1);
    let processes = WORKLOADS.map(Workload::containers);
    lab.neutron().inject(Faults { down: true, ..Faults::default() });

    let warm: Vec<_> = (0..BATCH).map(|n| lab.start(&format!("warm-{n}"), NODE1)).collect();
    for pod in &warm {
        pod.serves();
    }
    let cold = lab.start("cold", NODE1);
    assert_eq!(cold.event("PortCreateFailed")["type"], "Warning");
    let freed = warm[0].port().id;
    let sandbox = NODE1.container_of(&freed).unwrap();
    warm[0].remove();
    eventually("the node has let go of the sandbox", || {
        such_that(NODE1.container_of(&freed)?, |now| *now != sandbox)
    });
    let alive = web::get(IPAM_PORT.pods()[0].node().address, IPAM_PORT.health_port, "/alive").unwrap();
    assert_eq!(alive.0, 200, "{alive:?}");

    lab.neutron().heal();
    cold.serves();
    assert_eq!(WORKLOADS.map(Workload::containers), processes, "nothing restarts");
}

#[test]
#[ignore = "needs the lab"]
fn ports_whose_reply_is_lost_are_accounted_for() {
    let lab = Lab::exclusive();
    pool::drain(&lab, &[NODE1]);
    let calls = lab.neutron().record();
    lab.neutron().inject(Faults { replies_to_lose: 1, ..Faults::default() });

    lab.start("patient", NODE1).serves();

    assert!(calls().iter().any(|call| call.succeeded() && !call.new_ports().is_empty()), "{:?}", calls());
    pool::sweep_until("every port is accounted for", pool::accounted_for);
    pool::await_idle(NODE1, 0);
}

#[test]
#[ignore = "needs the lab"]
fn kuryr_catches_up_after_its_connections_are_silently_dropped() {
    let lab = Lab::exclusive();
    let old = lab.start("old", NODE2);
    old.active_record();
    let processes = WORKLOADS.map(Workload::containers);

    lab.api_server().black_hole();
    let new = lab.start("new", NODE1);
    old.force_delete();

    new.serves();
    old.await_released();
    eventually("the agent knows that the port is free", || {
        let holder = format!("{}/old", lab.namespace);
        such_that(NODE2.wired_ports()?, |ports| ports.iter().all(|port| port["pod"] != holder))
    });
    assert_eq!(WORKLOADS.map(Workload::containers), processes, "nothing restarts");
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn ports_created_as_ipam_port_dies_are_accounted_for() {
        let lab = Lab::exclusive();
        pool::drain(&lab, &[NODE1]);
        lab.neutron().inject(Faults { withhold_replies: true, ..Faults::default() });
        let calls = lab.neutron().record();
        let _fill = pool::command(&format!("fill {} --size {BATCH}", NODE1.name)).spawn();
        eventually("Neutron has ports of which no ledger knows", || {
            such_that(calls(), |calls| {
                calls.iter().any(|call| call.succeeded() && !call.new_ports().is_empty())
            })
        });
        pool::accounted_for().unwrap_err();

        lab.neutron().heal();
        IPAM_PORT.pods().iter().for_each(Workload::kill);
        workload::await_all();

        pool::sweep_until("the pool is full, and every port is accounted for", || {
            such_that(pool::idle(NODE1), |idle| idle.len() == BATCH)?;
            pool::accounted_for()
        });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_node_deleted_while_ipam_port_is_down_loses_its_ports_and_records() {
        let lab = Lab::exclusive();
        let stuck = lab.start("stuck", NODE2);
        stuck.active_record();
        pool::settle_with_pools(&lab);
        let on_node2 = || neutron::port_ids(&format!("device_id=node:{}", NODE2.name));
        assert!(on_node2().len() > 1, "the node has a held port and idle ports");
        let untouched = pool::ids(&pool::ports(NODE1));

        let ipam_port = IPAM_PORT.stop(&lab);
        stuck.force_delete();
        let labels = kube::get(&NODE2.path())["metadata"]["labels"].clone();
        lab.defer(move || {
            NODE2.restart_kubelet();
            within(120, "the node is back", || such_that(kube::get(&NODE2.path()), kube::is_ready));
            kube::patch(&NODE2.path(), &json!({"metadata": {"labels": labels}}));
            // What ran for the old Node may be collected as garbage at any time.
            kubectl(
            "delete pods -n kube-system -l app.kubernetes.io/name=kuryr --field-selector spec.nodeName=node2",
        )
        .run();
        });
        kube::delete(&NODE2.path());
        ipam_port.start();

        within(120, "the node's ports and records are gone", || {
            such_that(on_node2(), Vec::is_empty)?;
            such_that(kube::get(&pool::ledger_path(NODE2)), Value::is_null)?;
            such_that(stuck.record(), Value::is_null)
        });
        assert_eq!(pool::ids(&pool::ports(NODE1)), untouched);
    }
}
