//! Joins a namespace's subnets to the shared router, and to their project's own.

use anyhow::{Context, Result, bail};
use jiff::{SignedDuration, Timestamp};
use kuryr_cloud::{
    Error, ErrorKind, Mark, Owned, Priority,
    neutron::{HostRoute, Interface, Network, Neutron, NewPort, Port, Router, Subnet, SubnetPool, WantedIp},
};

use super::{NetworkController, take_turn};
use crate::live::now;

/// The name of the shared router's port on a subnet whose gateway is a project's router.
const SIDE_PORT: &str = "kuryr-pod-router";

async fn ports_on(neutron: &Neutron, network: &Network, filters: &[(&str, &str)]) -> Result<Vec<Port>> {
    let mut ports = neutron.ports(&[filters, &[("network_id", &network.id)]].concat()).await?;
    ports.retain(|port| port.network_id == network.id);
    Ok(ports)
}

/// Neutron lists an interface long before the call that adds it has told the switches, and we may have given up on
/// that call. Some interfaces never turn ACTIVE, so age counts too.
pub(super) fn may_be_unfinished(interface: &Port, now: Timestamp) -> bool {
    const SLOWEST_CALL: SignedDuration = SignedDuration::from_secs(90);
    let is_young = |made: Timestamp| now.duration_since(made).abs() < SLOWEST_CALL;
    interface.status != "ACTIVE" && interface.created_at.parse().is_ok_and(is_young)
}

async fn interfaces(neutron: &Neutron, network: &Network) -> Result<Vec<Port>> {
    let mut ports = ports_on(neutron, network, &Port::ROUTER_OWNERS.map(|it| ("device_owner", it))).await?;
    ports.retain(Port::is_router_interface);
    Ok(ports)
}

impl NetworkController {
    pub(super) fn pod_router(&self) -> &str {
        self.config.namespace_subnet.pod_router.as_deref().unwrap_or_default()
    }

    /// For subnets that are to have a project's router: makes the shared router's port, and routes the cluster's
    /// ranges to it. That comes before any pod's port, since a pod gets its routes only once.
    pub(super) async fn route_hosts(
        &self,
        subnets: &mut [Subnet],
        network: &Network,
        pools: &[SubnetPool],
    ) -> Result<()> {
        if !self.config.namespace_subnet.router_per_project {
            return Ok(());
        }
        let neutron = self.neutron.urgent();
        let mut ranges: Vec<_> = pools.iter().flat_map(|pool| pool.prefixes.clone()).collect();
        let services = self.config.neutron_defaults.service_subnets();
        for id in services.iter().chain(&self.config.pod_vif_nested.worker_nodes_subnets) {
            ranges.push(self.neutron.subnet(id, Priority::Urgent).await?.cidr);
        }
        let (routed, sides) =
            (interfaces(&neutron, network).await?, self.side_ports(&neutron, network).await?);
        for subnet in subnets {
            let is_gateway = |port: &Port| {
                port.device_id == self.pod_router() && port.address_on(&subnet.id) == subnet.gateway_ip
            };
            // It was made before the option was set.
            if routed.iter().any(is_gateway) {
                continue;
            }
            let nexthop = match sides.iter().find_map(|port| port.address_on(&subnet.id)) {
                Some(address) => address,
                None => {
                    let port = NewPort {
                        project_id: network.project_id.clone(),
                        network_id: network.id.clone(),
                        addresses: vec![WantedIp { subnet_id: subnet.id.clone(), ip_address: None }],
                        name: SIDE_PORT.to_owned(),
                        description: self.neutron.ownership.description.clone(),
                        ..NewPort::default()
                    };
                    let made = neutron.create_ports(&port, 1).await?;
                    let address = made.iter().find_map(|port| port.address_on(&subnet.id));
                    address.context("the router's port has no address")?
                }
            };
            let own_family = ranges.iter().filter(|range| range.addr().is_ipv4() == nexthop.is_ipv4());
            let wanted = own_family.map(|range| HostRoute { destination: *range, nexthop });
            let missing: Vec<_> = wanted.filter(|route| !subnet.host_routes.contains(route)).collect();
            if !missing.is_empty() {
                let mut routes = subnet.host_routes.clone();
                routes.retain(|route| missing.iter().all(|new| new.destination != route.destination));
                *subnet = neutron.set_host_routes(&subnet.id, &[routes, missing].concat()).await?;
            }
        }
        Ok(())
    }

