//! Whether a namespace needs another network. No I/O.

use std::sync::Arc;

use kuryr_proto::{KuryrNetwork, Pod, pod::Life};
use kuryr_records::network::SPARE_NAMESPACE;

use crate::{index::Index, model::network_name::spare_names};

pub fn missing_spare(index: &Index, namespace: &str) -> Option<String> {
    let entry =
        Some(index.namespace(namespace)).filter(|it| namespace == SPARE_NAMESPACE && it.object.is_some())?;
    spare_names(&index.config).into_iter().find(|name| !entry.networks.contains_key(name))
}

pub fn surplus_spare(index: &Index, namespace: &str) -> Option<Arc<KuryrNetwork>> {
    let wanted = (namespace == SPARE_NAMESPACE).then(|| spare_names(&index.config))?;
    index.spares().find(|spare| !wanted.contains(&spare.name)).cloned()
}

/// The name of the KuryrNetwork to add.
pub fn next_network(index: &Index, name: &str) -> Option<String> {
    let namespace = index.namespace(name);
    namespace.object.as_ref().filter(|it| !it.deleting && index.config.kubernetes.namespace_subnets)?;
    let mut pods = index.pods_in(name).filter(|pod| pod.life() == Life::Live);
    if !namespace.networks.contains_key(name) {
        let needs_it =
            |pod| namespace.choice(pod).is_none_or(|names| names.split(',').any(|it| it.trim() == name));
        return (index.config.namespace_subnet.create_in_advance || pods.any(needs_it))
            .then(|| name.to_owned());
    }
    let under_way = |network: &&KuryrNetwork| network.router_id.is_empty() && !network.deleting;
    if namespace.pooled().iter().any(under_way) {
        return None;
    }
    let waiting = |pod: &Pod| {
        let node = index.node(&pod.node);
        let main = node.desired_of(pod).filter(|it| it.is_complete())?.interfaces.as_ref()?.first()?;
        let unserved = node.node.is_some() && pod.addresses.is_empty() && node.held_by(pod).is_empty();
        (main.may_grow && !main.network_to_come && unserved && !index.is_kept_for(&pod.object_name()))
            .then_some(main)
    };
    let waiting: Vec<_> = pods.filter_map(waiting).collect();
    let free = |id: &String| index.size_of(id).map_or(u64::MAX, |size| index.usage(id).free(size));
    let networks = waiting.first()?.networks.iter();
    let free = networks.filter_map(|subnets| subnets.iter().map(free).min()).fold(0, u64::saturating_add);
    let unused =
        (2..).map(|number| format!("{name}-{number}")).find(|new| !namespace.networks.contains_key(new));
    unused.filter(|_| waiting.len() as u64 > free)
}

#[cfg(test)]
mod tests {
    use kuryr_config::Config;
    use kuryr_proto::{Namespace, Node, object::Body};
    use kuryr_records::ledger::Subnet;
    use kuryr_runtime::stream::Change;

    use super::*;
    use crate::model::lookup::{Answer, Lookup};

    fn route(index: &mut Index, name: &str) {
        let (namespace, router_id, subnets) = ("ns".into(), "router".into(), vec![name.into()]);
        let network = KuryrNetwork { namespace, name: name.into(), subnets, router_id, ..Default::default() };
        index.apply(vec![Change::Upsert(Body::KuryrNetwork(network))]);
    }

    fn describe_as_full(index: &mut Index, id: &str, cidr: &str) {
        let (project, namespace, cidr) = ("cluster".into(), "uid".into(), cidr.parse().unwrap());
        let subnet = Subnet { id: id.into(), project, namespace, cidr, size: 0, ..Subnet::default() };
        index.change(|index, touched| {
            index.learn(&Lookup::Subnet(id.into()), Answer::Subnet(subnet), touched)
        });
    }

    #[test]
    fn spares_that_other_settings_have_shaped_are_replaced() {
        let index = |settings: &str, names: &[String]| {
            let config =
                format!("[kubernetes]\npod_subnets_driver = namespace\n[neutron_defaults]\n{settings}");
            let (mut index, namespace) =
                (Index::new(Arc::new(Config::from_text(&config).unwrap())), || SPARE_NAMESPACE.into());
            let spare = |name: &String| KuryrNetwork {
                namespace: namespace(),
                name: name.clone(),
                ..Default::default()
            };
            let own = Body::Namespace(Namespace { name: namespace(), ..Default::default() });
            index.apply(names.iter().map(spare).map(Body::KuryrNetwork).chain([own]).map(Change::Upsert));
            index
        };
        let due = |index: Index| {
            [
                missing_spare(&index, SPARE_NAMESPACE).is_some(),
                surplus_spare(&index, SPARE_NAMESPACE).is_some(),
            ]
        };
        let names = spare_names(&index("", &[]).config);
        assert_eq!(due(index("", &names)), [false, false]);
        assert_eq!(due(index("", &names[1..])), [true, false]);
        assert_eq!(due(index("network_device_mtu = 1300", &names)), [true, true]);
        assert_eq!(due(index("[namespace_subnet]\nspare_networks = 1", &names)), [false, true]);
        assert!(index("", &names).namespace(SPARE_NAMESPACE).in_order().is_empty());
    }

    #[test]
    fn a_pod_that_replaces_an_ending_namesake_at_once_gets_its_network() {
        let config = "[kubernetes]\npod_subnets_driver = namespace\n[neutron_defaults]\nproject = cluster";
        let mut index = Index::new(Arc::new(Config::from_text(config).unwrap()));
        let pod = |uid: &str, life: Life| {
            let (namespace, name, node) = ("ns".into(), "pod".into(), "node".into());
            Body::Pod(Pod { namespace, name, node, uid: uid.into(), life: life.into(), ..Default::default() })
        };
        let namespace = Body::Namespace(Namespace { name: "ns".into(), ..Default::default() });
        index.apply([namespace, pod("old", Life::Terminating)].map(Change::Upsert));
        assert_eq!(next_network(&index, "ns"), None);
        assert!(index.apply([Change::Upsert(pod("new", Life::Live))]).namespaces.contains("ns"));
        assert_eq!(next_network(&index, "ns").as_deref(), Some("ns"));
    }

    #[test]
    fn a_routed_network_whose_size_is_not_known_yet_is_not_taken_for_full() {
        let config = "[kubernetes]\npod_subnets_driver = namespace\n[neutron_defaults]\nproject = cluster";
        let mut index = Index::new(Arc::new(Config::from_text(config).unwrap()));
        let (namespace, node, life) = ("ns".into(), "node".into(), Life::Live.into());
        let objects = [
            Body::Namespace(Namespace { name: "ns".into(), uid: "uid".into(), ..Default::default() }),
            Body::Node(Node { name: "node".into(), ..Default::default() }),
            Body::Pod(Pod { namespace, name: "pod".into(), node, life, ..Default::default() }),
        ];
        index.apply(objects.map(Change::Upsert));
        route(&mut index, "ns");
        describe_as_full(&mut index, "ns", "10.128.0.0/30");
        assert_eq!(next_network(&index, "ns").as_deref(), Some("ns-2"));
        route(&mut index, "ns-2");
        assert_eq!(next_network(&index, "ns"), None);
        describe_as_full(&mut index, "ns-2", "10.128.0.4/30");
        assert_eq!(next_network(&index, "ns").as_deref(), Some("ns-3"));
    }
}
