//! What goes wrong: with single calls, and behind Kuryr's back.

use std::time::Duration;

use kuryr_integration::{Json, kube::uid};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    cloud::{neutron, octavia},
    http::{Request, Response},
    kubernetes::{Backup, key, refusal},
    site::is_ours,
    world::{Target, World},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    /// The share of calls that go wrong.
    pub failures: f64,
    /// The API server answers each list with nothing.
    pub hollow: bool,
    /// The API server is down until then.
    pub outage: Option<Instant>,
    /// It refuses every write to this collection.
    pub read_only: Option<&'static str>,
    /// How long Neutron takes for each new rule.
    pub time_per_rule: Duration,
    /// Watches of this collection are three seconds late.
    pub lagging: Option<&'static str>,
    /// Plain reads of this collection are answered twelve seconds late.
    pub dawdling: Option<&'static str>,
    /// The cloud's client panics at its next create of ports, or never returns from it.
    pub mishap: Option<Mishap>,
}

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Panic,
    Hang,
}

/// What becomes of one call.
#[derive(Debug, Default)]
pub struct Fate {
    /// Until it is carried out, and from then until its answer arrives.
    pub delays: [Duration; 2],
    pub is_carried_out: bool,
    /// In place of the true answer.
    pub answer: Option<Response>,
    pub is_lost: bool,
    pub kills_caller: bool,
}

impl World {
    pub fn fate(&mut self, target: Target, request: &Request) -> Fate {
        let usual = if target == Target::Cloud && request.is_write() { 20..300 } else { 1..20 };
        let delays = [(); 2].map(|()| Duration::from_millis(self.dice.u64(usual.clone())));
        let mut fate = Fate { delays, is_carried_out: true, ..Fate::default() };
        fate.delays[0] +=
            self.weather.time_per_rule * request.body["security_group_rules"].items().len() as u32;
        if request.path.last().is_some_and(|last| self.weather.dawdling == Some(last)) {
            fate.delays[1] = Duration::from_secs(12);
        }
        // Leases are renewed so often that they would draw most faults, and hide the others.
        let share = if request.path.iter().any(|it| it == "leases") { 0.2 } else { 1.0 };
        if self.dice.f64() >= self.weather.failures * share {
            return fate;
        }
        let error = |status| match (target, request.path.first().map(String::as_str)) {
            (Target::Kubernetes, _) => refusal(status, "Injected"),
            (_, Some("v2")) => octavia::fault(status, "Injected"),
            _ => neutron::fault(status, "Injected", ""),
        };
        match self.dice.u8(..10) {
            0 => (fate.is_carried_out, fate.is_lost) = (false, true),
            1 => (fate.is_carried_out, fate.answer) = (false, Some(error(self.pick(&[429, 500, 503])))),
            2 if request.is_write() => (fate.is_carried_out, fate.answer) = (false, Some(error(409))),
            3 => fate.answer = Some(error(self.pick(&[500, 502, 504]))),
            4 | 5 => fate.is_lost = true,
            6 => fate.kills_caller = true,
            // The longest outlasts every deadline of a plain call.
            _ => fate.delays[self.dice.usize(..2)] = Duration::from_secs(self.pick(&[1, 2, 5, 12, 35])),
        }
        tracing::info!("{request} meets {fate:?}");
        fate
    }

    /// Differs after each restart of the API server, and is `None` while that is down.
    pub fn api_epoch(&self) -> Option<u32> {
        self.weather.outage.is_none_or(|end| end <= Instant::now()).then_some(self.api.restarts)
    }

    /// Kuryr and the nodes run on meanwhile.
    pub fn restore_etcd(&mut self, backup: Backup) {
        let outage = Duration::from_secs(self.dice.u64(8..20));
        tracing::info!("etcd is restored, and the API server is down for {outage:?}");
        self.api.roll_back(backup);
        self.weather.outage = Some(Instant::now() + outage);
        let (pods, ledgers) = (self.api.all("pods"), self.api.all("kuryrnodes"));
        self.running.retain(|running, _| pods.iter().any(|pod| uid(pod) == running));
        for entry in ledgers.iter().flat_map(|it| it["spec"]["ports"].items()) {
            let (id, Some(holder)) = (entry["id"].text(), entry["holder"]["uid"].as_str()) else { continue };
            // The node plugs a pod that is back from the dead at once, on a port that may have served others since.
            self.tampered.insert(id.into());
            self.running.retain(|running, sandbox| sandbox.port != id || running == holder);
        }
        self.births.clear();
        // Else the labels of a later change would pass for those that a pod began with.
        self.note_policies();
    }

