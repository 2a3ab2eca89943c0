//! Namespaces' networks: which KuryrNetworks there must be, and each one's life.

mod build;
mod growth;
mod routers;
mod sweep;
mod teardown;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use kuryr_cloud::Priority;
use kuryr_proto::{self as proto, Kind, Namespace, ObjectName, kuryr_network::Usage, object::Body};
use kuryr_records::{
    KuryrNetwork,
    network::{FINALIZER, Spec},
};
use kuryr_runtime::{
    controller::queue::{Outcome, Queue},
    k8s::{events::Subject, failed, finalizers, status},
};
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    Ipam,
    allotment::Scope,
    view::Asker,
    wants::{Stall, guard::Guard},
};

/// Gathers the changes of a burst into one write of the counts, and keeps that write off a pod's path.
const COUNT_DELAY: Duration = Duration::from_secs(2);
const SECOND_LOOK: Duration = Duration::from_secs(2);

pub struct Networks {
    pub namespaces: Arc<Queue<String>>,
    pub records: Arc<Queue<ObjectName>>,
    /// Those that seem complete, and must be compared with Neutron all the same.
    doubted: Mutex<HashSet<ObjectName>>,
    miscounted_since: Mutex<HashMap<ObjectName, Instant>>,
    /// Neutron answers parallel allocations from a pool with conflicts.
    allocating: tokio::sync::Mutex<()>,
    /// So that a project's namespaces do not each make it a router.
    routing: tokio::sync::Mutex<()>,
}

impl Networks {
    pub fn new(registry: &mut Registry) -> Self {
        Self {
            namespaces: Queue::new("namespace", registry),
            records: Queue::new("network", registry),
            doubted: Mutex::default(),
            miscounted_since: Mutex::default(),
            allocating: Default::default(),
            routing: Default::default(),
        }
    }
}

/// Taking turns only saves retries and twins, so one call that hangs must not hold up other namespaces.
async fn take_turn(turn: &tokio::sync::Mutex<()>) -> Option<tokio::sync::MutexGuard<'_, ()>> {
    tokio::time::timeout(Duration::from_secs(10), turn.lock()).await.ok()
}

/// The name of a network and its subnets in Neutron. That of a namespace's first is the original's.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkName {
    pub namespace_uid: String,
    pub record: ObjectName,
}

impl NetworkName {
    /// With a UID and a namespace, this fits Neutron's 255 characters.
    const LONGEST_RECORD_NAME: usize = 150;

    pub fn parse(name: &str) -> Option<Self> {
        let (uid, rest) = name.split_once('/').filter(|(uid, _)| uid.len() == 36)?;
        let (namespace, record) = rest.split_once('/').unwrap_or((rest, rest));
        Some(Self { namespace_uid: uid.to_owned(), record: ObjectName::new(namespace, record) })
    }
}

impl std::fmt::Display for NetworkName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.record.name == self.record.namespace {
            true => write!(f, "{}/{}", self.namespace_uid, self.record.name),
            false => write!(f, "{}/{}", self.namespace_uid, self.record),
        }
    }
}

/// What holds a KuryrNetwork up, with the reason of its Event.
struct Hitch {
    reason: &'static str,
    error: anyhow::Error,
}

fn hitch<E: Into<anyhow::Error>>(reason: &'static str) -> impl Fn(E) -> Hitch {
    move |error| Hitch { reason, error: error.into() }
}

impl From<anyhow::Error> for Hitch {
    fn from(error: anyhow::Error) -> Self {
        Self { reason: "CreateNetworkFailed", error }
    }
}

impl Ipam {
    fn network_api(&self, namespace: &str) -> Api<KuryrNetwork> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Adds the KuryrNetwork that a namespace lacks.
    pub(crate) async fn reconcile_namespace(self: Arc<Self>, name: String) -> Outcome {
        let (wanted, labels, project) = {
            let view = self.view.lock();
            let guard = Guard::new(&view, &name);
            let project = guard.project(self.config.kubernetes.namespace_project_driver).ok();
            (growth::next_network(&view, &name), guard.namespace.map(|it| it.labels.clone()), project)
        };
        let Some(wanted) = wanted.filter(|_| self.shards.tenure(&name).is_some()) else { return Ok(None) };
        let spec =
            Spec { ns_name: Some(name.clone()), project_id: project, ns_labels: labels, ..Spec::default() };
        let mut record = KuryrNetwork::new(&wanted, spec);
        record.finalizers_mut().push(FINALIZER.to_owned());
        match self.network_api(&name).create(&PostParams::default(), &record).await {
            Ok(record) => drop(self.take_network(record)),
            // It is there already, or the namespace is being deleted. The view may never show either.
            Err(error) if matches!(status(&error), Some(409 | 404)) => return Ok(Some(SECOND_LOOK)),
            Err(error) => return Err(failed("create its KuryrNetwork")(error)),
        }
        Ok(None)
    }

