//! Request bodies, for one provider and API version. A change holds only real differences: even a write that
//! changes nothing makes the load balancer busy.

use std::{collections::BTreeSet, net::IpAddr};

use kuryr_cloud::abilities::OVN;
use kuryr_cloud::{abilities::Feature, octavia};
use serde_json::{Map, Value, json};

use crate::{
    model::tree::failed,
    service::desired::{Desired, Listener, Member},
};

const TIMEOUTS: [&str; 2] = ["timeout_client_data", "timeout_member_data"];

pub struct Bodies<'a> {
    pub provider: &'a str,
    pub version: (u32, u32),
    pub project: &'a str,
    pub description: String,
    pub tags: &'a [String],
}

impl Bodies<'_> {
    pub fn is_ovn(&self) -> bool {
        self.provider == OVN
    }

    fn has_tags(&self) -> bool {
        Feature::Tags.is_in(self.provider, self.version)
    }

    fn tagged(&self, mut body: Value) -> Value {
        if self.has_tags() {
            body["tags"] = json!(self.tags);
        }
        body
    }

    /// With `populated`, the one call that makes a whole Service.
    pub fn new_balancer(&self, desired: &Desired, populated: bool) -> Value {
        // OVN's provider reads the second VIP of a second protocol from a row that may not be committed yet.
        let racy = self.is_ovn() && desired.second_vip.is_some();
        let at_once =
            |each: &&Listener| populated && (!racy || each.protocol == desired.listeners[0].protocol);
        let listeners = desired.listeners.iter().filter(at_once).map(|wanted| {
            let mut pool = self.pool(wanted, true);
            pool["members"] = wanted.members.iter().map(|(key, member)| self.member(*key, member)).collect();
            let mut listener = self.listener(wanted);
            listener["default_pool"] = pool;
            listener
        });
        let mut body = self.tagged(json!({
            "name": desired.name,
            "description": self.description,
            "project_id": self.project,
            "provider": self.provider,
            "vip_subnet_id": desired.vip.subnet,
            "listeners": listeners.collect::<Vec<_>>(),
        }));
        if !desired.vip.stands_in {
            body["vip_address"] = json!(desired.vip.address);
        }
        if let Some(vip) = &desired.second_vip {
            body["additional_vips"] = json!([{"subnet_id": vip.subnet, "ip_address": vip.address}]);
        }
        body
    }

    /// Marks a load balancer that the original made, or that lost its marks.
    pub fn balancer_change(&self, balancer: &octavia::LoadBalancer) -> Option<Value> {
        let mut change = Change::default();
        change.set("description", balancer.description != self.description, &self.description);
        change.set("admin_state_up", !balancer.admin_state_up, true);
        let tags: BTreeSet<_> = balancer.tags.iter().chain(self.tags).collect();
        change.set("tags", self.has_tags() && self.tags.iter().any(|tag| !balancer.tags.contains(tag)), tags);
        change.into_body()
    }

    fn listener(&self, wanted: &Listener) -> Value {
        let mut body =
            json!({"name": wanted.name, "protocol": wanted.protocol, "protocol_port": wanted.port});
        for (key, timeout) in TIMEOUTS.into_iter().zip(wanted.timeouts).filter(|(_, it)| it.is_some()) {
            body[key] = json!(timeout);
            body["description"] = json!(timeouts_note(wanted));
        }
        if !wanted.allowed.is_empty() {
            body["allowed_cidrs"] = json!(wanted.allowed);
        }
        self.tagged(body)
    }

    pub fn new_listener(&self, wanted: &Listener, balancer: &str) -> Value {
        let mut body = self.listener(wanted);
        body["loadbalancer_id"] = json!(balancer);
        body
    }

    pub fn listener_change(&self, wanted: &Listener, listener: &octavia::Listener) -> Option<Value> {
        let mut change = Change::default();
        let allowed: BTreeSet<_> =
            listener.allowed_cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect();
        let limit = Some(&wanted.allowed).filter(|all| !all.is_empty());
        change.set("allowed_cidrs", allowed != wanted.allowed, limit);
        // Any update has the provider apply a failed part again.
        change.set("admin_state_up", !listener.admin_state_up || failed(&listener.provisioning_status), true);
        let present = [listener.timeout_client_data, listener.timeout_member_data];
        for ((key, timeout), present) in TIMEOUTS.into_iter().zip(wanted.timeouts).zip(present) {
            let was_set = listener.description.contains(key);
            let differs = if timeout.is_some() { timeout != present || !was_set } else { was_set };
            change.set(key, differs, timeout);
        }
        let retimed = TIMEOUTS.iter().any(|key| change.0.contains_key(*key));
        change.set("description", retimed, timeouts_note(wanted));
        change.into_body()
    }

    /// Octavia checks a timeout for TCP everywhere but in a populated create, and only OVN needs one.
    fn persistence(&self, wanted: &Listener, populated: bool) -> Value {
        match wanted.affinity {
            None => Value::Null,
            Some(seconds) if wanted.protocol != "TCP" || (populated && self.is_ovn()) => {
                json!({"type": "SOURCE_IP", "persistence_timeout": seconds})
            }
            Some(_) => json!({"type": "SOURCE_IP"}),
        }
    }

    fn pool(&self, wanted: &Listener, populated: bool) -> Value {
        let mut body =
            json!({"name": wanted.name, "protocol": wanted.protocol, "lb_algorithm": wanted.algorithm});
        if wanted.affinity.is_some() {
            body["session_persistence"] = self.persistence(wanted, populated);
        }
        self.tagged(body)
    }

    pub fn new_pool(&self, wanted: &Listener, listener: &str) -> Value {
        let mut body = self.pool(wanted, false);
        body["listener_id"] = json!(listener);
        body
    }

    pub fn pool_change(&self, wanted: &Listener, pool: &octavia::Pool) -> Option<Value> {
        let mut change = Change::default();
        change.set("lb_algorithm", pool.lb_algorithm != wanted.algorithm, &wanted.algorithm);
        let sticks_rightly = match (&pool.session_persistence, wanted.affinity) {
            (Some(present), Some(seconds)) => {
                present.kind == "SOURCE_IP"
                    && (wanted.protocol == "TCP" || present.persistence_timeout == Some(seconds))
            }
            (present, wanted) => present.is_none() && wanted.is_none(),
        };
        change.set("session_persistence", !sticks_rightly, self.persistence(wanted, false));
        // OVN's provider fails on some changes that do not repeat this.
        let is_due = !pool.admin_state_up || failed(&pool.provisioning_status) || !change.0.is_empty();
        change.set("admin_state_up", is_due, true);
        change.into_body()
    }

    pub fn member(&self, (address, port): (IpAddr, u16), member: &Member) -> Value {
        self.tagged(json!({"name": member.name, "address": address, "protocol_port": port, "subnet_id": member.subnet}))
    }

    pub fn new_monitor(&self, wanted: &Listener, pool: &str) -> Value {
        let kind = if wanted.protocol == "UDP" { "UDP-CONNECT" } else { &wanted.protocol };
        self.tagged(json!({
            "name": wanted.name, "pool_id": pool, "type": kind,
            "delay": 5, "timeout": 3, "max_retries": 1, "max_retries_down": 2,
        }))
    }
}

/// Octavia shows its defaults like any other value, so the listener itself says which timeouts we chose.
fn timeouts_note(wanted: &Listener) -> String {
    let chosen: Vec<_> =
        TIMEOUTS.into_iter().zip(wanted.timeouts).filter_map(|(key, set)| set.map(|_| key)).collect();
    if chosen.is_empty() { String::new() } else { format!("kuryr sets {}", chosen.join(" and ")) }
}

#[derive(Default)]
struct Change(Map<String, Value>);

impl Change {
    fn set(&mut self, key: &str, differs: bool, value: impl serde::Serialize) {
        if differs {
            self.0.insert(key.to_owned(), json!(value));
        }
    }

    fn into_body(self) -> Option<Value> {
        (!self.0.is_empty()).then_some(Value::Object(self.0))
    }
}
