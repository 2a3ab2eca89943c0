//! Reads what the settings name only by its ID.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use kuryr_cloud::neutron::Neutron;
use kuryr_config::Config;

use crate::{desired::exposed::Site, model::rule::Rule};

/// The rules of each of `pod_security_groups`.
pub async fn defaults(neutron: &Neutron, config: &Config) -> Result<BTreeMap<String, BTreeSet<Rule>>> {
    let (ids, mut all) = (&config.neutron_defaults.pod_security_groups, BTreeMap::new());
    if !ids.is_empty() {
        let groups =
            neutron.security_groups(&Vec::from_iter(ids.iter().map(|id| ("id", id.as_str())))).await?;
        let groups = groups.into_iter().filter(|group| ids.contains(&group.id));
        all.extend(groups.map(|group| (group.id, group.rules.iter().map(Rule::from).collect())));
    }
    ensure!(ids.iter().all(|id| all.contains_key(id)), "Neutron does not have them all");
    Ok(all)
}

pub async fn read(neutron: &Neutron, config: &Config) -> Result<Site> {
    let (settings, mut inside) = (&config.neutron_defaults, Vec::new());
    let mut routers = BTreeSet::from_iter(config.namespace_subnet.pod_router.clone());
    for id in config.namespace_subnet.pools.iter().filter(|_| config.kubernetes.namespace_subnets) {
        inside.extend(neutron.subnet_pool(id).await?.prefixes);
    }
    let of_nodes =
        config.host_port.subnets.iter().chain(&config.pod_vif_nested.worker_nodes_subnets).cloned();
    for id in Vec::from_iter(of_nodes.chain(settings.pod_subnets()).chain(settings.service_subnets())) {
        let subnet = neutron.subnet(&id).await?;
        inside.push(subnet.cidr);
        if routers.is_empty() {
            routers.extend(neutron.routers_of(&subnet).await?);
        }
    }
    // VMs on these are the pods' neighbours.
    for router in &routers {
        let ports = neutron.ports(&[("device_id", router)]).await?;
        let interfaces = ports.into_iter().filter(|it| it.device_id == *router && it.is_router_interface());
        for ip in Vec::from_iter(interfaces.flat_map(|port| port.fixed_ips)) {
            if !inside.iter().any(|range| range.contains(&ip.ip_address)) {
                inside.push(neutron.subnet(&ip.subnet_id).await?.cidr);
            }
        }
    }
    Ok(Site { defaults: defaults(neutron, config).await?, inside: IpNet::aggregate(&inside) })
}
