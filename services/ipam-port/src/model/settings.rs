//! What the configuration means for every node.

use std::sync::Arc;
use std::time::Duration;

use kuryr_config::{Config, GroupsDriver, VifDriver};
use kuryr_records::LARGEST_POOL;

use super::class::Class;

const IDLE_NAME: &str = "kuryr-pool-port";

#[derive(Clone, Debug)]
pub struct Settings {
    pub common: Option<Arc<Class>>,
    pub limits: PoolLimits,
    pub name_ports: bool,
    pub default_driver: VifDriver,
    pub pooled_drivers: Vec<VifDriver>,
    pub host_ports: bool,
    /// Node ports' clients must not get the node's address, which the pods' groups always admit.
    pub forwards: bool,
    /// VMs' ports get groups.
    pub node_groups: bool,
    /// How long a subport may stay DOWN.
    pub activation: Duration,
    pub kuryrport_delay: Duration,
}

impl Settings {
    pub fn new(config: &Config) -> Self {
        Self {
            common: Class::common(config).map(Arc::new),
            limits: PoolLimits::new(config),
            name_ports: config.kubernetes.port_debug,
            default_driver: config.kubernetes.pod_vif_driver,
            pooled_drivers: config.kubernetes.pooled_drivers.clone(),
            host_ports: !config.host_port.subnets.is_empty(),
            node_groups: !config.pod_vif_nested.node_security_groups.is_empty(),
            forwards: config.cni_daemon.node_ports
                && config.kubernetes.groups_driver != GroupsDriver::Default,
            activation: config.pod_vif_nested.activation_timeout,
            kuryrport_delay: config.kubernetes.kuryrport_delay,
        }
    }

    /// The name in Neutron of a pod's port, or of one that no pod holds.
    pub fn port_name(&self, pod: Option<(&str, &str)>) -> String {
        match pod {
            _ if !self.name_ports => String::new(),
            Some((namespace, name)) => format!("{namespace}/{name}").chars().take(255).collect(),
            None => IDLE_NAME.to_owned(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct PoolLimits {
    pub min: u32,
    /// 0 if pools are off.
    pub max: u32,
    pub batch: u32,
    pub budget: u32,
    pub expiry: Duration,
}

impl PoolLimits {
    pub fn new(config: &Config) -> Self {
        let pool = &config.vif_pool;
        let max = pool.ports_pool_max.unwrap_or(LARGEST_POOL).min(LARGEST_POOL);
        Self {
            min: pool.ports_pool_min,
            max: if config.kubernetes.pooled_drivers.is_empty() { 0 } else { max },
            batch: pool.ports_pool_batch,
            budget: pool.ports_pool_idle_budget,
            expiry: pool.ports_pool_idle_expiry,
        }
    }
}
