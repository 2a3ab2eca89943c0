//! Mirrors the ledger for one pod: its KuryrPort, finalizers, annotations and Events. No pod waits for any of this.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::{Patch, PatchParams, PostParams},
};
use kuryr_config::Config;
use kuryr_proto::{ObjectName, Pod, pod::Life};
use kuryr_records::{
    KuryrPort, Ledger, POD_FINALIZER,
    annotations::{ATTACHMENT_STATUS, FLOATING_IP_ADDRESS},
    kuryr_port,
    ledger::Port,
    vif,
};
use kuryr_runtime::{
    controller::{Context, Controller, Outcome},
    k8s::{
        events::{Events, Subject},
        failed, finalizers, or_gone, status,
    },
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    index::{Index, NodeEntry, PodName, Shared},
    live::{API_DEADLINE, live_pod, now},
};

/// The mirror waits for its pod to start, which saves a write and leaves the API server to kubelet. While so many
/// of its node's pods are starting, it waits for them too.
const BURST: usize = 3;
const PARALLEL_WRITES: usize = 32;
/// How long a write is given to show in the index, before the next step is chosen.
const ECHO: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// For the pod to start, but no longer than this.
    Wait(Timestamp),
    /// Adds the pod's finalizer, or removes it.
    Finalizer { uid: String, present: bool },
    /// Makes the KuryrPort.
    Create { port: String, active: bool },
    /// Shows the ports as active.
    Update { uid: String },
    /// A value of `None` removes the annotation.
    Annotate { uid: String, values: BTreeMap<&'static str, Option<String>> },
    /// With `unless_alive`, the index lacks that pod, and a live read must agree.
    Remove { uid: String, unless_alive: Option<String> },
}

fn is_cordoned(entry: &NodeEntry) -> bool {
    entry.node.as_ref().is_some_and(|node| node.cordoned)
}

fn next_step(index: &Index, key: &ObjectName, now: Timestamp) -> Option<Step> {
    let (pod, record) = (index.pod(key), index.record(key));
    if let Some(record) = record.filter(|record| pod.is_none_or(|pod| !record.pod_uid.is(&pod.uid))) {
        return Some(Step::Remove {
            uid: record.uid.to_string(),
            unless_alive: Some(record.pod_uid.to_string()),
        });
    }
    let pod = pod?;
    let node = index.node(&pod.node);
    let remove = record.map(|record| Step::Remove { uid: record.uid.to_string(), unless_alive: None });
    let ports = node.held_by(pod);
    let Some((ledger, port)) = node.ledger().zip(ports.first()) else {
        // A live pod's record stays: it may be all that leads back to its port.
        let released = pod.life() == Life::Finished && (node.stored.is_none() || node.ledger().is_some());
        let finalizer = pod.has_finalizer.then(|| Step::Finalizer { uid: pod.uid.clone(), present: false });
        return remove.or(finalizer).filter(|_| released);
    };
    if pod.life() != Life::Live {
        return None;
    }
    // kubelet reports an address only after ADD, and ADD returns only when the port works.
    let started = port.addresses.iter().any(|address| pod.addresses.contains(&address.ip.to_string()));
    let latest = port.since + index.config.kubernetes.kuryrport_delay;
    if !started && now < latest {
        return Some(Step::Wait(latest));
    }
    let is_starting = |other: &Pod| other.life() == Life::Live && other.addresses.is_empty();
    if record.is_none() && now < latest && node.pods().filter(|it| is_starting(it)).count() >= BURST {
        return Some(Step::Wait(now + ECHO));
    }
    // kubelet could not replace a mirror pod that a finalizer held, and a drain may leave no replica to take it off.
    if !pod.has_finalizer && !pod.is_static() && !is_cordoned(node) {
        return Some(Step::Finalizer { uid: pod.uid.clone(), present: true });
    }
    let active = started || port.active;
    match record {
        None if index.namespace(&key.namespace).object.as_ref().is_some_and(|it| it.deleting) => None,
        None => Some(Step::Create { port: port.id.clone(), active }),
        Some(record) if record.deleting || !record.names(port) => remove,
        Some(record) if active && !record.active => Some(Step::Update { uid: record.uid.to_string() }),
        Some(_) => {
            let floating = port.floating.and_then(|floating| floating.attached).map(|ip| ip.to_string());
            let mut values = BTreeMap::from([(FLOATING_IP_ADDRESS, floating)]);
            // With no extra interface of ours, the status is some other plugin's to write.
            // Multus lists ours too, under the names that it has given them.
            let status = pod.annotations.get(ATTACHMENT_STATUS);
            let is_listed = |port: &&Port| status.is_some_and(|text| text.contains(&port.mac));
            if ports.len() > 1 && started && !ports.iter().all(is_listed) {
                values.insert(ATTACHMENT_STATUS, Some(network_status(ledger, &ports)));
            }
            values.retain(|key, value| pod.annotations.get(*key) != value.as_ref());
            (!values.is_empty()).then(|| Step::Annotate { uid: pod.uid.clone(), values })
        }
    }
}

