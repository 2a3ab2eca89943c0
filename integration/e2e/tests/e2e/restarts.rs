//! Kuryr's processes come and go under running pods.

use std::collections::BTreeSet;

use kuryr_integration::{
    Json, Lab, kube,
    node::{NODE1, NODE2, NODES, Pings, tap},
    pool::{self, BATCH},
    wait::{check, eventually, such_that},
    web,
    workload::{self, AGENT, IPAM_PORT, WATCHER, Workload},
};
use serde_json::Value;

#[test]
#[ignore = "needs the lab"]
fn restarts_of_the_agents_and_the_watcher_lose_no_packet_and_change_no_port() {
    let lab = Lab::exclusive();
    let pod = lab.start("steady", NODE1);
    let ip = pod.serves();
    pool::settle_with_pools(&lab);
    let links =
        || pool::ports(NODE1).iter().map(|port| NODE1.link(&tap(&port.id))["ifindex"].clone()).collect();
    let (ports, before): (_, Vec<Value>) = (pool::ids(&pool::all_ports()), links());
    let (pings, calls) = (Pings::start(NODE1, &ip), lab.neutron().record());

    Workload::kill(&AGENT.pod_on(NODE1));
    AGENT.await_ready();
    AGENT.restart();
    WATCHER.restart();
    workload::await_all();

    pool::settle(&lab);
    assert!(calls().iter().all(|call| !call.is_write()), "{:?}", calls());
    assert_eq!(pool::ids(&pool::all_ports()), ports);
    assert_eq!(links(), before, "parked and attached links stay");
    lab.start("later", NODE1).serves();
    pings.assert_none_lost();

    // The new agent knows what the old one attached.
    let id = pod.port().id;
    assert_ne!(NODE1.container_of(&id).unwrap(), "");
    pod.remove();
    eventually("the port is in no sandbox", || such_that(NODE1.container_of(&id)?, String::is_empty));
}

/// Of two ready pods, a Deployment that shrinks deletes the one for which this is lower.
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn ipam_port_recovers_its_pools_before_it_creates_any() {
        let lab = Lab::exclusive();
        let steady = lab.start("steady", NODE2);
        let pings = Pings::start(NODE2, &steady.serves());
        let in_pool = pool::ids(&pool::one_batch(&lab, NODE1));
        let (ports, held) = (pool::ids(&pool::all_ports()), steady.port().id);
        let calls = lab.neutron().record();

        IPAM_PORT.restart();
        IPAM_PORT.pods().iter().for_each(Workload::kill);
        let arrival = lab.start("arrival", NODE1);
        arrival.serves();
        workload::await_all();
        pool::settle(&lab);

        assert!(in_pool.contains(&arrival.port().id));
        assert_eq!(pool::idle(NODE1).len(), BATCH - 1);
        assert_eq!(steady.port().id, held);
        assert!(calls().iter().all(|call| call.new_ports().is_empty()), "{:?}", calls());
        assert_eq!(pool::ids(&pool::all_ports()), ports);
        pool::accounted_for().unwrap();
        pings.assert_none_lost();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn subscribers_move_to_the_other_watcher() {
        let lab = Lab::exclusive();
        let first = WATCHER.pods().remove(0);
        let survivor = first.node().other();
        WATCHER.scale(&lab, 2);
        eventually("both replicas publish their addresses", || {
            such_that(workload::watcher_leases(), |leases| {
                let address =
                    |lease: &Value| lease["metadata"]["annotations"]["kuryr.openstack.org/address"].clone();
                NODES
                    .iter()
                    .all(|node| leases.iter().any(|lease| address(lease) == format!("{}:9650", node.address)))
            })
        });
        let (old, subscribers) = (lab.start("old", NODE1), [AGENT.containers(), IPAM_PORT.containers()]);
        old.serves();

        // A killed replica leaves its Lease behind.
        Workload::kill(&first);
        kube::patch(&first.path(), &serde_json::json!({"metadata": {"annotations": {DELETION_COST: "-1"}}}));
        WATCHER.scale(&lab, 1);
        assert_eq!(WATCHER.pods()[0].node(), survivor);

        let new = NODES.map(|node| lab.start(node.name, node));
        old.remove();
        for pod in &new {
            pod.serves();
        }
        let (_, page) = web::get(survivor.address, WATCHER.metrics_port, "/metrics").unwrap();
        assert!(web::metric(&page, "kuryr_watcher_subscribers", |_| true) >= Some(3.0), "{page}");
        assert_eq!([AGENT.containers(), IPAM_PORT.containers()], subscribers, "no subscriber restarts");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn two_ipam_port_replicas_split_the_shards_and_one_takes_them_all_back() {
        let lab = Lab::exclusive();
        let shards =
            |reply: &Value| reply["shards"].items().iter().filter_map(Value::as_u64).collect::<BTreeSet<_>>();
        let all = shards(&eventually("one replica serves", workload::shares)[0]);

        IPAM_PORT.scale(&lab, 2);
        eventually("each replica has its own half", || {
            let replies = workload::shares()?;
            let (a, b) = (shards(&replies[0]), shards(&replies[1]));
            check(a.is_disjoint(&b) && a.len().abs_diff(b.len()) <= 1 && &a | &b == all, (a, b))
        });
        let pods = NODES.map(|node| lab.start(node.name, node));
        let pings = pods.each_ref().map(|pod| Pings::start(pod.node(), &pod.serves()));

        IPAM_PORT.scale(&lab, 1);
        eventually("the last replica has every shard", || {
            such_that(shards(&workload::shares()?[0]), |now| *now == all)
        });
        pings.into_iter().for_each(Pings::assert_none_lost);
        for pod in &pods {
            pod.remove();
        }
        eventually("every port is accounted for", pool::accounted_for);
    }
}
