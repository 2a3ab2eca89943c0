//! Whether the rules of a new pod's peers name it yet.

use std::{collections::BTreeSet, time::Duration};

use kuryr_config::GroupsDriver;
use kuryr_proto::{KuryrGroupSet, NetworkPolicy, ObjectName, Pod, Selector, network_policy::Peer};
use kuryr_records::{group_set::Owner, ledger::Port};

use super::{Index, Labels, Touched};

/// For a policy service that may be down, and for policies of namespaces that the pod has no ties to.
const SHORT: Duration = Duration::from_secs(5);
/// For rules that Neutron is making.
const LONG: Duration = Duration::from_secs(30);

/// What a held port waits for, from the mildest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    AtMost(Duration),
    /// With no deadline, and for this reason.
    Refused(String),
}

/// Every namespace that the policy's peers select has one of these labels. `None` stands for any namespace.
fn reach(policy: Option<&NetworkPolicy>) -> BTreeSet<Option<(String, String)>> {
    let peers = policy.into_iter().flat_map(|it| it.rules()).flat_map(|rule| &rule.peers);
    let labels =
        |selector: &Selector| match selector.terms.iter().find(|it| !it.negated && !it.values.is_empty()) {
            Some(term) => {
                Vec::from_iter(term.values.iter().map(|value| Some((term.key.clone(), value.clone()))))
            }
            None => vec![None],
        };
    peers.flat_map(|peer| &peer.namespaces).flat_map(labels).collect()
}

impl Index {
    fn labels_of(&self, namespace: &str) -> Option<&Labels> {
        self.namespace(namespace).object.as_ref().map(|it| &it.labels)
    }

    /// Before the policy is stored.
    pub(super) fn index_reach(&mut self, name: &ObjectName, policy: Option<&NetworkPolicy>) {
        let before = self.namespace(&name.namespace).policies.get(&name.name);
        for (labels, present) in [(reach(before), false), (reach(policy), true)] {
            labels.iter().for_each(|label| self.far_reaching.set(label, name, present));
        }
    }

    /// The policies that name the pod as a peer.
    pub(super) fn naming<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a NetworkPolicy> {
        let is_enforced = self.config.kubernetes.groups_driver == GroupsDriver::Policy;
        let (labels, around) =
            (&self.placements[&pod.object_name()].template.labels, self.labels_of(&pod.namespace));
        let own_labels = around.into_iter().flatten().map(|(key, value)| Some((key.clone(), value.clone())));
        let far =
            BTreeSet::from_iter(own_labels.chain([None]).flat_map(|label| self.far_reaching.get(&label)));
        let far = far
            .into_iter()
            .filter(|it| it.namespace != pod.namespace)
            .map(|it| &self.namespace(&it.namespace).policies[&it.name]);
        self.namespace(&pod.namespace).policies.values().chain(far).filter(move |policy| {
            let names = |peer: &Peer| {
                let is_near = || policy.namespace == pod.namespace;
                peer.is_pods()
                    && peer
                        .namespaces
                        .as_ref()
                        .map_or_else(is_near, |it| around.is_some_and(|own| it.matches(own)))
                    && peer.pods.as_ref().is_none_or(|it| it.matches(labels))
            };
            is_enforced && policy.rules().flat_map(|rule| &rule.peers).any(names)
        })
    }

    /// Whether the namespace is the pod's own, or one that its own policies single out. No other can hold it up.
    fn is_tied(&self, pod: &Pod, namespace: &str) -> bool {
        let labels = &self.placements[&pod.object_name()].template.labels;
        let own = self.namespace(&pod.namespace).policies.values();
        let own = own.filter(|policy| policy.pods.as_ref().is_none_or(|it| it.matches(labels)));
        let mut chosen =
            own.flat_map(|it| it.rules()).flat_map(|rule| &rule.peers).flat_map(|it| &it.namespaces);
        namespace == pod.namespace
            || chosen.any(|it| {
                it.terms.iter().any(|term| !term.negated)
                    && self.labels_of(namespace).is_some_and(|own| it.matches(own))
            })
    }

