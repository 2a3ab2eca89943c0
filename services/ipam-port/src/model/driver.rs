//! Which VIF driver serves a node, and a port.

use kuryr_config::VifDriver;
use kuryr_proto::Node;
use kuryr_records::{VIF_DRIVER_LABEL, binding::Kind, ledger::Port};

pub fn of_node(node: &Node, default: VifDriver) -> Result<VifDriver, String> {
    let Node { name, vif_driver: label, .. } = node;
    let driver = if label.is_empty() { Ok(default) } else { VifDriver::parse(label) };
    driver.map_err(|expected| {
        format!("the label {VIF_DRIVER_LABEL} of the node {name} is {label:?}; expected {expected}")
    })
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
