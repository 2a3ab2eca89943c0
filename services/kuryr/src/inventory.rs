//! What bears a cluster's mark in Neutron, Octavia and Barbican. Nothing else is touched.

mod removal;

use std::{collections::BTreeSet, fmt};

use anyhow::Result;
use kuryr_cloud::{
    Cloud, Error, ErrorKind, Mark, Marked, Owned, Ownership, Priority,
    barbican::{Barbican, Secret},
    identity::{ApplicationCredential, Identity},
    neutron::{
        AddressGroup, AddressPair, FloatingIp, Network, Neutron, Port, QosPolicy, Router, SecurityGroup,
        SubnetPool,
    },
    octavia::{LoadBalancer, Octavia},
};
use kuryr_config::Config;
use kuryr_ipam_port::Reservation;
use serde::Serialize;

use crate::terminal::progress;

/// In the order in which they can be removed.
pub enum Resource {
    FloatingIp(Owned<FloatingIp>),
    Balancer(Owned<LoadBalancer>),
    Certificate(Owned<Secret>),
    /// A VM's port, and the pairs that stay on it.
    Pairs(Port, Vec<AddressPair>),
    Port(Owned<Port>),
    Network(Owned<Network>),
    SubnetPool(Owned<SubnetPool>),
    Router(Owned<Router>),
    Group(Owned<SecurityGroup>),
    AddressGroup(Owned<AddressGroup>),
    Qos(Owned<QosPolicy>),
    Credential(Owned<ApplicationCredential>),
}

#[derive(Serialize)]
pub struct Label<'a> {
    pub kind: &'static str,
    pub id: &'a str,
    pub name: &'a str,
}

impl Resource {
    pub fn label(&self) -> Label<'_> {
        let (kind, id, name) = match self {
            Self::FloatingIp(it) => ("floating IP", &it.id, &it.floating_ip_address),
            Self::Balancer(it) => ("load balancer", &it.id, &it.name),
            Self::Certificate(it) => ("certificate", &it.reference, &it.name),
            Self::Pairs(it, _) => ("address pairs of Kuryr's on the port", &it.id, &it.name),
            Self::Port(it) => ("port", &it.id, &it.device_id),
            Self::Network(it) => ("network", &it.id, &it.name),
            Self::SubnetPool(it) => ("subnet pool", &it.id, &it.name),
            Self::Router(it) => ("router", &it.id, &it.name),
            Self::Group(it) => ("security group", &it.id, &it.name),
            Self::AddressGroup(it) => ("address group", &it.id, &it.name),
            Self::Qos(it) => ("QoS policy", &it.id, &it.name),
            Self::Credential(it) => ("application credential", &it.id, &it.name),
        };
        Label { kind, id, name }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Label { kind, id, name } = self.label();
        write!(f, "the {kind} {id} ({name:?})")
    }
}

/// A cloud without the service or the extension has none.
fn if_offered<T>(listed: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    match listed {
        Err(error) if error.is_unknown_or_forbidden() || error.kind() == ErrorKind::Config => Ok(Vec::new()),
        listed => listed,
    }
}

pub struct Inventory {
    pub neutron: Neutron,
    pub octavia: Octavia,
    barbican: Barbican,
    identity: Identity,
    /// The operator's own router, which is never deleted.
    lent_router: Option<String>,
    pub ownership: Ownership,
    /// Whether what `kuryr init` made counts. It outlasts `kuryr uninstall`.
    pub with_init: bool,
}

impl Inventory {
    /// Logs in, so that bad credentials stop a command before it has changed anything.
    pub async fn new(config: &Config, cloud: &Cloud, cluster_id: &str) -> Result<Self> {
        Ok(Self {
            neutron: cloud.neutron(Priority::Urgent),
            octavia: cloud.octavia(&config.octavia_defaults),
            barbican: cloud.barbican(),
            identity: cloud.identity().await?,
            lent_router: config.ingress.l7_router_uuid.clone(),
            ownership: Ownership::new(cluster_id, Vec::new(), false),
            with_init: false,
        })
    }