    pub(super) fn wait_of(&self, pod: &Pod, port: &Port) -> Option<Wait> {
        let own = Vec::from_iter(port.addresses.iter().map(|it| it.ip.to_string()));
        let wait = |policy: &NetworkPolicy| {
            let Some(record) = self.group_sets.get(&Owner::Policy(policy.uid.clone())) else {
                return Some(Wait::AtMost(SHORT));
            };
            let is_pending = own.iter().any(|it| record.pending.contains(it));
            if !is_pending && own.iter().all(|it| record.addresses.contains(it)) {
                return None;
            }
            match (self.is_tied(pod, &policy.namespace), is_pending, record.problem.as_str()) {
                (true, true, "") => Some(Wait::AtMost(LONG)),
                (true, true, why) => {
                    Some(Wait::Refused(format!("the policy {} cannot admit it: {why}", policy.object_name())))
                }
                (true, ..) | (false, _, "") => Some(Wait::AtMost(SHORT)),
                (false, ..) => None,
            }
        };
        self.naming(pod).filter_map(wait).max()
    }

    pub(super) fn wake_unadmitted(
        &self,
        before: &KuryrGroupSet,
        after: &KuryrGroupSet,
        touched: &mut Touched,
    ) {
        let known = BTreeSet::from_iter(&before.addresses);
        let new = after.addresses.iter().filter(|it| !known.contains(it));
        let addresses = new.chain(&before.pending).chain(&after.pending).filter_map(|text| text.parse().ok());
        let homes = BTreeSet::from_iter(addresses.flat_map(|address| self.homes.get(&address)));
        let waits = |name: &&String| self.node(name).ports().iter().any(|port| port.unadmitted);
        touched.nodes.extend(homes.into_iter().filter(waits).cloned());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use kuryr_config::Config;
    use kuryr_proto::{
        Namespace,
        network_policy::{Rule, Rules},
        object::Body,
        selector::Term,
    };
    use kuryr_runtime::stream::Change;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn selector() -> impl Strategy<Value = Selector> {
        let term = ("[ab]", prop::collection::vec("[xy]", 0..3), any::<bool>());
        let term = term.prop_map(|(key, values, negated)| Term { key, values, negated });
        prop::collection::vec(term, 0..3).prop_map(|terms| Selector { terms })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_pod_is_named_by_just_those_policies_whose_last_version_selects_its_namespace(
            labels in prop::collection::btree_map("[ab]", "[xy]", 0..3),
            edits in prop::collection::vec(("[pq]", prop::collection::vec(selector(), 0..3)), 0..6),
        ) {
            let config = Config::from_text("[kubernetes]\npod_security_groups_driver = policy").unwrap();
            let (mut index, mut expected) = (Index::new(Arc::new(config)), BTreeSet::new());
            let pod = Pod { namespace: "near".into(), ..Default::default() };
            let namespace = Namespace { name: "near".into(), labels: labels.clone(), ..Default::default() };
            index.apply([Body::Namespace(namespace), Body::Pod(pod.clone())].map(Change::Upsert));
            for (name, selectors) in edits {
                expected.remove(&name);
                expected.extend(selectors.iter().any(|it| it.matches(&labels)).then(|| name.clone()));
                let peers = selectors.into_iter().map(|it| Peer { namespaces: Some(it), ..Default::default() }).collect();
                let ingress = Some(Rules { rules: vec![Rule { peers, ..Default::default() }] });
                let policy = NetworkPolicy { namespace: "far".into(), name, ingress, ..Default::default() };
                index.apply([Change::Upsert(Body::NetworkPolicy(policy))]);
            }
            prop_assert!(index.naming(&pod).map(|it| &it.name).eq(&expected));
        }
    }
}
