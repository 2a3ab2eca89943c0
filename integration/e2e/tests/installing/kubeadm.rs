//! The README's commands, in a cluster that kubeadm has made.

use kuryr_integration::{
    Json,
    client::Client,
    command::{cmd, kubectl},
    newcomer::{Application, await_nothing_amiss, kuryr},
    node::{NODE1, NODE2, NODES},
    wait::{eventually, such_that},
};
use serde_json::json;

fn install_and_use(flags: &str) {
    cmd("/lab/deploy kubeadm").words(flags).run();
    kubectl("rollout status deployment/coredns -n kube-system --timeout 2m").run();
    let application = Application::start(NODE2, NODE1);
    application.works();
    let name = format!("web.{}", application.namespace.name);
    for pod in &application.pods[1..] {
        eventually("a pod calls a Service by its name", || {
            such_that(pod.exec("wget -qO- -T 3").arg(&name).attempt()?, |page| page == "a:7001")
        });
    }
    let (outside, port) = (Client::outside(), application.service.node_port(0));
    let public = application.namespace.service("public").public().create().await_published();
    let ways = [(NODE1.address, port), (NODE2.address, port), (&*public, 80)];
    ways.iter().for_each(|(ip, port)| outside.reaches(ip, *port, &["a:7001"]));
    application.isolate();
    application.is_isolated();
    ways.iter().for_each(|(ip, port)| outside.await_shut_out(ip, *port));
    let way = kuryr(&format!("explain 203.0.113.9 {} {port}", NODE1.address)).run();
    assert!(way.contains("the forwarding address of node1") && way.contains("Stopped by ingress"), "{way}");
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn with_kube_proxy_left_in_all_works_and_doctor_names_only_that() {
        install_and_use("");
        kubectl("rollout status daemonset/kube-proxy -n kube-system --timeout 1m").run();
        for node in NODES {
            eventually("kube-proxy has written its rules", || {
                such_that(node.cmd("iptables-save -t nat").attempt()?, |it| it.contains("web"))
            });
        }
        let (_, findings) = kuryr("doctor").findings();
        let amiss = findings.iter().filter(|it| it["result"] != "Success");
        assert_eq!(
            Vec::from_iter(amiss.map(|it| (it["check"].text(), &it["items"]))),
            [("kube-proxy", &json!(["node1", "node2"]))]
        );
    }

    #[test]
    #[ignore = "needs the lab"]
    fn with_kube_proxy_skipped_all_works() {
        install_and_use("--skip-phases=addon/kube-proxy");
        await_nothing_amiss();
    }
}
