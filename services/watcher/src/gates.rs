//! Opens the readiness gates that have waited too long. lb cannot: it may be what they wait for.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use kube::Client;
use kuryr_proto::{
    Kind, Object, ObjectName, Pod,
    object::Body,
    pod::{Gate, Life},
};
use kuryr_runtime::k8s::{
    events::{Events, Subject},
    gate,
};
use parking_lot::Mutex;
use prost::Message;
use tokio::time::{Instant, sleep};

use crate::hub::{Filter, Hub};

/// The hub merges what happens to a pod between two looks.
const PAUSE: Duration = Duration::from_secs(1);

/// The pods that only the gate keeps unready, and since when.
#[derive(Default)]
struct Waiting(HashMap<ObjectName, (Pod, Instant)>);

impl Waiting {
    fn set(&mut self, pod: Pod) {
        let name = pod.object_name();
        let known = self.0.remove(&name).filter(|(known, _)| known.uid == pod.uid);
        if pod.gate() == Gate::Awaited && pod.life() == Life::Live {
            self.0.insert(name, (pod, known.map_or_else(Instant::now, |(_, since)| since)));
        }
    }

    fn overdue(&self, limit: Duration) -> Vec<Pod> {
        self.0.values().filter(|(_, since)| since.elapsed() >= limit).map(|(pod, _)| pod.clone()).collect()
    }
}

/// With no `timeout` gates are off, and those that pods still have open at once.
pub async fn open_overdue(
    hub: Arc<Mutex<Hub>>,
    client: Client,
    events: Events,
    timeout: Option<Duration>,
) -> Result<()> {
    let id = hub.lock().subscribe(Filter { kinds: vec![Kind::Pod], node: String::new() }, Arc::default());
    let mut waiting = Waiting::default();
    loop {
        let Some(message) = hub.lock().take(&id) else {
            for pod in waiting.overdue(timeout.unwrap_or_default()) {
                if let Err(error) = gate::open(&client, &pod.object_name(), &pod.uid, "Timeout").await {
                    tracing::warn!("{error:#}");
                    continue;
                }
                waiting.0.remove(&pod.object_name());
                if let Some(timeout) = timeout {
                    let message = format!(
                        "the pod counts as ready after {timeout:?}, though a load balancer may lack it: lb or \
                         Octavia is down or slow, and clients of a floating IP may lose requests"
                    );
                    events.warning(Subject::pod(&pod), "KuryrReadinessGateTimeout", message);
                }
            }
            sleep(PAUSE).await;
            continue;
        };
        for removal in message.removals {
            waiting.0.remove(&ObjectName::new(&removal.namespace, &removal.name));
        }
        for bytes in message.upserts {
            if let Some(Body::Pod(pod)) = Object::decode(&*bytes)?.body {
                waiting.set(pod);
            }
        }
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_runs_while_only_the_gate_keeps_the_same_pod_unready() {
        let limit = Duration::from_secs(1);
        let pod = |uid: &str, gate: Gate, life: Life| Pod {
            uid: uid.into(),
            gate: gate.into(),
            life: life.into(),
            ..Pod::default()
        };
        for (then, is_overdue) in [
            (pod("a", Gate::Awaited, Life::Live), true),
            (pod("namesake", Gate::Awaited, Life::Live), false),
            (pod("a", Gate::Closed, Life::Live), false),
            (pod("a", Gate::Open, Life::Live), false),
            (pod("a", Gate::Awaited, Life::Terminating), false),
        ] {
            let first = pod("a", Gate::Awaited, Life::Live);
            let mut waiting = Waiting([(first.object_name(), (first, Instant::now() - limit))].into());
            waiting.set(then.clone());
            assert_eq!(waiting.overdue(limit).len(), usize::from(is_overdue), "{then:?}");
        }
    }
}
