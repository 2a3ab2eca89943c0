//! `kuryr init`, and `kuryr purge`, which undoes it.

use std::{fs, path::Path};

use kuryr_integration::{
    Json,
    client::Client,
    command::{Cmd, cmd, kubectl},
    doctor::Findings,
    env, kube,
    namespace::Namespace,
    neutron,
    newcomer::{await_nothing_amiss, kuryr},
    node::{NODE1, NODE2, NODES},
    octavia,
    service::Service,
    wait::{eventually, such_that, within},
    workload::{self, WORKLOADS},
};
use serde_json::json;

use crate::SLOW;

pub const DIR: &str = "/data/mine";
fn in_project() -> Vec<String> {
    let query = format!("project_id={}", env("LAB_TENANT_A"));
    let kinds = ["port", "network", "subnet", "subnetpool", "router", "security_group", "floatingip"];
    let all =
        kinds.into_iter().flat_map(|kind| neutron::list(kind, &query)).chain(octavia::balancers(&query));
    // Neutron makes that group by itself.
    all.filter(|it| it["name"] != "default").map(|it| format!("{} {}", it["id"], it["name"])).collect()
}

/// Leaves the workers with no ports, and the account with a project that has nothing.
pub fn begin() {
    cmd("/lab/leave-cloud").run();
    cmd("/lab/empty-project").run();
    // As on any node that has passed kubeadm's checks.
    NODES.iter().for_each(|node| drop(node.cmd("sysctl -w net.ipv4.ip_forward=1").run()));
}

pub fn init(flags: &str) -> Cmd {
    kuryr(&format!("init --dir {DIR} --image {} {flags}", cmd("/lab/import").run()))
}

fn install(flags: &str) {
    println!("{}", init(flags).run());
    kubectl("apply -k").arg(DIR).run();
    workload::await_all();
    kubectl("wait nodes --all --for condition=Ready --timeout 2m").run();
}

