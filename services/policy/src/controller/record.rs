//! What policy writes to Kubernetes for one owner: its KuryrGroupSet and, for a policy, the KuryrNetworkPolicy.

use std::sync::Arc;

use anyhow::{Result, bail};
use k8s_openapi::api::{core::v1 as core, networking::v1::NetworkPolicy};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use kuryr_proto::{self as proto, ObjectName, selector::Term};
use kuryr_records::{
    KuryrGroupSet, KuryrIdentity, KuryrNetworkPolicy,
    group_set::{Owner, Spec, policy_key},
    network_policy as mirror,
};
use kuryr_runtime::{
    k8s::{
        failed,
        finalizers::{self, live_uid},
    },
    stream::store::{Edit, RecordStore},
};
use serde_json::{Map, Value, json};

/// The generation and the group that a KuryrNetworkPolicy shows.
pub type Shown = (i64, String);

pub struct Record<'a> {
    pub client: &'a Client,
    pub store: &'a RecordStore<proto::KuryrGroupSet>,
    pub owner: &'a Owner,
    pub stored: Option<Arc<proto::KuryrGroupSet>>,
}

impl Record<'_> {
    pub fn spec(&self) -> Spec {
        self.stored.as_deref().cloned().map(Spec::from).unwrap_or_default()
    }

    /// Compares and swaps, if there is a difference. A record with nothing in it is deleted.
    pub async fn write(&mut self, spec: Spec) -> Result<()> {
        let is_empty =
            spec == Spec { subject: spec.subject.clone(), generation: spec.generation, ..Spec::default() };
        let name = ObjectName::new("", &self.owner.to_string());
        let edit = match &self.stored {
            None if is_empty => return Ok(()),
            // A new record for an owner that vanished with the old one would lead past the limit on deletions.
            None if !spec.subject.is_empty() && !self.owner_exists(&spec.subject).await? => {
                bail!("the API server no longer has it")
            }
            Some(_) if is_empty => Edit::Delete,
            Some(_) if self.spec() == spec => return Ok(()),
            _ => Edit::Put(KuryrGroupSet::new(&name.name, spec)),
        };
        self.stored = self.store.write(&name, self.stored.as_deref(), edit).await?;
        Ok(())
    }

    /// Asks the API server, since the index's lack of an owner is no reason to delete its groups. If the record is
    /// gone too, the cluster has lost its state, and the sweep decides.
    pub async fn has_outlived_its_owner(&self) -> Result<bool> {
        let Some(stored) = &self.stored else { return Ok(true) };
        let records = Api::<KuryrGroupSet>::all(self.client.clone());
        Ok(!self.owner_exists(&stored.subject).await? && live_uid(records, &stored.name).await?.is_some())
    }

    async fn owner_exists(&self, subject: &str) -> Result<bool> {
        let client = self.client.clone();
        let (namespace, name) = subject.split_once('/').unwrap_or(("", subject));
        let (uid, live) = match self.owner {
            // No pod can carry groups that no record lists.
            _ if name.is_empty() => return Ok(false),
            Owner::Defaults | Owner::Exposed | Owner::Router | Owner::Cluster => return Ok(true),
            Owner::Identity(uid) => {
                (uid, live_uid::<KuryrIdentity>(Api::namespaced(client, namespace), name).await?)
            }
            Owner::Node(uid) => (uid, live_uid::<core::Node>(Api::all(client), name).await?),
            Owner::Namespace(uid) => (uid, live_uid::<core::Namespace>(Api::all(client), name).await?),
            Owner::Policy(uid) => {
                (uid, live_uid::<NetworkPolicy>(Api::namespaced(client, namespace), name).await?)
            }
            Owner::Service(uid) => {
                (uid, live_uid::<core::Service>(Api::namespaced(client, namespace), name).await?)
            }
        };
        Ok(live.as_ref() == Some(uid))
    }

    fn mirrors(&self, policy: &proto::NetworkPolicy) -> Api<KuryrNetworkPolicy> {
        Api::namespaced(self.client.clone(), &policy.namespace)
    }

    /// The ID that the original has recorded, or that a tenant has made up.
    pub async fn original_group(&self, policy: &proto::NetworkPolicy) -> Result<Option<String>> {
        let record = self.mirrors(policy).get_opt(&policy.name).await;
        let status = record.map_err(failed("read its KuryrNetworkPolicy"))?.and_then(|record| record.status);
        Ok(status.map(|status| status.security_group_id).filter(|id| !id.is_empty()))
    }

    /// Only once the KuryrGroupSet lists the original's group: the policy's finalizer is what makes us look for it.
    pub async fn release(&self, policy: &proto::NetworkPolicy) -> Result<()> {
        if let Some(uid) = live_uid(self.mirrors(policy), &policy.name).await? {
            finalizers::take_off_record(&self.mirrors(policy), &policy.name, &uid, mirror::FINALIZER).await?;
        }
        let policies = Api::<NetworkPolicy>::namespaced(self.client.clone(), &policy.namespace);
        finalizers::set(&policies, &policy.name, &policy.uid, mirror::FINALIZER, false).await
    }

    /// Kubernetes deletes the mirror with its policy.
    pub async fn mirror(&self, policy: &proto::NetworkPolicy, shown: &mut Option<Shown>) -> Result<()> {
        let Some(id) = self.spec().groups.remove(&policy_key(policy)) else { return Ok(()) };
        if *shown == Some((policy.generation, id.clone())) {
            return Ok(());
        }
        let record = KuryrNetworkPolicy::of(policy, selector_as_written(policy), id.clone());
        let params = PatchParams::apply(mirror::MANAGER).force();
        let applied = self.mirrors(policy).patch(&policy.name, &params, &Patch::Apply(record)).await;
        applied.map_err(failed("write its KuryrNetworkPolicy"))?;
        *shown = Some((policy.generation, id));
        Ok(())
    }
}

fn selector_as_written(policy: &proto::NetworkPolicy) -> Value {
    let mut selector = Value::Object(Map::new());
    let (mut terms, mut expressions) = (policy.pods.iter().flat_map(|it| &it.terms), Vec::new());
    for Term { key, values, .. } in terms.by_ref().take(policy.match_labels as usize) {
        selector["matchLabels"][key] = json!(values.first());
    }
    for Term { key, values, negated } in terms {
        expressions.push(match values.is_empty() {
            true => json!({"key": key, "operator": if *negated { "DoesNotExist" } else { "Exists" }}),
            false => json!({"key": key, "operator": if *negated { "NotIn" } else { "In" }, "values": values}),
        });
    }
    if !expressions.is_empty() {
        selector["matchExpressions"] = json!(expressions);
    }
    selector
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_has_the_selector_in_the_form_that_it_was_written_in() {
        let term = |key: &str| Term { key: key.into(), values: vec!["db".into()], negated: false };
        let terms =
            vec![term("app"), term("role"), Term { key: "old".into(), values: vec![], negated: true }];
        let policy = proto::NetworkPolicy {
            pods: Some(proto::Selector { terms }),
            match_labels: 1,
            ..Default::default()
        };
        let expressions = json!([{"key": "role", "operator": "In", "values": ["db"]}, {"key": "old", "operator": "DoesNotExist"}]);
        assert_eq!(
            selector_as_written(&policy),
            json!({"matchLabels": {"app": "db"}, "matchExpressions": expressions})
        );
        assert_eq!(selector_as_written(&Default::default()), json!({}));
    }
}
