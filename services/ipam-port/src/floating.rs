//! Pods' floating IPs. One that we allocated is released; a named one is only ever detached.

use std::net::IpAddr;

use anyhow::Result;
use kuryr_cloud::{
    Error, Priority,
    neutron::{FloatingIp, NewFloatingIp},
};
use kuryr_records::ledger::Floating;
use kuryr_runtime::controller::orphans::Tally;

use crate::{
    Ipam,
    work::{Cause, Failure, Finding, Report},
};

fn address(ip: &FloatingIp) -> Option<IpAddr> {
    ip.floating_ip_address.parse().ok()
}

impl Ipam {
    pub(crate) async fn find_floating_ip(&self, wanted: IpAddr) -> Result<Option<FloatingIp>, Error> {
        let neutron = self.ports.cloud.neutron(Priority::Urgent);
        let found = neutron.floating_ips(&[("floating_ip_address", &wanted.to_string())]).await?;
        Ok(found.into_iter().find(|ip| address(ip) == Some(wanted)))
    }

    /// Those on the port that answer the ledger's entry.
    async fn attached(&self, port: &str, floating: Floating) -> Result<Vec<FloatingIp>, Error> {
        let mut ips = self.ports.cloud.neutron(Priority::Urgent).floating_ips(&[("port_id", port)]).await?;
        ips.retain(|ip| ip.port_id.as_deref() == Some(port));
        ips.retain(|ip| {
            floating
                .named
                .map_or(ip.description == self.ports.marks.description, |it| address(ip) == Some(it))
        });
        Ok(ips)
    }

    pub(crate) async fn attach_floating_ip(
        &self,
        port: &str,
        project: &str,
        floating: Floating,
        report: &mut Report,
    ) -> Result<(), Error> {
        let (neutron, defaults) = (self.ports.cloud.neutron(Priority::Urgent), &self.config.neutron_defaults);
        let ip = match (self.attached(port, floating).await?.pop(), floating.named) {
            (Some(ip), _) => ip,
            (None, Some(named)) => {
                // Neutron would take it from another port without a word.
                let Some(ip) = self.find_floating_ip(named).await?.filter(|ip| ip.port_id.is_none()) else {
                    let message = format!("the floating IP {named} is gone, or in use on another port");
                    report.failure =
                        Some(Failure { cause: Cause::AddressTaken, message, may_have_applied: false });
                    return Ok(());
                };
                neutron.attach_floating_ip(&ip.id, Some(port), Some(ip.revision_number)).await?
            }
            (None, None) => {
                let new = NewFloatingIp {
                    project_id: project.to_owned(),
                    network_id: defaults.external_svc_net.clone().unwrap_or_default(),
                    subnet_id: defaults.external_svc_subnet.clone(),
                    description: self.ports.marks.description.clone(),
                    port_id: port.to_owned(),
                };
                neutron.create_floating_ip(&new).await?
            }
        };
        if let Some(tags) = self.ports.marks.completed_tags(&ip.tags).filter(|_| floating.named.is_none()) {
            neutron.set_floating_ip_tags(&ip.id, &tags).await?;
        }
        let floating = Some(Floating { attached: address(&ip), ..floating });
        report.findings.push(Finding::Floated { id: port.to_owned(), floating });
        Ok(())
    }

    pub(crate) async fn detach_floating_ip(&self, port: &str, floating: Floating) -> Result<(), Error> {
        let neutron = self.ports.cloud.neutron(Priority::Urgent);
        for ip in self.attached(port, floating).await? {
            match floating.named {
                Some(_) => drop(neutron.attach_floating_ip(&ip.id, None, Some(ip.revision_number)).await?),
                None => neutron.delete_floating_ip(&ip.id).await?,
            }
        }
        Ok(())
    }

    /// Ours are made on their ports, so one that has none, or whose port's entry does not know it, is left over.
    pub(crate) async fn sweep_floating_ips(&self, tally: &Tally<'_>) -> Result<()> {
        let entries = || {
            let view = self.view.lock();
            let own = view.nodes().filter(|(name, _)| self.shards.tenure(name).is_some());
            let ports = own.flat_map(|(name, node)| node.ports().iter().map(move |port| (name, port)));
            ports.map(|(name, port)| (name.clone(), port.id.clone(), port.floating)).collect::<Vec<_>>()
        };
        let (neutron, before) = (self.ports.cloud.neutron(Priority::Background), entries());
        let mut ours = match neutron.floating_ips(&[("description", &self.ports.marks.description)]).await {
            Err(error) if error.is_unknown_or_forbidden() => return Ok(()),
            listed => listed?,
        };
        ours.retain(|ip| ip.description == self.ports.marks.description);
        let after = entries();
        let unknown = |port: &String| {
            let lacks = |(_, id, floating): &(_, String, Option<Floating>)| id == port && floating.is_none();
            before.iter().any(lacks) && after.iter().any(lacks)
        };
        let is_left = |ip: &&FloatingIp| {
            ip.port_id.as_ref().map_or_else(|| self.shards.tenure(&ip.id).is_some(), unknown)
        };
        let left = Vec::from_iter(ours.iter().filter(is_left));
        if tally.may_delete(left.len(), "floating IPs") {
            for ip in left {
                neutron.delete_floating_ip(&ip.id).await?;
                tracing::info!("deleted the floating IP {}, whose pod is gone", ip.floating_ip_address);
            }
        }
        for (node, id, floating) in before {
            let Some(floating) = floating.filter(|floating| floating.attached.is_some()) else { continue };
            let in_place = match floating.named {
                None => ours.iter().any(|ip| ip.port_id.as_ref() == Some(&id)),
                Some(_) => !self.attached(&id, floating).await?.is_empty(),
            };
            if !in_place {
                self.with_work(&node, |work| work.findings.push(Finding::Unfloated(id)));
            }
        }
        Ok(())
    }
}
