//! The cluster as the watcher shows it, and which keys a change bears on.

pub mod roster;
pub mod routing;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use kuryr_config::{Config, ProjectDriver};
use kuryr_proto::{
    EndpointSlice, Key, Kind, KuryrGroupSet, KuryrLoadBalancer, Namespace, ObjectName, Service, object::Body,
    pod::Gate,
};
use kuryr_records::{StoredRouter, router};
use kuryr_runtime::{
    multimap::MultiMap,
    stream::{
        Change,
        holders::{Holders, Verdict},
        shared::SharedIndex,
        store::Updates,
    },
};

use self::{roster::Roster, routing::Objects};
use crate::model::{MOST_ENDPOINTS, MOST_MEMBERS, is_api_service, is_exposed, parse_ip};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceEntry {
    pub service: Option<Service>,
    /// By name.
    pub slices: BTreeMap<String, EndpointSlice>,
    pub record: Option<Arc<KuryrLoadBalancer>>,
    /// What policy lets reach its backends.
    pub filter: Option<KuryrGroupSet>,
    /// Why endpoints are left out. Only `Index::vetted` fills it in.
    pub refusals: Vec<String>,
}

/// What needs another look.
#[derive(Default)]
pub struct Touched {
    pub services: BTreeSet<ObjectName>,
    /// Pods whose gates may be shut for no Service.
    pub gates: Vec<ObjectName>,
    /// The Services that gate their pods have changed.
    pub webhook: bool,
    pub router: bool,
}

pub type Shared = Arc<SharedIndex<Index, Touched>>;

/// Few pods concern lb, and little of a ledger.
pub fn thin(mut body: Body) -> Option<Body> {
    if let Body::KuryrNode(ledger) = &mut body {
        for port in &mut ledger.ports {
            (port.id, port.mac, port.project, port.groups, port.name, port.binding) = Default::default();
        }
        ledger.ports.shrink_to_fit();
        ledger.subnets = Vec::new();
    }
    (!matches!(&body, Body::Pod(pod) if !pod.host_network && pod.gate() == Gate::None)).then_some(body)
}

pub struct Index {
    config: Arc<Config>,
    pub roster: Roster,
    pub routing: Objects,
    services: BTreeMap<ObjectName, ServiceEntry>,
    slice_owners: HashMap<ObjectName, ObjectName>,
    filter_owners: HashMap<String, ObjectName>,
    holders: Holders,
    /// The slices that list each address.
    listers: MultiMap<IpAddr, Arc<ObjectName>>,
    pub namespaces: HashMap<String, Namespace>,
}

impl Index {
    pub fn new(config: Arc<Config>) -> Self {
        let (roster, routing, services, slice_owners, filter_owners, holders, listers, namespaces) =
            Default::default();
        Self { config, roster, routing, services, slice_owners, filter_owners, holders, listers, namespaces }
    }

    /// With only the endpoints that may be members. `is_public` says whether outside reaches the Service.
    pub fn vetted(&self, name: &ObjectName, is_public: impl Fn(&Service) -> bool) -> ServiceEntry {
        let mut entry = self.services.get(name).cloned().unwrap_or_default();
        let Some(service) = &entry.service else { return entry };
        let is_public = is_public(service) && !is_api_service(name);
        let (room, mut count, mut foreign) =
            ((MOST_MEMBERS / service.ports.len().max(1)).min(MOST_ENDPOINTS), 0, BTreeMap::new());
        for slice in entry.slices.values_mut() {
            let mut endpoints = std::mem::take(&mut slice.endpoints);
            endpoints.retain(|it| {
                match parse_ip(&it.address)
                    .map(|ip| self.holders.judge(ip, &slice.namespace, slice.written, is_public))
                {
                    Some(Verdict::Serves) => {
                        count += 1;
                        count <= room
                    }
                    Some(Verdict::Foreign(what)) => {
                        foreign.entry(what).or_insert_with(|| it.address.clone());
                        false
                    }
                    Some(Verdict::Outdated) | None => false,
                }
            });
            slice.endpoints = endpoints;
        }
        entry.refusals.extend(foreign.iter().map(|(what, address)| {
            format!("the endpoint {address} of {name} is {what}, so outside may not reach it")
        }));
        entry.refusals.extend((count > room).then(|| format!("{name} has over {MOST_ENDPOINTS} endpoints, or over {MOST_MEMBERS} with each of its ports, so only {room} are members")));
        entry
    }

