//! Reconciles one node: plan, store the ledger, then start the calls that it permits.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1 as core};
use kube::Api;
use kuryr_proto::ObjectName;
use kuryr_records::{
    KuryrNode, Ledger, StoredLedger,
    ledger::{Holder, Keep},
};
use kuryr_runtime::{
    controller::{Context, Controller, Outcome},
    k8s::{
        events::{Events, Subject},
        failed,
        finalizers::live_uid,
    },
    process::telemetry::PodTrace,
    stream::store::{Conflict, Edit, RecordStore},
};
use tracing::{Instrument, Span, info_span};

use super::{
    barrier::{Barrier, forget_outdated},
    jobs::Jobs,
    plan::{Confirmed, Input, Plan, Served, missing_holders, plan},
    state::{Job, Message, NodeState},
};
use crate::{
    index::{NodeEntry, Shared},
    live::{API_DEADLINE, live_pod, now},
    metrics::Metrics,
    model::{driver, settings::Settings},
    pool::sizes::pinned_size,
};

const PARALLEL_READS: usize = 8;
/// For the index to get a policy that the API server has.
const CATCH_UP: Duration = Duration::from_millis(100);

/// A job can wait long for its turn at Neutron, and each of its calls has a deadline of its own.
const JOB_DEADLINE: Duration = Duration::from_secs(900);

pub struct NodeController {
    pub settings: Settings,
    pub index: Shared,
    pub client: kube::Client,
    pub ledgers: Arc<RecordStore<StoredLedger>>,
    pub jobs: Arc<Jobs>,
    pub events: Events,
    pub metrics: Arc<Metrics>,
}

impl Controller for NodeController {
    const NAME: &str = "node";
    const DEADLINE: Duration = API_DEADLINE;
    type Key = String;
    type State = NodeState;
    type Message = Message;

    fn keys(&self) -> Vec<String> {
        Vec::from_iter(self.index.lock().node_names())
    }

    fn urgent_keys(&self) -> Vec<String> {
        self.index.lock().nodes_where(|node| !node.waiting().is_empty())
    }

    fn receive(state: &mut NodeState, message: Message) {
        state.receive(message, now());
    }

