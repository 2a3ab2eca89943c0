//! The generated cluster. Each five nodes have a namespace with 150 pods, ten Services and two policies.

use std::{collections::BTreeMap, net::Ipv4Addr};

use serde_json::{Value, json};

use super::{api::Api, server::Server};
use crate::site::PROJECT;

pub const PODS_PER_NODE: usize = 30;
const NODES_PER_NAMESPACE: usize = 5;
const APPS: usize = 10;
/// A namespace with no policy.
pub const OPEN: &str = "open";

#[derive(Clone, Copy)]
pub struct Shape {
    pub nodes: usize,
}

pub fn node_name(number: usize) -> String {
    format!("worker-{number:04}")
}

fn team(number: usize) -> String {
    format!("team-{number:04}")
}

fn address(first: Ipv4Addr, number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(first.to_bits() + number as u32)
}

/// With the labels and the bulk of a Deployment's.
pub fn pod(namespace: &str, name: &str, app: &str, node: usize) -> Value {
    let labels = json!({"app": app, "pod-template-hash": "5d8f7c9b6d", "app.kubernetes.io/version": "1.2.3"});
    let container = json!({
        "name": "main", "image": "registry.example/app:1.2.3", "ports": [{"name": "http", "containerPort": 8080}],
        "env": Value::from_iter((0..20).map(|it| json!({"name": format!("SETTING_{it}"), "value": "x".repeat(60)}))),
    });
    json!({
        "metadata": {"namespace": namespace, "name": name, "labels": labels},
        "spec": {"nodeName": node_name(node), "containers": [container]},
    })
}

impl Shape {
    fn teams(self) -> usize {
        self.nodes / NODES_PER_NAMESPACE
    }

    /// Makes the nodes, the namespaces and what an operator would in the cloud. Gives the text of kuryr.conf.
    pub async fn found(self, server: &Server) -> String {
        let api = &server.api;
        for name in [OPEN.into(), "kube-system".into()].into_iter().chain((0..self.teams()).map(team)) {
            api.create("namespaces", json!({"metadata": {"name": name, "labels": {"name": name}}})).await;
        }
        for number in 0..self.nodes {
            let ip = json!({"type": "InternalIP", "address": address([10, 250, 0, 2].into(), number)});
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "addresses": [ip]});
            api.create("nodes", json!({"metadata": {"name": node_name(number)}, "status": status})).await;
        }
        let neutron = &mut server.cloud.lock().neutron;
        let mut make = |kind: &str, mut fields: Value| {
            fields["project_id"] = json!(PROJECT);
            neutron.create(kind, &fields).expect("an empty cloud has room")
        };
        let (router, group) = (make("router", json!({})), make("security_group", json!({})));
        let [pods, services] = ["10.0.0.0/13", "10.96.0.0/16"].map(|cidr| {
            let network = make("network", json!({"mtu": 1442}));
            make("subnet", json!({"network_id": network, "cidr": cidr}))
        });
        for subnet in [&pods, &services] {
            neutron.change_interface(&router, "add", &json!({"subnet_id": subnet})).expect("a new subnet");
        }
        neutron.page = 1000;
        let (url, budget) = (&server.url, 20 * self.nodes);
        format!(
            "[kubernetes]
api_root = {url}
lease_namespace = kube-system
pod_security_groups_driver = policy
use_events = false
watch_reconcile_period = 0
[neutron]
auth_url = {url}/v3
endpoint_override = {url}
auth_type = password
username = kuryr
user_domain_id = default
project_id = {PROJECT}
password = any
max_requests_per_second = 0
[octavia_defaults]
endpoint_override = {url}
[neutron_defaults]
project = {PROJECT}
pod_subnet = {pods}
pod_security_groups = {group}
service_subnet = {services}
[vif_pool]
ports_pool_min = 2
ports_pool_batch = 3
ports_pool_idle_budget = {budget}
ports_pool_idle_expiry = 86400
"
        )
    }

    /// One admits an app of this and the next namespace. The other lets that app call the first, and DNS.
    pub async fn add_policies(self, api: &Api) {
        let app = |name: &str| json!({"matchLabels": {"app": name}});
        let far = |namespace: &str, name: &str| json!({"namespaceSelector": {"matchLabels": {"name": namespace}}, "podSelector": app(name)});
        for number in 0..self.teams() {
            let callers =
                json!([{"podSelector": app("app-1")}, far(&team((number + 1) % self.teams()), "app-1")]);
            let ingress = json!([{"from": callers, "ports": [{"port": 8080}]}]);
            let dns = json!({"to": [far("kube-system", "dns")], "ports": [{"port": 53, "protocol": "UDP"}]});
            let egress = json!([{"to": [{"podSelector": app("app-0")}]}, dns]);
            for (name, spec) in [
                ("in", json!({"podSelector": app("app-0"), "policyTypes": ["Ingress"], "ingress": ingress})),
                ("out", json!({"podSelector": app("app-1"), "policyTypes": ["Egress"], "egress": egress})),
            ] {
                let metadata = json!({"namespace": team(number), "name": name});
                api.create("networkpolicies", json!({"metadata": metadata, "spec": spec})).await;
            }
        }
    }

    pub fn services(self) -> usize {
        self.teams() * APPS
    }

    pub fn pod(self, number: usize) -> Value {
        let (node, app) = (number / PODS_PER_NODE, format!("app-{}", number % APPS));
        pod(&team(node / NODES_PER_NAMESPACE), &format!("{app}-5d8f7c9b6d-{number:06}"), &app, node)
    }

    /// A further pod that policies select and name, each on another node while there is one.
    pub fn peer(self, number: usize) -> Value {
        let node = number % self.nodes;
        pod(&team(node / NODES_PER_NAMESPACE), &format!("peer-{number}"), "app-1", node)
    }

    /// One for each app, with the pods that run.
    pub async fn add_services(self, api: &Api, running: Vec<((String, String), String)>) {
        let mut apps = BTreeMap::<_, Vec<_>>::new();
        for ((namespace, name), ip) in running {
            let app = name.rsplitn(3, '-').last().unwrap_or_default().to_owned();
            apps.entry((namespace, app)).or_default().push((name, ip));
        }
        for (number, ((namespace, app), pods)) in apps.into_iter().enumerate() {
            let endpoints = Value::from_iter(pods.iter().map(|(name, ip)| {
                json!({"addresses": [ip], "targetRef": {"kind": "Pod", "namespace": namespace, "name": name}})
            }));
            let metadata =
                json!({"namespace": namespace, "name": app, "labels": {"kubernetes.io/service-name": app}});
            let ip = address([10, 96, 0, 2].into(), number);
            let spec = json!({"clusterIP": ip, "clusterIPs": [ip], "selector": {"app": app}, "ports": [{"port": 80}]});
            let ports = json!([{"name": "", "port": 8080}]);
            let slice =
                json!({"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints});
            api.create("endpointslices", slice).await;
            api.create("services", json!({"metadata": metadata, "spec": spec})).await;
        }
    }
}
