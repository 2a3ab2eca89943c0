//! L7 policies and their rules. Octavia 16 takes no rules in the call that creates a policy.

use std::collections::BTreeSet;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Collection, Octavia, slow, types::ids};
use crate::Error;
use crate::call::or_empty;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct L7Policy {
    pub id: String,
    pub listener_id: String,
    #[serde(deserialize_with = "or_empty")]
    pub name: String,
    #[serde(deserialize_with = "or_empty")]
    pub description: String,
    pub provisioning_status: String,
    pub admin_state_up: bool,
    /// From 1, with no gaps.
    pub position: usize,
    pub redirect_pool_id: Option<String>,
    pub redirect_prefix: Option<String>,
    #[serde(deserialize_with = "ids")]
    pub rules: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct L7Rule {
    pub provisioning_status: String,
    pub admin_state_up: bool,
    #[serde(flatten)]
    pub condition: Condition,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub compare_type: String,
    pub value: String,
    pub invert: bool,
}

impl Octavia {
    /// In the order in which they are tried.
    pub async fn l7_policies(&self, listener: &str) -> Result<Vec<L7Policy>, Error> {
        let mut found: Vec<L7Policy> =
            self.list(Collection::L7Policies.names(), &[("listener_id", listener)]).await?;
        found.retain(|policy| policy.listener_id == listener);
        found.sort_by_key(|policy| policy.position);
        Ok(found)
    }

    pub async fn l7_rules(&self, policy: &str) -> Result<Vec<L7Rule>, Error> {
        self.client.list(self.call(Method::GET, "rule", &["l7policies", policy, "rules"]), "rules").await
    }

    pub async fn add_l7_rule(&self, policy: &str, condition: &Condition) -> Result<(), Error> {
        let call = self.call(Method::POST, "rule", &["l7policies", policy, "rules"]);
        self.client.send(&slow(call, json!({ "rule": condition }))).await.map(drop)
    }
}