/// As the Network Plumbing Working Group's standard has it.
fn network_status(ledger: &Ledger, ports: &[&Port]) -> String {
    let entry = |port: &&Port| {
        let main = port.interface().is_empty();
        let nameservers: Vec<_> = ledger.addresses(port).flat_map(|(_, subnet)| &subnet.dns).collect();
        json!({
            "name": port.holder.as_ref().filter(|_| !main).map_or("kuryr", |holder| &holder.attachment),
            "interface": if main { vif::MAIN } else { port.interface() },
            "ips": Vec::from_iter(port.addresses.iter().map(|address| address.ip)),
            "mac": port.mac,
            "default": main,
            "dns": if nameservers.is_empty() { json!({}) } else { json!({"nameservers": nameservers}) },
        })
    };
    Value::from_iter(ports.iter().map(entry)).to_string()
}

pub struct PodController {
    pub config: Arc<Config>,
    pub index: Shared,
    pub client: kube::Client,
    pub events: Events,
}

fn node_of<'a>(index: &'a Index, key: &ObjectName) -> &'a str {
    index.pod(key).map(|pod| &*pod.node).or(index.record(key).map(|record| &*record.node)).unwrap_or("")
}

impl Controller for PodController {
    const NAME: &str = "pod";
    const DEADLINE: Duration = API_DEADLINE;
    type Key = PodName;
    /// The last write, and until when it is not repeated. Its own event queues the pod again, but so can an earlier one.
    type State = Option<(Step, Instant)>;
    type Message = ();

    fn shard_key(&self, key: &PodName) -> Option<String> {
        Some(node_of(&self.index.lock(), key).to_owned())
    }

    fn keys(&self) -> Vec<PodName> {
        self.index.lock().pod_names()
    }

    async fn reconcile(&self, last: &mut Self::State, Context { key, .. }: &Context<Self>) -> Outcome {
        self.explain(key);
        let step = {
            let index = self.index.lock();
            next_step(&index, key, now()).map(|step| (step, index.node(node_of(&index, key)).clone()))
        };
        let (step, due) = match (step, last.take()) {
            (None, _) => return Ok(None),
            (Some((Step::Wait(until), _)), _) => {
                return Ok(Some(until.duration_since(now()).try_into().unwrap_or_default()));
            }
            (Some((step, _)), Some((done, due))) if step == done && Instant::now() < due => (step, due),
            (Some((step, node)), _) => {
                // Nearly all reconciles end before this, and each would have to move its future about.
                Box::pin(self.carry_out(key, &step, node)).await?;
                (step, Instant::now() + ECHO)
            }
        };
        *last = Some((step, due));
        Ok(Some(due - Instant::now()))
    }
}

