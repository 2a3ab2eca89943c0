//! What is read afresh, and not from the index: the time, and a pod.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use kuryr_records::annotations::{LONGEST_MIRROR, MIRROR};
use kuryr_runtime::{k8s::failed, process::clock};

/// For a reconcile that calls only the API server.
pub const API_DEADLINE: Duration = Duration::from_secs(10);
pub const CLOUD_DEADLINE: Duration = Duration::from_secs(300);
/// How long a sweep waits for work in the cloud. Readiness follows the sweep, and one call can hang.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// To the millisecond, as the watcher carries times.
pub fn now() -> Timestamp {
    Timestamp::from_millisecond(clock::now().as_millisecond()).unwrap_or_default()
}

/// A pod as the API server has it now.
pub struct LivePod {
    pub uid: String,
    pub runtime_uid: String,
    pub node: String,
    pub addresses: Vec<String>,
    pub is_finished: bool,
}

pub async fn live_pod(client: &Client, namespace: &str, name: &str) -> Result<Option<LivePod>> {
    let pod = Api::<Pod>::namespaced(client.clone(), namespace).get_opt(name).await;
    Ok(pod.map_err(failed("read a pod"))?.map(|pod| {
        let uid = pod.uid().unwrap_or_default();
        let runtime_uid =
            pod.annotations().get(MIRROR).filter(|it| it.len() <= LONGEST_MIRROR).unwrap_or(&uid).clone();
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        let has_grace = pod.metadata.deletion_grace_period_seconds.unwrap_or_default() > 0;
        let is_deleted = pod.metadata.deletion_timestamp.is_some() && !has_grace && runtime_uid == uid;
        let is_finished = is_deleted || matches!(phase, Some("Succeeded" | "Failed"));
        let ips = pod.status.and_then(|status| status.pod_ips).into_iter().flatten();
        let node = pod.spec.and_then(|spec| spec.node_name).unwrap_or_default();
        LivePod { uid, runtime_uid, node, is_finished, addresses: ips.map(|it| it.ip).collect() }
    }))
}
