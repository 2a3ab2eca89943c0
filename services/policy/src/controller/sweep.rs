//! Lists the cluster's groups, on a timer. A difference only makes an owner read its groups again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use kuryr_cloud::{
    Mark, Ownership,
    neutron::{AddressGroup, Neutron, SecurityGroup},
};
use kuryr_config::{Config, GroupsDriver};
use kuryr_proto::SweepGroupsResponse;
use kuryr_records::group_set::Owner;
use kuryr_runtime::{
    controller::{
        Handle,
        orphans::{DeletionLimit, Orphan},
    },
    sharding::shards::Shards,
};

use super::{Contents, GroupController, Message, site};
use crate::{desired::owner_of, diff::Observed, index::Shared};

pub struct Sweep {
    pub config: Arc<Config>,
    pub index: Shared,
    pub ownership: Ownership,
    pub neutron: Neutron,
    pub shards: Shards,
    pub limit: DeletionLimit,
    pub groups: Handle<GroupController>,
}

pub fn contents(Observed { groups, address_groups }: &Observed) -> Contents {
    let rules = |it: &SecurityGroup| it.rules.iter().map(|rule| &rule.id).chain(&it.tags).cloned().collect();
    let addresses = |it: &AddressGroup| it.addresses.iter().map(ToString::to_string).collect();
    let sets = address_groups.iter().map(|(id, it)| (id.clone(), addresses(it)));
    groups.iter().map(|(id, it)| (id.clone(), rules(it))).chain(sets).collect()
}

impl Sweep {
    pub async fn run(&self, max_orphans: u32) -> Result<SweepGroupsResponse> {
        let defaults =
            self.read_defaults().await.context("cannot read [neutron_defaults] pod_security_groups");
        let groups = self.neutron.marked::<SecurityGroup>(&self.ownership, Mark::Cluster, &[]).await?;
        let sets = match self.neutron.marked::<AddressGroup>(&self.ownership, Mark::Cluster, &[]).await {
            Err(error) if error.is_unknown_or_forbidden() && !self.config.policy.address_groups => Vec::new(),
            listed => listed?,
        };
        let (count, mut found) = (groups.len() as u32, BTreeMap::<Owner, Observed>::new());
        for (owner, group) in groups.into_iter().filter_map(|it| Some((owner_of(&it.name)?, it))) {
            found.entry(owner).or_default().groups.insert(group.id.clone(), group);
        }
        for (owner, group) in sets.into_iter().filter_map(|it| Some((owner_of(&it.name)?, it))) {
            found.entry(owner).or_default().address_groups.insert(group.id.clone(), group);
        }
        let (mut owners, collector) =
            (self.index.lock().owners(), self.limit.collector(&self.shards, max_orphans));
        let orphans =
            found.keys().filter(|it| !owners.contains(it)).map(|it| Orphan::new(&it.to_string(), it.clone()));
        owners.extend(collector.admit("sets of security groups", orphans));
        let withheld = collector.end();
        owners.retain(|owner| self.shards.holds(&owner.to_string()));
        for owner in &owners {
            self.groups
                .leave(owner.clone(), Message::Listed(contents(&found.remove(owner).unwrap_or_default())));
        }
        self.groups.revisit(owners).await;
        defaults.map(|()| SweepGroupsResponse { groups: count, withheld })
    }

    async fn read_defaults(&self) -> Result<()> {
        if self.config.kubernetes.groups_driver != GroupsDriver::Policy {
            self.groups.leave(Owner::Defaults, Message::Defaults(BTreeSet::new()));
            return Ok(());
        }
        let rules = site::defaults(&self.neutron, &self.config).await?.into_values().flatten();
        self.groups.leave(Owner::Defaults, Message::Defaults(rules.collect()));
        Ok(())
    }
}
