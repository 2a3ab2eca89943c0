//! Node ports and host ports, without kube-proxy.

use std::fs;

use kuryr_integration::{
    Lab,
    client::Client,
    node::{NODE1, NODE2, NODES},
    packets::Port,
    pod::HTTP_PORT,
    wait::{check, eventually, such_that},
    workload::AGENT,
};
use serde_json::json;

use crate::machine::{admit_only, forward, host_port};

#[test]
#[ignore = "needs the lab"]
fn every_node_forwards_and_outsiders_do_not_pass_for_the_node() {
    let lab = Lab::shared();
    NODES.into_iter().for_each(forward);
    let backend = lab.backend("a", NODE1);
    let _echo = Client::inside(&backend).echo(7009);
    let ports = json!([
        {"name": "tcp", "port": 80, "targetPort": 7001},
        {"name": "udp", "port": 53, "targetPort": 7009, "protocol": "UDP"},
    ]);
    let web = lab.service("web").with("type", json!("NodePort")).with("ports", ports).create();
    let (tcp, udp, outside) = (web.node_port(0), web.node_port(1), Client::outside());
    for node in NODES {
        outside.reaches(node.address, tcp, &["a:7001"]);
        eventually("UDP is answered", || {
            such_that(outside.probe([(node.address, Port::Udp(udp))])?, |it| it[0])
        });
    }
    Client::on(NODE2).reaches(NODE2.address, tcp, &["a:7001"]);
    Client::inside(&backend).reaches(&host_port(NODE1).address, tcp, &["a:7001"]);

    admit_only(&lab.home(), &[]).group_id();
    outside.await_shut_out(NODE2.address, tcp);
    outside.is_shut_out(NODE1.address, tcp).unwrap();
    NODE1.reaches(&backend.ip(), "a");
    admit_only(&lab.home(), &[&host_port(NODE1).forwarding]);
    outside.reaches(NODE1.address, tcp, &["a:7001"]);

    web.change(json!({"type": "ClusterIP"}));
    eventually("the port is refused", || {
        let answer = outside.fetch(NODE1.address, tcp);
        check(answer.as_ref().is_err_and(|failure| failure.contains("(7)")), answer)
    });
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_table_outlasts_the_agent_returns_after_a_flush_and_serves_a_host_port() {
        let lab = Lab::exclusive();
        forward(NODE1);
        lab.backend("a", NODE1);
        let web = lab.service("web").with("type", json!("NodePort")).create();
        let (port, outside) = (web.node_port(0), Client::outside());
        outside.reaches(NODE1.address, port, &["a:7001"]);
        let connections = Client::on(NODE1).keep_connecting(NODE1.address, port);
        AGENT.restart();
        connections.assert_none_lost("the agent's restart");
        NODE1.cmd("nft delete table inet kuryr").run();
        outside.reaches(NODE1.address, port, &["a:7001"]);

        let installed = "/etc/cni/net.d/10-kuryr.conflist";
        let plain = NODE1.cmd("cat").arg(installed).run() + "\n";
        lab.defer(move || NODE1.write(installed, plain));
        NODE1.write(
            installed,
            fs::read_to_string("deploy/kustomize/components/portmap/10-kuryr.conflist").unwrap(),
        );
        let ports = json!([{"containerPort": HTTP_PORT, "hostPort": 18081}]);
        let mapped = lab.pod("mapped").on(NODE1).with_container("ports", ports).create();
        outside.reaches(NODE1.address, 18081, &["mapped"]);
        admit_only(&lab.home(), &[]).group_id();
        outside.await_shut_out(NODE1.address, 18081);
        NODE1.reaches(&mapped.ip(), "mapped");
        // While the runtime still knows of portmap.
        mapped.remove();
    }
}
