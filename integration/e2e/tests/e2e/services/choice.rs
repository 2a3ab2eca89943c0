//! Which Services get a load balancer.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::cmd,
    env, kube,
    node::{NODE1, NODE2},
    octavia,
    service::{self, Service},
    wait::{eventually, such_that},
    workload::{self, WORKLOADS, Workload},
};
use serde_json::{Value, json};

const NEEDED: &str = "lb.load_balancers=needed";
const WHOLE: [&str; 1] = ["TCP:80 a:7001"];
const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

/// The standard settings, and with them the API server's load balancer, come back when the test ends.
fn lab_to_redeploy() -> Lab {
    let lab = Lab::before_deploying();
    lab.defer(|| drop(service::await_lb("ovn")));
    lab.defer_standard_deployment();
    lab
}

#[test]
#[ignore = "needs the lab"]
fn a_vm_reaches_a_cluster_ip_unless_an_annotation_or_another_proxy_declines_the_load_balancer() {
    let lab = Lab::shared();
    lab.backend("a", NODE1);
    let web = lab.service("web").annotated("load-balancer", "perhaps").create();
    let declined = lab.service("declined").annotated("load-balancer", "false").create();
    let vm = Client::vm(&lab);

    vm.reaches(&web.ip, 80, &["a:7001"]);
    web.warns("KuryrInvalidAnnotation", &["openstack.org/kuryr-load-balancer", "perhaps"]);
    declined.await_no_balancer();
    vm.fetch(&declined.ip, 80).unwrap_err();
    Client::on(NODE2).reaches(&declined.ip, 80, &["a:7001"]);

    web.change_metadata(json!({"labels": {PROXY_NAME: "other"}}));
    web.await_no_balancer();
    web.change_metadata(json!({"labels": {PROXY_NAME: null}}));
    vm.reaches(&web.ip, 80, &["a:7001"]);
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn with_load_balancers_where_needed_a_cluster_ip_costs_no_call_and_no_amphora() {
        let lab = lab_to_redeploy();
        cmd("/lab/amphora").run();
        lab.deploy(&[NEEDED, "kubernetes.endpoints_driver_octavia_provider=amphora"]);
        Service::api_server().await_no_balancer();
        let amphorae = || NODE1.cmd("ip netns").run().matches("amphora-").count();
        let (before, client) = (amphorae(), Client::inside(&lab.start("client", NODE2)));
        lab.backend("a", NODE1);
        service::sweep().unwrap();
        let calls = lab.octavia().record();

        let web = lab.service("web").create();
        let node_port = lab.service("node-port").with("type", json!("NodePort")).create();
        for service in [&web, &node_port] {
            client.reaches(&service.ip, 80, &["a:7001"]);
            service.await_no_balancer();
        }
        client.reaches_api_server();
        // The sweep lists, whatever Services there are.
        let is_about =
            |it: &Service| calls().iter().any(|call| call.mentions(&it.ip) || call.mentions(&it.uid));
        service::sweep().unwrap();
        assert!(!is_about(&web) && !is_about(&node_port), "{:?}", calls());
        assert_eq!(amphorae(), before);

        web.change(json!({"type": "LoadBalancer"}));
        Client::outside().reaches(&web.await_published(), 80, &["a:7001"]);
        assert_eq!(amphorae(), before + 1);

        web.change(json!({"type": "ClusterIP"}));
        node_port.change_metadata(json!({"annotations": {"openstack.org/kuryr-load-balancer": "true"}}));
        web.await_no_balancer();
        Client::vm(&lab).reaches(&node_port.ip, 80, &["a:7001"]);
        assert_eq!((amphorae(), web.published()), (before + 1, None));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn without_octavia_all_is_ready_and_a_load_balancer_service_is_told_why_it_has_no_address() {
        let lab = lab_to_redeploy();
        lab.deploy(&[NEEDED]);
        Service::api_server().await_no_balancer();
        lab.defer(|| drop(cmd("openstack service set octavia --enable").run()));
        cmd("openstack service set octavia --disable").run();
        lab.backend("a", NODE1);

        for (name, setting, cause) in [
            ("first", "kubernetes.pod_security_groups_driver=default", "catalog has no Octavia"),
            ("second", "neutron_defaults.service_subnet=", "service_subnet"),
        ] {
            lab.deploy(&[NEEDED, "octavia_defaults.endpoint_override=", setting]);
            let processes = WORKLOADS.map(Workload::containers);
            let web = lab.service(name).public().create();

            web.warns("KuryrNoLoadBalancer", &[cause]);
            Client::inside(&lab.start(name, NODE2)).reaches(&web.ip, 80, &["a:7001"]);
            assert_eq!(
                [web.record(), web.object()["metadata"]["finalizers"].take()],
                [Value::Null, Value::Null]
            );
            service::sweep().unwrap();
            workload::await_all();
            assert_eq!(WORKLOADS.map(Workload::containers), processes);
            web.delete();
            web.await_gone();
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn in_a_further_service_cidr_only_a_floating_ip_costs_a_load_balancer() {
        const RANGES: &str = "/apis/networking.k8s.io/v1/servicecidrs";
        let lab = Lab::shared();
        let range = format!("{RANGES}/{}", lab.namespace);
        kube::create(
            RANGES,
            &json!({"metadata": {"name": lab.namespace}, "spec": {"cidrs": ["10.97.0.0/29"]}}),
        );
        lab.defer_past_namespaces({
            let range = range.clone();
            move || kube::delete(&range)
        });
        eventually("the range is ready", || such_that(kube::get(&range), kube::is_ready));
        lab.backend("a", NODE1);
        let on = |name, ip| lab.service(name).with("clusterIP", json!(ip));
        let (plain, public) =
            (on("plain", "10.97.0.1").create(), on("public", "10.97.0.2").public().create());
        let asking = on("asking", "10.97.0.3").annotated("load-balancer", "true").create();

        Client::outside().reaches(&public.await_published(), 80, &["a:7001"]);
        let tree = public.converges(&WHOLE);
        assert_eq!(
            octavia::get("loadbalancer", tree.id())["vip_subnet_id"].text(),
            env("LAB_SERVICE_SUBNET")
        );
        asking.warns("KuryrNoLoadBalancer", &["10.97.0.3 is outside"]);
        service::sweep().unwrap();
        assert_eq!(public.converges(&WHOLE).id(), tree.id());
        plain.await_no_balancer();

        public.change(json!({"type": "ClusterIP"}));
        public.await_no_balancer();
        let client = Client::inside(&lab.start("client", NODE2));
        for service in [&plain, &public, &asking] {
            client.reaches(&service.ip, 80, &["a:7001"]);
        }
    }
}
