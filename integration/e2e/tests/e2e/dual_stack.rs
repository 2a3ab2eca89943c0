//! IPv4 and IPv6 on the one pod network.

use kuryr_integration::{
    Lab,
    client::Client,
    env,
    node::{NODE1, NODE2},
};

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn pods_and_a_service_carry_both_families() {
        let lab = Lab::with_settings(&[
            &format!("neutron_defaults.pod_subnet_v6={}", env("LAB_POD_SUBNET_V6")),
            &format!("neutron_defaults.service_subnet_v6={}", env("LAB_SERVICE_SUBNET_V6")),
        ]);
        let web = lab.service("web").families(&["IPv4", "IPv6"]).create();
        let (server, client) = (lab.pod("a").on(NODE1).backend().create(), lab.start("b", NODE2));

        for pod in [&server, &client] {
            let ips = pod.ips();
            assert!(
                ips.len() == 2 && ips[0].starts_with("10.244.") && ips[1].starts_with("fd00:244:"),
                "{ips:?}"
            );
            pod.node().other().reaches(&ips[1], &pod.name);
        }
        client.reaches(&server);
        for ip in web.ips() {
            Client::inside(&client).reaches(&ip, 80, &["a:7001"]);
        }
    }
}
