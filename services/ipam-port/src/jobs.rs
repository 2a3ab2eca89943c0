//! Carries out one job of a plan in Neutron.

use std::sync::Arc;

use kuryr_cloud::{
    Error, ErrorKind, Priority,
    neutron::{Port, VALUES_PER_FILTER},
};
use kuryr_runtime::shards::Tenure;
use tracing::Instrument;

use crate::{
    Ipam,
    class::Order,
    inquiry::is_uuid,
    now,
    work::{Cause, Failure, Finding, Job, Report},
};

fn priority(urgent: bool) -> Priority {
    if urgent { Priority::Urgent } else { Priority::Background }
}

impl Ipam {
    /// The job runs apart from the node's reconciles, so that stock is handed out while Neutron is slow.
    pub(crate) fn start(self: &Arc<Self>, node: &str, tenure: Tenure, job: Job, span: tracing::Span) {
        let (ipam, node) = (self.clone(), node.to_owned());
        let run = async move {
            let mut report = Report::default();
            if let Err(error) = ipam.run(&node, &job, &mut report).await {
                let cause = match error.kind() {
                    ErrorKind::OverQuota => Cause::Quota,
                    ErrorKind::NoAddressLeft => Cause::SubnetFull,
                    ErrorKind::AddressTaken => Cause::AddressTaken,
                    _ => Cause::Other,
                };
                report.failure = Some(Failure {
                    cause,
                    message: error.to_string(),
                    may_have_applied: error.may_have_applied(),
                });
            }
            if let Some(failure) = &report.failure {
                tracing::warn!("node {node}: {}", failure.message);
                match (&job, failure.cause) {
                    (Job::Create { order, .. }, Cause::Quota | Cause::SubnetFull) => {
                        ipam.keeper.doubt(&order.class)
                    }
                    (
                        Job::Create { order: Order { class, .. }, .. } | Job::Repair { class, .. },
                        Cause::Other,
                    ) => {
                        ipam.ask_again_about(class);
                    }
                    _ => {}
                }
            }
            ipam.with_work_of(&node, tenure, |work| work.finish(job, report, now()));
            ipam.nodes.push(node);
        };
        tokio::spawn(run.instrument(span));
    }

    async fn run(&self, node: &str, job: &Job, report: &mut Report) -> Result<(), Error> {
        match job {
            Job::Create { order, count, urgent, name } => {
                let priority = priority(*urgent);
                let ports = self.ports.create(node, order, *count, name, priority).await?;
                tracing::info!(
                    "node {node}: created {count} port(s) for {}",
                    if *urgent { "pods" } else { "stock" }
                );
                if let Err(error) = self.take_in(node, ports, priority, report).await {
                    report.failure = Some(Failure {
                        cause: Cause::Other,
                        message: error.to_string(),
                        may_have_applied: true,
                    });
                }
            }
            Job::Repair { id, name, class, urgent } => {
                tracing::info!("node {node}: updating the port {id}");
                match self.ports.repair(node, id, name, class, priority(*urgent)).await? {
                    Some(port) => {
                        self.take(node, &port, priority(*urgent), report).await?;
                        report
                            .findings
                            .extend(report.failure.is_none().then(|| Finding::Repaired(id.clone())));
                    }
                    None => report.findings.push(Finding::Gone(id.clone())),
                }
            }
            Job::Attach { id, project, floating } => {
                self.attach_floating_ip(id, project, *floating, report).await?
            }
            Job::Detach { id, floating } => {
                self.detach_floating_ip(id, *floating).await?;
                report.findings.push(Finding::Floated { id: id.clone(), floating: None });
            }
            Job::Rename { id, name } => {
                let (exists, id) = (self.ports.rename(id, name).await?, id.clone());
                report.findings.push(if exists {
                    Finding::Named { id, name: name.clone() }
                } else {
                    Finding::Gone(id)
                });
            }
            Job::Delete { id } => {
                self.ports.cloud.neutron(Priority::Background).delete_port(id).await?;
                tracing::info!("node {node}: deleted the port {id}");
                report.findings.push(Finding::Gone(id.clone()));
            }
            Job::Poll { ids } => {
                for ids in ids.chunks(VALUES_PER_FILTER) {
                    let filters: Vec<_> = ids.iter().map(|id| ("id", id.as_str())).collect();
                    let ports = self.ports.cloud.neutron(Priority::Urgent).ports(&filters).await?;
                    let active = ports.into_iter().filter(|port| port.status == "ACTIVE");
                    report.findings.extend(active.map(|port| Finding::Active(port.id)));
                }
            }
            Job::Audit { ids, .. } => report.findings = self.audit(node, ids).await?,
        }
        Ok(())
    }

    async fn take_in(
        &self,
        node: &str,
        ports: Vec<Port>,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Error> {
        for mut port in ports {
            // Some Neutrons answer a bulk create before they bind.
            if port.vif_type == "unbound" {
                port = self.ports.cloud.neutron(priority).port(&port.id).await?.unwrap_or(port);
            }
            self.take(node, &port, priority, report).await?;
        }
        Ok(())
    }

    async fn take(
        &self,
        node: &str,
        port: &Port,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Error> {
        // The ledger must be able to describe every subnet that it refers to.
        for address in &port.fixed_ips {
            self.ports.subnet(&address.subnet_id, priority).await?;
        }
        let sighting = self.ports.sighting(port, node);
        if sighting.binding.is_none() {
            let message = format!(
                "Neutron did not bind the port {} to Open vSwitch on {node} (binding:vif_type is {:?}); check that \
                 `openstack network agent list` shows a live agent whose host is exactly {node:?}",
                port.id, port.vif_type
            );
            report.failure = Some(Failure { cause: Cause::Unbound, message, may_have_applied: false });
        }
        report.findings.push(Finding::Seen(sighting));
        Ok(())
    }

    /// All or nothing: half an audit could show a running pod's port as nobody's.
    async fn audit(&self, node: &str, ids: &[String]) -> Result<Vec<Finding>, Error> {
        let (priority, mut report) = (Priority::Urgent, Report::default());
        let mut ports = self.ports.list(Some(node), priority).await?;
        // One that a record names can be any text.
        for id in ids.iter().filter(|id| is_uuid(id)) {
            if ports.iter().all(|port| port.id != *id) {
                match self
                    .ports
                    .cloud
                    .neutron(priority)
                    .port(id)
                    .await?
                    .filter(|port| self.ports.may_claim(port))
                {
                    Some(port) => ports.push(port),
                    None => report.findings.push(Finding::Gone(id.clone())),
                }
            }
        }
        // Whatever Neutron says of it, a port has one ledger.
        ports.retain(|port| !self.view.lock().is_listed_elsewhere(node, &port.id));
        for port in &ports {
            self.take(node, port, priority, &mut report).await?;
        }
        Ok(report.findings)
    }
}
