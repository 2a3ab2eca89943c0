//! Subnets, and routers' interfaces.

use ipnet::Ipv4Net;
use kuryr_integration::Json;
use serde_json::{Value, json};

use super::neutron::{Neutron, fault};
use crate::http::{Answer, overlay};

fn prefix(text: &Value) -> Ipv4Net {
    text.text().parse().expect("a prefix")
}

impl Neutron {
    pub(super) fn complete_subnet(&mut self, subnet: &mut Value) -> Answer<()> {
        self.get("network", subnet["network_id"].text())?;
        if let Some(id) = subnet["subnetpool_id"].as_str() {
            let (pool, taken) = (self.get("subnetpool", id)?, self.with("subnet", "subnetpool_id", id));
            let length = subnet["prefixlen"].as_u64().or(pool["default_prefixlen"].as_u64()).unwrap_or(24);
            let mut all = prefix(&pool["prefixes"][0]).subnets(length as u8).into_iter().flatten();
            let free = all.find(|cidr| taken.iter().all(|other| prefix(&other["cidr"]) != *cidr));
            subnet["cidr"] = json!(free.ok_or_else(|| fault(500, "SubnetAllocationError", id))?);
        }
        let mut hosts = prefix(&subnet["cidr"]).hosts();
        let (gateway, start, end) = (hosts.next(), hosts.next(), hosts.next_back());
        let mut whole = json!({"gateway_ip": gateway, "allocation_pools": [{"start": start, "end": end}]});
        overlay(&mut whole, subnet);
        *subnet = whole;
        Ok(())
    }

    pub(super) fn release_network(&mut self, kind: &str, id: &str) -> Answer<()> {
        if !self.with("port", "network_id", id).is_empty() {
            return Err(fault(409, "NetworkInUse", id));
        } else if self.all("port").any(|port| port["fixed_ips"][0]["subnet_id"] == id) {
            return Err(fault(409, "SubnetInUse", id));
        }
        for subnet in self.with("subnet", &format!("{kind}_id"), id) {
            self.remove("subnet", subnet["id"].text());
        }
        Ok(())
    }

    /// Gives the ID of its port.
    pub fn change_interface(&mut self, router: &str, action: &str, body: &Value) -> Answer<String> {
        let present = self.with("port", "device_id", router);
        if action == "remove_router_interface" {
            let id = body["port_id"].text();
            present
                .iter()
                .find(|port| port["id"] == id)
                .ok_or_else(|| fault(404, "RouterInterfaceNotFound", id))?;
            self.remove("port", id);
            return Ok(id.to_owned());
        }
        let subnet = self.get("subnet", body["subnet_id"].text())?;
        if present.iter().any(|port| port["fixed_ips"][0]["subnet_id"] == subnet["id"]) {
            return Err(fault(400, "BadRequest", "Router already has a port on subnet"));
        }
        let port = json!({
            "network_id": subnet["network_id"], "project_id": subnet["project_id"], "device_id": router,
            "device_owner": "network:router_interface",
            "fixed_ips": [{"subnet_id": subnet["id"], "ip_address": subnet["gateway_ip"]}],
        });
        self.create("port", &port)
    }
}
