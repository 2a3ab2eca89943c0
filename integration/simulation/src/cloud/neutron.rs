//! What all of Neutron's resources share: routes, filters, pages, revisions, tags and quotas.

use std::collections::BTreeMap;

use kuryr_integration::Json;
use serde_json::{Value, json};

use super::table::Table;
use crate::http::{Answer, Request, Response, overlay, stamp, uuid};

/// The path, the key of one, and the start of the name of its faults.
const KINDS: [(&str, &str, &str); 10] = [
    ("ports", "port", "Port"),
    ("networks", "network", "Network"),
    ("subnets", "subnet", "Subnet"),
    ("subnetpools", "subnetpool", "SubnetPool"),
    ("routers", "router", "Router"),
    ("trunks", "trunk", "Trunk"),
    ("floatingips", "floatingip", "FloatingIP"),
    ("security-groups", "security_group", "SecurityGroup"),
    ("security-group-rules", "security_group_rule", "SecurityGroupRule"),
    ("address-groups", "address_group", "AddressGroup"),
];

pub struct Neutron {
    pub(super) dice: fastrand::Rng,
    resources: BTreeMap<&'static str, Table>,
    /// As `pagination_max_limit`. It starts small, so that listings have several pages.
    pub page: usize,
    pub quotas: BTreeMap<&'static str, usize>,
}

pub fn fault(status: u16, name: &str, message: &str) -> Response {
    Response::new(status, &json!({"NeutronError": {"type": name, "message": message}}))
}

/// The values of one filter are alternatives.
fn matches(resource: &Value, query: &[(String, String)]) -> bool {
    fn group((key, value): &(String, String)) -> &str {
        if key == "fixed_ips" { value.split('=').next().unwrap_or_default() } else { key }
    }
    let holds = |(key, value): &(String, String)| match (key.as_str(), value.split_once('=')) {
        ("tags", _) => value.split(',').all(|tag| resource["tags"].items().iter().any(|own| own == tag)),
        ("fixed_ips", Some((field, value))) => resource[key].items().iter().any(|ip| ip[field] == value),
        _ => resource[key] == *value,
    };
    let filters = query.iter().filter(|(key, _)| !matches!(key.as_str(), "fields" | "limit" | "marker"));
    filters.clone().all(|filter| filters.clone().any(|other| group(other) == group(filter) && holds(other)))
}

impl Neutron {
    pub fn new(dice: fastrand::Rng) -> Self {
        Self {
            dice,
            resources: KINDS.map(|(_, kind, _)| (kind, Table::default())).into(),
            page: 25,
            quotas: BTreeMap::new(),
        }
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.resources[kind].after("")
    }

    pub fn everything(&self) -> impl Iterator<Item = (&'static str, &Value)> {
        self.resources.iter().flat_map(|(kind, all)| all.after("").map(move |it| (*kind, it)))
    }

    pub fn with(&self, kind: &str, field: &str, value: &str) -> Vec<Value> {
        self.resources[kind].with(field, value).into_iter().cloned().collect()
    }

    pub fn get(&self, kind: &str, id: &str) -> Answer<&Value> {
        self.resources[kind].get(id).ok_or_else(|| {
            let name = KINDS.iter().find(|it| it.1 == kind).map_or("", |it| it.2);
            fault(404, &format!("{name}NotFound"), &format!("{name} {id} could not be found."))
        })
    }

    pub(super) fn table(&mut self, kind: &str) -> &mut Table {
        self.resources.get_mut(kind).expect("a kind of resource")
    }

    /// With no check.
    pub fn put(&mut self, kind: &str, id: &str, change: &Value) {
        self.table(kind).edit(id, |resource| {
            overlay(resource, change);
            resource["revision_number"] = json!(resource["revision_number"].as_u64().unwrap_or(0) + 1);
        });
    }

    pub(super) fn remove(&mut self, kind: &str, id: &str) {
        self.table(kind).set(id, None);
    }

    pub fn create(&mut self, kind: &str, fields: &Value) -> Answer<String> {
        if self.quotas.get(kind).is_some_and(|limit| self.resources[kind].count() >= *limit) {
            return Err(fault(409, "OverQuota", &format!("Quota exceeded for resources: ['{kind}'].")));
        }
        let id = uuid(&mut self.dice);
        let mut resource =
            json!({"id": id, "name": "", "description": "", "revision_number": 1, "created_at": stamp()});
        overlay(&mut resource, fields);
        resource["tags"] = json!([]);
        match kind {
            "port" => self.complete_port(&mut resource)?,
            "subnet" => self.complete_subnet(&mut resource)?,
            "floatingip" => self.complete_floating_ip(&mut resource)?,
            "security_group_rule" => self.complete_rule(&mut resource)?,
            _ => {}
        }
        self.table(kind).set(&id, Some(resource));
        if kind == "security_group" {
            self.add_default_rules(&id).inspect_err(|_| drop(self.delete(kind, &id)))?;
        }
        Ok(id)
    }

    pub fn delete(&mut self, kind: &str, id: &str) -> Answer<()> {
        let resource = self.get(kind, id)?.clone();
        match kind {
            "port" => self.release_port(&resource)?,
            "network" | "subnet" => self.release_network(kind, id)?,
            "security_group" | "address_group" => self.release_group(kind, id)?,
            _ => {}
        }
        self.remove(kind, id);
        Ok(())
    }