impl PodController {
    /// For a replica that stops. A drain waits until its pods are gone, and there may be no node for a successor.
    /// The ledger frees their ports without finalizers too.
    pub async fn let_drains_end(&self) {
        let held = {
            let index = self.index.lock();
            let pods = index.nodes().filter(|(_, it)| is_cordoned(it)).flat_map(|(_, it)| it.pods());
            BTreeMap::from_iter(
                pods.filter(|pod| pod.has_finalizer).map(|pod| (pod.object_name(), pod.uid.clone())),
            )
        };
        let release = async |(key, uid): (ObjectName, String)| {
            let pods = Api::<core::Pod>::namespaced(self.client.clone(), &key.namespace);
            if let Err(error) = finalizers::set(&pods, &key.name, &uid, POD_FINALIZER, false).await {
                tracing::warn!("pod {key}: {error:#}");
            }
        };
        stream::iter(held).for_each_concurrent(PARALLEL_WRITES, release).await;
    }

    /// Says what of its choices a pod does not get.
    fn explain(&self, key: &ObjectName) {
        let index = self.index.lock();
        let Some(pod) = index.pod(key).filter(|pod| pod.life() == Life::Live) else { return };
        let node = index.node(&pod.node);
        let Some(desired) = node.desired_of(pod) else { return };
        let ports = node.held_by(pod);
        for (reason, why) in &desired.notes {
            self.events.warning(Subject::pod(pod), reason.event(), why.clone());
        }
        if !ports.is_empty() && desired.differs_from(&ports) {
            let message =
                "a pod keeps its networks, addresses and interfaces; replace it to get those now asked for";
            self.events.warning(Subject::pod(pod), "KuryrChangeNotApplied", message.into());
        }
    }

    /// The pod, and the `vifs` of its KuryrPort.
    fn vifs(&self, key: &ObjectName, node: Arc<NodeEntry>, active: bool) -> Result<(Pod, Value)> {
        let (pod, ledger) = node.pod(key).zip(node.ledger()).context("it holds no port")?;
        let places = vif::Places {
            bridge: self.config.neutron_defaults.bridge(),
            vhost_sockets: &self.config.vhostuser.mount_point,
        };
        Ok((Pod::clone(pod), vif::vifs(ledger, &node.held_by(pod), active, places)))
    }

    /// `node` is as it was when the step was chosen.
    async fn carry_out(&self, key: &ObjectName, step: &Step, node: Arc<NodeEntry>) -> Result<()> {
        let pods = Api::<core::Pod>::namespaced(self.client.clone(), &key.namespace);
        let records = Api::<KuryrPort>::namespaced(self.client.clone(), &key.namespace);
        let params = PatchParams::default();
        match step {
            Step::Wait(_) => Ok(()),
            Step::Finalizer { uid, present } => {
                finalizers::set(&pods, &key.name, uid, POD_FINALIZER, *present).await
            }
            Step::Create { port, active } => {
                let (pod, vifs) = self.vifs(key, node, *active)?;
                match records.create(&PostParams::default(), &KuryrPort::of(&pod, vifs)).await {
                    Ok(_) => {
                        let message = format!("the pod has the Neutron port {port}");
                        self.events.normal(Subject::pod(&pod), "KuryrPortUpdatedWithVIFs", message);
                        Ok(())
                    }
                    Err(error) if status(&error) == Some(409) => Ok(()),
                    Err(error) => Err(failed("create its KuryrPort")(error)),
                }
            }
            Step::Update { uid } => {
                let (_, vifs) = self.vifs(key, node, true)?;
                let patch = Patch::Merge(json!({"metadata": {"uid": uid}, "status": {"vifs": vifs}}));
                or_gone(records.patch_metadata(&key.name, &params, &patch).await)
                    .map_err(failed("update its KuryrPort"))
            }
            Step::Annotate { uid, values } => {
                let patch = Patch::Merge(json!({"metadata": {"uid": uid, "annotations": values}}));
                or_gone(pods.patch_status(&key.name, &params, &patch).await).map_err(failed("annotate it"))
            }
            Step::Remove { uid, unless_alive } => {
                if let Some(pod_uid) = unless_alive {
                    let live = live_pod(&self.client, &key.namespace, &key.name).await?;
                    if live.is_some_and(|pod| pod.uid == *pod_uid) {
                        return Ok(());
                    }
                }
                finalizers::remove_record(&records, &key.name, uid, kuryr_port::FINALIZER).await
            }
        }
    }
}
