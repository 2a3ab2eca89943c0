//! Stands in for cloud-provider-openstack with its defaults, the provider `ovn` and `manage-security-groups`.

use std::{
    sync::mpsc::{RecvTimeoutError, Sender, channel},
    thread::{self, JoinHandle},
    time::Duration,
};

use kuryr_integration::{
    Json,
    command::{cmd, kubectl},
    env, kube, neutron, octavia,
};
use serde_json::{Value, json};

const MANAGER: &str = "openstack-cloud-controller-manager";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub struct CloudController(Sender<()>, JoinHandle<usize>);

impl CloudController {
    /// Each node gets `more` after its addresses, as if it had that many more pods.
    pub fn start(more: Vec<String>) -> Self {
        let (sender, stop) = channel();
        let run = move || {
            let mut writes = 0;
            while stop.recv_timeout(Duration::from_secs(3)) == Err(RecvTimeoutError::Timeout) {
                let nodes = kube::list("/api/v1/nodes");
                nodes.iter().for_each(|node| initialize(node, &more));
                let is_its_own = |it: &&Value| {
                    it["spec"]["type"] == "LoadBalancer" && it["spec"]["loadBalancerClass"].is_null()
                };
                writes += kube::list("/api/v1/services")
                    .iter()
                    .filter(is_its_own)
                    .filter(|it| serve(it, &nodes))
                    .count();
            }
            writes
        };
        Self(sender, thread::spawn(run))
    }

    /// Gives the number of times that it has had to write a Service's status.
    pub fn stop(self) -> usize {
        drop(self.0);
        self.1.join().unwrap()
    }
}

fn own_ports(node: &Value) -> Vec<Value> {
    neutron::ports(&format!(
        "device_id={}",
        node["spec"]["providerID"].text().trim_start_matches("openstack:///")
    ))
}

fn write_status(path: &str, status: Value) {
    kubectl(&format!("patch {path} --subresource status --type merge --field-manager {MANAGER} -p"))
        .arg(json!({"status": status}))
        .run();
}

/// The server's own addresses, and then those of its trunks' subports.
fn initialize(node: &Value, more: &[String]) {
    let (name, mut ports) = (kube::name(node), own_ports(node));
    let subports = ports.iter().flat_map(|port| port["trunk_details"]["sub_ports"].items());
    let ids = String::from_iter(subports.map(|it| format!("&id={}", it["port_id"].text())));
    ports.extend(neutron::ports(&format!("id=none{ids}")));
    let ips = ports.iter().flat_map(|port| port["fixed_ips"].items()).map(|ip| ip["ip_address"].text());
    let internal =
        ips.chain(more.iter().map(String::as_str)).map(|ip| json!({"type": "InternalIP", "address": ip}));
    let addresses = Value::from_iter(internal.chain([json!({"type": "Hostname", "address": name})]));
    if node["status"]["addresses"] != addresses {
        write_status(&format!("node {name}"), json!({"addresses": addresses}));
    }
    if node["spec"]["taints"].items().iter().any(|taint| taint["key"] == UNINITIALIZED) {
        kubectl(&format!("taint node {name} {UNINITIALIZED}-")).run();
    }
}

/// A load balancer on the nodes' subnet, whose members are the workers' node port. True if it wrote the status.
fn serve(service: &Value, nodes: &[Value]) -> bool {
    let (namespace, port) = (service["metadata"]["namespace"].text(), &service["spec"]["ports"][0]);
    let name = format!("kube_service_kubernetes_{namespace}_{}", kube::name(service));
    let Some(balancer) = octavia::balancers(&format!("name={name}")).pop() else {
        let group =
            neutron::create("security_group", json!({"name": format!("lb-sg-{}", kube::uid(service))}))["id"]
                .take();
        let (number, subnet) = (&port["nodePort"], env("LAB_NODE_SUBNET"));
        let rule = json!({"security_group_id": group, "direction": "ingress", "protocol": "tcp", "port_range_min": number, "port_range_max": number});
        neutron::create("security_group_rule", rule);
        let workers = nodes
            .iter()
            .filter(|node| node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"].is_null());
        let member = |node| {
            let own = own_ports(node).remove(0);
            let groups = [own["security_groups"].items(), std::slice::from_ref(&group)].concat();
            neutron::update("port", own["id"].text(), json!({"security_groups": groups}));
            json!({"address": own["fixed_ips"][0]["ip_address"], "protocol_port": number, "subnet_id": subnet})
        };
        let pool = json!({"name": name, "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT", "members": Value::from_iter(workers.map(member))});
        let listener =
            json!({"name": name, "protocol": "TCP", "protocol_port": port["port"], "default_pool": pool});
        let body = json!({"loadbalancer": {"name": name, "provider": "ovn", "vip_subnet_id": subnet, "listeners": [listener]}});
        cmd("/lab/api load-balancer /v2/lbaas/loadbalancers -d").arg(body).run();
        return false;
    };
    if balancer["provisioning_status"] != "ACTIVE" {
        return false;
    }
    let vip = balancer["vip_port_id"].text();
    let new = || {
        neutron::create("floatingip", json!({"floating_network_id": env("LAB_PUBLIC_NET"), "port_id": vip}))
    };
    let ip = neutron::list("floatingip", &format!("port_id={vip}")).pop().unwrap_or_else(new)["floating_ip_address"].take();
    let differs = service["status"]["loadBalancer"]["ingress"][0]["ip"] != ip;
    if differs {
        write_status(
            &format!("service -n {namespace} {}", kube::name(service)),
            json!({"loadBalancer": {"ingress": [{"ip": ip}]}}),
        );
    }
    differs
}
