//! What policy tells users: an identity's group, a ClusterNetworkPolicy's condition, and why something waits.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
};
use kuryr_proto::{self as proto, ClusterNetworkPolicy, cluster_network_policy::Condition};
use kuryr_records::{
    KuryrIdentity,
    group_set::{Owner, SOLE},
    guardrails,
    identity::FINALIZER,
};
use kuryr_runtime::{
    controller::Outcome,
    k8s::{events::Subject, failed, finalizers, or_gone},
    process::clock,
};
use serde_json::json;

use super::GroupController;
use crate::desired::cluster::caveats;

const FAILED: &str = "GroupsIncomplete";

impl GroupController {
    fn identities(&self, identity: &proto::KuryrIdentity) -> Api<KuryrIdentity> {
        Api::namespaced(self.client.clone(), &identity.namespace)
    }

    /// Whether it is an identity that is being deleted, and must stay as it is for a rule that names it.
    pub(super) async fn hold_identity(&self, owner: &Owner) -> Result<bool> {
        let Some(identity) = self.index.lock().identity(owner).cloned() else { return Ok(false) };
        if !identity.deleting && !identity.has_finalizer {
            finalizers::add_to_record(&self.identities(&identity), &identity.name, &identity.uid, FINALIZER)
                .await?;
        }
        let Some(id) = self.sole_group(owner).filter(|_| identity.deleting) else { return Ok(false) };
        let mut naming = self.neutron.groups_naming(&id).await?;
        naming.retain(|other| !self.index.lock().is_recorded(other));
        if !naming.is_empty() {
            self.tell_of_foreign_rules(owner, "", &id, &naming);
        }
        Ok(!naming.is_empty())
    }

    fn sole_group(&self, owner: &Owner) -> Option<String> {
        self.index.lock().records.get(owner)?.groups.get(SOLE).cloned()
    }

    /// `subject` is as in the record. If the owner has gone, its namespace is told.
    pub(super) fn tell_of_foreign_rules(
        &self,
        owner: &Owner,
        subject: &str,
        id: &str,
        naming: &BTreeSet<String>,
    ) {
        let index = self.index.lock();
        let mut around = [subject.split('/').next().unwrap_or_default(), "kube-system"].into_iter();
        let namespace = around
            .find_map(|name| index.namespaces.get(name))
            .map(|it| Subject::namespace(&it.name, &it.uid));
        let naming = Vec::from_iter(naming.iter().map(String::as_str)).join(", ");
        let advice = match owner {
            Owner::Identity(_) => "it is deleted once that rule is",
            _ => "no pod carries it any more; name a KuryrIdentity's group there instead",
        };
        let message = format!("a rule of the security group {naming} names the group {id}; {advice}");
        index
            .subject(owner)
            .or(namespace)
            .into_iter()
            .for_each(|it| self.events.warning(it, "KuryrGroupInUse", message.clone()));
    }

    /// Taken before the plan, so that no condition speaks of a later version than that.
    pub(super) fn to_report(&self, owner: &Owner) -> Vec<(ClusterNetworkPolicy, Vec<String>)> {
        let index = self.index.lock();
        let policies = index.cluster_policies.values().filter(|_| *owner == Owner::Cluster);
        policies.map(|policy| (policy.clone(), caveats(&index, &self.config, policy))).collect()
    }

