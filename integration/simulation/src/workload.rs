//! What users do.

use std::sync::Arc;

use kuryr_integration::{
    Json,
    kube::{name, uid},
};
use serde_json::{Value, json};

use crate::{
    controllers::has_labels,
    kubernetes::{is_deleting, key},
    site::{NODES, node_address},
    world::{Birth, World},
};

pub const NAMESPACES: [&str; 2] = ["a", "b"];
const APPS: [&str; 2] = ["web", "db"];

pub fn selects(policy: &Value, pod: &Value) -> bool {
    key(policy).0 == key(pod).0 && has_labels(pod, &policy["spec"]["podSelector"]["matchLabels"])
}

/// `direction` is `Ingress` or `Egress`.
pub fn closes(policy: &Value, direction: &str) -> bool {
    policy["spec"]["policyTypes"].items().iter().any(|it| it == direction)
}

impl World {
    pub fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.dice.usize(..all.len())].clone()
    }

    /// Not the API server's own.
    pub fn any(&mut self, plural: &str) -> Option<Arc<Value>> {
        let mut all = self.api.all(plural);
        all.retain(|it| !["kubernetes", "default", "kube-system"].contains(&name(it)));
        self.dice.choice(all)
    }

    /// A name that is taken, or a namespace that is gone, makes it fail, as for any user.
    pub fn add(&mut self, plural: &str, namespace: &str, name: &str, mut object: Value) {
        object["metadata"]["name"] = json!(name);
        object["metadata"]["namespace"] = json!((!namespace.is_empty()).then_some(namespace));
        if let Ok(created) = self.api.create(plural, object) {
            tracing::info!("created in {plural}: {}", created.body);
        }
    }

    fn change(&mut self, plural: &str, patch: Value) {
        if let Some(object) = self.any(plural) {
            tracing::info!("patched {plural} {:?}: {patch}", key(&object));
            let _ = self.api.patch(plural, &key(&object), &patch);
        }
    }

    pub fn remove(&mut self, plural: &str) {
        if let Some(object) = self.any(plural) {
            tracing::info!("deleted {plural} {:?}", key(&object));
            let _ = self.api.delete(plural, &key(&object), &json!({}));
        }
    }

    pub fn add_namespace(&mut self, name: &str) {
        self.add("namespaces", "", name, json!({"metadata": {"finalizers": ["kubernetes"]}}));
    }

    pub fn add_node(&mut self, name: &str) {
        let status = json!({
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": node_address(name)}],
        });
        self.add("nodes", "", name, json!({"status": status}));
    }

    pub fn add_pod(&mut self, namespace: &str, name: &str, node: &str) {
        let labels = json!({"app": self.pick(&APPS)});
        let container =
            json!({"name": "main", "ports": [{"name": "http", "containerPort": self.pick(&[80, 81])}]});
        let spec = json!({"nodeName": node, "containers": [container]});
        self.add("pods", namespace, name, json!({"metadata": {"labels": labels}, "spec": spec}));
    }

    fn service_spec(&mut self) -> Value {
        let ports = self.pick(&[&[80][..], &[81], &[80, 81]]);
        let ports =
            ports.iter().map(|port| json!({"name": format!("p{port}"), "port": port, "targetPort": 80}));
        let kind = self.pick(&["ClusterIP", "LoadBalancer"]);
        json!({"type": kind, "selector": {"app": self.pick(&APPS)}, "ports": Value::from_iter(ports)})
    }

    /// With the lowest free cluster IP, which makes reuse common.
    pub fn add_service(&mut self, namespace: &str, name: &str) {
        let (services, mut spec) = (self.api.all("services"), self.service_spec());
        let mut all = (2..99).map(|host| format!("10.96.0.{host}"));
        let free = all.find(|ip| services.iter().all(|it| it["spec"]["clusterIP"] != *ip));
        (spec["clusterIPs"], spec["clusterIP"]) = (json!([free]), json!(free));
        self.add("services", namespace, name, json!({"spec": spec}));
    }

    fn policy_spec(&mut self) -> Value {
        let mut rules = |peers: &str| {
            let pods = json!({"matchLabels": {"app": self.pick(&APPS)}});
            let near = json!([{peers: [{"podSelector": pods}]}]);
            let far = json!([{peers: [{"podSelector": pods, "namespaceSelector": {}}]}]);
            let named = json!([{peers: far[0][peers], "ports": [{"port": "http"}]}]);
            self.pick(&[json!([]), near, far, named])
        };
        let (ingress, egress) = (rules("from"), rules("to"));
        let types = self.pick(&[&["Ingress"][..], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        let app = self.pick(&[Some(APPS[0]), Some(APPS[1]), None]);
        json!({"podSelector": {"matchLabels": {"app": app}}, "policyTypes": types, "ingress": ingress, "egress": egress})
    }

    pub fn add_policy(&mut self, namespace: &str, name: &str) {
        let spec = self.policy_spec();
        self.add("networkpolicies", namespace, name, json!({"spec": spec}));
    }

    /// Names repeat, so that objects often replace their namesakes.
    pub fn act(&mut self) {
        let (namespace, node, number) = (self.pick(&NAMESPACES), self.pick(&NODES), self.dice.u8(..));
        let (labels, service, policy) =
            (json!({"app": self.pick(&APPS)}), self.service_spec(), self.policy_spec());
        match self.dice.u8(..100) {
            0..32 => self.add_pod(namespace, &format!("p{}", number % 6), node),
            32..48 => self.remove("pods"),
            48..53 => self.change("pods", json!({"metadata": {"labels": labels}})),
            53..61 => self.add_service(namespace, &format!("s{}", number % 2)),
            61..65 => self.change("services", json!({"spec": service})),
            65..70 => self.remove("services"),
            70..78 => self.add_policy(namespace, &format!("np{}", number % 2)),
            78..82 => self.change("networkpolicies", json!({"spec": policy})),
            82..86 => self.remove("networkpolicies"),
            86..92 => self.add_namespace(namespace),
            92 => self.remove("namespaces"),
            93..98 => self.add_node(node),
            98 => self.change("nodes", json!({"spec": {"unschedulable": number % 2 == 0}})),
            _ => self.remove("nodes"),
        }
        self.note_policies();
    }

    pub fn note_policies(&mut self) {
        if !self.site.profile.policy {
            return;
        }
        let policies = self.api.all("networkpolicies");
        for pod in
            self.api.all("pods").iter().filter(|it| !is_deleting(it) && !self.running.contains_key(uid(it)))
        {
            let selecting = policies.iter().filter(|policy| selects(policy, pod));
            let version =
                |it: &Arc<Value>| (uid(it).to_owned(), it["metadata"]["generation"].as_u64().unwrap_or(0));
            let isolating = selecting.filter(|it| closes(it, "Ingress")).map(version).collect();
            let new = || Birth { isolated_by: Clone::clone(&isolating), ..Birth::default() };
            let birth = self.births.entry(uid(pod).into()).or_insert_with(new);
            birth.isolated_by = &birth.isolated_by & &isolating;
            let guises = self.guises.entry(uid(pod).into()).or_default();
            if guises.iter().all(|it| it["metadata"]["labels"] != pod["metadata"]["labels"]) {
                guises.push(pod.clone());
            }
            let ever = policies.iter().filter(|policy| guises.iter().any(|pod| selects(policy, pod)));
            birth.selected_by.extend(ever.map(|it| uid(it).to_owned()));
        }
    }
}
