//! A model of Octavia's API, and of how an amphora reads what it is given.

use std::{cell::RefCell, collections::HashMap};

use kuryr_cloud::octavia::{Collection, Condition, L7Policy, L7Rule, Listener, Member, Pool};
use kuryr_config::Config;
use regex::{Regex, RegexBuilder};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    ingress::{
        bodies::Bodies,
        layout::{Layout, certificates},
        plan::plan,
        table::Table,
    },
    model::write::Write,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// `NAMESPACE/SERVICE`
    Pool(String),
    Redirect(String),
    Nothing,
}

#[derive(Clone, Debug, Default)]
pub struct Amphora {
    pub layout: Layout,
    made: usize,
}

fn with_bodies<T>(work: impl FnOnce(&Bodies) -> T) -> T {
    thread_local!(static CONFIG: Config = Config::from_text("").unwrap());
    let ownership = kuryr_cloud::Ownership::new("c", Vec::new(), false);
    CONFIG.with(|config| {
        work(&Bodies {
            name: "lb",
            version: (2, 28),
            ownership: &ownership,
            defaults: &config.octavia_defaults,
        })
    })
}

fn holds(condition: &Condition, host: &str, path: &str) -> bool {
    thread_local!(static COMPILED: RefCell<HashMap<String, Regex>> = RefCell::default());
    let (is_host, value) = (condition.kind == "HOST_NAME", &condition.value);
    assert!(
        value.len() <= 255 && !value.contains(|c: char| !c.is_ascii_graphic() || "#&<>'\"".contains(c)),
        "{value}"
    );
    let compile = || RegexBuilder::new(value).case_insensitive(is_host).build().unwrap();
    let matches = COMPILED.with_borrow_mut(|all| {
        all.entry(value.clone()).or_insert_with(compile).is_match(if is_host { host } else { path })
    });
    matches != condition.invert
}

impl Amphora {
    /// By the one call that makes a whole router.
    pub fn created(table: &Table) -> Self {
        let (mut amphora, body) = (Self::default(), with_bodies(|bodies| bodies.balancer(table)));
        let items = |list: &Value| list.as_array().unwrap().clone();
        for mut pool in items(&body["pools"]) {
            let members = items(&pool["members"].take());
            assert!(amphora.layout.pools.iter().all(|(other, _)| other.name != pool["name"]), "400");
            let pool = amphora.create(Collection::Pools, pool);
            amphora.apply(Write::SetMembers { pool, members });
        }
        for listener in items(&body["listeners"]) {
            let id = amphora.create(Collection::Listeners, listener.clone());
            for mut policy in items(&listener["l7policies"]) {
                let pool = amphora
                    .layout
                    .pools
                    .iter()
                    .find(|(pool, _)| pool.name == policy["redirect_pool"]["name"]);
                (policy["listener_id"], policy["redirect_pool_id"]) =
                    (json!(id), json!(pool.map(|(pool, _)| &pool.id)));
                let rules = items(&policy["rules"].take());
                let policy = amphora.create(Collection::L7Policies, policy);
                for rule in rules {
                    amphora.apply(Write::AddRule {
                        policy: policy.clone(),
                        condition: serde_json::from_value(rule).unwrap(),
                    });
                }
            }
        }
        amphora
    }

    /// Shows each state on the way to `watch`, and returns the writes that it took.
    pub fn converge(&mut self, table: &Table, mut watch: impl FnMut(&Self)) -> Vec<Write> {
        let mut made = Vec::new();
        loop {
            let held = self.layout.listeners.iter().flat_map(|(listener, _)| certificates(listener));
            let known = held.map(String::as_str).filter(|url| url.starts_with("https://barbican/")).collect();
            let plan = with_bodies(|bodies| plan(table, &self.layout, &known, bodies));
            let Some(write) = plan.writes.into_iter().next() else {
                assert!(plan.unfinished.is_empty(), "{:?} is left unfinished", plan.unfinished);
                return made;
            };
            assert!(made.len() < 500, "no end: {write:?}");
            self.apply(made.push_mut(write).clone());
            watch(self);
        }
    }

    fn stored<T: DeserializeOwned>(&mut self, body: impl Serialize) -> T {
        let mut body = json!(body);
        self.made += 1;
        (body["id"], body["provisioning_status"]) = (json!(format!("{:04}", self.made)), json!("ACTIVE"));
        body["admin_state_up"] = json!(body["admin_state_up"] != false);
        serde_json::from_value(body).unwrap()
    }

