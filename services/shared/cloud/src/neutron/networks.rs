//! Networks, subnets, subnet pools and routers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Label, Neutron, Port};
use crate::call::resources;
use crate::{Owned, error::Result};

resources! {
    pub struct Network {
        pub id: String,
        /// Only admins see this and `segments`. A network has one segment of its own, or a list.
        #[serde(flatten)]
        pub segment: Segment,
        ..
        pub name: String,
        pub description: String,
        pub project_id: String,
        pub mtu: Option<u32>,
        #[serde(rename = "router:external")]
        pub external: bool,
        pub subnets: Vec<String>,
        pub tags: Vec<String>,
        pub created_at: String,
        pub segments: Vec<Segment>,
        pub revision_number: u64,
    }

    pub struct Segment {
        ..
        #[serde(rename = "provider:network_type")]
        pub kind: String,
        #[serde(rename = "provider:physical_network")]
        pub physnet: String,
        #[serde(rename = "provider:segmentation_id")]
        pub id: u32,
    }

    pub struct Subnet {
        pub id: String,
        pub network_id: String,
        pub cidr: IpNet,
        ..
        pub name: String,
        pub description: String,
        pub project_id: String,
        pub subnetpool_id: String,
        pub gateway_ip: Option<IpAddr>,
        pub enable_dhcp: bool,
        pub dns_nameservers: Vec<IpAddr>,
        pub host_routes: Vec<HostRoute>,
        pub allocation_pools: Vec<AllocationPool>,
        pub tags: Vec<String>,
        pub created_at: String,
    }

    pub struct SubnetPool {
        pub id: String,
        pub ip_version: u8,
        pub prefixes: Vec<IpNet>,
        /// Neutron sends it as a number or as text, by version.
        default_prefixlen: Value,
        ..
        pub name: String,
        pub description: String,
    }

    pub struct Router {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
        pub project_id: String,
        pub external_gateway_info: Option<Gateway>,
        pub tags: Vec<String>,
        pub created_at: String,
    }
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

impl SubnetPool {
    pub fn default_length(&self) -> u32 {
        self.default_prefixlen.to_string().trim_matches('"').parse().unwrap_or(0)
    }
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
    pub async fn network(&self, id: &str) -> Result<Network> {
        self.get(id).await
    }

    pub async fn create_network(&self, label: Label<'_>, mtu: Option<u32>) -> Result<Owned<Network>> {
        self.create(label.with(json!({ "mtu": mtu }))).await.map(Owned)
    }

    /// Fails as `Stale` if it has changed since it was read.
    pub async fn rename_if_unchanged(&self, Owned(own): &mut Owned<Network>, name: &str) -> Result<()> {
        *own = self.update(&own.id, json!({"name": name}), Some(own.revision_number)).await?;
        Ok(())
    }

    /// Lowers its MTU to this, if it is above. A create cannot ask for that, not knowing the cloud's largest.
    pub async fn limit_mtu(&self, Owned(own): &mut Owned<Network>, most: u32) -> Result<()> {
        if own.mtu > Some(most) {
            *own = self.update(&own.id, json!({"mtu": most}), None).await?;
        }
        Ok(())
    }

    pub async fn subnet(&self, id: &str) -> Result<Subnet> {
        self.get(id).await
    }

    /// Without DHCP, and with the pool's default length unless one is given.
    pub async fn create_subnet(
        &self,
        label: Label<'_>,
        network: &str,
        pool: &SubnetPool,
        length: Option<u32>,
    ) -> Result<Subnet> {
        let fields = json!({
            "network_id": network, "subnetpool_id": pool.id, "ip_version": pool.ip_version,
            "prefixlen": length, "enable_dhcp": false,
        });
        self.create(label.with(fields)).await
    }

    /// Without DHCP. `own` gives the gateway, and the only addresses that Neutron may hand out.
    pub async fn create_subnet_at(
        &self,
        label: Label<'_>,
        network: &str,
        cidr: IpNet,
        own: Option<(IpAddr, AllocationPool)>,
    ) -> Result<Subnet> {
        let (gateway, pool) = own.unzip();
        let fields = json!({
            "network_id": network, "cidr": cidr, "ip_version": if cidr.addr().is_ipv4() { 4 } else { 6 },
            "enable_dhcp": false, "gateway_ip": gateway, "allocation_pools": pool.map(|pool| [pool]),
        });
        self.create(label.with(fields)).await
    }

    pub async fn set_host_routes(&self, id: &str, routes: &[HostRoute]) -> Result<Subnet> {
        self.update(id, json!({ "host_routes": routes }), None).await
    }

    pub async fn subnet_pool(&self, id: &str) -> Result<SubnetPool> {
        self.get(id).await
    }

    pub async fn create_subnet_pool(&self, label: Label<'_>, range: IpNet, length: u8) -> Result<SubnetPool> {
        self.create(label.with(json!({ "prefixes": [range], "default_prefixlen": length }))).await
    }

    /// The IDs of the routers that a subnet is on.
    pub async fn routers_of(&self, subnet: &Subnet) -> Result<Vec<String>> {
        let ports = self.interfaces_on(subnet).await?;
        Ok(Vec::from_iter(BTreeSet::from_iter(ports.into_iter().map(|port| port.device_id))))
    }

    /// The router that holds the subnet's gateway address, or else all that it is on.
    pub async fn gateways_of(&self, subnet: &Subnet) -> Result<Vec<String>> {
        let mut ports = self.interfaces_on(subnet).await?;
        let is_gateway = |port: &Port| port.address_on(&subnet.id) == subnet.gateway_ip;
        if ports.iter().any(is_gateway) {
            ports.retain(is_gateway);
        }
        Ok(Vec::from_iter(BTreeSet::from_iter(ports.into_iter().map(|port| port.device_id))))
    }

    async fn interfaces_on(&self, subnet: &Subnet) -> Result<Vec<Port>> {
        let owners = Port::ROUTER_OWNERS.map(|owner| ("device_owner", owner));
        let mut ports = self.ports(&[&owners[..], &[("network_id", &subnet.network_id)]].concat()).await?;
        ports.retain(|it| it.is_router_interface() && it.address_on(&subnet.id).is_some());
        Ok(ports)
    }

    pub async fn router(&self, id: &str) -> Result<Router> {
        self.get(id).await
    }

    pub async fn create_router(&self, label: Label<'_>, gateway: Option<Gateway>) -> Result<Owned<Router>> {
        self.create(label.with(json!({ "external_gateway_info": gateway }))).await.map(Owned)
    }

    /// If it cannot tell OVN, Neutron takes the interface off again, and still answers 200. So this reads it back.
    pub async fn add_interface(&self, router: &str, interface: Interface<'_>) -> Result<()> {
        let call = self.interface_call(router, "add_router_interface", interface);
        let id: String = call.read(&self.client.send(&call).await?, "port_id")?;
        match self.port(&id).await? {
            Some(port) if port.device_id == router => Ok(()),
            _ => Err(call.error(
                crate::ErrorKind::Unavailable,
                format!("Neutron has made the interface {id}, and taken it off again; see its log"),
            )),
        }
    }

    /// Deletes the port too. Succeeds also if it is already gone.
    pub async fn remove_interface(&self, port: &Owned<Port>) -> Result<()> {
        let call = self.interface_call(&port.device_id, "remove_router_interface", Interface::Port(&port.id));
        match self.client.send(&call).await.map(drop) {
            Err(error) if error.kind() == crate::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    fn interface_call(&self, router: &str, action: &str, interface: Interface<'_>) -> crate::call::Call {
        let mut call = self.call(Method::PUT, "router_interface", &["routers", router, action]);
        call.body = Some(json!(interface));
        call
    }
}
