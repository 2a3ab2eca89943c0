//! Octavia with the provider `ovn`: load balancers that take one change at a time.

use std::{collections::BTreeMap, time::Duration};

use kuryr_integration::Json;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::neutron::Neutron;
use crate::http::{Answer, Request, Response, overlay, stamp, uuid};

const BALANCER: &str = "loadbalancer";

#[derive(Clone)]
pub struct Octavia {
    dice: fastrand::Rng,
    /// Of all kinds, by ID. Each also has its `kind`, its `balancer` and its `parent`.
    parts: BTreeMap<String, Value>,
    /// When each pending load balancer is done.
    busy: BTreeMap<String, Instant>,
    pub quotas: BTreeMap<&'static str, usize>,
}

pub fn fault(status: u16, message: &str) -> Response {
    Response::new(status, &json!({"faultstring": message}))
}

impl Octavia {
    pub fn new(dice: fastrand::Rng) -> Self {
        Self { dice, parts: BTreeMap::new(), busy: BTreeMap::new(), quotas: BTreeMap::new() }
    }

    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.parts.values().filter(move |part| part["kind"] == kind)
    }

    pub fn get(&self, id: &str) -> Answer<&Value> {
        self.parts.get(id).ok_or_else(|| fault(404, &format!("Resource {id} not found.")))
    }

    pub fn put(&mut self, id: &str, change: &Value) {
        self.parts.entry(id.into()).and_modify(|part| overlay(part, change));
    }

    pub fn finish_work(&mut self, neutron: &mut Neutron) {
        for (id, _) in Vec::from_iter(self.busy.extract_if(.., |_, until| *until <= Instant::now())) {
            if self.parts[&id]["provisioning_status"] == "PENDING_DELETE" {
                let _ = neutron.delete("port", self.parts[&id]["vip_port_id"].text());
                self.parts.retain(|_, part| part["balancer"] != id);
            }
            self.put(&id, &json!({"provisioning_status": "ACTIVE", "updated_at": stamp()}));
        }
    }

    /// Makes the load balancer of a part pending. It takes over a second, so that its time stamp moves.
    fn occupy(&mut self, part: &str, state: &str) -> Answer<()> {
        let id = self.get(part)?["balancer"].text().to_owned();
        let is_broken = self.parts[&id]["provisioning_status"] == "ERROR" && state != "PENDING_DELETE";
        if self.busy.contains_key(&id) || is_broken {
            return Err(fault(409, &format!("Load Balancer {id} is immutable and cannot be updated.")));
        }
        self.put(&id, &json!({"provisioning_status": state}));
        self.busy.insert(id, Instant::now() + Duration::from_millis(self.dice.u64(1000..2000)));
        Ok(())
    }

    fn add(&mut self, kind: &str, fields: &Value, parent: &str) -> Answer<String> {
        if self.quotas.get(kind).is_some_and(|limit| self.all(kind).count() >= *limit) {
            return Err(fault(403, &format!("Quota has been met for resources: {kind}")));
        }
        let is_twin = |other: &Value| {
            other["parent"] == parent
                && ["protocol", "protocol_port", "address"].iter().all(|it| other[it] == fields[it])
        };
        if kind != BALANCER && self.all(kind).any(is_twin) {
            return Err(fault(409, &format!("Duplicate {kind}")));
        }
        let id = uuid(&mut self.dice);
        let balancer = if kind == BALANCER { json!(id) } else { self.get(parent)?["balancer"].clone() };
        let mut part = json!({
            "id": id, "kind": kind, "balancer": balancer, "parent": parent, "loadbalancers": [{"id": balancer}],
            "provisioning_status": "ACTIVE", "admin_state_up": true, "weight": 1, "created_at": stamp(),
        });
        overlay(&mut part, fields);
        let [listeners, pool, members] = ["listeners", "default_pool", "members"].map(|key| part[key].take());
        self.parts.insert(id.clone(), part);
        if kind == "pool" {
            self.put(parent, &json!({"default_pool_id": id}));
        }
        let pools = (!pool.is_null()).then_some(("pool", &pool));
        let listeners = listeners.items().iter().map(|it| ("listener", it));
        for (kind, fields) in listeners.chain(pools).chain(members.items().iter().map(|it| ("member", it))) {
            self.add(kind, fields, &id)?;
        }
        Ok(id)
    }

    fn create_balancer(&mut self, fields: &Value, neutron: &mut Neutron) -> Answer<String> {
        let id = self.add(BALANCER, fields, "")?;
        let subnet =
            neutron.get("subnet", fields["vip_subnet_id"].text()).map_err(|_| fault(400, "No subnet"))?;
        let port = json!({
            "name": format!("ovn-lb-vip-{id}"), "network_id": subnet["network_id"], "project_id": fields["project_id"],
            "fixed_ips": [{"subnet_id": subnet["id"], "ip_address": fields["vip_address"]}],
        });
        let port = neutron
            .create("port", &port)
            .map_err(|it| fault(500, it.json()["NeutronError"]["message"].text()))?;
        self.put(&id, &json!({"vip_port_id": port}));
        self.occupy(&id, "PENDING_CREATE").map(|()| id)
    }

    fn remove(&mut self, id: &str) {
        let parent = self.parts.remove(id).filter(|part| part["kind"] == "pool").unwrap_or_default();
        self.put(parent["parent"].text(), &json!({"default_pool_id": null}));
        self.parts.retain(|_, part| part["kind"] != "member" || part["parent"] != id);
    }

    fn list(&self, many: &str, keep: impl Fn(&Value) -> bool) -> Response {
        let found = self.all(many.trim_end_matches('s')).filter(|part| keep(part));
        Response::new(200, &json!({many: Vec::from_iter(found)}))
    }

    pub fn answer(&mut self, request: &Request, neutron: &mut Neutron) -> Answer {
        let segments = request.segments();
        let matches = |part: &Value| {
            request
                .query
                .iter()
                .all(|(key, value)| part[if key == "load_balancer_id" { "balancer" } else { key }] == *value)
        };
        match (request.is_write(), segments.get(2..).unwrap_or_default()) {
            (false, []) => Ok(Response::new(200, &json!({"versions": [{"id": "v2.27"}]}))),
            (false, ["providers"]) => Ok(Response::new(200, &json!({"providers": [{"name": "ovn"}]}))),
            (false, [many]) => Ok(self.list(many, matches)),
            (false, [many, id]) => {
                Ok(Response::new(200, &json!({many.trim_end_matches('s'): self.get(id)?})))
            }
            (false, path) => self.get(path[1]).map(|_| self.list("members", |it| it["parent"] == path[1])),
            (true, path) => {
                let mut trial = self.clone();
                trial.write(request, path, neutron).inspect(|_| *self = trial)
            }
        }
    }

    fn write(&mut self, request: &Request, path: &[&str], neutron: &mut Neutron) -> Answer {
        let kind = if path.len() > 2 { "member" } else { path[0].trim_end_matches('s') };
        let (fields, done) = (&request.body[kind], |status| Ok(Response { status, body: String::new() }));
        let (status, id) = match (request.method.as_str(), path) {
            ("POST", ["loadbalancers"]) => (201, self.create_balancer(fields, neutron)?),
            ("POST", _) => {
                let named = fields["listener_id"].as_str().or(fields["loadbalancer_id"].as_str());
                let parent = path.get(1).copied().or(named).unwrap_or_default();
                self.occupy(parent, "PENDING_UPDATE")?;
                (201, self.add(kind, fields, parent)?)
            }
            ("DELETE", ["loadbalancers", id]) => return self.occupy(id, "PENDING_DELETE").and(done(204)),
            ("DELETE", [.., id]) => {
                self.occupy(id, "PENDING_UPDATE")?;
                self.remove(id);
                return done(204);
            }
            (_, [_, pool, "members"]) => {
                self.occupy(pool, "PENDING_UPDATE")?;
                self.parts.retain(|_, part| part["parent"] != *pool);
                for member in request.body["members"].items() {
                    self.add("member", member, pool)?;
                }
                return done(202);
            }
            _ => {
                self.occupy(path[1], "PENDING_UPDATE")?;
                self.put(path[1], fields);
                (200, path[1].to_owned())
            }
        };
        Ok(Response::new(status, &json!({kind: self.get(&id)?})))
    }
}