    /// How many of the namespace's other Services have something, or want it and come first. Those that arrive
    /// together must not all take the last place.
    pub fn rank(
        &self,
        name: &ObjectName,
        wants: impl Fn(&ServiceEntry) -> bool,
        has: impl Fn(&KuryrLoadBalancer) -> bool,
    ) -> usize {
        let all = self
            .services
            .range(ObjectName::new(&name.namespace, "")..)
            .take_while(|it| it.0.namespace == name.namespace);
        let counts = |(other, entry): &(&ObjectName, &ServiceEntry)| {
            *other != name
                && entry.record.as_deref().is_some_and(|it| has(it) || (*other < name && wants(entry)))
        };
        all.filter(counts).count()
    }

    pub fn pods_floating_ips(&self, namespace: &String) -> usize {
        self.holders.floating_ips_of(namespace)
    }

    pub fn has_records(&self) -> bool {
        self.services.values().any(|it| it.record.is_some())
    }

    /// Why the namespace may not take a floating IP with these tags, if so.
    pub fn refusal(&self, tags: &[String], namespace: &str) -> Option<String> {
        let uid = self.namespaces.get(namespace).map_or("", |it| &it.uid);
        kuryr_records::grants::refusal(tags, namespace, uid, |uid| {
            self.namespaces.values().any(|it| it.uid == uid)
        })
    }

    fn touch_namespace(&self, namespace: &str, touched: &mut BTreeSet<ObjectName>) {
        let services = self.services.range(ObjectName::new(namespace, "")..).map(|(name, _)| name);
        touched.extend(services.take_while(|name| name.namespace == namespace).cloned());
    }

    fn list(&mut self, name: &ObjectName, slice: &EndpointSlice, is_listed: bool) {
        let name = Arc::new(name.clone());
        slice
            .endpoints
            .iter()
            .filter_map(|it| parse_ip(&it.address))
            .for_each(|ip| self.listers.set(&ip, &name, is_listed));
    }

    pub fn names(&self) -> Vec<ObjectName> {
        self.services.keys().cloned().collect()
    }

    pub fn services(&self) -> impl Iterator<Item = (&ObjectName, &Service)> {
        self.services.iter().filter_map(|(name, entry)| Some((name, entry.service.as_ref()?)))
    }

    pub fn with_floating_ip(&self, name: &ObjectName) -> Option<&Service> {
        let entry = self.services.get(name)?;
        entry.record.as_ref()?.floating_ip.as_ref().and(entry.service.as_ref())
    }

    /// `None` until the namespace that names it has been seen.
    pub fn project_of(&self, namespace: &str) -> Option<Result<String, String>> {
        let config = &self.config;
        let (namespace, driver) = (self.namespaces.get(namespace), config.kubernetes.service_project_driver);
        (namespace.is_some() || driver != ProjectDriver::Annotation).then(|| {
            config.neutron_defaults.project_of(driver, namespace.and_then(|it| it.project.as_deref()))
        })
    }

    pub fn apply(&mut self, changes: Vec<Change>) -> Touched {
        let mut touched = Touched { router: self.routing.apply(&changes), ..Touched::default() };
        let mut gating = BTreeSet::new();
        for change in changes {
            touched.gates.extend(self.roster.apply(&change, &mut gating));
            let (key, body) = change.into_parts();
            self.set(key, body, &mut touched.services);
        }
        touched.router |= self.routing.leads_to_any(&touched.services);
        self.review(&mut touched);
        touched.services.append(&mut gating);
        touched
    }

