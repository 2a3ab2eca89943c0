//! Workers that are set up as OKD's, k3s's and RKE2's are.

use std::fs;

use kuryr_integration::{
    Json,
    annotation::{ATTACHMENTS, NETWORK_STATUS},
    client::Client,
    command::{cmd, kubectl},
    env,
    namespace::Namespace,
    neutron,
    newcomer::{Application, await_nothing_amiss},
    node::{NODE1, NODE2, NODES},
    parse,
    wait::{eventually, such_that},
    workload,
};
use serde_json::json;

use crate::init::{DIR, begin, init};

fn edit(file: &str, change: impl FnOnce(String) -> String) {
    let path = format!("{DIR}/{file}");
    fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
}

fn apply() {
    kubectl("apply -k").arg(DIR).run();
    kubectl("rollout status deployments,daemonsets -n kube-system --timeout 2m").run();
    workload::await_all();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn on_okd_s_paths_and_masters_the_documented_definition_gives_one_interface_behind_multus() {
        begin();
        kubectl("label nodes --all node.openshift.io/os_id=centos").run();
        kubectl("taint nodes --all node-role.kubernetes.io/master:NoSchedule").run();
        let multus = json!({
            "cniVersion": "1.0.0", "name": "multus", "type": "multus", "confDir": "/var/run/multus/cni/net.d", "kubeconfig": env("KUBECONFIG"),
        });
        let move_paths = r#"install -D -m 644 /dev/stdin /etc/kubernetes/cni/net.d/00-multus.conf
            install -D integration/e2e/tests/installing/multus.py /var/lib/cni/bin/multus
            sed -i 's|^cni.bin_dir.*|cni = { bin_dir = "/var/lib/cni/bin", conf_dir = "/etc/kubernetes/cni/net.d" }|' /run/containerd.toml
            . /lab/env; kill "$(<"/log/$(hostname)-containerd.pid")"; await test ! -d "/proc/$(<"/log/$(hostname)-containerd.pid")"
            daemon "$(hostname)-containerd" containerd --config /run/containerd.toml; await ctr version"#;
        NODES.iter().for_each(|node| drop(node.script(move_paths).input(&multus).run()));
        init("").run();
        edit("kustomization.yaml", |text| {
            text.replace("components: [", "components: [components/attachments, ")
        });
        edit("kuryr.conf", |text| text + "[kubernetes]\nmulti_vif_drivers = npwg_multiple_interfaces\n");
        apply();
        Application::start(NODE1, NODE2).works();
        await_nothing_amiss();

        let (namespace, project) = (Namespace::lasting(), env("LAB_TENANT_A"));
        let network = neutron::create("network", json!({"project_id": project}));
        let subnet = json!({"project_id": project, "network_id": network["id"], "cidr": "10.9.0.0/24", "ip_version": 4, "enable_dhcp": false});
        let (subnet, page) = (neutron::create("subnet", subnet), fs::read_to_string("docs/pods.md").unwrap());
        let definition =
            page.split("```").find(|block| block.contains("kind: NetworkAttachmentDefinition")).unwrap();
        let definition = definition.trim_start_matches("yaml").replace("\"ID\"", &subnet["id"].to_string());
        kubectl("apply -f - -n").arg(&namespace.name).input(definition).run();
        let pods = [("a", "storage", NODE1), ("b", "storage@st0", NODE2)]
            .map(|(name, wish, node)| namespace.pod(name).annotated(ATTACHMENTS, wish).on(node).create());
        let [a, b] = pods.each_ref().map(Client::inside);
        let links = |inside: &Client| {
            Vec::from_iter(
                inside
                    .cmd("ip -j link show type veth")
                    .json()
                    .items()
                    .iter()
                    .map(|it| it["ifname"].text().to_owned()),
            )
        };
        let [mut of_a, mut of_b] = [&a, &b].map(links);
        [&mut of_a, &mut of_b].into_iter().for_each(|names| names.sort());
        assert_eq!([of_a, of_b], [["eth0", "net1"], ["eth0", "st0"]]);
        a.reaches(b.link("st0")["addr_info"][0]["local"].text(), 8080, &["b"]);
        pods[0].active_record();
        assert_eq!(parse(&pods[0].annotation(NETWORK_STATUS))[1]["interface"], "net1");
        pods.iter().for_each(|pod| pod.remove());
        eventually("their ports go", || such_that(neutron::pod_ports_beside(&subnet), Vec::is_empty));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn k3s_and_rke2_need_no_address_of_an_api_server_and_tolerate_their_servers_taints() {
        begin();
        init("").run();
        edit("kuryr.conf", |text| text.replace("api_root", "# api_root"));
        let overlay = fs::read_to_string(format!("{DIR}/kustomization.yaml")).unwrap();
        for (component, port, taint) in
            [("k3s", 6444, "CriticalAddonsOnly=true"), ("rke2", 6443, "node-role.kubernetes.io/etcd=true")]
        {
            let relay =
                format!("socat TCP-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr TCP:{}:6443", env("CONTROL"));
            let _relays = NODES.map(|node| node.cmd(&relay).spawn());
            kubectl(&format!("taint nodes --all {taint}:NoExecute")).run();
            edit("kustomization.yaml", |_| {
                overlay.replace("components: [", &format!("components: [components/{component}, "))
            });
            apply();
            let pod = Namespace::lasting().pod("a").on_unattended(NODE1.name).create();
            pod.serves();
            Client::inside(&pod).reaches_api_server();
            cmd(&format!("kubectl taint nodes --all {taint}:NoExecute-")).run();
        }
    }
}