    async fn side_ports(&self, neutron: &Neutron, network: &Network) -> Result<Vec<Port>> {
        let mut ports = ports_on(neutron, network, &[("name", SIDE_PORT)]).await?;
        ports.retain(|port| port.name == SIDE_PORT && port.description == self.neutron.ownership.description);
        ports.sort_by_key(|port| (!port.is_router_interface(), port.created_at.clone()));
        Ok(ports)
    }

    /// Returns the router that is the subnets' gateway.
    pub(super) async fn route(
        &self,
        network: &Network,
        subnets: &[Subnet],
        was_routed: bool,
    ) -> Result<String> {
        let (neutron, shared) = (self.neutron.urgent(), self.pod_router());
        // Only a network that was there before can have any.
        let routed =
            if network.subnets.is_empty() { Vec::new() } else { interfaces(&neutron, network).await? };
        let own_router = self.config.namespace_subnet.router_per_project;
        let sides = if own_router { self.side_ports(&neutron, network).await? } else { Vec::new() };
        let mut gateways = Vec::new();
        for subnet in subnets {
            let gateway = routed.iter().find(|port| port.address_on(&subnet.id) == subnet.gateway_ip);
            gateways.push(match gateway {
                Some(port) if !was_routed && may_be_unfinished(port, now()) => {
                    bail!("Neutron is still adding the router interface {}", port.id)
                }
                Some(port) => port.device_id.clone(),
                None => {
                    let _alone = if own_router { take_turn(&self.routing).await } else { None };
                    let router = match own_router {
                        true => self.project_router(&network.project_id).await?,
                        false => shared.into(),
                    };
                    neutron.add_interface(&router, Interface::Subnet(&subnet.id)).await?;
                    router
                }
            });
        }
        // Last: OVN's provider copies a network's load balancers to each router that it joins.
        for subnet in subnets {
            let side = sides.iter().find(|port| port.address_on(&subnet.id).is_some());
            if let Some(port) = side.filter(|port| !port.is_router_interface()) {
                neutron.add_interface(shared, Interface::Port(&port.id)).await?;
            }
        }
        Ok(gateways.into_iter().next().unwrap_or_default())
    }

    pub(super) async fn project_routers(&self, filters: &[(&str, &str)]) -> Result<Vec<Owned<Router>>> {
        let neutron = self.neutron.urgent();
        let mut routers = neutron.marked::<Router>(&self.neutron.ownership, Mark::Cluster, filters).await?;
        routers.retain(|router| router.id != self.pod_router());
        Ok(routers)
    }

    async fn project_router(&self, project: &str) -> Result<String> {
        let neutron = self.neutron.urgent();
        let found = self.project_routers(&[("project_id", project)]).await?;
        let found = found.into_iter().filter(|router| router.project_id == project);
        let mut router = match found.min_by_key(|router| (router.created_at.clone(), router.id.clone())) {
            Some(router) => router,
            None => {
                let gateway = neutron.router(self.pod_router()).await?.external_gateway_info;
                let name = format!("kuryr/{project}");
                neutron.create_router(self.neutron.ownership.label(project, &name), gateway).await?
            }
        };
        neutron.complete_tags(&self.neutron.ownership, &mut router).await?;
        Ok(router.into_inner().id)
    }

    pub(super) async fn delete_router_if_unused(&self, router: &Owned<Router>) -> Result<(), Error> {
        let (neutron, _alone) = (self.neutron.background(), take_turn(&self.routing).await);
        if neutron.ports(&[("device_id", &router.id)]).await?.iter().any(Port::is_router_interface) {
            return Ok(());
        }
        tracing::info!("deleting the router {}, which has no subnet left", router.id);
        match neutron.delete(router).await {
            // Another replica has just given it one.
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            deleted => deleted,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_that_is_only_listed_counts_once_it_is_active_or_old() {
        for (status, made, is_unfinished) in
            [("DOWN", "10:21:53", true), ("ACTIVE", "10:21:53", false), ("DOWN", "10:20:00", false)]
        {
            let port =
                serde_json::json!({"id": "a", "status": status, "created_at": format!("2026-12-26T{made}Z")});
            let (port, now) =
                (serde_json::from_value(port).unwrap(), "2026-12-26T10:22:24Z".parse().unwrap());
            assert_eq!(may_be_unfinished(&port, now), is_unfinished, "{status} since {made}");
        }
    }
}
