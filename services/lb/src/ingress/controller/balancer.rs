//! The router's load balancer: finding it, reading it, making it, and its floating IP.

use anyhow::{Context, Result, ensure};
use kuryr_cloud::abilities::OVN;
use kuryr_cloud::{
    Error, Mark, Owned, Ownership,
    neutron::{FloatingIp, NewFloatingIp},
    octavia::{LoadBalancer, Managed},
};
use kuryr_records::router::Spec;
use serde_json::{Value, json};

use super::IngressController;
use crate::{
    ingress::layout::Layout,
    model::{capabilities::Capabilities, tree::failed, write::Write},
    octavia::Clients,
};

impl IngressController {
    pub(super) fn own_router(&self, balancer: &LoadBalancer) -> Option<Owned<LoadBalancer>> {
        // An admin is shown every project's, and anyone can copy a description.
        let fits = self.cloud.config.neutron_defaults.service_subnets().contains(&balancer.vip_subnet_id)
            && self.is_router_s_project(&balancer.project_id)
            && self.cloud.config.ingress.l7_router_uuid.as_ref() != Some(&balancer.id);
        self.cloud.ownership.claim(balancer.clone(), Mark::Router).filter(|_| fits)
    }

    pub(super) fn managed(&self, balancer: &LoadBalancer, record: &Spec) -> Result<Managed> {
        let lent = || Ownership::borrow_router(balancer.clone(), &self.cloud.config.ingress, record);
        self.own_router(balancer).map(Managed::Owned).or_else(lent).context("the router is not Kuryr's")
    }

    fn is_router_s_project(&self, project: &String) -> bool {
        self.cloud.config.neutron_defaults.project.as_ref().is_none_or(|own| own == project)
    }

    /// Whether it is an operator's that the configuration no longer names.
    pub(super) fn is_former_router(&self, balancer: &LoadBalancer) -> bool {
        self.own_router(balancer).is_none()
            && self.cloud.config.ingress.l7_router_uuid.as_ref() != Some(&balancer.id)
    }

    /// The one to work on: a former one while it is `recorded`, else the configured one, else our own.
    /// Any other of our own is deleted, but never for a mistyped ID.
    pub(super) async fn find_router(&self, recorded: &str) -> Result<Option<LoadBalancer>> {
        let (Clients { octavia, ownership, config, .. }, mut configured) = (&*self.cloud, None);
        if let Some(id) = &config.ingress.l7_router_uuid {
            let (found, option) = (octavia.load_balancer(id).await?, "[ingress] l7_router_uuid");
            let found = found.with_context(|| format!("{option}: there is no load balancer {id}"))?;
            let is_ovn = found.provider == OVN;
            ensure!(!is_ovn, "{option}: {id} is of the provider ovn, which has no L7 policies");
            configured = Some(found);
        }
        let marked = octavia.load_balancers(&[("description", &ownership.describe(Mark::Router))]).await?;
        let mut own = Vec::from_iter(marked.iter().filter_map(|balancer| self.own_router(balancer)));
        own.sort_by_key(|it| (it.id != recorded, it.provisioning_status != "ACTIVE", it.created_at.clone()));
        let mut own = own.into_iter();
        let present = configured.or_else(|| own.next().map(Owned::into_inner));
        for surplus in own.filter(|balancer| !balancer.provisioning_status.starts_with("PENDING")) {
            tracing::info!("deleting the router {}, whose place another has", surplus.id);
            octavia.delete_balancer(&surplus).await?;
        }
        if recorded.is_empty() || present.as_ref().is_some_and(|present| present.id == recorded) {
            return Ok(present);
        }
        let mut former = octavia.load_balancer(recorded).await?.filter(|it| self.is_former_router(it));
        if former.take_if(|it| failed(&it.provisioning_status)).is_some() {
            tracing::warn!("the former router {recorded} is in ERROR, so Kuryr's parts stay on it");
        }
        Ok(former.or(present))
    }