    async fn reconcile(&self, state: &mut NodeState, cx: &Context<Self>) -> Outcome {
        let (name, barrier) = (&cx.key, Barrier { index: &self.index, client: &self.client });
        let last_look = barrier.look_for_started_pods(name).await?;
        let all_cleared = barrier.clear_pods(name, &mut state.cleared).await?;
        let (entry, around) = {
            let index = self.index.lock();
            // Labels can have changed meanwhile, which brings the node up again.
            forget_outdated(&index, name, &mut state.cleared);
            (index.node(name).clone(), index.surroundings(name))
        };
        self.check_inputs(&entry)?;
        let missing = missing_holders(&entry, state, now());
        let confirmed = self.confirm(name, &entry, missing, &around.scaled_away).await?;
        // If the ledger that was just taken is a lost or a restored one, the plan must know.
        cx.receive(state);
        state.note_restore(
            entry.stored.as_ref().filter(|_| entry.is_restored).map(|it| it.resource_version),
            self.settings.forwards,
        );

        let (budget, subnets) = (self.jobs.budget.budget(), self.jobs.neutron.subnets());
        let input = Input {
            settings: &self.settings,
            entry: &entry,
            confirmed: &confirmed,
            around: &around,
            grants: &budget.grants.get(name).cloned().unwrap_or_default(),
            forecasts: &budget.forecasts,
            subnets: &subnets,
            now: now(),
        };
        let mut plan = plan(&input, state);
        let traces = Vec::from_iter(plan.served.iter().map(|Served { pod, warm, .. }| {
            PodTrace::of(pod.runtime_uid()).join(info_span!("assign port", node = name, warm))
        }));
        if !cx.is_held() {
            return Ok(None);
        }
        match self.store(name, &entry, &plan.ledger, confirmed.node_gone).await {
            // The other writer may have made ports that neither of us has recorded.
            Err(error) if error.is::<Conflict>() => {
                state.require_audit();
                return Ok(Some(Duration::ZERO));
            }
            stored => stored?,
        }
        // A write would have shown a restore of etcd, which can give a port that was to go back to its pod.
        let destroys = plan.jobs.iter().any(|job| matches!(job, Job::Delete { .. } | Job::Disconnect { .. }));
        if destroys && entry.ledger() == Some(&plan.ledger) {
            let live = self.ledgers.read(&ObjectName::new("", name)).await?;
            if live.map(|it| it.resource_version) != entry.stored.as_ref().map(|it| it.resource_version) {
                return Ok(Some(CATCH_UP));
            }
        }
        traces.into_iter().for_each(|span| span.in_scope(|| ()));
        state.settle();

        let waiting = entry.portless(&plan.ledger.ports);
        for job in std::mem::take(&mut plan.jobs).into_iter().filter(|_| cx.is_held()) {
            let span = match (&job, waiting.first()) {
                (Job::Create { urgent: true, count, .. }, Some(pod)) => {
                    PodTrace::of(pod.runtime_uid()).join(info_span!("create ports", count))
                }
                _ => Span::none(),
            };
            state.begin(&job);
            let (jobs, node, same) = (self.jobs.clone(), name.clone(), job.clone());
            let run = async move {
                let report = jobs.run(&node, &job).await;
                Message::Finished(job, report)
            };
            cx.spawn(JOB_DEADLINE, run.instrument(span), |error| Message::Broken(same, error.to_string()));
        }
        self.report(&entry, &plan, state);
        let is_quiet = state.is_quiet() && !state.host.busy && !state.forwarding.busy && !state.server.busy;
        if confirmed.node_gone && is_quiet && plan.ledger.is_empty() && plan.wake.is_none() {
            *state = NodeState::default();
        }
        let wake = plan.wake.map(|at| at.duration_since(now()).try_into().unwrap_or_default());
        Ok(wake.into_iter().chain(last_look).chain((!all_cleared).then_some(CATCH_UP)).min())
    }
}

impl NodeController {
    fn check_inputs(&self, entry: &NodeEntry) -> Result<()> {
        let warn = |reason, message: &String| {
            entry.node.iter().for_each(|it| self.events.warning(Subject::node(it), reason, message.clone()));
        };
        if let Some(Err(message)) = entry.node.as_ref().map(pinned_size) {
            warn("InvalidPoolSize", &message);
        }
        let default = self.settings.default_driver;
        if let Some(Err(message)) = entry.node.as_ref().map(|node| driver::of_node(node, default)) {
            warn("InvalidVifDriver", &message);
        }
        if let Some(StoredLedger { ledger: Err(problem), .. }) = entry.stored.as_deref() {
            let message = format!(
                "its KuryrNode cannot be read: {problem}; correct it, or delete it to have it rebuilt"
            );
            warn("UnreadableLedger", &message);
            bail!(message);
        }
        Ok(())
    }

