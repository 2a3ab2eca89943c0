//! One owner's groups in Neutron: finding them, and taking them to a plan.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use ipnet::IpNet;
use kuryr_cloud::{
    Error, ErrorKind,
    neutron::{self, AddressGroup, SecurityGroup, VALUES_PER_FILTER},
};
use kuryr_records::group_set::Owner;

use crate::{
    Policy,
    rule::{Remote, Rule},
    translate::Plan,
};

/// Keeps one call well within its deadline, and lets other owners' calls in between.
const RULES_PER_CALL: usize = 50;

/// As last read or written, by ID.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub groups: BTreeMap<String, SecurityGroup>,
    pub address_groups: BTreeMap<String, AddressGroup>,
}

/// The IDs of those that answer a plan, by key.
#[derive(Clone, Debug, Default)]
pub struct Chosen {
    pub groups: BTreeMap<String, String>,
    pub address_groups: BTreeMap<String, String>,
}

impl Chosen {
    fn resolve(&self, rule: &Rule) -> Rule {
        let id = |own: &BTreeMap<String, String>, key: &String| own.get(key).unwrap_or(key).clone();
        let remote = match &rule.remote {
            Remote::AddressGroup(key) => Remote::AddressGroup(id(&self.address_groups, key)),
            Remote::Group(key) => Remote::Group(id(&self.groups, key)),
            other => other.clone(),
        };
        Rule { remote, ..rule.clone() }
    }
}

/// The original's name first, then what tells namesakes apart.
fn name_of(owner: &Owner, plan: &Plan, key: &str) -> String {
    format!("{} {owner}/{key}", plan.title.chars().take(150).collect::<String>())
}

pub fn owner_of(name: &str) -> Option<Owner> {
    Owner::parse(name.rsplit_once(' ')?.1.split_once('/')?.0)
}

fn filters<'a>(key: &'a str, values: &'a [String]) -> impl Iterator<Item = Vec<(&'a str, &'a str)>> {
    values
        .chunks(VALUES_PER_FILTER)
        .map(move |values| values.iter().map(|value| (key, value.as_str())).collect())
}

impl Policy {
    /// Reads those with these IDs, and those that the plan would make.
    pub(crate) async fn observe(
        &self,
        owner: &Owner,
        plan: &Plan,
        ids: &[String],
    ) -> Result<Observed, Error> {
        let names =
            |keys: Vec<&String>| keys.into_iter().map(|key| name_of(owner, plan, key)).collect::<Vec<_>>();
        let (group_names, set_names) =
            (names(plan.groups.keys().collect()), names(plan.address_groups.keys().collect()));
        let is_own = |name: &str, description: &str| {
            *description == self.marks.description && owner_of(name).as_ref() == Some(owner)
        };
        let mut observed = Observed::default();
        for filters in filters("id", ids).chain(filters("name", &group_names)) {
            let found = self.neutron.security_groups(&filters).await?.into_iter();
            // A tenant can rename a group of theirs, and it is still the one that pods carry.
            let own = found.filter(|it| ids.contains(&it.id) || is_own(&it.name, &it.description));
            observed.groups.extend(own.map(|group| (group.id.clone(), group)));
        }
        let others: Vec<_> = ids.iter().filter(|id| !observed.groups.contains_key(*id)).cloned().collect();
        for filters in filters("id", &others).chain(filters("name", &set_names)) {
            let found = match self.neutron.address_groups(&filters).await {
                Err(error) if error.is_unknown_or_forbidden() && set_names.is_empty() => break,
                found => found?.into_iter(),
            };
            let own = found.filter(|it| ids.contains(&it.id) || is_own(&it.name, &it.description));
            observed.address_groups.extend(own.map(|group| (group.id.clone(), group)));
        }
        Ok(observed)
    }

    /// Makes the groups that are missing. `recorded` are those that pods carry now. After a failure, `chosen`
    /// has those that exist.
    pub(crate) async fn choose(
        &self,
        owner: &Owner,
        plan: &Plan,
        recorded: &BTreeMap<String, String>,
        observed: &mut Observed,
        chosen: &mut Chosen,
    ) -> Result<(), Error> {
        let mut failure = None;
        // Anyone can make a namesake in a project of their own.
        let fits = |key: &str, name: &str, project: &str| {
            name == name_of(owner, plan, key) && project == plan.project
        };
        let groups = plan.groups.keys().map(async |key| {
            let known = recorded.get(key).and_then(|id| observed.groups.get(id));
            let group = match known
                .or_else(|| observed.groups.values().find(|it| fits(key, &it.name, &it.project_id)))
            {
                Some(group) => return Ok::<_, Error>((key.clone(), group.id.clone(), None)),
                None => {
                    self.neutron
                        .create_security_group(self.marks.label(&plan.project, &name_of(owner, plan, key)))
                        .await?
                }
            };
            Ok((key.clone(), group.id.clone(), Some(group)))
        });
        for outcome in join_all(groups.collect::<Vec<_>>()).await {
            let Ok((key, id, made)) = outcome.map_err(|error| failure = Some(error)) else { continue };
            observed.groups.extend(made.map(|group| (id.clone(), group)));
            chosen.groups.insert(key, id);
        }
        for key in plan.address_groups.keys() {
            let group = match observed.address_groups.values().find(|it| fits(key, &it.name, &it.project_id))
            {
                Some(group) => group.clone(),
                None => {
                    let made = self
                        .neutron
                        .create_address_group(
                            self.marks.label(&plan.project, &name_of(owner, plan, key)),
                            &[],
                        )
                        .await;
                    let Ok(group) = made.map_err(|error| failure = Some(error)) else { continue };
                    group
                }
            };
            chosen.address_groups.insert(key.clone(), group.id.clone());
            observed.address_groups.insert(group.id.clone(), group);
        }
        failure.map_or(Ok(()), Err)
    }

