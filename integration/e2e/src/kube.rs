//! The API server, as the cluster's administrator.

use std::sync::LazyLock;

use reqwest::{Certificate, Client, Identity, Method};
use serde_json::Value;

use crate::{
    Json,
    command::{cmd, kubectl},
    env, parse,
    wait::eventually,
    web,
};

pub const CA_FILE: &str = "/etc/kubernetes/pki/ca.crt";
pub const KURYR: &str = "/apis/openstack.org/v1";

/// The administrator's certificate and key, in PEM.
pub fn admin_identity() -> [String; 2] {
    let config = kubectl("config view --raw -o json").json();
    ["client-certificate-data", "client-key-data"]
        .map(|field| cmd("base64 -d").input(config["users"][0]["user"][field].text()).run())
}

pub fn root() -> String {
    format!("https://{}:6443", env("CONTROL"))
}

/// The reply, or `None` for 404.
#[track_caller]
fn call(method: Method, path: &str, body: Option<&Value>) -> Option<String> {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        let authority = std::fs::read(CA_FILE).expect("the cluster's CA");
        web::client()
            .add_root_certificate(Certificate::from_pem(&authority).expect("a PEM certificate"))
            .identity(Identity::from_pem(admin_identity().join("\n").as_bytes()).expect("a PEM identity"))
            .build()
            .expect("an HTTPS client")
    });
    let url = format!("{}{path}", root());
    let mut request = CLIENT.request(method.clone(), url);
    if let Some(body) = body {
        let kind = match (method == Method::PATCH, body.is_array()) {
            (true, true) => "application/json-patch+json",
            (true, false) => "application/merge-patch+json",
            (false, _) => "application/json",
        };
        request = request.header("content-type", kind).body(body.to_string());
    }
    match web::send(request) {
        Ok((200..300, reply)) => Some(reply),
        Ok((404, _)) => None,
        other => panic!("{method} {path}: {other:?}"),
    }
}

/// The object, or null if there is none.
#[track_caller]
pub fn get(path: &str) -> Value {
    let mut object = call(Method::GET, path, None).map_or(Value::Null, |reply| parse(&reply));
    // They would fill the message of a failed test.
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
    object
}

#[track_caller]
pub fn list(path: &str) -> Vec<Value> {
    get(path)["items"].items().to_vec()
}

#[track_caller]
pub fn create(path: &str, object: &Value) -> Value {
    parse(&call(Method::POST, path, Some(object)).unwrap_or_else(|| panic!("POST {path}: not found")))
}

/// A merge patch, or a JSON patch if it is an array. An object that has gone is no error.
#[track_caller]
pub fn patch(path: &str, change: &Value) {
    call(Method::PATCH, path, Some(change));
}

/// Does not wait. An object that has gone is no error.
#[track_caller]
pub fn delete(path: &str) {
    call(Method::DELETE, path, None);
}

/// Waits for an Event that matches the field selector, has one of the reasons, and mentions the text.
#[track_caller]
pub fn await_event(about: &str, selector: &str, reasons: &[&str], text: &str) -> Value {
    eventually(&format!("{about} has an Event of {reasons:?} that mentions {text:?}"), || {
        let events = list(&format!("/api/v1/events?fieldSelector={selector}"));
        let seen: Vec<_> =
            events.iter().map(|event| (event["reason"].text(), event["message"].text())).collect();
        let found =
            seen.iter().position(|(reason, message)| reasons.contains(reason) && message.contains(text));
        found.map(|index| events[index].clone()).ok_or(format!("{seen:?}"))
    })
}

/// The API server's own Prometheus page.
pub fn metrics() -> String {
    call(Method::GET, "/metrics", None).expect("the API server has metrics")
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].text()
}

pub fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].text()
}

pub fn is_ready(object: &Value) -> bool {
    object["status"]["conditions"].items().iter().any(|c| c["type"] == "Ready" && c["status"] == "True")
}

pub fn cluster_id() -> String {
    uid(&get("/api/v1/namespaces/kube-system")).to_owned()
}
