//! What the operator has set up before Kuryr starts, and what other people have in the same cloud.

use kuryr_config::Config;
use kuryr_integration::Json;
use serde_json::{Value, json};

use crate::{cloud::Cloud, http::Request};

pub const PROJECT: &str = "0123456789abcdef0123456789abcdef";
pub const MARK: &str = "kuryr cluster=sim";
pub const NODES: [&str; 3] = ["n0", "n1", "n2"];

#[derive(Clone, Copy, Debug, Default)]
pub struct Profile {
    pub namespace_subnets: bool,
    pub policy: bool,
    pub address_groups: bool,
    pub nested: bool,
    pub two_replicas: bool,
}

pub struct Site {
    pub profile: Profile,
    pub config: Config,
    pub pod_group: String,
    pub service_subnet: String,
}

pub fn node_address(name: &str) -> String {
    format!("10.250.0.1{}", &name[1..])
}

impl Site {
    pub fn build(profile: Profile, cloud: &mut Cloud) -> Self {
        let mut make = |kind: &str, mut fields: Value| {
            fields["project_id"] = json!(PROJECT);
            cloud.neutron.create(kind, &fields).expect("an empty cloud has room")
        };
        let (router, group) = (make("router", json!({})), make("security_group", json!({"name": "pods"})));
        make(
            "security_group_rule",
            json!({"security_group_id": group, "direction": "ingress", "ethertype": "IPv4"}),
        );
        let pool = make(
            "subnetpool",
            json!({"prefixes": ["10.128.0.0/16"], "default_prefixlen": 26, "ip_version": 4}),
        );
        let (network, public) =
            (make("network", json!({"mtu": 1442})), make("network", json!({"router:external": true})));
        let [pods, nodes] = ["10.0.0.0/24", "10.250.0.0/24"]
            .map(|cidr| make("subnet", json!({"network_id": network, "cidr": cidr})));
        let pools = json!([{"start": "10.96.0.128", "end": "10.96.0.253"}]);
        let services = json!({"network_id": network, "cidr": "10.96.0.0/24", "gateway_ip": "10.96.0.254", "allocation_pools": pools});
        let services = make("subnet", services);
        for name in NODES {
            let ips = json!([{"subnet_id": nodes, "ip_address": node_address(name)}]);
            let port = make(
                "port",
                json!({"network_id": network, "fixed_ips": ips, "device_owner": "compute:nova"}),
            );
            make("trunk", json!({"port_id": port, "sub_ports": []}));
        }

        // These look as much like ours as they can.
        for description in ["", "kuryr cluster=sim2"] {
            let port = json!({
                "network_id": network, "fixed_ips": [{"subnet_id": pods}], "description": description,
                "device_owner": "compute:kuryr", "device_id": "node:n0", "binding:host_id": "n0",
            });
            make("port", port);
            make("network", json!({"name": format!("{router}/a"), "description": description}));
            make(
                "security_group",
                json!({"name": format!("sg/a-p policy.{router}/k"), "description": description}),
            );
            make("floatingip", json!({"description": description}));
        }
        let theirs = json!({"loadbalancer": {
            "name": "a/s0", "description": "kuryr cluster=sim2 service=u", "project_id": PROJECT, "provider": "ovn",
            "vip_subnet_id": services, "vip_address": "10.96.0.99",
        }});
        cloud.handle(&Request::new("POST", "/v2/lbaas/loadbalancers", theirs));
        for subnet in [&pods, &nodes, &services] {
            let joined = cloud.neutron.change_interface(&router, "add", &json!({"subnet_id": subnet}));
            joined.expect("a router takes a subnet");
        }

        let either = |flag, on, off| if flag { on } else { off };
        let text = format!(
            "[kubernetes]
api_root = http://kubernetes.test
cluster_id = sim
lease_namespace = kube-system
watch_read_timeout = 15
watch_reconcile_period = 20
pod_subnets_driver = {}
pod_security_groups_driver = {}
pod_vif_driver = {}
[policy]
peers = {}
health_port = 0
metrics_port = 0
[lb]
readiness_gate_timeout = 0
health_port = 0
metrics_port = 0
[health_server]
port = 0
[prometheus_exporter]
controller_exporter_port = 0
[neutron]
auth_url = http://cloud.test/v3
username = kuryr
password = any
[neutron_defaults]
project = {PROJECT}
pod_subnet = {pods}
pod_security_groups = {group}
service_subnet = {services}
external_svc_net = {public}
[namespace_subnet]
pod_subnet_pool = {pool}
pod_router = {router}
[pod_vif_nested]
worker_nodes_subnets = {nodes}
[vif_pool]
ports_pool_min = 1
ports_pool_batch = 2
ports_pool_idle_expiry = 3600
",
            either(profile.namespace_subnets, "namespace", "default"),
            either(profile.policy, "policy", "default"),
            either(profile.nested, "nested-vlan", "neutron-vif"),
            either(profile.address_groups, "address_groups", "prefixes"),
        );
        let config = Config::from_text(&text).expect("a valid kuryr.conf");
        Self { profile, config, pod_group: group, service_subnet: services }
    }
}

/// Whether it bears this cluster's mark.
pub fn is_ours(resource: &Value) -> bool {
    let description = resource["description"].text().replacen("kuryr_lb ", "kuryr ", 1);
    description == MARK || description.starts_with(&format!("{MARK} "))
}
