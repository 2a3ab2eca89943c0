//! Finds or makes the router, the subnets, the subnet pool and the security groups.

mod groups;

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use kuryr_cloud::{
    Cloud, Error, Mark, Ownership, Priority,
    abilities::OVN,
    identity::Identity,
    neutron::{AllocationPool, Gateway, Interface, Label, Network, Neutron},
    octavia::Octavia,
};

use super::{Step, account, nodes, ranges::Ranges};
use crate::{
    cli::InitArgs,
    node_groups::{self, Need},
    snapshot::Snapshot,
    terminal::{Finding, progress},
};

/// The IDs for kuryr.conf. What does not apply is empty.
#[derive(Default)]
pub struct Built {
    pub project: String,
    pub router: String,
    pub external_network: String,
    pub pod_subnet: String,
    pub pool: String,
    pub group: String,
    pub service_subnet: String,
    pub provider: String,
    pub host_subnet: String,
    /// The ranges of cluster IPs that the nodes' own ports need routes for.
    pub host_routes: Vec<IpNet>,
    /// Those of nodes that are VMs.
    pub node_subnets: Vec<String>,
    /// The group that their ports get.
    pub node_group: String,
    /// What their own groups lack.
    pub lacking: Option<Finding>,
    /// Another controller serves LoadBalancer Services that have no class.
    pub shares_load_balancers: bool,
}

pub struct Builder<'a> {
    args: &'a InitArgs,
    neutron: Neutron,
    octavia: Octavia,
    project: String,
    ownership: Ownership,
    /// The most that a new network may have.
    mtu: Option<u32>,
    pub mark: String,
    pub identity: Identity,
    pub steps: Vec<Step>,
}

impl<'a> Builder<'a> {
    pub async fn new(cloud: &Cloud, args: &'a InitArgs, cluster_id: &str) -> Result<Self> {
        let identity = cloud.identity().await?;
        let project = identity.account.project.clone();
        ensure!(!project.is_empty(), "the cloud {:?} must name a project", args.cloud);
        let (neutron, octavia) = (
            cloud.neutron(Priority::Urgent),
            cloud.octavia(&kuryr_config::Config::from_text("")?.octavia_defaults),
        );
        let ownership = Ownership::new(cluster_id, Vec::new(), false);
        let mark = ownership.describe(Mark::Init);
        Ok(Self { args, neutron, octavia, project, mark, identity, ownership, mtu: None, steps: Vec::new() })
    }

    /// All that can refuse comes before the first create.
    pub async fn build(&mut self, ranges: &Ranges, cluster: &Snapshot, needs: &[Need]) -> Result<Built> {
        let _busy = progress("Preparing the cloud", 0);
        let vms = nodes::find(&self.neutron, &self.project, cluster, &self.args.node_subnet).await?;
        let (of_vms, hosts) = (vms.subnets, IpNet::V4(self.args.host_range.trunc()));
        self.mtu = vms.mtu;
        let nodes = cluster.nodes.values().flat_map(|node| {
            let addresses = node.addresses.iter().filter_map(|text| text.parse::<IpAddr>().ok());
            addresses.map(|address| (format!("the node {}", node.name), address.into()))
        });
        let subnets = of_vms.iter().map(|subnet| ("the nodes' subnet".to_owned(), subnet.cidr));
        let provider = self.provider().await?;
        let own_ports = of_vms.is_empty().then(|| ("--host-range".to_owned(), hosts));
        ranges.check(nodes.chain(subnets).chain(own_ports), provider.is_some())?;
        self.steps =
            account::raise_quotas(&self.neutron, &self.project, cluster.nodes.len(), self.args).await?;
        let (router, external_network) = self.router(vms.router).await?;
        let mut built = Built { project: self.project.clone(), router, external_network, ..Built::default() };
        built.node_subnets = of_vms.into_iter().map(|subnet| subnet.id).collect();
        if built.node_subnets.is_empty() {
            built.host_subnet = self.subnet("kuryr-hosts", hosts, None, &built.router).await?;
            built.host_routes = ranges.beyond_service_subnet(provider.is_some());
        }
        if let Some(provider) = provider {
            let (range, own) = (ranges.services.into(), Some(ranges.neutron_s_half()));
            built.service_subnet = self.subnet("kuryr-services", range, own, &built.router).await?;
            built.provider = provider;
        }
        if self.args.flat {
            built.pod_subnet = self.subnet("kuryr-pods", ranges.pods.into(), None, &built.router).await?;
        } else {
            built.pool = self.pool(ranges).await?;
        }
        built.group = self.pod_group().await?;
        let unmet = node_groups::unmet(&self.neutron, &vms.parents, needs).await?;
        built.lacking = node_groups::finding(&unmet, vms.parents.len());
        if !self.args.keep_node_groups {
            built.node_group = self.node_group(&vms.parents, needs, !unmet.is_empty()).await?;
            built.lacking = built.lacking.map(|it| {
                Finding::warning(
                    format!(
                        "the VMs' own security groups lack these rules, so their ports get the group {}",
                        node_groups::NAME
                    ),
                    format!(
                        "none is needed. To do without that group, pass --keep-node-groups, and {}",
                        it.fix
                    ),
                )
                .about(it.items)
            });
        }
        Ok(built)
    }

