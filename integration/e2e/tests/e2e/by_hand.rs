//! The install without containers, from the files in `services/shared/config/tests/guides`.

use std::fs;

use kuryr_integration::{
    Json, Lab,
    annotation::ATTACHMENTS,
    client::Client,
    cni::{config, shim},
    command::{Cmd, Process, cmd, kubectl},
    env, kube, neutron,
    node::{NODE1, NODE2, NODES, Node},
    pod::HTTP_PORT,
    pool,
    proxy::serve_keystone_under_identity,
    wait::eventually,
    web,
    workload::{AGENT, IPAM_PORT, LB, POLICY, WATCHER},
};
use serde_json::json;
use tempfile::TempDir;

/// A guide's file, with the lab's IDs and addresses.
fn guide(name: &str) -> String {
    let text = fs::read_to_string(format!("services/shared/config/tests/guides/{name}"))
        .unwrap()
        .replace("{password}", "lab");
    [
        ("192.0.2.1", "CONTROL"),
        ("{id_of_project}", "LAB_PROJECT"),
        ("{pod_subnet_id}", "LAB_POD_SUBNET"),
        ("{pod_security_group_id}", "LAB_POD_SECURITY_GROUP"),
        ("{service_subnet_id}", "LAB_SERVICE_SUBNET"),
        ("{router_id}", "LAB_ROUTER"),
        ("{subnet_pool_id}", "LAB_SUBNET_POOL"),
    ]
    .into_iter()
    .fold(text, |text, (placeholder, variable)| text.replace(placeholder, &env(variable)))
}

/// The lab without its deployed Kuryr, and without idle ports, so that each pod needs the cloud.
struct BareCluster {
    /// The workers see it too.
    files: TempDir,
    lab: Lab,
}

impl BareCluster {
    fn new() -> Self {
        let lab = Lab::exclusive();
        pool::drain(&lab, &NODES);
        for workload in [AGENT, IPAM_PORT, LB, POLICY, WATCHER] {
            workload.stop(&lab);
        }
        Self { files: TempDir::new().unwrap(), lab }
    }

