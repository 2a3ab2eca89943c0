//! Takes in the watcher's changes, kind by kind.

use std::{collections::BTreeSet, sync::Arc};

use kuryr_proto::{
    ClusterNetworkPolicy, EndpointSlice, Key, Kind, KuryrGroupSet, KuryrNetwork, KuryrPort, Node, ObjectName,
    Pod, StatefulSet, object::Body,
};
use kuryr_records::{
    Record,
    annotations::{ATTACHMENTS, FLOATING_IP},
    group_set::Owner,
    guardrails::Terrain,
};

use super::{
    Index, NodeEntry, Placement, PodName, PortRecord, Requester, Touched, host_groups, placement::Template,
    put, surroundings::cooling,
};
use crate::model::lookup::Lookup;

impl Index {
    /// With no `body`, the object is gone.
    pub(super) fn set(&mut self, whole: Key, body: Option<Body>, touched: &mut Touched) {
        macro_rules! object {
            ($kind:ident) => {
                if let Some(Body::$kind(object)) = body { Some(object) } else { None }
            };
        }
        let Key { namespace, name, .. } = &whole;
        let key = ObjectName::new(namespace, name);
        match whole.kind {
            Kind::Pod => self.set_pod(key, object!(Pod).filter(|pod| !pod.host_network), touched),
            Kind::KuryrPort => self.set_record(key, object!(KuryrPort), touched),
            Kind::Node => self.set_node(name, object!(Node), touched),
            Kind::Machine => drop(put(Arc::make_mut(&mut self.machines), &key, object!(Machine))),
            Kind::KuryrNode => self.store(name, body.and_then(Record::from_stream).map(Arc::new), touched),
            Kind::KuryrNetwork => self.set_network(key, object!(KuryrNetwork).map(Arc::new), touched),
            Kind::KuryrGroupSet => self.set_groups(whole, object!(KuryrGroupSet), touched),
            Kind::KuryrLoadBalancer => {
                let addresses = object!(KuryrLoadBalancer).map(|record| record.member_addresses);
                self.set_references(whole, &addresses.unwrap_or_default(), touched)
            }
            Kind::KuryrRouter => {
                let backends = object!(KuryrRouter).into_iter().flat_map(|record| record.backends);
                self.set_references(whole, &Vec::from_iter(backends.map(|it| it.address)), touched)
            }
            Kind::Namespace => {
                // Its floating IPs are free for others once it is gone.
                let claims =
                    self.requesters.keys().filter(|it| body.is_none() && matches!(it, Lookup::FloatingIp(_)));
                let rivals = claims.flat_map(|it| self.requesters.get(it));
                self.stale.extend(
                    rivals.filter_map(
                        |it| {
                            if let Requester::Pod(pod) = it { Some(pod.clone()) } else { None }
                        },
                    ),
                );
                self.edit_namespace(name, touched, |it| it.object = object!(Namespace))
            }
            Kind::AttachmentDefinition => {
                self.set_attachment(key, object!(AttachmentDefinition).map(|it| it.config), touched)
            }
            Kind::StatefulSet => self.set_stateful_set(key, object!(StatefulSet), touched),
            Kind::NetworkPolicy => {
                let policy = object!(NetworkPolicy);
                self.index_reach(&key, policy.as_ref());
                self.edit_namespace(namespace, touched, |it| drop(put(&mut it.policies, name, policy)))
            }
            Kind::ClusterNetworkPolicy => {
                let policy =
                    object!(ClusterNetworkPolicy).map(|it| ClusterNetworkPolicy { condition: None, ..it });
                self.has_new_guardrails |= put(&mut self.cluster_policies, name, policy.clone()) != policy;
            }
            Kind::KuryrIdentity => {
                let identity = object!(KuryrIdentity);
                self.edit_namespace(namespace, touched, |it| drop(put(&mut it.identities, name, identity)))
            }
            Kind::EndpointSlice => self.set_slice(whole, object!(EndpointSlice).as_ref(), touched),
            Kind::Ingress | Kind::IngressClass | Kind::OpenshiftRoute => {}
            Kind::Service | Kind::Unspecified => {}
        }
    }

