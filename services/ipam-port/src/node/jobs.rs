//! Carries out one job of a plan in Neutron.

use std::{slice, sync::Arc};

use futures::future::join_all;
use kuryr_cloud::{
    Error, Ownership, Priority,
    neutron::{Port, VALUES_PER_FILTER},
    shares::{Scarce, Shares},
};
use kuryr_records::{binding::Kind, ledger};
use kuryr_runtime::k8s::{
    events::{Events, Subject},
    quota,
};
use tokio::sync::Semaphore;

use super::state::{Finding, Job, Report};
use crate::{
    desired::{Stall, tenant::Tenant},
    index::Shared,
    lookup::LookupController,
    model::{
        class::PortRequest,
        driver,
        port::{Cause, Failure},
        settings::PoolLimits,
    },
    neutron::{Client, inspection::Inspector, ports::Repair, target::BindTarget},
    pool::refresh::PoolBudget,
};

fn priority(urgent: bool) -> Priority {
    if urgent { Priority::Urgent } else { Priority::Background }
}

/// Jobs run apart from the node's reconciles, so that pools serve pods while Neutron is slow.
pub struct Jobs {
    pub index: Shared,
    pub neutron: Arc<Client>,
    pub limits: PoolLimits,
    pub events: Events,
    pub budget: Arc<PoolBudget>,
    pub lookups: Arc<LookupController>,
    pub inspector: Inspector,
    pub client: kube::Client,
    pub shares: Shares,
    /// A job under way holds a copy of its node, and after a burst every node has several that wait for Neutron.
    pub chores: Semaphore,
    /// Likewise. After a start, each node that gets a pod has one.
    pub audits: Semaphore,
}

fn entries(target: &BindTarget, ids: &[String]) -> Vec<ledger::Port> {
    target.entry.ports().iter().filter(|port| ids.contains(&port.id)).cloned().collect()
}

impl Jobs {
    /// The ledger that permits the job is stored.
    pub(super) async fn run(&self, node: &str, job: &Job) -> Report {
        let _turn = match job {
            Job::Audit { .. } => self.audits.acquire().await.ok(),
            _ if job.is_chore() => self.chores.acquire().await.ok(),
            _ => None,
        };
        let (target, mut report) = (BindTarget::of(&self.index.lock(), node), Report::default());
        if let Err(failure) = Box::pin(self.call(target, job, &mut report)).await {
            report.failure = Some(failure);
        }
        if let Some(failure) = &report.failure {
            tracing::warn!("node {node}: {}", failure.message);
            match (job, failure.cause) {
                (Job::Create { request, .. }, Cause::Quota | Cause::SubnetFull) => {
                    self.budget.doubt(&request.class)
                }
                (
                    Job::Create { request: PortRequest { class, .. }, .. } | Job::Repair { class, .. },
                    Cause::Other,
                ) => self.lookups.ask_again_about(class),
                _ => {}
            }
        }
        report
    }

