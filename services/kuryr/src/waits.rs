//! What an object that is not served yet waits for. No I/O.

use kuryr_proto::{Namespace, ObjectName, Pod, Service, pod::Life};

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
            (Life::Live, Some(port)) if pod.addresses.is_empty() => {
                format!("kubelet and the agent on {} to plug the port {}", pod.node, port.id)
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
        cluster
            .workers
            .extend(["watcher", "lb"].map(|role| (role.into(), Workers { replicas: 1, shards: 8 })));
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
    fn a_pod_s_wait_is_traced_to_the_first_thing_that_is_missing() {
        let (mut cluster, name) = (Snapshot::default(), || "shop".to_owned());
        let life = Life::Live.into();
        let mut pod = Pod { namespace: name(), uid: "uid".into(), node: "n".into(), life, ..Pod::default() };
        cluster.warnings.insert("uid".into(), "PortQuotaExceeded: full".into());
        cluster.workers.insert("watcher".into(), Workers { replicas: 1, shards: 0 });
        assert_eq!(cluster.wait_of_pod(&pod).unwrap(), "a port: ipam-port is not running");
        cluster.workers.insert("ipam-port".into(), Workers { replicas: 1, shards: 8 });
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
