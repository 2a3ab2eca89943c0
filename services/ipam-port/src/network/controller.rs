//! Reconciles one KuryrNetwork.

mod build;
mod routers;
mod spares;
mod sweep;
mod teardown;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Error, Result};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kuryr_cloud::Priority;
use kuryr_config::Config;
use kuryr_proto::{KuryrNetwork, ObjectName, kuryr_network::Usage};
use kuryr_records::network::{FINALIZER, SPARE_UID};
use kuryr_runtime::{
    controller::{Context, Controller, Handle, Outcome},
    k8s::{
        events::{Events, Subject},
        finalizers,
    },
    stream::store::{Edit, RecordStore},
};
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::Instant};

use self::build::Built;
use crate::{
    desired::{Stall, tenant::Tenant},
    index::{Requester, Shared},
    live::CLOUD_DEADLINE,
    model::network_name::{NetworkName, spare_names},
    neutron::Client,
    node::controller::NodeController,
    pool::{refresh::PoolBudget, tally::Scope},
};

/// Gathers the changes of a burst into one write of the counts, and keeps that write off a pod's path.
const COUNT_DELAY: Duration = Duration::from_secs(2);
/// After a spare is taken, the calls that no pod needs leave Neutron and the API server to the first one's start.
const HEAD_START: Duration = Duration::from_secs(2);
const SECOND_TRY: Duration = Duration::from_millis(100);

pub struct NetworkController {
    pub config: Arc<Config>,
    pub index: Shared,
    pub client: kube::Client,
    pub records: Arc<RecordStore<KuryrNetwork>>,
    pub neutron: Arc<Client>,
    pub budget: Arc<PoolBudget>,
    pub nodes: Handle<NodeController>,
    pub events: Events,
    /// Neutron answers parallel allocations from a pool with conflicts.
    pub allocating: Mutex<()>,
    /// So that a project's namespaces do not each make it a router.
    pub routing: Mutex<()>,
}

#[derive(Default, PartialEq)]
pub struct State {
    /// It must be compared with Neutron, even if it seems complete.
    is_doubted: bool,
    /// But not before this.
    rests_until: Option<Instant>,
    taken_since: Option<Instant>,
    miscounted_since: Option<Instant>,
}

/// Taking turns only saves retries and twins, so one call that hangs must not hold up other namespaces.
async fn take_turn(turn: &Mutex<()>) -> Option<tokio::sync::MutexGuard<'_, ()>> {
    tokio::time::timeout(Duration::from_secs(10), turn.lock()).await.ok()
}

/// What holds a KuryrNetwork up, with the reason of its Event.
struct Problem {
    reason: &'static str,
    error: Error,
}

fn problem_of<E: Into<Error>>(reason: &'static str) -> impl Fn(E) -> Problem {
    move |error| Problem { reason, error: error.into() }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self { reason: "CreateNetworkFailed", error }
    }
}

impl Controller for NetworkController {
    const NAME: &str = "network";
    const DEADLINE: Duration = CLOUD_DEADLINE;
    type Key = ObjectName;
    type State = State;
    /// From the sweep: Neutron differs from the record.
    type Message = ();

    fn shard_key(&self, key: &ObjectName) -> Option<String> {
        Some(key.namespace.clone())
    }

    fn keys(&self) -> Vec<ObjectName> {
        self.index.lock().networks().map(key_of).collect()
    }

    fn receive(state: &mut State, (): ()) {
        state.is_doubted = true;
    }