    async fn call(&self, target: BindTarget, job: &Job, report: &mut Report) -> Result<(), Failure> {
        let (neutron, node, ports) = (&*self.neutron, &target.node.clone(), entries(&target, job.ports()));
        match job {
            Job::Create { request, count, urgent, name } => {
                let mut run = Run { neutron, target, priority: priority(*urgent), report };
                run.create(request, *count, name).await?
            }
            Job::Repair { id, name, class, driver, urgent } => {
                tracing::info!("node {node}: updating the port {id}");
                let mut run = Run { neutron, target, priority: priority(*urgent), report };
                run.repair(&Repair { id, name, class, driver: *driver }).await?;
            }
            Job::Connect { id } => {
                for port in ports {
                    if port.binding.kind == Kind::Vlan {
                        self.report_reattachment(&target, &port);
                    }
                    neutron.connect(target.clone(), &port).await?;
                    let is_active = port.binding.kind == Kind::Macvlan;
                    report.findings.extend(is_active.then(|| Finding::Active(id.clone())));
                }
            }
            Job::Disconnect { ids } => {
                neutron.disconnect(node, &ports, Priority::Background).await?;
                report.findings.extend(ids.iter().cloned().map(Finding::Disconnected));
            }
            Job::Host { wanted } => {
                let groups = self.index.lock().host_groups.clone();
                let (host, failure) = neutron.tend_host(&target, *wanted, groups).await?;
                *report = Report { findings: vec![Finding::Host(host)], failure };
            }
            Job::Forwarding { wanted } => {
                report.findings.push(Finding::Forwarding(neutron.tend_forwarding(target, *wanted).await?));
            }
            Job::Server => report.findings.push(Finding::Server(neutron.tend_server(target).await?)),
            Job::Attach { id, project, floating } => {
                let namespace = self.index.lock().holding_namespace(node, id).cloned();
                let namespace = namespace.ok_or("its namespace has not been seen yet".to_owned())?;
                if neutron.attached(id, *floating).await?.is_empty() {
                    self.admit_floating_ip(node, id, &namespace.name, project, floating.named.is_none())
                        .await
                        .map_err(|error| format!("{error:#}"))?;
                }
                // The answer that the plan had may be older than another namespace's claim.
                let refusal =
                    |address, tags: &[String]| match Tenant::new(self.index.lock().inputs(), &namespace.name)
                        .may_take(address, tags)
                    {
                        Err(Stall::Refused(_, why)) => Some(why),
                        _ => None,
                    };
                let floating = Some(neutron.float(id, project, *floating, &namespace.uid, refusal).await?);
                report.findings.push(Finding::Floated { id: id.clone(), floating });
            }
            Job::Detach { id, floating } => {
                neutron.unfloat(id, *floating).await?;
                report.findings.push(Finding::Floated { id: id.clone(), floating: None });
            }
            Job::Rename { id, name } => {
                report.findings.push(match neutron.rename(id, name).await? {
                    true => Finding::Named { id: id.clone(), name: name.clone() },
                    false => Finding::Gone(id.clone()),
                });
            }
            Job::Delete { id } => {
                for port in ports.iter().filter(|port| port.state == ledger::State::Deleting) {
                    neutron.background().delete_port_or_subport(&Ownership::recorded_port(port)).await?;
                    tracing::info!("node {node}: deleted the port {id}");
                    report.findings.push(Finding::Gone(id.clone()));
                }
            }
            Job::Inspect { .. } => {
                let verdicts = self.inspector.inspect(neutron, &ports).await?;
                for port in ports {
                    let (id, since) = (port.id.clone(), port.since);
                    report.findings.push(match verdicts.get(&id) {
                        Some(&is_clean) => Finding::Inspected { id, since, is_clean },
                        None => Finding::Gone(id),
                    });
                }
            }
            Job::Poll { ids } => {
                for ids in ids.chunks(VALUES_PER_FILTER) {
                    let filters: Vec<_> = ids.iter().map(|id| ("id", id.as_str())).collect();
                    let ports = neutron.urgent().ports(&filters).await?;
                    let active = ports.into_iter().filter(|port| port.status == "ACTIVE");
                    report.findings.extend(active.map(|port| Finding::Active(port.id)));
                }
            }
            Job::Audit { ids, takes_orphans, .. } => {
                report.findings = self.audit(target, ids, *takes_orphans).await?
            }
        }
        Ok(())
    }

    async fn admit_floating_ip(
        &self,
        node: &str,
        port: &str,
        namespace: &str,
        project: &str,
        is_new: bool,
    ) -> anyhow::Result<()> {
        let held = self.index.lock().floating_ips_before(namespace, node, port);
        quota::admit_floating_ip(&self.client, namespace, |services| services + held + 1).await?;
        if is_new {
            self.shares.take(Scarce::FloatingIps, project, held, 1).await?;
        }
        Ok(())
    }

