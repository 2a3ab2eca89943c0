//! What made the cluster, and what has come with it.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::operator::{list, list_all};

/// Of the cloud controller's own manifests, of its chart, and of OKD.
const CLOUD_CONTROLLERS: [&str; 3] = [
    "k8s-app=openstack-cloud-controller-manager",
    "app=openstack-cloud-controller-manager",
    "infrastructure.openshift.io/cloud-controller-manager=OpenStack",
];
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

#[derive(Debug, Default, PartialEq)]
pub struct Distribution {
    /// The one of ours that it needs.
    pub component: Option<&'static str>,
    /// Where each of its nodes reaches the API server.
    pub api_root: Option<&'static str>,
    /// What else serves LoadBalancer Services that have no class.
    pub load_balancers: Option<&'static str>,
}

impl Distribution {
    pub async fn find(client: &Client) -> Result<Self> {
        let mut has_cloud_controller = false;
        for label in CLOUD_CONTROLLERS {
            let pods = list(&Api::<Pod>::all(client.clone()), ListParams::default().labels(label)).await?;
            has_cloud_controller |= !pods.is_empty();
        }
        Ok(Self::of(&list_all(client).await?, has_cloud_controller))
    }

    fn of(nodes: &[Node], has_cloud_controller: bool) -> Self {
        let mut versions = nodes.iter().filter_map(|node| node.status.as_ref()?.node_info.as_ref());
        let version = versions.next().map_or("", |info| &info.kubelet_version);
        let (component, api_root) = if version.contains("+k3s") {
            (Some("k3s"), Some("https://127.0.0.1:6444"))
        } else if version.contains("+rke2") {
            (Some("rke2"), Some("https://127.0.0.1:6443"))
        } else {
            (
                nodes
                    .iter()
                    .any(|node| node.labels().contains_key("node.openshift.io/os_id"))
                    .then_some("okd"),
                None,
            )
        };
        // It is installed after the pod network.
        let mut taints = nodes.iter().filter_map(|node| node.spec.as_ref()?.taints.as_ref()).flatten();
        let awaits_cloud_controller = taints.any(|taint| taint.key == UNINITIALIZED);
        let mut arguments = nodes.iter().filter_map(|node| node.annotations().get("k3s.io/node-args"));
        let has_service_lb = component == Some("k3s")
            && !arguments.any(|all| all.contains("servicelb\"") || all.contains("servicelb,"));
        let cloud_controller =
            (has_cloud_controller || awaits_cloud_controller).then_some("cloud-provider-openstack");
        Self {
            component,
            api_root,
            load_balancers: cloud_controller.or(has_service_lb.then_some("k3s's ServiceLB")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn of(version: &str, mut node: Value) -> (Option<&'static str>, Option<&'static str>) {
        node["status"] = json!({"nodeInfo": {"kubeletVersion": version}});
        let found = Distribution::of(&[serde_json::from_value(node).unwrap()], false);
        (found.component, found.load_balancers)
    }

    #[test]
    fn nodes_tell_their_distribution_and_who_else_serves_load_balancers() {
        assert_eq!(of("v1.34.1", json!({})), (None, None));
        let new = json!({"spec": {"taints": [{"key": UNINITIALIZED, "effect": "NoSchedule"}]}});
        assert_eq!(of("v1.34.1", new), (None, Some("cloud-provider-openstack")));
        assert_eq!(of("v1.34.1+k3s1", json!({})), (Some("k3s"), Some("k3s's ServiceLB")));
        for disabled in ["servicelb", "servicelb,traefik", "traefik,servicelb"] {
            let arguments = json!({"k3s.io/node-args": json!(["server", "--disable", disabled]).to_string()});
            assert_eq!(
                of("v1.34.1+k3s1", json!({"metadata": {"annotations": arguments}})),
                (Some("k3s"), None)
            );
        }
        assert_eq!(of("v1.34.1+rke2r1", json!({})), (Some("rke2"), None));
        assert_eq!(
            of("v1.34.1", json!({"metadata": {"labels": {"node.openshift.io/os_id": "centos"}}})),
            (Some("okd"), None)
        );
    }
}
