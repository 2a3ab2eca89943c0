//! The policy barrier. Watches of two kinds have no order, so the index can have a pod and lack a policy that was
//! there before it. Lists of the namespace's and the cluster's policies show whether it does. Likewise, it can lack
//! a running pod's address.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use futures::future::{try_join, try_join_all};
use k8s_openapi::api::{core::v1::Namespace, networking::v1::NetworkPolicy};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams, ObjectList, PartialObjectMeta},
};
use kuryr_config::GroupsDriver;
use kuryr_records::{guardrails, ledger::State};
use kuryr_runtime::k8s::{failed, status};

use crate::{
    index::Shared,
    live::{live_pod, now},
};

/// Before the recovery ends.
const LAST_LOOK: Duration = Duration::from_secs(1);

fn versions<K: Clone>(list: ObjectList<PartialObjectMeta<K>>) -> BTreeSet<(String, i64)> {
    list.into_iter()
        .map(|it| (it.metadata.uid.unwrap_or_default(), it.metadata.generation.unwrap_or(0)))
        .collect()
}

pub struct Barrier<'a> {
    pub index: &'a Shared,
    pub client: &'a Client,
}

impl Barrier<'_> {
    /// Adds to `cleared` the UIDs of the node's waiting pods for which the index is new enough. False if any is left.
    pub async fn clear_pods(&self, node: &str, cleared: &mut BTreeSet<String>) -> Result<bool> {
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for pod in self.index.lock().node(node).behind_barrier() {
            waiting.entry(pod.namespace.clone()).or_default().push(pod.uid.clone());
        }
        cleared.retain(|uid| waiting.values().any(|uids| uids.contains(uid)));
        waiting.retain(|_, uids| uids.iter().any(|uid| !cleared.contains(uid)));
        let is_enforced = self.index.lock().config.kubernetes.groups_driver == GroupsDriver::Policy;
        let mut current = vec![true; waiting.len()];
        if is_enforced && !waiting.is_empty() {
            let checks = Vec::from_iter(waiting.keys().map(|namespace| self.has_policies_of(namespace)));
            let (has_guardrails, checked) =
                try_join(self.has_cluster_policies(), try_join_all(checks)).await?;
            current = checked.into_iter().map(|it| it && has_guardrails).collect();
        }
        let pods = waiting.into_values().zip(&current);
        cleared.extend(pods.filter(|(_, current)| **current).flat_map(|(uids, _)| uids));
        Ok(current.into_iter().all(|current| current))
    }

    /// Its labels say which ClusterNetworkPolicies apply.
    async fn has_policies_of(&self, namespace: &str) -> Result<bool> {
        let (api, all) =
            (Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace), ListParams::default());
        let needs_labels = !self.index.lock().cluster_policies.is_empty();
        let object = async {
            match needs_labels {
                true => Api::<Namespace>::all(self.client.clone()).get_metadata_opt(namespace).await,
                false => Ok(None),
            }
        };
        let (live, object) =
            try_join(api.list_metadata(&all), object).await.map_err(failed("list the NetworkPolicies"))?;
        let index = self.index.lock();
        let entry = index.namespace(namespace);
        let known = entry.policies.values().map(|it| (it.uid.clone(), it.generation));
        Ok(versions(live) == known.collect()
            && (needs_labels || index.cluster_policies.is_empty())
            && object.is_none_or(|live| entry.object.as_ref().is_some_and(|it| it.labels == *live.labels())))
    }

    async fn has_cluster_policies(&self) -> Result<bool> {
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &guardrails::resource());
        let live = match api.list_metadata(&ListParams::default()).await {
            Err(error) if status(&error) == Some(404) => BTreeSet::new(),
            live => versions(live.map_err(failed("list the ClusterNetworkPolicies"))?),
        };
        Ok(live
            == self
                .index
                .lock()
                .cluster_policies
                .values()
                .map(|it| (it.uid.clone(), it.generation))
                .collect())
    }

    /// While a lost ledger is being rebuilt, a stalled watch must not hide that a pod runs on one of its ports.
    /// Says when to look for the last time.
    pub async fn look_for_started_pods(&self, name: &str) -> Result<Option<Duration>> {
        let node = self.index.lock().node(name).clone();
        let cooling = node.ports().iter().filter(|port| port.state == State::Cooling);
        let Some(end) = cooling.map(|port| port.since).max().filter(|end| *end > now()) else {
            return Ok(None);
        };
        for pod in node.waiting().into_iter().filter(|pod| pod.addresses.is_empty()) {
            let live = live_pod(self.client, &pod.namespace, &pod.name).await?;
            if let Some(live) = live.filter(|live| live.uid == pod.uid && !live.addresses.is_empty()) {
                self.index.change(|it| {
                    it.change(|index, touched| index.learn_addresses(pod, live.addresses, touched))
                });
            }
        }
        let left = (end - LAST_LOOK).duration_since(now());
        Ok(left.is_positive().then(|| left.unsigned_abs()))
    }
}
