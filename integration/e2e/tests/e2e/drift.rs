//! The sweep, and what it must leave alone.

use kuryr_integration::{
    Json, Lab, env, kube, neutron,
    node::{NODE1, NODE2, Pings},
    pod::vif,
    pool,
    wait::{check, eventually, such_that},
    web, workload,
};
use serde_json::{Value, json};

/// Requests count, not versions: a write that changes nothing leaves the version as it was.
fn writes_to_kubernetes() -> [Option<f64>; 4] {
    let page = kube::metrics();
    ["kuryrnodes", "kuryrports", "pods", "nodes"].map(|resource| {
        web::metric(&page, "apiserver_request_total", |labels| {
            let has = |label: &str, value: &str| labels.contains(&format!(",{label}=\"{value}\""));
            let writes = ["POST", "PUT", "PATCH", "APPLY", "DELETE"].iter().any(|verb| has("verb", verb));
            writes && has("resource", resource) && has("subresource", "")
        })
    })
}

#[test]
#[ignore = "needs the lab"]
fn a_second_reconcile_of_an_unchanged_cluster_writes_nothing() {
    let lab = Lab::exclusive();
    for pod in [NODE1, NODE2].map(|node| lab.start(node.name, node)) {
        pod.active_record();
        pod.event("KuryrPortUpdatedWithVIFs");
    }
    eventually("the namespaces of earlier tests are gone", || {
        let ending = kube::list("/api/v1/namespaces?fieldSelector=status.phase=Terminating");
        check(ending.is_empty(), ending.iter().map(kube::name).collect::<Vec<_>>())
    });
    workload::sweep().unwrap();
    pool::settle_with_pools(&lab);
    let events = || kube::list(&format!("/api/v1/namespaces/{}/events", lab.namespace));
    let (before, calls) = ((writes_to_kubernetes(), events()), lab.neutron().record());
    assert!(before.0[0] > Some(0.0), "the API server counts no write to a ledger");

    let replies = workload::sweep().unwrap();
    pool::settle(&lab);

    assert!(replies.iter().all(|reply| reply["driftedNodes"].items().is_empty()), "{replies:?}");
    assert_eq!(replies[0]["ports"], pool::all_ports().len());
    let calls = calls();
    assert!(!calls.is_empty() && calls.iter().all(|call| !call.is_write()), "{calls:?}");
    assert_eq!((writes_to_kubernetes(), events()), before);
}

#[test]
#[ignore = "needs the lab"]
fn the_sweep_repairs_changed_ports_and_forgets_deleted_ones() {
    let lab = Lab::exclusive();
    let pod = lab.start("victim", NODE1);
    pod.serves();
    pool::settle_with_pools(&lab);
    let (held, idle) = (pod.port().id, pool::idle(NODE1).remove(0).id);

    neutron::update("port", &held, json!({"security_groups": [], "admin_state_up": false}));
    neutron::delete("port", &idle);

    pool::sweep_until("the held port is repaired and the idle one forgotten", || {
        such_that(neutron::get("port", &held), |port| {
            port["admin_state_up"] == true
                && port["security_groups"] == json!([env("LAB_POD_SECURITY_GROUP")])
        })?;
        such_that(pool::state_of(&idle), Option::is_none)
    });
    pod.serves();
    eventually("the deleted port's link is gone", || NODE1.has_no_trace_of(&idle));
}

#[test]
#[ignore = "needs the lab"]
fn the_sweep_takes_our_orphan_and_touches_no_port_of_others() {
    let lab = Lab::exclusive();
    let ours = kube::cluster_id();
    let mut unmarked = neutron::marked_port(&ours, NODE1.name);
    (unmarked["description"], unmarked["tags"]) = (json!(""), json!([]));
    unmarked["name"] = json!("kuryr-pool-port");
    let foreign = [
        unmarked,
        neutron::marked_port("another-cluster", NODE1.name),
        // Our ID is a prefix of this one, and its node is one that we would take for deleted.
        neutron::marked_port(&format!("{ours}-2"), "elsewhere"),
    ]
    .map(|fields| {
        let id = neutron::create("port", fields)["id"].text().to_owned();
        let created = id.clone();
        lab.defer(move || neutron::delete("port", &created));
        id
    });
    let read = || foreign.each_ref().map(|id| neutron::get("port", id));
    let (before, calls) = (read(), lab.neutron().record());

    neutron::create("port", neutron::marked_port(&ours, NODE1.name));
    pool::sweep_until("the orphan is adopted or deleted", pool::accounted_for);
    pool::drain(&lab, &[NODE1]);
    workload::sweep().unwrap();
    pool::settle(&lab);

    assert_eq!(read(), before);
    for id in &foreign {
        assert_eq!(pool::state_of(id), None);
        assert!(!calls().iter().any(|call| call.is_write() && call.path.contains(id)), "{:?}", calls());
    }
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn deleted_records_of_a_running_pod_are_rebuilt_and_no_packet_is_lost() {
        let lab = Lab::exclusive();
        let pod = lab.start("steady", NODE1);
        let pings = Pings::start(NODE1, &pod.serves());
        pod.active_record();
        pool::settle_with_pools(&lab);
        let (held, ports) = (pod.port().id, pool::ids(&pool::ports(NODE1)));

        for path in [pod.record_path(), pool::ledger_path(NODE1)] {
            let old = kube::get(&path);
            kube::delete(&path);
            eventually(&format!("{path} is made anew"), || {
                such_that(kube::get(&path), |new: &Value| {
                    new.is_object() && kube::uid(new) != kube::uid(&old)
                })
            });
            assert_eq!(pod.port().id, held);
            assert_eq!(vif(&pod.active_record())["id"], held);
        }

        // A rebuilt ledger takes in only the pool that the node can use. The rest must pass the deletion limit.
        pool::sweep_until("the rest of the pool is taken in", pool::accounted_for);
        pool::settle(&lab);
        assert_eq!(pool::ids(&pool::ports(NODE1)), ports);
        pings.assert_none_lost();
    }
}
