//! Compares the cluster's groups with what each owner remembers, on a timer. A difference only makes that owner
//! read its groups again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use kuryr_cloud::neutron::{AddressGroup, SecurityGroup};
use kuryr_proto::SweepGroupsResponse;
use kuryr_records::group_set::Owner;

use crate::{Policy, groups::owner_of, rule::Rule};

/// Each resource's ID, with what it holds.
type Contents = BTreeMap<String, BTreeSet<String>>;

fn of_group(group: &SecurityGroup) -> (String, BTreeSet<String>) {
    (group.id.clone(), group.rules.iter().map(|rule| &rule.id).chain(&group.tags).cloned().collect())
}

fn of_address_group(group: &AddressGroup) -> (String, BTreeSet<String>) {
    (group.id.clone(), group.addresses.iter().map(ToString::to_string).collect())
}

impl Policy {
    pub(crate) async fn sweep(&self, max_orphans: u32) -> Result<SweepGroupsResponse> {
        let defaults =
            self.read_defaults().await.context("cannot read [neutron_defaults] pod_security_groups");
        let marked = [("description", self.marks.description.as_str())];
        let mut groups = self.neutron.security_groups(&marked).await?;
        let mut sets = match self.neutron.address_groups(&marked).await {
            Err(error) if error.is_unknown_or_forbidden() && !self.config.policy.address_groups => Vec::new(),
            listed => listed?,
        };
        groups.retain(|group| group.description == self.marks.description);
        sets.retain(|group| group.description == self.marks.description);
        let mut found = BTreeMap::<Owner, Contents>::new();
        let named = groups
            .iter()
            .map(|it| (&it.name, of_group(it)))
            .chain(sets.iter().map(|it| (&it.name, of_address_group(it))));
        for (owner, (id, content)) in named.filter_map(|(name, content)| Some((owner_of(name)?, content))) {
            found.entry(owner).or_default().insert(id, content);
        }
        let mut owners = self.cluster.lock().owners();
        let orphans = Vec::from_iter(found.keys().filter(|owner| !owners.contains(owner)).cloned());
        let tally = self.brake.begin(&self.events, max_orphans);
        if tally.may_delete(orphans.len(), "sets of security groups") {
            owners.extend(orphans);
        }
        let withheld = tally.end();
        owners.retain(|owner| self.shards.tenure(&owner.to_string()).is_some());
        for owner in &owners {
            let (contents, memory) = (found.remove(owner).unwrap_or_default(), self.memory(owner));
            let mut memory = memory.lock().await;
            let remembered = memory.observed.as_ref().map(|observed| {
                let groups = observed.groups.values().map(of_group);
                groups.chain(observed.address_groups.values().map(of_address_group)).collect::<Contents>()
            });
            if remembered.as_ref() != Some(&contents) {
                (memory.observed, memory.strays) = (None, contents.into_keys().collect());
            }
        }
        self.queue.revisit(owners).await;
        defaults.map(|()| SweepGroupsResponse { groups: groups.len() as u32, withheld })
    }

    async fn read_defaults(&self) -> Result<()> {
        let ids = &self.config.neutron_defaults.pod_security_groups;
        let mut groups =
            self.neutron.security_groups(&Vec::from_iter(ids.iter().map(|id| ("id", id.as_str())))).await?;
        groups.retain(|group| ids.contains(&group.id));
        ensure!(
            ids.iter().all(|id| groups.iter().any(|group| group.id == *id)),
            "Neutron does not have them all"
        );
        *self.defaults.lock() =
            Some(Arc::new(groups.iter().flat_map(|group| &group.rules).map(Rule::from).collect()));
        Ok(())
    }
}
