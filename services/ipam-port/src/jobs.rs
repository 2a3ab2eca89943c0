//! Carries out one job of a plan in Neutron.

use std::sync::Arc;

use kuryr_cloud::{
    Error, ErrorKind, Priority,
    neutron::{Port, VALUES_PER_FILTER},
};
use kuryr_config::VifDriver;
use kuryr_records::{binding::Kind, ledger};
use kuryr_runtime::{k8s::events::Subject, sharding::shards::Tenure};
use tracing::Instrument;

use crate::{
    Ipam,
    class::{Class, Order},
    driver, now,
    site::Site,
    work::{Cause, Failure, Finding, Job, Report},
};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::OverQuota => Cause::Quota,
            ErrorKind::NoAddressLeft => Cause::SubnetFull,
            ErrorKind::AddressTaken => Cause::AddressTaken,
            _ => Cause::Other,
        };
        Self { cause, message: error.to_string(), may_have_applied: error.may_have_applied() }
    }
}

fn priority(urgent: bool) -> Priority {
    if urgent { Priority::Urgent } else { Priority::Background }
}

impl Ipam {
    /// The job runs apart from the node's reconciles, so that stock is handed out while Neutron is slow.
    pub(crate) fn start(self: &Arc<Self>, node: &str, tenure: Tenure, job: Job, span: tracing::Span) {
        let (ipam, node) = (self.clone(), node.to_owned());
        let run = async move {
            let mut report = Report::default();
            if let Err(failure) = ipam.run(&node, &job, &mut report).await {
                report.failure = Some(failure);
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

    async fn run(&self, node: &str, job: &Job, report: &mut Report) -> Result<(), Failure> {
        match job {
            Job::Create { order, count, urgent, name } => {
                self.create(node, order, *count, *urgent, name, report).await?
            }
            Job::Repair { id, name, class, driver, urgent } => {
                tracing::info!("node {node}: updating the port {id}");
                self.repair((node, *driver), id, name, class, priority(*urgent), report).await?;
            }
            Job::Connect { id } => {
                for port in self.entries(node, job.ports()) {
                    if port.binding.kind == Kind::Vlan {
                        self.report_reattachment(node, &port);
                    }
                    self.connect(node, &port).await?;
                    report
                        .findings
                        .extend((port.binding.kind == Kind::Macvlan).then(|| Finding::Active(id.clone())));
                }
            }
            Job::Disconnect { ids } => {
                self.disconnect(node, &self.entries(node, ids), Priority::Background).await?;
                report.findings.extend(ids.iter().cloned().map(Finding::Disconnected));
            }
            Job::Host { wanted } => self.tend_host(node, *wanted, report).await?,
            Job::Forwarding { wanted } => {
                report.findings.push(Finding::Forwarding(self.tend_forwarding(node, *wanted).await?));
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
                self.ports.cloud.neutron(Priority::Background).delete_port_or_subport(id).await?;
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

    fn entries(&self, node: &str, ids: &[String]) -> Vec<ledger::Port> {
        self.view.lock().node(node).ports().iter().filter(|port| ids.contains(&port.id)).cloned().collect()
    }

    fn report_reattachment(&self, node: &str, port: &ledger::Port) {
        let message =
            format!("the subport {} has stayed DOWN, and is being attached to its trunk again", port.id);
        tracing::warn!("node {node}: {message}");
        let view = self.view.lock();
        let pod = port.holder.as_ref().and_then(|holder| view.node(node).pod_of(holder)).map(Subject::pod);
        if let Some(subject) = pod.or(view.node(node).node.as_ref().map(Subject::node)) {
            self.events.warning(subject, "SubportReattached", message);
        }
    }

    async fn create(
        &self,
        node: &str,
        order: &Order,
        count: u32,
        urgent: bool,
        name: &str,
        report: &mut Report,
    ) -> Result<(), Failure> {
        let (mut site, priority) = (self.plain_site(node), priority(urgent));
        let driver = order.driver.unwrap_or(site.driver);
        if driver.is_nested() {
            self.find_parents(&mut [&mut site], priority).await?;
            site.admits(driver, &self.ports.network_of(&order.class, priority).await?)?;
        }
        let mut ports = self.ports.create((node, driver), order, count, name, priority).await?;
        tracing::info!("node {node}: created {count} port(s) for {}", if urgent { "pods" } else { "stock" });
        // Ports that cannot be attached go into the ledger too, which has them deleted.
        let attached = self.attach(&mut site, driver, &mut ports, priority).await;
        let taken = self.take_in(&site, ports, priority, report).await;
        taken.map_err(|error| Failure { cause: Cause::Other, may_have_applied: true, ..error.into() })?;
        attached.map_err(|failure| Failure { cause: Cause::Unbound, ..failure })
    }

    async fn repair(
        &self,
        (node, driver): (&str, VifDriver),
        id: &String,
        name: &str,
        class: &Class,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Failure> {
        let (mut site, mut former) = (self.plain_site(node), self.entries(node, std::slice::from_ref(id)));
        if driver.is_nested() {
            self.find_parents(&mut [&mut site], priority).await?;
        }
        // A port that has come from another node, or whose VM was replaced, still hangs where it was.
        former.retain(|port| {
            let moved = site.carrier(driver).is_ok_and(|carrier| carrier != port.binding.carrier);
            !port.binding.carrier.is_empty() && (moved || driver::of_port(port) != driver)
        });
        self.disconnect(node, &former, priority).await?;
        let Some(mut port) = self.ports.repair((node, driver), id, name, class, priority).await? else {
            report.findings.push(Finding::Gone(id.clone()));
            return Ok(());
        };
        let attached = self.attach(&mut site, driver, std::slice::from_mut(&mut port), priority).await;
        self.take(&site, &port, priority, report).await?;
        report.findings.extend(report.failure.is_none().then(|| Finding::Repaired(id.clone())));
        attached
    }

    async fn take_in(
        &self,
        site: &Site,
        ports: Vec<Port>,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Error> {
        for mut port in ports {
            // Some Neutrons answer a bulk create before they bind.
            if port.vif_type == "unbound" && !port.host.is_empty() {
                port = self.ports.cloud.neutron(priority).port(&port.id).await?.unwrap_or(port);
            }
            self.take(site, &port, priority, report).await?;
        }
        Ok(())
    }

    pub(crate) async fn take(
        &self,
        site: &Site,
        port: &Port,
        priority: Priority,
        report: &mut Report,
    ) -> Result<(), Error> {
        // The ledger must be able to describe every subnet that it refers to.
        for address in &port.fixed_ips {
            self.ports.subnet(&address.subnet_id, priority).await?;
        }
        let sighting = self.ports.sighting(port, site);
        if let Err(why) = &sighting.binding {
            report.failure = Some(Failure { cause: Cause::Unbound, ..why.clone().into() });
        }
        report.findings.push(Finding::Seen(sighting));
        Ok(())
    }
}