/// Gives its cluster IP.
fn start_coredns(namespace: &Namespace) -> String {
    let name = &namespace.name;
    kubectl(
        "create clusterrole dns --verb list,watch --resource services,namespaces,endpoints,endpointslices",
    )
    .run();
    kubectl(&format!("create clusterrolebinding dns --clusterrole dns --serviceaccount {name}:default"))
        .run();
    let script = "printf '.:53 {\\n kubernetes cluster.local\\n}\\n' >/tmp/Corefile; exec /coredns -conf /tmp/Corefile";
    let pod = namespace.pod("coredns").labelled("app", "dns").on(NODE2);
    pod.with("automountServiceAccountToken", json!(true))
        .with("volumes", json!([{"name": "program", "hostPath": {"path": "/opt/k8s/bin/coredns"}}]))
        .with_container("volumeMounts", json!([{"name": "program", "mountPath": "/coredns"}]))
        .with_container("command", json!(["sh", "-c", script]))
        .create();
    let ports = json!([{"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "tcp", "port": 53}]);
    namespace.service("dns").with("selector", json!({"app": "dns"})).with("ports", ports).create().ip
}

#[test]
#[ignore = "needs the lab"]
fn three_commands_lead_from_an_empty_project_to_a_pod_and_purge_empties_it_without_the_cluster() {
    begin();
    let outcomes = |flags| {
        let (_, steps) = init(flags).findings();
        Vec::from_iter(
            steps
                .iter()
                .filter(|it| it["kind"] != "file" && it["kind"] != "quota")
                .map(|it| it["outcome"].text().to_owned()),
        )
    };
    such_that(outcomes("--dry-run"), |all| all.len() > 5 && all.iter().all(|it| it == "would be created"))
        .unwrap();
    assert!(in_project().is_empty() && !Path::new(DIR).exists());

    println!("{}", init("").run());
    kubectl("apply -k").arg(DIR).run();
    kubectl("run first --image lab.test/busybox:1 --command -- sleep inf").run();
    kubectl("wait pod first --for condition=Ready --timeout 4m").run();

    such_that(outcomes(""), |all| all.iter().all(|it| it == "found")).unwrap();
    let login = fs::read_to_string(format!("{DIR}/secret/clouds.yaml")).unwrap();
    assert!(!login.contains("not-for-the-cluster") && !login.contains("\"lab\""), "a password was written");
    let quota = cmd("openstack quota show --network -f value").arg(env("LAB_TENANT_A")).run();
    assert!(!quota.lines().any(|line| line.replace('-', "_") == "security_groups 10"), "{quota}");
    workload::await_all();
    let namespace = Namespace::lasting();
    let (server, web) =
        (namespace.pod("a").on(NODE1).backend().create(), namespace.service("web").public().create());
    server.serves();
    Client::on(NODE2).reaches(&web.ip, 80, &["a:7001"]);
    Client::outside().reaches(&web.await_published(), 80, &["a:7001"]);
    Client::inside(&server).reaches_api_server();
    await_nothing_amiss();
    assert_eq!(Service::api_server().balancers().len(), 1, "under OVN, VMs can call every cluster IP");

    let refusal = kuryr("purge --yes").attempt().unwrap_err();
    assert!(refusal.contains("still runs"), "{refusal}");
    kubectl("delete deployments,daemonsets -n kube-system --all").run();
    within(SLOW, "Kuryr's pods are gone", || {
        such_that(WORKLOADS.map(|it| it.pods().len()), |all| *all == [0; 5])
    });
    let (id, before) = (kube::cluster_id(), in_project());
    let purge = |flags: &str| kuryr("purge --cloud empty --kubeconfig /nowhere").words(flags);
    assert!(purge("").attempt().unwrap_err().contains(&id));
    let listed = purge("--cluster-id").arg(&id).run();
    assert!(listed.contains(&server.port().id) && listed.contains("application credential"), "{listed}");
    assert!(purge("--yes --cluster-id").arg(&id).attempt().unwrap_err().contains("--even-active"));
    assert_eq!(in_project(), before);

    // A VM's subnet is on our router.
    let project = env("LAB_TENANT_A");
    cmd(&format!("openstack network create --project {project} vms")).run();
    let subnet = cmd(&format!("openstack subnet create --project {project} --network vms --subnet-range 172.30.0.0/24 -f value -c id vms")).run();
    let router = || neutron::list("router", &format!("project_id={project}")).remove(0);
    let id_of_router = router()["id"].text().to_owned();
    cmd(&format!("openstack router add subnet {id_of_router} vms")).run();
    let left = purge("--yes --even-active --cluster-id").arg(&id).attempt().unwrap_err();
    assert!(left.contains(subnet.trim()) && router()["external_gateway_info"].is_object(), "{left}");
    cmd(&format!("openstack router remove subnet {id_of_router} vms")).run();
    cmd("openstack network delete vms").run();
    purge("--yes --cluster-id").arg(&id).run();
    assert!(purge("--cluster-id").arg(&id).run().contains("Nothing bears the mark"));
    assert_eq!(in_project(), [""; 0]);
    assert_eq!(neutron::get("subnet", &env("LAB_POD_SUBNET"))["name"], "pods");
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_cloud_without_octavia_gets_dns_node_ports_policy_and_every_range_of_cluster_ips() {
        begin();
        cmd("openstack service set --disable octavia").run();
        // By name, it comes before the main one.
        let extra = json!({"metadata": {"name": "extra"}, "spec": {"cidrs": ["10.64.0.0/24"]}});
        kube::create("/apis/networking.k8s.io/v1/servicecidrs", &extra);
        install("");
        let written = fs::read_to_string(format!("{DIR}/kuryr.conf")).unwrap();
        assert!(written.contains("routes = 10.96.0.0/17,10.64.0.0/24\n"), "{written}");

        let (system, apps) = (Namespace::lasting(), Namespace::lasting());
        let (dns, server) = (start_coredns(&system), apps.pod("a").on(NODE1).backend().create());
        let web = apps
            .service("web")
            .with("type", json!("NodePort"))
            .with("clusterIP", json!("10.64.0.80"))
            .create();
        let client = Client::inside(&system.start("client", NODE2));
        let (api, name) = (Service::api_server().ip, "kubernetes.default.svc.cluster.local");
        eventually("the API server's name resolves", || {
            let answers =
                client.cmd(&format!("python3 integration/e2e/tests/cluster/resolve.py once {dns} {name}"));
            such_that(answers.attempt()?, |answers| *answers == format!("udp {api}\ntcp {api}"))
        });
        for client in [&client, &Client::inside(&server), &Client::on(NODE2)] {
            client.reaches_api_server();
            client.reaches(&web.ip, 80, &["a:7001"]);
        }
        let port = web.node_port(0);
        for node in NODES {
            Client::outside().reaches(node.address, port, &["a:7001"]);
        }
        await_nothing_amiss();

        apps.enforce("closed", json!({"podSelector": {}}));
        client.await_shut_out(&web.ip, 80);
        NODES.into_iter().for_each(|node| Client::outside().await_shut_out(node.address, port));
        assert!(web.record().is_null() && web.object()["metadata"]["finalizers"].is_null());

        apps.service("public").public().create();
        let (code, findings) = kuryr("doctor").findings();
        let warned = findings.iter().find(|it| it["result"] != "Success").expect("a warning");
        assert_eq!((code, &warned["items"]), (1, &json!([format!("{}/public", apps.name)])));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn init_takes_the_nodes_own_router_and_mtu_and_opens_its_group_whatever_the_cloud_s_template() {
        begin();
        let make = |kind, mut fields: serde_json::Value| {
            fields["project_id"] = json!(env("LAB_TENANT_A"));
            neutron::create(kind, fields)["id"].text().to_owned()
        };
        let join = |router: &str, body| {
            cmd(&format!("/lab/api network /v2.0/routers/{router}/add_router_interface -X PUT -d"))
                .arg(body)
                .run()
        };
        // Two clusters whose nodes have the same addresses. Each subnet is on a second router too.
        let [_, (subnet, router)] = ["theirs", "ours"].map(|name| {
            let network = make("network", json!({"mtu": 1300}));
            let subnet = make("subnet", json!({"network_id": network, "cidr": "192.168.77.0/24", "ip_version": 4, "enable_dhcp": false}));
            for node in NODES {

                make("port", json!({"network_id": network, "fixed_ips": [{"ip_address": node.address}]}));
            }
            let [router, second] = [(); 2].map(|()| make("router", json!({"name": name})));
            join(&router, json!({"subnet_id": subnet}));
            join(&second, json!({"port_id": make("port", json!({"network_id": network}))}));
            (subnet, router)
        });
        let template = "/lab/api network /v2.0/default-security-group-rules";
        for rule in
            cmd(&format!("{template}?direction=egress")).json()["default_security_group_rules"].items()
        {
            cmd(&format!("{template}/{} -X DELETE", rule["id"].text())).run();
        }
        let before = in_project();
        assert!(init("").attempt().unwrap_err().contains("--node-subnet"));
        assert_eq!(in_project(), before);

        let said = such_that(init(&format!("--flat --node-subnet {subnet}")).outcome(), |it| it.success)
            .unwrap()
            .stderr;
        assert!(said.contains("has no trunk") && said.contains("nested-macvlan"), "{said}");
        let own = |kind| neutron::list(kind, "name=kuryr-pods").remove(0);
        let network = own("network");
        assert_eq!(network["mtu"], 1300);
        assert_eq!(
            neutron::ports(&format!("network_id={}&device_id={router}", network["id"].text())).len(),
            1
        );
        let rules = own("security_group")["security_group_rules"].take();
        let mut directions = Vec::from_iter(rules.items().iter().map(|it| it["direction"].text()));
        directions.sort();
        assert_eq!(directions, ["egress", "ingress"]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn under_amphora_only_a_load_balancer_service_costs_a_vm() {
        begin();
        cmd("/lab/amphora").run();
        install("--provider amphora");
        let namespace = Namespace::lasting();
        namespace.pod("a").on(NODE1).backend().create();
        let client = Client::inside(&namespace.start("client", NODE2));
        let (inner, public) =
            (namespace.service("inner").create(), namespace.service("public").public().create());
        client.reaches(&inner.ip, 80, &["a:7001"]);
        client.reaches_api_server();
        Client::outside().reaches(&public.await_published(), 80, &["a:7001"]);
        await_nothing_amiss();

        let balancers = octavia::balancers(&format!("project_id={}", env("LAB_TENANT_A")));
        let made = Vec::from_iter(balancers.iter().map(|it| (it["name"].text(), it["provider"].text())));
        assert_eq!(made, [(&*public.key(), "amphora")]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn init_and_doctor_report_a_kube_proxy_beside_policy_whether_or_not_it_is_a_pod() {
        begin();
        let warning = || such_that(init("").outcome(), |it| it.success).unwrap().stderr;
        let verdict = |settings: &str| {
            fs::write("/data/more.conf", format!("[neutron]\ncloud = empty\n{settings}")).unwrap();
            let (_, findings) =
                kuryr(&format!("doctor --config-file {DIR}/kuryr.conf --config-file /data/more.conf"))
                    .findings();
            let finding = findings.iter().find(|it| it["check"] == "kube-proxy").expect("the check");
            (finding["result"].text().to_owned(), finding["items"].clone())
        };
        assert!(!warning().contains("kube-proxy") && verdict("").0 == "Success");

        // The limits of connection tracking are the host's.
        let flags = "--proxy-mode nftables --conntrack-max-per-core 0 --oom-score-adj 0";
        let process = NODE2.cmd(&format!("kube-proxy {flags} --kubeconfig {}", env("KUBECONFIG"))).spawn();
        eventually("init names the fix", || {
            such_that(warning(), |it| it.contains("delete daemonset kube-proxy"))
        });
        assert_eq!(verdict(""), ("Warning".into(), json!([NODE2.name])));
        assert_eq!(verdict("[cni_daemon]\nnode_ports = false").0, "Failure");
        assert_eq!(verdict("[kubernetes]\npod_security_groups_driver = default").0, "Success");

        drop(process);
        Namespace::lasting()
            .pod("kube-proxy")
            .labelled("k8s-app", "kube-proxy")
            .host_network()
            .on(NODE1)
            .create();
        assert_eq!(verdict(""), ("Warning".into(), json!([NODE1.name])));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn init_and_doctor_name_a_link_local_resolver_and_another_pod_network() {
        begin();
        NODE2.script("echo 'clusterDNS: [169.254.25.10]' >>/run/kubelet.yaml").run();
        NODE2.restart_kubelet();
        let other = json!({"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "ptp"}]});
        NODE1.write("/etc/cni/net.d/05-other.conflist", other);
        kubectl("wait node node1 --for condition=Ready --timeout 1m").run();
        eventually("init names both", || {
            such_that(init("").outcome(), |it| {
                it.stderr.contains("node2: 169.254.25.10") && it.stderr.contains("a pod network already")
            })
        });

        install("");
        kube::await_event(
            "node1",
            "involvedObject.kind=Node,involvedObject.name=node1",
            &["KuryrNotCalled"],
            "05-other.conflist",
        );
        let findings = || Findings(kuryr("doctor").findings().1);
        assert_eq!(
            findings().find("DNS", "Failure", "link-local").unwrap()["items"],
            json!(["node2: 169.254.25.10"])
        );
        findings().find("agents", "Failure", "05-other.conflist").unwrap();
        NODE1.write(
            "/etc/cni/net.d/00-multus.conf",
            json!({"cniVersion": "1.0.0", "name": "multus", "type": "multus-shim"}),
        );
        eventually("Multus may come first", || findings().find("agents", "Success", "").map(drop));
    }
}
