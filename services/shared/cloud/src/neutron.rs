//! The Neutron calls in use.

mod floating;
mod groups;
mod networks;
mod owned;
mod qos;
mod trunks;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use kuryr_records::prefixes;
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::floating::{FloatingIp, NewFloatingIp};
pub use self::groups::{AddressGroup, Rule, SecurityGroup};
pub use self::networks::{
    AllocationPool, Gateway, HostRoute, Interface, Network, Router, Segment, Subnet, SubnetPool,
};
pub use self::owned::Kind;
pub use self::qos::{QosPolicy, QosRule};
pub use self::trunks::{Subport, Trunk};
pub use self::types::{
    AddressPair, AddressUse, Agent, FixedIp, NewPort, Port, PortChange, Quota, VifDetails, WantedIp,
};
use self::types::{Alias, Availability};
use crate::abilities::{Extension, Extensions};
use crate::call::{Call, Fault, Service};
use crate::client::Client;
pub use crate::ownership::Label;
use crate::{ErrorKind, Priority, error::Result};

const NEUTRON: Service =
    Service { name: "neutron", catalog_type: "network", version: "v2.0", links_keep_filters: true, fault };

/// So many IDs keep a listing's URL well within what proxies take.
pub const VALUES_PER_FILTER: usize = 50;
const PAGE_SIZE: &str = "500";
const LISTING_RESTARTS: u32 = 2;
/// Neutron makes the ports of a bulk create one after another.
const TIME_PER_PORT: Duration = Duration::from_secs(3);

pub(crate) type KnownExtensions = Arc<parking_lot::Mutex<Option<Arc<Extensions>>>>;

/// What a kind of resource is called.
#[derive(Clone, Copy)]
pub struct Resource {
    one: &'static str,
    /// Its path, whose last part is the key of a listing.
    many: &'static str,
    /// The metric label of calls about its tags.
    tags: &'static str,
    /// The fault that says that it does not exist.
    not_found: &'static str,
}

impl Resource {
    fn path<'a>(self, rest: &[&'a str]) -> Vec<&'a str> {
        self.many.split('/').chain(rest.iter().copied()).collect()
    }

    fn plural(self) -> String {
        self.many.rsplit('/').next().unwrap_or_default().replace('-', "_")
    }
}

#[derive(Clone)]
pub struct Neutron {
    client: Client,
    priority: Priority,
    extensions: KnownExtensions,
}

impl Neutron {
    pub(crate) fn new(client: Client, priority: Priority, extensions: KnownExtensions) -> Neutron {
        Neutron { client, priority, extensions }
    }

    /// `None` only if Neutron itself says that there is no such port.
    pub async fn port(&self, id: &str) -> Result<Option<Port>> {
        self.find(Port::RESOURCE, id).await
    }

    /// All ports that match. A `limit` among the filters sets the size of a page.
    pub async fn ports(&self, filters: &[(&str, &str)]) -> Result<Vec<Port>> {
        self.sift_ports(filters, Some).await
    }

    /// For a listing too large to hold: gives what `keep` makes of each port, as its page arrives.
    pub async fn sift_ports<Kept>(
        &self,
        filters: &[(&str, &str)],
        keep: impl Fn(Port) -> Option<Kept>,
    ) -> Result<Vec<Kept>> {
        let mut query = filters.to_vec();
        query.extend(Port::FIELDS.map(|field| ("fields", field)));
        self.sift(query, keep).await
    }