    pub(super) fn index_node_addresses(&mut self, name: &str, present: bool) {
        let Some(entry) = self.nodes.get(name) else { return };
        let listed = entry.node.iter().flat_map(|node| &node.addresses).filter_map(|text| text.parse().ok());
        for address in listed.chain(entry.ledger().into_iter().flat_map(|it| it.addresses.iter().copied())) {
            self.node_addresses.set(&address, &name.to_owned(), present);
        }
    }

    fn set_node(&mut self, name: &String, node: Option<Node>, touched: &mut Touched) {
        self.index_node_addresses(name, false);
        let before = std::mem::replace(&mut self.edit(name, touched).node, node);
        self.index_node_addresses(name, true);
        let Some(node) = &self.nodes[name].node else {
            self.edit(name, touched).lost_version = None;
            return;
        };
        if before.as_ref().is_some_and(|old| old.cordoned != node.cordoned) {
            touched.pods.extend(self.nodes[name].pod_names());
        }
        if before.is_none_or(|old| old.uid != node.uid || old.vif_driver != node.vif_driver) {
            self.stale.extend(self.nodes[name].pod_names());
            // Another machine may have taken the name, and the ports hang on the old one.
            let nested = self.node(name).ports().iter().any(|port| !port.binding.carrier.is_empty());
            touched.audits.extend(nested.then(|| name.clone()));
        }
    }

    fn set_pod(&mut self, key: ObjectName, pod: Option<Pod>, touched: &mut Touched) {
        // A pod that replaces an ending namesake can wish for the same ports, and yet be the first to need a network.
        if self.pod(&key).map(Pod::life) != pod.as_ref().map(Pod::life) {
            touched.namespaces.insert(key.namespace.clone());
        }
        if let Some(node) = self.node_of(&key).cloned()
            && pod.as_ref().is_none_or(|pod| pod.node != node)
        {
            self.set_desired(&key, None, touched);
            self.placements.remove(&key);
            self.edit(&node, touched).residents.remove(&key);
        }
        if let Some(mut pod) = pod.map(Pod::trimmed) {
            let template = self.share_template(&key, Template::take(&mut pod));
            // No plan looks at the finalizer.
            if let Some(known) = self.pod(&key).filter(|known| known.has_finalizer != pod.has_finalizer)
                && template == self.placements[&key].template
                && pod == (Pod { has_finalizer: pod.has_finalizer, ..known.clone() })
            {
                self.place(&key, pod, template, &mut Touched::default());
                touched.pods.insert(key);
                return;
            }
            self.place(&key, pod, template, touched);
            self.stale.insert(key.clone());
        }
        touched.nodes.extend(self.kept_on.get(&key).cloned());
        touched.pods.insert(key);
    }

    fn place(&mut self, key: &ObjectName, pod: Pod, template: Arc<Template>, touched: &mut Touched) {
        let (name, pod) = (self.share_name(key), Arc::new(pod));
        self.edit(&pod.node, touched).residents.insert(pod.clone());
        self.placements.insert(name, Placement { pod, template });
    }

    fn share_name(&self, key: &ObjectName) -> PodName {
        self.placements.get_key_value(key).map_or_else(|| key.clone().into(), |(name, _)| name.clone())
    }

    /// From a live read, unless the watcher has spoken since.
    pub fn learn_addresses(&mut self, pod: &Pod, addresses: Vec<String>, touched: &mut Touched) {
        let key = pod.object_name();
        if self.pod(&key) == Some(pod) {
            let template = self.placements[&key].template.clone();
            self.place(&key, Pod { addresses, ..pod.clone() }, template, touched);
        }
    }

