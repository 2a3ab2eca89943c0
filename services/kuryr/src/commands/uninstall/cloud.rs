//! What bears the cluster's mark in Neutron and Octavia. Nothing else is touched.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail, ensure};
use kuryr_cloud::{
    Cloud, Error, Marks, Priority,
    neutron::{Network, Neutron, Port},
    octavia::{Collection, Octavia},
};
use kuryr_config::{Config, Sources};
use tokio::time::{Instant, sleep};

use super::Consent;

/// How long Octavia may go without finishing any load balancer.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Leftovers {
    neutron: Neutron,
    octavia: Option<Octavia>,
    marks: Marks,
}

/// One that will not go must not keep the others.
struct Progress {
    consent: Consent,
    failures: Vec<String>,
}

impl Progress {
    async fn remove(&mut self, what: String, removal: impl Future<Output = Result<()>>) -> Result<()> {
        if self.consent.to(&what)? {
            self.failures.extend(removal.await.err().map(|error| format!("{what}: {error:#}")));
        }
        Ok(())
    }
}

/// A cloud without the extension has none.
fn if_offered<T>(listed: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    listed.or_else(|error| if error.is_unknown_or_forbidden() { Ok(Vec::new()) } else { Err(error) })
}

impl Leftovers {
    /// Logs in, so that bad credentials stop the command before it has changed anything.
    pub async fn new(config: &Config, sources: Sources, cluster_id: &str) -> Result<Self> {
        let cloud = Cloud::from_sources(sources, &mut Default::default())?;
        cloud.authenticate().await?;
        Ok(Self {
            neutron: cloud.neutron(Priority::Urgent),
            octavia: config.kubernetes.services.then(|| cloud.octavia(&config.octavia_defaults)),
            marks: Marks::new(cluster_id, vec![format!("kuryr-cluster={cluster_id}")]),
        })
    }

    fn is_ours(&self, description: &str) -> bool {
        // That of a Service's floating IP begins as the original's did.
        let description = description.replacen("kuryr_lb ", "kuryr ", 1);
        description == self.marks.description || self.marks.detail(&description).is_some()
    }

    /// Each kind goes before those that it uses.
    pub async fn remove(&self, consent: Consent) -> Result<()> {
        let (neutron, marked) = (&self.neutron, [("description", &*self.marks.description)]);
        let mut run = Progress { consent, failures: Vec::new() };
        for ip in neutron.floating_ips(&[]).await?.iter().filter(|it| self.is_ours(&it.description)) {
            let what = format!("the floating IP {}", ip.floating_ip_address);
            run.remove(what, async { Ok(neutron.delete_floating_ip(&ip.id).await?) }).await?;
        }
        if let Some(octavia) = &self.octavia {
            self.remove_balancers(octavia, &mut run).await?;
        }
        // A filter matches only a whole description, and some say more.
        let ports = [neutron.ports(&marked).await?, neutron.ports(&[("tags", &self.marks.tags[0])]).await?];
        let ports = BTreeMap::from_iter(ports.iter().flatten().map(|port| (&port.id, port)));
        for port in ports.into_values().filter(|it| self.is_ours(&it.description)) {
            run.remove(format!("the port {} ({})", port.id, port.device_id), self.remove_port(port)).await?;
        }
        for network in neutron.networks(&marked).await?.iter().filter(|it| self.is_ours(&it.description)) {
            run.remove(format!("the network {:?}", network.name), self.remove_network(network)).await?;
        }
        for router in neutron.routers(&marked).await?.iter().filter(|it| self.is_ours(&it.description)) {
            let what = format!("the router {:?}", router.name);
            run.remove(what, async { Ok(neutron.delete_router(&router.id).await?) }).await?;
        }
        for group in neutron.security_groups(&marked).await?.iter().filter(|it| self.is_ours(&it.description))
        {
            let what = format!("the security group {:?}", group.name);
            run.remove(what, async { Ok(neutron.delete_security_group(&group.id).await?) }).await?;
        }
        let address_groups = if_offered(neutron.address_groups(&marked).await)?;
        for group in address_groups.iter().filter(|it| self.is_ours(&it.description)) {
            let what = format!("the address group {:?}", group.name);
            run.remove(what, async { Ok(neutron.delete_address_group(&group.id).await?) }).await?;
        }
        let policies = if_offered(neutron.qos_policies(&marked).await)?;
        for policy in policies.iter().filter(|it| self.is_ours(&it.description)) {
            let what = format!("the QoS policy {:?}", policy.name);
            run.remove(what, async { Ok(neutron.delete_qos_policy(&policy.id).await?) }).await?;
        }
        ensure!(
            run.failures.is_empty(),
            "these are left; run this again later:\n{}",
            run.failures.join("\n")
        );
        Ok(())
    }

    /// Waits until they have gone, since their ports hold the networks.
    async fn remove_balancers(&self, octavia: &Octavia, run: &mut Progress) -> Result<()> {
        let ours = async || {
            let all = octavia.load_balancers(&[]).await?.into_iter();
            anyhow::Ok(Vec::from_iter(all.filter(|it| self.is_ours(&it.description))))
        };
        let (mut left, mut moved) = (ours().await?, Instant::now());
        for balancer in &left {
            run.consent.to(format!("the load balancer {:?}", balancer.name))?;
        }
        while run.consent.0 && !left.is_empty() {
            let mut refusal = None;
            for balancer in left.iter().filter(|it| !it.provisioning_status.starts_with("PENDING")) {
                refusal = octavia.delete(Collection::LoadBalancers, &balancer.id).await.err().or(refusal);
            }
            sleep(Duration::from_secs(1)).await;
            let before = std::mem::replace(&mut left, ours().await?).len();
            if left.len() < before {
                moved = Instant::now();
            } else if moved.elapsed() > PATIENCE {
                let cause = refusal.map_or("Octavia does not finish".into(), |error| error.to_string());
                run.failures.extend(left.drain(..).map(|it| format!("the load balancer {}: {cause}", it.id)));
            }
        }
        Ok(())
    }

    async fn remove_port(&self, port: &Port) -> Result<()> {
        if port.is_router_interface() {
            return Ok(self.neutron.remove_interface(&port.device_id, &port.id).await?);
        }
        let Err(error) = self.neutron.delete_port(&port.id).await else { return Ok(()) };
        let trunk = error.holding_trunk().ok_or(error)?;
        self.neutron.remove_subports(&trunk, std::slice::from_ref(&port.id)).await?;
        Ok(self.neutron.delete_port(&port.id).await?)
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
