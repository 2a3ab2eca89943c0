//! Readiness gates, which nobody would open once Kuryr has gone.

use anyhow::Result;
use k8s_openapi::api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Pod};
use kube::{Api, Client, ResourceExt, api::DeleteParams};
use kuryr_proto::ObjectName;
use kuryr_records::READINESS_GATE;
use kuryr_runtime::k8s::{
    failed,
    gate::{self, WEBHOOK},
    or_gone,
};

use crate::{operator::list_all, terminal::Consent};

fn is_shut(pod: &Pod) -> bool {
    let mut gates = pod.spec.iter().flat_map(|spec| spec.readiness_gates.iter().flatten());
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    gates.any(|gate| gate.condition_type == READINESS_GATE)
        && !conditions.any(|condition| condition.type_ == READINESS_GATE && condition.status == "True")
}

pub async fn remove_gates(client: &Client, consent: Consent) -> Result<()> {
    let webhooks = Api::<MutatingWebhookConfiguration>::all(client.clone());
    if webhooks.get_metadata_opt(WEBHOOK).await.map_err(failed("read the webhook"))?.is_some()
        && consent.to_remove(format!("the MutatingWebhookConfiguration {WEBHOOK}"))?
    {
        or_gone(webhooks.delete(WEBHOOK, &DeleteParams::default()).await)
            .map_err(failed("delete the webhook"))?;
    }
    let mut pods = list_all::<Pod>(client).await?;
    pods.retain(is_shut);
    if !pods.is_empty() && consent.to_remove(format!("the readiness gate's hold on {} pods", pods.len()))? {
        for pod in pods {
            let name = ObjectName::new(&pod.namespace().unwrap_or_default(), &pod.name_any());
            gate::open(client, &name, &pod.uid().unwrap_or_default(), "NoLoadBalancer").await?;
        }
    }
    Ok(())
}
