//! QoS policies that limit bandwidth.

use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::{Label, Neutron, Resource};
use crate::Error;
use crate::call::or_empty;

pub(super) const POLICY: Resource =
    Resource { one: "policy", many: "qos/policies", tags: "policy_tags", not_found: "QosPolicyNotFound" };

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct QosPolicy {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub rules: Vec<QosRule>,
    #[serde(default, deserialize_with = "or_empty")]
    pub created_at: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct QosRule {
    pub id: String,
    /// As the port's owner sees it: `ingress` or `egress`.
    #[serde(default, deserialize_with = "or_empty")]
    pub direction: String,
    /// `None` for a rule of another type.
    pub max_kbps: Option<u32>,
}

impl Neutron {
    pub async fn qos_policies(&self, filters: &[(&str, &str)]) -> Result<Vec<QosPolicy>, Error> {
        self.list(POLICY, filters.to_vec()).await
    }

    pub async fn create_qos_policy(&self, label: Label<'_>) -> Result<QosPolicy, Error> {
        self.create(POLICY, json!(label)).await
    }

    /// Adds a rule, or changes the one that is named.
    pub async fn limit_bandwidth(
        &self,
        policy: &str,
        rule: Option<&str>,
        direction: &str,
        kbps: u32,
    ) -> Result<(), Error> {
        let path =
            Vec::from_iter(["qos", "policies", policy, "bandwidth_limit_rules"].into_iter().chain(rule));
        let method = if rule.is_some() { Method::PUT } else { Method::POST };
        let mut call = self.call(method, "bandwidth_limit_rule", &path);
        // TCP stays far below a limit that allows no burst. Neutron's guide advises this share.
        let limit = json!({ "direction": direction, "max_kbps": kbps, "max_burst_kbps": kbps / 5 * 4 });
        call.body = Some(json!({ "bandwidth_limit_rule": limit }));
        self.client.send(&call).await.map(drop)
    }
}
