//! Policies, their groups, and the policy service.

use serde_json::{Value, json};

use crate::{
    Json, Lab,
    command::Outcome,
    kube::{self, KURYR},
    namespace::Namespace,
    neutron,
    pod::Pod,
    wait::{Seen, eventually, such_that},
    workload::{POLICY, grpc},
};

impl Namespace {
    /// Creates the policy, or replaces its spec. Does not wait.
    pub fn set_policy(&self, name: &str, spec: Value) -> Policy {
        let all = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", self.name);
        let path = format!("{all}/{name}");
        let mut object = kube::get(&path);
        if object.is_null() {
            object = kube::create(&all, &json!({"metadata": {"name": name}, "spec": spec}));
        } else {
            kube::patch(&path, &json!([{"op": "replace", "path": "/spec", "value": spec}]));
        }
        let uid = kube::uid(&object).to_owned();
        Policy { namespace: self.name.clone(), name: name.to_owned(), uid, path }
    }

    /// Also waits until the policy has a complete group. After an edit, that may still be the old one.
    #[track_caller]
    pub fn enforce(&self, name: &str, spec: Value) -> Policy {
        let policy = self.set_policy(name, spec);
        policy.group_id();
        policy
    }
}

#[derive(Clone, Debug)]
pub struct Policy {
    namespace: String,
    name: String,
    uid: String,
    path: String,
}

impl Policy {
    /// The KuryrNetworkPolicy now, or null.
    fn record(&self) -> Value {
        kube::get(&format!("{KURYR}/namespaces/{}/kuryrnetworkpolicies/{}", self.namespace, self.name))
    }

    /// The KuryrGroupSet now, or null.
    pub fn group_set(&self) -> Value {
        kube::get(&format!("{KURYR}/kuryrgroupsets/policy.{}", self.uid))
    }

    /// Waits until its record names a group.
    #[track_caller]
    pub fn group_id(&self) -> String {
        let record = eventually(&format!("the policy {} has a complete group", self.name), || {
            such_that(self.record(), |record| !record["status"]["securityGroupId"].text().is_empty())
        });
        record["status"]["securityGroupId"].text().to_owned()
    }

    /// Its groups in Neutron.
    pub fn groups(&self) -> Vec<Value> {
        let ours = format!("description=kuryr%20cluster%3D{}", kube::cluster_id());
        let prefix = format!("sg/{}-{} ", self.namespace, self.name);
        let mut groups = neutron::list("security_group", &ours);
        groups.retain(|group| group["name"].text().starts_with(&prefix));
        groups
    }

    /// The rules of all its groups.
    pub fn rules(&self) -> Vec<Value> {
        self.groups().iter().flat_map(|group| group["security_group_rules"].items().to_vec()).collect()
    }

    /// Its rules for just this address.
    pub fn rules_naming(&self, ip: &str) -> Vec<Value> {
        let mut rules = self.rules();
        rules.retain(|rule| rule["remote_ip_prefix"].text().split('/').next() == Some(ip));
        rules
    }

    /// Waits for an Event about the policy.
    #[track_caller]
    pub fn event(&self, reason: &str) -> Value {
        kube::await_event(&self.name, &format!("involvedObject.uid={}", self.uid), &[reason], "")
    }

    /// Its Warning Events so far.
    pub fn warnings(&self) -> Vec<Value> {
        kube::list(&format!("/api/v1/events?fieldSelector=involvedObject.uid={},type=Warning", self.uid))
    }

    /// Deletes it, and waits until nothing is left of it in the API or in Neutron.
    #[track_caller]
    pub fn remove(&self) {
        kube::delete(&self.path);
        eventually(&format!("the policy {} is gone, with its records and groups", self.name), || {
            such_that(kube::get(&self.path), Value::is_null)?;
            such_that(self.record(), Value::is_null)?;
            such_that(self.group_set(), Value::is_null)?;
            such_that(self.groups(), Vec::is_empty)
        });
    }
}

const CLUSTER_POLICIES: &str = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";

impl Lab {
    /// Creates a ClusterNetworkPolicy until the test ends, or replaces its spec. Does not wait. It can regroup every pod,
    /// so the test must be exclusive.
    pub fn set_cluster_policy(&self, name: &str, spec: Value) -> ClusterPolicy {
        let path = format!("{CLUSTER_POLICIES}/{name}");
        if kube::get(&path).is_null() {
            let version = "policy.networking.k8s.io/v1alpha2";
            let object = json!({"apiVersion": version, "kind": "ClusterNetworkPolicy", "metadata": {"name": name}, "spec": spec});
            kube::create(CLUSTER_POLICIES, &object);
            let policy = ClusterPolicy(path.clone());
            self.defer(move || policy.remove());
        } else {
            kube::patch(&path, &json!([{"op": "replace", "path": "/spec", "value": spec}]));
        }
        ClusterPolicy(path)
    }
}

pub struct ClusterPolicy(String);

impl ClusterPolicy {
    /// Waits for our condition about its present version.
    #[track_caller]
    pub fn condition(&self) -> Value {
        let is_current =
            |it: &Value| it["status"]["conditions"][0]["observedGeneration"] == it["metadata"]["generation"];
        let object =
            eventually("the cluster policy has a condition", || such_that(kube::get(&self.0), is_current));
        object["status"]["conditions"][0].clone()
    }

    /// If it is the last, this waits until the groups have gone too.
    #[track_caller]
    pub fn remove(&self) {
        kube::delete(&self.0);
        if kube::list(CLUSTER_POLICIES).is_empty() {
            eventually("the cluster policies' groups have gone", || {
                such_that(kube::get(&format!("{KURYR}/kuryrgroupsets/cluster")), Value::is_null)
            });
        }
    }
}

/// Has the policy service compare its groups with Neutron, and repair them.
pub fn sweep() -> Seen {
    POLICY
        .pods()
        .iter()
        .try_for_each(|pod| grpc(pod.node(), POLICY.component, "kuryr.v1.Policy/Sweep").map(drop))
}

/// `kuryr explain`, in the policy service's pod, as a user without a way to the cloud would run it.
pub fn explain(from: &Pod, to: &Pod, port: &str) -> Outcome {
    let line = format!("kuryr explain {}/{} {}/{} {port}", from.namespace, from.name, to.namespace, to.name);
    POLICY.pods()[0].exec(&line).outcome()
}
