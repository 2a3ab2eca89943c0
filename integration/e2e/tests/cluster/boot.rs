//! A cold start of everything at once. `uninstall` ends with a first installation.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::kubectl,
    node::{NODE1, NODE2, NODES},
    octavia,
    pod::Pod,
    service::Service,
    wait::within,
    workload::{self, WORKLOADS},
};
use serde_json::json;

use crate::machine::{host_port, kill_daemon, power, power_off};

const TAINTS: &str = "node-role.kubernetes.io/control-plane:NoSchedule \
                      node.cloudprovider.kubernetes.io/uninitialized=true:NoSchedule";

/// On both workers, so that no pod of Kuryr's can avoid either.
pub fn taint_as_new(lab: &Lab) {
    kubectl("taint nodes --all").words(TAINTS).run();
    lab.defer(|| drop(kubectl("taint nodes --all").words(&format!("{}-", TAINTS.replace(' ', "- "))).run()));
}

/// Checks what a cloud controller or DNS, the next to start, need.
#[track_caller]
pub fn assert_bootstrapped(lab: &Lab) {
    workload::await_all();
    for pod in WORKLOADS.into_iter().flat_map(|workload| workload.pods()) {
        let spec = &pod.object()["spec"];
        assert!(
            spec["hostNetwork"] == true && spec["priorityClassName"].text().ends_with("-critical"),
            "{spec}"
        );
    }
    let next =
        lab.pod("next").with("tolerations", json!([{"operator": "Exists", "effect": "NoSchedule"}])).create();
    next.ip();
    Client::inside(&Pod::from(&next.object())).reaches_api_server();
    NODES.into_iter().for_each(|node| Client::on(node).reaches_api_server());
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn everything_starts_at_once_on_tainted_nodes_and_the_api_servers_address_returns() {
        let lab = Lab::exclusive();
        let pod = lab.start("a", NODE1);
        let (ip, hosts) = (pod.serves(), NODES.map(|node| host_port(node).id));
        Client::on(NODE1).reaches_api_server();
        taint_as_new(&lab);
        let balancer = Service::api_server().balancers().remove(0);
        // So that they are scheduled anew.
        let ours = Vec::from_iter(WORKLOADS.into_iter().flat_map(|workload| workload.pods()));
        NODES.into_iter().for_each(|node| power_off(&lab, node));
        ours.iter().for_each(Pod::force_delete);
        let control =
            ["kube-scheduler", "kube-controller-manager", "kube-apiserver", "etcd"].map(kill_daemon);
        octavia::delete_balancer(balancer["id"].text());

        // The workers first, so that they meet no API server.
        NODES.into_iter().for_each(|node| drop(power("on", node).run()));
        control.iter().rev().for_each(|start| drop(start.run()));
        within(120, "the API server is up", || kubectl("get --raw /readyz").attempt());
        assert_bootstrapped(&lab);
        NODE2.reaches(&ip, "a");
        assert_eq!(NODES.map(|node| host_port(node).id), hosts);
    }
}
