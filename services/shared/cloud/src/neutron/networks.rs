//! Networks, subnets, subnet pools and routers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Label, Neutron, Port, Resource};
use crate::call::or_empty;
use crate::{Error, Owned};

pub(super) const NETWORK: Resource =
    Resource { one: "network", many: "networks", tags: "network_tags", not_found: "NetworkNotFound" };
pub(super) const SUBNET: Resource =
    Resource { one: "subnet", many: "subnets", tags: "subnet_tags", not_found: "SubnetNotFound" };
pub(super) const POOL: Resource = Resource {
    one: "subnetpool",
    many: "subnetpools",
    tags: "subnetpool_tags",
    not_found: "SubnetPoolNotFound",
};
pub(super) const ROUTER: Resource =
    Resource { one: "router", many: "routers", tags: "router_tags", not_found: "RouterNotFound" };

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Network {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    pub mtu: Option<u32>,
    #[serde(default, deserialize_with = "or_empty", rename = "router:external")]
    pub external: bool,
    #[serde(default, deserialize_with = "or_empty")]
    pub subnets: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub tags: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub created_at: String,
    /// Only admins see these two. A network has one segment of its own, or a list.
    #[serde(flatten)]
    pub segment: Segment,
    #[serde(default, deserialize_with = "or_empty")]
    pub segments: Vec<Segment>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Segment {
    #[serde(default, deserialize_with = "or_empty", rename = "provider:network_type")]
    pub kind: String,
    #[serde(default, deserialize_with = "or_empty", rename = "provider:physical_network")]
    pub physnet: String,
    #[serde(default, deserialize_with = "or_empty", rename = "provider:segmentation_id")]
    pub id: u32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Subnet {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    pub network_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub subnetpool_id: String,
    pub cidr: IpNet,
    pub gateway_ip: Option<IpAddr>,
    #[serde(default, deserialize_with = "or_empty")]
    pub enable_dhcp: bool,
    #[serde(default, deserialize_with = "or_empty")]
    pub dns_nameservers: Vec<IpAddr>,
    #[serde(default, deserialize_with = "or_empty")]
    pub host_routes: Vec<HostRoute>,
    #[serde(default, deserialize_with = "or_empty")]
    pub allocation_pools: Vec<AllocationPool>,
    #[serde(default, deserialize_with = "or_empty")]
    pub tags: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub created_at: String,
}

impl Subnet {
    /// How many addresses Neutron can hand out. It saturates where Kubernetes' integers end.
    pub fn size(&self) -> u64 {
        let number = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let sizes =
            self.allocation_pools.iter().map(|pool| number(pool.end).saturating_sub(number(pool.start)));
        sizes.fold(0, |sum: u128, size| sum.saturating_add(size).saturating_add(1)).min(i32::MAX as u128)
            as u64
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct HostRoute {
    pub destination: IpNet,
    pub nexthop: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct AllocationPool {
    pub start: IpAddr,
    pub end: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct SubnetPool {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    pub ip_version: u8,
    pub prefixes: Vec<IpNet>,
    /// Neutron sends it as a number or as text, by version.
    default_prefixlen: Value,
}

impl SubnetPool {
    pub fn default_length(&self) -> u32 {
        self.default_prefixlen.to_string().trim_matches('"').parse().unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Router {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    pub external_gateway_info: Option<Gateway>,
    #[serde(default, deserialize_with = "or_empty")]
    pub tags: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub created_at: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Gateway {
    pub network_id: String,
}

impl Label<'_> {
    /// Fields that are null are left to Neutron.
    pub(super) fn with(self, fields: Value) -> Value {
        let mut body = json!(self);
        for (key, value) in fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            body[key] = value.clone();
        }
        body
    }
}

/// How a router is joined to a subnet.
#[derive(Clone, Copy, Debug, Serialize)]
pub enum Interface<'a> {
    /// At the subnet's gateway address.
    #[serde(rename = "subnet_id")]
    Subnet(&'a str),
    #[serde(rename = "port_id")]
    Port(&'a str),
}

impl Neutron {
    pub async fn network(&self, id: &str) -> Result<Network, Error> {
        self.get(NETWORK, id).await
    }

    pub async fn networks(&self, filters: &[(&str, &str)]) -> Result<Vec<Network>, Error> {
        self.list(NETWORK, filters.to_vec()).await
    }

    pub async fn create_network(&self, label: Label<'_>, mtu: Option<u32>) -> Result<Owned<Network>, Error> {
        self.create(NETWORK, label.with(json!({ "mtu": mtu }))).await.map(Owned)
    }

    pub async fn subnet(&self, id: &str) -> Result<Subnet, Error> {
        self.get(SUBNET, id).await
    }

    pub async fn subnets(&self, filters: &[(&str, &str)]) -> Result<Vec<Subnet>, Error> {
        self.list(SUBNET, filters.to_vec()).await
    }

    /// Without DHCP, and with the pool's default length unless one is given.
    pub async fn create_subnet(
        &self,
        label: Label<'_>,
        network: &str,
        pool: &SubnetPool,
        length: Option<u32>,
    ) -> Result<Subnet, Error> {
        let fields = json!({
            "network_id": network, "subnetpool_id": pool.id, "ip_version": pool.ip_version,
            "prefixlen": length, "enable_dhcp": false,
        });
        self.create(SUBNET, label.with(fields)).await
    }

    /// Without DHCP. `own` gives the gateway, and the only addresses that Neutron may hand out.
    pub async fn create_subnet_at(
        &self,
        label: Label<'_>,
        network: &str,
        cidr: IpNet,
        own: Option<(IpAddr, AllocationPool)>,
    ) -> Result<Subnet, Error> {
        let (gateway, pool) = own.unzip();
        let fields = json!({
            "network_id": network, "cidr": cidr, "ip_version": if cidr.addr().is_ipv4() { 4 } else { 6 },
            "enable_dhcp": false, "gateway_ip": gateway, "allocation_pools": pool.map(|pool| [pool]),
        });
        self.create(SUBNET, label.with(fields)).await
    }

    pub async fn set_host_routes(&self, id: &str, routes: &[HostRoute]) -> Result<Subnet, Error> {
        self.update(SUBNET, id, json!({ "host_routes": routes }), None).await
    }

    pub async fn subnet_pool(&self, id: &str) -> Result<SubnetPool, Error> {
        self.get(POOL, id).await
    }

    pub async fn subnet_pools(&self, filters: &[(&str, &str)]) -> Result<Vec<SubnetPool>, Error> {
        self.list(POOL, filters.to_vec()).await
    }

    pub async fn create_subnet_pool(
        &self,
        label: Label<'_>,
        range: IpNet,
        length: u8,
    ) -> Result<SubnetPool, Error> {
        self.create(POOL, label.with(json!({ "prefixes": [range], "default_prefixlen": length }))).await
    }

    /// The IDs of the routers that a subnet is on.
    pub async fn routers_of(&self, subnet: &Subnet) -> Result<Vec<String>, Error> {
        let owners = Port::ROUTER_OWNERS.map(|owner| ("device_owner", owner));
        let ports = self.ports(&[&owners[..], &[("network_id", &subnet.network_id)]].concat()).await?;
        let ports = ports
            .into_iter()
            .filter(|port| port.is_router_interface() && port.address_on(&subnet.id).is_some());
        Ok(Vec::from_iter(BTreeSet::from_iter(ports.map(|port| port.device_id))))
    }

    pub async fn router(&self, id: &str) -> Result<Router, Error> {
        self.get(ROUTER, id).await
    }

    pub async fn routers(&self, filters: &[(&str, &str)]) -> Result<Vec<Router>, Error> {
        self.list(ROUTER, filters.to_vec()).await
    }

    pub async fn create_router(
        &self,
        label: Label<'_>,
        gateway: Option<Gateway>,
    ) -> Result<Owned<Router>, Error> {
        self.create(ROUTER, label.with(json!({ "external_gateway_info": gateway }))).await.map(Owned)
    }

    pub async fn add_interface(&self, router: &str, interface: Interface<'_>) -> Result<(), Error> {
        self.change_interface(router, "add_router_interface", interface).await
    }

    /// Deletes the port too. Succeeds also if it is already gone.
    pub async fn remove_interface(&self, port: &Owned<Port>) -> Result<(), Error> {
        match self
            .change_interface(&port.device_id, "remove_router_interface", Interface::Port(&port.id))
            .await
        {
            Err(error) if error.kind() == crate::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    async fn change_interface(
        &self,
        router: &str,
        action: &str,
        interface: Interface<'_>,
    ) -> Result<(), Error> {
        let mut call = self.call(Method::PUT, "router_interface", &["routers", router, action]);
        call.body = Some(json!(interface));
        self.client.send(&call).await.map(drop)
    }
}