    /// Replicas have names that begin alike.
    fn share_template(&self, key: &ObjectName, template: Template) -> Arc<Template> {
        let neighbours = self
            .placements
            .range::<ObjectName, _>(key..)
            .take(1)
            .chain(self.placements.range::<ObjectName, _>(..key).next_back());
        let same = neighbours.map(|(_, placement)| &placement.template).find(|other| ***other == template);
        same.cloned().unwrap_or_else(|| template.into())
    }

    fn set_record(&mut self, key: ObjectName, record: Option<KuryrPort>, touched: &mut Touched) {
        if let Some(before) = self.records.remove(&key) {
            self.edit(&before.node, touched).records.remove(&key);
        }
        if let Some(record) = record {
            let record = Arc::new(PortRecord::from(record));
            // A plan needs a record only to find a port that the ledger lacks.
            let ports = self.pod(&key).map(|pod| self.node(&record.node).held_by(pod)).unwrap_or_default();
            let is_news = record.extra_ports.len() + 1 != ports.len() || !record.names(ports[0]);
            let touched = if is_news { &mut *touched } else { &mut Touched::default() };
            let name = self.share_name(&key);
            self.edit(&record.node, touched).records.insert(name.clone(), record.clone());
            self.records.insert(name, record);
        }
        touched.pods.insert(key);
    }

    pub(super) fn set_network(
        &mut self,
        key: ObjectName,
        record: Option<Arc<KuryrNetwork>>,
        touched: &mut Touched,
    ) {
        let before = self.namespace(&key.namespace).networks.get(&key.name).cloned();
        let ObjectName { namespace, name } = &key;
        self.edit_namespace(namespace, touched, |it| drop(put(&mut it.networks, name, record.clone())));
        if record.is_none() {
            self.set_asked(Requester::Network(key.clone()), BTreeSet::new(), touched);
        }
        let lists = |id: &String| record.as_ref().is_some_and(|record| record.subnets().contains(id));
        for id in before.iter().chain(&record).flat_map(|record| record.subnets()) {
            self.networks.set(id, &key, lists(id));
            let live = |key: &ObjectName| !self.namespace(&key.namespace).networks[&key.name].deleting;
            let open = self.networks.get(id).any(live);
            if open != self.open.contains(id) {
                let all = Arc::make_mut(&mut self.open);
                _ = if open { all.insert(id.clone()) } else { all.remove(id) };
                let uses = |node: &NodeEntry| node.ledger().is_some_and(|ledger| ledger.subnet(id).is_some());
                touched.nodes.extend(self.nodes_where(uses));
            }
        }
        touched.networks.insert(key);
    }

    fn set_attachment(&mut self, key: ObjectName, config: Option<Option<String>>, touched: &mut Touched) {
        self.edit_namespace(&key.namespace, touched, |it| drop(put(&mut it.attachments, &key.name, config)));
        // Pods of any namespace can name it.
        let attaches = |pod: &&Pod| pod.annotations.contains_key(ATTACHMENTS);
        let pods = self.nodes.values().flat_map(|node| node.pods()).filter(attaches);
        self.stale.extend(pods.map(Pod::object_name));
    }

    fn set_stateful_set(&mut self, key: ObjectName, set: Option<StatefulSet>, touched: &mut Touched) {
        self.edit_namespace(&key.namespace, touched, |it| drop(put(&mut it.stateful_sets, &key.name, set)));
        let members = self.kept_on.starting_at(key.clone());
        let members =
            members.take_while(|(pod, _)| pod.namespace == key.namespace && pod.name.starts_with(&key.name));
        touched.nodes.extend(members.flat_map(|(_, nodes)| nodes).cloned());
    }

