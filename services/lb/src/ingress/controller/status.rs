//! What the router tells Kubernetes: Events, an Ingress's address and a Route's admission.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use k8s_openapi::{api::networking::v1::Ingress, jiff::Timestamp};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use kuryr_proto::routing::Admission;
use kuryr_records::router::NAME;
use kuryr_runtime::k8s::{describe, status};
use serde_json::{Value, json};

use super::IngressController;
use crate::{
    index::routing::{Object, Objects},
    ingress::{
        hosts::{CLAIMED, Hosts, Report},
        pattern::Host,
    },
};

/// So that a flood of new objects does not hold up changes of members.
const WRITES_PER_RUN: usize = 32;

pub fn routes(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("route.openshift.io", "v1", "Route"));
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind),
        None => Api::all_with(client.clone(), &kind),
    }
}

/// What has been said, by UID.
#[derive(Default, PartialEq)]
pub struct Said {
    notes: HashMap<String, BTreeSet<(&'static str, String)>>,
    /// The version whose status was written, which the index may still show.
    statuses: HashMap<String, u64>,
}

#[derive(Debug, PartialEq)]
enum Status {
    Addresses(Vec<String>),
    Admission(Admission),
}

/// `None` if the object's status is right, or has to wait. A host is announced only once it is served.
fn status_due(
    object: &Object,
    report: Option<&Report>,
    address: &str,
    is_served: impl Fn(&Host) -> bool,
) -> Option<Status> {
    let spec = &object.spec;
    let hosts = report.map(|report| &report.hosts).filter(|hosts| !hosts.is_empty());
    if hosts.is_some_and(|hosts| address.is_empty() || !hosts.iter().all(is_served)) {
        return None;
    }
    if !object.is_route {
        let addresses = match (report, hosts) {
            // One that has left our class keeps what another controller has written.
            (None, _) => spec.addresses.iter().filter(|other| *other != address).cloned().collect(),
            (Some(_), hosts) => Vec::from_iter(hosts.map(|_| address.to_owned())),
        };
        return (addresses != spec.addresses).then_some(Status::Addresses(addresses));
    }
    let (notes, host) = (&report?.notes, spec.rules.first()?.host.clone());
    let admission = match hosts {
        Some(_) => Admission { host, admitted: true, ..Admission::default() },
        None => {
            let reason = if notes.contains_key(CLAIMED) { CLAIMED } else { notes.keys().next()? };
            Admission { host, admitted: false, reason: reason.to_owned(), message: join(&notes[reason]) }
        }
    };
    (spec.admission.as_ref() != Some(&admission)).then_some(Status::Admission(admission))
}

fn join(causes: &BTreeSet<String>) -> String {
    Vec::from_iter(causes.iter().map(String::as_str)).join("; ")
}

impl IngressController {
    pub(super) fn send_routing_notes(&self, served: &[&Object], hosts: &Hosts, said: &mut Said) {
        let mut earlier = std::mem::take(&mut said.notes);
        for object in served {
            let (spec, earlier) = (&object.spec, earlier.remove(&object.spec.uid).unwrap_or_default());
            let notes = hosts.reports.get(spec.uid.as_str()).into_iter().flat_map(|report| &report.notes);
            let notes = BTreeSet::from_iter(notes.map(|(reason, causes)| (*reason, join(causes))));
            for (reason, message) in notes.difference(&earlier) {
                tracing::warn!("{} {}/{}: {message}", object.kind(), spec.namespace, spec.name);
                self.events.warning(object.subject(), reason, message.clone());
            }
            said.notes.extend((!notes.is_empty()).then(|| (spec.uid.clone(), notes)));
        }
    }

    /// Returns whether all are right, or wait only for the router.
    pub(super) async fn write_statuses(
        &self,
        objects: &Objects,
        hosts: &Hosts<'_>,
        address: &str,
        is_served: impl Fn(&Host) -> bool,
        said: &mut Said,
    ) -> bool {
        let (earlier, mut written, mut complete) = (std::mem::take(&mut said.statuses), 0, true);
        for object in objects.all() {
            let spec = &object.spec;
            if earlier.get(&spec.uid) != Some(&spec.resource_version) {
                let report = hosts.reports.get(spec.uid.as_str());
                let Some(due) = status_due(object, report, address, &is_served) else { continue };
                if written == WRITES_PER_RUN {
                    complete = false;
                    continue;
                }
                match self.write_status(object, due).await {
                    // For these two, the watcher brings the removal or the newer version.
                    Err(error) if !matches!(status(&error), Some(404 | 409)) => {
                        let message = format!("cannot write the status: {}", describe(&error));
                        self.events.warning(object.subject(), super::ERROR, message);
                        complete = false;
                        continue;
                    }
                    _ => written += 1,
                }
            }
            said.statuses.insert(spec.uid.clone(), spec.resource_version);
        }
        complete
    }

    async fn write_status(&self, Object { spec, .. }: &Object, status: Status) -> Result<(), kube::Error> {
        let (name, params) = (&spec.name, PatchParams::default());
        let metadata = json!({"resourceVersion": spec.resource_version.to_string()});
        let patch = |status: Value| Patch::Merge(json!({"metadata": metadata, "status": status}));
        match status {
            Status::Addresses(addresses) => {
                let entries = Value::from_iter(addresses.iter().map(|ip| json!({"ip": ip})));
                let api = Api::<Ingress>::namespaced(self.cloud.kube.clone(), &spec.namespace);
                let patch = patch(json!({"loadBalancer": {"ingress": entries}}));
                api.patch_status(name, &params, &patch).await.map(drop)
            }
            Status::Admission(Admission { host, admitted, reason, message }) => {
                let api = routes(&self.cloud.kube, Some(&spec.namespace));
                let mut entries =
                    api.get(name).await?.data["status"]["ingress"].as_array().cloned().unwrap_or_default();
                entries.retain(|entry| entry["routerName"] != NAME);
                entries.push(json!({
                    "routerName": NAME,
                    "host": host,
                    "wildcardPolicy": if spec.wildcard_policy.is_empty() { "None" } else { &spec.wildcard_policy },
                    "conditions": [{
                        "type": "Admitted",
                        "status": if admitted { "True" } else { "False" },
                        "reason": reason,
                        "message": message,
                        "lastTransitionTime": format!("{:.0}", Timestamp::now()),
                    }],
                }));
                api.patch_status(name, &params, &patch(json!({"ingress": entries}))).await.map(drop)
            }
        }
    }
}
