//! What several services work out from the settings, and must work out alike.

use crate::{Config, Lb, NeutronDefaults, ProjectDriver, Serves};

impl Config {
    /// They lead to load balancers, so without those they are kube-proxy's.
    pub fn serves_node_ports(&self) -> bool {
        self.cni_daemon.node_ports && self.kubernetes.services
    }
}

impl Lb {
    /// Whether a LoadBalancer Service of this class, which may be empty, is ours to expose.
    pub fn exposes(&self, class: &str) -> bool {
        match self.serves {
            Serves::All => class.is_empty() || class == self.load_balancer_class,
            Serves::Class => class == self.load_balancer_class,
            Serves::ClusterIps => false,
        }
    }
}

impl NeutronDefaults {
    /// For ports on which Neutron names none.
    pub fn bridge(&self) -> &str {
        self.ovs_bridge.as_deref().unwrap_or("br-int")
    }

    /// For everything that Kuryr creates.
    pub fn tags(&self, cluster_id: &str) -> Vec<String> {
        self.resource_tags.iter().cloned().chain([format!("kuryr-cluster={cluster_id}")]).collect()
    }

    pub fn pod_subnets(&self) -> Vec<String> {
        self.pod_subnet.iter().chain(&self.pod_subnet_v6).cloned().collect()
    }

    pub fn service_subnets(&self) -> Vec<String> {
        self.service_subnet.iter().chain(&self.service_subnet_v6).cloned().collect()
    }

    /// The project of a namespace with this `openstack.org/kuryr-project`.
    pub fn project_of(&self, driver: ProjectDriver, annotation: Option<&str>) -> Result<String, String> {
        let is_id = |text: &str| {
            (1..=64).contains(&text.len())
                && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        match annotation.filter(|_| driver == ProjectDriver::Annotation).map(str::trim) {
            None => self.project.clone().ok_or_else(|| "[neutron_defaults] project is not set".into()),
            Some(id) if is_id(id) => Ok(id.to_owned()),
            Some(text) => Err(format!(
                "the namespace's openstack.org/kuryr-project is {text:?}; expected a project's ID"
            )),
        }
    }
}
