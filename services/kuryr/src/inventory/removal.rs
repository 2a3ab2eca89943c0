//! Removes what the inventory has listed.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use kuryr_cloud::{
    Mark, Owned,
    neutron::{Network, Port, PortChange, Router, SecurityGroup},
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Inventory, Resource};
use crate::{
    node_groups,
    terminal::{Consent, progress},
};

/// How long Octavia may go without finishing any load balancer.
const PATIENCE: Duration = Duration::from_secs(300);
const PARALLEL: usize = 4;

impl Inventory {
    /// Without its certificates, a listener there would fail, and the operator's own hosts with it.
    pub async fn require_lent_router_unused(&self) -> Result<()> {
        if let Some(id) = &self.lent_router {
            let pools = self.octavia.pools(id).await?;
            ensure!(
                pools.iter().all(|pool| self.ownership.mark(&pool.description).is_none()),
                "Kuryr still has pools on your router {id}; delete the Ingresses and Routes while it runs"
            );
        }
        Ok(())
    }

    /// Names each, and removes them only with consent.
    pub async fn remove_if(&self, consent: Consent, resources: &[Resource]) -> Result<()> {
        let ours = Vec::from_iter(resources.iter().map(|it| it.label().id));
        for resource in resources {
            consent.to_remove(resource)?;
            let Resource::Group(group) = resource else { continue };
            for other in
                self.neutron.groups_naming(&group.id).await?.iter().filter(|id| !ours.contains(&id.as_str()))
            {
                consent
                    .to_remove(format!("with it, the rules that name it in the security group {other}"))?;
            }
        }
        if consent.0 { self.remove(resources).await } else { Ok(()) }
    }

    /// One that will not go does not keep the others.
    pub async fn remove(&self, resources: &[Resource]) -> Result<()> {
        let (bar, mut failures) = (progress("Removing", resources.len()), Vec::new());
        for alike in resources.chunk_by(|a, b| a.label().kind == b.label().kind) {
            if matches!(alike[0], Resource::Balancer(_)) {
                failures.extend(self.remove_balancers(alike, &bar).await?);
                continue;
            }
            let removals =
                stream::iter(alike).map(async |resource| (resource, self.remove_one(resource).await));
            let mut removals = removals.buffer_unordered(PARALLEL);
            while let Some((resource, result)) = removals.next().await {
                failures.extend(result.err().map(|error| format!("{resource}: {error:#}")));
                bar.inc(1);
            }
            // Only the ports show which pairs are ours.
            if matches!(alike[0], Resource::Pairs(..)) && !failures.is_empty() {
                break;
            }
        }
        ensure!(failures.is_empty(), "these are left; run this again later:\n{}", failures.join("\n"));
        Ok(())
    }

    async fn remove_one(&self, resource: &Resource) -> Result<()> {
        let neutron = &self.neutron;
        match resource {
            Resource::FloatingIp(it) => neutron.delete(it).await?,
            Resource::Balancer(it) => self.octavia.delete_balancer(it).await?,
            Resource::Certificate(it) => self.barbican.delete(it).await?,
            Resource::Pairs(vm, pairs) => {
                let change =
                    PortChange { allowed_address_pairs: Some(pairs.clone()), ..PortChange::default() };
                neutron.update_port(&vm.id, &change, Some(vm.revision_number)).await?;
            }
            Resource::Port(it) => self.remove_port(it).await?,
            Resource::Network(it) => self.remove_network(it).await?,
            Resource::SubnetPool(it) => neutron.delete(it).await?,
            Resource::Router(it) => self.remove_router(it).await?,
            Resource::Group(it) => self.remove_group(it).await?,
            Resource::AddressGroup(it) => neutron.delete(it).await?,
            Resource::Qos(it) => neutron.delete(it).await?,
            Resource::Credential(it) => self.identity.revoke(it).await?,
        }
        Ok(())
    }

