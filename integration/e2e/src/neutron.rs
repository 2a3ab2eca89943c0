//! Neutron, as the cluster's account.

use serde_json::{Value, json};

use crate::{
    Json, Lab,
    command::{Cmd, cmd},
    env, kube,
};

fn api(method: &str, path: &str) -> Cmd {
    cmd(&format!("/lab/api network /v2.0/{path} -X {method}"))
}

fn collection(kind: &str) -> String {
    format!("{}s", kind.replace('_', "-"))
}

#[track_caller]
pub fn get(kind: &str, id: &str) -> Value {
    api("GET", &format!("{}/{id}", collection(kind))).json()[kind].take()
}

#[track_caller]
pub fn list(kind: &str, query: &str) -> Vec<Value> {
    api("GET", &format!("{}?{query}", collection(kind))).json()[format!("{kind}s")].items().to_vec()
}

/// `None` if it has gone.
#[track_caller]
pub fn qos_policy(id: &str) -> Option<Value> {
    api("GET", &format!("qos/policies?id={id}")).json()["policies"].items().first().cloned()
}

#[track_caller]
pub fn create(kind: &str, fields: Value) -> Value {
    api("POST", &collection(kind)).arg("-d").arg(json!({kind: fields})).json()[kind].take()
}

#[track_caller]
pub fn update(kind: &str, id: &str, fields: Value) {
    api("PUT", &format!("{}/{id}", collection(kind))).arg("-d").arg(json!({kind: fields})).run();
}

/// A resource that has gone is no error.
#[track_caller]
pub fn delete(kind: &str, id: &str) {
    let outcome = api("DELETE", &format!("{}/{id}", collection(kind))).outcome();
    assert!(outcome.success || outcome.stdout.contains("NotFound"), "deleting {kind} {id}: {outcome:?}");
}

#[track_caller]
pub fn ports(query: &str) -> Vec<Value> {
    list("port", query)
}

/// The IDs of the ports that match.
#[track_caller]
pub fn port_ids(query: &str) -> Vec<String> {
    ports(&format!("{query}&fields=id")).iter().map(|port| port["id"].text().to_owned()).collect()
}

/// Creates something that Kuryr may use until the test's namespaces have gone.
#[track_caller]
pub fn provide(lab: &Lab, kind: &'static str, fields: Value) -> Value {
    let created = create(kind, fields);
    let id = created["id"].text().to_owned();
    lab.defer_past_namespaces(move || delete(kind, &id));
    created
}

/// A port that is not Kuryr's, at most until the test ends.
#[track_caller]
pub fn port(lab: &Lab, network: &str) -> Value {
    let created = create("port", json!({"network_id": network}));
    let id = created["id"].text().to_owned();
    lab.defer(move || delete("port", &id));
    created
}

/// Kuryr's ports on the network of a subnet.
#[track_caller]
pub fn pod_ports_beside(subnet: &Value) -> Vec<Value> {
    ports(&format!("network_id={}&device_owner=compute:kuryr", subnet["network_id"].text()))
}

/// The IDs of the subnets on the cluster's router.
#[track_caller]
pub fn routed_subnets() -> Vec<String> {
    let ports = ports(&format!("device_id={}&fields=fixed_ips", env("LAB_ROUTER")));
    let addresses = ports.iter().flat_map(|port| port["fixed_ips"].items());
    addresses.map(|address| address["subnet_id"].text().to_owned()).collect()
}

/// The IDs of the ports that carry this cluster's mark.
pub fn our_port_ids() -> Vec<String> {
    let cluster = kube::cluster_id();
    let mut ids = port_ids(&format!("description=kuryr%20cluster%3D{cluster}"));
    ids.extend(port_ids(&format!("tags=kuryr-cluster%3D{cluster},kuryr-nested")));
    ids
}

/// The fields of a port as Kuryr creates it for a node of some cluster.
pub fn marked_port(cluster: &str, node: &str) -> Value {
    json!({
        "network_id": env("LAB_POD_NET"),
        "security_groups": [env("LAB_POD_SECURITY_GROUP")],
        "binding:host_id": node,
        "device_owner": "compute:kuryr",
        "device_id": format!("node:{node}"),
        "description": format!("kuryr cluster={cluster}"),
        "tags": [format!("kuryr-cluster={cluster}")],
    })
}

#[track_caller]
pub fn floating_ips() -> Vec<Value> {
    list("floatingip", "")
}

/// A free floating IP, until the test ends.
pub fn floating_ip(lab: &Lab, description: &str) -> Value {
    let fields = json!({"floating_network_id": env("LAB_PUBLIC_NET"), "description": description});
    let created = create("floatingip", fields);
    let id = created["id"].text().to_owned();
    lab.defer(move || delete("floatingip", &id));
    created
}

/// Takes a subnet off the cluster's router, or puts it back.
#[track_caller]
pub fn route(subnet: &str, attached: bool) {
    let path =
        format!("routers/{}/{}_router_interface", env("LAB_ROUTER"), if attached { "add" } else { "remove" });
    api("PUT", &path).arg("-d").arg(json!({"subnet_id": subnet})).run();
}

#[track_caller]
pub fn add_subport(trunk: &str, port: &str, vlan: u16) {
    let subport = json!({"port_id": port, "segmentation_type": "vlan", "segmentation_id": vlan});
    api("PUT", &format!("trunks/{trunk}/add_subports")).arg("-d").arg(json!({"sub_ports": [subport]})).run();
}

#[track_caller]
pub fn remove_subport(trunk: &str, port: &str) {
    let request = json!({"sub_ports": [{"port_id": port}]});
    api("PUT", &format!("trunks/{trunk}/remove_subports")).arg("-d").arg(request).run();
}

/// Leaves the project no room for another security group rule, until the test ends or the result is called.
pub fn use_up_rules(lab: &Lab) -> impl Fn() + use<> {
    let quota = get("quota", &env("LAB_PROJECT"));
    let set = |limit: &Value| {
        update("quota", &env("LAB_PROJECT"), json!({"security_group_rule": limit, "force": true}))
    };
    // With a limit of what is in use, a rule that goes would make room.
    set(&json!(0));
    let restore = move || set(&quota["security_group_rule"]);
    lab.defer(restore.clone());
    restore
}

/// The project's port quota, which gets its old limit back when the test ends.
pub struct PortQuota(());

impl PortQuota {
    pub fn borrow(lab: &Lab) -> Self {
        let limit = Self::read("limit");
        lab.defer(move || Self(()).set(limit));
        Self(())
    }

    fn read(field: &str) -> i64 {
        let quota = get("quota", &format!("{}/details", env("LAB_PROJECT")));
        quota["port"][field].as_i64().unwrap_or_else(|| panic!("no port.{field} in {quota}"))
    }

    pub fn used(&self) -> i64 {
        Self::read("used")
    }

    pub fn set(&self, limit: i64) {
        update("quota", &env("LAB_PROJECT"), json!({"port": limit, "force": true}));
    }
}
