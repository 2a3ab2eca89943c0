//! kubelet with the agent, and the controllers of EndpointSlices, namespaces and garbage.

use std::collections::BTreeSet;

use kuryr_integration::{
    Json,
    kube::{name, uid},
};
use serde_json::{Value, json};

use crate::{
    kubernetes::{is_deleting, key},
    world::{Sandbox, World},
};

const NAMESPACED: [&str; 8] = [
    "pods",
    "services",
    "networkpolicies",
    "endpointslices",
    "kuryrports",
    "kuryrnetworks",
    "kuryrloadbalancers",
    "kuryrnetworkpolicies",
];

pub fn has_labels(object: &Value, labels: &Value) -> bool {
    labels.as_object().into_iter().flatten().all(|(key, value)| object["metadata"]["labels"][key] == *value)
}

impl World {
    pub fn tick(&mut self) {
        self.cloud.octavia.finish_work(&mut self.cloud.neutron);
        if self.api_epoch().is_none() {
            return;
        }
        self.run_pods();
        self.publish_endpoints();
        self.collect_garbage();
        // All that Kuryr can tell the original by.
        for record in self.api.all("kuryrports").iter().filter(|it| self.has_original && is_deleting(it)) {
            if self.overlooked.is_none_or(|service| !name(record).contains(service)) {
                let _ =
                    self.api.patch("kuryrports", &key(record), &json!({"metadata": {"finalizers": null}}));
            }
        }
    }

    fn run_pods(&mut self) {
        let pods = self.api.all("pods");
        self.running.retain(|running, _| pods.iter().any(|pod| uid(pod) == running));
        for pod in &pods {
            let node = (String::new(), pod["spec"]["nodeName"].text().to_owned());
            let is_lost = self.api.get("nodes", &node).is_none();
            if is_lost || (is_deleting(pod) && self.dice.u8(..4) == 0) {
                self.running.remove(uid(pod));
                let _ = self.api.delete("pods", &key(pod), &json!({"gracePeriodSeconds": 0}));
            } else if !is_deleting(pod) && !self.running.contains_key(uid(pod)) {
                let ledger = self.api.get("kuryrnodes", &node).unwrap_or_default();
                let held =
                    ledger["spec"]["ports"].items().iter().find(|port| port["holder"]["uid"] == uid(pod));
                held.into_iter()
                    .filter(|entry| entry["recovered"] != true && entry["unadmitted"] != true)
                    .for_each(|entry| self.start(pod, entry));
            } else {
                self.report(pod);
            }
        }
    }

    /// Only on a port that passes traffic.
    fn start(&mut self, pod: &Value, entry: &Value) {
        let (neutron, id, binding) = (&self.cloud.neutron, entry["id"].text(), &entry["binding"]);
        let vlan = binding["vlan"].as_u64().map(|vlan| (binding["carrier"].text().to_owned(), vlan));
        if binding["kind"] == "Vlan" && vlan.is_none() {
            return self.violate(format!("the pod {:?} holds {id}, which is on no trunk", key(pod)));
        }
        let is_attached = |(trunk, vlan): &(String, u64)| {
            entry["active"] == true && neutron.trunk_of(id) == Some((trunk, &json!(vlan)))
        };
        let Some(port) = neutron.get("port", id).ok().filter(|_| vlan.as_ref().is_none_or(is_attached))
        else {
            return;
        };
        let sandbox = Sandbox { port: id.into(), address: entry["addresses"][0]["ip"].text().into(), vlan };
        if let Err(fault) = self.check_start(pod, &sandbox, port) {
            self.violate(format!("as the pod {:?} starts on {id}, {fault}", key(pod)));
        }
        tracing::info!("the pod {:?} {} starts with {sandbox:?}", key(pod), uid(pod));
        self.births.remove(uid(pod));
        self.running.insert(uid(pod).into(), sandbox);
        self.report(pod);
    }

    /// Also after a restore has taken the status back.
    fn report(&mut self, pod: &Value) {
        let Some(sandbox) = self.running.get(uid(pod)) else { return };
        if pod["status"]["podIPs"][0]["ip"] != sandbox.address {
            let status = json!({"status": {"phase": "Running", "podIPs": [{"ip": sandbox.address}]}});
            let _ = self.api.patch("pods", &key(pod), &status);
        }
    }

    /// The addresses of the pods that a Service selects.
    pub fn backends(&self, service: &Value) -> BTreeSet<String> {
        let (pods, selector) = (self.api.all("pods"), &service["spec"]["selector"]);
        let selected = pods.iter().filter(|pod| {
            key(pod).0 == key(service).0
                && !selector.is_null()
                && has_labels(pod, selector)
                && !is_deleting(pod)
        });
        selected.filter_map(|pod| Some(self.running.get(uid(pod))?.address.clone())).collect()
    }

    fn publish_endpoints(&mut self) {
        for service in self.api.all("services").iter().filter(|it| !is_deleting(it)) {
            let port = |port: &Value| json!({"name": port["name"].text(), "port": 80});
            let slice = json!({
                "metadata": {
                    "labels": {"kubernetes.io/service-name": name(service)},
                    "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name(service), "uid": uid(service)}],
                },
                "addressType": "IPv4",
                "ports": Value::from_iter(service["spec"]["ports"].items().iter().map(port)),
                "endpoints": Value::from_iter(self.backends(service).iter().map(|ip| json!({"addresses": [ip]}))),
            });
            match self.api.get("endpointslices", &key(service)) {
                None => self.add("endpointslices", &key(service).0, name(service), slice),
                Some(old) if ["ports", "endpoints"].iter().all(|field| old[field] == slice[field]) => {}
                Some(_) => drop(self.api.patch("endpointslices", &key(service), &slice)),
            }
        }
    }

    fn collect_garbage(&mut self) {
        let all =
            NAMESPACED.iter().flat_map(|plural| self.api.all(plural).into_iter().map(move |it| (plural, it)));
        let all = Vec::from_iter(all);
        let uids = BTreeSet::from_iter(all.iter().map(|(_, it)| uid(it)));
        let ending = Vec::from_iter(self.api.all("namespaces").into_iter().filter(|it| is_deleting(it)));
        for (plural, object) in all.iter().filter(|(_, it)| !is_deleting(it)) {
            let owner = object["metadata"]["ownerReferences"][0]["uid"].as_str();
            let is_ending = ending.iter().any(|it| object["metadata"]["namespace"] == name(it));
            if is_ending || owner.is_some_and(|owner| !uids.contains(owner)) {
                let _ = self.api.delete(plural, &key(object), &json!({}));
            }
        }
        for empty in ending.iter().filter(|it| all.iter().all(|(_, object)| key(object).0 != name(it))) {
            let _ = self.api.patch("namespaces", &key(empty), &json!({"metadata": {"finalizers": null}}));
        }
    }
}
