//! Which of policy's groups a pod carries.

use std::collections::BTreeMap;

use kuryr_proto::{NetworkPolicy, Pod};

use crate::{
    group_set::{Owner, SOLE, named_ingress_ports, named_port_key, policy_key},
    guardrails::{DIRECTIONS, Standing},
};

/// One group that a pod is to carry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub owner: Owner,
    pub key: String,
    pub generation: i64,
}

impl Membership {
    /// Of an owner whose keys never change their meaning.
    pub fn new(owner: Owner, key: impl Into<String>) -> Self {
        Self { owner, key: key.into(), generation: 0 }
    }
}

/// Those in place of `pod_security_groups`. `None` for a pod that no policy selects, and that nothing is denied to.
pub fn memberships<'a>(
    pod: &Pod,
    node_uid: &str,
    policies: impl Iterator<Item = &'a NetworkPolicy>,
    standing: &Standing,
) -> Option<Vec<Membership>> {
    let (mut all, mut is_open) = (Vec::new(), [true; 2]);
    for policy in policies.filter(|policy| policy.selects(pod)) {
        let (main, directions) = (policy_key(policy), [policy.ingress.is_some(), policy.egress.is_some()]);
        let names = BTreeMap::from_iter(named_ingress_ports(policy).map(|it| ((&it.name, &it.protocol), it)));
        let named = names.into_values().flat_map(|ports| pod.numbers_of(ports).map(move |it| (ports, it)));
        let of_ingress = standing.limits([true, false]);
        let keys = named.map(|(ports, number)| of_ingress.key_for(&named_port_key(&main, ports, number)));
        let (owner, generation) = (Owner::Policy(policy.uid.clone()), policy.generation);
        let membership = |key| Membership { owner: owner.clone(), key, generation };
        all.extend(keys.chain([standing.limits(directions).key_for(&main)]).map(membership));
        is_open = [0, 1].map(|at| is_open[at] && !directions[at]);
    }
    match all.is_empty() {
        true if !standing.is_limited() => return None,
        true => {}
        false => all.push(of_node(node_uid, standing)),
    }
    all.extend((0..2).filter(|at| is_open[*at]).flat_map(|at| of_defaults(standing, at)));
    Some(all)
}

pub fn of_node(uid: &str, standing: &Standing) -> Membership {
    Membership::new(Owner::Node(uid.to_owned()), standing.node_limits().key_for(SOLE))
}

/// Those with one direction of `pod_security_groups`.
pub fn of_defaults(standing: &Standing, at: usize) -> Vec<Membership> {
    match standing.remaining_keys(at) {
        Some(keys) => keys.map(|key| Membership::new(Owner::Cluster, key)).into(),
        None => vec![Membership::new(Owner::Defaults, DIRECTIONS[at])],
    }
}

/// Those that ClusterNetworkPolicies add to whatever else a pod carries.
pub fn additions(standing: &Standing) -> impl Iterator<Item = Membership> {
    let keys = [
        standing.class.as_ref().map(|it| it.key.clone()),
        standing.accepting_key(0),
        standing.accepting_key(1),
    ];
    keys.into_iter().flatten().map(|key| Membership::new(Owner::Cluster, key))
}
