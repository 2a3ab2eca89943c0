//! A pod's security groups.

use kuryr_config::GroupsDriver;
use kuryr_records::{
    annotations::{FLOATING_IP, SECURITY_GROUPS},
    group_set::{INGRESS, Membership, Owner, SOLE, memberships, stand_ins},
};

use super::{Reason, Resolved, Resolver, Stall, annotations, refuse};
use crate::model::class::sorted;

impl Resolver<'_> {
    pub(super) fn groups(&mut self) -> Resolved<Vec<String>> {
        let (sets, config, pod) = (self.tenant.inputs.group_sets, self.tenant.config, self.pod);
        let policies = &self.tenant.entry(&pod.namespace).policies;
        let driver = config.kubernetes.groups_driver;
        let mut groups = config.neutron_defaults.pod_security_groups.clone();
        let bound_by = if driver == GroupsDriver::Namespace {
            Some("where pod_security_groups_driver isolates namespaces".to_owned())
        } else {
            let selecting = policies.values().find(|it| it.selects(pod));
            selecting.map(|it| format!("that the NetworkPolicy {} selects", it.name))
        };
        let Some(bound_by) = bound_by else {
            let Some(names) = self.annotation(SECURITY_GROUPS, annotations::names)? else {
                return Ok(sorted(self.in_place_of(groups)));
            };
            let chosen: Vec<_> = names.into_iter().map(|name| self.tenant.group(name)).collect();
            return chosen.into_iter().collect::<Resolved<_>>().map(sorted);
        };
        if pod.annotations.contains_key(SECURITY_GROUPS) {
            let why = format!("{SECURITY_GROUPS} is not for a pod {bound_by}");
            // A live pod must not keep the groups that it chose before the policy came.
            if self.main_port.is_none() {
                return refuse(Reason::NotAllowed, why);
            }
            self.notes.push((Reason::NotAllowed, why));
        }
        let wanted = match driver {
            GroupsDriver::Default => {
                groups = self.in_place_of(groups);
                Vec::new()
            }
            GroupsDriver::Policy => {
                groups.clear();
                let node = self.node.map_or("", |node| &node.uid);
                memberships(pod, node, policies.values()).unwrap_or_default()
            }
            GroupsDriver::Namespace => {
                let legacy = &config.namespace_sg;
                groups = self.in_place_of(groups);
                groups.extend(match pod.namespace.as_str() {
                    "default" => legacy.sg_allow_from_namespaces.clone(),
                    _ => legacy.sg_allow_from_default.clone(),
                });
                let owner = Owner::Namespace(self.tenant.namespace.ok_or(Stall::Pending)?.uid.clone());
                vec![Membership { owner, key: SOLE.to_owned(), generation: 0 }]
            }
        };
        let carried = self.main_port.map_or(&[][..], |port| &port.groups);
        for Membership { mut owner, key, generation } in wanted {
            if owner == Owner::Defaults && key == INGRESS && self.is_exposed() {
                let (exposed, defaults) =
                    (sets.get(&Owner::Exposed), &config.neutron_defaults.pod_security_groups);
                if stand_ins(exposed, defaults).is_none_or(|all| defaults.iter().any(|id| !all.contains(id)))
                {
                    owner = Owner::Exposed;
                    groups.extend(self.carried(&Owner::Exposed));
                }
            }
            let id = sets.get(&owner).and_then(|set| {
                // A group that is being edited may still allow what the new version denies. Those who have it keep
                // it, or the edit would break what both versions allow; nobody else gets it yet.
                set.groups.get(&key).filter(|id| set.generation == generation || carried.contains(id))
            });
            self.groups_to_come |= id.is_none();
            groups.extend(id.cloned());
        }
        groups.extend(self.carried(&Owner::Router));
        Ok(sorted(groups))
    }

    /// The owner's groups that name this very pod.
    fn carried(&self, owner: &Owner) -> Vec<String> {
        let Some(set) = self.tenant.inputs.group_sets.get(owner) else { return Vec::new() };
        let keys = set.carriers.get(&self.pod.carrier()).into_iter().flat_map(|carried| &carried.keys);
        keys.filter_map(|key| set.groups.get(key)).cloned().collect()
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
            groups.extend(of_node.cloned().into_iter().chain(self.carried(&Owner::Exposed)));
        }
        Vec::from_iter(groups)
    }
}
