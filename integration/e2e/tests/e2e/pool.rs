//! Idle ports: how many there are, and what they cost.

use std::{collections::HashSet, time::Duration};

use kuryr_integration::{
    Json, Lab,
    command::kubectl,
    neutron,
    node::{NODE1, NODE2, NODES},
    pool::{self, BATCH, MIN, State},
    proxy::{Call, Faults},
    wait::{check, eventually, such_that, throughout, within},
};

/// The tests that use these have names that sort together, so that they share a deployment.
const UNNAMED_AND_CAPPED: &[&str] = &["kubernetes.port_debug=false", "vif_pool.ports_pool_max=4"];

/// Starts and deletes a warm pod. Gives its port, and the calls other than listings.
fn life_of_a_warm_pod(lab: &Lab, while_it_runs: impl FnOnce(&str)) -> (String, Vec<Call>) {
    pool::one_batch(lab, NODE1);
    let calls = lab.neutron().record();
    let pod = lab.start("warm", NODE1);
    pod.serves();
    pod.active_record();
    let id = pod.port().id;
    while_it_runs(&id);
    pod.remove();
    pool::settle(lab);
    assert_eq!(pool::state_of(&id), Some(State::Idle));
    let calls =
        calls().into_iter().filter(|call| call.is_write() || call.path.contains(&format!("/{id}"))).collect();
    (id, calls)
}

