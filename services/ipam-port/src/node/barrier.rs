//! The policy barrier. Watches of two kinds have no order, so the index can have a pod and lack a policy that was
//! there before it. Lists of the namespace's and the cluster's policies show whether it does. Likewise, it can lack
//! a pod's newest labels, or a running pod's address.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use futures::future::{try_join, try_join_all, try_join3};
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

type Labels = BTreeMap<String, String>;
/// Each object's UID and generation.
type Versions = BTreeSet<(String, i64)>;

fn versions<K: Clone>(list: ObjectList<PartialObjectMeta<K>>) -> Versions {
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

struct Waiting {
    name: String,
    uid: String,
    labels: Labels,
}

/// The node's pods that have yet to pass, by namespace.
fn uncleared(index: &Index, node: &str, cleared: &mut Cleared) -> BTreeMap<String, Vec<Waiting>> {
    forget_outdated(index, node, cleared);
    let mut left = BTreeMap::<_, Vec<_>>::new();
    for pod in index.node(node).behind_barrier().into_iter().filter(|pod| !cleared.contains_key(&pod.uid)) {
        let Some(labels) = index.pod_labels(pod).cloned() else { continue };
        let waiting = Waiting { name: pod.name.clone(), uid: pod.uid.clone(), labels };
        left.entry(pod.namespace.clone()).or_default().push(waiting);
    }
    left
}

/// Whose labels a policy could go by. The others decide nothing, and cost no call.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Labelled {
    Nothing,
    Pods,
    PodsAndNamespace,
}

impl Labelled {
    fn of(index: &Index, namespace: &str) -> Self {
        match (index.cluster_policies.is_empty(), index.namespace(namespace).policies.is_empty()) {
            (true, true) => Self::Nothing,
            (true, false) => Self::Pods,
            (false, _) => Self::PodsAndNamespace,
        }
    }
}

/// What the API server had of a namespace.
struct Live {
    policies: Versions,
    read: Labelled,
    labels: Option<Labels>,
    has_relabelled_pods: bool,
}

impl Live {
    /// A first policy can reach the index during the reads, which then fall short.
    fn agrees_with(&self, index: &Index, namespace: &str) -> bool {
        let entry = index.namespace(namespace);
        self.policies == entry.policies.values().map(|it| (it.uid.clone(), it.generation)).collect()
            && self.read >= Labelled::of(index, namespace)
            && !self.has_relabelled_pods
            && self
                .labels
                .as_ref()
                .is_none_or(|live| entry.object.as_ref().is_some_and(|it| it.labels == *live))
    }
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
            let reads = Vec::from_iter(waiting.iter().map(|(namespace, pods)| self.read(namespace, pods)));
            let (guardrails, live) = try_join(self.cluster_policies(), try_join_all(reads)).await?;
            let index = self.index.lock();
            let known = index.cluster_policies.values().map(|it| (it.uid.clone(), it.generation));
            let has_guardrails = guardrails == known.collect();
            let each = waiting.keys().zip(live);
            current = each.map(|(name, live)| has_guardrails && live.agrees_with(&index, name)).collect();
        }
        let pods = waiting.into_values().zip(&current).filter(|(_, current)| **current);
        cleared.extend(pods.flat_map(|(pods, _)| pods).map(|pod| (pod.uid, pod.labels)));
        Ok(current.into_iter().all(|current| current))
    }

    async fn read(&self, namespace: &str, pods: &[Waiting]) -> Result<Live> {
        let read = Labelled::of(&self.index.lock(), namespace);
        let policies = async {
            let api = Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace);
            api.list_metadata(&ListParams::default()).await.map_err(failed("list the NetworkPolicies"))
        };
        let object = async {
            if read < Labelled::PodsAndNamespace {
                return Ok(None);
            }
            let api = Api::<Namespace>::all(self.client.clone());
            api.get_metadata_opt(namespace).await.map_err(failed("read a namespace's labels"))
        };
        let pods = pods.iter().filter(|_| read >= Labelled::Pods);
        let relabelled = try_join_all(Vec::from_iter(pods.map(|pod| self.is_relabelled(namespace, pod))));
        let (policies, object, relabelled) = try_join3(policies, object, relabelled).await?;
        Ok(Live {
            policies: versions(policies),
            read,
            labels: object.map(|it| it.labels().clone()),
            has_relabelled_pods: relabelled.contains(&true),
        })
    }

    async fn is_relabelled(&self, namespace: &str, pod: &Waiting) -> Result<bool> {
        let live = Api::<Pod>::namespaced(self.client.clone(), namespace).get_metadata_opt(&pod.name).await;
        // A static pod's mirror can be missing for a while, or be made anew.
        Ok(live
            .map_err(failed("read a pod's labels"))?
            .is_some_and(|it| it.metadata.uid.as_ref() == Some(&pod.uid) && *it.labels() != pod.labels))
    }

    async fn cluster_policies(&self) -> Result<Versions> {
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &guardrails::resource());
        match api.list_metadata(&ListParams::default()).await {
            Err(error) if status(&error) == Some(404) => Ok(Versions::new()),
            live => live.map(versions).map_err(failed("list the ClusterNetworkPolicies")),
        }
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
            cleared.extend(left.into_values().flatten().map(|pod| (pod.uid, pod.labels)));
        }
    }

    #[test]
    fn no_pod_passes_with_its_labels_unread_when_a_first_policy_arrives_during_the_reads() {
        let mut index = Index::new(Arc::new(Config::from_text("").unwrap()));
        let live = |read| Live {
            policies: [("uid".into(), 1)].into(),
            read,
            labels: None,
            has_relabelled_pods: false,
        };
        let early = live(Labelled::of(&index, "shop"));
        index.apply([Change::Upsert(Body::NetworkPolicy(kuryr_proto::NetworkPolicy {
            namespace: "shop".into(),
            name: "first".into(),
            uid: "uid".into(),
            generation: 1,
            ..Default::default()
        }))]);
        assert!(!early.agrees_with(&index, "shop"));
        assert!(live(Labelled::of(&index, "shop")).agrees_with(&index, "shop"));
    }
}
