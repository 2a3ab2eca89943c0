//! What bears a cluster's mark in Neutron, Octavia and Barbican. Nothing else is touched.

mod removal;

use std::{collections::BTreeSet, fmt};

use anyhow::Result;
use kuryr_cloud::{
    Cloud, Error, ErrorKind, Marks, Priority,
    barbican::{Barbican, Secret},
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
pub enum Thing {
    FloatingIp(FloatingIp),
    Balancer(LoadBalancer),
    Certificate(Secret),
    /// A VM's port, and the pairs that stay on it.
    Pairs(Port, Vec<AddressPair>),
    Port(Port),
    Network(Network),
    SubnetPool(SubnetPool),
    Router(Router),
    Group(SecurityGroup),
    AddressGroup(AddressGroup),
    Qos(QosPolicy),
}

#[derive(Serialize)]
pub struct Label<'a> {
    pub kind: &'static str,
    pub id: &'a str,
    pub name: &'a str,
}

impl Thing {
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
        };
        Label { kind, id, name }
    }
}

impl fmt::Display for Thing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Label { kind, id, name } = self.label();
        write!(f, "the {kind} {id} ({name:?})")
    }
}

/// The description of what `kuryr init` makes. No service takes it for its own, and it outlasts `kuryr uninstall`.
pub fn mark_of_init(cluster_id: &str) -> String {
    format!("kuryr init cluster={cluster_id}")
}

/// The cluster that any of our descriptions names.
pub fn cluster_of(description: &str) -> Option<&str> {
    let starts = ["kuryr cluster=", "kuryr_lb cluster=", "kuryr init cluster="];
    starts.iter().find_map(|start| description.strip_prefix(start))?.split(' ').next()
}

/// A cloud without the service or the extension has none.
fn if_offered<T>(listed: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    match listed {
        Err(error) if error.is_unknown_or_forbidden() || error.kind() == ErrorKind::Config => Ok(Vec::new()),
        listed => listed,
    }
}

pub struct Estate {
    pub neutron: Neutron,
    pub octavia: Octavia,
    barbican: Barbican,
    has_services: bool,
    /// The operator's own router, which is never deleted.
    lent_router: Option<String>,
    pub marks: Marks,
    /// Of the resources that count: the services', and maybe those of `kuryr init`.
    descriptions: Vec<String>,
}

impl Estate {
    /// Logs in, so that bad credentials stop a command before it has changed anything.
    pub async fn new(config: &Config, cloud: &Cloud, cluster_id: &str) -> Result<Self> {
        cloud.authenticate().await?;
        let marks = Marks::new(cluster_id, Vec::new());
        Ok(Self {
            neutron: cloud.neutron(Priority::Urgent),
            octavia: cloud.octavia(&config.octavia_defaults),
            barbican: cloud.barbican(),
            has_services: config.kubernetes.services,
            lent_router: config.ingress.l7_router_uuid.clone(),
            descriptions: vec![marks.description.clone()],
            marks,
        })
    }

    pub fn with_what_init_made(mut self, cluster_id: &str) -> Self {
        self.descriptions.push(mark_of_init(cluster_id));
        self
    }

    fn is_ours(&self, description: &String) -> bool {
        // That of a Service's floating IP begins as the original's did.
        self.descriptions.contains(description)
            || self.marks.is_ours(&description.replacen("kuryr_lb ", "kuryr ", 1))
    }

    async fn balancers(&self) -> Result<Vec<LoadBalancer>> {
        let mut all = match self.has_services {
            true => match self.octavia.load_balancers(&[]).await {
                Err(error) if error.kind() == ErrorKind::Config => Vec::new(), // it is not in the catalog
                listed => listed?,
            },
            false => Vec::new(),
        };
        all.retain(|it| self.is_ours(&it.description) && self.lent_router.as_ref() != Some(&it.id));
        Ok(all)
    }

    /// Those of ours that `is_meant`, after the address pairs that they have put on others.
    async fn ports(&self, is_meant: impl Fn(&Port) -> bool) -> Result<Vec<Thing>> {
        // A filter matches only a whole description, and not every Neutron takes tags in a create call.
        let (ports, others): (Vec<_>, Vec<_>) = self
            .neutron
            .ports(&[])
            .await?
            .into_iter()
            .partition(|it| self.is_ours(&it.description) && is_meant(it));
        let macs = BTreeSet::from_iter(ports.iter().map(|it| (&it.network_id, &it.mac_address)));
        let reservations = Vec::from_iter(ports.iter().filter_map(|it| Reservation::of(it, &self.marks)));
        let mut things = Vec::new();
        for vm in others {
            let mut pairs = vm.allowed_address_pairs.clone();
            pairs.retain(|pair| {
                !macs.contains(&(&vm.network_id, &pair.mac_address))
                    && !reservations.iter().any(|it| it.owns(&vm, pair))
            });
            things.extend((pairs != vm.allowed_address_pairs).then_some(Thing::Pairs(vm, pairs)));
        }
        things.extend(ports.into_iter().map(Thing::Port));
        Ok(things)
    }

    /// The ports and the address pairs of the forwarding addresses that VMs and adopted ports have.
    pub async fn forwarding(&self) -> Result<Vec<Thing>> {
        self.ports(|port| Reservation::of(port, &self.marks).is_some()).await
    }

    pub async fn list(&self) -> Result<Vec<Thing>> {
        let (neutron, _busy) = (&self.neutron, progress("Reading the cloud", 0));
        let marked = Vec::from_iter(self.descriptions.iter().map(|text| ("description", text.as_str())));
        macro_rules! ours {
            ($kind:path, $listed:expr) => {
                $listed.into_iter().filter(|it| self.is_ours(&it.description)).map($kind)
            };
        }
        let mut things = Vec::from_iter(ours!(Thing::FloatingIp, neutron.floating_ips(&[]).await?));
        things.extend(self.balancers().await?.into_iter().map(Thing::Balancer));
        let secrets = if_offered(self.barbican.secrets(&format!("{} ", self.marks.description)).await)?;
        things.extend(secrets.into_iter().map(Thing::Certificate));
        things.extend(self.ports(|_| true).await?);
        things.extend(ours!(Thing::Network, neutron.networks(&marked).await?));
        things.extend(ours!(Thing::SubnetPool, if_offered(neutron.subnet_pools(&marked).await)?));
        things.extend(ours!(Thing::Router, neutron.routers(&marked).await?));
        things.extend(ours!(Thing::Group, neutron.security_groups(&marked).await?));
        things.extend(ours!(Thing::AddressGroup, if_offered(neutron.address_groups(&marked).await)?));
        things.extend(ours!(Thing::Qos, if_offered(neutron.qos_policies(&marked).await)?));
        Ok(things)
    }
}