    async fn reconcile(&self, state: &mut State, Context { key, .. }: &Context<Self>) -> Outcome {
        let (namespace, record) = {
            let index = self.index.lock();
            let of_namespace = index.namespace(&key.namespace);
            (of_namespace.object.clone(), of_namespace.networks.get(&key.name).map(|it| (**it).clone()))
        };
        let State { is_doubted, rests_until, taken_since, miscounted_since } = std::mem::take(state);
        let (Some(namespace), Some(mut record)) = (namespace, record) else { return Ok(None) };
        let name = NetworkName::of(&record, &namespace.uid);
        let outcome = if record.deleting {
            self.release_network(&name, &record).await
        } else if !self.config.kubernetes.namespace_subnets
            || (name.is_spare() && !spare_names(&self.config).contains(&key.name))
        {
            return Ok(None);
        } else if name.is_spare() && !record.taken_by.is_empty() {
            let since = *state.taken_since.insert(taken_since.unwrap_or_else(Instant::now));
            return self.await_handover(&name, &record, since).await;
        } else if !record.existing_subnets.is_empty() {
            self.check_existing(&mut record).await
        } else if let Some(until) = rests_until.filter(|until| *until > Instant::now()) {
            (state.is_doubted, state.rests_until) = (true, rests_until);
            Ok(Some(until - Instant::now()))
        } else if is_doubted || !self.seems_built(&name, &record).await {
            // Until it is built, also if this run is cut short.
            state.is_doubted = true;
            self.build_network(&name, &mut record).await.map(|built| match built {
                Built::Whole => {
                    state.is_doubted = false;
                    None
                }
                Built::FromSpare => {
                    state.rests_until = Some(Instant::now() + HEAD_START);
                    Some(HEAD_START)
                }
                Built::Overtaken => Some(SECOND_TRY),
            })
        } else {
            Ok(None)
        };
        match outcome {
            Ok(None) if !record.deleting && !record.subnets.is_empty() => {
                self.count_addresses(&mut record, miscounted_since, state).await
            }
            Ok(wait) => Ok(wait),
            Err(Problem { reason, error }) => {
                state.is_doubted = true;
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
}

impl NetworkController {
    fn network_api(&self, namespace: &str) -> Api<kuryr_records::KuryrNetwork> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The status is its users' to edit, so its subnets must prove to be the namespace's.
    async fn seems_built(&self, name: &NetworkName, record: &KuryrNetwork) -> bool {
        let mut built = record.has_finalizer && !record.router_id.is_empty() && record.problem.is_empty();
        built &= record.subnets.len() >= self.config.namespace_subnet.pools.len();
        for id in &record.subnets {
            let listed = self.index.lock().listed_subnet(id).cloned();
            let subnet = match listed.filter(|subnet| subnet.is_spare() == name.is_spare()) {
                None if built => self.neutron.subnet(id, Priority::Background).await.ok(),
                listed => listed,
            };
            built &= subnet.is_some_and(|subnet| subnet.namespace == name.namespace_uid);
        }
        built
    }

    async fn check_existing(&self, record: &mut KuryrNetwork) -> Result<Option<Duration>, Problem> {
        let mut checked = Err(Stall::Pending);
        self.index.change(|it| {
            it.change(|index, touched| {
                let mut tenant = Tenant::new(index.inputs(), &record.namespace);
                let subnets = tenant.subnets(&record.existing_subnets);
                checked = subnets.map(|all| all.into_iter().cloned().collect::<Vec<_>>());
                index.set_asked(Requester::Network(key_of(record)), tenant.asked, touched);
            })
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
                    self.budget.read_room(&Scope::Subnet(subnet.id.clone())).await.map_err(Error::from)?;
                }
                let status = addressing(&subnets[0].network_id, &subnets);
                self.write_status(record, with_problem(status, None)).await?;
            }
            Ok(_) => {}
        }
        Ok(None)
    }

    async fn count_addresses(
        &self,
        record: &mut KuryrNetwork,
        since: Option<Instant>,
        state: &mut State,
    ) -> Outcome {
        let mut counts = Vec::new();
        for id in &record.subnets {
            let size = self.neutron.subnet(id, Priority::Background).await?.size;
            let free = self.index.lock().usage(id).free(size);
            counts.push(Usage { used: size - free, free });
        }
        let usage = counts.into_iter().min_by_key(|usage| usage.free);
        let since = since.unwrap_or_else(Instant::now);
        let left = COUNT_DELAY.saturating_sub(since.elapsed());
        match usage.filter(|_| usage != record.usage) {
            Some(_) if !left.is_zero() => {
                state.miscounted_since = Some(since);
                return Ok(Some(left));
            }
            Some(Usage { used, free }) => {
                self.write_status(record, json!({"used": used, "free": free})).await?
            }
            None => {}
        }
        Ok(None)
    }

    async fn write_status(&self, record: &mut KuryrNetwork, status: Value) -> Result<()> {
        self.write(record, Edit::Amend(json!({"metadata": {"uid": record.uid}, "status": status}))).await
    }

    /// False if another replica has named subnets meanwhile, on which pods may run by now. Ours are then twins.
    async fn write_addressing(&self, record: &mut KuryrNetwork, status: Value) -> Result<bool> {
        let live = self.records.read(&key_of(record)).await?.context("it is gone")?;
        let before = std::mem::replace(record, (*live).clone());
        if (&live.uid, &live.subnets) != (&before.uid, &before.subnets) {
            return Ok(false);
        }
        self.write(record, Edit::Patch(json!({"status": status}))).await.map(|()| true)
    }

    async fn write(&self, record: &mut KuryrNetwork, edit: Edit<KuryrNetwork>) -> Result<()> {
        let written = self.records.write(&key_of(record), Some(record), edit).await?;
        written.into_iter().for_each(|written| record.clone_from(&written));
        Ok(())
    }

    /// By a live read.
    async fn is_namespace(&self, name: &str, uid: &str) -> Result<bool> {
        Ok(uid == SPARE_UID
            || finalizers::live_uid(Api::<core::Namespace>::all(self.client.clone()), name).await?.as_deref()
                == Some(uid))
    }

    async fn add_finalizer(&self, record: &KuryrNetwork) -> Result<()> {
        finalizers::add_to_record(&self.network_api(&record.namespace), &record.name, &record.uid, FINALIZER)
            .await
    }
}

fn key_of(record: &KuryrNetwork) -> ObjectName {
    ObjectName::new(&record.namespace, &record.name)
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