    /// With what other resources say of it.
    fn show(&self, kind: &str, id: &str) -> Answer<Value> {
        let mut resource = self.get(kind, id)?.clone();
        match kind {
            "network" => {
                resource["subnets"] =
                    self.with("subnet", "network_id", id).iter().map(|it| it["id"].clone()).collect()
            }
            "security_group" => {
                resource["security_group_rules"] =
                    json!(self.with("security_group_rule", "security_group_id", id))
            }
            "port" => {
                for trunk in self.with("trunk", "port_id", id) {
                    resource["trunk_details"] =
                        json!({"trunk_id": trunk["id"], "sub_ports": trunk["sub_ports"]});
                }
            }
            _ => {}
        }
        Ok(resource)
    }

    fn list(&self, kind: &str, many: &str, request: &Request) -> Answer {
        let marker = request.param("marker").map(|id| self.get(kind, id)).transpose()?;
        let after = marker.map_or("", |it| it["id"].text());
        let table = &self.resources[kind];
        let candidates: Box<dyn Iterator<Item = &Value>> = match table.narrow(&request.query) {
            Some(rows) => Box::new(rows.into_iter().filter(|it| it["id"].text() > after)),
            None => Box::new(table.after(after)),
        };
        let found = candidates.filter(|it| matches(it, &request.query));
        let size = self.page.min(request.param("limit").and_then(|it| it.parse().ok()).unwrap_or(usize::MAX));
        let page = found.take(size).map(|it| self.show(kind, it["id"].text())).collect::<Answer<Vec<_>>>()?;
        let next = page.get(size - 1).and_then(|last| {
            let query =
                request.query.iter().map(|(key, value)| (&**key, &**value)).filter(|it| it.0 != "marker");
            let query = query.chain([("marker", last["id"].text())]);
            let url = reqwest::Url::parse_with_params("http://cloud.test", query).ok()?;
            Some(json!([{"rel": "next", "href": url.as_str()}]))
        });
        Ok(Response::new(200, &json!({many: page, format!("{many}_links"): next})))
    }

    pub fn answer(&mut self, request: &Request) -> Answer {
        let (path, body) = (&request.segments()[1..], &request.body);
        let Some(&(_, kind, _)) = KINDS.iter().find(|it| it.0 == path[0]) else { return self.describe(path) };
        let many = path[0].replace('-', "_");
        let (status, id) = match (request.method.as_str(), &path[1..]) {
            ("GET", []) => return self.list(kind, &many, request),
            ("GET", [id]) => (200, id.to_string()),
            ("POST", []) if body[&many].is_array() => {
                self.table(kind).begin();
                let make = |fields| self.create(kind, fields).and_then(|id| self.show(kind, &id));
                let made = body[&many].items().iter().map(make).collect::<Answer<Vec<_>>>();
                self.table(kind).end(made.is_ok());
                return Ok(Response::new(201, &json!({many: made?})));
            }
            ("POST", []) => (201, self.create(kind, &body[kind])?),
            ("DELETE", [id]) => {
                return self.delete(kind, id).map(|()| Response { status: 204, body: String::new() });
            }
            ("PUT", [id, rest @ ..]) => {
                let revision = format!("revision_number={}", self.get(kind, id)?["revision_number"]);
                if request.if_match.as_ref().is_some_and(|expected| *expected != revision) {
                    return Err(fault(412, "RevisionNumberConstraintFailed", &revision));
                }
                match (kind, rest) {
                    ("port", []) => self.update_port(id, &body[kind])?,
                    ("floatingip", []) if let Some(port) = body[kind]["port_id"].as_str() => {
                        self.get("port", port)?;
                        self.put(kind, id, &body[kind])
                    }
                    (_, []) => self.put(kind, id, &body[kind]),
                    (_, ["tags"]) => self.put(kind, id, body),
                    ("trunk", [action]) => self.change_subports(id, action, body["sub_ports"].items())?,
                    ("router", [action]) => {
                        let port = self.change_interface(id, action, body)?;
                        return Ok(Response::new(200, &json!({"id": id, "port_id": port})));
                    }
                    (_, rest) => self.change_addresses(id, rest[0], body["addresses"].items())?,
                }
                (200, id.to_string())
            }
            _ => return self.describe(&[]),
        };
        Ok(Response::new(status, &json!({kind: self.show(kind, &id)?})))
    }

    fn describe(&self, path: &[&str]) -> Answer {
        let body = match path {
            ["extensions"] => {
                json!({"extensions": (["tag-creation", "quota-check-limit-default"].map(|it| json!({"alias": it})))})
            }
            ["quotas", _, "details"] => {
                let quota = |(_, kind, _): (_, &str, _)| {
                    let limit = self.quotas.get(kind).map_or(-1, |limit| *limit as i64);
                    (kind.to_owned(), json!({"limit": limit, "used": self.resources[kind].count()}))
                };
                json!({"quota": Value::from_iter(KINDS.map(quota))})
            }
            _ => return Err(fault(404, "HTTPNotFound", "The resource could not be found.")),
        };
        Ok(Response::new(200, &body))
    }
}
