//! Whether a namespace needs another network. No I/O.

use kuryr_proto::{KuryrNetwork, Pod, pod::Life};

use crate::view::View;

/// The name of the KuryrNetwork to add.
pub fn next_network(view: &View, name: &str) -> Option<String> {
    let namespace = view.namespace(name);
    namespace.object.as_ref().filter(|object| !object.deleting)?;
    let mut pods = view.pods_in(name).filter(|pod| pod.life() == Life::Live);
    if !namespace.networks.contains_key(name) {
        let needs_it =
            |pod| namespace.choice(pod).is_none_or(|names| names.split(',').any(|it| it.trim() == name));
        return (view.config.namespace_subnet.create_in_advance || pods.any(needs_it))
            .then(|| name.to_owned());
    }
    let under_way = |network: &&KuryrNetwork| network.router_id.is_empty() && !network.deleting;
    if namespace.pooled().iter().any(under_way) {
        return None;
    }
    let waiting = |pod: &Pod| {
        let node = view.node(&pod.node);
        let main =
            node.wants_of(pod).filter(|wants| wants.orders().is_some())?.interfaces.as_ref()?.first()?;
        let unserved = node.node.is_some() && pod.addresses.is_empty() && node.held_by(pod).is_empty();
        (main.may_grow && unserved && !view.is_kept_for(&pod.object_name())).then_some(main)
    };
    let waiting: Vec<_> = pods.filter_map(waiting).collect();
    let free = |id: &String| view.size_of(id).map_or(u64::MAX, |size| view.usage(id).free(size));
    let networks = waiting.first()?.networks.iter();
    let free = networks.filter_map(|subnets| subnets.iter().map(free).min()).fold(0, u64::saturating_add);
    let unused =
        (2..).map(|number| format!("{name}-{number}")).find(|new| !namespace.networks.contains_key(new));
    unused.filter(|_| waiting.len() as u64 > free)
}
