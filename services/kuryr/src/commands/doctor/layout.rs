//! The networks that the configuration names: that they exist, their ranges, their routes and their MTUs.

use std::collections::BTreeSet;

use anyhow::Result;
use ipnet::IpNet;
use kuryr_cloud::{
    abilities::OVN,
    neutron::{Neutron, Subnet},
};
use kuryr_config::{Config, GroupsDriver, VifDriver};
use kuryr_lb::Discovery;
use kuryr_runtime::k8s::cluster_ip_ranges;

use super::{Doctor, Report};
use crate::terminal::Finding;

#[derive(Default)]
struct Layout {
    /// With namespaces' own subnets, none.
    pods: Vec<Subnet>,
    services: Vec<Subnet>,
    nodes: Vec<Subnet>,
    pools: Vec<IpNet>,
    cluster_ips: Vec<IpNet>,
    missing: Vec<Finding>,
    stateless_groups: Vec<String>,
}

impl Layout {
    async fn read(neutron: &Neutron, config: &Config) -> Result<Self> {
        let mut layout = Self::default();
        let (defaults, own_subnets) = (&config.neutron_defaults, config.kubernetes.namespace_subnets);
        let mut note = |exists: bool, kind: &str, id: &String| {
            let fix =
                format!("correct that ID in kuryr.conf; `openstack {kind} list` shows what the account sees");
            let finding = Finding::failure(format!("there is no {kind} {id}"), fix);
            layout.missing.extend((!exists).then_some(finding));
        };
        let of_nodes = config.pod_vif_nested.worker_nodes_subnets.iter().chain(&config.host_port.subnets);
        for (is_used, ids, found) in [
            (!own_subnets, defaults.pod_subnets(), &mut layout.pods),
            (config.kubernetes.services, defaults.service_subnets(), &mut layout.services),
            (true, Vec::from_iter(BTreeSet::from_iter(of_nodes.cloned())), &mut layout.nodes),
        ] {
            for id in ids.iter().filter(|_| is_used) {
                let subnet = neutron.subnets(&[("id", id)]).await?.pop();
                note(subnet.is_some(), "subnet", id);
                found.extend(subnet);
            }
        }
        for id in config.namespace_subnet.pools.iter().filter(|_| own_subnets) {
            let pool = neutron.subnet_pools(&[("id", id)]).await?.pop();
            note(pool.is_some(), "subnet pool", id);
            layout.pools.extend(pool.into_iter().flat_map(|pool| pool.prefixes));
        }
        for id in &defaults.pod_security_groups {
            let group = neutron.security_groups(&[("id", id)]).await?.pop();
            note(group.is_some(), "security group", id);
            layout.stateless_groups.extend(group.filter(|it| it.stateful == Some(false)).map(|it| it.id));
        }
        if let Some(id) = &defaults.external_svc_net {
            note(!neutron.networks(&[("id", id)]).await?.is_empty(), "network", id);
        }
        if let Some(id) = config.namespace_subnet.pod_router.as_ref().filter(|_| own_subnets) {
            note(!neutron.routers(&[("id", id)]).await?.is_empty(), "router", id);
        }
        Ok(layout)
    }
}

/// Says which of the resources that the configuration names are not there.
pub async fn missing_resources(neutron: &Neutron, config: &Config) -> Result<Vec<String>> {
    Ok(Layout::read(neutron, config).await?.missing.into_iter().map(|finding| finding.details).collect())
}

