//! A Service's floating IP. One that we allocated is released; the user's is only ever detached.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use kuryr_cloud::neutron::{self, NewFloatingIp};
use kuryr_records::load_balancer::{Allocation, FloatingIp};

use crate::{
    Lb,
    desired::{Exposure, parse_ip},
    marks::is_marked,
    record::Record,
};

fn recorded(ip: &neutron::FloatingIp, alloc_method: Allocation) -> FloatingIp {
    FloatingIp { ip_id: ip.id.clone(), ip_addr: ip.floating_ip_address.clone(), alloc_method }
}

fn is_free_for(ip: &neutron::FloatingIp, port: &str) -> bool {
    ip.port_id.as_ref().is_none_or(|other| other == port)
}

impl Lb {
    /// Gives up each floating IP of the Service that does not answer `exposure`, and returns the one that does.
    pub(crate) async fn withdraw(
        &self,
        record: &mut Record<'_>,
        exposure: Exposure,
    ) -> Result<Option<neutron::FloatingIp>> {
        let description = self.marks.of_floating_ip(&record.service_uid);
        let mut ips = self.neutron.floating_ips(&[("description", &description)]).await?;
        ips.retain(|ip| ip.description == description);
        let known = record.floating_ip();
        if let Some(known) = known.as_ref().filter(|known| ips.iter().all(|ip| ip.id != known.ip_id)) {
            let found = self.neutron.floating_ips(&[("id", &known.ip_id)]).await?;
            ips.extend(found.into_iter().filter(|ip| ip.id == known.ip_id));
        }
        let is_known = |ip: &neutron::FloatingIp| known.as_ref().filter(|known| known.ip_id == ip.id);
        ips.sort_by_key(|ip| (is_known(ip).is_none(), ip.port_id.is_none()));
        let allocated = |ip: &neutron::FloatingIp| {
            ip.description == description
                || is_known(ip).is_some_and(|known| known.alloc_method == Allocation::Pool)
        };
        let kept = ips.iter().position(|ip| match exposure {
            Exposure::None => false,
            Exposure::Allocated => allocated(ip),
            Exposure::At(address) => parse_ip(&ip.floating_ip_address) == Some(address),
        });
        let kept = kept.map(|at| ips.remove(at));
        let outdated = known.as_ref().filter(|known| kept.as_ref().is_none_or(|kept| kept.id != known.ip_id));
        if let Some(outdated) = outdated {
            record.unpublish(&outdated.ip_addr).await?;
        }
        for ip in &ips {
            if allocated(ip) {
                self.neutron.delete_floating_ip(&ip.id).await?;
            } else if ip.port_id.is_some() && ip.port_id == record.vip_port() {
                self.neutron.attach_floating_ip(&ip.id, None, Some(ip.revision_number)).await?;
            }
            tracing::info!("Service {}: gave up the floating IP {}", record.name, ip.floating_ip_address);
        }
        if outdated.is_some() {
            record.set_floating_ip(None).await?;
        }
        Ok(kept)
    }

    async fn named(
        &self,
        address: IpAddr,
        project: &str,
        own_description: &str,
        port: &str,
    ) -> Result<neutron::FloatingIp> {
        let found = self.neutron.floating_ips(&[("floating_ip_address", &address.to_string())]).await?;
        // Our account may reach other projects' addresses; the Service's author must not.
        let usable = |ip: &neutron::FloatingIp| {
            (ip.project_id == project || self.config.tenants.allowed_floating_ips.contains(&address))
                && parse_ip(&ip.floating_ip_address) == Some(address)
        };
        let Some(ip) = found.into_iter().find(usable) else {
            bail!("loadBalancerIP {address} is not a floating IP of the project {project}; create it first");
        };
        let anothers = is_marked(&ip.description) && ip.description != own_description;
        ensure!(!anothers, "loadBalancerIP {address} was allocated for another Service or a pod");
        ensure!(is_free_for(&ip, port), "loadBalancerIP {address} is in use on another port");
        Ok(ip)
    }

    /// Leaves the VIP's port with the floating IP that `exposure` asks for, and the Service with no other.
    pub(crate) async fn expose(
        &self,
        record: &mut Record<'_>,
        exposure: Exposure,
        project: &str,
        port: &str,
    ) -> Result<Option<FloatingIp>> {
        let description = self.marks.of_floating_ip(&record.service_uid);
        // Checked first, so that a mistyped address does not cost the Service the one that works.
        let named = match exposure {
            Exposure::At(address) => Some(self.named(address, project, &description, port).await?),
            _ => None,
        };
        let ip = match (self.withdraw(record, exposure).await?.or(named), exposure) {
            (_, Exposure::None) => return Ok(None),
            (Some(kept), _) => kept,
            (None, _) => {
                let defaults = &self.config.neutron_defaults;
                let new = NewFloatingIp {
                    project_id: project.to_owned(),
                    network_id: defaults.external_svc_net.clone().context("external_svc_net is not set")?,
                    subnet_id: defaults.external_svc_subnet.clone(),
                    description: description.clone(),
                    port_id: port.to_owned(),
                };
                self.neutron.create_floating_ip(&new).await?
            }
        };
        let address = &ip.floating_ip_address;
        ensure!(is_free_for(&ip, port), "the floating IP {address} is in use on another port");
        let ours = ip.description == description;
        let was_allocated = record
            .floating_ip()
            .is_some_and(|known| known.ip_id == ip.id && known.alloc_method == Allocation::Pool);
        let entry = recorded(&ip, if ours || was_allocated { Allocation::Pool } else { Allocation::User });
        // The user's address bears no mark of ours, so the record must have it before it is attached.
        record.set_floating_ip(Some(entry.clone())).await?;
        if ip.port_id.is_none() {
            self.neutron.attach_floating_ip(&ip.id, Some(port), Some(ip.revision_number)).await?;
        }
        // That of the original, which only the record has shown to be ours so far.
        if was_allocated && ip.description == "kuryr_lb" {
            self.neutron.describe_floating_ip(&ip, &description).await?;
        }
        if (ours || was_allocated) && self.marks.tags.iter().any(|tag| !ip.tags.contains(tag)) {
            let tags = std::collections::BTreeSet::from_iter(ip.tags.iter().chain(&self.marks.tags).cloned());
            self.neutron.set_floating_ip_tags(&ip.id, &Vec::from_iter(tags)).await?;
        }
        Ok(Some(entry))
    }
}