    /// `None` in a cloud without Octavia.
    async fn provider(&self) -> Result<Option<String>> {
        let wanted = self.args.provider.as_deref();
        let offer = match self.octavia.offer().await {
            Err(error) if error.is_not_in_catalog() && wanted.is_none() => return Ok(None),
            offer => offer?,
        };
        let lack = || {
            format!(
                "the cloud has no Octavia provider {:?}; it offers {:?}",
                wanted.unwrap_or_default(),
                offer.providers
            )
        };
        Ok(Some(offer.choose(wanted, OVN).with_context(lack)?.to_owned()))
    }

    fn own(&self, name: &'static str) -> [(&'static str, &str); 3] {
        [("project_id", &self.project), ("description", &self.mark), ("name", name)]
    }

    /// Gives the ID, or nothing in a dry run.
    async fn ensure(
        &mut self,
        (kind, name): (&'static str, &str),
        found: Option<String>,
        create: impl AsyncFnOnce(&Neutron, Label) -> Result<String, Error>,
    ) -> Result<String> {
        let label = Label { project_id: &self.project, name, description: &self.mark };
        let (id, outcome) = match found {
            Some(id) => (id, "found"),
            None if self.args.dry_run => (String::new(), "would be created"),
            None => (create(&self.neutron, label).await?, "created"),
        };
        self.steps.push(Step { kind, name: name.to_owned(), id: id.clone(), outcome });
        Ok(id)
    }

    /// With its external network. Pods on VMs must be on the VMs' own.
    async fn router(&mut self, of_vms: Option<String>) -> Result<(String, String)> {
        let found = match of_vms {
            None => self.neutron.routers(&self.own("kuryr")).await?.pop(),
            Some(id) => Some(self.neutron.router(&id).await?),
        };
        let gateway = match &found {
            Some(router) => router.external_gateway_info.clone(),
            None => self.gateway().await?,
        };
        let external = gateway.as_ref().map(|gateway| gateway.network_id.clone()).unwrap_or_default();
        let (id, name) = found.map_or((None, "kuryr".into()), |router| (Some(router.id), router.name));
        let create = async |neutron: &Neutron, label: Label<'_>| {
            Ok(neutron.create_router(label, gateway).await?.id.clone())
        };
        Ok((self.ensure(("router", &name), id, create).await?, external))
    }

    async fn gateway(&self) -> Result<Option<Gateway>> {
        let all = self.neutron.networks(&[("router:external", "true")]).await?;
        let wanted = self.args.external_network.as_ref();
        let fitting =
            all.iter().filter(|it| wanted.is_none_or(|wanted| [&it.id, &it.name].contains(&wanted)));
        let names = Vec::from_iter(all.iter().map(|it| &it.name));
        match Vec::from_iter(fitting)[..] {
            [network] => Ok(Some(Gateway { network_id: network.id.clone() })),
            [] if wanted.is_none() => Ok(None),
            _ => bail!("pass one of these as --external-network: {names:?}"),
        }
    }

    async fn subnet(
        &mut self,
        name: &'static str,
        range: IpNet,
        own: Option<(IpAddr, AllocationPool)>,
        router: &String,
    ) -> Result<String> {
        let found = self.neutron.networks(&self.own(name)).await?.pop().map(|network| network.id);
        let create = async |neutron: &Neutron, label: Label<'_>| {
            Ok(neutron.create_network(label, None).await?.id.clone())
        };
        let network = self.ensure(("network", name), found, create).await?;
        let (found, mut interface) = (self.neutron.subnets(&self.own(name)).await?.pop(), None);
        if let Some(most) = self.mtu.filter(|_| found.is_none() && !self.args.dry_run) {
            for own in
                &mut self.neutron.marked::<Network>(&self.ownership, Mark::Init, &[("id", &network)]).await?
            {
                self.neutron.limit_mtu(own, most).await?;
            }
        }
        if let Some(subnet) = &found {
            let earlier = subnet.cidr;
            ensure!(earlier == range, "an earlier run gave {name} the range {earlier}, not {range}");
            interface = self.neutron.routers_of(subnet).await?.contains(router).then(String::new);
        }
        let create = async |neutron: &Neutron, label: Label<'_>| {
            Ok(neutron.create_subnet_at(label, &network, range, own).await?.id)
        };
        let id = self.ensure(("subnet", name), found.map(|subnet| subnet.id), create).await?;
        let attach = async |neutron: &Neutron, _: Label<'_>| {
            neutron.add_interface(router, Interface::Subnet(&id)).await.map(|()| String::new())
        };
        self.ensure(("router interface", &range.to_string()), interface, attach).await?;
        Ok(id)
    }

    async fn pool(&mut self, ranges: &Ranges) -> Result<String> {
        let (name, range) = ("kuryr-pods", IpNet::V4(ranges.pods));
        let found = self.neutron.subnet_pools(&self.own(name)).await?.pop();
        if let Some(pool) = found.as_ref().filter(|pool| !pool.prefixes.contains(&range)) {
            bail!("an earlier run gave {name} the range {:?}, not {range}", pool.prefixes);
        }
        let create = async |neutron: &Neutron, label: Label<'_>| {
            Ok(neutron.create_subnet_pool(label, range, ranges.namespace_length()).await?.id)
        };
        self.ensure(("subnet pool", name), found.map(|pool| pool.id), create).await
    }
}
