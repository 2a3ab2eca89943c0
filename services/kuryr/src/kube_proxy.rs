//! Finds a kube-proxy beside policy. It forwards outsiders under the node's address, which pods always admit.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::ListParams};
use kuryr_config::{Config, GroupsDriver};
use tokio::time::timeout;

use crate::{
    operator::{ask_node, list},
    snapshot::Snapshot,
    terminal::Finding,
};

/// Of kubeadm's DaemonSet, of RKE2's static pods, and of OpenShift's.
const LABELS: [&str; 3] = ["k8s-app=kube-proxy", "component=kube-proxy", "app=kube-proxy"];
const HEALTH_PORT: u16 = 10256;
/// One that is no pod, as in k3s, runs on every node or on none. A closed port costs the whole deadline.
const SAMPLE: usize = 8;
const DEADLINE: Duration = Duration::from_secs(2);
const FIX: &str = "Kuryr does its work, so remove it: `kubectl -n kube-system delete daemonset kube-proxy`, or for \
                   k3s and RKE2 --disable-kube-proxy; then run `kube-proxy --cleanup` on each node, or reboot it";

pub async fn check(client: &Client, config: &Config, cluster: &Snapshot) -> Result<Option<Finding>> {
    if config.kubernetes.groups_driver == GroupsDriver::Default {
        return Ok(None);
    }
    let nodes = nodes_with_one(client, cluster).await?;
    let finding = match config.cni_daemon.node_ports {
        true => Finding::warning(
            "kube-proxy runs beside policy: outsiders who reach a node at an external IP or a LoadBalancer's \
             address pass for that node, which its pods always admit",
            FIX,
        ),
        false => Finding::failure(
            "kube-proxy runs beside policy: every client of a node port passes for that node, which its pods \
             always admit",
            format!("set [cni_daemon] node_ports = true. Then {FIX}"),
        ),
    };
    Ok((!nodes.is_empty()).then(|| finding.about(nodes)))
}

async fn nodes_with_one(client: &Client, cluster: &Snapshot) -> Result<Vec<String>> {
    let mut nodes = Vec::new();
    for label in LABELS {
        let pods = list(&Api::<Pod>::all(client.clone()), ListParams::default().labels(label)).await?;
        let specs = pods.into_iter().filter_map(|pod| pod.spec).filter(|it| it.host_network == Some(true));
        nodes.extend(specs.filter_map(|spec| spec.node_name));
    }
    if nodes.is_empty() {
        let answers = cluster.nodes.keys().take(SAMPLE).map(async |node| {
            let (_, body) =
                timeout(DEADLINE, ask_node(client, node, HEALTH_PORT, "healthz")).await.ok()?.ok()?;
            body.contains("\"lastUpdated\"").then(|| node.clone())
        });
        nodes.extend(join_all(answers).await.into_iter().flatten());
    }
    nodes.sort();
    nodes.dedup();
    Ok(nodes)
}