    pub(crate) async fn reconcile_network(self: Arc<Self>, key: ObjectName) -> Outcome {
        let (namespace, record) = {
            let view = self.view.lock();
            let of_namespace = view.namespace(&key.namespace);
            (of_namespace.object.clone(), of_namespace.networks.get(&key.name).cloned())
        };
        let doubted = self.networks.doubted.lock().remove(&key);
        let (Some(namespace), Some(mut record), Some(_)) =
            (namespace, record, self.shards.tenure(&key.namespace))
        else {
            self.networks.miscounted_since.lock().remove(&key);
            return Ok(None);
        };
        let name = NetworkName { namespace_uid: namespace.uid.clone(), record: key.clone() };
        let outcome = if record.deleting {
            self.release_network(&name, &record).await
        } else if !record.existing_subnets.is_empty() {
            self.check_existing(&key, &mut record).await
        } else if doubted || !self.seems_built(&namespace, &record).await {
            self.build_network(&name, &mut record).await.map(|()| None)
        } else {
            Ok(None)
        };
        match outcome {
            Ok(None) if !record.deleting && !record.subnets.is_empty() => {
                self.count_addresses(&key, &mut record).await
            }
            Ok(wait) => Ok(wait),
            Err(Hitch { reason, error }) => {
                self.networks.doubted.lock().insert(key);
                let problem = format!("{error:#}");
                let subject = match namespace.deleting {
                    true => Subject::namespace(&namespace.name, &namespace.uid),
                    false => Subject::network(&record),
                };
                self.events.warning(subject, reason, problem.clone());
                // A write queues the record at once, so one for each failure would defeat the backoff.
                if record.problem.is_empty() {
                    self.write_status(&mut record, json!({"problem": problem})).await?;
                }
                Err(error)
            }
        }
    }

    /// The status is its users' to edit, so its subnets must prove to be the namespace's.
    async fn seems_built(&self, namespace: &Namespace, record: &proto::KuryrNetwork) -> bool {
        let mut built = record.has_finalizer && !record.router_id.is_empty() && record.problem.is_empty();
        built &= record.subnets.len() >= self.config.namespace_subnet.pools.len();
        for id in &record.subnets {
            let listed = self.view.lock().listed_subnet(id).cloned();
            let subnet = match listed {
                None if built => self.ports.subnet(id, Priority::Background).await.ok(),
                listed => listed,
            };
            built &= subnet.is_some_and(|subnet| subnet.namespace == namespace.uid);
        }
        built
    }

    async fn check_existing(
        &self,
        key: &ObjectName,
        record: &mut proto::KuryrNetwork,
    ) -> Result<Option<Duration>, Hitch> {
        let mut checked = Err(Stall::Pending);
        self.change_view(|view, touched| {
            let mut guard = Guard::new(view, &key.namespace);
            checked = guard
                .subnets(&record.existing_subnets)
                .map(|all| all.into_iter().cloned().collect::<Vec<_>>());
            let asked = guard.asked;
            view.set_asked(Asker::Network(key.clone()), asked, touched);
        });
        match checked {
            Err(Stall::Pending) => return Ok(Some(COUNT_DELAY)),
            Err(Stall::Refused(reason, why)) => {
                self.events.warning(Subject::network(record), reason.event(), why.clone());
                if record.problem != why || !record.subnets.is_empty() {
                    self.write_status(record, with_problem(addressing("", &[]), Some(why))).await?;
                }
            }
            Ok(_) if !record.has_finalizer => self.add_finalizer(record).await?,
            Ok(subnets) if record.subnets != record.existing_subnets || !record.problem.is_empty() => {
                for subnet in &subnets {
                    self.read_room(&Scope::Subnet(subnet.id.clone()))
                        .await
                        .map_err(|error| anyhow!(error))?;
                }
                let status = addressing(&subnets[0].network_id, &subnets);
                self.write_status(record, with_problem(status, None)).await?;
            }
            Ok(_) => {}
        }
        Ok(None)
    }

