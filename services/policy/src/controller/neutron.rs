//! One owner's groups in Neutron: reading them, and making the changes of a diff.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use kuryr_cloud::{
    Error, ErrorKind, Mark, Marked, Owned, Ownership,
    neutron::{self, Neutron, VALUES_PER_FILTER},
};
use kuryr_proto::{KuryrGroupSet, NetworkPolicy};
use tokio::time::Instant;

use crate::{
    desired::{Desired, owner_of},
    diff::{Changes, Observed},
    model::rule::{Remote, Rule},
};

/// Keeps one call well within its deadline, and lets other owners' calls in between.
const RULES_PER_CALL: usize = 50;
/// Neutron can take a second for each rule, so calls stay this small until one has been `QUICK`.
const FIRST_CALL: usize = 10;
const QUICK: Duration = Duration::from_secs(1);

pub struct Groups<'a> {
    pub neutron: &'a Neutron,
    pub ownership: &'a Ownership,
    pub observed: Observed,
}

/// The groups that could not be deleted.
#[derive(Default)]
pub struct Kept {
    /// Neutron knows of a port with one of them that no ledger shows.
    pub is_in_use: bool,
    /// Each with somebody else's groups whose rules name it.
    pub named: Vec<(String, BTreeSet<String>)>,
}

fn filters<'a>(key: &'a str, values: &'a [String]) -> impl Iterator<Item = Vec<(&'a str, &'a str)>> {
    values.chunks(VALUES_PER_FILTER).map(move |values| values.iter().map(|it| (key, it.as_str())).collect())
}

fn by_id<T: Marked>(own: Owned<T>) -> (String, Owned<T>) {
    (own.id().to_owned(), own)
}