    fn ours<T: Marked>(&self, listed: Vec<T>) -> impl Iterator<Item = Owned<T>> {
        let is_meant = |mark: Mark| self.with_init || mark != Mark::Init;
        listed.into_iter().filter_map(move |it| self.ownership.claim_if(it, is_meant))
    }

    async fn balancers(&self) -> Result<Vec<Owned<LoadBalancer>>> {
        let all = match self.octavia.load_balancers(&[]).await {
            // It is not in the catalog, or this account was never meant to use it.
            Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::Forbidden) => Vec::new(),
            listed => listed?,
        };
        Ok(self.ours(all).filter(|it| self.lent_router.as_ref() != Some(&it.id)).collect())
    }

    /// Those of ours that `is_meant`, after the address pairs that they have put on others.
    async fn ports(&self, is_meant: impl Fn(&Port) -> bool) -> Result<Vec<Resource>> {
        // A filter matches only a whole description, and not every Neutron takes tags in a create call.
        let all = self.neutron.ports(&[]).await?;
        let (ports, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|it| self.ownership.mark(&it.description).is_some() && is_meant(it));
        let ports = Vec::from_iter(self.ours(ports));
        let macs = BTreeSet::from_iter(ports.iter().map(|it| (&it.network_id, &it.mac_address)));
        let reservations = Vec::from_iter(ports.iter().filter_map(|it| Reservation::of(it, &self.ownership)));
        let mut resources = Vec::new();
        for vm in others {
            let mut pairs = vm.allowed_address_pairs.clone();
            pairs.retain(|pair| {
                !macs.contains(&(&vm.network_id, &pair.mac_address))
                    && !reservations.iter().any(|it| it.owns(&vm, pair))
            });
            resources.extend((pairs != vm.allowed_address_pairs).then_some(Resource::Pairs(vm, pairs)));
        }
        resources.extend(ports.into_iter().map(Resource::Port));
        Ok(resources)
    }

    /// The ports and the address pairs of the forwarding addresses that VMs and adopted ports have.
    pub async fn forwarding(&self) -> Result<Vec<Resource>> {
        self.ports(|port| Reservation::of(port, &self.ownership).is_some()).await
    }

    pub async fn list(&self) -> Result<Vec<Resource>> {
        let (neutron, _busy) = (&self.neutron, progress("Reading the cloud", 0));
        let descriptions = [Mark::Cluster, Mark::Init].map(|mark| self.ownership.describe(mark));
        let marked = descriptions.each_ref().map(|text| ("description", text.as_str()));
        let mut resources =
            Vec::from_iter(self.ours(neutron.floating_ips(&[]).await?).map(Resource::FloatingIp));
        resources.extend(self.balancers().await?.into_iter().map(Resource::Balancer));
        let secrets = if_offered(self.barbican.secrets(&format!("{} ", self.ownership.description)).await)?;
        resources.extend(self.ours(secrets).map(Resource::Certificate));
        resources.extend(self.ports(|_| true).await?);
        resources.extend(self.ours(neutron.networks(&marked).await?).map(Resource::Network));
        let pools = if_offered(neutron.subnet_pools(&marked).await)?;
        resources.extend(self.ours(pools).map(Resource::SubnetPool));
        resources.extend(self.ours(neutron.routers(&marked).await?).map(Resource::Router));
        resources.extend(self.ours(neutron.security_groups(&marked).await?).map(Resource::Group));
        let address_groups = if_offered(neutron.address_groups(&marked).await)?;
        resources.extend(self.ours(address_groups).map(Resource::AddressGroup));
        resources.extend(self.ours(if_offered(neutron.qos_policies(&marked).await)?).map(Resource::Qos));
        // An application credential cannot delete one.
        if self.with_init && !self.identity.account.is_delegated {
            resources
                .extend(self.ours(if_offered(self.identity.credentials().await)?).map(Resource::Credential));
        }
        Ok(resources)
    }
}
