//! Finds out what the cloud offers to Services.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use kube::Client;
use kuryr_cloud::{
    Error,
    abilities::{AMPHORA, Offer},
    neutron::{Neutron, Port, Subnet, VALUES_PER_FILTER},
    octavia::Octavia,
};
use kuryr_config::Config;
use kuryr_runtime::k8s::cluster_ip_ranges;

use crate::model::capabilities::{Capabilities, NoBalancers};

/// Addresses that Neutron has or may hand out, inside the ranges from which Kubernetes hands out cluster IPs.
fn clashes(subnet: &Subnet, dhcp_ports: &[Port], ranges: &[IpNet]) -> Vec<String> {
    let (id, mut problems) = (&subnet.id, Vec::new());
    let ranges = ranges.iter().filter(|range| range.addr().is_ipv4() == subnet.cidr.addr().is_ipv4());
    // Nodes serve a further range without the subnet.
    let holds_none = ranges.clone().all(|range| !subnet.cidr.contains(range));
    for range in ranges {
        let inside = format!("inside the cluster IP range {range}");
        if holds_none {
            problems.push(format!("the service subnet {} does not hold the cluster IP range {range}; set service_subnet to one that does", subnet.cidr));
        }
        if let Some(gateway) = subnet.gateway_ip.filter(|gateway| range.contains(gateway)) {
            problems.push(format!(
                "the service subnet's gateway {gateway} is {inside}; take the subnet off its router, run \
                 `openstack subnet set --gateway ADDRESS {id}` with one outside it, and add it again"
            ));
        }
        let pools = subnet.allocation_pools.iter();
        for pool in pools.filter(|pool| pool.start <= range.broadcast() && pool.end >= range.network()) {
            problems.push(format!(
                "the service subnet's allocation pool {}-{} reaches {inside}; run `openstack subnet set \
                 --no-allocation-pool --allocation-pool start=FIRST,end=LAST {id}` with addresses outside it",
                pool.start, pool.end
            ));
        }
        let addresses = dhcp_ports.iter().flat_map(|port| &port.fixed_ips).map(|ip| ip.ip_address);
        for ip in addresses.filter(|ip| range.contains(ip)) {
            problems
                .push(format!("a DHCP port has {ip}, {inside}; run `openstack subnet set --no-dhcp {id}`"));
        }
    }
    problems
}

pub struct Discovery<'a> {
    pub config: &'a Config,
    pub neutron: &'a Neutron,
    pub octavia: &'a Octavia,
    pub client: &'a Client,
}