    pub(crate) async fn add_what_is_missing(
        &self,
        plan: &Plan,
        chosen: &Chosen,
        observed: &mut Observed,
    ) -> Result<(), Error> {
        for (key, id) in &chosen.address_groups {
            let present = BTreeSet::from_iter(observed.address_groups[id].addresses.clone());
            let wanted = plan.address_groups[key].iter().map(|address| IpNet::from(*address));
            for addresses in
                Vec::from_iter(wanted.filter(|it| !present.contains(it))).chunks(10 * RULES_PER_CALL)
            {
                observed.address_groups.insert(id.clone(), self.neutron.add_addresses(id, addresses).await?);
            }
        }
        for (key, id) in &chosen.groups {
            let Some(group) = observed.groups.get_mut(id) else { continue };
            let present: BTreeSet<_> = group.rules.iter().map(Rule::from).collect();
            let missing = plan.groups[key]
                .iter()
                .map(|rule| chosen.resolve(rule))
                .filter(|rule| !present.contains(rule));
            for rules in Vec::from_iter(missing.map(|rule| neutron::Rule::from(&rule))).chunks(RULES_PER_CALL)
            {
                let made = self.neutron.create_rules(group, rules).await?;
                group.rules.extend(made);
            }
        }
        Ok(())
    }

    /// Goes on past a failure, since each of these leaves something open. A rule stays while the wider one that
    /// replaces it is missing.
    pub(crate) async fn remove_what_is_surplus(
        &self,
        plan: &Plan,
        chosen: &Chosen,
        observed: &mut Observed,
    ) -> Result<(), Error> {
        let mut outcomes = Vec::new();
        for (key, id) in &chosen.groups {
            let Some(group) = observed.groups.get_mut(id) else { continue };
            let wanted: BTreeSet<_> = plan.groups[key].iter().map(|rule| chosen.resolve(rule)).collect();
            let present: BTreeSet<_> = group.rules.iter().map(Rule::from).collect();
            let is_needed = |rule: &Rule| {
                wanted.contains(rule) || wanted.difference(&present).any(|it| it.contains(rule))
            };
            let surplus: Vec<_> =
                group.rules.extract_if(.., |rule| !is_needed(&Rule::from(&*rule))).collect();
            outcomes.extend(join_all(surplus.iter().map(|rule| self.neutron.delete_rule(&rule.id))).await);
        }
        for (key, id) in &chosen.address_groups {
            let wanted: BTreeSet<_> =
                plan.address_groups[key].iter().map(|address| IpNet::from(*address)).collect();
            let mut surplus = observed.address_groups[id].addresses.clone();
            surplus.retain(|address| !wanted.contains(address));
            if !surplus.is_empty() {
                let removed = self.neutron.remove_addresses(id, &surplus).await;
                outcomes.push(removed.map(|group| drop(observed.address_groups.insert(id.clone(), group))));
            }
        }
        outcomes.into_iter().collect()
    }

    /// Deletes what the plan has no use for and nothing holds on to. False if Neutron knows of a holder that no
    /// ledger shows.
    pub(crate) async fn delete_retired(
        &self,
        chosen: &Chosen,
        observed: &mut Observed,
    ) -> Result<bool, Error> {
        let mut unhindered = true;
        for id in Vec::from_iter(observed.groups.keys().cloned()) {
            if !chosen.groups.values().any(|own| *own == id) && !self.cluster.lock().is_carried(&id) {
                match self.neutron.delete_security_group(&id).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => unhindered = false,
                    deleted => deleted.map(|()| drop(observed.groups.remove(&id)))?,
                }
            }
        }
        let rules = observed.groups.values().flat_map(|group| &group.rules);
        let named: BTreeSet<_> = rules.filter_map(|rule| rule.remote_address_group_id.clone()).collect();
        for id in Vec::from_iter(observed.address_groups.keys().cloned()) {
            if !chosen.address_groups.values().any(|own| *own == id) && !named.contains(&id) {
                self.neutron.delete_address_group(&id).await?;
                observed.address_groups.remove(&id);
            }
        }
        Ok(unhindered)
    }

    /// No create call takes them.
    pub(crate) async fn tag(&self, observed: &mut Observed) -> Result<(), Error> {
        for group in observed.groups.values_mut() {
            if let Some(tags) = self.marks.completed_tags(&group.tags) {
                self.neutron.set_security_group_tags(&group.id, &tags).await?;
                group.tags = tags;
            }
        }
        Ok(())
    }
}
