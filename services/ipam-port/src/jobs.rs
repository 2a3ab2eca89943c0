//! Carries out one job of a plan in Neutron.

use std::sync::Arc;

use kuryr_cloud::{Error, ErrorKind, Priority, neutron::Port};
use kuryr_runtime::shards::Tenure;
use tracing::Instrument;

use crate::{
    Ipam, now,
    work::{Cause, Failure, Finding, Job, Report},
};

/// Keeps the URL of a poll well within what proxies take.
const IDS_PER_CALL: usize = 50;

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
                if matches!(failure.cause, Cause::Quota | Cause::SubnetFull) {
                    ipam.keeper.doubt_capacity();
                }
            }
            ipam.with_work_of(&node, tenure, |work| work.finish(job, report, now()));
            ipam.nodes.push(node);
        };
        tokio::spawn(run.instrument(span));
    }

    async fn run(&self, node: &str, job: &Job, report: &mut Report) -> Result<(), Error> {
        match job {
            Job::Create { count, urgent, name } => {
                let priority = if *urgent { Priority::Urgent } else { Priority::Background };
                let ports = self.ports.create(node, *count, name, priority).await?;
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
            Job::Repair { id, name } => {
                tracing::info!("node {node}: repairing the port {id}");
                match self.ports.repair(node, id, name).await? {
                    Some(port) => self.take(node, &port, Priority::Background, report).await?,
                    None => report.findings.push(Finding::Gone(id.clone())),
                }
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
                for ids in ids.chunks(IDS_PER_CALL) {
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
        for id in ids {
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
