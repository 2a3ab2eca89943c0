//! Which VIF driver serves a node, and a port.

use kuryr_config::{Config, VifDriver};
use kuryr_proto::Node;
use kuryr_records::{VIF_DRIVER_LABEL, binding::Kind, ledger::Port};

#[derive(Clone, Debug)]
pub struct Drivers {
    pub default: VifDriver,
    pub pooled: Vec<VifDriver>,
}

impl Drivers {
    pub fn new(config: &Config) -> Self {
        Self { default: config.kubernetes.pod_vif_driver, pooled: config.kubernetes.stocked_drivers.clone() }
    }
}

pub fn of_node(node: &Node, default: VifDriver) -> Result<VifDriver, String> {
    match node.vif_driver.as_str() {
        "" => Ok(default),
        label => VifDriver::parse(label).map_err(|expected| {
            format!(
                "the label {VIF_DRIVER_LABEL} of the node {} is {label:?}; expected {expected}",
                node.name
            )
        }),
    }
}

pub fn of_port(port: &Port) -> VifDriver {
    match port.binding.kind {
        Kind::Veth | Kind::VhostUser => VifDriver::NeutronVif,
        Kind::Vlan => VifDriver::NestedVlan,
        Kind::Macvlan => VifDriver::NestedMacvlan,
        Kind::Dpdk => VifDriver::NestedDpdk,
        Kind::Sriov => VifDriver::Sriov,
    }
}

/// As far as it can be known without a binding.
pub fn kind(driver: VifDriver) -> Kind {
    match driver {
        VifDriver::NeutronVif => Kind::Veth,
        VifDriver::NestedVlan => Kind::Vlan,
        VifDriver::NestedMacvlan => Kind::Macvlan,
        VifDriver::NestedDpdk => Kind::Dpdk,
        VifDriver::Sriov => Kind::Sriov,
    }
}
