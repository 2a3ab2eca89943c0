//! The cluster as the watcher shows it, by Service.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kuryr_proto::{
    EndpointSlice, Key, Kind, KuryrGroupSet, KuryrLoadBalancer, Namespace, ObjectName, Service, object::Body,
};
use kuryr_runtime::stream::Change;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceView {
    pub service: Option<Service>,
    /// By name.
    pub slices: BTreeMap<String, EndpointSlice>,
    pub record: Option<KuryrLoadBalancer>,
    /// What policy lets reach its backends.
    pub guard: Option<KuryrGroupSet>,
}

#[derive(Default)]
pub struct View {
    services: BTreeMap<ObjectName, ServiceView>,
    slice_owners: HashMap<ObjectName, ObjectName>,
    guard_owners: HashMap<String, ObjectName>,
    pub namespaces: HashMap<String, Namespace>,
}

impl View {
    pub fn get(&self, name: &ObjectName) -> ServiceView {
        self.services.get(name).cloned().unwrap_or_default()
    }

    pub fn names(&self) -> Vec<ObjectName> {
        self.services.keys().cloned().collect()
    }

    pub fn services(&self) -> impl Iterator<Item = (&ObjectName, &Service)> {
        self.services.iter().filter_map(|(name, view)| Some((name, view.service.as_ref()?)))
    }

    pub fn with_floating_ip(&self, name: &ObjectName) -> Option<&Service> {
        let view = self.services.get(name)?;
        view.record.as_ref()?.floating_ip.as_ref().and(view.service.as_ref())
    }

    /// Returns the Services that need another look.
    pub fn apply(&mut self, changes: Vec<Change>) -> BTreeSet<ObjectName> {
        let mut touched = BTreeSet::new();
        for change in changes {
            match change {
                Change::Upsert(body) => self.set(body.key(), Some(body), &mut touched),
                Change::Remove(key) => self.set(key, None, &mut touched),
            }
        }
        for name in &touched {
            if self.services.get(name) == Some(&ServiceView::default()) {
                self.services.remove(name);
            }
        }
        touched
    }

    /// Takes a record that was just written in place of `read`, so that the next run does not act on the older one.
    pub fn wrote(&mut self, name: &ObjectName, read: Option<&KuryrLoadBalancer>, written: KuryrLoadBalancer) {
        if let Some(view) = self.services.get_mut(name)
            && view
                .record
                .as_ref()
                .map_or(read.is_none(), |present| present.resource_version < written.resource_version)
        {
            view.record = Some(written);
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
            && let Some(owner) = self.guard_owners.remove(&key.name)
        {
            self.edit(owner, touched).guard.take_if(|guard| guard.name == key.name);
        }
        match (key.kind, body) {
            (_, Some(Body::KuryrGroupSet(guard))) if !guard.sources.is_empty() => {
                let (namespace, service) = guard.subject.split_once('/').unwrap_or_default();
                let owner = ObjectName::new(namespace, service);
                self.guard_owners.insert(key.name, owner.clone());
                self.edit(owner, touched).guard = Some(guard);
            }
            (_, Some(Body::Service(service))) => self.edit(name, touched).service = Some(service),
            (_, Some(Body::KuryrLoadBalancer(record))) => {
                let present = &mut self.edit(name, touched).record;
                // Our own later write may be here already.
                if present
                    .as_ref()
                    .is_none_or(|own| own.uid != record.uid || own.resource_version < record.resource_version)
                {
                    *present = Some(record);
                }
            }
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
            (Kind::KuryrLoadBalancer, None) => self.edit(name, touched).record = None,
            _ => {}
        }
    }

    fn edit(&mut self, name: ObjectName, touched: &mut BTreeSet<ObjectName>) -> &mut ServiceView {
        touched.insert(name.clone());
        self.services.entry(name).or_default()
    }
}
