//! QoS policies that limit bandwidth.

use reqwest::Method;
use serde_json::json;

use super::{Label, Neutron};
use crate::call::resources;
use crate::error::Result;

resources! {
    pub struct QosPolicy {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
        pub project_id: String,
        pub rules: Vec<QosRule>,
        pub created_at: String,
    }

    pub struct QosRule {
        pub id: String,
        ..
        /// As the port's owner sees it: `ingress` or `egress`.
        pub direction: String,
        /// `None` for a rule of another type.
        pub max_kbps: Option<u32>,
    }
}

impl Neutron {
    pub async fn create_qos_policy(&self, label: Label<'_>) -> Result<QosPolicy> {
        self.create(json!(label)).await
    }

    /// Adds a rule, or changes the one that is named.
    pub async fn limit_bandwidth(
        &self,
        policy: &str,
        rule: Option<&str>,
        direction: &str,
        kbps: u32,
    ) -> Result<()> {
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
