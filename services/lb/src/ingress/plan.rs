//! The writes that take the router to its table, and touch nothing that lacks our mark. No I/O.
//!
//! Octavia adds a policy's rules one at a time, and a policy with only some of them would match too much. So one
//! with several is made disabled, and enabled last. It also waits for those that outrank it, whose requests it would get.

use std::collections::{BTreeMap, BTreeSet};

use kuryr_cloud::{
    Mark,
    octavia::{Collection, Condition, L7Policy, L7Rule, Listener},
};
use serde_json::{Value, json};

use super::{
    bodies::{self, Bodies, HTTPS, Port},
    layout::{self, Layout, RuledPolicy},
    pattern::Host,
    pools::{NOWHERE, namespace_of},
    table::{Action, Policy, Table},
};
use crate::model::{tree::failed, write::Write};

#[derive(Debug, Default)]
pub struct Plan {
    /// Those that could be made now, the most pressing first.
    pub writes: Vec<Write>,
    /// Hosts that are not yet served as the table says.
    pub unfinished: BTreeSet<Host>,
    /// Hosts that are, but whose members are to change.
    pub changing: BTreeSet<Host>,
    /// What only the operator can put right.
    pub obstacles: Vec<String>,
}

/// `known` are the URLs of all our certificates, wanted or not.
pub fn plan(table: &Table, layout: &Layout, known: &BTreeSet<&str>, bodies: &Bodies) -> Plan {
    let (pools, plan, removals) = Default::default();
    let mut planner = Planner { table, layout, known, bodies, pools, plan, removals };
    planner.pools();
    for (port, policies) in table.listeners() {
        planner.listener(port, policies);
    }
    planner.remove_pools();
    // The old serves until the new does.
    planner.plan.writes.append(&mut planner.removals);
    planner.plan
}

struct Planner<'a> {
    table: &'a Table,
    layout: &'a Layout,
    known: &'a BTreeSet<&'a str>,
    bodies: &'a Bodies<'a>,
    pools: BTreeMap<&'a str, PoolState<'a>>,
    plan: Plan,
    removals: Vec<Write>,
}

struct PoolState<'a> {
    id: &'a str,
    awaits_first_members: bool,
    is_changing: bool,
}

impl<'a> Planner<'a> {
    fn is_ours(&self, description: &str) -> bool {
        self.bodies.ownership.router_part(description).is_some()
    }

    fn create(&mut self, kind: Collection, mut body: Value) {
        body["loadbalancer_id"] = json!(self.layout.balancer.id);
        self.plan.writes.push(Write::Create(kind, body));
    }

    fn pools(&mut self) {
        let (mut present, ownership) = (BTreeMap::new(), self.bodies.ownership);
        for each in &self.layout.pools {
            if let Some(key) = ownership.router_part(&each.0.description) {
                present.entry(key).or_insert(each);
            }
        }
        for (key, wanted) in &self.table.pools {
            let Some((pool, members)) = present.get(key.as_str()).copied() else {
                self.create(Collection::Pools, self.bodies.pool(key, wanted));
                continue;
            };
            // Any update has Octavia apply a failed part again. Deleting it would take its policies' traffic too.
            // One that is pending under a load balancer that is not is stuck, and takes no members.
            let is_stuck = pool.provisioning_status.starts_with("PENDING");
            if failed(&pool.provisioning_status) || is_stuck || !pool.admin_state_up {
                let change = json!({"admin_state_up": true});
                self.plan.writes.push(Write::Update(Collection::Pools, pool.id.clone(), change));
            }
            let is_changing = members.len() != wanted.members.len()
                || members.iter().any(|member| {
                    let wanted = layout::socket(member).and_then(|socket| wanted.members.get(&socket));
                    failed(&member.provisioning_status)
                        || !member.admin_state_up
                        || wanted.is_none_or(|wanted| wanted.weight != member.weight)
                });
            if is_changing {
                let (pool, members) = (pool.id.clone(), bodies::members(wanted));
                self.plan.writes.push(Write::SetMembers { pool, members });
            }
            let awaits_first_members = is_changing && members.is_empty();
            self.pools.insert(key, PoolState { id: &pool.id, awaits_first_members, is_changing });
        }
    }

