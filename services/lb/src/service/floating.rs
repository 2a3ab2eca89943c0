//! A Service's floating IP. One that we allocated is released; the user's is only ever detached.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use kuryr_cloud::{
    Mark, Owned, Ownership,
    neutron::{FloatingIp, NewFloatingIp},
    octavia::Managed,
    shares::Scarce,
};
use kuryr_records::load_balancer::{self as klb, Allocation};
use kuryr_runtime::k8s::{
    events::{Events, Subject},
    quota::admit_floating_ip,
};

use super::{desired::Exposure, record::Record};
use crate::{
    index::{ServiceEntry, Shared},
    model::{is_exposed, parse_ip},
    octavia::Clients,
};

/// OVN's provider learns of a floating IP from a database event, after Neutron has answered.
const SETTLING: Duration = Duration::from_secs(1);

fn is_free_for(ip: &FloatingIp, port: &str) -> bool {
    ip.port_id.as_ref().is_none_or(|other| other == port)
}

pub struct FloatingIps<'a, 'b> {
    pub cloud: &'a Clients,
    pub index: &'a Shared,
    pub record: &'b mut Record<'a>,
    pub balancer: Option<&'b Managed>,
    pub events: &'a Events,
    pub subject: Option<Subject>,
}

impl FloatingIps<'_, '_> {
    fn mark(&self) -> Mark<'_> {
        Mark::ServiceIp(self.record.service_uid)
    }

    /// Those that are the Service's, with the original's marked on the way; and any other that the record names.
    pub async fn find(&self) -> Result<(Vec<Owned<FloatingIp>>, Option<FloatingIp>)> {
        let Clients { neutron, ownership, .. } = self.cloud;
        let mut own = neutron.marked::<FloatingIp>(ownership, self.mark(), &[]).await?;
        let known = self.record.floating_ip().filter(|known| own.iter().all(|ip| ip.id != known.ip_id));
        let Some(klb::FloatingIp { ip_id: id, alloc_method, .. }) = known else { return Ok((own, None)) };
        let named = neutron.floating_ips(&[("id", &id)]).await?.into_iter().find(|ip| ip.id == id);
        if let Some(ip) = named.clone().filter(|_| alloc_method == Allocation::Pool) {
            let adopted = self.balancer.and_then(|it| ownership.adopt_floating_ip(ip, it.owned()?));
            if let Some(mut adopted) = adopted {
                neutron.relabel(&mut adopted, &ownership.describe(self.mark()), None).await?;
                own.push(adopted);
                return Ok((own, None));
            }
            if let Some(subject) = self.subject.clone() {
                let message =
                    format!("its KuryrLoadBalancer names the floating IP {id}, which is not its own");
                self.events.warning(subject, "KuryrForeignResource", message);
            }
        }
        Ok((own, named))
    }

    /// For when the load balancer cannot be read. The record keeps its entry.
    pub async fn release_marked(&self) -> Result<()> {
        for ip in self.cloud.neutron.marked::<FloatingIp>(&self.cloud.ownership, self.mark(), &[]).await? {
            self.cloud.neutron.delete(&ip).await?;
        }
        Ok(())
    }

    /// Gives up each floating IP of the Service that does not answer `exposure`, and returns the one that does.
    /// `chosen` is the one that the Service names.
    pub async fn withdraw(
        &mut self,
        exposure: Exposure,
        chosen: Option<FloatingIp>,
    ) -> Result<Option<FloatingIp>> {
        let (neutron, name, known) = (&self.cloud.neutron, self.record.name, self.record.floating_ip());
        let (mut own, other) = self.find().await?;
        own.sort_by_key(|ip| (known.as_ref().is_none_or(|known| known.ip_id != ip.id), ip.port_id.is_none()));
        let answers = |ip: &Owned<FloatingIp>| {
            exposure == Exposure::Allocated || chosen.as_ref().is_some_and(|it| it.id == ip.id)
        };
        let kept = own.iter().position(answers).map(|at| own.remove(at).into_inner()).or(chosen);
        let outdated = known.filter(|known| kept.as_ref().is_none_or(|kept| kept.id != known.ip_id));
        if let Some(outdated) = &outdated {
            self.record.unpublish(&outdated.ip_addr).await?;
        }
        for ip in &own {
            neutron.delete(ip).await?;
            tracing::info!("Service {name}: released the floating IP {}", ip.floating_ip_address);
        }
        if outdated.is_some() {
            let port = self.balancer.map(|it| &it.vip_port_id);
            if let Some(ip) = other.filter(|ip| port.is_some() && ip.port_id.as_ref() == port) {
                neutron.attach_floating_ip(&ip.id, None, Some(ip.revision_number)).await?;
                tracing::info!("Service {name}: detached the floating IP {}", ip.floating_ip_address);
            }
            self.record.set_floating_ip(None).await?;
        }
        Ok(kept)
    }

    async fn chosen(&self, address: IpAddr, project: &str, port: &str) -> Result<FloatingIp> {
        let found = self.cloud.neutron.floating_ips(&[("floating_ip_address", &address.to_string())]).await?;
        // Our account may reach other projects' addresses; the Service's author must not.
        let usable = |ip: &FloatingIp| {
            (ip.project_id == project || self.cloud.config.tenants.allowed_floating_ips.contains(&address))
                && parse_ip(&ip.floating_ip_address) == Some(address)
        };
        let Some(ip) = found.into_iter().find(usable) else {
            bail!("loadBalancerIP {address} is not a floating IP of the project {project}; create it first");
        };
        let is_own = self.cloud.ownership.mark(&ip.description) == Some(self.mark());
        let is_another_s = !is_own && Ownership::is_marked(&ip.description);
        ensure!(!is_another_s, "loadBalancerIP {address} was allocated for another Service or a pod");
        ensure!(is_free_for(&ip, port), "loadBalancerIP {address} is in use on another port");
        let refusal = self.index.lock().refusal(&ip.tags, &self.record.name.namespace);
        if let Some(why) = refusal.filter(|_| ip.port_id.is_none()) {
            let message = format!("loadBalancerIP {address} {why}");
            self.subject
                .iter()
                .for_each(|it| self.events.warning(it.clone(), "KuryrNotAllowed", message.clone()));
            bail!(message);
        }
        if ip.port_id.is_none() {
            self.admit().await?;
        }
        Ok(ip)
    }

    /// Before it gets a floating IP. Gives the number of those that its namespace has.
    async fn admit(&self) -> Result<usize> {
        let (name, config) = (self.record.name, &self.cloud.config);
        let (of_services, of_pods) = {
            let index = self.index.lock();
            let wants = |it: &ServiceEntry| it.service.as_ref().is_some_and(|it| is_exposed(it, config));
            (index.rank(name, wants, |it| it.floating_ip.is_some()), index.pods_floating_ips(&name.namespace))
        };
        if of_pods > 0 {
            admit_floating_ip(&self.cloud.kube, &name.namespace, |_| of_services + of_pods + 1).await?;
        }
        Ok(of_services + of_pods)
    }

    /// Leaves the VIP's port with the floating IP that `exposure` asks for, and the Service with no other.
    pub async fn expose(
        &mut self,
        exposure: Exposure,
        project: &str,
        port: &str,
    ) -> Result<Option<klb::FloatingIp>> {
        let Clients { neutron, ownership, config, .. } = self.cloud;
        // Checked first, so that a mistyped address does not cost the Service the one that works.
        let chosen = match exposure {
            Exposure::At(address) => Some(self.chosen(address, project, port).await?),
            _ => None,
        };
        let ip = match (self.withdraw(exposure, chosen).await?, exposure) {
            (_, Exposure::None) => return Ok(None),
            (Some(kept), _) => kept,
            (None, _) => {
                let held = self.admit().await?;
                self.cloud.shares.take(Scarce::FloatingIps, project, held, 1).await?;
                let defaults = &config.neutron_defaults;
                let new = NewFloatingIp {
                    project_id: project.to_owned(),
                    network_id: defaults.external_svc_net.clone().context("external_svc_net is not set")?,
                    subnet_id: defaults.external_svc_subnet.clone(),
                    description: ownership.describe(self.mark()),
                    port_id: port.to_owned(),
                };
                neutron.create_floating_ip(&new).await?
            }
        };
        let (address, own) = (&ip.floating_ip_address, ownership.claim(ip.clone(), self.mark()));
        ensure!(is_free_for(&ip, port), "the floating IP {address} is in use on another port");
        let alloc_method = if own.is_some() { Allocation::Pool } else { Allocation::User };
        let entry = klb::FloatingIp { ip_id: ip.id.clone(), ip_addr: address.clone(), alloc_method };
        // The user's address bears no mark of ours, so the record must have it before it is attached.
        self.record.set_floating_ip(Some(entry.clone())).await?;
        if ip.port_id.is_none() {
            neutron.attach_floating_ip(&ip.id, Some(port), Some(ip.revision_number)).await?;
        }
        let namespace =
            self.index.lock().namespaces.get(&self.record.name.namespace).map(|it| it.uid.clone());
        match own {
            Some(mut own) => neutron.complete_tags(ownership, &mut own).await?,
            None => {
                neutron
                    .claim_floating_ip(&ip, &namespace.context("its namespace has not been seen yet")?)
                    .await?
            }
        }
        if !self.record.is_published(address) {
            tokio::time::sleep(SETTLING).await;
        }
        Ok(Some(entry))
    }
}
