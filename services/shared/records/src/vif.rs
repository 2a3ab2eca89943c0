//! The os-vif objects in a KuryrPort, at the versions that the original reads.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};

use crate::{
    Unreadable,
    binding::Kind,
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

/// What the settings add to a port.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    /// Stands in where Neutron names none.
    pub bridge: &'a str,
    pub vhost_sockets: &'a Path,
}

/// `status.vifs` for a pod's ports.
pub fn vifs(ledger: &Ledger, ports: &[&Port], active: bool, places: Places) -> Value {
    let entry = |port: &&Port| {
        let main = port.interface().is_empty();
        let vif = vif(ledger, port, active, places);
        (if main { MAIN } else { port.interface() }.to_owned(), with(json!({"default": main}), "vif", vif))
    };
    ports.iter().map(entry).collect()
}

fn vif(ledger: &Ledger, port: &Port, active: bool, places: Places) -> Value {
    let binding = &port.binding;
    let bridge = if binding.bridge.is_empty() { places.bridge } else { &binding.bridge };
    let first = ledger.addresses(port).next().map(|(_, subnet)| subnet);
    let mut network = json!({
        "id": first.map(|subnet| &subnet.network_id),
        "label": first.map(|subnet| &subnet.network_name),
        "mtu": first.map(|subnet| subnet.mtu).filter(|mtu| *mtu > 0),
        "multi_host": false,
        "should_provide_bridge": false,
        "should_provide_vlan": false,
    });
    network["subnets"] = list("SubnetList", ledger.addresses(port).map(|(ip, of)| subnet(ip, of)));
    if binding.kind.is_on_switch() {
        network["bridge"] = json!(bridge);
    }
    let mut vif = json!({
        "id": port.id,
        "address": port.mac,
        "plugin": "noop",
        "active": active,
        "preserve_on_delete": false,
        "has_traffic_filtering": binding.port_filter,
        "vif_name": link_name("tap", &port.id),
    });
    vif["network"] = object("Network", "1.1", network);
    let (name, version, own) = particulars(port, bridge, places);
    for (key, value) in own.as_object().into_iter().flatten() {
        vif[key] = value.clone();
    }
    object(name, version, vif)
}

/// The object's name and version, and the fields that only its kind has.
fn particulars(port: &Port, bridge: &str, places: Places) -> (&'static str, &'static str, Value) {
    let binding = &port.binding;
    let profile = object("VIFPortProfileOpenVSwitch", "1.3", json!({"interface_id": port.id}));
    let on_bridge = |name: &str| json!({"plugin": "ovs", "bridge_name": name, "port_profile": profile});
    let (namespace, name) = port.holder.as_ref().map_or(("", ""), |pod| (&*pod.namespace, &*pod.name));
    let pod_path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
    match binding.kind {
        Kind::Veth if binding.hybrid => ("VIFBridge", "1.0", on_bridge(&link_name("qbr", &port.id))),
        Kind::Veth => ("VIFOpenVSwitch", "1.0", on_bridge(bridge)),
        Kind::VhostUser => {
            let (name, mode) =
                (link_name("vhu", &port.id), if binding.vhost_client { "client" } else { "server" });
            let path = places.vhost_sockets.join(&name).display().to_string();
            let own = json!({"plugin": "ovs", "vif_name": name, "path": path, "mode": mode, "port_profile": profile});
            ("VIFVHostUser", "1.1", own)
        }
        Kind::Vlan => ("VIFVlanNested", "1.0", json!({"vlan_id": binding.vlan})),
        Kind::Macvlan => ("VIFMacvlanNested", "1.0", json!({})),
        Kind::Dpdk => {
            let profile =
                object("VIFPortProfileK8sDPDK", "1.1", json!({"l3_setup": false, "selflink": pod_path}));
            ("VIFDPDKNested", "1.0", json!({"pci_address": "", "dev_driver": "", "port_profile": profile}))
        }
        Kind::Sriov => {
            let vlan = if binding.vlan == 0 { String::new() } else { binding.vlan.to_string() };
            let own = json!({
                "plugin": "sriov", "mode": "passthrough", "vlan_name": vlan, "physnet": binding.physnet,
                "pod_name": name, "pod_link": pod_path,
            });
            ("VIFSriov", "1.1", own)
        }
    }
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
    object(name, "1.0", with(json!({}), "objects", objects.into_iter().collect()))
}

fn object(name: &str, version: &str, data: Value) -> Value {
    let head = json!({
        "versioned_object.name": name,
        "versioned_object.namespace": "os_vif",
        "versioned_object.version": version,
    });
    with(head, DATA, data)
}

/// `json!` would copy the member, once more at each level.
fn with(mut object: Value, key: &str, member: Value) -> Value {
    object[key] = member;
    object
}