    fn remove_pools(&mut self) {
        let listeners = &self.layout.listeners;
        let policies = listeners.iter().flat_map(|(_, policies)| policies);
        let redirects = policies.map(|(policy, _)| &policy.redirect_pool_id);
        let named = redirects.chain(listeners.iter().map(|(it, _)| &it.default_pool_id)).flatten();
        let used = BTreeSet::from_iter(named.map(String::as_str).chain(self.pools.values().map(|it| it.id)));
        for (pool, _) in &self.layout.pools {
            if self.is_ours(&pool.description) && !used.contains(pool.id.as_str()) {
                self.removals.push(Write::Delete(Collection::Pools, pool.id.clone()));
            }
        }
    }

    fn listener(&mut self, port: Port, wanted: &[Policy]) {
        let hosts = || wanted.iter().map(|policy| policy.host.clone());
        let on_port = |it: &Listener| {
            it.protocol_port == port.number && !["UDP", "SCTP"].contains(&it.protocol.as_str())
        };
        let found = self.layout.listeners.iter().find(|(listener, _)| on_port(listener));
        let Some((listener, present)) = found.filter(|(listener, _)| listener.protocol == port.protocol)
        else {
            self.plan.unfinished.extend(hosts());
            match found {
                _ if wanted.is_empty() => {}
                Some((other, _)) => self.plan.obstacles.push(format!(
                    "the router's listener {} has the port {} with the protocol {}; expected {}",
                    other.id, port.number, other.protocol, port.protocol
                )),
                None => self.create(Collection::Listeners, self.bodies.listener(port, self.table)),
            }
            return;
        };
        let is_own = listener.description == self.bodies.ownership.describe(Mark::Router);
        let is_shared = listener.default_pool_id.is_some()
            || present.iter().any(|(it, _)| !self.is_ours(&it.description));
        if is_own && !is_shared && wanted.is_empty() {
            // The other listener may still redirect to it.
            let mut policies = self.layout.listeners.iter().flat_map(|(_, policies)| policies);
            let redirects =
                |(it, _): &RuledPolicy| it.redirect_prefix.is_some() && self.is_ours(&it.description);
            if port != HTTPS || !policies.any(redirects) {
                self.removals.push(Write::Delete(Collection::Listeners, listener.id.clone()));
            }
            return;
        }
        if let Some(change) = self.listener_change(port, listener, is_own) {
            self.plan.unfinished.extend(hosts());
            self.plan.writes.push(Write::Update(Collection::Listeners, listener.id.clone(), change));
        }
        self.policies(&listener.id, wanted, present);
    }

    fn listener_change(&self, port: Port, listener: &Listener, is_own: bool) -> Option<Value> {
        let (mut change, wanted) = (json!({}), &self.table.certificates);
        if is_own {
            self.bodies.set_timeouts(&mut change, listener);
            if failed(&listener.provisioning_status) || !listener.admin_state_up {
                change["admin_state_up"] = json!(true);
            }
        }
        if port == HTTPS {
            let is_ours = |reference: &&String| self.known.contains(reference.as_str());
            let theirs = listener.sni_container_refs.iter().filter(|reference| !is_ours(reference));
            let default = listener.default_tls_container_ref.as_ref();
            // The operator's default stays, and ours stays for want of another.
            let default = if is_own { wanted.first().or(default) } else { default };
            let others =
                Vec::from_iter(wanted.iter().filter(|it| Some(*it) != default).chain(theirs).cloned());
            if default != listener.default_tls_container_ref.as_ref() {
                change["default_tls_container_ref"] = json!(default);
            }
            if BTreeSet::from_iter(&others) != BTreeSet::from_iter(&listener.sni_container_refs) {
                change["sni_container_refs"] = json!(others);
            }
        }
        (change != json!({})).then_some(change)
    }