    pub fn set_records(&mut self, updates: Updates<KuryrLoadBalancer>) -> Touched {
        let mut touched = Touched::default();
        for (name, record) in updates {
            self.edit(name, &mut touched.services).record = record;
        }
        self.review(&mut touched);
        touched
    }

    pub fn set_router(&mut self, updates: Updates<StoredRouter>) -> Touched {
        for (_, record) in updates.into_iter().filter(|(name, _)| name.name == router::NAME) {
            self.routing.record = record;
        }
        Touched { router: true, ..Touched::default() }
    }

    /// Notes which of the touched Services gate their pods, and forgets those of which nothing is left.
    fn review(&mut self, touched: &mut Touched) {
        let (mut namespaces, config) = (BTreeSet::new(), &self.config);
        for name in &touched.services {
            // Until it has a floating IP, no client depends on its members.
            let gates = |it: &&Service| config.lb.readiness_gate_timeout.is_some() && is_exposed(it, config);
            let selector = self.with_floating_ip(name).filter(gates).map(|service| service.selector.clone());
            namespaces
                .extend(self.roster.set_selector(name, selector.as_ref()).then(|| name.namespace.clone()));
            if self.services.get(name) == Some(&ServiceEntry::default()) {
                self.services.remove(name);
            }
        }
        touched.webhook = !namespaces.is_empty();
        for pod in namespaces.iter().flat_map(|namespace| self.roster.shut(Some(namespace))) {
            touched.gates.push(pod.name.clone());
            touched.services.extend(self.roster.services_of(pod));
        }
    }

    fn set(&mut self, key: Key, body: Option<Body>, touched: &mut BTreeSet<ObjectName>) {
        let name = ObjectName::new(&key.namespace, &key.name);
        for address in self.holders.set(&key, body.as_ref()) {
            touched.extend(self.listers.get(&address).map(|slice| self.slice_owners[slice].clone()));
        }
        if key.kind == Kind::Pod && self.holders.set_pod(&name, body.as_ref()) {
            self.touch_namespace(&key.namespace, touched);
        }
        if key.kind == Kind::EndpointSlice
            && let Some(owner) = self.slice_owners.remove(&name)
            && let Some(slice) = self.edit(owner, touched).slices.remove(&key.name)
        {
            self.list(&name, &slice, false);
        }
        if key.kind == Kind::KuryrGroupSet
            && let Some(owner) = self.filter_owners.remove(&key.name)
        {
            self.edit(owner, touched).filter.take_if(|filter| filter.name == key.name);
        }
        match (key.kind, body) {
            (_, Some(Body::KuryrGroupSet(filter))) if !filter.sources.is_empty() => {
                let (namespace, service) = filter.subject.split_once('/').unwrap_or_default();
                let owner = ObjectName::new(namespace, service);
                self.filter_owners.insert(key.name, owner.clone());
                self.edit(owner, touched).filter = Some(filter);
            }
            (_, Some(Body::Service(service))) => self.edit(name, touched).service = Some(service),
            (_, Some(Body::EndpointSlice(slice))) if !slice.service.is_empty() => {
                let owner = ObjectName::new(&key.namespace, &slice.service);
                self.list(&name, &slice, true);
                self.slice_owners.insert(name, owner.clone());
                self.edit(owner, touched).slices.insert(key.name, slice);
            }
            (_, Some(Body::Namespace(namespace))) => {
                self.touch_namespace(&key.name, touched);
                self.namespaces.insert(key.name, namespace);
            }
            (Kind::Namespace, None) => drop(self.namespaces.remove(&key.name)),
            (Kind::Service, None) => self.edit(name, touched).service = None,
            _ => {}
        }
    }

    fn edit(&mut self, name: ObjectName, touched: &mut BTreeSet<ObjectName>) -> &mut ServiceEntry {
        touched.insert(name.clone());
        self.services.entry(name).or_default()
    }
}
