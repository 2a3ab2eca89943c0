//! Runs this program in a pod. A service answers only on its own host, and the API server is the way there.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{AttachParams, AttachedProcess, ListParams},
};
use kuryr_runtime::k8s::failed;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::{Instant, sleep, timeout},
};

use crate::{
    installation::NAMESPACE,
    operator::{api_of, list},
};

pub const OURS: &str = "app.kubernetes.io/name=kuryr";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// The manifests' `runtime_dir`.
pub const RUNTIME_DIR: &str = "/run/kuryr";

/// A kubelet that has just started answers before it knows its pods, and reports them as starting until it has probed
/// them again.
const KUBELET_START: Duration = Duration::from_secs(10);

pub fn node_of(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

/// The pods of a component that have got past their start, at most one on a node.
pub async fn serving(client: &Client, component: &str, node: Option<&str>) -> Result<Vec<Pod>> {
    let on_node = node.map(|node| format!(",spec.nodeName={node}")).unwrap_or_default();
    let params = ListParams::default().labels(&format!("{OURS},{COMPONENT}={component}"));
    let api = Api::<Pod>::namespaced(client.clone(), NAMESPACE);
    let (params, begun) = (params.fields(&format!("status.phase=Running{on_node}")), Instant::now());
    let mut pods = loop {
        let mut pods = list(&api, params.clone()).await?;
        pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        if !pods.iter().flat_map(containers).any(is_starting) || begun.elapsed() >= KUBELET_START {
            break pods;
        }
        sleep(KUBELET_START / 10).await;
    };
    pods.retain(has_started);
    pods.sort_by(|a, b| node_of(a).cmp(node_of(b)));
    pods.dedup_by(|a, b| node_of(a) == node_of(b));
    Ok(pods)
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten())
}

pub fn has_started(pod: &Pod) -> bool {
    containers(pod).all(|it| it.started == Some(true))
}

fn is_starting(container: &ContainerStatus) -> bool {
    container.started != Some(true) && container.state.as_ref().is_some_and(|state| state.running.is_some())
}

pub async fn agent(client: &Client, node: Option<&str>) -> Result<Pod> {
    serving(client, "agent", node).await?.into_iter().next().context("no agent's pod runs there")
}

/// Its input ends when the process that this gives is dropped.
pub async fn spawn(
    client: &Client,
    pod: &Pod,
    arguments: &[&str],
    with_input: bool,
) -> Result<AttachedProcess> {
    let container = pod.spec.as_ref().and_then(|spec| spec.containers.first()).map(|it| it.name.clone());
    let params = AttachParams { container, stdin: with_input, ..AttachParams::default() };
    let (name, command) = (pod.name_any(), [&["kuryr"], arguments].concat());
    api_of(client, pod)
        .exec(&name, command, &params)
        .await
        .map_err(failed(&format!("run a command in {name}")))
}

/// Gives its output, or fails with its message.
pub async fn run(client: &Client, pod: &Pod, arguments: &[&str], deadline: Duration) -> Result<String> {
    let begun = Instant::now();
    let work = async {
        loop {
            let mut process = spawn(client, pod, arguments, false).await?;
            let (output, errors) = tokio::try_join!(read_all(process.stdout()), read_all(process.stderr()))?;
            let status = process.take_status().context("no status")?.await.context("the connection broke")?;
            if status.message.as_ref().is_some_and(|it| it.contains("unable to upgrade connection"))
                && begun.elapsed() < KUBELET_START
            {
                sleep(KUBELET_START / 20).await;
                continue;
            }
            let why = Some(message(&errors)).filter(|it| !it.is_empty()).or(status.message.as_deref());
            ensure!(status.status.as_deref() == Some("Success"), "{}", why.unwrap_or("the command failed"));
            return Ok(output);
        }
    };
    timeout(deadline, work).await.map_err(|_| anyhow!("{} does not answer", pod.name_any()))?
}

pub async fn read_all(stream: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut text = String::new();
    stream.context("no such stream")?.read_to_string(&mut text).await?;
    Ok(text)
}

/// Of this program's standard error.
pub fn message(errors: &str) -> &str {
    errors.trim().trim_start_matches("error: ")
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use kube::client::Body;
    use serde_json::json;

    use super::*;

    /// The nodes that serve, and how long it took to tell, if b's container is in this state until it has started.
    async fn serving_nodes(state: &'static str, starts_after: Duration) -> (Vec<String>, Duration) {
        let begun = Instant::now();
        let pod = |node: &str, state: &str, started: bool| {
            let container = json!({"started": started, "state": {state: {}}});
            json!({"spec": {"nodeName": node}, "status": {"containerStatuses": [container]}})
        };
        let server = tower::service_fn(move |_: http::Request<Body>| async move {
            let items = [pod("a", "running", true), pod("b", state, begun.elapsed() >= starts_after)];
            let list = json!({"metadata": {}, "items": items}).to_string();
            Ok::<_, Infallible>(http::Response::new(Body::from(list.into_bytes())))
        });
        let pods = serving(&Client::new(server, NAMESPACE), "lb", None).await.unwrap();
        (pods.iter().map(|pod| node_of(pod).into()).collect(), begun.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_counts_that_a_restarted_kubelet_has_yet_to_probe() {
        assert_eq!(serving_nodes("running", Duration::from_secs(3)).await.0, ["a", "b"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_that_stays_at_its_start_is_left_out_and_a_crashed_one_delays_nothing() {
        assert_eq!(serving_nodes("running", Duration::MAX).await, (vec!["a".into()], KUBELET_START));
        assert_eq!(serving_nodes("waiting", Duration::MAX).await, (vec!["a".into()], Duration::ZERO));
    }
}
