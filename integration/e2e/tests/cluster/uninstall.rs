//! Kuryr is deleted by mistake, removed on purpose, and installed for the first time.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::{Cmd, cmd, kubectl},
    env, kube, neutron,
    node::{NODE1, NODE2, NODES},
    octavia,
    pod::HTTP_PORT,
    wait::{check, eventually, such_that},
    workload::{self, WORKLOADS},
};
use serde_json::json;

use crate::{
    boot::{assert_bootstrapped, taint_as_new},
    machine::{OVERLAY, admit_only, host_port},
};

fn apply() {
    kubectl("apply -k").arg(OVERLAY).run();
}

fn delete_manifests() {
    let refusal = kubectl("delete -k").arg(OVERLAY).attempt().unwrap_err();
    assert!(refusal.contains("kuryr uninstall"), "{refusal}");
    eventually("Kuryr's pods are gone", || check(WORKLOADS.iter().all(|it| it.pods().is_empty()), "some"));
}

fn uninstall(words: &str) -> String {
    format!("/data/bin/kuryr uninstall {words} --config-file {OVERLAY}/kuryr.conf")
}

fn uninstall_cluster(flags: &str) -> Cmd {
    cmd(&uninstall(&format!("cluster {flags} --config-file {OVERLAY}/credentials.conf")))
}

/// The IDs of all that the cloud has, and that bears the cluster's mark or not.
fn in_cloud(marked: bool) -> Vec<String> {
    let kinds = ["port", "network", "subnet", "router", "security_group", "floatingip"];
    let all = kinds.into_iter().flat_map(|kind| neutron::list(kind, "")).chain(octavia::balancers(""));
    let mark = format!("cluster={}", kube::cluster_id());
    all.filter(|it| it["description"].text().contains(&mark) == marked)
        .map(|it| it["id"].text().into())
        .collect()
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn deleting_the_manifests_twice_disconnects_nothing_and_applying_them_recovers() {
        let lab = Lab::exclusive();
        let (server, web) = (lab.backend("a", NODE1), lab.service("web").create());
        let client = Client::inside(&lab.start("client", NODE1));
        client.reaches(&web.ip, 80, &["a:7001"]);
        let (port, balancer) = (server.port().id, web.converges(&["TCP:80 a:7001"]).ids());
        let connections = [&client, &Client::on(NODE1)].map(|client| client.keep_connecting(&web.ip, 80));

        lab.defer(apply);
        delete_manifests();
        delete_manifests();
        apply();
        workload::await_all();
        let (lost, overflows) =
            (connections.iter().map(|each| each.lost()).sum::<usize>(), server.overflows());
        println!("{lost} connections were lost, and the server turned {overflows} away");
        assert!(lost <= overflows);
        assert_eq!((server.port().id, web.converges(&["TCP:80 a:7001"]).ids()), (port, balancer));
        lab.backend("b", NODE2);
        client.reaches(&web.ip, 80, &["a:7001", "b:7001"]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn uninstalling_leaves_nothing_of_ours_and_a_first_installation_follows_on_tainted_nodes() {
        let lab = Lab::exclusive();
        let old = lab.add_namespace(&[]);
        let pod = old.pod("a").on(NODE1).backend().create();
        let web = lab.service("web").within(&old).public().create();
        admit_only(&old, &[]).group_id();
        Client::on(NODE2).await_shut_out(&pod.ip(), HTTP_PORT);
        web.await_published();
        pod.active_record();
        let ours = host_port(NODE1).id;
        let strangers = [
            neutron::port(&lab, &env("LAB_POD_NET")),
            neutron::provide(&lab, "port", neutron::marked_port("another", "node1")),
            neutron::floating_ip(&lab, "kuryr_lb cluster=another service=u"),
        ];

        let running = uninstall_cluster("--yes").attempt().unwrap_err();
        assert!(running.contains("still runs"), "{running}");
        let running = NODE1.cmd(&uninstall("node --yes")).attempt().unwrap_err();
        assert!(running.contains("another agent"), "{running}");
        lab.defer(apply);
        delete_manifests();
        let (before, listing) = (in_cloud(true), uninstall_cluster("").run());
        assert!(listing.contains(&format!("would remove the port {ours}")), "{listing}");
        assert_eq!(in_cloud(true), before);
        let inside = Client::inside(&pod);
        assert_eq!(inside.programs(), ["eth0 ingress", "eth0 egress"]);

        // Each twice, as after a failure.
        for _ in 0..2 {
            uninstall_cluster("--yes").run();
            NODES.iter().for_each(|node| drop(node.cmd(&uninstall("node --yes")).run()));
        }
        assert_eq!(inside.programs(), [""; 0]);
        kubectl("delete --ignore-not-found -k").arg(OVERLAY).run();
        assert_eq!(in_cloud(true), [""; 0]);
        let others = in_cloud(false);
        assert!(strangers.iter().all(|it| others.iter().any(|id| it["id"] == *id)), "{strangers:?}");
        let on_services = neutron::ports(&format!("fixed_ips=subnet_id={}", env("LAB_SERVICE_SUBNET")));
        such_that(on_services, |ports| {
            ports.iter().all(|port| port["device_owner"].text().starts_with("network:"))
        })
        .unwrap();
        assert_eq!((web.published(), &pod.object()["metadata"]["finalizers"]), (None, &json!(null)));
        for node in NODES {
            let traces = node.script(
            "ip -o link; ovs-vsctl list-ports br-int; nft list tables; sed -n '/ bpf /p' /proc/mounts
             ls /opt/cni/bin /etc/cni/net.d; find /var/lib/kuryr /run/kuryr/agent -mindepth 1 -printf 'kuryr %p\n' 2>/dev/null || :",
        );
            such_that(traces.run(), |traces| !traces.contains("kuryr") && !traces.contains("tap")).unwrap();
        }
        let left = kubectl("get crds,validatingadmissionpolicies,namespaces -o name").run();
        assert!(!left.contains("kuryr"), "{left}");
        // With no plugin, a runtime cannot finish a sandbox, so this is what an operator would do too.
        pod.force_delete();
        old.delete();
        old.await_gone();

        taint_as_new(&lab);
        apply();
        assert_bootstrapped(&lab);
    }
}
