//! Turns the original's records into the state that its releases before Victoria kept.

use kuryr_integration::{
    Json,
    command::kubectl,
    kube::{self, KURYR},
};
use serde_json::{Value, json};

use crate::shop::Shop;

fn versioned(name: &str, data: &Value) -> Value {
    json!({
        "versioned_object.name": name,
        "versioned_object.namespace": "kuryr_kubernetes",
        "versioned_object.version": "1.0",
        "versioned_object.data": data,
    })
}

fn define(kind: &str, plural: &str, scope: &str) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "metadata": {"name": format!("{plural}.openstack.org")},
        "spec": {
            "group": "openstack.org",
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    kube::create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    kubectl("wait crd --all --for condition=established").run();
}

pub fn regress(shop: &Shop) {
    let namespace = &shop.namespace.name;
    let (core, own) = (format!("/api/v1/namespaces/{namespace}"), format!("{KURYR}/namespaces/{namespace}"));
    let take = |plural: &str| {
        let records = kube::list(&format!("{own}/{plural}"));
        for path in records.iter().map(|record| format!("{own}/{plural}/{}", kube::name(record))) {
            kube::patch(&path, &json!({"metadata": {"finalizers": null}}));
            kube::delete(&path);
        }
        records.into_iter().map(|record| (kube::name(&record).to_owned(), record["status"].clone()))
    };
    let annotate = |path: &str, key: &str, text: String| {
        kube::patch(
            path,
            &json!({"metadata": {"annotations": {format!("openstack.org/kuryr-{key}"): text}}}),
        );
    };
    let create = |path: String, kind: &str, name: String, spec: Value| {
        let object =
            json!({"apiVersion": "openstack.org/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        kube::create(&path, &object);
    };
    for (name, status) in take("kuryrports") {
        let vif = &status["vifs"]["eth0"]["vif"];
        let state = versioned("PodState", &json!({"default_vif": vif, "additional_vifs": {}}));
        // Queens kept a bare VIF.
        annotate(
            &format!("{core}/pods/{name}"),
            "vif",
            if name == "stranger" { vif } else { &state }.to_string(),
        );
    }
    for (name, status) in take("kuryrloadbalancers") {
        let each =
            |kind, key: &str| Vec::from_iter(status[key].items().iter().map(|part| versioned(kind, part)));
        let state = json!({
            "loadbalancer": versioned("LBaaSLoadBalancer", &status["loadbalancer"]),
            "listeners": each("LBaaSListener", "listeners"),
            "pools": each("LBaaSPool", "pools"),
            "members": each("LBaaSMember", "members"),
            "service_pub_ip_info": versioned("LBaaSPubIp", &status["service_pub_ip_info"]),
        });
        annotate(
            &format!("{core}/endpoints/{name}"),
            "lbaas-state",
            versioned("LBaaSState", &state).to_string(),
        );
    }
    define("KuryrNet", "kuryrnets", "Cluster");
    define("KuryrNetPolicy", "kuryrnetpolicies", "Namespaced");
    for (name, status) in take("kuryrnetworks") {
        create(format!("{KURYR}/kuryrnets"), "KuryrNet", format!("ns-{name}"), status);
        annotate(&core, "net-crd", format!("ns-{name}"));
    }
    for (name, status) in take("kuryrnetworkpolicies") {
        create(format!("{own}/kuryrnetpolicies"), "KuryrNetPolicy", format!("np-{name}"), status);
    }
}
