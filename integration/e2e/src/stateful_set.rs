//! StatefulSets of test pods.

use serde_json::{Value, json};

use crate::{
    Json, kube,
    node::Node,
    pod::{Pod, PodSpec},
    wait::{eventually, such_that},
};

impl PodSpec {
    /// Makes it the template of a StatefulSet of the same name, and does not wait.
    pub fn create_stateful_set(self, replicas: u32) -> StatefulSet {
        let metadata = &self.0["metadata"];
        let set = StatefulSet {
            namespace: metadata["namespace"].text().to_owned(),
            name: metadata["name"].text().to_owned(),
        };
        let labels = json!({"set": set.name});
        let template = json!({
            "metadata": {"labels": labels, "annotations": metadata["annotations"]},
            "spec": self.0["spec"],
        });
        let spec = json!({
            "replicas": replicas,
            "serviceName": set.name,
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},
            "selector": {"matchLabels": labels},
            "template": template,
        });
        kube::create(&set.collection(), &json!({"metadata": {"name": set.name}, "spec": spec}));
        set
    }
}

pub struct StatefulSet {
    namespace: String,
    name: String,
}

impl StatefulSet {
    fn collection(&self) -> String {
        format!("/apis/apps/v1/namespaces/{}/statefulsets", self.namespace)
    }

    /// Waits until the ordinal has a pod that nobody has deleted.
    #[track_caller]
    pub fn pod(&self, ordinal: u32) -> Pod {
        let path = format!("/api/v1/namespaces/{}/pods/{}-{ordinal}", self.namespace, self.name);
        Pod::from(&eventually(&format!("{} has the ordinal {ordinal}", self.name), || {
            such_that(kube::get(&path), |pod| {
                pod.is_object() && pod["metadata"]["deletionTimestamp"].is_null()
            })
        }))
    }

    pub fn scale(&self, replicas: u32) {
        self.change(json!({"replicas": replicas}));
    }

    /// Applies to the pods that it makes from now on.
    pub fn place_on(&self, node: Node) {
        self.change(json!({"template": {"spec": {"nodeName": node.name}}}));
    }

    fn change(&self, spec: Value) {
        let path = format!("{}/{}", self.collection(), self.name);
        kube::patch(&path, &json!({"spec": spec}));
        eventually("the StatefulSet's controller has seen the change", || {
            such_that(kube::get(&path), |set| {
                set["status"]["observedGeneration"] == set["metadata"]["generation"]
            })
        });
    }
}
