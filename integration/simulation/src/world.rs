//! All that is outside Kuryr's processes, and what an onlooker knows of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use kuryr_integration::Json;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    cloud::Cloud,
    faults::Weather,
    http::{Request, Response},
    kubernetes::{Address, ApiServer, refusal},
    site::{Profile, Site},
};

pub type Shared = Arc<Mutex<World>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Kubernetes,
    Cloud,
}

/// A pod's network, as its node has it.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub port: String,
    pub address: String,
    /// The trunk and the VLAN ID.
    pub vlan: Option<(String, u64)>,
}

/// The policies of a pod that has not started yet.
#[derive(Default)]
pub struct Birth {
    /// The UIDs and generations of those that have closed its ingress since it was created.
    pub isolated_by: BTreeSet<(String, u64)>,
    /// The UIDs of all that have selected it at some time, by any of its labels: a change of those takes a while to hold.
    pub selected_by: BTreeSet<String>,
}

pub struct World {
    pub dice: fastrand::Rng,
    pub api: ApiServer,
    pub cloud: Cloud,
    pub site: Site,
    pub weather: Weather,
    /// By the pods' UIDs.
    pub running: BTreeMap<String, Sandbox>,
    pub births: BTreeMap<String, Birth>,
    /// Each pod under every set of labels that it has had, also in a time that a restore has undone.
    pub guises: BTreeMap<String, Vec<Arc<Value>>>,
    /// Neutron's resources that were there before Kuryr, by ID.
    pub foreign: BTreeMap<String, Value>,
    pub foreign_balancers: BTreeSet<String>,
    /// Whether the original's controller runs.
    pub has_original: bool,
    /// The service whose decoys it misses.
    pub overlooked: Option<&'static str>,
    /// Ports whose groups somebody else has changed, and the addresses of those that somebody has deleted.
    pub tampered: BTreeSet<String>,
    pub violation: Option<String>,
    /// Of Kuryr's, apart from logins, Leases and Events.
    pub last_write: (Instant, String),
    pub cloud_writes: usize,
    /// The kind of each. Without rules, which follow their peers.
    pub deletions: Vec<String>,
    /// Of every call so far.
    pub trace: DefaultHasher,
}

impl World {
    pub fn new(mut dice: fastrand::Rng, profile: Profile) -> Self {
        let (api, mut cloud) = (ApiServer::new(dice.fork()), Cloud::new(dice.fork()));
        let site = Site::build(profile, &mut cloud);
        let foreign =
            cloud.neutron.everything().map(|(_, it)| (it["id"].text().into(), it.clone())).collect();
        let foreign_balancers = cloud.octavia.all("loadbalancer").map(|it| it["id"].text().into()).collect();
        let mut world = Self {
            dice,
            api,
            cloud,
            site,
            foreign,
            foreign_balancers,
            has_original: false,
            overlooked: None,
            weather: Weather::default(),
            running: BTreeMap::new(),
            births: BTreeMap::new(),
            guises: BTreeMap::new(),
            tampered: BTreeSet::new(),
            violation: None,
            last_write: (Instant::now(), String::new()),
            cloud_writes: 0,
            deletions: Vec::new(),
            trace: DefaultHasher::new(),
        };
        world.found_cluster();
        world
    }

    /// What an API server makes for itself.
    pub fn found_cluster(&mut self) {
        ["default", "kube-system"].into_iter().for_each(|name| self.add_namespace(name));
        let spec = json!({"clusterIP": "10.96.0.1", "clusterIPs": ["10.96.0.1"], "ports": [{"port": 443}]});
        self.add("services", "default", "kubernetes", json!({"spec": spec}));
    }

    pub fn has_event(&self, reason: &str) -> bool {
        self.api.all("events").iter().any(|it| it["reason"] == reason)
    }

    /// Keeps the first.
    pub fn violate(&mut self, what: String) {
        tracing::error!("{what}");
        self.violation.get_or_insert(what);
    }

    /// Carries out a call of Kuryr's.
    pub fn serve(&mut self, who: &str, target: Target, request: &Request) -> Response {
        let is_login = request.path.first().is_some_and(|it| it == "v3");
        let is_chatter = match target {
            Target::Kubernetes => ["leases", "events"].contains(&Address::of(request).plural.as_str()),
            Target::Cloud => is_login,
        };
        let response = match target {
            Target::Kubernetes
                if self.weather.hollow
                    && !is_chatter
                    && Address::of(request).is_collection()
                    && !request.is_write() =>
            {
                Response::new(
                    200,
                    &json!({"metadata": {"resourceVersion": self.api.version().to_string()}, "items": []}),
                )
            }
            Target::Kubernetes
                if request.is_write() && self.weather.read_only == Some(&Address::of(request).plural) =>
            {
                refusal(500, "Injected")
            }
            Target::Kubernetes => self.api.handle(request),
            Target::Cloud if !is_login && request.token != self.cloud.token.to_string() => {
                Response::new(401, &json!({}))
            }
            Target::Cloud => self.cloud.handle(request),
        };
        (kuryr_runtime::process::clock::now(), who, &request.path, response.status).hash(&mut self.trace);
        if !is_chatter {
            let body = if request.is_write() { request.body.to_string() } else { String::new() };
            tracing::debug!("{who}: {request} {body}: {}", response.status);
        }
        if request.is_write() && !is_chatter {
            self.last_write = (Instant::now(), format!("{who}: {request}: {}", response.status));
            if response.is_success() {
                let is_rule = request.path.iter().any(|it| it == "security-group-rules");
                self.cloud_writes += usize::from(target == Target::Cloud);
                let is_deletion = target == Target::Cloud && request.method == "DELETE" && !is_rule;
                self.deletions.extend(request.path.iter().rev().nth(1).filter(|_| is_deletion).cloned());
                if let Err(fault) = self.check_write(target, request) {
                    self.violate(format!("after {who}: {request}, {fault}"));
                }
            }
        }
        response
    }

    pub fn digest(&self) -> u64 {
        self.trace.finish()
    }
}
