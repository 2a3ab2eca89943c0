//! Keystone's catalog.

use serde_json::{Value, json};

use crate::{
    Json, Lab,
    command::{Cmd, cmd},
    env,
};

fn api(method: &str, path: &str) -> Cmd {
    cmd(&format!("/lab/api identity /v3/{path} -X {method}"))
}

/// Creates a region, a service or an endpoint until the test ends, and gives its ID.
#[track_caller]
pub fn provide(lab: &Lab, kind: &str, fields: Value) -> String {
    let created = api("POST", &format!("{kind}s")).arg("-d").arg(json!({kind: fields})).json();
    let id = created[kind]["id"].text().to_owned();
    let delete = api("DELETE", &format!("{kind}s/{id}"));
    lab.defer_past_namespaces(move || drop(delete.run()));
    id
}

/// Lists a port of the control host in the catalog, until the test ends.
#[track_caller]
pub fn add_endpoint(lab: &Lab, service_type: &str, region: &str, interface: &str, port: u16) {
    let services = api("GET", &format!("services?type={service_type}")).json();
    let url = format!("http://{}:{port}", env("CONTROL"));
    let service = &services["services"][0]["id"];
    provide(
        lab,
        "endpoint",
        json!({"service_id": service, "region_id": region, "interface": interface, "url": url}),
    );
}

/// The names of the roles that a token carries, sorted.
#[track_caller]
pub fn roles_of(token: &str) -> Vec<String> {
    let about = api("GET", "auth/tokens?nocatalog").arg("-H").arg(format!("X-Subject-Token: {token}")).json();
    let mut roles: Vec<_> =
        about["token"]["roles"].items().iter().map(|role| role["name"].text().to_owned()).collect();
    roles.sort();
    roles
}