    /// Waits until they have gone, since their ports hold the networks. Gives the failures.
    async fn remove_balancers(&self, listed: &[Resource], bar: &ProgressBar) -> Result<Vec<String>> {
        let (mut count, mut moved, mut cause) =
            (listed.len(), Instant::now(), "Octavia does not finish".to_owned());
        loop {
            let mut left = self.balancers().await?;
            left.retain(|it| listed.iter().any(|resource| resource.label().id == it.id));
            if left.len() < count {
                bar.inc((count - left.len()) as u64);
                (count, moved) = (left.len(), Instant::now());
            }
            if left.is_empty() || moved.elapsed() > PATIENCE {
                return Ok(left.iter().map(|it| format!("the load balancer {}: {cause}", it.id)).collect());
            }
            for balancer in left.into_iter().filter(|it| !it.provisioning_status.starts_with("PENDING")) {
                let removed = self.remove_one(&Resource::Balancer(balancer)).await;
                cause = removed.err().map_or(cause, |it| it.to_string());
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn remove_port(&self, port: &Owned<Port>) -> Result<()> {
        if port.is_router_interface() {
            return Ok(self.neutron.remove_interface(port).await?);
        }
        Ok(self.neutron.delete_port_or_subport(port).await?)
    }

    /// Kuryr has put the nodes' group on the VMs' ports. Whoever else has one of our groups chose it.
    async fn remove_group(&self, group: &Owned<SecurityGroup>) -> Result<()> {
        if group.name == node_groups::NAME {
            let ports = self.neutron.ports(&[("security_groups", &group.id)]).await?;
            for port in ports.iter().filter(|port| port.security_groups.contains(&group.id)) {
                self.neutron.set_in_groups(&port.id, std::slice::from_ref(&group.id), false).await?;
            }
        }
        Ok(self.neutron.delete(group).await?)
    }

    /// Neutron takes a router's gateway away before it finds that the router is in use.
    async fn remove_router(&self, router: &Owned<Router>) -> Result<()> {
        let ports = self.neutron.ports(&[("device_id", &router.id)]).await?;
        let subnets = Vec::from_iter(
            ports
                .iter()
                .filter(|it| it.is_router_interface())
                .flat_map(|it| &it.fixed_ips)
                .map(|it| &it.subnet_id),
        );
        ensure!(subnets.is_empty(), "it still routes the subnets {subnets:?}");
        Ok(self.neutron.delete(router).await?)
    }

    /// Takes the mark off what the original goes on using, so that no `purge` deletes it. The nodes' own ports, the HTTP
    /// router and the groups stay ours.
    pub async fn disown(&self, consent: Consent) -> Result<()> {
        let is_the_router_s = |description: &str| {
            matches!(self.ownership.mark(description), Some(Mark::Router | Mark::RouterIp))
        };
        for mut resource in self.list().await? {
            let is_handed_over = match &resource {
                Resource::FloatingIp(it) => !is_the_router_s(&it.description),
                Resource::Balancer(it) => !is_the_router_s(&it.description),
                Resource::Port(it) => {
                    !it.device_owner.starts_with("compute:kuryr:") && !it.is_router_interface()
                }
                Resource::Network(_) => true,
                _ => false,
            };
            if is_handed_over && consent.to_remove(format!("the mark of {resource}"))? {
                match &mut resource {
                    Resource::FloatingIp(it) => self.neutron.relabel(it, "", None).await?,
                    Resource::Port(it) => self.neutron.relabel(it, "", None).await?,
                    Resource::Network(it) => self.neutron.relabel(it, "", None).await?,
                    Resource::Balancer(it) => {
                        self.octavia.update_balancer(it, json!({"description": ""})).await?
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    async fn remove_network(&self, network: &Owned<Network>) -> Result<()> {
        let mut ports = self.neutron.ports(&[("network_id", &network.id)]).await?;
        ports.retain(|port| port.network_id == network.id);
        // Somebody's VM must not lose its router.
        if let Some(port) = ports.iter().find(|port| !port.device_owner.starts_with("network:")) {
            bail!("the port {} ({:?}) is still on it", port.id, port.device_owner);
        }
        for port in ports.into_iter().filter_map(|port| network.router_interface(port)) {
            self.remove_port(&port).await?;
        }
        Ok(self.neutron.delete(network).await?)
    }
}
