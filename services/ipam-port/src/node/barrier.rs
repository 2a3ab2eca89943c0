//! The policy barrier. Watches of two kinds have no order, so the index can have a pod and lack a policy that was
//! there before it. Lists of the namespace's and the cluster's policies show whether it does. Likewise, it can lack
//! a pod's newest labels, or a running pod's address.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use futures::future::{try_join, try_join_all};
use k8s_openapi::api::{
    core::v1::{Namespace, Pod},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams, ObjectList, PartialObjectMeta},
};
use kuryr_config::GroupsDriver;
use kuryr_records::{guardrails, ledger::State};
use kuryr_runtime::k8s::{failed, status};

use super::state::Cleared;
use crate::{
    index::{Index, Shared},
    live::{live_pod, now},
};

/// Before the recovery ends.
const LAST_LOOK: Duration = Duration::from_secs(1);

fn versions<K: Clone>(list: ObjectList<PartialObjectMeta<K>>) -> BTreeSet<(String, i64)> {
    list.into_iter()
        .map(|it| (it.metadata.uid.unwrap_or_default(), it.metadata.generation.unwrap_or(0)))
        .collect()
}

/// Keeps the pods that are still behind the barrier with the same labels. Policies older than a pod's labels could give it
/// a group that it never had a right to.
pub fn forget_outdated(index: &Index, node: &str, cleared: &mut Cleared) {
    if !cleared.is_empty() {
        let pods = index.node(node).behind_barrier();
        let now = BTreeMap::from_iter(pods.into_iter().map(|pod| (&pod.uid, index.pod_labels(pod))));
        cleared.retain(|uid, then| now.get(uid) == Some(&Some(then)));
    }
}

/// The node's pods that have yet to pass, by namespace.
fn uncleared(index: &Index, node: &str, cleared: &mut Cleared) -> BTreeMap<String, Cleared> {
    forget_outdated(index, node, cleared);
    let mut left = BTreeMap::<_, Cleared>::new();
    for pod in index.node(node).behind_barrier().into_iter().filter(|pod| !cleared.contains_key(&pod.uid)) {
        let Some(labels) = index.pod_labels(pod) else { continue };
        left.entry(pod.namespace.clone()).or_default().insert(pod.uid.clone(), labels.clone());
    }
    left
}

pub struct Barrier<'a> {
    pub index: &'a Shared,
    pub client: &'a Client,
}

impl Barrier<'_> {
    /// Adds to `cleared` the node's waiting pods for which the index is new enough. False if any is left.
    pub async fn clear_pods(&self, node: &str, cleared: &mut Cleared) -> Result<bool> {
        let waiting = uncleared(&self.index.lock(), node, cleared);
        let is_enforced = self.index.lock().config.kubernetes.groups_driver == GroupsDriver::Policy;
        let mut current = vec![true; waiting.len()];
        if is_enforced && !waiting.is_empty() {
            let checks = Vec::from_iter(waiting.iter().map(async |(namespace, pods)| {
                let both =
                    try_join(self.has_policies_of(namespace), self.has_labels_of(node, namespace, pods));
                both.await.map(|(policies, labels)| policies && labels)
            }));
            let (has_guardrails, checked) =
                try_join(self.has_cluster_policies(), try_join_all(checks)).await?;
            current = checked.into_iter().map(|it| it && has_guardrails).collect();
        }
        let pods = waiting.into_values().zip(&current);
        cleared.extend(pods.filter(|(_, current)| **current).flat_map(|(pods, _)| pods));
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

    /// Without a policy they decide nothing, and cost no call.
    async fn has_labels_of(&self, node: &str, namespace: &str, pods: &Cleared) -> Result<bool> {
        let known = {
            let index = self.index.lock();
            if index.cluster_policies.is_empty() && index.namespace(namespace).policies.is_empty() {
                return Ok(true);
            }
            let waiting = index.node(node).behind_barrier().into_iter();
            Vec::from_iter(waiting.filter_map(|pod| Some((pod.name.clone(), pods.get(&pod.uid)?))))
        };
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let reads = Vec::from_iter(known.iter().map(|(name, _)| api.get_metadata_opt(name)));
        let live = try_join_all(reads).await.map_err(failed("read a pod's labels"))?;
        // A static pod's mirror can be missing for a while.
        Ok(live
            .iter()
            .zip(&known)
            .all(|(live, (_, labels))| live.as_ref().is_none_or(|it| it.labels() == *labels)))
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use kuryr_config::Config;
    use kuryr_proto::{Node, Pod, object::Body, pod::Life};
    use kuryr_runtime::stream::Change;

    use super::*;

    #[test]
    fn a_waiting_pod_passes_the_barrier_again_when_its_labels_change_and_only_then() {
        let mut index = Index::new(Arc::new(Config::from_text("").unwrap()));
        index.apply([Change::Upsert(Body::Node(Node { name: "a".into(), ..Node::default() }))]);
        let mut cleared = Cleared::new();
        for (app, has_finalizer, must_pass) in
            [("web", false, true), ("web", true, false), ("db", true, true)]
        {
            index.apply([Change::Upsert(Body::Pod(Pod {
                namespace: "shop".into(),
                name: "pod".into(),
                uid: "uid".into(),
                node: "a".into(),
                life: Life::Live.into(),
                labels: [("app".into(), app.into())].into(),
                has_finalizer,
                ..Pod::default()
            }))]);
            let left = uncleared(&index, "a", &mut cleared);
            assert_eq!((left.contains_key("shop"), cleared.is_empty()), (must_pass, must_pass), "{app}");
            cleared.extend(left.into_values().flatten());
        }
    }
}
