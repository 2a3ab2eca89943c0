//! Takes in the watcher's changes, and says whose groups each may bear on.

use std::collections::{BTreeMap, BTreeSet};

use kuryr_proto::{
    ClusterNetworkPolicy, Key, Kind, KuryrGroupSet, NetworkPolicy, ObjectName, Pod, object::Body,
};
use kuryr_records::{group_set::Owner, guardrails::Terrain, router};
use kuryr_runtime::stream::{Change, store::Updates};

use super::{API, Index, NodePorts, peers::Peers, takes_part, within};

type Touched = BTreeSet<Owner>;

impl Index {
    pub fn apply(&mut self, changes: Vec<Change>) -> Touched {
        let mut touched = Touched::new();
        let mut has_new_guardrails = false;
        for (key, body) in changes.into_iter().map(Change::into_parts) {
            match key.kind {
                Kind::ClusterNetworkPolicy => {
                    has_new_guardrails |= self.set_cluster_policy(key.name, body, &mut touched)
                }
                _ => self.set(key, body, &mut touched),
            }
        }
        if has_new_guardrails {
            self.review_guardrails(&mut touched);
        }
        touched
    }

    /// Whether more than its status has changed.
    fn set_cluster_policy(&mut self, name: String, body: Option<Body>, touched: &mut Touched) -> bool {
        let after = if let Some(Body::ClusterNetworkPolicy(policy)) = body { Some(policy) } else { None };
        let before = self.cluster_policies.remove(&name);
        self.cluster_policies.extend(after.clone().map(|policy| (name, policy)));
        touched.insert(Owner::Cluster);
        let spec = |policy| ClusterNetworkPolicy { condition: None, ..policy };
        before.map(spec) != after.map(spec)
    }

    fn restand(&mut self, namespace: &str, touched: &mut Touched) {
        for name in self.review_standings_in(namespace, touched) {
            self.touch_pod(&self.pods[&name], touched);
            touched.extend(self.exposed.contains(&name).then_some(Owner::Exposed));
        }
    }

    fn set(&mut self, Key { kind, namespace, name }: Key, body: Option<Body>, touched: &mut Touched) {
        let key = ObjectName::new(&namespace, &name);
        if kind == Kind::Pod {
            let had_guests = self.guests.has(&namespace);
            self.guests.set(&namespace, &name, matches!(&body, Some(Body::Pod(pod)) if pod.host_network));
            touched.extend((had_guests != self.guests.has(&namespace)).then_some(Owner::Exposed));
        } else if matches!(kind, Kind::Service | Kind::EndpointSlice)
            && (self.guests.has(&namespace) || self.has_exposed(&namespace))
        {
            touched.insert(Owner::Exposed);
        }
        match (kind, body) {
            (_, Some(Body::Pod(pod))) => self.set_pod(key, Some(pod).filter(takes_part), touched),
            (Kind::Pod, _) => self.set_pod(key, None, touched),
            (_, Some(Body::KuryrNode(record))) => self.set_ledger(name, record.into(), touched),
            (Kind::KuryrNode, _) => self.set_ledger(name, NodePorts::default(), touched),
            (Kind::Node, body) => {
                let node = if let Some(Body::Node(node)) = body { Some(node) } else { None };
                let owners = replace(&mut self.nodes, name, node, |node| Owner::Node(node.uid.clone()));
                self.rename(key, owners, touched);
                touched.extend(self.standings.following_terrain.iter().cloned());
            }
            (Kind::KuryrIdentity, body) => {
                let identity = if let Some(Body::KuryrIdentity(it)) = body { Some(it) } else { None };
                let owners = replace(&mut self.identities, key.clone(), identity, |it| {
                    Owner::Identity(it.uid.clone())
                });
                self.rename(key, owners, touched);
            }
            (Kind::Namespace, body) => {
                let object = if let Some(Body::Namespace(object)) = body { Some(object) } else { None };
                self.touch_policies(&name, touched, |_| true);
                let owners = replace(&mut self.namespaces, name.clone(), object, |it| {
                    Owner::Namespace(it.uid.clone())
                });
                self.rename(key, owners, touched);
                self.link_namespace(&name);
                self.restand(&name, touched);
                self.touch_policies(&name, touched, |_| true);
            }
            (Kind::NetworkPolicy, body) => {
                let policy = if let Some(Body::NetworkPolicy(policy)) = body { Some(policy) } else { None };
                let owners =
                    replace(&mut self.policies, key.clone(), policy, |it| Owner::Policy(it.uid.clone()));
                self.link_policy(&key);
                self.rename(key, owners, touched);
                self.pods_in(&namespace).for_each(|pod| self.touch_node_of(pod, touched));
                self.restand(&namespace, touched);
                touched.extend(self.namespaces.get(&namespace).map(|it| Owner::Namespace(it.uid.clone())));
                self.touch_services(&namespace, touched);
                self.touch_router(&namespace, touched);
            }
            (Kind::Service, body) => {
                let service = if let Some(Body::Service(service)) = body { Some(service) } else { None };
                let owners =
                    replace(&mut self.services, key.clone(), service, |it| Owner::Service(it.uid.clone()));
                self.rename(key.clone(), owners, touched);
                self.touch_users_of(&key, touched);
            }
            (Kind::EndpointSlice, body) => {
                if let Some(service) = self.slice_owners.remove(&key) {
                    let slices = self.slices.get_mut(&service);
                    if slices.is_some_and(|all| all.remove(&name).is_some() && all.is_empty()) {
                        self.slices.remove(&service);
                    }
                    self.touch_users_of(&service, touched);
                    self.link_service(&service);
                }
                if let Some(Body::EndpointSlice(slice)) = body {
                    let service = ObjectName::new(&namespace, &slice.service);
                    self.slices.entry(service.clone()).or_default().insert(name, slice);
                    self.link_service(&service);
                    self.touch_users_of(&service, touched);
                    self.slice_owners.insert(key, service);
                }
            }
            (Kind::KuryrLoadBalancer, body) => {
                _ = match body {
                    Some(Body::KuryrLoadBalancer(record)) => self.balancers.insert(key.clone(), record),
                    _ => self.balancers.remove(&key),
                };
                touched.extend(self.standings.following_balancers.iter().cloned());
                self.touch_users_of(&key, touched);
            }
            (Kind::KuryrRouter, body) if name == router::NAME => {
                self.router = if let Some(Body::KuryrRouter(record)) = body { Some(record) } else { None };
                touched.insert(Owner::Router);
            }
            _ => {}
        }
    }

