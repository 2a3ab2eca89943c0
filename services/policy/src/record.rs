//! What policy writes to Kubernetes for one owner: its KuryrGroupSet and, for a policy, the KuryrNetworkPolicy.

use anyhow::{Result, bail};
use k8s_openapi::{
    api::{core::v1 as core, networking::v1::NetworkPolicy},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use kuryr_proto::{self as proto, Kind, selector::Term};
use kuryr_records::{
    KuryrGroupSet, KuryrNetworkPolicy,
    group_set::{Owner, Spec, policy_key},
    network_policy as mirror,
};
use kuryr_runtime::k8s::{failed, finalizers, or_gone};
use serde_json::json;

use crate::Policy;

pub struct Record<'a> {
    pub policy: &'a Policy,
    pub owner: &'a Owner,
    pub stored: Option<proto::KuryrGroupSet>,
}

impl Record<'_> {
    pub fn spec(&self) -> Spec {
        self.stored.clone().map(Spec::from).unwrap_or_default()
    }

    /// Compares and swaps, if there is a difference. A record with nothing in it is deleted.
    pub async fn write(&mut self, spec: Spec) -> Result<()> {
        let (api, name) = (Api::<KuryrGroupSet>::all(self.policy.client.clone()), self.owner.to_string());
        let is_empty =
            spec == Spec { subject: spec.subject.clone(), generation: spec.generation, ..Spec::default() };
        let mut record = KuryrGroupSet::new(&name, spec);
        record.metadata.resource_version =
            self.stored.as_ref().map(|stored| stored.resource_version.to_string());
        let written = match &self.stored {
            None if is_empty => return Ok(()),
            // A new record for an owner that vanished with the old one would lead past the sweep's brake.
            None if !record.spec.subject.is_empty() && !self.owner_exists(&record.spec.subject).await? => {
                bail!("the API server no longer has it")
            }
            None => api.create(&PostParams::default(), &record).await,
            Some(_) if is_empty => {
                let version = Preconditions { resource_version: record.resource_version(), uid: None };
                let deleted = api.delete(&name, &DeleteParams::default().preconditions(version)).await;
                or_gone(deleted).map_err(failed("delete its KuryrGroupSet"))?;
                self.stored = None;
                return Ok(());
            }
            Some(_) if self.spec() == record.spec => return Ok(()),
            Some(_) => api.replace(&name, &PostParams::default(), &record).await,
        };
        let written = proto::KuryrGroupSet::from(written.map_err(failed("write its KuryrGroupSet"))?);
        self.policy.cluster.lock().wrote(self.owner, written.clone());
        self.policy.versions.wrote(Kind::KuryrGroupSet, "", &name, written.resource_version);
        self.stored = Some(written);
        Ok(())
    }

    /// Asks the API server, since the view's lack of an owner is no reason to delete its groups. If the record is
    /// gone too, the cluster has lost its state, and the sweep decides.
    pub async fn has_outlived_its_owner(&self) -> Result<bool> {
        let Some(stored) = &self.stored else { return Ok(true) };
        let records = Api::<KuryrGroupSet>::all(self.policy.client.clone());
        Ok(!self.owner_exists(&stored.subject).await? && uid_of(records, &stored.name).await?.is_some())
    }

    async fn owner_exists(&self, subject: &str) -> Result<bool> {
        let client = self.policy.client.clone();
        let (namespace, name) = subject.split_once('/').unwrap_or(("", subject));
        let (uid, live) = match self.owner {
            // No pod can carry groups that no record lists.
            _ if name.is_empty() => return Ok(false),
            Owner::Defaults | Owner::Router => return Ok(true),
            Owner::Node(uid) => (uid, uid_of::<core::Node>(Api::all(client), name).await?),
            Owner::Namespace(uid) => (uid, uid_of::<core::Namespace>(Api::all(client), name).await?),
            Owner::Policy(uid) => {
                (uid, uid_of::<NetworkPolicy>(Api::namespaced(client, namespace), name).await?)
            }
            Owner::Service(uid) => {
                (uid, uid_of::<core::Service>(Api::namespaced(client, namespace), name).await?)
            }
        };
        Ok(live.as_ref() == Some(uid))
    }

    /// Kubernetes deletes the mirror with its policy.
    pub async fn mirror(&self, shown: &mut Option<(i64, String)>) -> Result<()> {
        let policy = {
            let cluster = self.policy.cluster.lock();
            let name = cluster.names.get(self.owner).filter(|_| matches!(self.owner, Owner::Policy(_)));
            let lasting = |name: &&proto::ObjectName| {
                cluster.namespaces.get(&name.namespace).is_some_and(|it| !it.deleting)
            };
            name.filter(lasting).and_then(|name| cluster.policies.get(name)).cloned()
        };
        let Some((id, policy)) =
            policy.and_then(|it| Some((self.spec().groups.remove(&policy_key(&it))?, it)))
        else {
            return Ok(());
        };
        if *shown == Some((policy.generation, id.clone())) {
            return Ok(());
        }
        let expression = |Term { key, values, negated }: &Term| {
            let operator = [["In", "NotIn"], ["Exists", "DoesNotExist"]][usize::from(values.is_empty())]
                [usize::from(*negated)];
            json!({"key": key, "operator": operator, "values": values})
        };
        let selector = json!({"matchExpressions": Vec::from_iter(policy.pods.iter().flat_map(|it| &it.terms).map(expression))});
        let types = [policy.ingress.as_ref().map(|_| "Ingress"), policy.egress.as_ref().map(|_| "Egress")];
        let spec = mirror::Spec {
            pod_selector: selector.clone(),
            policy_types: types.into_iter().flatten().map(str::to_owned).collect(),
            ingress_sg_rules: Vec::new(),
            egress_sg_rules: Vec::new(),
        };
        let mut record = KuryrNetworkPolicy::new(&policy.name, spec);
        let link = format!(
            "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies/{}",
            policy.namespace, policy.name
        );
        record.annotations_mut().insert(mirror::LINK.to_owned(), link);
        let owner = kuryr_records::owner("NetworkPolicy", &policy.name, &policy.uid);
        record
            .owner_references_mut()
            .push(OwnerReference { api_version: "networking.k8s.io/v1".into(), ..owner });
        record.status = Some(mirror::Status {
            security_group_id: id.clone(),
            security_group_rules: Vec::new(),
            pod_selector: selector,
        });
        let api = Api::<KuryrNetworkPolicy>::namespaced(self.policy.client.clone(), &policy.namespace);
        let applied =
            api.patch(&policy.name, &PatchParams::apply("kuryr-policy").force(), &Patch::Apply(record)).await;
        applied.map_err(failed("write its KuryrNetworkPolicy"))?;
        *shown = Some((policy.generation, id));
        Ok(())
    }
}

async fn uid_of<K: finalizers::Object>(api: Api<K>, name: &str) -> Result<Option<String>> {
    Ok(api
        .get_metadata_opt(name)
        .await
        .map_err(failed("read its owner or its record"))?
        .and_then(|object| object.uid()))
}
