//! The Neutron side of a node that is a VM: its own port, and that port's trunk.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Json, Lab, env, kube, neutron, node::Node};

/// Neutron's `max_allowed_address_pair`.
pub const MOST_PAIRS: usize = 10;

/// A VM's own port.
#[derive(Clone, Debug)]
pub struct Parent {
    pub id: String,
}

impl Parent {
    #[track_caller]
    pub fn of(guest: Node) -> Self {
        let query = format!("network_id={}&fixed_ips=ip_address={}", env("LAB_NODE_NET"), guest.address);
        Self { id: neutron::port_ids(&query).remove(0) }
    }

    /// One that no VM uses, with a trunk, at most until the test ends.
    pub fn provide(lab: &Lab, subnet: &Value, ip: Option<&str>) -> Self {
        let addresses: Vec<_> =
            ip.iter().map(|ip| json!({"subnet_id": subnet["id"], "ip_address": ip})).collect();
        let fields = json!({"network_id": subnet["network_id"], "fixed_ips": addresses});
        let parent = Self { id: neutron::provide(lab, "port", fields)["id"].text().to_owned() };
        neutron::provide(lab, "trunk", json!({"port_id": parent.id}));
        parent
    }

    pub fn port(&self) -> Value {
        neutron::get("port", &self.id)
    }

    /// Empty if it has none.
    pub fn trunk_id(&self) -> String {
        self.port()["trunk_details"]["trunk_id"].text().to_owned()
    }

    /// The VLAN ID of each subport.
    pub fn subports(&self) -> BTreeMap<String, u16> {
        let entry = |subport: &Value| {
            let vlan = subport["segmentation_id"].as_u64().and_then(|id| id.try_into().ok());
            (subport["port_id"].text().to_owned(), vlan.expect("a VLAN ID"))
        };
        self.port()["trunk_details"]["sub_ports"].items().iter().map(entry).collect()
    }

    /// Its allowed address pairs, as the MAC of each address.
    pub fn pairs(&self) -> BTreeMap<String, String> {
        let entry =
            |pair: &Value| (pair["ip_address"].text().to_owned(), pair["mac_address"].text().to_owned());
        self.port()["allowed_address_pairs"].items().iter().map(entry).collect()
    }

    pub fn set_pairs(&self, pairs: &BTreeMap<String, String>) {
        let pairs: Vec<_> =
            pairs.iter().map(|(ip, mac)| json!({"ip_address": ip, "mac_address": mac})).collect();
        neutron::update("port", &self.id, json!({"allowed_address_pairs": pairs}));
    }
}

/// A nested Node that no kubelet serves, until the test ends. No deployment finishes while it exists.
pub fn register(lab: &Lab, name: &str, ip: &str, driver: &str) {
    let node = json!({
        "metadata": {"name": name, "labels": {"pod_vif": driver}},
        "status": {"addresses": [{"type": "InternalIP", "address": ip}]},
    });
    kube::create("/api/v1/nodes", &node);
    let name = name.to_owned();
    lab.defer(move || unregister(&name));
}

/// Deletes the Node and its pods, as the cluster would in time.
pub fn unregister(name: &str) {
    kube::delete(&format!("/api/v1/nodes/{name}"));
    for pod in kube::list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={name}")) {
        crate::pod::Pod::from(&pod).delete_without_kubelet();
    }
}
