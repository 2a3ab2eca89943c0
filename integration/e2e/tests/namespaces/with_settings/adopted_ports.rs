//! Nodes whose own ports an operator has made.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    env, kube, neutron,
    node::{NODE1, NODE2, await_forwarding},
    pool, vm,
    wait::{eventually, such_that},
};
use serde_json::json;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn outsiders_are_refused_until_a_port_is_adopted_which_then_has_a_forwarding_address() {
        let adopting = format!("host_port.subnets={}", env("LAB_NODE_SUBNET"));
        let lab = Lab::exclusive();
        NODE1.cmd("sysctl -w net.ipv4.ip_forward=1").run();
        lab.backend("a", NODE2);
        let web = lab.service("web").with("type", json!("NodePort")).create();
        let port = web.node_port(0);
        let (about, reason) = ("involvedObject.name=node1", "KuryrNodePortsNotServed");
        kube::await_event(NODE1.name, about, &[reason], "forwarding address");
        Client::on(NODE1).reaches(NODE1.address, port, &["a:7001"]);
        Client::outside().fetch(NODE1.address, port).unwrap_err();

        lab.deploy(&[&adopting]);
        let address = await_forwarding(NODE1.name, 1).remove(0);
        let own =
            vm::Parent { id: kube::get(&pool::ledger_path(NODE1))["spec"]["host"]["portId"].text().into() };
        assert_eq!(own.pairs()[&address], own.port()["mac_address"]);

        let from = json!([{"ipBlock": {"cidr": format!("{address}/32")}}]);
        Client::outside().reaches(NODE1.address, port, &["a:7001"]);
        lab.home().enforce("closed", json!({"podSelector": {}}));
        Client::outside().await_shut_out(NODE1.address, port);
        lab.home().enforce("open", json!({"podSelector": {}, "ingress": [{"from": from}]}));
        Client::outside().reaches(NODE1.address, port, &["a:7001"]);

        lab.deploy(&[&adopting, "cni_daemon.node_ports=false"]);
        eventually("the addresses are given up", || {
            such_that(neutron::port_ids("device_owner=compute:kuryr:forwarding"), Vec::is_empty)
        });
        assert!(own.pairs().is_empty(), "{:?}", own.pairs());
    }
}