    /// Returns its ID.
    pub fn create(&mut self, what: Collection, body: Value) -> String {
        match what {
            Collection::Pools => {
                let pool: Pool = self.stored(body);
                self.layout.pools.push_mut((pool, Vec::new())).0.id.clone()
            }
            Collection::Listeners => {
                let listener: Listener = self.stored(body);
                assert!(listener.protocol == "HTTP" || listener.default_tls_container_ref.is_some(), "400");
                self.layout.listeners.push_mut((listener, Vec::new())).0.id.clone()
            }
            _ => {
                let policy: L7Policy = self.stored(body);
                let id = policy.id.clone();
                self.place((policy, Vec::new()));
                id
            }
        }
    }

    fn place(&mut self, (policy, rules): (L7Policy, Vec<L7Rule>)) {
        assert_ne!(policy.redirect_pool_id.is_some(), policy.redirect_prefix.is_some(), "400");
        let policies =
            &mut self.layout.listeners.iter_mut().find(|(it, _)| it.id == policy.listener_id).unwrap().1;
        policies.insert((policy.position - 1).min(policies.len()), (policy, rules));
        self.renumber();
    }

    pub fn renumber(&mut self) {
        for (_, policies) in &mut self.layout.listeners {
            policies.iter_mut().zip(1..).for_each(|((policy, _), position)| policy.position = position);
        }
    }

    fn take(&mut self, policy: &str) -> (L7Policy, Vec<L7Rule>) {
        let mut all = self.layout.listeners.iter_mut();
        let taken = all.find_map(|(_, policies)| policies.extract_if(.., |(it, _)| it.id == policy).next());
        self.renumber();
        taken.unwrap()
    }

    pub fn apply(&mut self, write: Write) {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        match write {
            Write::Create(what, body) => drop(self.create(what, body)),
            Write::AddRule { policy, condition } => {
                let mut policy = self.take(&policy);
                policy.1.push(self.stored(condition));
                assert!(policy.1.len() <= 50, "409");
                self.place(policy);
            }
            Write::Update(Collection::L7Policies, id, change) => {
                let (mut policy, rules) = self.take(&id);
                (policy.redirect_pool_id, policy.redirect_prefix) =
                    (text(&change["redirect_pool_id"]), text(&change["redirect_prefix"]));
                policy.position =
                    change["position"].as_u64().map_or(policy.position, |position| position as usize);
                policy.admin_state_up |= change["admin_state_up"] == true;
                self.place((policy, rules));
            }
            Write::Update(Collection::Listeners, id, change) => {
                let (listener, _) = self.layout.listeners.iter_mut().find(|(it, _)| it.id == id).unwrap();
                listener.default_tls_container_ref =
                    text(&change["default_tls_container_ref"]).or(listener.default_tls_container_ref.take());
                if let Some(others) = change["sni_container_refs"].as_array() {
                    listener.sni_container_refs = others.iter().filter_map(text).collect();
                }
            }
            Write::SetMembers { pool, members } => {
                let members: Vec<Member> = members.into_iter().map(|member| self.stored(member)).collect();
                self.layout.pools.iter_mut().find(|(it, _)| it.id == pool).unwrap().1 = members;
            }
            Write::Delete(Collection::L7Policies, id) => drop(self.take(&id)),
            Write::Delete(Collection::Listeners, id) => self.layout.listeners.retain(|(it, _)| it.id != id),
            Write::Delete(Collection::Pools, id) => {
                let mut policies = self.layout.listeners.iter().flat_map(|(_, policies)| policies);
                assert!(policies.all(|(policy, _)| policy.redirect_pool_id.as_ref() != Some(&id)), "409");
                self.layout.pools.retain(|(it, _)| it.id != id);
            }
            other => panic!("not a router's write: {other:?}"),
        }
    }

    pub fn ask(&self, port: u16, host: &str, path: &str) -> Answer {
        let listeners = self.layout.listeners.iter().filter(|(listener, _)| listener.protocol_port == port);
        let matching = listeners.flat_map(|(_, policies)| policies).filter(|(policy, rules)| {
            policy.admin_state_up
                && !rules.is_empty()
                && rules.iter().all(|rule| holds(&rule.condition, host, path))
        });
        // HAProxy tries every redirect before it chooses a pool.
        let Some((policy, _)) = matching.min_by_key(|(policy, _)| policy.redirect_prefix.is_none()) else {
            return Answer::Nothing;
        };
        match self.layout.pools.iter().find(|(pool, _)| Some(&pool.id) == policy.redirect_pool_id.as_ref()) {
            None => Answer::Redirect(policy.redirect_prefix.clone().unwrap()),
            Some((_, members)) if members.is_empty() => Answer::Nothing,
            Some((pool, _)) => Answer::Pool(pool.name["lb/".len()..].split(':').next().unwrap().to_owned()),
        }
    }
}
