//! Ports, subports and floating IPs.

use std::net::Ipv4Addr;

use ipnet::Ipv4AddrRange;
use kuryr_integration::Json;
use serde_json::{Value, json};

use super::neutron::{Neutron, fault};
use crate::http::{Answer, overlay};

fn binding(host: &str) -> Value {
    let details = json!({"port_filter": true, "bridge_name": "br-int", "bound_drivers": {"0": "ovn"}});
    match host {
        "" => json!({"binding:vif_type": "unbound", "binding:vif_details": {}}),
        _ => json!({"binding:vif_type": "ovs", "binding:vif_details": details}),
    }
}

impl Neutron {
    pub(super) fn complete_port(&mut self, port: &mut Value) -> Answer<()> {
        self.get("network", port["network_id"].text())?;
        self.check_groups(port)?;
        let mut ips = port["fixed_ips"].items().to_vec();
        for ip in &mut ips {
            ip["ip_address"] = json!(self.allocate(ip["subnet_id"].text(), ip["ip_address"].as_str())?);
        }
        let [a, b, c] = [(); 3].map(|()| self.dice.u8(..));
        let mut whole = binding(port["binding:host_id"].text());
        let mac = format!("fa:16:3e:{a:02x}:{b:02x}:{c:02x}");
        let defaults = json!({"mac_address": mac, "status": "DOWN", "admin_state_up": true, "device_owner": "", "device_id": ""});
        [&defaults, &*port, &json!({"fixed_ips": ips})]
            .into_iter()
            .for_each(|fields| overlay(&mut whole, fields));
        *port = whole;
        Ok(())
    }

    /// Neutron picks at random. In a small subnet this takes the lowest, which makes reuse common.
    fn allocate(&mut self, subnet: &str, wanted: Option<&str>) -> Answer<String> {
        let luck = self.dice.usize(..);
        let pool = &self.get("subnet", subnet)?["allocation_pools"][0];
        let is_taken = |ip: &str| {
            self.with("port", "ip_address", ip).iter().any(|port| port["fixed_ips"][0]["subnet_id"] == subnet)
        };
        let end = |name: &str| pool[name].text().parse::<Ipv4Addr>().expect("an address");
        match wanted {
            Some(ip) if is_taken(ip) => Err(fault(
                409,
                "IpAddressAlreadyAllocated",
                &format!("IP address {ip} already allocated in subnet {subnet}"),
            )),
            Some(ip) => Ok(ip.into()),
            None => {
                let all = Ipv4AddrRange::new(end("start"), end("end"));
                let later = all.skip(if all.count() > 256 { luck % all.count() } else { 0 });
                later
                    .chain(all)
                    .map(|ip| ip.to_string())
                    .find(|ip| !is_taken(ip))
                    .ok_or_else(|| fault(409, "IpAddressGenerationFailure", subnet))
            }
        }
    }

    fn check_groups(&self, fields: &Value) -> Answer<()> {
        fields["security_groups"]
            .items()
            .iter()
            .try_for_each(|id| self.get("security_group", id.text()).map(drop))
    }

    pub(super) fn update_port(&mut self, id: &str, change: &Value) -> Answer<()> {
        self.check_groups(change)?;
        let is_filtered = change["port_security_enabled"]
            .as_bool()
            .or(self.get("port", id)?["port_security_enabled"].as_bool());
        if is_filtered == Some(false) && !change["security_groups"].items().is_empty() {
            return Err(fault(400, "PortSecurityAndIPRequiredForSecurityGroups", id));
        }
        self.put("port", id, change);
        if let Some(host) = change["binding:host_id"].as_str() {
            self.put("port", id, &binding(host));
        }
        Ok(())
    }

    pub fn trunk_of(&self, port: &str) -> Option<(&str, &Value)> {
        self.all("trunk").find_map(|trunk| {
            let subport = trunk["sub_ports"].items().iter().find(|it| it["port_id"] == port)?;
            Some((trunk["id"].text(), &subport["segmentation_id"]))
        })
    }

    pub(super) fn release_port(&mut self, port: &Value) -> Answer<()> {
        let id = port["id"].text();
        if let Some((trunk, _)) = self.trunk_of(id) {
            return Err(fault(
                409,
                "PortInUseAsSubPort",
                &format!("Port {id} is currently a subport for trunk {trunk}."),
            ));
        } else if port["device_owner"] == "network:router_interface" {
            return Err(fault(409, "ServicePortInUse", id));
        }
        for ip in self.with("floatingip", "port_id", id) {
            self.put("floatingip", ip["id"].text(), &json!({"port_id": null}));
        }
        Ok(())
    }

    pub(super) fn change_subports(&mut self, trunk: &str, action: &str, entries: &[Value]) -> Answer<()> {
        let (mut subports, adding) =
            (self.get("trunk", trunk)?["sub_ports"].items().to_vec(), action == "add_subports");
        for entry in entries {
            let id = entry["port_id"].text();
            if !adding {
                let at = subports.iter().position(|it| it["port_id"] == id);
                subports.remove(at.ok_or_else(|| {
                    fault(404, "SubPortNotFound", &format!("SubPort {id} cannot be found"))
                })?);
            } else if self.get("port", id).map(|_| self.trunk_of(id).is_some())? {
                return Err(fault(409, "TrunkPortInUse", id));
            } else if subports.iter().any(|it| it["segmentation_id"] == entry["segmentation_id"]) {
                return Err(fault(409, "DuplicateSubPort", id));
            } else {
                subports.push(entry.clone());
            }
        }
        let (owner, status) = if adding { ("trunk:subport", "ACTIVE") } else { ("", "DOWN") };
        for entry in entries {
            self.put("port", entry["port_id"].text(), &json!({"device_owner": owner, "status": status}));
        }
        self.put("trunk", trunk, &json!({"sub_ports": subports}));
        Ok(())
    }

    pub(super) fn complete_floating_ip(&mut self, ip: &mut Value) -> Answer<()> {
        if let Some(port) = ip["port_id"].as_str() {
            self.get("port", port)?;
            if !self.with("floatingip", "port_id", port).is_empty() {
                return Err(fault(409, "FloatingIPPortAlreadyAssociated", port));
            }
        }
        let mut all = (1..255).map(|host| format!("203.0.113.{host}"));
        let free = all.find(|address| self.with("floatingip", "floating_ip_address", address).is_empty());
        ip["floating_ip_address"] = json!(free);
        Ok(())
    }
}
