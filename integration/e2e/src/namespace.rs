//! Test namespaces, and what Kuryr makes for them in the cloud.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    Json,
    annotation::ATTACHMENT_CONFIG,
    kube,
    lab::NAMESPACE_PREFIX,
    neutron,
    node::Node,
    pod::{Pod, PodSpec},
    wait::{Seen, check, eventually, such_that, within},
};

#[derive(Clone, Debug)]
pub struct Namespace {
    pub name: String,
    uid: String,
}

impl Namespace {
    pub(crate) fn create(annotations: &[(&str, &str)]) -> Self {
        let annotations: BTreeMap<_, _> = annotations.iter().copied().collect();
        let request = json!({"metadata": {"generateName": NAMESPACE_PREFIX, "annotations": annotations}});
        let created = kube::create("/api/v1/namespaces", &request);
        Self { name: kube::name(&created).to_owned(), uid: kube::uid(&created).to_owned() }
    }

    /// For a test that has a whole lab to itself, and cleans up nothing.
    pub fn lasting() -> Self {
        let namespace = Self::create(&[]);
        namespace.await_account();
        namespace
    }

    pub(crate) fn await_account(&self) {
        let account = format!("{}/serviceaccounts/default", self.path());
        eventually("the namespace admits pods", || such_that(kube::get(&account), Value::is_object));
    }

    fn path(&self) -> String {
        format!("/api/v1/namespaces/{}", self.name)
    }

    /// Sets or removes a label.
    pub fn label(&self, key: &str, value: Option<&str>) {
        kube::patch(&self.path(), &json!({"metadata": {"labels": {key: value}}}));
    }

    pub fn pod(&self, name: &str) -> PodSpec {
        PodSpec::new(&self.name, name)
    }

    /// Creates an ordinary pod, and does not wait.
    pub fn start(&self, name: &str, node: Node) -> Pod {
        self.pod(name).on(node).create()
    }

    /// Creates a NetworkAttachmentDefinition; one without a subnet is for another plugin.
    pub fn define_attachment(&self, name: &str, subnet: Option<&str>) {
        self.define_attachment_with(name, subnet.map(|subnet| json!({"subnetId": subnet})));
    }

    pub fn define_attachment_with(&self, name: &str, config: Option<Value>) {
        let mut definition = json!({
            "apiVersion": "k8s.cni.cncf.io/v1",
            "kind": "NetworkAttachmentDefinition",
            "metadata": {"name": name},
        });
        if let Some(config) = config {
            let config = config.to_string();
            definition["metadata"]["annotations"] = json!({ATTACHMENT_CONFIG: config});
        }
        let all = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions", self.name);
        kube::create(&all, &definition);
    }

    /// Its networks or subnets in Neutron.
    pub fn made(&self, kind: &str) -> Vec<Value> {
        let mut all = neutron::list(kind, "");
        all.retain(|piece| piece["name"].text().starts_with(&self.uid));
        all
    }

    /// Succeeds if Neutron has just so many of its networks, subnets, and subnets on the cluster's router.
    pub fn has_pieces(&self, wanted: [usize; 3]) -> Seen {
        let ids = |kind: &str| -> Vec<String> {
            self.made(kind).iter().map(|piece| piece["id"].text().to_owned()).collect()
        };
        let (networks, subnets, mut routed) = (ids("network"), ids("subnet"), neutron::routed_subnets());
        routed.retain(|id| subnets.contains(id));
        check(
            [networks.len(), subnets.len(), routed.len()] == wanted,
            format_args!(
                "{} has the networks {networks:?} and subnets {subnets:?}; routed: {routed:?}",
                self.name
            ),
        )
    }

    pub(crate) fn delete_pods(&self) {
        kube::delete(&format!("{}/pods?gracePeriodSeconds=1", self.path()));
    }

    /// Does not wait.
    pub fn delete(&self) {
        kube::delete(&self.path());
    }

    #[track_caller]
    pub fn await_gone(&self) {
        within(120, &format!("{} is gone", self.name), || such_that(kube::get(&self.path()), Value::is_null));
    }

    /// Waits until it has gone, and checks that all of it has gone from Neutron first. A network outlasts its
    /// ports, so this covers them.
    #[track_caller]
    pub fn await_removed_whole(&self) {
        self.await_gone();
        self.has_pieces([0, 0, 0]).unwrap();
    }
}