#[test]
#[ignore = "needs the lab"]
fn plain_warm_pods_cost_no_write() {
    let lab = Lab::with_settings(UNNAMED_AND_CAPPED);
    // Ports that still have a name from port_debug may cost a call to clear it.
    pool::drain(&lab, &[NODE1]);
    pool::command("reset").run();

    let (_, calls) = life_of_a_warm_pod(&lab, |id| assert_eq!(neutron::get("port", id)["name"], ""));

    assert!(calls.is_empty(), "{calls:?}");
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_warm_pod_costs_two_renames_with_port_debug() {
        let lab = Lab::exclusive();
        let named = |id: &str, name: &str| {
            eventually(&format!("the port is named {name}"), || {
                such_that(neutron::get("port", id)["name"].clone(), |now| now == name)
            });
        };

        let (id, calls) = life_of_a_warm_pod(&lab, |id| named(id, &format!("{}/warm", lab.namespace)));

        named(&id, "kuryr-pool-port");
        let rename = |call: &Call| call.method == "PUT" && call.path.contains(&id);
        assert!(calls.len() == 2 && calls.iter().all(rename), "{calls:?}");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_burst_on_a_slow_neutron_makes_few_capped_calls_and_a_bounded_surplus() {
        let lab = Lab::with_settings(UNNAMED_AND_CAPPED);
        pool::one_batch(&lab, NODE1);
        let calls = lab.neutron().record();
        lab.neutron().inject(Faults { create_delay: Duration::from_secs(2), ..Faults::default() });

        // One more than the pool and four full calls can serve.
        let pods: Vec<_> = (0..=5 * BATCH).map(|n| lab.start(&format!("burst-{n}"), NODE1)).collect();
        within(180, "every pod has a port", || {
            let ports = pool::ports(NODE1);
            check(pods.iter().all(|pod| ports.iter().any(|port| port.holder.uid == pod.uid)), &ports)
        });
        let addresses: HashSet<_> = pods.iter().map(|pod| pod.serves()).collect();
        assert_eq!(addresses.len(), pods.len());

        lab.neutron().heal();
        pool::settle(&lab);
        let creates: Vec<_> = calls().into_iter().filter(|call| !call.new_ports().is_empty()).collect();
        for create in &creates {
            assert!(create.new_ports().len() <= BATCH, "{create:?}");
            let in_flight = creates.iter().filter(|other| other.overlaps_start_of(create)).count();
            assert!(in_flight <= 4, "{in_flight} creates at once, among {creates:?}");
        }
        let within_the_limit = || such_that(pool::idle(NODE1), |idle| (MIN..=4).contains(&idle.len()));
        eventually("the pool is refilled, within its limit", within_the_limit);

        lab.delete_pods();
        for pod in &pods {
            pod.await_gone();
        }
        pool::settle(&lab);
        within_the_limit().unwrap();
        pool::accounted_for().unwrap();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn pools_grow_for_unscheduled_pods_up_to_the_budget_and_then_expire() {
        let lab = Lab::with_settings(&[
            "vif_pool.ports_pool_min=1",
            "vif_pool.ports_pool_batch=1",
            "vif_pool.ports_pool_idle_budget=6",
            // Also how long an unscheduled pod counts as demand.
            "vif_pool.ports_pool_idle_expiry=10",
        ]);
        let idle = || NODES.map(|node| pool::idle(node).len());
        let shrinks = || {
            eventually("each node keeps between min and min + batch", || {
                such_that(idle(), |idle| idle.iter().all(|count| (1..=2).contains(count)))
            })
        };
        pool::settle(&lab);
        shrinks();

        for n in 0..20 {
            lab.pod(&format!("pending-{n}")).gated().create();
        }
        eventually("the pool grows", || such_that(idle(), |idle| idle[0] + idle[1] > 4));
        throughout(3, "the pool is within the budget", || {
            let idle = idle();
            check(idle[0] + idle[1] <= 6, idle)
        });

        lab.delete_pods();
        shrinks();
        eventually("the expired ports are deleted", pool::accounted_for);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn kuryr_pool_lists_fills_drains_and_resets_and_a_cordon_empties_the_pool() {
        let lab = Lab::exclusive();
        pool::settle_with_pools(&lab);
        let (other, drained) = (pool::ids(&pool::ports(NODE1)), pool::ids(&pool::idle(NODE2)));
        lab.defer(|| drop(pool::command("reset").run()));

        pool::command("drain node2").run();
        assert_eq!(pool::idle(NODE2).len(), 0);
        pool::command("fill node2 --size 4").run();
        assert_eq!(pool::idle(NODE2).len(), 4);
        eventually("Neutron has just the ledgers' ports", pool::accounted_for);
        for id in &drained {
            eventually("a drained port's link is gone", || NODE2.has_no_trace_of(id));
        }

        let table = pool::command("list").run();
        let row = table.lines().find(|row| row.contains(NODE2.name)).unwrap_or_default();
        assert!(table.contains(NODE1.name) && row.split_whitespace().any(|cell| cell == "4"), "{table}");
        let listed = pool::command("list -o json").json();
        assert!(listed.items().iter().any(|row| row["node"] == NODE2.name && row["idle"] == 4), "{listed}");
        let refusal = pool::command("fill no-such-node --size 1").attempt().unwrap_err();
        assert!(
            refusal.split_once("failed:").is_some_and(|(_, said)| said.contains("no-such-node")),
            "{refusal}"
        );

        pool::command("reset node2").run();
        lab.defer(|| drop(kubectl("uncordon node2").run()));
        kubectl("cordon node2").run();
        pool::await_idle(NODE2, 0);
        kubectl("uncordon node2").run();
        pool::await_idle(NODE2, BATCH);
        assert_eq!(pool::ids(&pool::ports(NODE1)), other);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn with_the_noop_driver_a_pod_costs_one_create_its_tags_and_one_delete() {
        let lab = Lab::with_settings(&["kubernetes.vif_pool_driver=noop", "kubernetes.port_debug=false"]);
        pool::settle(&lab);
        for node in NODES {
            pool::await_idle(node, 0);
        }
        pool::settle(&lab);
        let calls = lab.neutron().record();

        let pod = lab.start("cold", NODE1);
        pod.serves();
        let id = pod.port().id;
        eventually("its port is tagged", || {
            such_that(neutron::ports(&format!("id={id}")), |it| !it[0]["tags"].items().is_empty())
        });
        pod.remove();
        pool::settle(&lab);

        let writes: Vec<_> = calls().into_iter().filter(Call::is_write).collect();
        let [create, tags, delete] = writes.as_slice() else { panic!("{writes:?}") };
        assert!(tags.path.ends_with(&format!("{id}/tags")), "{writes:?}");
        assert!(
            create.new_ports().len() == 1 && delete.method == "DELETE" && delete.path.contains(&id),
            "{writes:?}"
        );
        assert_eq!(neutron::port_ids(&format!("id={id}")), [""; 0]);
        eventually("the port's link is gone", || NODE1.has_no_trace_of(&id));
    }
}
