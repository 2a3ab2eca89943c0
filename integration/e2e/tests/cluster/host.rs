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
