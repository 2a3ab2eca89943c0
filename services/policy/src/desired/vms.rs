//! Where pods meet the groups of VMs: identities, groups as peers, and groups that pods have chosen.

use std::collections::{BTreeMap, BTreeSet};

use kuryr_cloud::neutron::SecurityGroup;
use kuryr_config::ProjectDriver;
use kuryr_proto::KuryrIdentity;
use kuryr_records::{
    annotations::SECURITY_GROUPS,
    grants::{PEER_GRANT, is_peer_of},
    group_set::SOLE,
};

use super::{
    Translator,
    questions::{Answer, Question},
};
use crate::{
    index::peers::Peers,
    model::rule::{Direction, Remote, Rule, Service},
};

/// For one policy or namespace. Each costs a call to Neutron in every sweep.
const MOST_GROUPS: usize = 100;

impl<'a> Translator<'a> {
    pub(super) fn identity(&mut self, identity: &KuryrIdentity) {
        self.desired.title = format!("identity/{}-{}", identity.namespace, identity.name);
        if !identity.deleting {
            self.desired.allow(SOLE, []);
        }
        let note =
            "its podSelector selects no pod: In and NotIn need values, and the other operators take none";
        self.desired.notes.extend(identity.pods.is_none().then(|| ("KuryrPolicyError", note.to_owned())));
    }

    /// The project whose groups a namespace names by their names.
    fn own_project(&self, namespace: &str) -> Option<String> {
        let driver = match self.config.kubernetes.pod_project_driver {
            ProjectDriver::Default => self.config.kubernetes.namespace_project_driver,
            driver => driver,
        };
        self.config
            .neutron_defaults
            .project_of(driver, self.index.namespaces.get(namespace)?.project.as_deref())
            .ok()
    }

    fn groups_named(&mut self, namespace: &str, name: &str) -> &'a [SecurityGroup] {
        let question =
            self.own_project(namespace).map(|project| Question::Group { project, name: name.to_owned() });
        let question =
            question.filter(|it| self.desired.asked.len() < MOST_GROUPS || self.desired.asked.contains(it));
        if let Some(Answer::Groups(found)) = question.and_then(|it| self.ask(it)) { found } else { &[] }
    }

    pub(super) fn open_to_vms(
        &mut self,
        group: &str,
        direction: Direction,
        services: &[Service],
        peers: &Peers,
    ) {
        let namespace = &peers.policy.namespace;
        for name in &peers.groups {
            let found = self.groups_named(namespace, name).iter();
            let why = match Vec::from_iter(found.filter(|it| is_peer_of(&it.tags, namespace)))[..] {
                [found] => {
                    let remote = Remote::Group(found.id.clone());
                    let rules = services.iter().flat_map(|it| Rule::in_both_families(direction, it, &remote));
                    self.desired.allow(group, rules);
                    continue;
                }
                [] if self.desired.asked.len() >= MOST_GROUPS => {
                    format!("a policy can name {MOST_GROUPS} groups")
                }
                // The same words for what does not exist, so that nobody can probe other projects.
                [] => format!(
                    "there is none with the tag {PEER_GRANT}{namespace}, which the operator can give it"
                ),
                _ => "there are several of that name; give the ID of one".to_owned(),
            };
            self.desired
                .notes
                .insert(("KuryrNotAllowed", format!("the security group {name:?} is left out: {why}")));
        }
    }

    /// A group cannot be carried in part, so a pod to which something is denied gets copies. ipam-port decides
    /// whether it may have the group at all.
    pub(super) fn chosen_groups(&mut self, namespace: &str) {
        let (index, mut wanted) = (self.index, BTreeMap::<_, BTreeSet<_>>::new());
        // Each pod's change leads here, and a namespace can have thousands.
        if index.guardrails.is_empty() {
            return;
        }
        for pod in index.pods_in(namespace) {
            let Some(names) = pod.annotations.get(SECURITY_GROUPS) else { continue };
            let Some(standing) = index.standing(pod) else { continue };
            for name in names
                .split(',')
                .take(MOST_GROUPS)
                .filter(|_| standing.is_limited() && !index.is_isolated(pod))
            {
                wanted.entry(name.trim()).or_default().insert(standing.limits([true; 2]));
            }
        }
        self.desired.title = format!("ns/{namespace}-chosen");
        let open =
            [&self.config.tenants.allowed_security_groups, &self.config.neutron_defaults.pod_security_groups];
        let Some(ground) = (!wanted.is_empty()).then(|| self.ground()).flatten() else { return };
        let project = self.own_project(namespace);
        for (name, all) in wanted.into_iter().filter(|(name, _)| (1..256).contains(&name.len())) {
            let [group] = self.groups_named(namespace, name) else { continue };
            if Some(&group.project_id) == project.as_ref() || open.iter().any(|ids| ids.contains(&group.id)) {
                let rules = group.rules.iter().map(Rule::from).collect();
                all.iter().for_each(|limits| self.allow_within(&ground, &group.id, &rules, limits));
            }
        }
    }
}
