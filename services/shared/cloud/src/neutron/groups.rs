//! Security groups, their rules, and address groups.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use ipnet::IpNet;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Kind, Label, Neutron, PortChange, Resource};
use crate::call::resources;
use crate::{ErrorKind, Owned, abilities::Extension, error::Result};

const RULE: Resource = Resource {
    one: "security_group_rule",
    many: "security-group-rules",
    tags: "security_group_rule_tags",
    not_found: "SecurityGroupRuleNotFound",
};
/// Neutron makes the rules of a bulk create one after another.
const TIME_PER_RULE: Duration = Duration::from_secs(1);

resources! {
    pub struct SecurityGroup {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
        pub project_id: String,
        #[serde(rename = "security_group_rules")]
        pub rules: Vec<Rule>,
        pub tags: Vec<String>,
 pub stateful: Option<bool>,
    }

    pub struct AddressGroup {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
        pub project_id: String,
        pub addresses: Vec<IpNet>,
    }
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

impl Neutron {
    /// The groups with a rule that this account can see, and that names this group as its remote. Neutron deletes such
    /// rules with it.
    pub async fn groups_naming(&self, group: &str) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Naming {
            security_group_id: String,
            remote_group_id: Option<String>,
        }
        let mut call = self.call(Method::GET, RULE.one, &RULE.path(&[]));
        call.query = vec![("remote_group_id".into(), group.into())];
        let mut rules: Vec<Naming> = self.client.list(call, &RULE.plural()).await?;
        rules.retain(|rule| rule.remote_group_id.as_deref() == Some(group));
        Ok(rules.into_iter().map(|rule| rule.security_group_id).collect())
    }

    /// The group with this ID, or those with this name in the project.
    pub async fn find_groups(&self, project: &str, name: &str) -> Result<Vec<SecurityGroup>> {
        let by_id = name.len() == 36 && name.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
        let filters = if by_id { vec![("id", name)] } else { vec![("name", name), ("project_id", project)] };
        let mut groups = self.security_groups(&filters).await?;
        groups.retain(|group| match by_id {
            true => group.id.eq_ignore_ascii_case(name),
            false => group.name == name && group.project_id == project,
        });
        Ok(groups)
    }

    /// Adds the groups to somebody else's port, or takes them off. Its other groups stay, also if they change meanwhile.
    pub async fn set_in_groups(&self, port: &str, groups: &[String], present: bool) -> Result<()> {
        let mut attempts = 1..5;
        while let Some(port) = self.port(port).await? {
            let others = port.security_groups.iter().filter(|id| !groups.contains(id));
            let all = others.chain(groups.iter().filter(|_| present)).cloned().collect();
            let change = PortChange { security_groups: Some(all), ..PortChange::default() };
            match self.update_port(&port.id, &change, Some(port.revision_number)).await {
                Err(error) if error.kind() == ErrorKind::Stale && attempts.next().is_some() => {}
                updated => return updated.map(drop),
            }
        }
        Ok(())
    }

    /// It is stateful whatever the cloud's default, and has the rules of the cloud's template: as a rule, all egress.
    pub async fn create_security_group(&self, label: Label<'_>) -> Result<Owned<SecurityGroup>> {
        let has_choice = self.extensions().await?.has(Extension::StatelessGroups);
        self.create(label.with(if has_choice { json!({"stateful": true}) } else { json!({}) }))
            .await
            .map(Owned)
    }

    /// All or none. One that the group has already fails them as `Conflict`.
    pub async fn create_rules(&self, Owned(group): &mut Owned<SecurityGroup>, rules: &[Rule]) -> Result<()> {
        let body = |rule| {
            let mut body = json!(rule);
            (body["security_group_id"], body["project_id"]) = (json!(group.id), json!(group.project_id));
            body
        };
        let mut call = self.call(Method::POST, RULE.one, &RULE.path(&[]));
        call.extra_time = TIME_PER_RULE.saturating_mul(rules.len().try_into().unwrap_or(u32::MAX));
        call.body = Some(json!({ RULE.plural(): Vec::from_iter(rules.iter().map(body)) }));
        group.rules.extend(self.client.fetch::<Vec<Rule>>(&call, &RULE.plural()).await?);
        Ok(())
    }

    /// Those of the group's rules that have these IDs. One that will not go keeps no other.
    pub async fn delete_rules(
        &self,
        Owned(group): &mut Owned<SecurityGroup>,
        ids: &BTreeSet<String>,
    ) -> Result<()> {
        let surplus = Vec::from_iter(group.rules.extract_if(.., |rule| ids.contains(&rule.id)));
        join_all(surplus.iter().map(|rule| self.remove(RULE, &rule.id))).await.into_iter().collect()
    }

    pub async fn create_address_group(&self, label: Label<'_>) -> Result<Owned<AddressGroup>> {
        self.create(label.with(json!({ "addresses": [] }))).await.map(Owned)
    }

    /// Adds or removes them. Fails if one is as it should be already, and can then have applied in part.
    pub async fn set_addresses(
        &self,
        Owned(group): &mut Owned<AddressGroup>,
        addresses: &[IpNet],
        present: bool,
    ) -> Result<()> {
        let action = if present { "add_addresses" } else { "remove_addresses" };
        let what = AddressGroup::RESOURCE;
        let mut call = self.call(Method::PUT, what.one, &what.path(&[&group.id, action]));
        call.body = Some(json!({ "addresses": addresses }));
        *group = self.client.fetch(&call, what.one).await?;
        Ok(())
    }
}
