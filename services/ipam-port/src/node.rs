//! Reconciles one node: plan, store the ledger, then start the calls that it permits.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1 as core};
use kube::{
    Api,
    api::{ApiResource, DeleteParams, DynamicObject, PostParams, Preconditions},
};
use kuryr_proto::Kind;
use kuryr_records::{
    KuryrNode, Ledger,
    ledger::{Holder, Keep},
};
use kuryr_runtime::{
    controller::queue::Outcome,
    k8s::{events::Subject, failed, or_gone, status, version},
    process::telemetry::PodTrace,
};
use tracing::{Span, info_span};

use crate::{
    Ipam, driver, now,
    plan::{Confirmed, Input, Plan, Served, missing_holders, plan},
    stock::pinned_size,
    view::{NodeView, Stored},
    work::{Failure, Job, Work},
};

const PARALLEL_READS: usize = 8;
/// For the view to get a policy that the API server has.
const CATCH_UP: Duration = Duration::from_millis(100);

impl Ipam {
    pub(crate) async fn reconcile_node(self: Arc<Self>, name: String) -> Outcome {
        let Some(tenure) = self.shards.tenure(&name) else { return Ok(None) };
        let last_look = self.look_for_started_pods(&name).await?;
        let mut cleared = self.with_work_of(&name, tenure, |work| work.cleared.clone()).unwrap_or_default();
        let all_cleared = self.clear_pods(&name, &mut cleared).await?;
        self.with_work_of(&name, tenure, |work| work.cleared = cleared);
        let (view, around) = {
            let view = self.view.lock();
            (view.node(&name).clone(), view.surroundings(&name))
        };
        self.check_inputs(&view)?;
        let missing = self.with_work_of(&name, tenure, |work| missing_holders(&view, work, now()));
        let confirmed = self.confirm(&name, &view, missing.unwrap_or_default(), &around.scaled_away).await?;

        let (allotment, subnets) = (self.keeper.allotment(), self.ports.subnets());
        let input = Input {
            policy: &self.policy,
            view: &view,
            confirmed: &confirmed,
            around: &around,
            grants: &allotment.grants.get(&name).cloned().unwrap_or_default(),
            forecasts: &allotment.forecasts,
            subnets: &subnets,
            now: now(),
        };
        let planned = self.with_work_of(&name, tenure, |work| (plan(&input, work), work.findings.len()));
        let Some((mut plan, recorded)) = planned else { return Ok(None) };

        let traces = plan.served.iter().map(|Served { pod, warm, .. }| {
            PodTrace::of(pod.runtime_uid()).join(info_span!("assign port", node = name, warm))
        });
        let traces: Vec<_> = traces.collect();
        if !self.store(&name, &view, &plan.ledger, confirmed.node_gone).await? {
            return Ok(None);
        }
        traces.iter().for_each(|span| span.in_scope(|| ()));
        drop(traces);

        let jobs = std::mem::take(&mut plan.jobs);
        let begin = |work: &mut Work| {
            work.findings.drain(..recorded);
            jobs.iter().for_each(|job| work.begin(job));
            let quiet =
                work.is_quiet() && !work.host.busy && !work.forwarding.busy && work.findings.is_empty();
            let unforwarded = work.forwarding.problem.as_ref().map(|problem| {
                ("ForwardingAddressFailed", format!("node ports need a forwarding address: {problem}"))
            });
            let of_host = [work.host.problem.clone().map(|problem| ("HostPortFailed", problem)), unforwarded];
            (work.problem().cloned(), of_host, quiet)
        };
        let Some((problem, host_problems, quiet)) = self.with_work_of(&name, tenure, begin) else {
            return Ok(None);
        };
        let waiting = view.portless(&plan.ledger.ports);
        for job in jobs {
            let span = match (&job, waiting.first()) {
                (Job::Create { urgent: true, count, .. }, Some(pod)) => {
                    PodTrace::of(pod.runtime_uid()).join(info_span!("create ports", count))
                }
                _ => Span::none(),
            };
            self.start(&name, tenure, job, span);
        }
        self.report(&view, &plan, problem);
        for (node, (reason, message)) in host_problems.into_iter().filter_map(|it| view.node.as_ref().zip(it))
        {
            self.events.warning(Subject::node(node), reason, message);
        }
        if confirmed.node_gone && quiet && plan.ledger.is_empty() && plan.wake.is_none() {
            self.work.lock().remove(&name);
        }
        let wake = plan.wake.map(|at| at.duration_since(now()).try_into().unwrap_or_default());
        Ok(wake.into_iter().chain(last_look).chain((!all_cleared).then_some(CATCH_UP)).min())
    }

