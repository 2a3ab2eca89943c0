//! The os-vif objects in a KuryrPort, at the versions that the original reads.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    Unreadable,
    ledger::{Ledger, Port, Subnet, link_name},
};

/// The key of the main interface, whatever its name in the pod.
pub const MAIN: &str = "eth0";
const DATA: &str = "versioned_object.data";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MainInterface {
    pub port_id: String,
    pub active: bool,
}

/// `None` for a record that has no port yet.
pub fn main_interface(vifs: &Value) -> Result<Option<MainInterface>, Unreadable> {
    let Some(entry) = vifs.get(MAIN) else { return Ok(None) };
    let data = &entry["vif"][DATA];
    let port_id = data["id"].as_str().filter(|id| !id.is_empty());
    let port_id = port_id.ok_or_else(|| Unreadable(format!("status.vifs.{MAIN} has no port ID")))?;
    Ok(Some(MainInterface { port_id: port_id.to_owned(), active: data["active"] == true }))
}

/// The ports of the other interfaces, by their names.
pub fn extra_ports(vifs: &Value) -> BTreeMap<String, String> {
    let entries = vifs.as_object().into_iter().flatten().filter(|(name, _)| *name != MAIN);
    entries
        .filter_map(|(name, entry)| Some((name.clone(), entry["vif"][DATA]["id"].as_str()?.to_owned())))
        .collect()
}

/// `status.vifs` for a pod's ports. `default_bridge` stands in where Neutron names none.
pub fn vifs(ledger: &Ledger, ports: &[&Port], active: bool, default_bridge: &str) -> Value {
    let entry = |port: &&Port| {
        let main = port.interface().is_empty();
        let vif = vif(ledger, port, active, default_bridge);
        (if main { MAIN } else { port.interface() }.to_owned(), json!({"default": main, "vif": vif}))
    };
    ports.iter().map(entry).collect()
}

fn vif(ledger: &Ledger, port: &Port, active: bool, default_bridge: &str) -> Value {
    let bridge = if port.binding.bridge.is_empty() { default_bridge } else { &port.binding.bridge };
    let (kind, bridge_name) = match port.binding.hybrid {
        true => ("VIFBridge", link_name("qbr", &port.id)),
        false => ("VIFOpenVSwitch", bridge.to_owned()),
    };
    let first = ledger.addresses(port).next().map(|(_, subnet)| subnet);
    let network = json!({
        "id": first.map(|subnet| &subnet.network_id),
        "label": first.map(|subnet| &subnet.network_name),
        "mtu": first.map(|subnet| subnet.mtu).filter(|mtu| *mtu > 0),
        "bridge": bridge,
        "multi_host": false,
        "should_provide_bridge": false,
        "should_provide_vlan": false,
        "subnets": list("SubnetList", ledger.addresses(port).map(|(ip, of)| subnet(ip, of))),
    });
    let vif = json!({
        "id": port.id,
        "address": port.mac,
        "plugin": "ovs",
        "active": active,
        "preserve_on_delete": false,
        "has_traffic_filtering": port.binding.port_filter,
        "vif_name": link_name("tap", &port.id),
        "bridge_name": bridge_name,
        "port_profile": object("VIFPortProfileOpenVSwitch", "1.3", json!({"interface_id": port.id})),
        "network": object("Network", "1.1", network),
    });
    object(kind, "1.0", vif)
}

fn subnet(ip: std::net::IpAddr, subnet: &Subnet) -> Value {
    let unspecified = if ip.is_ipv4() { "0.0.0.0" } else { "::" };
    let routes = subnet.routes.iter().map(|route| {
        let gateway = route.gateway.map_or(unspecified.to_owned(), |gateway| gateway.to_string());
        object("Route", "1.0", json!({"cidr": route.destination, "gateway": gateway}))
    });
    let mut data = json!({
        "cidr": subnet.cidr,
        "dns": subnet.dns,
        "ips": list("FixedIPList", [object("FixedIP", "1.0", json!({"address": ip}))]),
        "routes": list("RouteList", routes),
    });
    if let Some(gateway) = subnet.gateway {
        data["gateway"] = json!(gateway);
    }
    object("Subnet", "1.0", data)
}

fn list(name: &str, objects: impl IntoIterator<Item = Value>) -> Value {
    object(name, "1.0", json!({"objects": objects.into_iter().collect::<Vec<_>>()}))
}

fn object(name: &str, version: &str, data: Value) -> Value {
    json!({
        "versioned_object.name": name,
        "versioned_object.namespace": "os_vif",
        "versioned_object.version": version,
        DATA: data,
    })
}
