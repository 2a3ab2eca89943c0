//! Readiness gates. A new backend of a floating IP becomes ready only once it is a member, so a rollout goes no
//! faster than Octavia can follow.
//!
//! `registration` tells the API server which new pods to show to `webhook`, which puts the gate on them. The controller
//! here opens the gates that no Service needs, a Service's controller the others, and the watcher any that has waited
//! too long.

mod registration;
pub mod webhook;

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, ResourceExt};
use kuryr_proto::ObjectName;
use kuryr_records::READINESS_GATE;
use kuryr_runtime::{
    controller::{Context, Controller, Outcome},
    k8s::{events::Events, failed, gate},
};

use crate::index::{Shared, roster::Gated};

#[derive(Clone, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Register,
    /// Opens the gate of this pod if no Service needs it.
    Dismiss(ObjectName),
}

/// Also its key among the shards.
impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Register => f.write_str("webhook"),
            Self::Dismiss(pod) => pod.fmt(f),
        }
    }
}

pub struct GateController {
    pub index: Shared,
    pub client: Client,
    pub events: Events,
    pub webhook: Arc<webhook::Webhook>,
}

impl Controller for GateController {
    const NAME: &str = "gate";
    const DEADLINE: Duration = Duration::from_secs(120);
    type Key = Task;
    type State = ();
    type Message = ();

    fn keys(&self) -> Vec<Task> {
        let index = self.index.lock();
        index.roster.shut(None).map(|pod| Task::Dismiss(pod.name.clone())).chain([Task::Register]).collect()
    }

    async fn reconcile(&self, (): &mut (), cx: &Context<Self>) -> Outcome {
        let Task::Dismiss(pod) = &cx.key else { return self.register().await.map(|()| None) };
        let uid = self.index.lock().roster.unclaimed(pod).map(|pod| pod.uid.clone());
        if let Some(uid) = uid {
            gate::open(&self.client, pod, &uid, "NoLoadBalancer").await?;
        }
        Ok(None)
    }
}

/// Says that the Service's load balancer has the pod.
///
/// A pod's Services may be other replicas', so the condition lists those that have it, until all do.
pub async fn vouch(client: &Client, service: &ObjectName, pod: &Gated) -> Result<()> {
    if pod.services.len() == 1 {
        return gate::open(client, &pod.name, &pod.uid, "Member").await;
    }
    let api = Api::<core::Pod>::namespaced(client.clone(), &pod.name.namespace);
    let live = api.get_opt(&pod.name.name).await.map_err(failed("read a gated pod"))?;
    let Some(live) = live.filter(|live| live.uid().as_ref() == Some(&pod.uid)) else { return Ok(()) };
    let mut conditions = live.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let condition = conditions.find(|condition| condition.type_ == READINESS_GATE);
    if condition.is_some_and(|condition| condition.status == "True") {
        return Ok(());
    }
    let listed = condition.and_then(|condition| condition.message.as_deref()).unwrap_or_default();
    let done = BTreeSet::from_iter(listed.split_whitespace().chain([service.name.as_str()]));
    let is_open = pod.services.iter().all(|service| done.contains(service.name.as_str()));
    let only_if = serde_json::json!({"resourceVersion": live.resource_version()});
    let reason = if is_open { "Member" } else { "MemberOfSome" };
    gate::write(client, &pod.name, only_if, is_open, reason, &Vec::from_iter(done).join(" ")).await
}
