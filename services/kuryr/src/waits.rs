//! What an object that is not served yet waits for. No I/O.

use kuryr_proto::{
    ClusterNetworkPolicy, KuryrIdentity, Namespace, NetworkPolicy, Node, ObjectName, Pod, Service,
    ServicePort, pod::Life,
};
use kuryr_records::{group_set::Owner, ledger::Port, network::is_spare};

use crate::snapshot::Snapshot;

impl Snapshot {
    /// Adds the likeliest cause: a service that is down, or else the object's last warning.
    fn because(&self, wait: String, role: &str, uid: &str) -> String {
        let down = ["watcher", role].into_iter().find(|role| !self.is_running(role));
        match down.map(|role| format!("{role} is not running")).as_ref().or(self.warnings.get(uid)) {
            Some(cause) => format!("{wait}: {cause}"),
            None => wait,
        }
    }

    pub fn wait_of_pod(&self, pod: &Pod) -> Option<String> {
        let wait = match (pod.life(), self.held_by(pod).first()) {
            (Life::Finished, _) if pod.has_finalizer => "the release of its port".into(),
            (Life::Live, _) if pod.node.is_empty() => return Some("the scheduler".into()),
            (Life::Live, Some(port)) if port.unadmitted => {
                return Some(self.because("the rules of its peers to name it".into(), "policy", &pod.uid));
            }
            (Life::Live, Some(port)) if pod.addresses.is_empty() => {
                format!("kubelet and the agent on {} to plug the port {}", pod.node, port.id)
            }
            (Life::Live, _) if pod.has_finalizer && self.has_lost_port(pod) => {
                return Some("its deletion: its port is gone from Neutron".into());
            }
            (Life::Live, None) if pod.addresses.is_empty() => {
                let network = self.namespaces.get(&pod.namespace).and_then(|it| self.wait_of_namespace(it));
                match (self.ledgers.get(&pod.node), network) {
                    (Some(Err(problem)), _) => {
                        return Some(format!("a readable KuryrNode {}: {problem}", pod.node));
                    }
                    (_, Some(network)) => return Some(network),
                    _ => "a port".into(),
                }
            }
            _ => return None,
        };
        Some(self.because(wait, "ipam-port", &pod.uid))
    }

    fn has_lost_port(&self, pod: &Pod) -> bool {
        let has_its_address =
            |port: &&Port| port.addresses.iter().any(|it| pod.addresses.contains(&it.ip.to_string()));
        let is_known = self.ledgers.get(&pod.node).is_some_and(Result::is_ok);
        is_known && !pod.addresses.is_empty() && !self.held_by(pod).iter().any(has_its_address)
    }

    /// It has its port, and nothing says that its network is what holds it up.
    pub fn waits_for_kubelet(&self, pod: &Pod) -> bool {
        pod.life() == Life::Live
            && pod.addresses.is_empty()
            && self.held_by(pod).first().is_some_and(|port| !port.unadmitted)
            && !self.warnings.contains_key(&pod.uid)
    }

    pub fn wait_of_node(&self, node: &Node) -> Option<String> {
        match self.ledgers.get(&node.name) {
            Some(Err(problem)) => Some(format!("a readable KuryrNode: {problem}")),
            _ => (!node.ready).then(|| "kubelet to report it Ready".into()),
        }
    }

    pub fn wait_of_policy(&self, policy: &NetworkPolicy) -> Option<String> {
        let record = |owner: Owner| self.group_sets.get(&owner.to_string());
        // Without this one, policies are not enforced.
        record(Owner::Defaults)?;
        let is_complete = record(Owner::Policy(policy.uid.clone()))
            .is_some_and(|it| it.generation >= policy.generation && it.problem.is_empty());
        (!is_complete).then(|| self.because("its security groups".into(), "policy", &policy.uid))
    }

    pub fn wait_of_cluster_policy(&self, policy: &ClusterNetworkPolicy) -> Option<String> {
        match policy.condition.as_ref().filter(|it| it.generation == policy.generation) {
            Some(condition) => (!condition.holds).then(|| format!("its enforcement: {}", condition.message)),
            None => Some(self.because("its security groups".into(), "policy", &policy.uid)),
        }
    }

    pub fn wait_of_identity(&self, identity: &KuryrIdentity) -> Option<String> {
        let wait =
            if identity.deleting { "the deletion of its security group" } else { "its security group" };
        (identity.deleting || identity.group.is_empty())
            .then(|| self.because(wait.into(), "policy", &identity.uid))
    }

    /// A pod of the Service that does not start, since its callers' rules do not name it. It needs the selector.
    pub fn unadmitted_backend(&self, service: &Service) -> Option<String> {
        let is_backend = |pod: &&Pod| {
            pod.namespace == service.namespace
                && !service.selector.is_empty()
                && service.selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
        };
        let pod = self
            .pods
            .values()
            .filter(is_backend)
            .find(|pod| self.held_by(pod).iter().any(|it| it.unadmitted))?;
        Some(format!("its pod {}, which waits for {}", pod.name, self.wait_of_pod(pod)?))
    }

