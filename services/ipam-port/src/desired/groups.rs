//! A pod's security groups.

use kuryr_config::GroupsDriver;
use kuryr_records::{
    annotations::SECURITY_GROUPS,
    group_set::{Membership, Owner, SOLE, memberships},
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
                return Ok(sorted(groups));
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
            GroupsDriver::Default => Vec::new(),
            GroupsDriver::Policy => {
                groups.clear();
                let node = self.node.map_or("", |node| &node.uid);
                memberships(pod, node, policies.values()).unwrap_or_default()
            }
            GroupsDriver::Namespace => {
                let legacy = &config.namespace_sg;
                groups.extend(match pod.namespace.as_str() {
                    "default" => legacy.sg_allow_from_namespaces.clone(),
                    _ => legacy.sg_allow_from_default.clone(),
                });
                let owner = Owner::Namespace(self.tenant.namespace.ok_or(Stall::Pending)?.uid.clone());
                vec![Membership { owner, key: SOLE.to_owned(), generation: 0 }]
            }
        };
        let carried = self.main_port.map_or(&[][..], |port| &port.groups);
        for Membership { owner, key, generation } in wanted {
            let id = sets.get(&owner).and_then(|set| {
                // A group that is being edited may still allow what the new version denies. Those who have it keep
                // it, or the edit would break what both versions allow; nobody else gets it yet.
                set.groups.get(&key).filter(|id| set.generation == generation || carried.contains(id))
            });
            self.groups_to_come |= id.is_none();
            groups.extend(id.cloned());
        }
        if let Some(router) = sets.get(&Owner::Router) {
            let keys = router.carriers.get(&pod.carrier()).into_iter().flat_map(|carried| &carried.keys);
            groups.extend(keys.filter_map(|key| router.groups.get(key)).cloned());
        }
        Ok(sorted(groups))
    }
}