    /// Gives the file's path.
    fn write(&self, name: &str, content: &str) -> String {
        let path = self.files.path().join(name);
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// The path of an administrator's token.
    fn token_file(&self) -> String {
        let namespace = &self.lab.namespace;
        let revoke = kubectl("delete clusterrolebinding").arg(namespace);
        kubectl(&format!("create clusterrolebinding {namespace} --clusterrole cluster-admin --serviceaccount {namespace}:default"))
            .run();
        self.lab.defer(move || drop(revoke.run()));
        self.write("token", &kubectl("create token default -n").arg(namespace).run())
    }

    fn controller(&self, config: &str) -> Process {
        cmd("/data/bin/kuryr-k8s-controller --config-file").arg(self.write("controller.conf", config)).spawn()
    }

    fn daemon(&self, node: Node, config: &str) -> Process {
        let file = self.write(&format!("{}.conf", node.name), config);
        node.cmd(&format!("/data/bin/kuryr-daemon --config-file {file} -d")).spawn()
    }

    /// Replaces what the DaemonSet installed, until the test ends.
    fn install_plugin(&self, node: Node, cni_config: &str) {
        let restore = node.script(
            "mv -f /opt/cni/kuryr-cni /opt/cni/bin/
             mv /etc/cni/*.conflist /etc/cni/net.d/
             rm /etc/cni/net.d/10-kuryr.conf",
        );
        self.lab.defer(move || drop(restore.run()));
        node.write("/etc/cni/net.d/10-kuryr.conf", guide(cni_config));
        node.script(
            "mv /etc/cni/net.d/*.conflist /etc/cni/
             mv /opt/cni/bin/kuryr-cni /opt/cni/
             ln -s /data/bin/kuryr-cni /opt/cni/bin/",
        )
        .run();
    }

    #[track_caller]
    fn runs_pods(&self, round: &str, nodes: &[Node]) {
        eventually(&format!("the controller is ready with {round}"), || {
            web::healthy(&env("CONTROL"), IPAM_PORT.health_port)
        });
        for node in nodes {
            eventually(&format!("the daemon is ready with {round}"), || {
                web::healthy(node.address, AGENT.health_port)
            });
        }
        let pods: Vec<_> =
            nodes.iter().map(|node| self.lab.start(&format!("{round}-{}", node.name), *node)).collect();
        for pod in &pods {
            pod.serves();
        }
        self.lab.delete_pods();
        for pod in &pods {
            pod.await_gone();
        }
    }

    fn serves_a_service(&self) {
        let backend = self.lab.backend("a", NODE1);
        let web = self.lab.service("web").create();
        Client::on(NODE2).reaches(&web.ip, 80, &["a:7001"]);
        web.remove();
        backend.remove();
    }
}

fn install_crds() -> Cmd {
    kubectl("apply -f -").input(cmd("/data/bin/kuryr crds").run())
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_files_of_published_guides_work_and_missing_parts_are_named_with_their_fix() {
        let cluster = BareCluster::new();
        serve_keystone_under_identity();
        let plain_http = kubectl("proxy --port 8080 --accept-hosts .* --address").arg(env("CONTROL")).spawn();
        plain_http.await_log("Starting to serve");
        cluster.install_plugin(NODE1, "10-kuryr-0.3.0.conf");
        cluster.install_plugin(NODE2, "10-kuryr-0.3.1.conf");

        let no_daemon = shim(NODE1, "STATUS", "", &config("kuryr", "1.1.0")).unwrap_err();
        assert!(no_daemon.to_string().contains("kuryr-daemon"), "{no_daemon}");

        cluster.lab.defer(|| drop(install_crds().run()));
        kubectl("label crd kuryrnodes.openstack.org app.kubernetes.io/name-").run();
        kubectl("delete crd kuryrnodes.openstack.org").run();
        cluster.controller(&guide("pods-only.conf")).await_log("kuryr crds");
        install_crds().run();

        let _daemons = NODES.map(|node| cluster.daemon(node, &guide("basic-node.conf")));
        for round in ["pods-only", "basic-controller"] {
            let _controller = cluster.controller(&guide(&format!("{round}.conf")));
            cluster.runs_pods(round, &NODES);
            if round == "basic-controller" {
                cluster.serves_a_service();
            }
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_client_certificate_a_token_or_a_kubeconfig_gives_access_to_kubernetes() {
        let cluster = BareCluster::new();
        let token = cluster.token_file();
        let [certificate, key] = kube::admin_identity();
        let (certificate, key) =
            (cluster.write("client.crt", &certificate), cluster.write("client.key", &key));

        for (round, options) in [
            (
                "certificate",
                format!("token_file =\nssl_client_crt_file = {certificate}\nssl_client_key_file = {key}"),
            ),
            ("token", format!("token_file = {token}")),
            ("kubeconfig", format!("kubeconfig = {}", env("KUBECONFIG"))),
        ] {
            let authority = if round == "kubeconfig" { "" } else { kube::CA_FILE };
            let access = format!(
                "\n[kubernetes]\napi_root = {}\nssl_ca_crt_file = {authority}\n{options}\n",
                kube::root()
            );
            let _controller = cluster.controller(&(guide("pods-only.conf") + &access));
            let _daemon = cluster.daemon(NODE1, &(guide("basic-node.conf") + &access));
            cluster.runs_pods(round, &[NODE1]);

            let to_the_watcher = NODE1.cmd("ss -Htn state established dport = :9650").run();
            assert_eq!(!to_the_watcher.is_empty(), round == "token", "with a {round}: {to_the_watcher:?}");
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_tenants_guide_gives_two_projects_their_networks_a_policy_and_a_second_port() {
        let cluster = BareCluster::new();
        let lab = &cluster.lab;
        serve_keystone_under_identity();
        kubectl("apply -f deploy/kustomize/components/attachments/crd.yaml").run();
        let access = format!(
            "\n[kubernetes]\napi_root = {}\nssl_ca_crt_file = {}\ntoken_file = {}\n",
            kube::root(),
            kube::CA_FILE,
            cluster.token_file()
        );
        let _controller =
            cluster.controller(&(guide("basic-controller.conf") + &access + &guide("tenants.conf")));
        let _daemons = NODES.map(|node| cluster.daemon(node, &(guide("basic-node.conf") + &access)));

        let [a, b] = lab.tenants();
        let (shop, bank, storage) = (a.namespace(), b.namespace(), a.subnet("10.201.4"));
        shop.define_attachment("storage", storage["id"].as_str());
        NODE2.plug_vm(lab, "e2e-storage", storage["network_id"].text(), "10.201.4.9");
        let server = shop.pod("server").on(NODE1).annotated(ATTACHMENTS, "storage").create();
        let (neighbour, stranger) = (shop.start("neighbour", NODE2), bank.start("stranger", NODE2));

        for (tenant, namespace, pod) in [(&a, &shop, &server), (&b, &bank, &stranger)] {
            namespace.first_network().hosts(pod);
            tenant.owns(&namespace.made("network")[0]);
            for port in pod.held_ports() {
                tenant.owns(&neutron::get("port", &port.id));
            }
        }
        // The storage network has no router, so only the second port can carry this.
        server.pings("10.201.4.9");
        stranger.reaches(&server);

        let policy = shop.enforce(
            "own-namespace",
            json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}]}]}),
        );
        Client::inside(&stranger).await_shut_out(&server.ip(), HTTP_PORT);
        neighbour.reaches(&server);
        server.reaches(&stranger);
        policy.groups().iter().for_each(|group| a.owns(group));

        // While this controller runs, since the deployed one looks after no networks.
        shop.delete();
        bank.delete();
        shop.await_removed_whole();
        bank.await_removed_whole();
    }
}