    pub fn set_records(&mut self, updates: Updates<KuryrGroupSet>) -> Touched {
        let mut touched = Touched::new();
        for (name, record) in updates {
            let Some(owner) = Owner::parse(&name.name) else { continue };
            let before = self.records.remove(&owner);
            for (record, present) in [(&before, false), (&record, true)] {
                record.iter().flat_map(|it| &it.others).for_each(|id| self.retiring.set(id, &owner, present));
            }
            if owner == Owner::Cluster {
                self.terrain = record.as_deref().and_then(Terrain::read);
                touched.extend(self.standings.following_terrain.iter().cloned());
            }
            self.records.extend(record.map(|record| (owner.clone(), record)));
            touched.insert(owner);
        }
        touched
    }

    fn rename(&mut self, key: ObjectName, [before, after]: [Option<Owner>; 2], touched: &mut Touched) {
        before.iter().for_each(|owner| drop(self.names.remove(owner)));
        self.names.extend(after.clone().map(|owner| (owner, key)));
        touched.extend(before.into_iter().chain(after));
    }

    fn set_pod(&mut self, key: ObjectName, pod: Option<Pod>, touched: &mut Touched) {
        let before = self.pods.remove(&key).map(|it| *it);
        for (pod, present) in before.iter().map(|it| (it, false)).chain(pod.iter().map(|it| (it, true))) {
            self.residents.set(&pod.node, &key, present);
            self.touch_pod(pod, touched);
        }
        self.pods.extend(pod.map(|pod| (key.clone(), pod.trimmed().into())));
        self.review_standing(&key, touched);
        self.pods.get(&key).into_iter().for_each(|pod| self.touch_node_of(pod, touched));
        self.review_exposure(key, touched);
    }