    async fn confirm(
        &self,
        name: &str,
        entry: &NodeEntry,
        missing: Vec<Holder>,
        doubted: &[Keep],
    ) -> Result<Confirmed> {
        let mut confirmed = Confirmed::default();
        if entry.node.is_none() {
            confirmed.node_gone =
                live_uid(Api::<core::Node>::all(self.client.clone()), name).await?.is_none();
        }
        // Rebuilt for pods that vanished with it, a ledger would lead their ports past the limit on deletions.
        let running = entry.pods().filter(|pod| entry.stored.is_none() && !pod.addresses.is_empty());
        if let Some(pod) = running.min_by_key(|pod| (&pod.namespace, &pod.name)) {
            let live = live_pod(&self.client, &pod.namespace, &pod.name).await?;
            let is_current = live.is_some();
            ensure!(is_current, "its KuryrNode is gone, and the watcher still shows pods that are gone too");
        }
        let reads = missing.into_iter().map(async |holder| {
            let live = live_pod(&self.client, &holder.namespace, &holder.name).await?;
            let here =
                live.is_some_and(|pod| pod.node == name && pod.runtime_uid == holder.uid && !pod.is_finished);
            anyhow::Ok((!here).then(|| (holder.pod(), holder.uid)))
        });
        let reads: Vec<_> = reads.collect();
        let gone: Vec<_> = stream::iter(reads).buffer_unordered(PARALLEL_READS).try_collect().await?;
        confirmed.pods_gone = gone.into_iter().flatten().collect();
        for keep in doubted {
            let sets = Api::<StatefulSet>::namespaced(self.client.clone(), &keep.namespace);
            let set = sets.get_opt(&keep.stateful_set).await.map_err(failed("read a StatefulSet"))?;
            let set = set.and_then(|set| set.spec).map(|spec| kuryr_proto::StatefulSet {
                first_ordinal: spec.ordinals.and_then(|ordinals| ordinals.start).unwrap_or(0).unsigned_abs(),
                replicas: spec.replicas.unwrap_or(1).unsigned_abs(),
                ..Default::default()
            });
            if set.is_none_or(|set| !set.has(keep.ordinal)) {
                confirmed.scaled_away.insert(keep.pod());
            }
        }
        Ok(confirmed)
    }

    /// Compares and swaps, if there is a difference.
    async fn store(&self, name: &str, entry: &NodeEntry, ledger: &Ledger, node_gone: bool) -> Result<()> {
        let edit = match &entry.stored {
            None if ledger.is_empty() => return Ok(()),
            Some(_) if ledger.is_empty() && node_gone => Edit::Delete,
            Some(_) if entry.ledger() == Some(ledger) => return Ok(()),
            _ => {
                Edit::Put(KuryrNode { status: Some(ledger.counts()), ..KuryrNode::new(name, ledger.clone()) })
            }
        };
        self.ledgers.write(&ObjectName::new("", name), entry.stored.as_deref(), edit).await.map(drop)
    }

    fn report(&self, entry: &NodeEntry, plan: &Plan, state: &NodeState) {
        self.metrics.overdue.inc_by(plan.overdue);
        for Served { pod, warm, since } in &plan.served {
            self.metrics.count_start(*warm, now().duration_since(*since).as_secs_f64());
            let ports = plan.ledger.held_by(&pod.object_name(), pod.runtime_uid());
            let ids = Vec::from_iter(ports.iter().map(|port| &port.id));
            tracing::debug!("pod {} holds {ids:?}", pod.object_name());
        }
        for port in &plan.lost {
            let message =
                format!("the port {} is gone from Neutron; if the pod is running, delete it", port.id);
            tracing::warn!("{message}: {:?}", port.holder);
            if let Some(pod) = entry.pod_on(port) {
                self.events.warning(Subject::pod(pod), "PortLost", message);
            }
        }
        for (pod, reason, message) in &plan.troubles {
            self.events.warning(Subject::pod(pod), reason, message.clone());
        }
        let forwarding =
            state.forwarding.problem.as_ref().map(|it| format!("node ports need a forwarding address: {it}"));
        let pool = state.problem().filter(|_| plan.troubles.is_empty()).map(|it| it.message.clone());
        let problems = [
            ("FailToPopulateVIFPool", pool),
            ("HostPortFailed", state.host.problem.clone()),
            ("ForwardingAddressFailed", forwarding),
            ("ServerPortFailed", state.server.problem.clone()),
        ];
        for (reason, message) in problems {
            let (Some(node), Some(message)) = (&entry.node, message) else { continue };
            self.events.warning(Subject::node(node), reason, message);
        }
    }
}
