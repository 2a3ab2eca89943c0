//! Security groups, their rules, and address groups.

use ipnet::IpNet;
use kuryr_integration::Json;
use serde_json::{Value, json};

use super::neutron::{Neutron, fault};
use crate::http::Answer;

const RULE: &str = "security_group_rule";
const IDENTITY: [&str; 9] = [
    "security_group_id",
    "direction",
    "ethertype",
    "protocol",
    "port_range_min",
    "port_range_max",
    "remote_ip_prefix",
    "remote_group_id",
    "remote_address_group_id",
];

impl Neutron {
    pub(super) fn add_default_rules(&mut self, group: &str) -> Answer<()> {
        let rule = |family| json!({"security_group_id": group, "direction": "egress", "ethertype": family});
        ["IPv4", "IPv6"].into_iter().try_for_each(|family| self.create(RULE, &rule(family)).map(drop))
    }

    pub(super) fn complete_rule(&mut self, rule: &mut Value) -> Answer<()> {
        self.get("security_group", rule["security_group_id"].text())?;
        rule["remote_address_group_id"].as_str().map(|id| self.get("address_group", id)).transpose()?;
        let siblings = self.table(RULE).with("security_group_id", rule["security_group_id"].text());
        match siblings.iter().any(|other| IDENTITY.iter().all(|field| other[field] == rule[field])) {
            true => Err(fault(409, "SecurityGroupRuleExists", "Security group rule already exists.")),
            false => Ok(()),
        }
    }

    pub(super) fn release_group(&mut self, kind: &str, id: &str) -> Answer<()> {
        if self.all("port").any(|port| port["security_groups"].items().iter().any(|group| group == id)) {
            return Err(fault(409, "SecurityGroupInUse", id));
        } else if !self.with(RULE, "remote_address_group_id", id).is_empty() {
            return Err(fault(409, "AddressGroupInUse", id));
        }
        let mut rules = self.with(RULE, &format!("{kind}_id"), id);
        rules.extend(self.with(RULE, "remote_group_id", id));
        for rule in rules {
            self.remove(RULE, rule["id"].text());
        }
        Ok(())
    }

    pub(super) fn change_addresses(&mut self, id: &str, action: &str, changed: &[Value]) -> Answer<()> {
        let mut all = self.get("address_group", id)?["addresses"].items().to_vec();
        match action {
            "add_addresses" if changed.iter().any(|it| all.contains(it)) => {
                return Err(fault(400, "AddressesAlreadyExist", id));
            }
            "add_addresses" => all.extend_from_slice(changed),
            _ if changed.iter().all(|it| all.contains(it)) => all.retain(|it| !changed.contains(it)),
            _ => return Err(fault(404, "AddressesNotFound", id)),
        }
        self.put("address_group", id, &json!({"addresses": all}));
        Ok(())
    }

    /// Whether the port's groups let TCP to the port 80 pass in this direction, from or to `peer`.
    pub fn admits(&self, port: &Value, direction: &str, peer: &str) -> bool {
        let peer = peer.parse::<std::net::IpAddr>().expect("an address");
        let holds = |prefix: &Value| prefix.text().parse::<IpNet>().is_ok_and(|it| it.contains(&peer));
        let mut rules =
            self.all(RULE).filter(|it| port["security_groups"].items().contains(&it["security_group_id"]));
        rules.any(|rule| {
            let remote = match self.get("address_group", rule["remote_address_group_id"].text()) {
                Ok(group) => group["addresses"].items().iter().any(holds),
                Err(_) if rule["remote_group_id"].is_string() => self.all("port").any(|other| {
                    other["fixed_ips"][0]["ip_address"] == peer.to_string()
                        && other["security_groups"].items().contains(&rule["remote_group_id"])
                }),
                Err(_) => rule["remote_ip_prefix"].is_null() || holds(&rule["remote_ip_prefix"]),
            };
            let [first, last] =
                ["port_range_min", "port_range_max"].map(|end| rule[end].as_u64().unwrap_or(80));
            remote
                && (first..=last).contains(&80)
                && rule["direction"] == direction
                && rule["ethertype"] == "IPv4"
                && ["", "tcp"].contains(&rule["protocol"].text())
        })
    }
}