    async fn count_addresses(&self, key: &ObjectName, record: &mut proto::KuryrNetwork) -> Outcome {
        let mut counts = Vec::new();
        for id in &record.subnets {
            let size = self.ports.subnet(id, Priority::Background).await?.size;
            let free = self.view.lock().usage(id).free(size);
            counts.push(Usage { used: size - free, free });
        }
        let usage = counts.into_iter().min_by_key(|usage| usage.free);
        let since = self.networks.miscounted_since.lock().remove(key).unwrap_or_else(Instant::now);
        let left = COUNT_DELAY.saturating_sub(since.elapsed());
        match usage.filter(|_| usage != record.usage) {
            Some(_) if !left.is_zero() => {
                self.networks.miscounted_since.lock().insert(key.clone(), since);
                return Ok(Some(left));
            }
            Some(Usage { used, free }) => {
                self.write_status(record, json!({"used": used, "free": free})).await?
            }
            None => {}
        }
        Ok(None)
    }

    async fn write_status(&self, record: &mut proto::KuryrNetwork, status: Value) -> Result<()> {
        self.patch_status(record, json!({"uid": record.uid}), status).await
    }

    /// False if another replica has named subnets meanwhile, on which pods may run by now. Ours are then twins.
    async fn write_addressing(&self, record: &mut proto::KuryrNetwork, status: Value) -> Result<bool> {
        let live = self.network_api(&record.namespace).get(&record.name).await.map_err(failed("read it"))?;
        let live = self.take_network(live);
        if (&live.uid, &live.subnets) != (&record.uid, &record.subnets) {
            self.networks.doubted.lock().insert(ObjectName::new(&record.namespace, &record.name));
            *record = live;
            return Ok(false);
        }
        let metadata = json!({"resourceVersion": live.resource_version.to_string()});
        self.patch_status(record, metadata, status).await.map(|()| true)
    }

    async fn patch_status(
        &self,
        record: &mut proto::KuryrNetwork,
        metadata: Value,
        status: Value,
    ) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
        let written =
            self.network_api(&record.namespace).patch(&record.name, &PatchParams::default(), &patch).await;
        *record = self.take_network(written.map_err(failed("write its status"))?);
        Ok(())
    }

    /// By a live read.
    async fn is_namespace(&self, name: &str, uid: &str) -> Result<bool> {
        let namespace = Api::<core::Namespace>::all(self.client.clone()).get_metadata_opt(name).await;
        Ok(namespace.map_err(failed("read the namespace"))?.and_then(|it| it.uid()).as_deref() == Some(uid))
    }

    async fn add_finalizer(&self, record: &proto::KuryrNetwork) -> Result<()> {
        finalizers::add_to_record(&self.network_api(&record.namespace), &record.name, &record.uid, FINALIZER)
            .await
    }

    /// Pods need not wait for the watcher to echo what we wrote.
    fn take_network(&self, written: KuryrNetwork) -> proto::KuryrNetwork {
        let record = proto::KuryrNetwork::from(written);
        self.versions.advance(Kind::KuryrNetwork, record.resource_version);
        self.change_view(|view, touched| {
            // If the view has none, its removal may have been seen already.
            if view.namespace(&record.namespace).networks.contains_key(&record.name) {
                view.upsert(Body::KuryrNetwork(record.clone()), touched);
            }
        });
        record
    }
}

/// The part of a status that names the subnets. What is missing is removed.
fn addressing(network_id: &str, subnets: &[kuryr_records::ledger::Subnet]) -> Value {
    let (first, second) = (subnets.first(), subnets.get(1));
    json!({
        "netId": first.map(|_| network_id),
        "subnetId": first.map(|subnet| &subnet.id),
        "subnetCIDR": first.map(|subnet| subnet.cidr),
        "secondSubnetId": second.map(|subnet| &subnet.id),
        "secondSubnetCIDR": second.map(|subnet| subnet.cidr),
    })
}

fn with_problem(mut status: Value, problem: Option<String>) -> Value {
    status["problem"] = json!(problem);
    status
}