    /// Makes `count` like ports in one call. Where Neutron takes no tags on create, they come without.
    pub async fn create_ports(&self, port: &NewPort, count: usize) -> Result<Vec<Port>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        let takes_tags = !port.tags.is_empty() && self.extensions().await?.has(Extension::TagsOnCreate);
        let body = port.body(takes_tags);
        let mut call = self.call(Method::POST, "port", &["ports"]);
        call.extra_time = TIME_PER_PORT.saturating_mul(u32::try_from(count - 1).unwrap_or(u32::MAX));
        if count == 1 && !takes_tags {
            call.body = Some(json!({ "port": body }));
            Ok(vec![self.client.fetch(&call, "port").await?])
        } else {
            call.body = Some(json!({ "ports": vec![body; count] }));
            self.client.fetch(&call, "ports").await
        }
    }

    /// Makes one port, with its tags. If they cannot be stored, it is left without.
    pub async fn create_tagged_port(&self, new: &NewPort) -> Result<Option<Port>> {
        let Some(port) = self.create_ports(new, 1).await?.pop() else { return Ok(None) };
        if port.tags.len() >= new.tags.len() {
            return Ok(Some(port));
        }
        self.set_port_tags(&port.id, &new.tags).await?;
        // Tags raise its revision.
        self.port(&port.id).await
    }

    /// With `if_revision`, fails as `Stale` if the port has changed since. `NotFound` means that the port is
    /// gone; a missing security group is `Invalid`.
    pub async fn update_port(&self, id: &str, change: &PortChange, if_revision: Option<u64>) -> Result<Port> {
        self.update(id, json!(change), if_revision).await
    }

    /// Replaces all tags of the port.
    pub async fn set_port_tags(&self, id: &str, tags: &[String]) -> Result<()> {
        self.set_tags(Port::RESOURCE, id, tags).await
    }

    /// Those of every port of the servers that hold a load balancer's VIP.
    pub async fn amphora_addresses(&self, vip_port: &str) -> Result<BTreeSet<IpAddr>> {
        let Some(vip) = self.port(vip_port).await? else { return Ok(BTreeSet::new()) };
        let mut holders = self.ports(&[("network_id", &vip.network_id)]).await?;
        holders.retain(|port| {
            let mut pairs =
                port.allowed_address_pairs.iter().filter_map(|pair| prefixes::parse(&pair.ip_address));
            port.security_groups.iter().any(|group| vip.security_groups.contains(group))
                && !port.device_id.is_empty()
                && pairs.any(|pair| vip.fixed_ips.iter().any(|ip| pair.addr() == ip.ip_address))
        });
        let mut addresses = BTreeSet::new();
        for holder in holders {
            let ports = self.ports(&[("device_id", &holder.device_id)]).await?;
            let own = ports.into_iter().filter(|port| port.device_id == holder.device_id);
            addresses.extend(own.flat_map(|port| port.fixed_ips).map(|ip| ip.ip_address));
        }
        Ok(addresses)
    }

    /// The project's quotas by resource: `port`, `subnet` and so on. None if the quota driver tells no use, or not
    /// to this account.
    pub async fn quotas(&self, project: &str) -> Result<BTreeMap<String, Quota>> {
        match self
            .client
            .fetch(&self.call(Method::GET, "quota", &["quotas", project, "details"]), "quota")
            .await
        {
            Err(error) if error.is_unknown_or_forbidden() => Ok(BTreeMap::new()),
            quotas => quotas,
        }
    }

    pub async fn set_quotas(&self, project: &str, limits: &BTreeMap<&str, i64>) -> Result<()> {
        let call = Call {
            body: Some(json!({"quota": limits})),
            ..self.call(Method::PUT, "quota", &["quotas", project])
        };
        self.client.send(&call).await.map(drop)
    }

    /// How full the subnet is, or `None` if Neutron does not tell this account.
    pub async fn address_use(&self, network: &str, subnet: &str) -> Result<Option<AddressUse>> {
        let call = self.call(Method::GET, "ip_availability", &["network-ip-availabilities", network]);
        match self.client.fetch::<Availability>(&call, "network_ip_availability").await {
            Ok(availability) => Ok(availability.of(subnet)),
            Err(error) if error.is_unknown_or_forbidden() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Only admins see any.
    pub async fn agents(&self) -> Result<Vec<Agent>> {
        self.client.list(self.call(Method::GET, "agent", &["agents"]), "agents").await
    }

    /// No lock is held across the call, or an urgent caller could wait for a background one.
    pub async fn extensions(&self) -> Result<Arc<Extensions>> {
        if let Some(known) = self.extensions.lock().clone() {
            return Ok(known);
        }
        let call = self.call(Method::GET, "extension", &["extensions"]);
        let listed: Vec<Alias> = self.client.fetch(&call, "extensions").await?;
        let aliases = listed.into_iter().map(|extension| extension.alias).collect();
        Ok(self.extensions.lock().insert(Arc::new(Extensions(aliases))).clone())
    }

    async fn get<T: Kind>(&self, id: &str) -> Result<T> {
        self.read(T::RESOURCE, id).await
    }

    async fn read<T: DeserializeOwned>(&self, what: Resource, id: &str) -> Result<T> {
        self.client.fetch(&self.call(Method::GET, what.one, &what.path(&[id])), what.one).await
    }

    /// A missing resource that the body refers to is `Invalid`.
    async fn create<T: Kind>(&self, body: Value) -> Result<T> {
        let what = T::RESOURCE;
        let mut call = self.call(Method::POST, what.one, &what.path(&[]));
        call.body = Some(json!({ what.one: body }));
        self.client.fetch(&call, what.one).await.map_err(|error| match error.kind {
            ErrorKind::NotFound => error.into_kind(ErrorKind::Invalid),
            _ => error,
        })
    }

    async fn find<T: DeserializeOwned>(&self, what: Resource, id: &str) -> Result<Option<T>> {
        match self.read(what, id).await {
            Err(error) if error.is(what.not_found) => Ok(None),
            result => result.map(Some),
        }
    }

    async fn sift<T: Kind, Kept>(
        &self,
        mut query: Vec<(&str, &str)>,
        keep: impl Fn(T) -> Option<Kept>,
    ) -> Result<Vec<Kept>> {
        let what = T::RESOURCE;
        if !query.iter().any(|&(name, _)| name == "limit") {
            query.push(("limit", PAGE_SIZE));
        }
        let query = query.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let call = Call { query, ..self.call(Method::GET, what.one, &what.path(&[])) };
        let mut restarts = 0;
        loop {
            match self.client.sift(call.clone(), &what.plural(), &keep).await {
                // The item that marks the end of a page was deleted before the next page was read.
                Err(error) if error.is(what.not_found) && restarts < LISTING_RESTARTS => restarts += 1,
                Err(error) if error.is(what.not_found) => return Err(error.into_kind(ErrorKind::Unavailable)),
                result => return result,
            }
        }
    }

    /// `if_revision` is no lock. When two writes collide in its database, Neutron repeats the loser without the condition.
    async fn update<T: Kind>(&self, id: &str, change: Value, if_revision: Option<u64>) -> Result<T> {
        let what = T::RESOURCE;
        let mut call = self.call(Method::PUT, what.one, &what.path(&[id]));
        call.body = Some(json!({ what.one: change }));
        call.if_match = if_revision.map(|revision| format!("revision_number={revision}"));
        self.client.fetch(&call, what.one).await.map_err(|error| match error.kind {
            ErrorKind::NotFound if !error.is(what.not_found) => error.into_kind(ErrorKind::Invalid),
            _ => error,
        })
    }

    async fn set_tags(&self, what: Resource, id: &str, tags: &[String]) -> Result<()> {
        let mut call = self.call(Method::PUT, what.tags, &what.path(&[id, "tags"]));
        call.body = Some(json!({ "tags": tags }));
        let Err(error) = self.client.send(&call).await else { return Ok(()) };
        // Neutron 26 answers 500 when the resource does not exist.
        if error.status == Some(StatusCode::INTERNAL_SERVER_ERROR)
            && matches!(self.find::<Value>(what, id).await, Ok(None))
        {
            return Err(call.error(ErrorKind::NotFound, format!("the {} does not exist", what.one)));
        }
        Err(error)
    }

    async fn remove(&self, what: Resource, id: &str) -> Result<()> {
        match self.client.send(&self.call(Method::DELETE, what.one, &what.path(&[id]))).await {
            Err(error) if !error.is(what.not_found) => Err(error),
            _ => Ok(()),
        }
    }

    fn call(&self, method: Method, resource: &'static str, path: &[&str]) -> Call {
        Call::new(NEUTRON, self.priority, method, resource, path)
    }
}

fn fault(status: StatusCode, body: &[u8]) -> Option<Fault> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let error = &body["NeutronError"];
    let name = error["type"].as_str()?;
    let kind = match name {
        "OverQuota" => ErrorKind::OverQuota,
        // It says that the path is unknown, and nothing about the resource.
        "HTTPNotFound" => ErrorKind::Unavailable,
        _ if name.starts_with("IpAddressGenerationFailure") => ErrorKind::NoAddressLeft,
        "IpAddressAlreadyAllocated" | "IpAddressInUse" | "MacAddressInUse" => ErrorKind::AddressTaken,
        "ExternalIpAddressExhausted" => ErrorKind::NoAddressLeft,
        _ if status == StatusCode::NOT_FOUND => ErrorKind::NotFound,
        _ => ErrorKind::of(status),
    };
    let message = error["message"].as_str().unwrap_or_default().to_owned();
    Some(Fault { kind, name: Some(name.to_owned()), message })
}
