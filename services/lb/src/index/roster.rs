//! The pods that have a gate, and the Services that gate theirs.

use std::collections::{BTreeMap, BTreeSet};

use kuryr_proto::{
    Kind, ObjectName,
    object::Body,
    pod::{Gate, Life},
};
use kuryr_runtime::stream::Change;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Gated {
    pub name: ObjectName,
    pub uid: String,
    pub gate: Gate,
    pub created: i64,
    pub labels: Labels,
    /// Those that must have it as a member. Only `Roster::backends` fills it in.
    pub services: Vec<ObjectName>,
}

#[derive(Default)]
pub struct Roster {
    pods: BTreeMap<ObjectName, Gated>,
    pub selectors: BTreeMap<ObjectName, Labels>,
}

fn within<'a, T>(
    all: &'a BTreeMap<ObjectName, T>,
    namespace: Option<&'a str>,
) -> impl Iterator<Item = (&'a ObjectName, &'a T)> {
    all.range(ObjectName::new(namespace.unwrap_or_default(), "")..)
        .take_while(move |(name, _)| namespace.is_none_or(|own| name.namespace == own))
}

fn selects(selector: &Labels, pod: &Gated) -> bool {
    selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
}

impl Roster {
    /// Adds the Services that the change bears on. Returns the pod, if its gate is shut for no Service.
    pub fn apply(&mut self, change: &Change, touched: &mut BTreeSet<ObjectName>) -> Option<ObjectName> {
        let (name, after) = match change {
            Change::Upsert(Body::Pod(pod)) => {
                let gated = (pod.gate() != Gate::None && pod.life() == Life::Live).then(|| Gated {
                    name: pod.object_name(),
                    uid: pod.uid.clone(),
                    gate: pod.gate(),
                    created: pod.created,
                    labels: pod.labels.clone(),
                    services: Vec::new(),
                });
                (pod.object_name(), gated)
            }
            Change::Remove(key) if key.kind == Kind::Pod => {
                (ObjectName::new(&key.namespace, &key.name), None)
            }
            _ => return None,
        };
        let before = self.pods.remove(&name);
        if before != after {
            touched.extend(before.iter().chain(&after).flat_map(|pod| self.services_of(pod)));
        }
        self.pods.extend(after.map(|pod| (name.clone(), pod)));
        self.unclaimed(&name).is_some().then_some(name)
    }

    /// Returns whether that changed anything. A Service with an empty selector has no pods.
    pub fn set_selector(&mut self, service: &ObjectName, selector: Option<&Labels>) -> bool {
        let selector = selector.filter(|selector| !selector.is_empty());
        let before = self.selectors.remove(service);
        self.selectors.extend(selector.map(|selector| (service.clone(), selector.clone())));
        before.as_ref() != selector
    }

    pub fn services_of(&self, pod: &Gated) -> Vec<ObjectName> {
        let selecting = within(&self.selectors, Some(&pod.name.namespace)).filter(|(_, it)| selects(it, pod));
        selecting.map(|(name, _)| name.clone()).collect()
    }

    /// The gated pods of a Service, the oldest first.
    pub fn backends(&self, service: &ObjectName) -> Vec<Gated> {
        let Some(selector) = self.selectors.get(service) else { return Vec::new() };
        let pods = within(&self.pods, Some(&service.namespace)).filter(|(_, pod)| selects(selector, pod));
        let mut pods =
            Vec::from_iter(pods.map(|(_, pod)| Gated { services: self.services_of(pod), ..pod.clone() }));
        pods.sort_by_key(|pod| pod.created);
        pods
    }

    /// The pods whose gates are not open, of one namespace or of all.
    pub fn shut<'a>(&'a self, namespace: Option<&'a str>) -> impl Iterator<Item = &'a Gated> {
        within(&self.pods, namespace).map(|(_, pod)| pod).filter(|pod| pod.gate != Gate::Open)
    }

    /// The pod, if its gate is shut and no Service will open it.
    pub fn unclaimed(&self, pod: &ObjectName) -> Option<&Gated> {
        self.pods.get(pod).filter(|pod| pod.gate != Gate::Open && self.services_of(pod).is_empty())
    }
}

#[cfg(test)]
mod tests {
    use kuryr_proto::Pod;

    use super::*;

    #[test]
    fn a_shut_gate_is_the_business_of_the_services_that_select_its_pod_or_else_of_none() {
        let labels = |app: &str| Labels::from([("app".into(), app.into())]);
        let (mut roster, name) = (Roster::default(), ObjectName::new("ns", "pod"));
        let [web, other, elsewhere] = [("ns", "web"), ("ns", "other"), ("nt", "web")]
            .map(|(namespace, name)| ObjectName::new(namespace, name));
        assert!(
            roster.set_selector(&web, Some(&labels("web")))
                && !roster.set_selector(&web, Some(&labels("web")))
        );
        assert!(!roster.set_selector(&other, Some(&Labels::new())));
        roster.set_selector(&elsewhere, Some(&labels("db")));
        let mut set = |app, gate: Gate| {
            let (namespace, name, life) = ("ns".into(), "pod".into(), Life::Live.into());
            let pod = Pod { namespace, name, life, labels: labels(app), gate: gate.into(), ..Pod::default() };
            let mut touched = BTreeSet::new();
            (roster.apply(&Change::Upsert(Body::Pod(pod)), &mut touched), Vec::from_iter(touched))
        };
        assert_eq!(set("web", Gate::None), (None, vec![]));
        assert_eq!(set("web", Gate::Awaited), (None, vec![web.clone()]));
        assert_eq!(set("db", Gate::Awaited), (Some(name.clone()), vec![web.clone()]));
        assert_eq!(set("db", Gate::Open), (None, vec![]));
        assert_eq!(set("web", Gate::Closed), (None, vec![web.clone()]));
        assert_eq!(roster.backends(&web)[0].services, std::slice::from_ref(&web));
        assert!(roster.set_selector(&web, None) && roster.unclaimed(&name).is_some());
    }
}
