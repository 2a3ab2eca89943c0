//! What bears the cluster's mark in Neutron, Octavia and Barbican. Nothing else is touched.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, bail, ensure};
use kuryr_cloud::{
    Cloud, Error, ErrorKind, Marks, Origin, Priority,
    barbican::Barbican,
    neutron::{Network, Neutron, Port, PortChange},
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
    barbican: Option<Barbican>,
    /// The operator's own router, which is never deleted.
    lent_router: Option<String>,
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
        let cloud = Cloud::open(Origin::Files(sources), &mut Default::default())?;
        cloud.authenticate().await?;
        let leftovers = Self {
            neutron: cloud.neutron(Priority::Urgent),
            octavia: config.kubernetes.services.then(|| cloud.octavia(&config.octavia_defaults)),
            barbican: config.ingress.is_on().then(|| cloud.barbican()),
            lent_router: config.ingress.l7_router_uuid.clone(),
            marks: Marks::new(cluster_id, Vec::new()),
        };
        // Without its certificates, a listener there would fail, and the operator's own hosts with it.
        if let Some((octavia, id)) = leftovers.octavia.as_ref().zip(leftovers.lent_router.as_ref()) {
            ensure!(
                !octavia.pools(id).await?.iter().any(|pool| leftovers.is_ours(&pool.description)),
                "Kuryr still has pools on your router {id}; delete the Ingresses and Routes while it runs"
            );
        }
        Ok(leftovers)
    }

    fn is_ours(&self, description: &str) -> bool {
        // That of a Service's floating IP begins as the original's did.
        self.marks.is_ours(&description.replacen("kuryr_lb ", "kuryr ", 1))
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
        if let Some(barbican) = &self.barbican {
            let secrets = match barbican.secrets(&format!("{} ", self.marks.description)).await {
                Err(error) if error.kind() == ErrorKind::Config => Vec::new(), // it is not in the catalog
                listed => listed?,
            };
            for secret in secrets {
                let what = format!("the certificate {}", secret.reference);
                run.remove(what, async { Ok(barbican.delete(&secret.reference).await?) }).await?;
            }
        }
        // A filter matches only a whole description, and not every Neutron takes tags in a create call.
        let (ports, others): (Vec<_>, Vec<_>) =
            neutron.ports(&[]).await?.into_iter().partition(|it| self.is_ours(&it.description));
        let macs = BTreeSet::from_iter(ports.iter().map(|it| (&it.network_id, &it.mac_address)));
        for vm in &others {
            let mut pairs = vm.allowed_address_pairs.clone();
            pairs.retain(|pair| !macs.contains(&(&vm.network_id, &pair.mac_address)));
            if pairs != vm.allowed_address_pairs {
                let change = PortChange { allowed_address_pairs: Some(pairs), ..PortChange::default() };
                let update = neutron.update_port(&vm.id, &change, Some(vm.revision_number));
                let what = format!("the pods' address pairs on the port {}", vm.id);
                // Only the ports show which pairs are ours, so none goes after a failure here.
                if consent.to(what)? {
                    update.await?;
                }
            }
        }
        for port in &ports {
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
            anyhow::Ok(Vec::from_iter(
                all.filter(|it| self.is_ours(&it.description) && self.lent_router.as_ref() != Some(&it.id)),
            ))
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
