//! What the ClusterNetworkPolicies say of each pod, and whose groups depend on more than their own objects.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use kuryr_proto::{ObjectName, Pod};
use kuryr_records::{
    group_set::Owner,
    guardrails::{Guardrails, Standing},
};

use super::{Index, within};

/// What an owner's last plan looked at.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Follows {
    /// The nodes, the classes of peers, and the cluster's record.
    pub terrain: bool,
    pub pods: bool,
    pub balancers: bool,
}

#[derive(Default)]
pub struct Standings {
    /// The empty name stands for a pod without labels, so that a namespace has its groups before its first pod.
    of_pods: HashMap<ObjectName, Arc<Standing>>,
    /// By namespace, how many pods have each.
    counts: BTreeMap<String, BTreeMap<Arc<Standing>, usize>>,
    pub following_terrain: BTreeSet<Owner>,
    pub following_pods: BTreeSet<Owner>,
    pub following_balancers: BTreeSet<Owner>,
}

impl Index {
    /// `None` without ClusterNetworkPolicies, and until its namespace is known.
    pub fn standing(&self, pod: &Pod) -> Option<&Standing> {
        self.standings.of_pods.get(&pod.object_name()).map(Arc::as_ref)
    }

    /// By namespace, and each once.
    pub fn standings(&self) -> impl Iterator<Item = (&String, impl Iterator<Item = &Standing>)> {
        self.standings.counts.iter().map(|(namespace, all)| (namespace, all.keys().map(Arc::as_ref)))
    }

    pub fn follow(&mut self, owner: &Owner, Follows { terrain, pods, balancers }: Follows) {
        let Standings { following_terrain, following_pods, following_balancers, .. } = &mut self.standings;
        for (owners, follows) in
            [(following_terrain, terrain), (following_pods, pods), (following_balancers, balancers)]
        {
            _ = if follows { owners.insert(owner.clone()) } else { owners.remove(owner) };
        }
    }

    /// Whether it has changed.
    pub(super) fn review_standing(&mut self, name: &ObjectName, touched: &mut BTreeSet<Owner>) -> bool {
        if self.guardrails.is_empty() && self.standings.of_pods.is_empty() {
            return false;
        }
        let bare = Pod { namespace: name.namespace.clone(), ..Pod::default() };
        let pod = if name.name.is_empty() { Some(&bare) } else { self.pod(name) };
        let known = pod.zip(self.namespaces.get(&name.namespace)).filter(|_| !self.guardrails.is_empty());
        let policies = within(&self.policies, &name.namespace);
        let after = known.map(|(pod, namespace)| self.guardrails.standing(pod, &namespace.labels, policies));
        let Standings { of_pods, counts, following_terrain, following_balancers, .. } = &mut self.standings;
        if of_pods.get(name).map(Arc::as_ref) == after.as_ref() {
            return false;
        }
        let (all, before) = (counts.entry(name.namespace.clone()).or_default(), of_pods.remove(name));
        let mut has_news = false;
        touched.extend(following_balancers.iter().filter(|_| before.is_some() && after.is_some()).cloned());
        if let Some(before) = before {
            let left = all.remove(&before).unwrap_or(1) - 1;
            all.extend((left > 0).then_some((before, left)));
            has_news = left == 0;
        }
        if let Some(after) = after {
            let entry = all.entry(Arc::new(after));
            of_pods.insert(name.clone(), entry.key().clone());
            let count = entry.or_default();
            (has_news, *count) = (has_news || *count == 0, *count + 1);
        }
        if all.is_empty() {
            counts.remove(&name.namespace);
        }
        if has_news {
            touched.extend(following_terrain.iter().cloned().chain([Owner::Cluster]));
        }
        true
    }

    /// Returns the pods whose standings have changed.
    pub(super) fn review_standings_in(
        &mut self,
        namespace: &str,
        touched: &mut BTreeSet<Owner>,
    ) -> Vec<ObjectName> {
        if self.guardrails.is_empty() && self.standings.of_pods.is_empty() {
            return Vec::new();
        }
        let mut names = Vec::from_iter(self.pods_in(namespace).map(Pod::object_name));
        self.review_standing(&ObjectName::new(namespace, ""), touched);
        names.retain(|name| self.review_standing(name, touched));
        names
    }

    pub(super) fn review_guardrails(&mut self, touched: &mut BTreeSet<Owner>) {
        self.guardrails = Guardrails::new(self.cluster_policies.values());
        for namespace in Vec::from_iter(self.namespaces.keys().cloned()) {
            self.review_standings_in(&namespace, &mut BTreeSet::new());
        }
        touched.extend(self.owners());
    }
}
