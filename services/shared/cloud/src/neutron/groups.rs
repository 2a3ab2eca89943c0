//! Security groups, their rules, and address groups.

use std::time::Duration;

use ipnet::IpNet;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Label, Neutron, Resource};
use crate::Error;
use crate::call::or_empty;

const GROUP: Resource = Resource {
    one: "security_group",
    many: "security-groups",
    tags: "security_group_tags",
    not_found: "SecurityGroupNotFound",
};
const RULE: Resource = Resource {
    one: "security_group_rule",
    many: "security-group-rules",
    tags: "security_group_rule_tags",
    not_found: "SecurityGroupRuleNotFound",
};
const ADDRESS_GROUP: Resource = Resource {
    one: "address_group",
    many: "address-groups",
    tags: "address_group_tags",
    not_found: "AddressGroupNotFound",
};
/// Neutron makes the rules of a bulk create one after another.
const TIME_PER_RULE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct SecurityGroup {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    #[serde(default, deserialize_with = "or_empty", rename = "security_group_rules")]
    pub rules: Vec<Rule>,
    #[serde(default, deserialize_with = "or_empty")]
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Rule {
    /// Empty for one that is to be made.
    #[serde(skip_serializing)]
    pub id: String,
    pub direction: String,
    pub ethertype: String,
    pub protocol: Option<String>,
    pub port_range_min: Option<u16>,
    pub port_range_max: Option<u16>,
    pub remote_ip_prefix: Option<String>,
    pub remote_group_id: Option<String>,
    /// A Neutron without address groups refuses the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_address_group_id: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct AddressGroup {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub addresses: Vec<IpNet>,
}

impl Neutron {
    pub async fn security_groups(&self, filters: &[(&str, &str)]) -> Result<Vec<SecurityGroup>, Error> {
        self.list(GROUP, filters.to_vec()).await
    }

    /// It comes with rules that allow all egress.
    pub async fn create_security_group(&self, label: Label<'_>) -> Result<SecurityGroup, Error> {
        self.create(GROUP, json!(label)).await
    }

    pub async fn set_security_group_tags(&self, id: &str, tags: &[String]) -> Result<(), Error> {
        self.set_tags(GROUP, id, tags).await
    }

    /// Fails as `Conflict` while a port has it. Succeeds also if it is already gone.
    pub async fn delete_security_group(&self, id: &str) -> Result<(), Error> {
        self.delete(GROUP, id).await
    }

    /// All or none. One that the group has already fails them as `Conflict`.
    pub async fn create_rules(&self, group: &SecurityGroup, rules: &[Rule]) -> Result<Vec<Rule>, Error> {
        let body = |rule| {
            let mut body = json!(rule);
            (body["security_group_id"], body["project_id"]) = (json!(group.id), json!(group.project_id));
            body
        };
        let mut call = self.call(Method::POST, RULE.one, &RULE.path(&[]));
        call.extra_time = TIME_PER_RULE.saturating_mul(rules.len().try_into().unwrap_or(u32::MAX));
        call.body = Some(json!({ RULE.plural(): Vec::from_iter(rules.iter().map(body)) }));
        self.client.fetch(&call, &RULE.plural()).await
    }

    /// Succeeds also if it is already gone.
    pub async fn delete_rule(&self, id: &str) -> Result<(), Error> {
        self.delete(RULE, id).await
    }

    pub async fn address_groups(&self, filters: &[(&str, &str)]) -> Result<Vec<AddressGroup>, Error> {
        self.list(ADDRESS_GROUP, filters.to_vec()).await
    }

    pub async fn create_address_group(
        &self,
        label: Label<'_>,
        addresses: &[IpNet],
    ) -> Result<AddressGroup, Error> {
        self.create(ADDRESS_GROUP, label.with(json!({ "addresses": addresses }))).await
    }

    /// Fails if one is there already, and can then have applied in part.
    pub async fn add_addresses(&self, id: &str, addresses: &[IpNet]) -> Result<AddressGroup, Error> {
        self.change_addresses(id, "add_addresses", addresses).await
    }

    /// Fails if one is missing.
    pub async fn remove_addresses(&self, id: &str, addresses: &[IpNet]) -> Result<AddressGroup, Error> {
        self.change_addresses(id, "remove_addresses", addresses).await
    }

    async fn change_addresses(
        &self,
        id: &str,
        action: &str,
        addresses: &[IpNet],
    ) -> Result<AddressGroup, Error> {
        let mut call = self.call(Method::PUT, ADDRESS_GROUP.one, &ADDRESS_GROUP.path(&[id, action]));
        call.body = Some(json!({ "addresses": addresses }));
        self.client.fetch(&call, ADDRESS_GROUP.one).await
    }

    /// Fails as `Conflict` while a rule names it. Succeeds also if it is already gone.
    pub async fn delete_address_group(&self, id: &str) -> Result<(), Error> {
        self.delete(ADDRESS_GROUP, id).await
    }
}
