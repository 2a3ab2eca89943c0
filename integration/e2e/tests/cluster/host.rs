//! The port through which a node reaches pods and Services.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    kube, neutron,
    node::{NODE1, NODE2, NODES},
    pod::HTTP_PORT,
    wait::{eventually, such_that},
};
use serde_json::json;

use crate::machine::{admit_only, host_port};

#[test]
#[ignore = "needs the lab"]
fn probes_and_host_network_pods_get_through_and_policy_admits_only_the_own_node() {
    let lab = Lab::shared();
    for node in NODES {
        assert!(node.link("host0").is_null(), "the lab's own port is still there");
        let port = neutron::get("port", &host_port(node).id);
        assert_eq!(port["device_owner"], "compute:kuryr:host");
        assert_eq!(port["device_id"].text(), format!("node:{}", node.name));
    }
    let probed = |name: &str| {
        let probe = json!({"httpGet": {"port": HTTP_PORT}, "periodSeconds": 1});
        let pod = lab.pod(name).on(NODE1).backend().with_container("readinessProbe", probe).create();
        eventually("kubelet's probe gets through", || such_that(pod.object(), kube::is_ready));
        pod
    };
    let (server, web) = (probed("a"), lab.service("web").create());
    let client = lab.pod("client").on(NODE2).host_network().create();
    client.reaches(&server);
    let client = Client::inside(&client);
    client.reaches(&web.ip, 80, &["a:7001"]);
    client.reaches_api_server();

    admit_only(&lab.home(), &[]).group_id();
    client.await_shut_out(&server.ip(), HTTP_PORT);
    NODE1.reaches(&server.ip(), "a");
    client.is_shut_out(&probed("isolated").ip(), HTTP_PORT).unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn outside_reaches_a_host_s_port_only_where_a_service_leads() {
    let lab = Lab::shared();
    let servers = "for port in 7001 7002; do mkdir /www/$port; echo host >/www/$port/index.html; httpd -p $port -h /www/$port; done";
    lab.pod("host").on(NODE2).host_network().beginning_with(servers).create().ip();
    let (host, outside) = (host_port(NODE2), Client::outside());
    // The replies must go back by the cloud.
    NODE2
        .script(&format!(
            "ip route add default via 10.250.0.1 table 99; ip rule add from {} lookup 99",
            host.address
        ))
        .run();
    lab.defer(|| drop(NODE2.script("ip rule delete lookup 99; ip route flush table 99").run()));
    let ip = neutron::floating_ip(&lab, "");
    neutron::update(
        "floatingip",
        ip["id"].text(),
        json!({"port_id": host.id, "fixed_ip_address": host.address}),
    );
    let web = lab.service("web").public().with("selector", json!(null)).create();
    web.set_endpoints(std::slice::from_ref(&host.address), 7001);
    outside.reaches(&web.await_published(), 80, &["host"]);
    outside.reaches(ip["floating_ip_address"].text(), 7001, &["host"]);
    outside.is_shut_out(ip["floating_ip_address"].text(), 7002).unwrap();
    Client::inside(&lab.start("client", NODE1)).reaches(&host.address, 7002, &["host"]);
}