    fn set_groups(&mut self, key: Key, record: Option<KuryrGroupSet>, touched: &mut Touched) {
        let Some(owner) = Owner::parse(&key.name) else { return };
        self.set_references(key, record.as_ref().map_or(&[], |record| &record.addresses), touched);
        let before = self.group_sets.remove(&owner).unwrap_or_default();
        let after = record.clone().unwrap_or_default();
        self.group_sets.extend(record.map(|record| (owner.clone(), record)));
        self.wake_unadmitted(&before, &after, touched);
        if owner == Owner::Cluster && before.sources != after.sources {
            self.terrain = Terrain::read(&after).map(Arc::new);
            touched.nodes.extend(self.nodes_where(|node| node.ports().iter().any(|port| port.unadmitted)));
        }
        let regrouped = before.carriers.keys().chain(after.carriers.keys()).filter(|pod| {
            before.groups != after.groups || before.carriers.get(*pod) != after.carriers.get(*pod)
        });
        let regrouped = regrouped.filter_map(|pod| pod.rsplit_once('/')?.0.split_once('/'));
        let regrouped = regrouped.map(|(namespace, name)| ObjectName::new(namespace, name));
        self.stale.extend(regrouped.filter(|pod| self.placements.contains_key(pod)));
        if owner == Owner::Exposed {
            let exposed = self
                .nodes
                .values()
                .flat_map(|node| node.pods().filter(|it| it.annotations.contains_key(FLOATING_IP)));
            self.stale.extend(exposed.map(Pod::object_name));
            let groups = host_groups(&self.config, self.group_sets.get(&owner));
            if std::mem::replace(&mut self.host_groups, groups) != self.host_groups
                && !self.config.host_port.subnets.is_empty()
            {
                touched.hosts = self.nodes_where(|_| true);
            }
        }
        if (before.generation, &before.groups) == (after.generation, &after.groups) {
            return;
        }
        before.groups.values().for_each(|id| self.current_groups.set(id, &owner, false));
        after.groups.values().for_each(|id| self.current_groups.set(id, &owner, true));
        for id in before.groups.values().filter(|id| !self.current_groups.has(id)) {
            let carries = |node: &NodeEntry| node.ports().iter().any(|port| port.groups.contains(id));
            touched.nodes.extend(self.nodes_where(carries));
        }
        let subject = if after.subject.is_empty() { &before.subject } else { &after.subject };
        let pods: Vec<_> = match owner {
            Owner::Defaults => self.placements.keys().map(|key| ObjectName::clone(key)).collect(),
            // Its keys never change their meaning, so most pods have no news.
            Owner::Cluster => {
                let is_gone = |id: &&String| !self.current_groups.has(id);
                let gone = BTreeSet::from_iter(before.groups.values().filter(is_gone));
                let all = self.nodes.values().flat_map(|node| node.desired());
                all.filter(|(_, it)| {
                    it.groups_to_come || it.groups.iter().flatten().any(|id| gone.contains(id))
                })
                .map(|(pod, _)| pod.object_name())
                .collect()
            }
            Owner::Node(_) => self.node(subject).pod_names().collect(),
            _ => self.pods_in(subject.split('/').next().unwrap_or_default()).map(Pod::object_name).collect(),
        };
        self.stale.extend(pods);
    }

    fn set_slice(&mut self, key: Key, slice: Option<&EndpointSlice>, touched: &mut Touched) {
        // Kubernetes' controller gives its slices to their Services. No other will follow a pod's end.
        let endpoints = slice.iter().filter(|it| !it.service_uid.is_empty()).flat_map(|it| &it.endpoints);
        for address in self.backends.set(key, endpoints.filter(|it| !it.pod.is_empty()).map(|it| &it.address))
        {
            let waits = |node: &&String| !cooling(self.node(node), |other| *other == address).is_empty();
            touched.nodes.extend(self.homes.get(&address).filter(waits).cloned());
        }
    }

    fn set_references(&mut self, referrer: Key, addresses: &[String], touched: &mut Touched) {
        let freed = self.references.set(referrer, addresses);
        touched.nodes.extend(freed.iter().flat_map(|address| self.homes.get(address)).cloned());
    }
}
