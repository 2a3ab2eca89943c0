//! Kuryr's own parts: how many replicas each is to have, how many serve, and why not.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment},
        core::v1::{ContainerStatus, Event, Pod},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Api, Client, ResourceExt, api::ListParams};
use kuryr_runtime::sharding::shards;
use serde::Serialize;
use tokio::time::timeout;

use crate::{
    installation::NAMESPACE,
    operator::{ask_node, list},
    pods::{COMPONENT, OURS, has_started, node_of},
    snapshot::Snapshot,
};

const ROLES: [&str; 5] = ["watcher", "ipam-port", "lb", "policy", "agent"];
/// Of one part's pods. The others are likely to say the same.
const MOST_ASKED: usize = 16;
const DEADLINE: Duration = Duration::from_secs(3);

#[derive(Default, Serialize)]
pub struct Part {
    /// `None` for a part that Kubernetes does not run.
    pub wanted: Option<u32>,
    pub ready: u32,
    /// Those that renew a Lease.
    pub replicas: u32,
    pub shards: u32,
    pub problems: Vec<String>,
}

/// A Deployment or the DaemonSet.
struct Workload {
    role: String,
    wanted: i32,
    updated: i32,
    is_observed: bool,
    /// Why its controller makes no pod.
    failure: Option<String>,
}

pub async fn read(client: &Client, cluster: &Snapshot) -> Result<BTreeMap<String, Part>> {
    let ours = || ListParams::default().labels(OURS);
    let deployments = list(&Api::<Deployment>::namespaced(client.clone(), NAMESPACE), ours()).await?;
    let daemon_sets = list(&Api::<DaemonSet>::namespaced(client.clone(), NAMESPACE), ours()).await?;
    let pods = list(&Api::<Pod>::namespaced(client.clone(), NAMESPACE), ours()).await?;
    let warnings = ListParams::default().fields("type=Warning,involvedObject.kind=Pod");
    let mut events = list(&Api::<Event>::namespaced(client.clone(), NAMESPACE), warnings).await?;
    events.sort_by_key(|event| event.last_timestamp.clone());
    let workloads = deployments.iter().map(Workload::from).chain(daemon_sets.iter().map(Workload::from));
    let workloads = Vec::from_iter(workloads);

    let mut parts = BTreeMap::new();
    for role in ROLES {
        let workers = cluster.workers.get(role).cloned();
        let mut part = match workloads.iter().find(|it| it.role == role) {
            Some(workload) => {
                let own = Vec::from_iter(pods.iter().filter(|pod| role_of(*pod) == role));
                let mut part = workload.part(&own);
                part.problems.extend(reasons(client, cluster, &own, &events).await);
                part
            }
            None if cluster.is_running(role) => {
                Part { ready: workers.as_ref().map_or(0, |it| it.replicas), ..Part::default() }
            }
            // Installed by hand, the agents and the services that are turned off leave no sign.
            None if workloads.is_empty() && workers.is_none() && role != "watcher" => continue,
            None => Part { problems: vec!["it is not installed, or not running".into()], ..Part::default() },
        };
        let workers = workers.unwrap_or_default();
        if role != "watcher" && workers.replicas > 0 && workers.shards < shards::COUNT {
            part.problems.push(format!(
                "only {} of its {} shards have a live replica",
                workers.shards,
                shards::COUNT
            ));
        }
        for trouble in workers.troubles {
            if !part.problems.iter().any(|it| it.contains(&trouble)) {
                part.problems.push(trouble);
            }
        }
        parts.insert(role.to_owned(), Part { replicas: workers.replicas, shards: workers.shards, ..part });
    }
    Ok(parts)
}

fn role_of(object: &impl ResourceExt) -> &str {
    object.labels().get(COMPONENT).map_or("", String::as_str)
}

impl From<&Deployment> for Workload {
    fn from(it: &Deployment) -> Self {
        let status = it.status.clone().unwrap_or_default();
        let failure = status
            .conditions
            .into_iter()
            .flatten()
            .find(|it| it.type_ == "ReplicaFailure" && it.status == "True");
        Self {
            role: role_of(it).into(),
            wanted: it.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1),
            updated: status.updated_replicas.unwrap_or_default(),
            is_observed: status.observed_generation >= it.metadata.generation,
            failure: failure.and_then(|it| it.message),
        }
    }
}

impl From<&DaemonSet> for Workload {
    fn from(it: &DaemonSet) -> Self {
        let status = it.status.clone().unwrap_or_default();
        Self {
            role: role_of(it).into(),
            wanted: status.desired_number_scheduled,
            updated: status.updated_number_scheduled.unwrap_or_default(),
            is_observed: status.observed_generation >= it.metadata.generation,
            failure: None,
        }
    }
}

impl Workload {
    fn part(&self, pods: &[&Pod]) -> Part {
        let (wanted, ready) = (self.wanted, pods.iter().filter(|pod| is_ready(pod)).count() as i32);
        let present = pods.iter().filter(|pod| !has_ended(pod)).count() as i32;
        let gap = match () {
            () if wanted == 0 => Some("it is set to run no pod".into()),
            () if ready < wanted => Some(format!("{ready} of {wanted} pods are ready")),
            () if !self.is_observed || self.updated < wanted || present > wanted => {
                Some("a rollout has not finished".into())
            }
            () => None,
        };
        let problems = gap.into_iter().chain(self.failure.clone()).collect();
        Part { wanted: Some(wanted.unsigned_abs()), ready: ready.unsigned_abs(), problems, ..Part::default() }
    }
}

fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Failed" | "Succeeded"))
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

/// Each reason once, with the nodes that it holds for.
async fn reasons(client: &Client, cluster: &Snapshot, pods: &[&Pod], events: &[Event]) -> Vec<String> {
    // An agent has no Lease to put its troubles in. Its Events say where to ask whether they last.
    let has_warned = |pod: &Pod| role_of(pod) == "agent" && cluster.warnings.contains_key(node_of(pod));
    let doubtful = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none() && !has_ended(pod));
    let doubtful = doubtful.filter(|pod| !is_ready(pod) || has_warned(pod));
    let answers = doubtful.enumerate().map(async |(at, pod)| {
        let reason = match hindrance(pod, events) {
            None if at < MOST_ASKED => own_word(client, pod).await,
            reason => reason,
        };
        Some((reason.or((!is_ready(pod)).then(|| last_warning(pod, events)))?, node_of(pod)))
    });
    let mut by_reason = BTreeMap::<String, Vec<&str>>::new();
    for (reason, node) in join_all(answers).await.into_iter().flatten() {
        by_reason.entry(reason).or_default().extend(Some(node).filter(|it| !it.is_empty()));
    }
    let line = |(reason, nodes): (String, Vec<&str>)| match nodes.len() {
        0 => reason,
        1..=3 => format!("on {}: {reason}", nodes.join(", ")),
        count => format!("on {} and {} more: {reason}", nodes[0], count - 1),
    };
    by_reason.into_iter().map(line).collect()
}

/// What keeps its process from running, or from getting past its start.
fn hindrance(pod: &Pod, events: &[Event]) -> Option<String> {
    let status = pod.status.as_ref()?;
    if node_of(pod).is_empty() {
        return status.conditions.iter().flatten().find_map(|it| it.message.clone());
    }
    let all = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    all().find_map(failure).or_else(|| (!has_started(pod)).then(|| last_warning(pod, events)))
}

fn failure(container: &ContainerStatus) -> Option<String> {
    let state = container.state.as_ref().filter(|state| state.running.is_none())?;
    let last = container.last_state.as_ref().and_then(|it| it.terminated.as_ref());
    if let Some(end) = state.terminated.as_ref().or(last) {
        let log = end.message.as_deref().unwrap_or_default();
        // The error is the last that it writes.
        let error =
            log.rsplit_once("error: ").map(|(_, error)| error).or(end.reason.as_deref()).unwrap_or_default();
        let error = Vec::from_iter(error.split_whitespace()).join(" ");
        return (end.exit_code != 0)
            .then(|| format!("{} exits with {}: {error}", container.name, end.exit_code));
    }
    let waiting = state.waiting.as_ref()?;
    Some(format!("{}: {}", waiting.reason.as_ref()?, waiting.message.as_ref()?))
}

fn last_warning(pod: &Pod, events: &[Event]) -> String {
    let last = events.iter().rfind(|event| event.involved_object.uid == pod.metadata.uid);
    let message = last.and_then(|event| event.message.as_deref()).unwrap_or("it is starting");
    message.trim().replace("Startup probe failed: error: ", "the new pod does not take over: ")
}

async fn own_word(client: &Client, pod: &Pod) -> Option<String> {
    let probe = pod.spec.as_ref()?.containers.first()?.readiness_probe.as_ref()?.http_get.as_ref()?;
    let IntOrString::Int(port) = probe.port else { return None };
    match timeout(DEADLINE, ask_node(client, node_of(pod), port.try_into().ok()?, "advice")).await {
        Ok(Ok((500, reasons))) => Some(reasons.replace('\n', "; ")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_crashes_is_quoted_and_a_stalled_rollout_is_a_problem_though_all_wanted_pods_are_ready() {
        let end = json!({"terminated": {"exitCode": 1, "message": "INFO starting\nerror: kuryr.conf:3:\n  five\n"}});
        let container = json!({
            "name": "lb", "image": "", "imageID": "", "ready": false, "restartCount": 2,
            "state": {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off"}}, "lastState": end,
        });
        let pod = |status| {
            serde_json::from_value::<Pod>(
                json!({"spec": {"nodeName": "n", "containers": []}, "status": status}),
            )
            .unwrap()
        };
        let new = pod(json!({"containerStatuses": [container]}));
        let old = pod(json!({"conditions": [{"type": "Ready", "status": "True"}]}));
        assert_eq!(hindrance(&new, &[]).unwrap(), "lb exits with 1: kuryr.conf:3: five");
        let workload =
            Workload { role: "lb".into(), wanted: 1, updated: 1, is_observed: true, failure: None };
        assert_eq!(workload.part(&[&old, &new]).problems, ["a rollout has not finished"]);
        assert!(workload.part(&[&old]).problems.is_empty());
    }
}
