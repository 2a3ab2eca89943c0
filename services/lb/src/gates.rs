//! Readiness gates. A new backend of a floating IP becomes ready only once it is a member, so a rollout goes no
//! faster than Octavia can follow.
//!
//! ```text
//! roster ─┬─> registration ─> the API server ─> webhook, which puts the gate on a new pod
//!         └─> pace ─> which pods become members now, and whose gates open
//! ```
//!
//! `roster` and `pace` are pure. The watcher opens a gate that has waited too long.

pub mod pace;
mod registration;
mod roster;
pub mod webhook;

use std::{collections::BTreeSet, fmt, sync::Arc};

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt};
use kuryr_proto::ObjectName;
use kuryr_records::READINESS_GATE;
use kuryr_runtime::{
    controller::queue::{Outcome, Queue},
    k8s::{failed, gate},
    stream::Change,
};
use parking_lot::Mutex;
use prometheus_client::registry::Registry;

pub use self::roster::Gated;
use self::{pace::Pace, roster::Roster};
use crate::{Lb, need::is_exposed, view::View};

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

pub struct Gates {
    roster: Mutex<Roster>,
    pub queue: Arc<Queue<Task>>,
}

impl Gates {
    pub fn new(registry: &mut Registry) -> Self {
        Self { roster: Mutex::default(), queue: Queue::new("gate", registry) }
    }

    /// Takes in the pods among the changes, and returns the Services that need another look.
    pub fn apply(&self, changes: &[Change]) -> BTreeSet<ObjectName> {
        let (mut roster, mut services) = (self.roster.lock(), BTreeSet::new());
        for change in changes {
            let Some(pod) = roster.apply(change, &mut services) else { continue };
            self.queue.push(Task::Dismiss(pod));
        }
        services
    }

    pub fn backends(&self, service: &ObjectName) -> Vec<Gated> {
        self.roster.lock().backends(service)
    }

    pub fn revisit(&self) {
        self.queue.push(Task::Register);
        self.queue.push_behind(self.roster.lock().shut(None).map(|pod| Task::Dismiss(pod.name.clone())));
    }
}

impl Lb {
    /// Notes which of these Services gate their pods, and adds those whose pods that bears on.
    pub(crate) fn enrol(&self, view: &View, touched: &mut BTreeSet<ObjectName>) {
        let mut roster = self.gates.roster.lock();
        let mut namespaces = BTreeSet::new();
        for name in touched.iter().filter(|_| self.config.lb.readiness_gate_timeout.is_some()) {
            // Until it has a floating IP, no client depends on its members.
            let service = view.with_floating_ip(name).filter(|service| is_exposed(service, &self.config));
            if roster.set_selector(name, service.map(|service| &service.selector)) {
                namespaces.insert(name.namespace.clone());
            }
        }
        for namespace in &namespaces {
            self.gates.queue.push(Task::Register);
            for pod in roster.shut(Some(namespace)) {
                self.gates.queue.push(Task::Dismiss(pod.name.clone()));
                touched.extend(roster.services_of(pod));
            }
        }
    }

    pub(crate) async fn reconcile_gate(
        self: Arc<Self>,
        task: Task,
        webhook: Arc<webhook::Webhook>,
    ) -> Outcome {
        if self.shards.tenure(&task.to_string()).is_none() {
            return Ok(None);
        }
        match task {
            Task::Register => self.register(&webhook).await?,
            Task::Dismiss(pod) => {
                let uid = self.gates.roster.lock().unclaimed(&pod).map(|pod| pod.uid.clone());
                if let Some(uid) = uid {
                    gate::open(&self.client, &pod, &uid, "NoLoadBalancer").await?;
                }
            }
        }
        Ok(None)
    }

    /// Says that the Service's load balancer has these pods. A failure here must not hold up its members.
    pub(crate) async fn vouch(&self, service: &ObjectName, pods: &[&Gated], pace: &mut Pace) {
        for pod in pods {
            if let Err(error) = self.vouch_for(service, pod).await {
                tracing::warn!("Service {service}: {error:#}");
                return pace.try_again();
            }
            pace.vouched(pod);
        }
    }

    /// A pod's Services may be other replicas', so the condition lists those that have it, until all do.
    async fn vouch_for(&self, service: &ObjectName, pod: &Gated) -> Result<()> {
        if pod.services.len() == 1 {
            return gate::open(&self.client, &pod.name, &pod.uid, "Member").await;
        }
        let api = Api::<core::Pod>::namespaced(self.client.clone(), &pod.name.namespace);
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
        gate::write(&self.client, &pod.name, only_if, is_open, reason, &Vec::from_iter(done).join(" ")).await
    }
}
