//! Request bodies for the router and its parts.

use kuryr_cloud::abilities::{AMPHORA, Feature};
use std::collections::{BTreeMap, BTreeSet};

use kuryr_cloud::{Mark, Ownership, octavia::Listener};
use kuryr_config::OctaviaDefaults;
use serde_json::{Value, json};

use super::{
    pools::Pool,
    table::{Action, Policy, Table},
};

/// The name of a router that we make.
pub const OWN_NAME: &str = "kuryr-l7-router";
const LONGEST_NAME: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port {
    pub number: u16,
    pub protocol: &'static str,
}

pub const HTTP: Port = Port { number: 80, protocol: "HTTP" };
pub const HTTPS: Port = Port { number: 443, protocol: "TERMINATED_HTTPS" };

impl Table {
    /// HTTPS first, so that no redirect leads to a port that does not answer yet.
    pub fn listeners(&self) -> [(Port, &[Policy]); 2] {
        [(HTTPS, &self.https), (HTTP, &self.http)]
    }
}

pub struct Bodies<'a> {
    /// The load balancer's.
    pub name: &'a str,
    pub version: (u32, u32),
    pub ownership: &'a Ownership,
    pub defaults: &'a OctaviaDefaults,
}

impl Bodies<'_> {
    fn marked(&self, name: &str, mark: Mark, mut body: Value) -> Value {
        body["name"] = json!(String::from_iter(name.chars().take(LONGEST_NAME)));
        body["description"] = json!(self.ownership.describe(mark));
        if Feature::Tags.is_in(AMPHORA, self.version) {
            body["tags"] = json!(self.ownership.tags);
        }
        body
    }

    /// The one call that makes a router with all its parts. Afterwards each rule costs a call of its own.
    pub fn balancer(&self, table: &Table) -> Value {
        let (mut pools, mut names, mut taken) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for (key, pool) in &table.pools {
            // Here policies find their pools by name.
            let is_first = taken.insert(&pool.name);
            let name = if is_first { pool.name.clone() } else { format!("{}:{}", pool.name, pools.len()) };
            let mut body = self.pool(key, &Pool { name, ..Pool::default() });
            body["members"] = json!(members(pool));
            names.insert(key.as_str(), body["name"].clone());
            pools.push(body);
        }
        let listeners = table.listeners().into_iter().filter(|(_, policies)| !policies.is_empty());
        let listeners = listeners.map(|(port, policies)| {
            let policies = policies.iter().zip(1..).map(|(policy, position): (_, usize)| {
                let mut body = self.policy(policy, position, None);
                body["rules"] = json!(policy.conditions);
                if let Some(key) = policy.action.pool() {
                    body["redirect_pool"] = json!({"name": names[key]});
                }
                body
            });
            let mut body = self.listener(port, table);
            body["l7policies"] = policies.collect();
            body
        });
        let parts = json!({"listeners": Value::from_iter(listeners), "pools": pools});
        self.marked(self.name, Mark::Router, parts)
    }

    pub fn listener(&self, port: Port, table: &Table) -> Value {
        let mut body = json!({
            "protocol": port.protocol,
            "protocol_port": port.number,
            "insert_headers": {"X-Forwarded-For": "true", "X-Forwarded-Port": "true", "X-Forwarded-Proto": "true"},
        });
        self.set_timeouts(&mut body, &Listener::default());
        if let Some((first, others)) = table.certificates.split_first().filter(|_| port == HTTPS) {
            body["default_tls_container_ref"] = json!(first);
            body["sni_container_refs"] = json!(others);
        }
        self.marked(&format!("{}:{}:{}", self.name, port.protocol, port.number), Mark::Router, body)
    }

    /// Those that are configured, and that the listener lacks.
    pub fn set_timeouts(&self, body: &mut Value, listener: &Listener) {
        for (key, wanted, present) in [
            ("timeout_client_data", self.defaults.timeout_client_data, listener.timeout_client_data),
            ("timeout_member_data", self.defaults.timeout_member_data, listener.timeout_member_data),
        ] {
            if wanted.is_some_and(|ms| ms > 0) && wanted != present {
                body[key] = json!(wanted);
            }
        }
    }

    pub fn pool(&self, key: &str, pool: &Pool) -> Value {
        let body = json!({"protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN"});
        self.marked(&format!("{}/{}", self.name, pool.name), Mark::RouterPart(key), body)
    }

    pub fn policy(&self, policy: &Policy, position: usize, pool: Option<&str>) -> Value {
        let mut body = self.action(&policy.action, pool);
        body["position"] = json!(position);
        self.marked(&policy.name, Mark::RouterPart(&policy.key), body)
    }

    pub fn action(&self, action: &Action, pool: Option<&str>) -> Value {
        match (action, pool) {
            (Action::Pool(_), None) => json!({"action": "REDIRECT_TO_POOL"}),
            (Action::Pool(_), Some(id)) => json!({"action": "REDIRECT_TO_POOL", "redirect_pool_id": id}),
            // Unlike Octavia's usual 302, this keeps a request's method and body.
            (Action::Redirect(prefix), _) if Feature::RedirectPrefix.is_in(AMPHORA, self.version) => {
                json!({"action": "REDIRECT_PREFIX", "redirect_prefix": prefix, "redirect_http_code": 308})
            }
            (Action::Redirect(prefix), _) => json!({"action": "REDIRECT_PREFIX", "redirect_prefix": prefix}),
        }
    }
}

/// They name no subnet, so the amphora routes to them, and needs no port in each namespace.
pub fn members(pool: &Pool) -> Vec<Value> {
    let members = pool.members.iter().map(|(socket, member)| {
        json!({
            "name": member.name, "address": socket.ip(), "protocol_port": socket.port(),
            "weight": member.weight, "admin_state_up": true,
        })
    });
    members.collect()
}