    fn policies(&mut self, listener: &str, wanted: &[Policy], present: &[RuledPolicy]) {
        let by_key = BTreeMap::from_iter(wanted.iter().map(|policy| (policy.key.as_str(), policy)));
        let mut kept = BTreeMap::new();
        // The broadest go first, so that none of them inherits a narrower one's requests.
        for each @ (policy, rules) in present.iter().rev() {
            let Some(key) = self.bodies.ownership.router_part(&policy.description) else { continue };
            let removal = Write::Delete(Collection::L7Policies, policy.id.clone());
            match by_key.get(key) {
                Some(wanted) if is_broken(wanted, policy, rules) => self.plan.writes.push(removal),
                Some(_) if !kept.contains_key(key) => drop(kept.insert(key, each)),
                _ => self.removals.push(removal),
            }
        }
        // For each, the first place that one of those after it has.
        let mut limits = vec![present.len() + 1; wanted.len()];
        for at in (1..wanted.len()).rev() {
            limits[at - 1] =
                kept.get(wanted[at].key.as_str()).map_or(limits[at], |(it, _)| it.position.min(limits[at]));
        }
        let mut unfinished = Vec::<&Policy>::new();
        for (policy, limit) in wanted.iter().zip(limits) {
            let pool = policy.action.pool().map(|key| self.pools.get(key));
            let is_changing = pool.flatten().is_some_and(|pool| pool.is_changing);
            self.plan.changing.extend(is_changing.then(|| policy.host.clone()));
            let has_pool = pool.is_none_or(|pool| pool.is_some_and(|pool| !pool.awaits_first_members));
            let (id, present) = (pool.flatten().map(|pool| pool.id), kept.get(policy.key.as_str()).copied());
            let Some(write) = self.next_step(listener, policy, present, limit, id) else { continue };
            let outranks = |other: &&Policy| match other.host == policy.host {
                true => policy.path.covers(&other.path),
                false => policy.host.covers(&other.host),
            };
            if has_pool && !(policy.action.reaches_pods() && unfinished.iter().any(outranks)) {
                self.plan.writes.push(write);
            } else if let Some(closing) = present.and_then(|(it, _)| self.close_to_stranger(it, policy)) {
                self.plan.writes.insert(0, closing);
            }
            unfinished.push(policy);
        }
        self.plan.unfinished.extend(unfinished.into_iter().map(|policy| policy.host.clone()));
    }

    /// While its new pool is not ready, a host that has changed hands must not lead to its last holder's pods.
    fn close_to_stranger(&self, present: &L7Policy, wanted: &Policy) -> Option<Write> {
        let (pool, _) =
            self.layout.pools.iter().find(|(it, _)| present.redirect_pool_id.as_ref() == Some(&it.id))?;
        let holder = namespace_of(self.bodies.ownership.router_part(&pool.description)?)?;
        let change = self.bodies.action(&Action::Pool(NOWHERE.into()), Some(self.pools.get(NOWHERE)?.id));
        (wanted.action.pool().and_then(namespace_of) != Some(holder))
            .then(|| Write::Update(Collection::L7Policies, present.id.clone(), change))
    }

    /// `None` once the policy is as it should be, and in a place before `limit`.
    fn next_step(
        &self,
        listener: &str,
        wanted: &Policy,
        present: Option<&RuledPolicy>,
        limit: usize,
        pool: Option<&str>,
    ) -> Option<Write> {
        let Some((policy, rules)) = present else {
            let mut body = self.bodies.policy(wanted, limit, pool);
            body["listener_id"] = json!(listener);
            // With no rule, it matches nothing.
            body["admin_state_up"] = json!(wanted.conditions.len() == 1);
            return Some(Write::Create(Collection::L7Policies, body));
        };
        let is_missing = |it: &&Condition| rules.iter().all(|rule| rule.condition != **it);
        if let Some(missing) = wanted.conditions.iter().find(is_missing) {
            return Some(Write::AddRule { policy: policy.id.clone(), condition: missing.clone() });
        }
        let acts_rightly = match &wanted.action {
            Action::Pool(_) => pool.is_some() && policy.redirect_pool_id.as_deref() == pool,
            Action::Redirect(prefix) => policy.redirect_prefix.as_ref() == Some(prefix),
        };
        if acts_rightly && policy.admin_state_up && policy.position < limit {
            return None;
        }
        let mut change = self.bodies.action(&wanted.action, pool);
        change["name"] = self.bodies.policy(wanted, limit, pool)["name"].take();
        change["admin_state_up"] = json!(true);
        if policy.position > limit {
            change["position"] = json!(limit);
        }
        Some(Write::Update(Collection::L7Policies, policy.id.clone(), change))
    }
}

/// Whether it has failed, or somebody has changed its rules.
fn is_broken(wanted: &Policy, policy: &L7Policy, rules: &[L7Rule]) -> bool {
    let is_sound = |it: &L7Rule| {
        it.admin_state_up && !failed(&it.provisioning_status) && wanted.conditions.contains(&it.condition)
    };
    let matches_too_much = policy.admin_state_up && wanted.conditions.len() > rules.len().max(1);
    failed(&policy.provisioning_status) || matches_too_much || !rules.iter().all(is_sound)
}