    fn report_reattachment(&self, BindTarget { node, entry, .. }: &BindTarget, port: &ledger::Port) {
        let message =
            format!("the subport {} has stayed DOWN, and is being attached to its trunk again", port.id);
        tracing::warn!("node {node}: {message}");

        let pod = entry.pod_on(port).map(Subject::pod);
        if let Some(subject) = pod.or(entry.node.as_ref().map(Subject::node)) {
            self.events.warning(subject, "SubportReattached", message);
        }
    }
}

/// A job that makes or changes ports, and then reports them as they are.
struct Run<'a> {
    neutron: &'a Client,
    target: BindTarget,
    priority: Priority,
    report: &'a mut Report,
}

impl Run<'_> {
    async fn create(&mut self, request: &PortRequest, count: u32, name: &str) -> Result<(), Failure> {
        let (neutron, node, priority) = (self.neutron, &self.target.node.clone(), self.priority);
        let driver = request.driver.unwrap_or(self.target.driver);
        if driver.is_nested() {
            neutron.find_parent(&mut self.target, priority).await?;
            self.target.admits(driver, &neutron.network_of(&request.class, priority).await?)?;
        }
        let mut ports = neutron.create((node, driver), request, count, name, priority).await?;
        let purpose = if matches!(priority, Priority::Urgent) { "pods" } else { "its pool" };
        tracing::info!("node {node}: created {count} port(s) for {purpose}");
        // A pod waits for tags only where something rests on them. A repair adds the others, once pods have started.
        let mut tagged = Ok(());
        if priority == Priority::Background || driver.is_nested() || request.is_particular() {
            let results = join_all(ports.iter_mut().map(|port| neutron.tag(port, driver, priority))).await;
            tagged = results.into_iter().try_for_each(|result| result.map(drop));
        }
        // Ports that cannot be attached go into the ledger too, which has them deleted.
        let attached = match tagged {
            Err(error) if driver.is_nested() => Err(error.into()),
            _ => neutron.attach(&mut self.target, driver, &mut ports, priority).await,
        };
        let taken = self.take_in(ports).await;
        taken.map_err(|error| Failure { cause: Cause::Other, may_have_applied: true, ..error.into() })?;
        attached.map_err(|failure| Failure { cause: Cause::Unbound, ..failure })
    }

    async fn repair(&mut self, repair: &Repair<'_>) -> Result<(), Failure> {
        let (neutron, node, priority) = (self.neutron, &self.target.node.clone(), self.priority);
        let Repair { id, driver, .. } = *repair;
        let mut former = entries(&self.target, slice::from_ref(id));
        if driver.is_nested() {
            neutron.find_parent(&mut self.target, priority).await?;
        }
        // A port that has come from another node, or whose VM was replaced, still hangs where it was.
        former.retain(|port| {
            let moved = self.target.parent_id(driver).is_ok_and(|parent| parent != port.binding.carrier);
            !port.binding.carrier.is_empty() && (moved || driver::of_port(port) != driver)
        });
        neutron.disconnect(node, &former, priority).await?;
        let Some(mut port) = neutron.repair(node, repair, priority).await? else {
            self.report.findings.push(Finding::Gone(id.clone()));
            return Ok(());
        };
        let attached = neutron.attach(&mut self.target, driver, slice::from_mut(&mut port), priority).await;
        self.take(&port).await?;
        self.report.findings.extend(self.report.failure.is_none().then(|| Finding::Repaired(id.clone())));
        attached
    }

    async fn take_in(&mut self, ports: Vec<Port>) -> Result<(), Error> {
        for mut port in ports {
            // Some Neutrons answer a bulk create before they bind.
            if port.vif_type == "unbound" && !port.host.is_empty() {
                port = self.neutron.cloud.neutron(self.priority).port(&port.id).await?.unwrap_or(port);
            }
            self.take(&port).await?;
        }
        Ok(())
    }

    async fn take(&mut self, port: &Port) -> Result<(), Error> {
        let observed = self.neutron.examine(port, &self.target, self.priority).await?;
        if let Err(why) = &observed.binding {
            self.report.failure = Some(Failure { cause: Cause::Unbound, ..why.clone().into() });
        }
        self.report.findings.push(Finding::Seen(observed));
        Ok(())
    }
}
