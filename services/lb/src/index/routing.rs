//! Ingresses and Routes, as the watcher shows them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kuryr_proto::{IngressClass, Key, Kind, ObjectName, Routing, object::Body};
use kuryr_records::{StoredRouter, router::NAME};
use kuryr_runtime::{k8s::events::Subject, stream::Change};

/// An Ingress or a Route.
#[derive(Debug)]
pub struct Object {
    pub is_route: bool,
    pub spec: Routing,
}

impl Object {
    pub fn kind(&self) -> &'static str {
        if self.is_route { "Route" } else { "Ingress" }
    }

    pub fn subject(&self) -> Subject {
        Subject::new(self.kind(), &self.spec.namespace, &self.spec.name, &self.spec.uid)
    }
}

#[derive(Clone, Default)]
pub struct Objects {
    all: BTreeMap<(bool, ObjectName), Arc<Object>>,
    pub class: Option<IngressClass>,

    pub record: Option<Arc<StoredRouter>>,
}

pub fn is_ours(class: &str, own: Option<&IngressClass>) -> bool {
    class == NAME || (class.is_empty() && own.is_some_and(|own| own.is_default))
}

impl Objects {
    /// Returns whether any of the changes is about routing.
    pub fn apply(&mut self, changes: &[Change]) -> bool {
        let mut touched = false;
        let kinds = [Kind::Ingress, Kind::IngressClass, Kind::OpenshiftRoute];
        for change in changes.iter().filter(|change| kinds.contains(&change.kind())) {
            let (Key { kind, namespace, name }, body) = match change {
                Change::Upsert(body) => (body.key(), Some(body)),
                Change::Remove(key) => (key.clone(), None),
            };
            let (is_route, name) = (kind == Kind::OpenshiftRoute, ObjectName::new(&namespace, &name));
            match (kind, body) {
                (_, Some(Body::Ingress(spec) | Body::OpenshiftRoute(spec))) => {
                    self.all.insert((is_route, name), Arc::new(Object { is_route, spec: spec.clone() }));
                }
                (Kind::Ingress | Kind::OpenshiftRoute, None) => drop(self.all.remove(&(is_route, name))),
                (_, Some(Body::IngressClass(class))) if class.name == NAME => {
                    self.class = Some(class.clone())
                }
                (Kind::IngressClass, None) if name.name == NAME => self.class = None,

                _ => continue,
            }
            touched = true;
        }
        touched
    }

    pub fn all(&self) -> impl Iterator<Item = &Object> {
        self.all.values().map(Arc::as_ref)
    }

    /// Oldest first.
    pub fn served(&self) -> Vec<&Object> {
        let ours = |object: &&Object| object.is_route || is_ours(&object.spec.class, self.class.as_ref());
        let mut served = Vec::from_iter(self.all().filter(ours).filter(|object| !object.spec.deleting));
        served.sort_by_key(|object| object.spec.created);
        served
    }

    pub fn leads_to_any(&self, services: &BTreeSet<ObjectName>) -> bool {
        let leads = |Object { spec, .. }: &Object| {
            let mut backends = spec.rules.iter().flat_map(|rule| &rule.backends).chain(&spec.default_backend);
            backends.any(|backend| services.contains(&ObjectName::new(&spec.namespace, &backend.service)))
        };
        !services.is_empty() && self.all().any(leads)
    }
}
