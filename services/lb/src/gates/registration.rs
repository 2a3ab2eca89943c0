//! Keeps the MutatingWebhookConfiguration so that the API server shows the webhook only the pods that need a gate.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use k8s_openapi::{ByteString, api::admissionregistration::v1::MutatingWebhookConfiguration};
use kube::{Api, api::PostParams};
use kuryr_proto::ObjectName;
use kuryr_runtime::k8s::{describe, events::Subject, failed, gate::WEBHOOK, status};
use serde_json::{Value, json};

use super::{GateController, webhook::TIMEOUT};
use crate::index::roster::Labels;

/// The API server takes an expression of 100,000 characters.
const LONGEST_TABLE: usize = 90_000;

/// With every default, so that it equals what the API server stores.
fn webhooks(selectors: &BTreeMap<ObjectName, Labels>, url: &str, certificate: &str) -> Value {
    let mut table = BTreeMap::<&str, BTreeSet<&Labels>>::new();
    for (service, selector) in selectors {
        table.entry(&service.namespace).or_default().insert(selector);
    }
    // JSON's strings, lists and maps are CEL's too, so no tenant's text becomes code.
    let literal = json!(table).to_string();
    let mut conditions = vec![json!({
        "name": "is-no-mirror",
        "expression": "!has(object.metadata.annotations) || !('kubernetes.io/config.mirror' in object.metadata.annotations)",
    })];
    // Without it all pods of these namespaces get the gate, and those that need none have it opened at once.
    if literal.len() <= LONGEST_TABLE {
        let expression = format!(
            "has(object.metadata.labels) && {literal}[request.namespace].exists(selector, selector.all(key, \
             key in object.metadata.labels && object.metadata.labels[key] == selector[key]))"
        );
        conditions.push(json!({"name": "is-selected", "expression": expression}));
    }
    let namespaces = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": Vec::from_iter(table.keys())});
    json!([{
        "name": "readiness-gate.kuryr.openstack.org",
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"url": url, "caBundle": ByteString(certificate.into())},
        "rules": [{
            "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"],
            "scope": "Namespaced",
        }],
        "namespaceSelector": {"matchExpressions": [namespaces]},
        "objectSelector": {},
        "matchConditions": conditions,
        "matchPolicy": "Equivalent",
        "reinvocationPolicy": "Never",
        "sideEffects": "None",
        "failurePolicy": "Ignore",
        "timeoutSeconds": TIMEOUT.as_secs(),
    }])
}

impl GateController {
    pub(super) async fn register(&self) -> Result<()> {
        let selectors = self.index.lock().roster.selectors.clone();
        let result = self.write_registration(&selectors).await;
        if let Err(error) = &result {
            let message =
                format!("new pods get no readiness gate, so a rollout can lose requests: {error:#}");
            let index = self.index.lock();
            for service in selectors.keys().filter_map(|name| index.with_floating_ip(name)) {
                self.events.warning(Subject::service(service), "KuryrNoReadinessGate", message.clone());
            }
        }
        result
    }

    async fn write_registration(&self, selectors: &BTreeMap<ObjectName, Labels>) -> Result<()> {
        let api = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
        let mut stored = match api.get(WEBHOOK).await {
            Ok(stored) => stored,
            // An installation without the object, or the right to it, needs neither yet.
            Err(error) if selectors.is_empty() && matches!(status(&error), Some(403 | 404)) => return Ok(()),
            Err(error) => {
                bail!("cannot read the MutatingWebhookConfiguration {WEBHOOK}: {}", describe(&error))
            }
        };
        let mut wanted = None;
        if !selectors.is_empty() {
            let own = self.webhook.identity().await?;
            wanted = serde_json::from_value(webhooks(selectors, &own.url, &own.certificate))?;
        }
        if stored.webhooks != wanted {
            stored.webhooks = wanted;
            let written = api.replace(WEBHOOK, &PostParams::default(), &stored).await;
            written.map_err(failed(&format!("write the MutatingWebhookConfiguration {WEBHOOK}")))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn webhook(services: u32) -> Value {
        let entry =
            |n| (ObjectName::new("ns", &format!("web-{n}")), [("app".into(), format!("web-{n}"))].into());
        webhooks(&(0..services).map(entry).collect(), "", "")[0].take()
    }

    #[test]
    fn selectors_choose_the_pods_until_they_are_too_many_and_namespaces_always_do() {
        let (few, many) = (webhook(2), webhook(10_000));
        let expression = few["matchConditions"][1]["expression"].as_str().unwrap();
        assert!(expression.contains(r#"{"ns":[{"app":"web-0"},{"app":"web-1"}]}[request.namespace]"#));
        assert!(many["matchConditions"][1].is_null());
        assert_eq!(many["namespaceSelector"]["matchExpressions"][0]["values"], json!(["ns"]));
    }
}