    /// A part's members or rules are taken from `earlier` if they have the same IDs, and `last` has not changed them.
    /// Otherwise each write would be followed by a read for every policy.
    pub(super) async fn read_router(
        &self,
        balancer: LoadBalancer,
        earlier: &Layout,
        last: Option<&Write>,
    ) -> Result<Layout, Error> {
        let (mut layout, is_ours) =
            (Layout::default(), |description: &str| self.cloud.ownership.router_part(description).is_some());
        for pool in self.cloud.octavia.pools(&balancer.id).await? {
            let known =
                earlier.pools.iter().find(|(it, _)| (&it.id, &it.members) == (&pool.id, &pool.members));
            let members = match known.filter(|_| last.and_then(Write::pool) != Some(&pool.id)) {
                Some((_, members)) => members.clone(),
                None if pool.members.is_empty() || !is_ours(&pool.description) => Vec::new(),
                None => self.cloud.octavia.members(&pool.id).await?,
            };
            layout.pools.push((pool, members));
        }
        for listener in self.cloud.octavia.listeners(&balancer.id).await? {
            let mut policies = Vec::new();
            for policy in self.cloud.octavia.l7_policies(&listener.id).await? {
                let mut known = earlier.listeners.iter().flat_map(|(_, policies)| policies);
                let rules = match known.find(|(it, _)| (&it.id, &it.rules) == (&policy.id, &policy.rules)) {
                    Some((_, rules)) => rules.clone(),
                    None if policy.rules.is_empty() || !is_ours(&policy.description) => Vec::new(),
                    None => self.cloud.octavia.l7_rules(&policy.id).await?,
                };
                policies.push((policy, rules));
            }
            layout.listeners.push((listener, policies));
        }
        // Octavia's order is not stable, and the choice between twins must be.
        layout.pools.sort_by(|(a, _), (b, _)| a.id.cmp(&b.id));
        Ok(Layout { balancer, ..layout })
    }

    /// Neutron picks its address, from the part of the service subnet that Kubernetes does not use.
    pub(super) async fn create_router(&self, mut body: Value, cloud: &Capabilities) -> Result<String, Error> {
        body["project_id"] = json!(self.cloud.config.neutron_defaults.project);
        body["vip_subnet_id"] = json!(cloud.router_subnet().map(|(id, _)| id));
        body["provider"] = json!(cloud.router_provider());
        self.cloud.octavia.create_balancer(body).await
    }

    /// Its floating IP, or else its VIP. Our own router is given one, which outlasts a rebuild.
    pub(super) async fn router_address(&self, balancer: &LoadBalancer) -> Result<String> {
        let Clients { neutron, ownership, config, .. } = &*self.cloud;
        let (defaults, port) = (&config.neutron_defaults, &balancer.vip_port_id);
        let exposed = self.own_router(balancer).is_some() && !balancer.vip_address.contains(':');
        let network = defaults.external_svc_net.as_ref().filter(|_| exposed);
        let keep = |at, holder: Option<&String>| holder == Some(port) || (at == 0 && network.is_some());
        let own = self.release_router_ips(keep).await?;
        let attached = neutron.floating_ips(&[("port_id", port)]).await?;
        let attached = attached.into_iter().find(|ip| ip.port_id.as_ref() == Some(port));
        let ip = match (attached, own.first(), network) {
            (Some(ip), ..) => ip,
            (None, Some(ip), _) => {
                neutron.attach_floating_ip(&ip.id, Some(port), Some(ip.revision_number)).await?
            }
            (None, None, None) => return Ok(balancer.vip_address.clone()),
            (None, None, Some(network)) => {
                let new = NewFloatingIp {
                    project_id: balancer.project_id.clone(),
                    network_id: network.clone(),
                    subnet_id: defaults.external_svc_subnet.clone(),
                    description: ownership.describe(Mark::RouterIp),
                    port_id: port.clone(),
                };
                neutron.create_floating_ip(&new).await?
            }
        };
        if let Some(mut own) = ownership.claim(ip.clone(), Mark::RouterIp) {
            neutron.complete_tags(ownership, &mut own).await?;
        }
        Ok(ip.floating_ip_address)
    }

    /// Returns those that `keep` spares, given their place and their port. The attached ones come first.
    pub(super) async fn release_router_ips(
        &self,
        keep: impl Fn(usize, Option<&String>) -> bool,
    ) -> Result<Vec<Owned<FloatingIp>>> {
        let mut ips =
            self.cloud.neutron.marked::<FloatingIp>(&self.cloud.ownership, Mark::RouterIp, &[]).await?;
        ips.retain(|ip| self.is_router_s_project(&ip.project_id));
        ips.sort_by_key(|ip| ip.port_id.is_none());
        let mut kept = Vec::new();
        for (at, ip) in ips.into_iter().enumerate() {
            if keep(at, ip.port_id.as_ref()) {
                kept.push(ip);
            } else {
                tracing::info!("releasing the router's floating IP {}", ip.floating_ip_address);
                self.cloud.neutron.delete(&ip).await?;
            }
        }
        Ok(kept)
    }
}
