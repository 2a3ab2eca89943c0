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

#[track_caller]
pub fn get(kind: &str, id: &str) -> Value {
    api("GET", &format!("{kind}s/{id}")).json()[kind].take()
}

#[track_caller]
pub fn create(kind: &str, fields: Value) -> Value {
    api("POST", &format!("{kind}s")).arg("-d").arg(json!({kind: fields})).json()[kind].take()
}

#[track_caller]
pub fn update(kind: &str, id: &str, fields: Value) {
    api("PUT", &format!("{kind}s/{id}")).arg("-d").arg(json!({kind: fields})).run();
}

/// A resource that has gone is no error.
#[track_caller]
pub fn delete(kind: &str, id: &str) {
    let outcome = api("DELETE", &format!("{kind}s/{id}")).outcome();
    assert!(outcome.success || outcome.stdout.contains("NotFound"), "deleting {kind} {id}: {outcome:?}");
}

#[track_caller]
pub fn ports(query: &str) -> Vec<Value> {
    api("GET", &format!("ports?{query}")).json()["ports"].items().to_vec()
}

/// The IDs of the ports that match.
#[track_caller]
pub fn port_ids(query: &str) -> Vec<String> {
    ports(&format!("{query}&fields=id")).iter().map(|port| port["id"].text().to_owned()).collect()
}

/// The IDs of the ports that carry this cluster's mark.
pub fn our_port_ids() -> Vec<String> {
    port_ids(&format!("description=kuryr%20cluster%3D{}", kube::cluster_id()))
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
    api("GET", "floatingips").json()["floatingips"].items().to_vec()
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
        update("quota", &env("LAB_PROJECT"), json!({"port": limit}));
    }
}
