//! Carries out one job of a plan in Neutron.

use std::sync::Arc;

use kuryr_cloud::{
    Error, Ownership, Priority,
    neutron::{Port, VALUES_PER_FILTER},
};
use kuryr_config::VifDriver;
use kuryr_records::{binding::Kind, ledger};
use kuryr_runtime::k8s::events::{Events, Subject};

use super::state::{Finding, Job, Report};
use crate::{
    index::Shared,
    lookup::LookupController,
    model::{
        class::{Class, PortRequest},
        driver,
        port::{Cause, Failure},
        settings::PoolLimits,
    },
    neutron::{Client, target::BindTarget},
    pool::keeper::PoolBudget,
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
}

fn entries(target: &BindTarget, ids: &[String]) -> Vec<ledger::Port> {
    target.entry.ports().iter().filter(|port| ids.contains(&port.id)).cloned().collect()
}

impl Jobs {
    /// `target` has the ledger that permits the job.
    pub(super) async fn run(&self, target: BindTarget, job: &Job) -> Report {
        let (node, mut report) = (target.node.clone(), Report::default());
        if let Err(failure) = self.call(target, job, &mut report).await {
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
        let (node, ports) = (&target.node.clone(), entries(&target, job.ports()));
        match job {
            Job::Create { request, count, urgent, name } => {
                self.create(target, request, *count, *urgent, name, report).await?
            }
            Job::Repair { id, name, class, driver, urgent } => {
                tracing::info!("node {node}: updating the port {id}");
                self.repair((target, *driver), id, name, class, priority(*urgent), report).await?;
            }
            Job::Connect { id } => {
                for port in ports {
                    if port.binding.kind == Kind::Vlan {
                        self.report_reattachment(&target, &port);
                    }
                    self.neutron.connect(target.clone(), &port).await?;
                    report
                        .findings
                        .extend((port.binding.kind == Kind::Macvlan).then(|| Finding::Active(id.clone())));
                }
            }
            Job::Disconnect { ids } => {
                self.neutron.disconnect(node, &ports, Priority::Background).await?;
                report.findings.extend(ids.iter().cloned().map(Finding::Disconnected));
            }
            Job::Host { wanted } => {
                let (host, failure) = self.neutron.tend_host(&target, *wanted).await?;
                *report = Report { findings: vec![Finding::Host(host)], failure };
            }
            Job::Forwarding { wanted } => {
                report
                    .findings
                    .push(Finding::Forwarding(self.neutron.tend_forwarding(target, *wanted).await?));
            }
            Job::Attach { id, project, floating } => {
                let floating = Some(self.neutron.attach_floating_ip(id, project, *floating).await?);
                report.findings.push(Finding::Floated { id: id.clone(), floating });
            }
            Job::Detach { id, floating } => {
                self.neutron.detach_floating_ip(id, *floating).await?;
                report.findings.push(Finding::Floated { id: id.clone(), floating: None });
            }
            Job::Rename { id, name } => {
                let (exists, id) = (self.neutron.rename(id, name).await?, id.clone());
                report.findings.push(if exists {
                    Finding::Named { id, name: name.clone() }
                } else {
                    Finding::Gone(id)
                });
            }
            Job::Delete { id } => {
                for port in ports.iter().filter(|port| port.state == ledger::State::Deleting) {
                    self.neutron
                        .cloud
                        .neutron(Priority::Background)
                        .delete_port_or_subport(&Ownership::recorded_port(port))
                        .await?;
                    tracing::info!("node {node}: deleted the port {id}");
                    report.findings.push(Finding::Gone(id.clone()));
                }
            }
            Job::Poll { ids } => {
                for ids in ids.chunks(VALUES_PER_FILTER) {
                    let filters: Vec<_> = ids.iter().map(|id| ("id", id.as_str())).collect();
                    let ports = self.neutron.cloud.neutron(Priority::Urgent).ports(&filters).await?;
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

    fn report_reattachment(&self, BindTarget { node, entry, .. }: &BindTarget, port: &ledger::Port) {
        let message =
            format!("the subport {} has stayed DOWN, and is being attached to its trunk again", port.id);
        tracing::warn!("node {node}: {message}");

        let pod = port.holder.as_ref().and_then(|holder| entry.pod_of(holder)).map(Subject::pod);
        if let Some(subject) = pod.or(entry.node.as_ref().map(Subject::node)) {
            self.events.warning(subject, "SubportReattached", message);
        }
    }

    async fn create(
        &self,
        mut target: BindTarget,
        request: &PortRequest,
        count: u32,
        urgent: bool,
        name: &str,
        report: &mut Report,
    ) -> Result<(), Failure> {
        let (node, priority) = (&target.node.clone(), priority(urgent));
        let driver = request.driver.unwrap_or(target.driver);
        if driver.is_nested() {
            self.neutron.find_parent(&mut target, priority).await?;
            target.admits(driver, &self.neutron.network_of(&request.class, priority).await?)?;
        }
        let mut ports = self.neutron.create((node, driver), request, count, name, priority).await?;
        tracing::info!(
            "node {node}: created {count} port(s) for {}",
            if urgent { "pods" } else { "its pool" }
        );
        // Ports that cannot be attached go into the ledger too, which has them deleted.
        let attached = self.neutron.attach(&mut target, driver, &mut ports, priority).await;
        let taken = self.take_in(&target, ports, priority, report).await;
        taken.map_err(|error| Failure { cause: Cause::Other, may_have_applied: true, ..error.into() })?;
        attached.map_err(|failure| Failure { cause: Cause::Unbound, ..failure })
    }

    async fn repair(
        &self,
        (mut target, driver): (BindTarget, VifDriver),
        id: &String,
        name: &str,
        class: &Class,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Failure> {
        let (node, mut former) = (&target.node.clone(), entries(&target, std::slice::from_ref(id)));
        if driver.is_nested() {
            self.neutron.find_parent(&mut target, priority).await?;
        }
        // A port that has come from another node, or whose VM was replaced, still hangs where it was.
        former.retain(|port| {
            let moved = target.parent_id(driver).is_ok_and(|carrier| carrier != port.binding.carrier);
            !port.binding.carrier.is_empty() && (moved || driver::of_port(port) != driver)
        });
        self.neutron.disconnect(node, &former, priority).await?;
        let Some(mut port) = self.neutron.repair((node, driver), id, name, class, priority).await? else {
            report.findings.push(Finding::Gone(id.clone()));
            return Ok(());
        };
        let attached =
            self.neutron.attach(&mut target, driver, std::slice::from_mut(&mut port), priority).await;
        self.take(&target, &port, priority, report).await?;
        report.findings.extend(report.failure.is_none().then(|| Finding::Repaired(id.clone())));
        attached
    }

    async fn take_in(
        &self,
        target: &BindTarget,
        ports: Vec<Port>,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Error> {
        for mut port in ports {
            // Some Neutrons answer a bulk create before they bind.
            if port.vif_type == "unbound" && !port.host.is_empty() {
                port = self.neutron.cloud.neutron(priority).port(&port.id).await?.unwrap_or(port);
            }
            self.take(target, &port, priority, report).await?;
        }
        Ok(())
    }

    pub(super) async fn take(
        &self,
        target: &BindTarget,
        port: &Port,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Error> {
        // The ledger must be able to describe every subnet that it refers to.
        for address in &port.fixed_ips {
            self.neutron.subnet(&address.subnet_id, priority).await?;
        }
        let observed = self.neutron.observe(port, target);
        if let Err(why) = &observed.binding {
            report.failure = Some(Failure { cause: Cause::Unbound, ..why.clone().into() });
        }
        report.findings.push(Finding::Seen(observed));
        Ok(())
    }
}
