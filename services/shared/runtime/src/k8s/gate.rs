//! A pod's readiness gate, which lb, the watcher and the operator's commands can each open.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use kuryr_proto::ObjectName;
use kuryr_records::READINESS_GATE;
use serde_json::{Value, json};

use crate::k8s::{failed, or_gone};

/// The MutatingWebhookConfiguration that puts the gate on pods.
pub const WEBHOOK: &str = "kuryr-readiness-gate";

pub async fn open(client: &Client, pod: &ObjectName, uid: &str, reason: &str) -> Result<()> {
    write(client, pod, json!({"uid": uid}), true, reason, "").await
}

/// `only_if` is metadata that the pod must still have. Other conditions stay as they are.
pub async fn write(
    client: &Client,
    pod: &ObjectName,
    only_if: Value,
    is_open: bool,
    reason: &str,
    message: &str,
) -> Result<()> {
    let condition = json!({
        "type": READINESS_GATE,
        "status": if is_open { "True" } else { "False" },
        "reason": reason,
        "message": message,
        "lastTransitionTime": crate::process::clock::now().strftime("%FT%TZ").to_string(),
    });
    let patch = Patch::Strategic(json!({"metadata": only_if, "status": {"conditions": [condition]}}));
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    or_gone(api.patch_status(&pod.name, &PatchParams::default(), &patch).await)
        .map_err(failed(&format!("write the readiness gate of the pod {pod}")))
}