impl Groups<'_> {
    /// Those that the record lists, the strays, and those that are desired.
    pub async fn read(
        &mut self,
        desired: &Desired,
        record: Option<&KuryrGroupSet>,
        strays: &[String],
    ) -> Result<(), Error> {
        let listed = record.iter().flat_map(|it| it.groups.values().chain(&it.others));
        let mut ids = Vec::from_iter(listed.chain(strays).cloned());
        let names = Vec::from_iter(desired.groups.keys().map(|key| desired.name_of(key)));
        for filters in filters("id", &ids).chain(filters("name", &names)) {
            for found in self.neutron.security_groups(&filters).await? {
                self.observed.groups.extend(self.prove(&found.name.clone(), found, desired, record));
            }
        }
        ids.retain(|id| !self.observed.groups.contains_key(id));
        let names = Vec::from_iter(desired.address_groups.keys().map(|key| desired.name_of(key)));
        for filters in filters("id", &ids).chain(filters("name", &names)) {
            let found = match self.neutron.address_groups(&filters).await {
                Err(error) if error.is_unknown_or_forbidden() && names.is_empty() => break,
                found => found?,
            };
            for found in found {
                self.observed.address_groups.extend(self.prove(&found.name.clone(), found, desired, record));
            }
        }
        Ok(())
    }

    fn prove<T: Marked>(
        &self,
        name: &str,
        found: T,
        desired: &Desired,
        record: Option<&KuryrGroupSet>,
    ) -> Option<(String, Owned<T>)> {
        let is_named = owner_of(name).is_some_and(|owner| owner.to_string() == desired.owner);
        match is_named && found.description() == self.ownership.description {
            true => self.ownership.claim(found, Mark::Cluster),
            false => Ownership::recorded_group(found, record?),
        }
        .map(by_id)
    }

    /// The original's group, where its KuryrNetworkPolicy says to look.
    pub async fn adopt(&mut self, id: &str, policy: &NetworkPolicy, project: &str) -> Result<(), Error> {
        let found = self.neutron.security_groups(&[("id", id)]).await?.into_iter().filter(|it| it.id == id);
        let adopted = found.filter_map(|it| self.ownership.adopt_group(it, policy, project));
        self.observed.groups.extend(adopted.map(by_id));
        Ok(())
    }

    pub async fn create(&mut self, desired: &Desired, changes: &Changes) -> Result<(), Error> {
        let (neutron, ownership, project) = (self.neutron, self.ownership, &desired.project);
        let groups = changes.new_groups.iter().map(async |key| {
            neutron.create_security_group(ownership.label(project, &desired.name_of(key))).await
        });
        let made = join_all(Vec::from_iter(groups)).await;
        self.observed.groups.extend(made.iter().flatten().cloned().map(by_id));
        made.into_iter().try_for_each(|it| it.map(drop))?;
        for key in &changes.new_address_groups {
            let made = neutron.create_address_group(ownership.label(project, &desired.name_of(key))).await?;
            self.observed.address_groups.extend([by_id(made)]);
        }
        Ok(())
    }

    /// Pods' rules first, and no more than `room`. It starts no call after `until`.
    pub async fn add(
        &mut self,
        desired: &Desired,
        changes: &Changes,
        mut room: usize,
        until: Option<Instant>,
    ) -> Result<(), Error> {
        for (id, missing) in &changes.missing_addresses {
            let Some(group) = self.observed.address_groups.get_mut(id) else { continue };
            for addresses in missing.chunks(10 * RULES_PER_CALL) {
                self.neutron.set_addresses(group, addresses, true).await?;
            }
        }
        let is_for_pods = |rule: &Rule| {
            matches!(rule.remote, Remote::AddressGroup(_) | Remote::Group(_))
                || rule.host().is_some_and(|it| desired.addresses.contains(&it))
        };
        let mut size = FIRST_CALL;
        for (id, missing) in &changes.missing_rules {
            let Some(group) = self.observed.groups.get_mut(id) else { continue };
            let mut missing = Vec::from_iter(missing);
            missing.sort_by_key(|rule| !is_for_pods(rule));
            missing.truncate(room);
            room -= missing.len();
            let mut rules =
                Vec::from_iter(missing.into_iter().map(neutron::Rule::from)).into_iter().peekable();
            while rules.peek().is_some() && until.is_none_or(|until| Instant::now() < until) {
                let (begun, rules) = (Instant::now(), Vec::from_iter(rules.by_ref().take(size)));
                self.neutron.create_rules(group, &rules).await?;
                size = if begun.elapsed() < QUICK { RULES_PER_CALL } else { FIRST_CALL };
            }
        }
        Ok(())
    }

    /// Goes on past a failure, since each of these leaves something open.
    pub async fn remove(&mut self, changes: &Changes) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (id, surplus) in &changes.surplus_rules {
            let Some(group) = self.observed.groups.get_mut(id) else { continue };
            outcome = outcome.and(self.neutron.delete_rules(group, surplus).await);
        }
        for (id, surplus) in &changes.surplus_addresses {
            let Some(group) = self.observed.address_groups.get_mut(id) else { continue };
            outcome = outcome.and(self.neutron.set_addresses(group, surplus, false).await);
        }
        outcome
    }

    /// One that somebody else's rule names only loses its own rules, since that rule would go with it.
    pub async fn delete(&mut self, ids: &[String], is_ours: impl Fn(&String) -> bool) -> Result<Kept, Error> {
        let mut kept = Kept::default();
        for id in ids {
            let mut naming = self.neutron.groups_naming(id).await?;
            naming.retain(|other| !self.observed.groups.contains_key(other) && !is_ours(other));
            if let Some(group) = self.observed.groups.get_mut(id).filter(|_| !naming.is_empty()) {
                let rules = group.rules.iter().map(|it| it.id.clone()).collect();
                self.neutron.delete_rules(group, &rules).await?;
                kept.named.push((id.clone(), naming));
                continue;
            }
            match self.neutron.delete(&self.observed.groups[id]).await {
                Err(error) if error.kind() == ErrorKind::Conflict => kept.is_in_use = true,
                deleted => deleted.map(|()| drop(self.observed.groups.remove(id)))?,
            }
        }
        Ok(kept)
    }

    pub async fn delete_address_groups(&mut self, changes: &Changes) -> Result<(), Error> {
        for id in &changes.retired_address_groups {
            self.neutron.delete(&self.observed.address_groups[id]).await?;
            self.observed.address_groups.remove(id);
        }
        Ok(())
    }

    pub async fn tag(&mut self) -> Result<(), Error> {
        for group in self.observed.groups.values_mut() {
            self.neutron.complete_tags(self.ownership, group).await?;
        }
        Ok(())
    }
}
