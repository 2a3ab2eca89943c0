//! Kuryr beside the controllers that it otherwise replaces.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::{cmd, kubectl},
    env, kube, neutron,
    node::{NODE1, NODE2, NODES},
    wait::{eventually, such_that},
    workload,
};
use serde_json::json;

use crate::machine::{forward, host_port};

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_cloud_provider_keeps_its_services_and_reaches_them_by_node_ports_of_both_families() {
        let lab = Lab::with_settings(&[
            "lb.serves=class",
            &format!("host_port.subnets={},{}", env("LAB_NODE_SUBNET"), env("LAB_NODE_SUBNET_V6")),
            &format!("namespace_subnet.pod_subnet_pool_v6={}", env("LAB_SUBNET_POOL_V6")),
            &format!("neutron_defaults.service_subnet_v6={}", env("LAB_SERVICE_SUBNET_V6")),
        ]);
        forward(NODE2);
        let (backend, outside) = (lab.backend("a", NODE1), Client::outside());
        let theirs = lab.service("theirs").public().families(&["IPv4", "IPv6"]).create();
        let ours =
            lab.service("ours").public().with("loadBalancerClass", json!("openstack.org/kuryr")).create();
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.7"}]}}});
        kubectl("patch service theirs --subresource status -n")
            .arg(&lab.namespace)
            .arg("-p")
            .arg(status)
            .run();

        outside.reaches(&ours.await_published(), 80, &["a:7001"]);
        let port = theirs.node_port(0);
        outside.reaches(NODE2.address, port, &["a:7001"]);
        let v6 = eventually("node2 has an IPv6 address", || {
            such_that(host_port(NODE2).record["addresses"][1]["address"].text().replace("/64", ""), |ip| {
                !ip.is_empty()
            })
        });
        Client::inside(&backend).reaches(&v6, port, &["a:7001"]);
        NODE2.reaches(&backend.ips()[1], "a");
        theirs.converges(&["TCP:80 a:7001 a:7001"]);
        let allocated =
            || Vec::from_iter(neutron::floating_ips().iter().map(|ip| ip["description"].text().to_owned()));
        assert!(allocated().iter().all(|description| !description.contains(&theirs.uid)));

        lab.deploy(&["lb.serves=cluster_ips"]);
        eventually("our floating IP is given up", || {
            such_that(allocated(), |all| all.iter().all(|description| !description.contains(&ours.uid)))?;
            such_that(ours.published(), Option::is_none)
        });
        Client::inside(&backend).reaches(&ours.ip, 80, &["a:7001"]);
        assert_eq!(theirs.published().as_deref(), Some("192.0.2.7"));
    }

    /// The steps are those of docs/cluster.md.
    #[test]
    #[ignore = "needs the lab"]
    fn kube_proxy_serves_cluster_ips_with_no_octavia_in_the_catalog() {
        let lab = Lab::before_deploying();
        let openstack = |line: &str, undo: &str| {
            cmd("openstack").words(line).run();
            let undo = cmd("openstack").words(undo);
            lab.defer(move || drop(undo.run()));
        };
        openstack("service set --disable octavia", "service set --enable octavia");
        lab.deploy(&[
            "kubernetes.enabled_handlers=vif",
            "kubernetes.pod_security_groups_driver=default",
            "octavia_defaults.endpoint_override=",
            "neutron_defaults.service_subnet=",
            "cni_daemon.node_ports=false",
            "host_port.routes=10.96.0.0/17",
        ]);
        let (range, router, gateway) = ("10.96.0.0/17", env("LAB_ROUTER"), host_port(NODE1));
        let pair = format!("--allowed-address ip-address={range} {}", gateway.id);
        openstack(&format!("port set {pair}"), &format!("port set --no-allowed-address {}", gateway.id));
        let route = format!("--route destination={range},gateway={} {router}", gateway.address);
        openstack(&format!("router add route {route}"), &format!("router remove route {route}"));
        let _proxies = NODES.map(|node| {
            forward(node);
            lab.defer(move || {
                drop(node.script("nft delete table ip kube-proxy; nft delete table ip6 kube-proxy").outcome())
            });
            // The limits of connection tracking are the host's.
            let flags = "--proxy-mode nftables --masquerade-all --conntrack-max-per-core 0 --oom-score-adj 0";
            node.cmd(&format!("kube-proxy {flags} --kubeconfig {}", env("KUBECONFIG"))).spawn()
        });

        let backend = lab.backend("a", NODE2);
        let web = lab.service("web").create();
        for client in
            [Client::inside(&lab.start("client", NODE1)), Client::inside(&backend), Client::on(NODE2)]
        {
            client.reaches(&web.ip, 80, &["a:7001"]);
        }
        assert!(web.record().is_null() && web.object()["metadata"]["finalizers"].is_null());
        workload::sweep().unwrap();
        Client::inside(&backend).reaches(&web.ip, 80, &["a:7001"]);
        assert_eq!(neutron::get("port", &gateway.id)["allowed_address_pairs"][0]["ip_address"], range);
        assert!(
            NODE1.cmd("nft list table inet kuryr").attempt().is_err()
                && kube::is_ready(&kube::get(&NODE1.path()))
        );
    }
}