    fn check_inputs(&self, view: &NodeView) -> Result<()> {
        let warn = |reason, message: &String| {
            view.node
                .iter()
                .for_each(|node| self.events.warning(Subject::node(node), reason, message.clone()));
        };
        if let Some(Err(message)) = view.node.as_ref().map(pinned_size) {
            warn("InvalidPoolSize", &message);
        }
        if let Some(Err(message)) =
            view.node.as_ref().map(|node| driver::of_node(node, self.policy.drivers.default))
        {
            warn("InvalidVifDriver", &message);
        }
        if let Some(Stored { ledger: Err(problem), .. }) = &view.stored {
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
        view: &NodeView,
        missing: Vec<Holder>,
        doubted: &[Keep],
    ) -> Result<Confirmed> {
        let mut confirmed = Confirmed::default();
        if view.node.is_none() {
            let node = Api::<core::Node>::all(self.client.clone()).get_metadata_opt(name).await;
            confirmed.node_gone = node.map_err(failed("read the node"))?.is_none();
        }
        // Rebuilt for pods that vanished with it, a ledger would lead their ports past the sweep's brake.
        let mut running = view.pods.values().filter(|pod| view.stored.is_none() && !pod.addresses.is_empty());
        if let Some(pod) = running.next() {
            let live = self.live_pod(&pod.namespace, &pod.name).await?;
            ensure!(
                live.is_some(),
                "its KuryrNode is gone, and the watcher still shows pods that are gone too"
            );
        }
        let reads = missing.into_iter().map(async |holder| {
            let live = self.live_pod(&holder.namespace, &holder.name).await?;
            let here = live.is_some_and(|pod| pod.node == name && pod.runtime_uid == holder.uid);
            anyhow::Ok((!here).then_some(holder.uid))
        });
        let reads: Vec<_> = reads.collect();
        let gone: Vec<_> = stream::iter(reads).buffer_unordered(PARALLEL_READS).try_collect().await?;
        confirmed.pods_gone = gone.into_iter().flatten().collect();
        for keep in doubted {
            let sets = Api::<StatefulSet>::namespaced(self.client.clone(), &keep.namespace);
            let spec = sets
                .get_opt(&keep.stateful_set)
                .await
                .map_err(failed("read a StatefulSet"))?
                .and_then(|set| set.spec);
            let set = spec.map(|spec| kuryr_proto::StatefulSet {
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

    /// Compares and swaps, if there is a difference. False if someone else wrote first; the view then has
    /// their version, and the node is queued again.
    async fn store(&self, name: &str, view: &NodeView, ledger: &Ledger, node_gone: bool) -> Result<bool> {
        let api = Api::<KuryrNode>::all(self.client.clone());
        let known = view.stored.as_ref().map(|stored| stored.version.to_string());
        let mut record = KuryrNode::new(name, ledger.clone());
        (record.metadata.resource_version, record.status) = (known.clone(), Some(ledger.counts()));
        let stored =
            |record: KuryrNode| Some(Stored { version: version(&record.metadata), ledger: Ok(record.spec) });
        let written = match known {
            None if ledger.is_empty() => return Ok(true),
            None => api.create(&PostParams::default(), &record).await.map(stored),
            Some(_) if ledger.is_empty() && node_gone => {
                let params = DeleteParams::default()
                    .preconditions(Preconditions { resource_version: known, uid: None });
                or_gone(api.delete(name, &params).await).map(|()| None)
            }
            Some(_) if view.ledger() == Some(ledger) => return Ok(true),
            Some(_) => api.replace(name, &PostParams::default(), &record).await.map(stored),
        };
        let (stored, won) = match written {
            Err(error)
                if matches!(status(&error), Some(409))
                    || (status(&error) == Some(404) && view.stored.is_some()) =>
            {
                (self.read_ledger(name).await?, false)
            }
            written => (written.map_err(failed("write its KuryrNode"))?, true),
        };
        let version = stored.as_ref().map(|stored| stored.version);
        let touched = self.view.lock().change(|view, touched| view.store(name, stored, touched));
        if let Some(version) = version {
            self.versions.wrote(Kind::KuryrNode, "", name, version);
        }
        if !won {
            // The other writer may have made ports that neither of us has recorded.
            self.with_work(name, Work::require_audit);
        }
        self.touch(touched);
        Ok(won)
    }

    async fn read_ledger(&self, name: &str) -> Result<Option<Stored>> {
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::erase::<KuryrNode>(&()));
        let record = api.get_opt(name).await.map_err(failed("read its KuryrNode"))?;
        Ok(record.map(|record| Stored {
            version: version(&record.metadata),
            ledger: Ledger::read(&record.data["spec"]),
        }))
    }

    fn report(&self, view: &NodeView, plan: &Plan, problem: Option<Failure>) {
        self.metrics.overdue.inc_by(plan.overdue);
        for Served { pod, warm, since } in &plan.served {
            self.metrics.count_start(*warm, now().duration_since(*since).as_secs_f64());
            let ports = plan.ledger.held_by(&pod.object_name(), pod.runtime_uid());
            tracing::debug!(
                "pod {} holds {:?}",
                pod.object_name(),
                Vec::from_iter(ports.iter().map(|port| &port.id))
            );
        }
        for port in &plan.lost {
            let message =
                format!("the port {} is gone from Neutron; if the pod is running, delete it", port.id);
            tracing::warn!("{message}: {:?}", port.holder);
            if let Some(pod) = port.holder.as_ref().and_then(|holder| view.pod_of(holder)) {
                self.events.warning(Subject::pod(pod), "PortLost", message);
            }
        }
        for (pod, reason, message) in &plan.troubles {
            self.events.warning(Subject::pod(pod), reason, message.clone());
        }
        if let Some((node, problem)) = view.node.as_ref().zip(problem).filter(|_| plan.troubles.is_empty()) {
            self.events.warning(Subject::node(node), "FailToPopulateVIFPool", problem.message);
        }
    }
}
