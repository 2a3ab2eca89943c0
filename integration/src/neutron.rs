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
