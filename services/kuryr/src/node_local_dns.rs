//! Finds a kubelet that gives pods a link-local resolver, as for NodeLocal DNSCache. Pods' packets never pass their node.

use std::{net::IpAddr, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use kuryr_runtime::k8s::failed;
use serde_json::Value;
use tokio::time::timeout;

use crate::{snapshot::Snapshot, terminal::Finding};

/// Kubelets are set up alike.
const SAMPLE: usize = 8;
const DEADLINE: Duration = Duration::from_secs(5);

pub async fn check(client: &Client, cluster: &Snapshot) -> Result<Option<Finding>> {
    let answers = cluster.nodes.keys().take(SAMPLE).map(async |node| {
        let request =
            http::Request::get(format!("/api/v1/nodes/{node}/proxy/configz")).body(Vec::new()).ok()?;
        let mut answer: Value = timeout(DEADLINE, client.request(request)).await.ok()?.ok()?;
        Some((node.clone(), answer["kubeletconfig"].take()))
    });
    let mut settings = Vec::from_iter(join_all(answers).await.into_iter().flatten());
    // The API server cannot reach a node that has no address yet.
    if settings.is_empty() {
        let shared =
            Api::<ConfigMap>::namespaced(client.clone(), "kube-system").get_opt("kubelet-config").await;
        let text = shared.map_err(failed("read kubelet-config"))?.and_then(|it| it.data?.remove("kubelet"));
        settings.extend(
            text.and_then(|text| Some(("kubelet-config".into(), serde_saphyr::from_str(&text).ok()?))),
        );
    }
    let is_link_local = |text: &&str| match text.parse() {
        Ok(IpAddr::V4(address)) => address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.is_unicast_link_local(),
        Err(_) => false,
    };
    let found = Vec::from_iter(settings.iter().filter_map(|(whose, it)| {
        let address = it["clusterDNS"].as_array()?.iter().filter_map(Value::as_str).find(is_link_local)?;
        Some(format!("{whose}: {address}"))
    }));
    let finding = Finding::failure(
        "kubelet's clusterDNS is a link-local address of the node, which no pod reaches, so no name resolves",
        "set clusterDNS to the cluster IP of the DNS Service; under Kubespray, enable_nodelocaldns: false",
    );
    Ok((!found.is_empty()).then(|| finding.about(found)))
}
