//! A pod's security groups.

use kuryr_config::GroupsDriver;
use kuryr_records::{
    annotations::{FLOATING_IP, SECURITY_GROUPS},
    group_set::{CLASSES, INGRESS, Owner, SOLE, stand_ins},
    guardrails::{Action, Limits, Standing},
    membership::{Membership, additions, memberships, of_defaults, of_node},
};

use super::{Inputs, Reason, Resolved, Resolver, Stall, annotations, refuse};
use crate::model::class::sorted;

impl Resolver<'_> {
    pub(super) fn groups(&mut self) -> Resolved<Vec<String>> {
        let (Inputs { group_sets: sets, guardrails, .. }, pod) = (self.tenant.inputs, self.pod);
        let entry = self.tenant.entry(&pod.namespace);
        let standing = match self.tenant.namespace {
            _ if guardrails.is_empty() => Standing::default(),
            Some(namespace) => guardrails.standing(pod, &namespace.labels, entry.policies.values()),
            None => return Err(Stall::Pending),
        };
        let (mut groups, mut wanted) = self.filters(&standing)?;
        wanted.extend(additions(&standing));
        for identity in entry.identities.values().filter(|it| it.selects(pod)) {
            let owner = Owner::Identity(identity.uid.clone());
            let is_over = identity.deleting && sets.get(&owner).is_none_or(|set| set.groups.is_empty());
            wanted.extend((!is_over).then(|| Membership::new(owner, SOLE)));
        }
        let carried = self.main_port.map_or(&[][..], |port| &port.groups);
        for Membership { owner, key, generation } in wanted {
            let id = sets.get(&owner).and_then(|set| {
                // A group that is being edited may still allow what the new version denies. Those who have it keep
                // it, or the edit would break what both versions allow; nobody else gets it yet.
                set.groups.get(&key).filter(|id| set.generation == generation || carried.contains(id))
            });
            self.groups_to_come |= id.is_none();
            self.transition.is_early |= id.is_none() && owner == Owner::Cluster;
            match id.filter(|id| self.main_port.is_some() && !carried.contains(id)) {
                Some(id) if standing.class.as_ref().is_some_and(|it| it.key == key) => {
                    self.transition.lacking_class = Some(id.clone())
                }
                Some(_) => self.transition.has_new_rules |= owner == Owner::Cluster || Limits::is_in(&key),
                None => {}
            }
            groups.extend(id.cloned());
        }
        // The router is no pod, so only a rule that denies everything stops it.
        if !standing.rules[0].of_addresses().has(Action::Deny) {
            groups.extend(self.carried(&Owner::Router, &Limits::default()));
        }
        let classes = sets.get(&Owner::Cluster).and_then(|set| set.carriers.get(CLASSES));
        let is_class = |id: &&String| classes.is_some_and(|all| all.keys.contains(id));
        let (left, old): (Vec<_>, Vec<_>) =
            carried.iter().filter(|id| !groups.contains(id)).partition(is_class);
        self.transition.has_old_rules = !old.is_empty() && carried.iter().any(|id| is_class(&id));
        self.transition.left_classes = left.into_iter().cloned().collect();
        Ok(sorted(groups))
    }

    /// The groups with the pod's rules: those known by their IDs, and those that policy makes.
    fn filters(&mut self, standing: &Standing) -> Resolved<(Vec<String>, Vec<Membership>)> {
        let (config, pod) = (self.tenant.config, self.pod);
        let (policies, driver) =
            (&self.tenant.entry(&pod.namespace).policies, config.kubernetes.groups_driver);
        let defaults = config.neutron_defaults.pod_security_groups.clone();
        let of_namespace =
            self.tenant.namespace.map(|it| Owner::Namespace(it.uid.clone())).ok_or(Stall::Pending);
        let bound_by = if driver == GroupsDriver::Namespace {
            Some("where pod_security_groups_driver isolates namespaces".to_owned())
        } else {
            let selecting = policies.values().find(|it| it.selects(pod));
            selecting.map(|it| format!("that the NetworkPolicy {} selects", it.name))
        };
        if let Some(bound_by) = bound_by.as_ref().filter(|_| pod.annotations.contains_key(SECURITY_GROUPS)) {
            let why = format!("{SECURITY_GROUPS} is not for a pod {bound_by}");
            // A live pod must not keep the groups that it chose before the policy came.
            if self.main_port.is_none() {
                return refuse(Reason::NotAllowed, why);
            }
            self.notes.push((Reason::NotAllowed, why));
        } else if let Some(names) = self.annotation(SECURITY_GROUPS, annotations::names).transpose() {
            let each = names.map(|all| Vec::from_iter(all.into_iter().map(|name| self.tenant.group(name))));
            let limits = standing.limits([true; 2]);
            return match each.and_then(|all| all.into_iter().collect::<Resolved<Vec<_>>>()) {
                chosen if limits.is_empty() => Ok((chosen?, Vec::new())),
                // Nor may it keep them whole past a Deny, because the annotation has gone wrong since.
                Err(Stall::Refused(reason, why)) if self.main_port.is_some() => {
                    self.notes.push((reason, why));
                    Ok(Default::default())
                }
                chosen => {
                    let owner = of_namespace?;
                    let copy = |id: &String| Membership::new(owner.clone(), limits.key_for(id));
                    Ok((Vec::new(), chosen?.iter().map(copy).collect()))
                }
            };
        }
        let node = self.node.map_or("", |node| &node.uid);
        let wanted = memberships(pod, node, policies.values(), standing);
        Ok(match (driver, wanted) {
            (GroupsDriver::Policy, Some(wanted)) => self.with_exposure(wanted, node, standing),
            (GroupsDriver::Namespace, _) => {
                let (legacy, mut groups) = (&config.namespace_sg, self.in_place_of(defaults));
                groups.extend(match pod.namespace.as_str() {
                    "default" => legacy.sg_allow_from_namespaces.clone(),
                    _ => legacy.sg_allow_from_default.clone(),
                });
                (groups, vec![Membership::new(of_namespace?, SOLE)])
            }
            _ => (self.in_place_of(defaults), Vec::new()),
        })
    }

    /// Swaps the ingress of `pod_security_groups` for its stand-in, if outside can reach the pod.
    fn with_exposure(
        &self,
        mut wanted: Vec<Membership>,
        node: &str,
        standing: &Standing,
    ) -> (Vec<String>, Vec<Membership>) {
        let (open, defaults) =
            (of_defaults(standing, 0), &self.tenant.config.neutron_defaults.pod_security_groups);
        let needs_stand_in = || {
            let all = stand_ins(self.tenant.inputs.group_sets.get(&Owner::Exposed), defaults);
            all.is_none_or(|all| defaults.iter().any(|id| !all.contains(id)))
        };
        if !(self.is_exposed() && wanted.contains(&open[0]) && needs_stand_in()) {
            return (Vec::new(), wanted);
        }
        let limits = standing.limits([true, false]);
        wanted.retain(|it| !open.contains(it));
        wanted.extend([Membership::new(Owner::Exposed, limits.key_for(INGRESS)), of_node(node, standing)]);
        (self.carried(&Owner::Exposed, &limits), wanted)
    }

    /// The owner's groups that name this very pod.
    fn carried(&self, owner: &Owner, limits: &Limits) -> Vec<String> {
        let Some(set) = self.tenant.inputs.group_sets.get(owner) else { return Vec::new() };
        let keys = set.carriers.get(&self.pod.carrier()).into_iter().flat_map(|carried| &carried.keys);
        keys.filter_map(|key| set.groups.get(&limits.key_for(key))).cloned().collect()
    }

    /// Also after the annotation has gone, until its floating IP has.
    fn is_exposed(&self) -> bool {
        self.pod.annotations.contains_key(FLOATING_IP)
            || self.main_port.is_some_and(|port| port.floating.is_some())
    }

    /// `defaults` as they are, unless outside can reach the pod and they admit everything.
    fn in_place_of(&mut self, defaults: Vec<String>) -> Vec<String> {
        if !self.is_exposed() {
            return defaults;
        }
        let sets = self.tenant.inputs.group_sets;
        let Some(mut groups) = stand_ins(sets.get(&Owner::Exposed), &defaults) else {
            self.groups_to_come = true;
            return Vec::new();
        };
        if defaults.iter().any(|id| !groups.contains(id)) {
            // kubelet's probes need not come from the cluster's ranges.
            let of_node =
                self.node.and_then(|node| sets.get(&Owner::Node(node.uid.clone()))?.groups.get(SOLE));
            groups.extend(
                of_node.cloned().into_iter().chain(self.carried(&Owner::Exposed, &Limits::default())),
            );
        }
        Vec::from_iter(groups)
    }
}
