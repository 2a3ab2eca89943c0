//! What differs between one owner's desired groups and those in Neutron.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use kuryr_cloud::{
    Owned,
    neutron::{AddressGroup, SecurityGroup},
};
use kuryr_records::group_set::{CLASSES, Owner, Spec};

use crate::{
    desired::Desired,
    model::rule::{Remote, Rule},
};

/// As last read or written, by ID.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    pub groups: BTreeMap<String, Owned<SecurityGroup>>,
    pub address_groups: BTreeMap<String, Owned<AddressGroup>>,
}

/// To be made in the order of its fields, so that no connection breaks that both the old rules and the new allow.
/// Each stage changes what is due in the next, so the diff is then made again.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// The IDs of the desired groups that exist, by key.
    pub groups: BTreeMap<String, String>,
    /// By key.
    pub new_groups: Vec<String>,
    pub new_address_groups: Vec<String>,
    /// All that follow are by ID.
    pub missing_addresses: Vec<(String, Vec<IpNet>)>,
    pub missing_rules: Vec<(String, Vec<Rule>)>,
    pub surplus_rules: Vec<(String, BTreeSet<String>)>,
    pub surplus_addresses: Vec<(String, Vec<IpNet>)>,
    /// They go once no port has them.
    pub retired_groups: Vec<String>,
    /// No rule names them.
    pub retired_address_groups: Vec<String>,
}

/// `recorded` are the IDs of the groups that pods carry now, by key.
pub fn diff(desired: &Desired, observed: &Observed, recorded: &BTreeMap<String, String>) -> Changes {
    let (mut changes, mut address_groups) = (Changes::default(), BTreeMap::new());
    // Anyone can make a namesake in a project of their own.
    let fits =
        |key: &str, name: &str, project: &str| name == desired.name_of(key) && project == desired.project;
    for (key, addresses) in &desired.address_groups {
        let Some(group) = observed.address_groups.values().find(|it| fits(key, &it.name, &it.project_id))
        else {
            changes.new_address_groups.push(key.clone());
            continue;
        };
        let wanted = BTreeSet::from_iter(addresses.iter().copied().map(IpNet::from));
        let present = BTreeSet::from_iter(group.addresses.iter().copied());
        note(&mut changes.missing_addresses, &group.id, wanted.difference(&present).copied());
        note(&mut changes.surplus_addresses, &group.id, present.difference(&wanted).copied());
        address_groups.insert(key.clone(), group.id.clone());
    }
    for key in desired.groups.keys() {
        let known = recorded.get(key).and_then(|id| observed.groups.get(id));
        match known.or_else(|| observed.groups.values().find(|it| fits(key, &it.name, &it.project_id))) {
            Some(group) => drop(changes.groups.insert(key.clone(), group.id.clone())),
            None => changes.new_groups.push(key.clone()),
        }
    }
    let chosen = BTreeSet::from_iter(changes.groups.values().chain(address_groups.values()).cloned());
    let resolve = |rule: &Rule| {
        let id = |own: &BTreeMap<String, String>, key: &String| own.get(key).unwrap_or(key).clone();
        let remote = match &rule.remote {
            Remote::AddressGroup(key) => Remote::AddressGroup(id(&address_groups, key)),
            Remote::Group(key) => Remote::Group(id(&changes.groups, key)),
            other => other.clone(),
        };
        Rule { remote, ..rule.clone() }
    };
    // Its members are moving to groups that the new rules name.
    let is_left = |id: &String| observed.groups.contains_key(id) && !chosen.contains(id);
    let lingers = |rule: &Rule| matches!(&rule.remote, Remote::Group(id) if is_left(id) || desired.lingering.contains(id));
    for (key, id) in &changes.groups {
        let (wanted, rules) =
            (BTreeSet::from_iter(desired.groups[key].iter().map(resolve)), &observed.groups[id].rules);
        let missing = &wanted - &rules.iter().map(Rule::from).collect();
        // A rule stays while the wider one that replaces it is missing.
        let is_needed = |rule: Rule| {
            wanted.contains(&rule) || lingers(&rule) || missing.iter().any(|it| it.contains(&rule))
        };
        let surplus = rules.iter().filter(|rule| !is_needed(Rule::from(*rule)));
        note(&mut changes.surplus_rules, id, surplus.map(|rule| rule.id.clone()));
        note(&mut changes.missing_rules, id, missing.into_iter());
    }
    let is_chosen = |id: &String| chosen.contains(id);
    let rules = observed.groups.values().flat_map(|group| &group.rules);
    let named = BTreeSet::from_iter(rules.filter_map(|rule| rule.remote_address_group_id.as_ref()));
    changes.retired_groups = observed.groups.keys().filter(|id| !is_chosen(id)).cloned().collect();
    changes.retired_address_groups =
        observed.address_groups.keys().filter(|id| !is_chosen(id) && !named.contains(id)).cloned().collect();
    changes
}