    pub(super) async fn report(
        &self,
        owner: &Owner,
        policies: Vec<(ClusterNetworkPolicy, Vec<String>)>,
        outcome: &Outcome,
    ) -> Result<()> {
        let (identity, record) = {
            let index = self.index.lock();
            (index.identity(owner).cloned(), index.records.get(owner).cloned())
        };
        let problem = record.as_ref().map(|it| it.problem.clone()).filter(|it| !it.is_empty());
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}")).or(problem);
        // While Neutron makes the rules, the condition stays at its earlier generation.
        let policies = policies.into_iter().filter(|_| !matches!(outcome, Ok(Some(Duration::ZERO))));
        for (policy, caveats) in policies {
            self.set_condition(&policy, caveats, problem.as_ref()).await?;
        }
        if let (Some(record), Err(_), Owner::Policy(_)) = (&record, outcome, owner) {
            self.tell_services(record).await?;
        }
        let Some(identity) = identity else { return Ok(()) };
        let (api, group) = (self.identities(&identity), self.sole_group(owner));
        if identity.deleting && identity.has_finalizer && record.is_none() && outcome.is_ok() {
            finalizers::take_off_record(&api, &identity.name, &identity.uid, FINALIZER).await?;
        } else if group.as_ref().is_some_and(|id| *id != identity.group) {
            let patch = Patch::Merge(
                json!({"metadata": {"uid": identity.uid}, "status": {"securityGroupId": group}}),
            );
            or_gone(api.patch_status(&identity.name, &PatchParams::default(), &patch).await)
                .map_err(failed("write its status"))?;
        }
        Ok(())
    }

    async fn set_condition(
        &self,
        policy: &ClusterNetworkPolicy,
        caveats: Vec<String>,
        problem: Option<&String>,
    ) -> Result<()> {
        let (reason, message) = match problem {
            Some(problem) => (FAILED, problem.clone()),
            None if caveats.is_empty() => ("GroupsComplete", "its security groups are complete".into()),
            None => ("NotEnforceable", caveats.join("; ")),
        };
        let (holds, generation) = (problem.is_none() && caveats.is_empty(), policy.generation);
        let wanted = Condition { holds, reason: reason.into(), message, generation };
        // A failure's words differ each time, and each write makes it try again at once.
        let is_same = |it: &Condition| {
            *it == wanted || (it.reason == FAILED && reason == FAILED && it.generation == generation)
        };
        if policy.condition.as_ref().is_some_and(is_same) {
            return Ok(());
        }
        if !holds {
            let subject = Subject::new(guardrails::KIND, "", &policy.name, &policy.uid);
            self.events.warning(subject, "KuryrPolicyNotEnforced", wanted.message.clone());
        }
        let (resource, params) = (guardrails::resource(), PatchParams::apply("kuryr-policy").force());
        let condition = json!({
            "type": guardrails::CONDITION,
            "status": if holds { "True" } else { "False" },
            "reason": reason,
            "message": wanted.message,
            "observedGeneration": generation,
            "lastTransitionTime": clock::now().strftime("%FT%TZ").to_string(),
        });
        let object = json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"name": policy.name, "uid": policy.uid},
            "status": {"conditions": [condition]},
        });
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &resource);
        or_gone(api.patch_status(&policy.name, &params, &Patch::Apply(object)).await)
            .map_err(failed("write a ClusterNetworkPolicy's status"))
    }

    /// A pod that waits for a policy's rules is in no EndpointSlice, so only selectors lead to its Services.
    async fn tell_services(&self, record: &proto::KuryrGroupSet) -> Result<()> {
        let namespace = record.subject.split('/').next().unwrap_or_default();
        let waiting = {
            let index = self.index.lock();
            let pods = record.pending.iter().filter_map(|text| index.pod_at(namespace, text.parse().ok()?));
            Vec::from_iter(pods.filter(|pod| pod.addresses.is_empty()).cloned())
        };
        if waiting.is_empty() {
            return Ok(());
        }
        let services =
            Api::<Service>::namespaced(self.client.clone(), namespace).list(&Default::default()).await;
        for service in services.map_err(failed("list the Services"))? {
            let Some(selector) = service.spec.as_ref().and_then(|it| it.selector.as_ref()) else { continue };
            let is_backend =
                |pod: &&proto::Pod| selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value));
            if let Some(pod) = waiting.iter().find(is_backend) {
                let subject = Subject::new(
                    "Service",
                    namespace,
                    &service.name_any(),
                    &service.uid().unwrap_or_default(),
                );
                let message = format!(
                    "its pod {} does not start, since the policy {} cannot admit it: {}",
                    pod.name, record.subject, record.problem
                );
                self.events.warning(subject, "KuryrNotAdmitted", message);
            }
        }
        Ok(())
    }
}
