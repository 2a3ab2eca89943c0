//! The L7 policies of each listener, in order. No I/O.
//!
//! An amphora tries pools in the order of their policies, but every redirect before any pool. So a redirect's
//! rules leave out the paths that outrank it.

use std::collections::{BTreeMap, BTreeSet};

use kuryr_cloud::octavia::Condition;
use kuryr_records::group_set::digest;
use serde_json::json;

use super::{
    hosts::{Clear, Entry, Hosts},
    pattern::{Host, Path},
    pools::{NOWHERE, Pool},
};

/// Octavia's limit for one policy.
const MOST_RULES: usize = 50;

/// All that the load balancer is to have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub http: Vec<Policy>,
    pub https: Vec<Policy>,
    /// By key.
    pub pools: BTreeMap<String, Pool>,
    /// Their URLs in Barbican. The first is for clients that name no host.
    pub certificates: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub name: String,
    pub host: Host,
    pub path: Path,
    pub conditions: Vec<Condition>,
    /// A digest of the conditions. A policy keeps them for life.
    pub key: String,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// By its key.
    Pool(String),
    /// To the same path, after this prefix.
    Redirect(String),
}

impl Action {
    fn nowhere() -> Self {
        Self::Pool(NOWHERE.to_owned())
    }

    pub fn pool(&self) -> Option<&str> {
        if let Self::Pool(key) = self { Some(key) } else { None }
    }

    pub fn reaches_pods(&self) -> bool {
        self.pool().is_some_and(|key| key != NOWHERE)
    }
}

impl Table {
    /// `certified` are the hosts that have a certificate, and `pools` has one for each target.
    pub fn new(
        hosts: &Hosts,
        certified: &BTreeSet<Host>,
        mut pools: BTreeMap<String, Pool>,
        certificates: Vec<String>,
    ) -> Self {
        let onward = |entry: &Entry| {
            entry.target.as_ref().map_or_else(Action::nowhere, |target| Action::Pool(target.key.clone()))
        };
        let in_the_clear = |host: &Host, entry: &Entry| match (entry.clear, host) {
            (Clear::Plain, _) => onward(entry),
            _ if !certified.contains(host) => Action::nowhere(),
            (Clear::Allowed, _) => onward(entry),
            (Clear::Redirected, Host::Exact(name)) => Action::Redirect(format!("https://{name}")),
            // Octavia redirects only to a host that the policy names.
            (Clear::Redirected | Clear::Refused, _) => Action::nowhere(),
        };
        let over_tls = |host: &Host, entry: &Entry| {
            if certified.contains(host) { onward(entry) } else { Action::nowhere() }
        };
        // The operator's listener may have a default pool, which must not get a host that asks for TLS.
        let http = policies(hosts, |entry| entry.clear != Clear::Plain, in_the_clear);
        let https = policies(hosts, |_| false, over_tls);
        pools.insert(NOWHERE.to_owned(), Pool { name: NOWHERE.to_owned(), ..Pool::default() });
        let used = BTreeSet::from_iter(http.iter().chain(&https).filter_map(|policy| policy.action.pool()));
        // It is kept ready, since closing a host must not wait for room in a quota.
        pools.retain(|key, _| used.contains(key.as_str()) || (key == NOWHERE && !used.is_empty()));
        Self { http, https, pools, certificates }
    }
}

fn policies(
    hosts: &Hosts,
    must_close: impl Fn(&Entry) -> bool,
    act: impl Fn(&Host, &Entry) -> Action,
) -> Vec<Policy> {
    let mut by_host = BTreeMap::new();
    // The broadest first, since a host needs closing only against a broader one that has policies.
    for (host, paths) in hosts.entries.iter().rev() {
        let is_exposed = host.broader().any(|broader| by_host.contains_key(&broader));
        let steps: Vec<_> = paths.iter().map(|(path, entry)| (path, entry, act(host, entry))).collect();
        let mut policies = Vec::new();
        for (at, (path, entry, action)) in steps.iter().enumerate() {
            let is_implied = match steps[at + 1..].iter().find(|(later, ..)| later.covers(path)) {
                Some((.., enclosing)) => enclosing == action,
                None => *action == Action::nowhere() && !is_exposed && !must_close(entry),
            };
            if action.reaches_pods() || !is_implied {
                policies.push(policy(host, path, entry, action.clone(), &policies));
            }
        }
        by_host.extend((!policies.is_empty()).then(|| (host.clone(), policies)));
    }
    by_host.into_values().flatten().collect()
}

fn policy(host: &Host, path: &Path, entry: &Entry, mut action: Action, earlier: &[Policy]) -> Policy {
    let mut conditions = Vec::from_iter(host.condition());
    if *path != Path::ROOT || conditions.is_empty() {
        conditions.push(path.condition());
    }
    if action.pool().is_none() {
        let outranking =
            earlier.iter().filter(|other| other.action.pool().is_some() && path.covers(&other.path));
        let exceptions =
            Vec::from_iter(outranking.map(|other| Condition { invert: true, ..other.path.condition() }));
        match conditions.len() + exceptions.len() <= MOST_RULES {
            true => conditions.extend(exceptions),
            false => action = Action::nowhere(),
        }
    }
    let (name, key) =
        (format!("{}{}", entry.owner.spec.namespace, entry.owner.spec.name), digest(&json!(conditions)));
    Policy { name, host: host.clone(), path: path.clone(), conditions, key, action }
}