fn note<T, All: FromIterator<T>>(changes: &mut Vec<(String, All)>, id: &str, items: impl Iterator<Item = T>) {
    let mut items = items.peekable();
    changes.extend(items.peek().is_some().then(|| (id.to_owned(), items.collect())));
}

/// The single addresses that any rule or address group names.
pub fn named(observed: &Observed) -> BTreeSet<IpAddr> {
    let in_rules =
        observed.groups.values().flat_map(|group| &group.rules).filter_map(|rule| Rule::from(rule).host());
    in_rules
        .chain(observed.address_groups.values().flat_map(|group| &group.addresses).map(|it| it.addr()))
        .collect()
}

/// The pods' addresses that still lack a rule.
pub fn pending(desired: &Desired, changes: &Changes) -> Vec<String> {
    let in_rules = changes.missing_rules.iter().flat_map(|(_, rules)| rules).filter_map(Rule::host);
    let in_groups = changes.missing_addresses.iter().flat_map(|(_, all)| all).map(IpNet::addr);
    let lacks_groups = !(changes.new_groups.is_empty() && changes.new_address_groups.is_empty());
    let lacking = BTreeSet::from_iter(in_rules.chain(in_groups));
    let pending = desired.addresses.iter().filter(|it| lacks_groups || lacking.contains(it));
    BTreeSet::from_iter(pending.map(IpAddr::to_string)).into_iter().collect()
}

/// The record, once no rule allows too much. A retired group's rules still hold for the ports that have it, so their
/// addresses stay reserved.
pub fn published(desired: &Desired, observed: &Observed, changes: &Changes) -> Spec {
    let retired = changes.retired_groups.iter().flat_map(|id| &observed.groups[id].rules);
    let in_rules = retired.filter_map(|rule| Rule::from(rule).host());
    let in_groups =
        observed.address_groups.values().flat_map(|group| &group.addresses).map(|prefix| prefix.addr());
    let addresses =
        desired.addresses.iter().copied().chain(in_rules).chain(in_groups).map(|it| it.to_string());
    let texts = |prefixes: &BTreeSet<_>| prefixes.iter().map(ToString::to_string).collect();
    let (mut carriers, of_classes) = (desired.carriers.clone(), format!(" {}/{CLASSES}-", Owner::Cluster));
    for group in observed.groups.values().filter(|group| group.name.contains(&of_classes)) {
        carriers.entry(CLASSES.into()).or_default().push(group.id.clone());
    }
    Spec {
        subject: desired.subject.clone(),
        generation: desired.generation,
        groups: changes.groups.clone(),
        others: changes.retired_groups.iter().chain(observed.address_groups.keys()).cloned().collect(),
        addresses: BTreeSet::from_iter(addresses).into_iter().collect(),
        carriers,
        pending: pending(desired, changes),
        problem: match () {
            () if desired.is_too_large() => "it is too large, and allows nothing".into(),
            () if !changes.missing_rules.is_empty() => "Neutron is still making its rules".into(),
            () => String::new(),
        },
        sources: desired.sources.iter().map(|(port, prefixes)| (port.clone(), texts(prefixes))).collect(),
    }
}
