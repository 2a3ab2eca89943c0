//! A pod as the index keeps it.

use std::sync::Arc;

use kuryr_proto::{Pod, ServicePort};

use super::Labels;

/// What policies go by. Replicas share it, since it would take more room than the rest of each pod.
#[derive(Debug, PartialEq)]
pub struct Template {
    pub labels: Labels,
    named_ports: Vec<ServicePort>,
}

impl Template {
    pub fn take(pod: &mut Pod) -> Self {
        Self { labels: std::mem::take(&mut pod.labels), named_ports: std::mem::take(&mut pod.named_ports) }
    }
}

pub struct Placement {
    /// As its node's entry has it: without its template.
    pub pod: Arc<Pod>,
    pub template: Arc<Template>,
}

impl Placement {
    /// Its security groups must be worked out from this.
    pub fn whole(&self) -> Pod {
        let Template { labels, named_ports } = &*self.template;
        Pod { labels: labels.clone(), named_ports: named_ports.clone(), ..Pod::clone(&self.pod) }
    }
}

#[cfg(test)]
mod tests {
    use kuryr_config::Config;
    use kuryr_proto::{
        object::Body,
        pod::{Gate, HostPort, Life},
    };
    use kuryr_runtime::stream::Change;

    use super::*;
    use crate::index::Index;

    /// It names every field, so that a new one cannot be forgotten.
    fn pod(name: &str, port: u32, has_finalizer: bool) -> Pod {
        Pod {
            namespace: "shop".into(),
            name: name.into(),
            uid: "uid".into(),
            node: "node1".into(),
            host_network: false,
            static_uid: "static".into(),
            life: Life::Live.into(),
            addresses: vec!["10.0.0.1".into()],
            has_finalizer,
            created: 1,
            annotations: [("note".into(), "kept".into())].into(),
            labels: [("app".into(), "web".into())].into(),
            stateful_set: "web".into(),
            named_ports: vec![ServicePort { name: "http".into(), port, ..Default::default() }],
            host_ports: vec![HostPort::default()],
            gate: Gate::Open.into(),
            problem: "none".into(),
        }
    }

    #[test]
    fn a_pod_s_groups_rest_on_all_that_the_watcher_last_said_of_it_beside_any_neighbour() {
        let mut index = Index::new(Arc::new(Config::from_text("").unwrap()));
        for pod in [pod("a", 80, false), pod("b", 81, false), pod("b", 81, true), pod("b", 80, false)] {
            index.apply([Change::Upsert(Body::Pod(pod.clone()))]);
            assert_eq!(index.placements[&pod.object_name()].whole(), pod);
        }
    }
}
