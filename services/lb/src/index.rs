//! The cluster as the watcher shows it, and which keys a change bears on.

pub mod roster;
pub mod routing;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use kuryr_config::{Config, ProjectDriver};
use kuryr_proto::{
    EndpointSlice, Key, Kind, KuryrGroupSet, KuryrLoadBalancer, Namespace, ObjectName, Service, object::Body,
};
use kuryr_records::{StoredRouter, router};
use kuryr_runtime::stream::{Change, shared::SharedIndex, store::Updates};

use self::{roster::Roster, routing::Objects};
use crate::model::is_exposed;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceEntry {
    pub service: Option<Service>,
    /// By name.
    pub slices: BTreeMap<String, EndpointSlice>,
    pub record: Option<Arc<KuryrLoadBalancer>>,
    /// What policy lets reach its backends.
    pub filter: Option<KuryrGroupSet>,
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

pub struct Index {
    config: Arc<Config>,
    pub roster: Roster,
    pub routing: Objects,
    services: BTreeMap<ObjectName, ServiceEntry>,
    slice_owners: HashMap<ObjectName, ObjectName>,
    filter_owners: HashMap<String, ObjectName>,
    pub namespaces: HashMap<String, Namespace>,
}

impl Index {
    pub fn new(config: Arc<Config>) -> Self {
        let (roster, routing, services, slice_owners, filter_owners, namespaces) = Default::default();
        Self { config, roster, routing, services, slice_owners, filter_owners, namespaces }
    }

    pub fn get(&self, name: &ObjectName) -> ServiceEntry {
        self.services.get(name).cloned().unwrap_or_default()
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
        if key.kind == Kind::EndpointSlice
            && let Some(owner) = self.slice_owners.remove(&name)
        {
            self.edit(owner, touched).slices.remove(&key.name);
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
                self.slice_owners.insert(name, owner.clone());
                self.edit(owner, touched).slices.insert(key.name, slice);
            }
            (_, Some(Body::Namespace(namespace))) => {
                let services = self.services.range(ObjectName::new(&key.name, "")..).map(|(name, _)| name);
                touched.extend(services.take_while(|name| name.namespace == key.name).cloned());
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
