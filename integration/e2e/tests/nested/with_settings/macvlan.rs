//! Pods as allowed address pairs of their VM's port.

use std::collections::BTreeMap;

use kuryr_integration::{
    Lab, NEUTRON_PORT,
    client::Client,
    cni::Sandbox,
    command::{Process, cmd},
    env, kube, neutron,
    node::{NODE2, NODE3, await_forwarding},
    pod::{HTTP_PORT, Pod},
    pool,
    vm::{MOST_PAIRS, Parent},
    wait::{eventually, such_that, within},
};
use serde_json::{Value, json};

use crate::SLOW;

/// Offers a port of the control host over TLS, under the cluster's private CA.
fn behind_tls(port: u16, tls_port: u16) -> Process {
    let (control, files) = (env("CONTROL"), "/etc/kubernetes/pki/apiserver");
    let listen = format!(
        "OPENSSL-LISTEN:{tls_port},bind={control},fork,reuseaddr,verify=0,cert={files}.crt,key={files}.key"
    );
    cmd(&format!("socat {listen} TCP:{control}:{port}")).spawn()
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_labelled_node_refuses_pods_while_policy_is_on() {
        let lab = Lab::exclusive();
        NODE3.use_driver(&lab, "nested-macvlan");
        let pod = lab.start("unfiltered", NODE3);

        pod.is_held_back(&["KuryrNotAllowed"], "nested-macvlan");
        assert!(pod.held_ports().is_empty(), "{:?}", pod.held_ports());
        let forwarding = await_forwarding(NODE3.name, 1).remove(0);
        assert_eq!(Vec::from_iter(Parent::of(NODE3).pairs().into_keys()), [forwarding]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn pods_probes_and_a_service_work_behind_a_private_ca_and_only_held_ports_use_pairs() {
        let _doors = [behind_tls(5000, 15443), behind_tls(NEUTRON_PORT, 19443)];
        let lab = Lab::before_deploying();
        // The nodes' own subnet, where a MACVLAN link and its parent would not hear each other.
        let (parent, subnet, control) = (Parent::of(NODE3), env("LAB_NODE_SUBNET"), env("CONTROL"));
        let subnet_id = subnet.clone();
        let unpaired = parent.clone();
        lab.defer_past_namespaces(move || {
            within(SLOW, "the pool is gone", || {
                such_that(pool::all_ports(), |all| !all.iter().any(|port| port.is_on(&subnet_id)))
            });
            unpaired.set_pairs(&BTreeMap::from_iter(
                unpaired.pairs().into_iter().filter(|it| !it.1.starts_with("02:")),
            ));
        });
        lab.defer_standard_deployment();
        // Others' entries leave room for two.
        let pair = |n| (format!("10.250.0.{}", 220 + n), format!("02:00:00:00:00:0{n}"));
        let foreign: BTreeMap<_, _> = (0..MOST_PAIRS - 2).map(pair).collect();
        lab.deploy(&[
            "kubernetes.pod_vif_driver=nested-macvlan",
            "kubernetes.pod_subnets_driver=default",
            "kubernetes.pod_security_groups_driver=default",
            &format!("neutron_defaults.pod_subnet={subnet}"),
            &format!("neutron.auth_url=https://{control}:15443/v3"),
            &format!("neutron.endpoint_override=https://{control}:19443"),
            "neutron.cafile=/var/run/secrets/kubernetes.io/serviceaccount/ca.crt",
        ]);
        eventually("without policy, the forwarding address goes", || {
            such_that(parent.pairs(), BTreeMap::is_empty)
        });
        parent.set_pairs(&foreign);
        let has_pairs_for = |pods: &[&Pod]| {
            let mut wanted = foreign.clone();
            wanted.extend(pods.iter().map(|pod| pod.port()).map(|port| (port.ip().to_owned(), port.mac)));
            eventually("the VM's port has just the wanted pairs", || {
                such_that(parent.pairs(), |pairs| *pairs == wanted)
            });
        };
        pool::await_pool_on(NODE3, &subnet);
        has_pairs_for(&[]);

        let web = lab.service("web").create();
        let probe = json!({"httpGet": {"port": HTTP_PORT}, "periodSeconds": 2, "timeoutSeconds": 5});
        let server = lab.pod("a").on(NODE3).backend().with_container("readinessProbe", probe).create();
        let client = lab.start("client", NODE3);
        for pod in [&server, &client] {
            pod.serves();
            let port = pod.port();
            assert_eq!(port.binding.kind, "Macvlan");
            assert_eq!(neutron::get("port", &port.id)["admin_state_up"], false);
        }
        has_pairs_for(&[&server, &client]);
        eventually("kubelet's probe succeeds", || such_that(server.object(), kube::is_ready));
        // As systemd-networkd does to routes that are not its own. Three probes take 30 seconds by default.
        NODE3.cmd("ip route delete").arg(server.ip()).run();
        within(20, "the route is back", || NODE3.fetch(&server.ip(), HTTP_PORT));
        client.reaches(&server);
        client.pings(NODE3.address);
        // The userspace datapath loses a balanced connection between two addresses of one port.
        for from in [Client::on(NODE2), Client::inside(&server)] {
            from.reaches(&web.ip, 80, &["a:7001"]);
        }
        Client::inside(&client).reaches_api_server();

        let third = lab.pod("third").on(NODE3).without_sandbox().create();
        third.is_held_back(&["KuryrPortUpdateFailed"], "pair");
        client.serves();
        client.remove();
        within(SLOW, "the waiting pod gets the free pair", || such_that(third.port(), |port| port.active));
        has_pairs_for(&[&server, &third]);

        let sandbox = Sandbox::new(&third);
        let result = sandbox.add_and_check_twice();
        NODE2.reaches(third.port().ip(), &sandbox.id);
        sandbox.delete_twice(&result);
        assert_eq!(sandbox.eth0(), Value::Null);
        lab.delete_pods();
        has_pairs_for(&[]);
    }
}