    /// A deletion that was rightly sent in `epoch` can land after a restore, whose ledger cannot know of it.
    pub fn excuse_if_late(&mut self, request: &Request, epoch: Option<u32>) {
        if request.method == "DELETE" && epoch != self.api_epoch() {
            self.running.retain(|_, sandbox| request.path.last() != Some(&sandbox.port));
        }
    }

    fn any_of_ours(&mut self, kind: &str) -> Value {
        let ours = Vec::from_iter(self.cloud.neutron.all(kind).filter(|it| is_ours(it)));
        self.dice.choice(ours).cloned().unwrap_or_default()
    }

    fn call(&mut self, method: &str, path: String, body: Value) {
        let response = self.cloud.handle(&Request::new(method, &path, body));
        tracing::info!("somebody else: {method} {path}: {}", response.status);
    }

    pub fn meddle(&mut self) {
        let [port, group, ip] = ["port", "security_group", "floatingip"].map(|kind| self.any_of_ours(kind));
        let balancers = Vec::from_iter(self.cloud.octavia.all("loadbalancer").filter(|it| is_ours(it)));
        let balancer = self.dice.choice(balancers).cloned().unwrap_or_default();
        let member =
            self.dice.choice(Vec::from_iter(self.cloud.octavia.all("member"))).cloned().unwrap_or_default();
        let rules = self.cloud.neutron.with("security_group_rule", "security_group_id", group["id"].text());
        let rule = self.dice.choice(rules).unwrap_or_default();
        let [port, group, ip, balancer, rule] =
            [&port, &group, &ip, &balancer, &rule].map(|it| it["id"].as_str());
        let is_unused = |id: &&str| self.running.values().all(|it| it.port != *id);
        let (unused, choice) = (port.filter(is_unused), self.dice.u8(..14));
        match choice {
            0 if let Some(id) = unused => {
                let ips = self.cloud.neutron.get("port", id).map_or(&[][..], |it| it["fixed_ips"].items());
                self.tampered.extend(ips.iter().map(|it| it["ip_address"].text().to_owned()));
                self.call("DELETE", format!("/v2.0/ports/{id}"), Value::Null)
            }
            1 if let Some(id) = port => {
                self.tampered.insert(id.into());
                self.call("PUT", format!("/v2.0/ports/{id}"), json!({"port": {"security_groups": []}}));
            }
            2 if let Some(id) = rule => {
                self.call("DELETE", format!("/v2.0/security-group-rules/{id}"), Value::Null)
            }
            3 if let Some(id) = group => {
                let rule = json!({"security_group_id": id, "direction": "ingress", "ethertype": "IPv4"});
                self.call("POST", "/v2.0/security-group-rules".into(), json!({"security_group_rule": rule}));
            }
            4 if let Some(id) = ip => self.call("DELETE", format!("/v2.0/floatingips/{id}"), Value::Null),
            5 if let Some(id) = balancer => {
                self.call("DELETE", format!("/v2/lbaas/loadbalancers/{id}"), Value::Null)
            }
            6 if let Some(id) = balancer => {
                let operating = self.pick(&["ONLINE", "OFFLINE"]);
                self.cloud
                    .octavia
                    .put(id, &json!({"provisioning_status": "ERROR", "operating_status": operating}))
            }
            7 if let Some(id) = member["id"].as_str() => self.call(
                "DELETE",
                format!("/v2/lbaas/pools/{}/members/{id}", member["parent"].text()),
                Value::Null,
            ),
            8 => self.cloud.token += 1,
            9 => self.api.compact(),
            10 => {
                let plural = self.pick(&["kuryrnodes", "kuryrports", "kuryrgroupsets", "kuryrloadbalancers"]);
                if let Some(record) = self.any(plural) {
                    tracing::info!("somebody else deletes {plural} {:?}", key(&record));
                    let _ = self.api.delete(plural, &key(&record), &json!({}));
                }
            }
            11 => {
                let kind =
                    self.pick(&["port", "network", "security_group", "security_group_rule", "floatingip"]);
                let used = self.cloud.neutron.all(kind).count();
                self.cloud.neutron.quotas.insert(kind, used);
            }
            12 => {
                let kind = self.pick(&["loadbalancer", "member"]);
                let used = self.cloud.octavia.all(kind).count();
                self.cloud.octavia.quotas.insert(kind, used);
            }
            _ => self.lift_quotas(),
        }
    }

    pub fn lift_quotas(&mut self) {
        self.cloud.neutron.quotas.clear();
        self.cloud.octavia.quotas.clear();
    }
}
