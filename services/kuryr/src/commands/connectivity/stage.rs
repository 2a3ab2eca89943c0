//! The throw-away namespace, and what is in it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{
    core::v1::{Namespace, Pod, Service},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use kuryr_runtime::k8s::{failed, or_gone};
use serde::Serialize;
use serde_json::{Value, json};

use super::{packets::PORT, persist};
use crate::operator::{Namespaced, list};

const LABEL: &str = "kuryr.openstack.org/connectivity";
/// Pods end by themselves then, and a later run removes their namespace, in case this one is killed.
const LIFE: Duration = Duration::from_secs(1800);
const REMOVAL: Duration = Duration::from_secs(180);
pub const SERVER: &str = "server";

pub struct Stage {
    client: Client,
    pub name: String,
}

impl Stage {
    pub async fn create(client: &Client) -> Result<Self> {
        let api = Api::<Namespace>::all(client.clone());
        let is_stale = |it: &&Namespace| {
            it.creation_timestamp().is_some_and(|made| made.0 + LIFE < jiff::Timestamp::now())
        };
        for stale in list(&api, ListParams::default().labels(LABEL)).await?.iter().filter(is_stale) {
            or_gone(api.delete(&stale.name_any(), &DeleteParams::default()).await.map(drop))
                .map_err(failed("remove an earlier run's namespace"))?;
        }
        let namespace = serde_json::from_value(
            json!({"metadata": {"generateName": "kuryr-connectivity-", "labels": {LABEL: "true"}}}),
        )?;
        let made =
            api.create(&PostParams::default(), &namespace).await.map_err(failed("create a namespace"))?;
        Ok(Self { client: client.clone(), name: made.name_any() })
    }

    pub fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.name)
    }

    async fn add<K: Namespaced + Serialize>(&self, name: &str, spec: Value) -> Result<K> {
        let object = serde_json::from_value(
            json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": spec}),
        )?;
        // A new namespace admits no pod until it has its ServiceAccount.
        let create = async || {
            self.api()
                .create(&PostParams::default(), &object)
                .await
                .map_err(failed(&format!("create {name}")))
        };
        persist(Duration::from_secs(10), create).await
    }

    /// It meets the Pod Security Standard `restricted`. `agent` is that of its node, which has the image therefore.
    pub async fn add_pod(&self, name: &str, agent: &Pod) -> Result<Pod> {
        let agent = agent.spec.as_ref().context("an agent has no spec")?;
        let container = json!({
            "name": "echo",
            "image": agent.containers.first().map(|it| &it.image),
            "imagePullPolicy": "IfNotPresent",
            "args": ["local", "echo"],
            "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"memory": "128Mi"}},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let spec = json!({
            "nodeName": agent.node_name,
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "activeDeadlineSeconds": LIFE.as_secs(),
            "terminationGracePeriodSeconds": 1,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [container],
        });
        self.add(name, spec).await
    }

    /// With a class, a LoadBalancer Service.
    pub async fn add_service(&self, name: &str, class: Option<&str>) -> Result<Service> {
        let kind = if class.is_some() { "LoadBalancer" } else { "NodePort" };
        self.add(name, json!({"type": kind, "loadBalancerClass": class, "selector": {"app": SERVER}, "ports": [{"port": PORT}]})).await
    }

    pub async fn close_server(&self) -> Result<NetworkPolicy> {
        self.add(
            "closed",
            json!({"podSelector": {"matchLabels": {"app": SERVER}}, "policyTypes": ["Ingress"]}),
        )
        .await
    }

    pub async fn delete(&self) -> Result<()> {
        let deleted =
            Api::<Namespace>::all(self.client.clone()).delete(&self.name, &DeleteParams::default()).await;
        or_gone(deleted.map(drop)).map_err(failed(&format!("delete the namespace {}", self.name)))
    }

    pub async fn await_gone(&self) -> Result<()> {
        let (api, name) = (Api::<Namespace>::all(self.client.clone()), &self.name);
        let is_gone = async || {
            ensure!(
                api.get_metadata_opt(name).await?.is_none(),
                "the namespace {name} is still being deleted; see `kuryr status`"
            );
            Ok(())
        };
        persist(REMOVAL, is_gone).await
    }
}
