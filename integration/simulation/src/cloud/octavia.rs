//! Octavia with the provider `ovn`: load balancers that take one change at a time.

use std::{collections::BTreeMap, time::Duration};

use kuryr_integration::Json;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{neutron::Neutron, table::Table};
use crate::http::{Answer, Request, Response, overlay, stamp, uuid};

const BALANCER: &str = "loadbalancer";

pub struct Octavia {
    dice: fastrand::Rng,
    /// Of all kinds, by ID. Each also has its `kind`, its `balancer` and its `parent`.
    parts: Table,
    /// When each pending load balancer is done.
    busy: BTreeMap<String, Instant>,
    pub quotas: BTreeMap<&'static str, usize>,
    pub member_lists: usize,
}

pub fn fault(status: u16, message: &str) -> Response {
    Response::new(status, &json!({"faultstring": message}))
}

impl Octavia {
    pub fn new(dice: fastrand::Rng) -> Self {
        Self {
            dice,
            parts: Table::default(),
            busy: BTreeMap::new(),
            quotas: BTreeMap::new(),
            member_lists: 0,
        }
    }

    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.parts.with("kind", kind).into_iter()
    }

    pub fn get(&self, id: &str) -> Answer<&Value> {
        self.parts.get(id).ok_or_else(|| fault(404, &format!("Resource {id} not found.")))
    }

    pub fn put(&mut self, id: &str, change: &Value) {
        self.parts.edit(id, |part| overlay(part, change));
    }

    pub fn finish_work(&mut self, neutron: &mut Neutron) {
        for (id, _) in Vec::from_iter(self.busy.extract_if(.., |_, until| *until <= Instant::now())) {
            if let Some(own) = self.parts.get(&id).filter(|it| it["provisioning_status"] == "PENDING_DELETE")
            {
                let _ = neutron.delete("port", own["vip_port_id"].text());
                self.parts.remove_with("balancer", &id);
            }
            self.put(&id, &json!({"provisioning_status": "ACTIVE", "updated_at": stamp()}));
        }
    }

    /// Makes the load balancer of a part pending. It takes over a second, so that its time stamp moves.
    fn occupy(&mut self, part: &str, state: &str) -> Answer<()> {
        let id = self.get(part)?["balancer"].text().to_owned();
        let is_broken = self.get(&id)?["provisioning_status"] == "ERROR" && state != "PENDING_DELETE";
        if self.busy.contains_key(&id) || is_broken {
            return Err(fault(409, &format!("Load Balancer {id} is immutable and cannot be updated.")));
        }
        self.put(&id, &json!({"provisioning_status": state}));
        self.busy.insert(id, Instant::now() + Duration::from_millis(self.dice.u64(1000..2000)));
        Ok(())
    }

    fn check_pool(&self, id: &str) -> Answer<()> {
        match self.get(id)? {
            pool if pool["kind"] == "pool" && pool["provisioning_status"] != "ACTIVE" => {
                Err(fault(409, &format!("Pool {id} is immutable and cannot be updated.")))
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, kind: &str, fields: &Value, parent: &str) -> Answer<String> {
        if self.quotas.get(kind).is_some_and(|limit| self.all(kind).count() >= *limit) {
            return Err(fault(403, &format!("Quota has been met for resources: {kind}")));
        }
        let is_twin = |other: &Value| {
            other["kind"] == kind
                && ["protocol", "protocol_port", "address"].iter().all(|it| other[it] == fields[it])
        };
        if kind != BALANCER && self.parts.with("parent", parent).into_iter().any(is_twin) {
            return Err(fault(409, &format!("Duplicate {kind}")));
        }
        let id = uuid(&mut self.dice);
        let balancer = if kind == BALANCER { json!(id) } else { self.get(parent)?["balancer"].clone() };
        let mut part = json!({
            "id": id, "kind": kind, "balancer": balancer, "parent": parent, "loadbalancers": [{"id": balancer}],
            "provisioning_status": "ACTIVE", "operating_status": "ONLINE", "admin_state_up": true, "weight": 1, "created_at": stamp(),
        });
        overlay(&mut part, fields);
        let [listeners, pool, members] = ["listeners", "default_pool", "members"].map(|key| part[key].take());
        self.parts.set(&id, Some(part));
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
        if let Some(pool) = self.parts.get(id).filter(|part| part["kind"] == "pool").cloned() {
            self.put(pool["parent"].text(), &json!({"default_pool_id": null}));
            self.parts.remove_with("parent", id);
        }
        self.parts.set(id, None);
    }

    fn list(&self, many: &str, query: &[(String, String)]) -> Response {
        let field = |key: &str| if key == "load_balancer_id" { "balancer".into() } else { key.to_owned() };
        let mut query = Vec::from_iter(query.iter().map(|(key, value)| (field(key), value.clone())));
        query.push(("kind".into(), many.trim_end_matches('s').into()));
        let mut found = self.parts.narrow(&query).unwrap_or_else(|| self.parts.after("").collect());
        found.retain(|part| query.iter().all(|(key, value)| part[key] == *value));
        Response::new(200, &json!({many: found}))
    }

    pub fn answer(&mut self, request: &Request, neutron: &mut Neutron) -> Answer {
        self.finish_work(neutron);
        let segments = request.segments();
        match (request.is_write(), segments.get(2..).unwrap_or_default()) {
            (false, []) => Ok(Response::new(200, &json!({"versions": [{"id": "v2.28"}]}))),
            (false, ["providers"]) => Ok(Response::new(200, &json!({"providers": [{"name": "ovn"}]}))),
            (false, ["quotas", _]) => {
                let limit = self.quotas.get(BALANCER).map_or(-1, |limit| *limit as i64);
                Ok(Response::new(200, &json!({"quota": {"load_balancer": limit}})))
            }
            (false, [many]) => Ok(self.list(many, &request.query)),
            (false, [many, id]) => {
                Ok(Response::new(200, &json!({many.trim_end_matches('s'): self.get(id)?})))
            }
            (false, path) => {
                self.member_lists += 1;
                self.get(path[1]).map(|_| self.list("members", &[("parent".into(), path[1].into())]))
            }
            (true, path) => {
                self.parts.begin();
                let answer = self.write(request, path, neutron);
                self.parts.end(answer.is_ok());
                if answer.is_err() {
                    let state =
                        |id: &str| self.parts.get(id).map_or("", |it| it["provisioning_status"].text());
                    self.busy.retain(|id, _| state(id).starts_with("PENDING"));
                }
                answer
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
                self.check_pool(parent)?;
                self.occupy(parent, "PENDING_UPDATE")?;
                (201, self.add(kind, fields, parent)?)
            }
            (_, ["loadbalancers", _, "failover"]) => {
                return Err(fault(501, "Provider 'ovn' does not support it"));
            }
            ("DELETE", ["loadbalancers", id]) => return self.occupy(id, "PENDING_DELETE").and(done(204)),
            ("DELETE", [.., id]) => {
                self.occupy(id, "PENDING_UPDATE")?;
                self.remove(id);
                return done(204);
            }
            (_, [_, pool, "members"]) => {
                self.check_pool(pool)?;
                self.occupy(pool, "PENDING_UPDATE")?;
                self.parts.remove_with("parent", pool);
                for member in request.body["members"].items() {
                    self.add("member", member, pool)?;
                }
                return done(202);
            }
            _ => {
                self.occupy(path[1], "PENDING_UPDATE")?;
                self.put(path[1], fields);
                if kind != BALANCER {
                    self.put(path[1], &json!({"provisioning_status": "ACTIVE"}));
                }
                (200, path[1].to_owned())
            }
        };
        Ok(Response::new(status, &json!({kind: self.get(&id)?})))
    }
}