    fn set_ledger(&mut self, node: String, after: NodePorts, touched: &mut Touched) {
        let before = self.ledgers.remove(&node).unwrap_or_default();
        let changed = Vec::from_iter(before.pods_unlike(&after).chain(after.pods_unlike(&before)).cloned());
        changed.iter().filter_map(|name| self.pods.get(name)).for_each(|pod| self.touch_pod(pod, touched));
        touched
            .extend(before.carried.difference(&after.carried).flat_map(|id| self.retiring.get(id)).cloned());
        for (one, other, present) in [(&before, &after, false), (&after, &before, true)] {
            one.addresses_beyond(other).for_each(|address| self.homes.set(address, &node, present));
        }
        before.ranges.difference(&after.ranges).for_each(|range| self.ranges.set(range, &node, false));
        after.ranges.difference(&before.ranges).for_each(|range| self.ranges.set(range, &node, true));
        let is_unknown =
            |terrain: &Terrain| after.addresses_beyond(&before).any(|address| !terrain.may_be_pod(*address));
        if (&before.host_addresses, &before.forwarding) != (&after.host_addresses, &after.forwarding)
            || self.terrain.as_ref().is_some_and(is_unknown)
        {
            touched.extend(self.standings.following_terrain.iter().cloned());
        }
        if before.host_addresses != after.host_addresses {
            touched.extend(self.nodes.get(&node).map(|node| Owner::Node(node.uid.clone())));
        }
        if after != NodePorts::default() {
            self.ledgers.insert(node, after);
        }
        changed.into_iter().for_each(|name| self.review_exposure(name, touched));
    }

    fn has_exposed(&self, namespace: &str) -> bool {
        self.exposed
            .range(ObjectName::new(namespace, "")..)
            .next()
            .is_some_and(|it| it.namespace == namespace)
    }

    fn review_exposure(&mut self, name: ObjectName, touched: &mut Touched) {
        let (was, is) = (self.exposed.remove(&name), self.pod(&name).is_some_and(|pod| self.is_exposed(pod)));
        self.exposed.extend(is.then_some(name));
        touched.extend((was || is).then_some(Owner::Exposed));
    }

    fn touch_pod(&self, pod: &Pod, touched: &mut Touched) {
        self.touch_policies(&pod.namespace, touched, |policy| {
            policy.selects(pod)
                || policy.rules().any(|rule| Peers::new(self, policy, rule).may_concern(pod, rule))
        });
        touched.extend(self.standings.following_pods.iter().cloned());
        self.touch_node_of(pod, touched);
        self.touch_router(&pod.namespace, touched);
        touched.extend(self.namespaces.get(&pod.namespace).map(|it| Owner::Namespace(it.uid.clone())));
    }

    fn touch_router(&self, namespace: &str, touched: &mut Touched) {
        let mut backends = self.router.iter().flat_map(|router| &router.backends);
        touched.extend(backends.any(|backend| backend.namespace == namespace).then_some(Owner::Router));
    }

    fn touch_node_of(&self, pod: &Pod, touched: &mut Touched) {
        let owner = self.nodes.get(&pod.node).map(|node| Owner::Node(node.uid.clone()));
        let is_limited = self.standing(pod).is_some_and(|it| !it.node_limits().is_empty());
        touched.extend(owner.filter(|owner| is_limited || !self.records.contains_key(owner)));
    }

    fn touch_policies(
        &self,
        namespace: &String,
        touched: &mut Touched,
        concerned: impl Fn(&NetworkPolicy) -> bool,
    ) {
        for policy in self.policies_reaching(namespace).filter(|policy| concerned(policy)) {
            touched.insert(Owner::Policy(policy.uid.clone()));
            self.touch_services(&policy.namespace, touched);
        }
    }

    fn touch_services(&self, namespace: &str, touched: &mut Touched) {
        touched.extend(within(&self.services, namespace).map(|service| Owner::Service(service.uid.clone())));
    }

    fn touch_users_of(&self, service: &ObjectName, touched: &mut Touched) {
        if self.balancers.contains_key(service) || (&*service.namespace, &*service.name) == API {
            touched.extend(self.standings.following_balancers.iter().cloned());
        }
        touched.extend(self.policies_using(service).map(|policy| Owner::Policy(policy.uid.clone())));
        touched.extend(self.services.get(service).map(|service| Owner::Service(service.uid.clone())));
        touched.extend(self.namespaces.get(&service.namespace).map(|it| Owner::Namespace(it.uid.clone())));
    }
}

/// Returns the owners that the object was and is.
fn replace<K: Ord, T>(
    all: &mut BTreeMap<K, T>,
    key: K,
    new: Option<T>,
    owner: impl Fn(&T) -> Owner,
) -> [Option<Owner>; 2] {
    let owners = [all.remove(&key).as_ref().map(&owner), new.as_ref().map(&owner)];
    all.extend(new.map(|new| (key, new)));
    owners
}