impl Doctor<'_> {
    pub(super) fn discovery(&self) -> Discovery<'_> {
        Discovery { config: self.config, neutron: &self.neutron, octavia: &self.octavia, client: self.client }
    }

    pub(super) async fn check_layout(&self, report: &mut Report) {
        let mut layout = match Layout::read(&self.neutron, self.config).await {
            Ok(layout) => Layout { cluster_ips: cluster_ip_ranges(self.client).await, ..layout },
            Err(error) => return report.add("resources", Err(error)),
        };
        report.add("resources", Ok(std::mem::take(&mut layout.missing)));
        report.add("groups", Ok(self.stateless_groups(&layout)));
        report.add("network types", self.network_types(&layout).await);
        report.add("ranges", Ok(self.overlaps(&layout)));
        report.add("service subnet", self.service_subnets(&layout).await);
        report.add("routes", self.routes(&layout).await);
        report.add("MTU", self.mtus(&layout).await);
        let pods = Vec::from_iter(layout.pods.iter().map(|it| it.cidr).chain(layout.pools));
        report.add("node groups", self.node_groups(&pods).await);
    }

    fn stateless_groups(&self, layout: &Layout) -> Vec<Finding> {
        let finding = |id| {
            let details = format!(
                "the security group {id} is stateless, and no port can have it beside one of Kuryr's"
            );
            let fix = "name a stateful one in [neutron_defaults] pod_security_groups";
            match self.config.kubernetes.groups_driver {
                GroupsDriver::Default => Finding::warning(details, fix),
                _ => Finding::failure(details, fix),
            }
        };
        layout.stateless_groups.iter().map(finding).collect()
    }

    /// The OVN provider keeps load balancers off such networks' switches. Only an admin sees the types.
    async fn network_types(&self, layout: &Layout) -> Result<Vec<Finding>> {
        let mut found = Vec::new();
        if self.makes_balancers() && self.discovery().offer().await.is_ok_and(|(_, provider)| provider == OVN)
        {
            for id in BTreeSet::from_iter(layout.pods.iter().chain(&layout.services).map(|it| &it.network_id))
            {
                let network = self.neutron.network(id).await?;
                let kind = &network.segment.kind;
                found.extend(["vlan", "flat"].contains(&kind.as_str()).then(|| {
                    Finding::warning(
                        format!("the network {:?} is {kind}, where the provider ovn translates only on the router: its \
                                 clients may miss a load balancer, or need an egress rule for its address", network.name),
                        "use a Geneve network, or the provider amphora",
                    )
                }));
            }
        }
        Ok(found)
    }

    fn overlaps(&self, layout: &Layout) -> Vec<Finding> {
        let named = [("pod", &layout.pods), ("service", &layout.services), ("nodes'", &layout.nodes)];
        let subnets =
            named.into_iter().flat_map(|(whose, all)| all.iter().map(move |subnet| (whose, subnet)));
        let subnets =
            subnets.map(|(whose, it)| (format!("the {whose} subnet {}", it.cidr), it.cidr, Some(&it.id)));
        let pools = layout.pools.iter().map(|it| (format!("the subnet pool's {it}"), *it, None));
        // They may overlap each other, and the service subnet has its own check.
        let mut cluster_ips = IpNet::aggregate(&layout.cluster_ips);
        cluster_ips.retain(|range| {
            !layout.services.iter().any(|it| it.cidr.contains(range) || range.contains(&it.cidr))
        });
        let cluster_ips = cluster_ips.into_iter().map(|it| (format!("the cluster IP range {it}"), it, None));
        let ranges = Vec::from_iter(subnets.chain(pools).chain(cluster_ips));
        let mut found = Vec::new();
        for (at, (one, range, id)) in ranges.iter().enumerate() {
            // MACVLAN pods are on the nodes' own subnet.
            let others = ranges[at + 1..].iter().filter(|other| id.is_none() || other.2 != *id);
            for (other, ..) in others.filter(|other| range.contains(&other.1) || other.1.contains(range)) {
                let details = format!("{one} overlaps {other}");
                found.push(Finding::failure(details, "give one of them another range"));
            }
            let holds =
                |address: &String| address.parse::<std::net::IpAddr>().is_ok_and(|it| range.contains(&it));
            let is_for_nodes = layout.nodes.iter().any(|subnet| subnet.cidr == *range);
            let nodes =
                self.cluster.nodes.values().filter(|node| !is_for_nodes && node.addresses.iter().any(holds));
            let nodes = Vec::from_iter(
                nodes.filter(|it| self.driver_of(it) != VifDriver::NestedMacvlan).map(|it| it.name.clone()),
            );
            let finding =
                Finding::failure(format!("{one} holds the addresses of nodes"), "give it another range");
            found.extend((!nodes.is_empty()).then(|| finding.about(nodes)));
        }
        found
    }

    async fn service_subnets(&self, layout: &Layout) -> Result<Vec<Finding>> {
        let mut problems = Vec::new();
        for subnet in &layout.services {
            problems
                .extend(self.discovery().inspect(subnet, &layout.cluster_ips, &mut BTreeSet::new()).await?);
        }
        Ok(problems.into_iter().map(Finding::of_problem).collect())
    }

    async fn routes(&self, layout: &Layout) -> Result<Vec<Finding>> {
        let router = match layout.pods.first() {
            Some(subnet) => self.neutron.gateways_of(subnet).await?.pop(),
            None => self.config.namespace_subnet.pod_router.clone(),
        };
        let Some(router) = router else {
            let unrouted = |subnet: &Subnet| {
                let fix = format!("openstack router add subnet ROUTER {}", subnet.id);
                Finding::warning(format!("the pod subnet {} is on no router", subnet.cidr), fix)
            };
            return Ok(layout.pods.iter().map(unrouted).collect());
        };
        let mut found = Vec::new();
        for subnet in layout.nodes.iter().chain(&layout.services) {
            if !self.neutron.routers_of(subnet).await?.contains(&router) {
                found.push(Finding::failure(
                    format!("the subnet {} is not on the pods' router, so it cannot reach them", subnet.cidr),
                    format!("openstack router add subnet {router} {}", subnet.id),
                ));
            }
        }
        let gateway =
            self.neutron.routers(&[("id", &router)]).await?.pop().and_then(|it| it.external_gateway_info);
        if let Some(external) = &self.config.neutron_defaults.external_svc_net
            && gateway.is_none_or(|gateway| gateway.network_id != *external)
        {
            found.push(Finding::failure(
                "the pods' router has no gateway on external_svc_net, so no floating IP can lead to it",
                format!("openstack router set --external-gateway {external} {router}"),
            ));
        }
        Ok(found)
    }

    /// A VM's link cannot carry a larger one, and OVN's routers drop what does not fit.
    async fn mtus(&self, layout: &Layout) -> Result<Vec<Finding>> {
        let mut of_pods =
            Vec::from_iter(self.cluster.ledgers().flat_map(|(_, it)| &it.subnets).map(|subnet| subnet.mtu));
        for subnet in &layout.pods {
            of_pods.extend(self.neutron.network(&subnet.network_id).await?.mtu);
        }
        let cap = self.config.neutron_defaults.network_device_mtu.unwrap_or(u32::MAX);
        let Some(of_networks) = of_pods.into_iter().max() else { return Ok(Vec::new()) };
        let of_pods = of_networks.min(cap);
        let (others, mut found) = (layout.nodes.iter().chain(&layout.services), Vec::new());
        for id in BTreeSet::from_iter(others.map(|subnet| &subnet.network_id)) {
            let network = self.neutron.network(id).await?;
            let has_trunks =
                self.uses(VifDriver::NestedVlan) && layout.nodes.iter().any(|it| it.network_id == *id);
            // Neutron compares the networks themselves, whatever the links have.
            if let Some(mtu) = network.mtu.filter(|mtu| has_trunks && *mtu < of_networks) {
                found.push(Finding::failure(
                    format!("a network of pods has the MTU {of_networks}, so no trunk on {:?}, with {mtu}, takes its ports", network.name),
                    format!("run `openstack network set --mtu {mtu} NETWORK` for each network of pods"),
                ));
                continue;
            }
            found.extend(network.mtu.filter(|mtu| *mtu < of_pods).map(|mtu| {
                Finding::failure(
                    format!("pods have the MTU {of_pods}, and the network {:?} only {mtu}", network.name),
                    format!(
                        "set [neutron_defaults] network_device_mtu = {mtu}, or run `openstack network set --mtu \
                         {of_pods} {id}`"
                    ),
                )
            }));
        }
        Ok(found)
    }
}
