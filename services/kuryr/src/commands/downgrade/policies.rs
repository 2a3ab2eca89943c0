//! Hands NetworkPolicies back so that no running pod opens meanwhile.
//!
//! The original cannot inherit our groups: it never compares one with Neutron. Left to itself, it regroups a whole
//! namespace for each policy that is new to it, all at once. A pod whose own policy lags then gets a group that lacks
//! rules, or `pod_security_groups`.
//!
//! So each policy gets a record that seems applied and selects nobody. The original then writes the true selector
//! together with the rules, and regroups only the pods that it selects.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::{core::v1 as core, networking::v1::NetworkPolicy};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use kuryr_config::GroupsDriver;
use kuryr_proto::{self as proto, ObjectName, Pod};
use kuryr_records::{
    KuryrNetworkPolicy,
    network_policy::{FINALIZER, MANAGER},
};
use kuryr_runtime::k8s::{failed, finalizers, or_gone};
use serde_json::{Value, json};

use super::Handover;
use crate::operator::{api_of, list_all};

/// The original regroups a pod as soon as it sees that these differ from the pod's labels and address.
const SEEN_LABELS: &str = "openstack.org/kuryr-pod-label";
const SEEN_ADDRESS: &str = "openstack.org/kuryr-pod-ip";

/// The annotations with which the original leaves the pod alone.
fn as_seen(pod: &Pod) -> Value {
    let labels = Some(&pod.labels).filter(|labels| !labels.is_empty());
    json!({SEEN_LABELS: json!(labels).to_string(), SEEN_ADDRESS: pod.addresses.first()})
}

impl Handover<'_> {
    /// Needs the ledgers, so it comes before they go.
    pub(super) async fn hand_over_policies(&self) -> Result<()> {
        let name_of =
            |it: &KuryrNetworkPolicy| ObjectName::new(&it.namespace().unwrap_or_default(), &it.name_any());
        let records = list_all::<KuryrNetworkPolicy>(self.client).await?;
        let mut records = BTreeMap::from_iter(records.into_iter().map(|it| (name_of(&it), it)));
        if self.config.kubernetes.groups_driver == GroupsDriver::Policy {
            let mut live = list_all::<NetworkPolicy>(self.client).await?;
            live.retain(|it| it.metadata.deletion_timestamp.is_none());
            let live = BTreeSet::from_iter(live.iter().filter_map(ResourceExt::uid));
            for (key, policy) in self.cluster.policies.iter().filter(|(_, it)| live.contains(&it.uid)) {
                let is_ending = self.cluster.namespaces.get(&key.namespace).is_none_or(|it| it.deleting);
                if !is_ending && records.remove(key).is_none_or(|it| it.finalizers().is_empty()) {
                    self.hand_over_policy(key, policy).await?;
                }
            }
            for pod in self.cluster.pods.values().filter(|pod| !pod.addresses.is_empty()) {
                self.time_regrouping(pod).await?;
            }
        }
        for mirror in records.values().filter(|it| it.finalizers().is_empty()) {
            self.delete(api_of(self.client, mirror), &mirror.name_any()).await?;
        }
        Ok(())
    }

    async fn hand_over_policy(&self, key: &ObjectName, policy: &proto::NetworkPolicy) -> Result<()> {
        if !self.consent.to_write(format!("the KuryrNetworkPolicy {key}"))? {
            return Ok(());
        }
        // If ours starts again instead, this makes it take the record's finalizer off too.
        let policies = Api::<NetworkPolicy>::namespaced(self.client.clone(), &key.namespace);
        finalizers::set(&policies, &key.name, &policy.uid, FINALIZER, true).await?;
        let nobody = json!({"matchLabels": {"kuryr-selects": "nobody"}});
        let mut record = KuryrNetworkPolicy::of(policy, nobody, String::new());
        record.finalizers_mut().push(FINALIZER.to_owned());
        let api = Api::<KuryrNetworkPolicy>::namespaced(self.client.clone(), &key.namespace);
        let applied = api.patch(&key.name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(record)).await;
        applied.map(drop).map_err(failed(&format!("write the KuryrNetworkPolicy {key}")))
    }

    /// A pod that a policy selects waits for that policy's group. Another leaves our groups at once.
    async fn time_regrouping(&self, pod: &Pod) -> Result<()> {
        let from = self.cluster.policies.range(ObjectName::new(&pod.namespace, "")..);
        let mut policies = from.map(|(_, it)| it).take_while(|it| it.namespace == pod.namespace);
        let defaults = &self.config.neutron_defaults.pod_security_groups;
        let mut groups = self.cluster.held_by(pod).into_iter().flat_map(|port| port.groups.iter());
        let annotations = if policies.any(|policy| policy.selects(pod)) {
            as_seen(pod)
        } else if groups.any(|id| !defaults.contains(id)) {
            json!({SEEN_LABELS: null, SEEN_ADDRESS: null})
        } else {
            return Ok(());
        };
        if !self.consent.to_write(format!("the original's annotations on the pod {}", pod.object_name()))? {
            return Ok(());
        }
        // Through the status, for the reason given at `finalizers::set`.
        let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": annotations}}));
        let api = Api::<core::Pod>::namespaced(self.client.clone(), &pod.namespace);
        or_gone(api.patch_status(&pod.name, &PatchParams::default(), &patch).await)
            .map_err(failed("annotate a pod"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_without_labels_is_noted_with_null_as_the_original_reads_it() {
        let mut pod = Pod { addresses: vec!["10.0.0.5".into(), "fd00::5".into()], ..Pod::default() };
        assert_eq!(as_seen(&pod), json!({SEEN_LABELS: "null", SEEN_ADDRESS: "10.0.0.5"}));
        pod.labels.insert("app".into(), "db".into());
        assert_eq!(as_seen(&pod)[SEEN_LABELS], r#"{"app":"db"}"#);
    }
}
