//! Kubernetes Events. Sending never blocks or fails the work that it reports on.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{Api, Client, api::PostParams};
use kuryr_proto::{KuryrNetwork, NetworkPolicy, Node, Pod};
use tokio::{sync::mpsc, time::Instant};

use crate::{Service, k8s::describe};

/// An object gets one Event for a cause in this time, however often it recurs.
const REPEAT: Duration = Duration::from_secs(120);
/// A wait for the cloud that passes this gets the Event [`WAITING`].
pub const LONG_WAIT: Duration = Duration::from_secs(30);
pub const WAITING: &str = "KuryrWaitingForCloud";
const BACKLOG: usize = 1024;
const MESSAGE_CHARS: usize = 1000;

/// What an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    kind: &'static str,
    namespace: Option<String>,
    name: String,
    uid: String,
}

impl Subject {
    /// `namespace` is empty for a kind that has none.
    pub fn new(kind: &'static str, namespace: &str, name: &str, uid: &str) -> Self {
        let namespace = (!namespace.is_empty()).then(|| namespace.to_owned());
        Self { kind, namespace, name: name.to_owned(), uid: uid.to_owned() }
    }

    pub fn pod(pod: &Pod) -> Self {
        Self::new("Pod", &pod.namespace, &pod.name, &pod.uid)
    }

    pub fn service(service: &kuryr_proto::Service) -> Self {
        Self::new("Service", &service.namespace, &service.name, &service.uid)
    }

    pub fn node(node: &Node) -> Self {
        Self::new("Node", "", &node.name, &node.uid)
    }

    /// A namespace that is being deleted takes no Events, but those about it go to `default`.
    pub fn namespace(name: &str, uid: &str) -> Self {
        Self::new("Namespace", "", name, uid)
    }

    pub fn network(record: &KuryrNetwork) -> Self {
        Self::new("KuryrNetwork", &record.namespace, &record.name, &record.uid)
    }

    pub fn policy(policy: &NetworkPolicy) -> Self {
        Self::new("NetworkPolicy", &policy.namespace, &policy.name, &policy.uid)
    }

    fn api_version(&self) -> &'static str {
        match self.kind {
            "KuryrNetwork" | "KuryrIdentity" => "openstack.org/v1",
            "ClusterNetworkPolicy" => "policy.networking.k8s.io/v1alpha2",
            "NetworkPolicy" | "Ingress" => "networking.k8s.io/v1",
            "Route" => "route.openshift.io/v1",
            _ => "v1",
        }
    }
}

struct Report {
    subject: Subject,
    level: &'static str,
    reason: &'static str,
    message: String,
}

#[derive(Clone)]
pub struct Events(mpsc::Sender<Report>);

impl Events {
    /// If not `enabled`, Events are dropped.
    pub fn start(service: &mut Service, client: Client, component: &'static str, enabled: bool) -> Self {
        let (sender, reports) = mpsc::channel(BACKLOG);
        if enabled {
            service.spawn(deliver(client, component, reports));
        }
        Self(sender)
    }

    #[cfg(test)]
    pub fn none() -> Self {
        Self(mpsc::channel(1).0)
    }

    /// Does work that calls the cloud, and tells the subject if that takes long.
    pub async fn awaiting<T>(
        &self,
        subject: Option<Subject>,
        what: &str,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = Box::pin(work);
        if let Ok(done) = tokio::time::timeout(LONG_WAIT, &mut work).await {
            return done;
        }
        let message = format!("the cloud has taken over {LONG_WAIT:?} for {what}, and Kuryr goes on waiting");
        subject.into_iter().for_each(|it| self.warning(it, WAITING, message.clone()));
        work.await
    }

    pub fn normal(&self, subject: Subject, reason: &'static str, message: String) {
        let _ = self.0.try_send(Report { subject, level: "Normal", reason, message });
    }

    pub fn warning(&self, subject: Subject, reason: &'static str, message: String) {
        let _ = self.0.try_send(Report { subject, level: "Warning", reason, message });
    }
}

async fn deliver(client: Client, component: &str, mut reports: mpsc::Receiver<Report>) -> anyhow::Result<()> {
    let mut sent = HashMap::<_, Instant>::new();
    while let Some(Report { subject, level, reason, message }) = reports.recv().await {
        if sent.len() == sent.capacity() {
            sent.retain(|_, at| at.elapsed() < REPEAT);
        }
        // Request IDs and the like differ each time, and make it no other cause.
        let gist: String =
            message.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect();
        let key = (subject.clone(), reason, gist);
        if sent.get(&key).is_some_and(|at| at.elapsed() < REPEAT) {
            continue;
        }
        let api = Api::<Event>::namespaced(client.clone(), subject.namespace.as_deref().unwrap_or("default"));
        let now = crate::process::clock::now();
        let prefix: String = subject.name.chars().take(200).collect();
        let name = format!("{}.{:x}", prefix.trim_end_matches(['.', '-']), now.as_nanosecond());
        let event = Event {
            metadata: ObjectMeta { name: Some(name), ..Default::default() },
            involved_object: ObjectReference {
                api_version: Some(subject.api_version().into()),
                kind: Some(subject.kind.into()),
                namespace: subject.namespace,
                name: Some(subject.name),
                uid: Some(subject.uid),
                ..Default::default()
            },
            type_: Some(level.into()),
            reason: Some(reason.into()),
            message: Some(message.chars().take(MESSAGE_CHARS).collect()),
            source: Some(EventSource { component: Some(component.into()), host: None }),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            ..Default::default()
        };
        match api.create(&PostParams::default(), &event).await {
            Ok(_) => drop(sent.insert(key, Instant::now())),
            // A namespace that is being deleted refuses Events; that is no fault.
            Err(error) => tracing::debug!("cannot send the Event {reason}: {}", describe(&error)),
        }
    }
    Ok(())
}
