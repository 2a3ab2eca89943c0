//! Spare networks, as a default installation has them. The other tests count calls and ports, and run without.

use std::collections::BTreeSet;

use kuryr_integration::{
    Json, Lab,
    kube::{self, KURYR},
    network::Network,
    neutron,
    node::{NODE1, NODE2, NODES},
    pool,
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

fn records() -> Vec<Value> {
    let mut all = kube::list(&format!("{KURYR}/namespaces/kube-system/kuryrnetworks"));
    all.retain(|record| kube::name(record).starts_with("kuryr-spare-"));
    all
}

/// Waits for two that are not among `taken`, with a port on each node. Gives their subnets.
fn await_spares(taken: &[String]) -> Vec<String> {
    eventually("two spares are ready", || {
        let routed = records().into_iter().filter(|it| it["status"]["routerId"].is_string());
        let subnets = Vec::from_iter(routed.map(|it| it["status"]["subnetId"].text().to_owned()));
        let has_ports =
            |id: &String| NODES.iter().all(|node| pool::idle(*node).iter().any(|it| it.is_on(id)));
        such_that(subnets, |all| all.len() == 2 && all.iter().all(|id| !taken.contains(id) && has_ports(id)))
    })
}

#[test]
#[ignore = "needs the lab"]
fn a_first_pod_starts_on_a_spare_and_no_two_namespaces_get_the_same() {
    let lab = Lab::with_settings(&["namespace_subnet.spare_networks=2"]);
    let (spares, idle) = (await_spares(&[]), pool::ids(&pool::idle(NODE1)));
    let thief = lab.home().add_network("stolen", json!({"existingSubnets": [spares[0]]}));
    thief.is_refused();

    let first = lab.add_namespace(&[]);
    let pod = first.start("first", NODE1);
    pod.serves();
    let taken = first.first_network().await_routed();
    assert!(spares.contains(&taken) && idle.contains(&pod.port().id), "{:?} is new", pod.port());

    // There are more of them than spares.
    let spares = await_spares(&[taken]);
    let crowd = [(); 3].map(|()| lab.add_namespace(&[]));
    for (namespace, other) in crowd.each_ref().map(|it| (it, it.start("pod", NODE2))) {
        namespace.first_network().hosts(&other);
        other.reaches(&pod);
        eventually("the network and its subnet bear its name", || namespace.has_pieces([1, 1, 1]));
    }
    let subnets = BTreeSet::from_iter(crowd.iter().map(|it| it.first_network().await_routed()));
    assert!(subnets.len() == 3 && spares.iter().all(|id| subnets.contains(id)), "{subnets:?}, {spares:?}");

    let (last, records) = (await_spares(&spares), records());
    lab.deploy(&[]);
    records.iter().map(Network::from).for_each(|spare| spare.await_gone());
    assert!(neutron::list("subnet", "").iter().all(|it| !last.iter().any(|id| it["id"] == *id)));
    first.has_pieces([1, 1, 1]).unwrap();
}
