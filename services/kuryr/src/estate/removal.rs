//! Removes what the estate has listed.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use kuryr_cloud::{
    neutron::{Network, Port, PortChange},
    octavia::Collection,
};
use tokio::time::{Instant, sleep};

use super::{Estate, Thing};
use crate::terminal::progress;

/// How long Octavia may go without finishing any load balancer.
const PATIENCE: Duration = Duration::from_secs(300);
const PARALLEL: usize = 4;

impl Estate {
    /// Without its certificates, a listener there would fail, and the operator's own hosts with it.
    pub async fn require_lent_router_unused(&self) -> Result<()> {
        if let Some(id) = self.lent_router.as_ref().filter(|_| self.has_services) {
            ensure!(
                !self.octavia.pools(id).await?.iter().any(|pool| self.is_ours(&pool.description)),
                "Kuryr still has pools on your router {id}; delete the Ingresses and Routes while it runs"
            );
        }
        Ok(())
    }

    /// One that will not go does not keep the others.
    pub async fn remove(&self, things: &[Thing]) -> Result<()> {
        let (bar, mut failures) = (progress("Removing", things.len()), Vec::new());
        for alike in things.chunk_by(|a, b| a.label().kind == b.label().kind) {
            if matches!(alike[0], Thing::Balancer(_)) {
                failures.extend(self.remove_balancers(alike, &bar).await?);
                continue;
            }
            let removals = stream::iter(alike).map(async |thing| (thing, self.remove_one(thing).await));
            let mut removals = removals.buffer_unordered(PARALLEL);
            while let Some((thing, result)) = removals.next().await {
                failures.extend(result.err().map(|error| format!("{thing}: {error:#}")));
                bar.inc(1);
            }
            // Only the ports show which pairs are ours.
            if matches!(alike[0], Thing::Pairs(..)) && !failures.is_empty() {
                break;
            }
        }
        ensure!(failures.is_empty(), "these are left; run this again later:\n{}", failures.join("\n"));
        Ok(())
    }

    async fn remove_one(&self, thing: &Thing) -> Result<()> {
        let neutron = &self.neutron;
        match thing {
            Thing::FloatingIp(it) => neutron.delete_floating_ip(&it.id).await?,
            Thing::Balancer(it) => self.octavia.delete(Collection::LoadBalancers, &it.id).await?,
            Thing::Certificate(it) => self.barbican.delete(&it.reference).await?,
            Thing::Pairs(vm, pairs) => {
                let change =
                    PortChange { allowed_address_pairs: Some(pairs.clone()), ..PortChange::default() };
                neutron.update_port(&vm.id, &change, Some(vm.revision_number)).await?;
            }
            Thing::Port(it) => self.remove_port(it).await?,
            Thing::Network(it) => self.remove_network(it).await?,
            Thing::SubnetPool(it) => neutron.delete_subnet_pool(&it.id).await?,
            Thing::Router(it) => neutron.delete_router(&it.id).await?,
            Thing::Group(it) => neutron.delete_security_group(&it.id).await?,
            Thing::AddressGroup(it) => neutron.delete_address_group(&it.id).await?,
            Thing::Qos(it) => neutron.delete_qos_policy(&it.id).await?,
        }
        Ok(())
    }

    /// Waits until they have gone, since their ports hold the networks. Gives the failures.
    async fn remove_balancers(&self, listed: &[Thing], bar: &ProgressBar) -> Result<Vec<String>> {
        let (mut count, mut moved, mut cause) =
            (listed.len(), Instant::now(), "Octavia does not finish".to_owned());
        loop {
            let mut left = self.balancers().await?;
            left.retain(|it| listed.iter().any(|thing| thing.label().id == it.id));
            if left.len() < count {
                bar.inc((count - left.len()) as u64);
                (count, moved) = (left.len(), Instant::now());
            }
            if left.is_empty() || moved.elapsed() > PATIENCE {
                return Ok(left.iter().map(|it| format!("the load balancer {}: {cause}", it.id)).collect());
            }
            for balancer in left.into_iter().filter(|it| !it.provisioning_status.starts_with("PENDING")) {
                cause = self
                    .remove_one(&Thing::Balancer(balancer))
                    .await
                    .err()
                    .map_or(cause, |it| it.to_string());
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn remove_port(&self, port: &Port) -> Result<()> {
        if port.is_router_interface() {
            return Ok(self.neutron.remove_interface(&port.device_id, &port.id).await?);
        }
        Ok(self.neutron.delete_port_or_subport(&port.id).await?)
    }

    async fn remove_network(&self, network: &Network) -> Result<()> {
        let mut ports = self.neutron.ports(&[("network_id", &network.id)]).await?;
        ports.retain(|port| port.network_id == network.id);
        // Somebody's VM must not lose its router.
        if let Some(port) = ports.iter().find(|port| !port.device_owner.starts_with("network:")) {
            bail!("the port {} ({:?}) is still on it", port.id, port.device_owner);
        }
        for port in ports.iter().filter(|port| port.is_router_interface()) {
            self.remove_port(port).await?;
        }
        Ok(self.neutron.delete_network(&network.id).await?)
    }
}