    /// Why this port of a Service has no ready backend, if so. It needs the slices.
    pub fn lack_of_backends(&self, service: &Service, port: &ServicePort) -> Option<String> {
        let slices = Vec::from_iter(self.slices_of(service));
        let offering =
            slices.iter().filter(|slice| slice.ports.iter().any(|it| it.name == port.name && it.port > 0));
        let endpoints = Vec::from_iter(offering.flat_map(|slice| &slice.endpoints));
        if endpoints.iter().any(|it| it.ready) {
            return None;
        }
        let selector =
            Vec::from_iter(service.selector.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
        let is_selected = |pod: &&Pod| {
            pod.namespace == service.namespace
                && service.selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
        };
        let selected =
            Vec::from_iter(self.pods.values().filter(is_selected).filter(|pod| pod.life() == Life::Live));
        let has_name = |pod: &&Pod| {
            pod.named_ports.iter().any(|it| it.name == port.target && it.protocol == port.protocol)
        };
        Some(match () {
            () if !endpoints.is_empty() => format!("none of its {} endpoints is ready", endpoints.len()),
            () if selector.is_empty() => "it has no selector, and no EndpointSlice has an address".into(),
            () if selected.is_empty() => format!("no pod matches its selector {selector}"),
            () if port.target.parse::<u16>().is_err() && !selected.iter().any(has_name) => {
                format!("none of its {} pods has a port named {}", selected.len(), port.target)
            }
            () => format!("none of its {} pods has an address yet", selected.len()),
        })
    }

    pub fn wait_of_service(&self, service: &Service) -> Option<String> {
        let record = self.balancers.get(&ObjectName::new(&service.namespace, &service.name));
        let is_ours_to_expose =
            service.load_balancer_class.is_empty() || self.warnings.contains_key(&service.uid);
        let is_exposed = service.r#type == "LoadBalancer" && is_ours_to_expose;
        let wait = match record.filter(|record| !record.load_balancer_id.is_empty()) {
            _ if service.cluster_ips.is_empty() || !self.workers.contains_key("lb") => return None,
            _ if service.deleting && service.has_finalizer => "the deletion of its load balancer",
            // The nodes serve it alone.
            None if !service.has_finalizer && service.r#type != "LoadBalancer" => return None,
            None => "a load balancer",
            Some(_) if is_exposed && service.ingress.is_empty() => "a floating IP",
            Some(_) => return None,
        };
        Some(self.because(wait.into(), "lb", &service.uid))
    }

    pub fn wait_of_namespace(&self, namespace: &Namespace) -> Option<String> {
        self.networks_of(&namespace.name).find_map(|network| {
            let wait = match network.deleting {
                true => "the removal of ",
                // Nothing waits for it, but its problem would be the next namespace's too.
                false if is_spare(network) && network.problem.is_empty() => return None,
                false if network.router_id.is_empty() && network.existing_subnets.is_empty() => "",
                false if !network.problem.is_empty() => "",
                false => return None,
            };
            let wait = format!("{wait}the KuryrNetwork {}/{}", network.namespace, network.name);
            Some(match network.problem.as_str() {
                "" => self.because(wait, "ipam-port", &network.uid),
                problem => format!("{wait}: {problem}"),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use kuryr_proto::{KuryrNetwork, object::Body};

    use super::*;
    use crate::snapshot::Workers;

    #[test]
    fn only_a_service_that_is_to_have_a_load_balancer_waits_for_one() {
        let mut cluster = Snapshot::default();
        cluster.workers.extend(
            ["watcher", "lb"]
                .map(|role| (role.into(), Workers { replicas: 1, shards: 8, ..Workers::default() })),
        );
        let wait = |kind: &str, has_finalizer| {
            let (r#type, cluster_ips) = (kind.into(), vec!["10.96.0.9".into()]);
            cluster.wait_of_service(&Service { r#type, cluster_ips, has_finalizer, ..Service::default() })
        };
        assert_eq!(wait("ClusterIP", false), None);
        assert_eq!(
            [wait("ClusterIP", true).unwrap(), wait("LoadBalancer", false).unwrap()],
            ["a load balancer"; 2]
        );
    }

    #[test]
    fn a_service_without_backends_names_the_selector_or_the_target_port_that_is_mistyped() {
        let (mut cluster, labels) =
            (Snapshot::default(), |value: &str| [("app".to_owned(), value.to_owned())].into());
        let named_ports = vec![ServicePort { name: "http".into(), ..ServicePort::default() }];
        cluster.add(Body::Pod(Pod {
            labels: labels("web"),
            named_ports,
            life: Life::Live.into(),
            ..Pod::default()
        }));
        let lack = |app, target: &str| {
            let port = ServicePort { target: target.into(), ..ServicePort::default() };
            cluster.lack_of_backends(&Service { selector: labels(app), ..Service::default() }, &port).unwrap()
        };
        assert_eq!(lack("wbe", "http"), "no pod matches its selector app=wbe");
        assert_eq!(lack("web", "htpp"), "none of its 1 pods has a port named htpp");
    }

    #[test]
    fn a_pod_s_wait_is_traced_to_the_first_thing_that_is_missing() {
        let (mut cluster, name) = (Snapshot::default(), || "shop".to_owned());
        let life = Life::Live.into();
        let mut pod = Pod { namespace: name(), uid: "uid".into(), node: "n".into(), life, ..Pod::default() };
        cluster.warnings.insert("uid".into(), "PortQuotaExceeded: full".into());
        cluster.workers.insert("watcher".into(), Workers { replicas: 1, shards: 0, ..Workers::default() });
        assert_eq!(cluster.wait_of_pod(&pod).unwrap(), "a port: ipam-port is not running");
        cluster.workers.insert("ipam-port".into(), Workers { replicas: 1, shards: 8, ..Workers::default() });
        assert_eq!(cluster.wait_of_pod(&pod).unwrap(), "a port: PortQuotaExceeded: full");
        cluster.add(Body::Namespace(Namespace { name: name(), ..Default::default() }));
        let network =
            KuryrNetwork { namespace: name(), name: name(), problem: "no room".into(), ..Default::default() };
        cluster.add(Body::KuryrNetwork(network));
        assert_eq!(cluster.wait_of_pod(&pod).unwrap(), "the KuryrNetwork shop/shop: no room");
        pod.addresses.push("10.0.0.1".into());
        assert_eq!(cluster.wait_of_pod(&pod), None);
    }
}