impl Discovery<'_> {
    /// With the provider for new load balancers. If none is configured, that is Amphora as in the original.
    pub async fn offer(&self) -> Result<(Offer, String)> {
        let (offer, wanted) =
            (self.octavia.offer().await?, self.config.kubernetes.octavia_provider.as_deref());
        let provider = offer.choose(wanted, AMPHORA).map(str::to_owned).with_context(|| {
            let (wanted, option) =
                (wanted.unwrap_or_default(), "[kubernetes] endpoints_driver_octavia_provider");
            format!("Octavia has no provider {wanted:?}; set {option} to one of {:?}", offer.providers)
        })?;
        Ok((offer, provider))
    }

    pub(super) async fn read(&self) -> Result<Capabilities> {
        let Self { config, neutron, .. } = self;
        if config.neutron_defaults.service_subnets().is_empty() {
            let lack = "load balancers are off: they need Octavia, and [neutron_defaults] service_subnet";
            bail!(NoBalancers(lack));
        }
        let is_absent = |error: &anyhow::Error| error.downcast_ref().is_some_and(Error::is_not_in_catalog);
        let (offer, provider) = match self.offer().await {
            Err(error) if is_absent(&error) && !config.lb.balances_all => {
                bail!(NoBalancers("the cloud's catalog has no Octavia for this region and interface"))
            }
            offer => offer?,
        };
        let (mut service_subnets, mut problems, mut routed) = (Vec::new(), Vec::new(), BTreeSet::new());
        let ranges = cluster_ip_ranges(self.client).await;
        for id in config.neutron_defaults.service_subnets() {
            let unreadable = || format!("cannot read the service subnet {id} of [neutron_defaults]");
            let subnet = neutron.subnet(&id).await.with_context(unreadable)?;
            problems.extend(self.inspect(&subnet, &ranges, &mut routed).await?);
            service_subnets.push((id, subnet.cidr));
        }
        routed.extend(config.neutron_defaults.pod_subnets());
        routed.extend(config.pod_vif_nested.worker_nodes_subnets.clone());
        routed.retain(|id| service_subnets.iter().all(|(own, _)| own != id));
        let mut subnets = Vec::new();
        for ids in Vec::from_iter(&routed).chunks(VALUES_PER_FILTER) {
            let found = neutron.subnets(&Vec::from_iter(ids.iter().map(|id| ("id", id.as_str())))).await?;
            subnets.extend(found.into_iter().filter(|it| routed.contains(&it.id)).map(|it| (it.id, it.cidr)));
        }
        let mut pools = Vec::new();
        for id in config.namespace_subnet.pools.iter().filter(|_| config.kubernetes.namespace_subnets) {
            pools.extend(neutron.subnet_pool(id).await?.prefixes);
        }
        Ok(Capabilities { offer, provider, service_subnets, subnets, pools, problems })
    }

    /// Returns a service subnet's problems, and adds the subnets of its routers to `routed`.
    pub async fn inspect(
        &self,
        subnet: &Subnet,
        ranges: &[IpNet],
        routed: &mut BTreeSet<String>,
    ) -> Result<Vec<String>> {
        let owners = ["network:dhcp", "network:distributed"].map(|owner| ("device_owner", owner));
        let dhcp_ports =
            self.neutron.ports(&[&owners[..], &[("network_id", &subnet.network_id)]].concat()).await?;
        let mut problems = clashes(subnet, &dhcp_ports, ranges);

        let routers = self.neutron.routers_of(subnet).await?;
        for router in &routers {
            let mut ports = self.neutron.ports(&[("device_id", router)]).await?;
            ports.retain(Port::is_router_interface);
            routed.extend(ports.into_iter().flat_map(|port| port.fixed_ips).map(|ip| ip.subnet_id));
        }
        let flat = !self.config.kubernetes.namespace_subnets;
        let pod_subnet =
            self.config.neutron_defaults.pod_subnets().into_iter().find(|id| flat && !routed.contains(id));
        match (routers.first(), pod_subnet) {
            (None, _) => problems.push(format!("the service subnet is on no router; run `openstack router add subnet ROUTER {}`", subnet.id)),
            (Some(router), Some(pods)) => problems.push(format!(
                "the pod subnet is not on the service subnet's router; run `openstack router add subnet {router} {pods}`"
            )),
            _ => {}
        }

        Ok(problems)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neutron_s_own_addresses_must_lie_outside_the_cluster_ip_range() {
        let problems = |gateway: &str, start: &str| {
            let subnet = serde_json::json!({
                "id": "s", "name": "", "network_id": "n", "cidr": "10.96.0.0/16", "gateway_ip": gateway,
                "allocation_pools": [{"start": start, "end": "10.96.255.253"}],
            });
            clashes(&serde_json::from_value(subnet).unwrap(), &[], &["10.96.0.0/17".parse().unwrap()])
        };
        assert_eq!(problems("10.96.255.254", "10.96.128.0"), Vec::<String>::new());
        let found = problems("10.96.0.1", "10.96.127.255");
        assert!(found[0].contains("--gateway") && found[1].contains("--allocation-pool"), "{found:?}");
    }

    #[test]
    fn the_service_subnet_must_hold_one_cluster_ip_range_and_need_not_hold_further_ones() {
        let subnet = serde_json::json!({
            "id": "s", "name": "", "network_id": "n", "cidr": "10.96.0.0/16", "allocation_pools": [],
        });
        let subnet = serde_json::from_value(subnet).unwrap();
        let ranges = ["10.200.0.0/24", "10.96.0.0/17"].map(|range| range.parse().unwrap());
        assert_eq!([clashes(&subnet, &[], &ranges).len(), clashes(&subnet, &[], &ranges[..1]).len()], [0, 1]);
    }
}
