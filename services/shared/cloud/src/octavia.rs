//! The Octavia calls in use.
//!
//! A write returns once Octavia has accepted it. The load balancer is then PENDING, and further writes to it
//! or its children fail as `Conflict` until it is ACTIVE again.

mod l7;
mod types;

use std::time::Duration;

use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::l7::{Condition, L7Policy, L7Rule};
use self::types::{Child, Id, Provider};
pub use self::types::{Listener, LoadBalancer, Member, Persistence, Pool};
use crate::call::{Call, Fault, Service};
use crate::client::Client;
use crate::{ErrorKind, Marked, Owned, Priority, error::Result};

const OCTAVIA: Service = Service {
    name: "octavia",
    catalog_type: "load-balancer",
    version: "v2",
    links_keep_filters: false,
    fault,
};

const DELETED: &str = "DELETED";
/// Creates in one project take turns at its quota, and giving up on one leaves its outcome unknown.
const TIME_PER_WRITE: Duration = Duration::from_secs(90);
/// Octavia stores and converts members one after another before it answers.
const TIME_PER_MEMBER: Duration = Duration::from_millis(500);

const BALANCERS: (&str, &str) = ("loadbalancer", "loadbalancers");

/// A load balancer whose parts Kuryr may change and delete.
#[derive(Clone, Debug, PartialEq)]
pub enum Managed {
    Owned(Owned<LoadBalancer>),
    Lent(Lent),
}

/// Somebody else's, which is never deleted.
#[derive(Clone, Debug, PartialEq)]
pub struct Lent(pub(crate) LoadBalancer);

impl Managed {
    pub fn owned(&self) -> Option<&Owned<LoadBalancer>> {
        if let Self::Owned(own) = self { Some(own) } else { None }
    }
}

impl std::ops::Deref for Managed {
    type Target = LoadBalancer;

    fn deref(&self) -> &LoadBalancer {
        let (Self::Owned(Owned(it)) | Self::Lent(Lent(it))) = self;
        it
    }
}

impl Marked for LoadBalancer {
    fn id(&self) -> &str {
        &self.id
    }

    fn description(&self) -> &str {
        &self.description
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collection {
    Listeners,
    Pools,
    HealthMonitors,
    L7Policies,
}

impl Collection {
    /// The key that wraps one resource, and the segment of the path.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Collection::Listeners => ("listener", "listeners"),
            Collection::Pools => ("pool", "pools"),
            Collection::HealthMonitors => ("healthmonitor", "healthmonitors"),
            Collection::L7Policies => ("l7policy", "l7policies"),
        }
    }
}

/// Clones share one limit on concurrent calls.
#[derive(Clone)]
pub struct Octavia {
    client: Client,
    endpoint: Option<String>,
}

impl Octavia {
    pub(crate) fn new(client: Client, endpoint: Option<String>) -> Octavia {
        Octavia { client, endpoint }
    }

    /// The highest API version on offer.
    pub async fn version(&self) -> Result<(u32, u32)> {
        let mut call = self.call(Method::GET, "version", &[]);
        call.service.version = "";
        call.path.clear();
        let reply = self.client.send(&call).await?;
        let versions: Vec<Id> = call.read(&reply, "versions")?;
        let number = |version: &Id| {
            let (major, minor) = version.id.strip_prefix('v')?.split_once('.')?;
            Some((major.parse().ok()?, minor.parse().ok()?))
        };
        versions.iter().filter_map(number).max().ok_or_else(|| call.unreadable(&reply, "it lists no version"))
    }

    pub(crate) async fn providers(&self) -> Result<Vec<String>> {
        let call = self.call(Method::GET, "provider", &["providers"]);
        let providers: Vec<Provider> = self.client.list(call, "providers").await?;
        Ok(providers.into_iter().map(|provider| provider.name).collect())
    }

    /// How many load balancers the project may have; `None` if there is no limit.
    pub async fn balancer_quota(&self, project: &str) -> Result<Option<u64>> {
        let quota: Value =
            self.client.fetch(&self.call(Method::GET, "quota", &["quotas", project]), "quota").await?;
        Ok(quota["load_balancer"].as_u64())
    }

    /// All that match and are not deleted. An admin is shown every project's unless `project_id` is given.
    pub async fn load_balancers(&self, filters: &[(&str, &str)]) -> Result<Vec<LoadBalancer>> {
        let mut found: Vec<LoadBalancer> = self.list(BALANCERS, filters).await?;
        found.retain(|balancer| balancer.provisioning_status != DELETED);
        Ok(found)
    }

    /// `None` only if Octavia itself says that it does not exist or is deleted.
    pub async fn load_balancer(&self, id: &str) -> Result<Option<LoadBalancer>> {
        let (one, many) = BALANCERS;
        match self.client.fetch::<LoadBalancer>(&self.call(Method::GET, one, &[many, id]), one).await {
            Ok(balancer) => Ok((balancer.provisioning_status != DELETED).then_some(balancer)),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn listeners(&self, load_balancer: &str) -> Result<Vec<Listener>> {
        self.children(Collection::Listeners, load_balancer).await
    }

    pub async fn pools(&self, load_balancer: &str) -> Result<Vec<Pool>> {
        self.children(Collection::Pools, load_balancer).await
    }

    pub async fn members(&self, pool: &str) -> Result<Vec<Member>> {
        self.client.list(self.call(Method::GET, "member", &["pools", pool, "members"]), "members").await
    }

    /// Each create takes the object without its wrapper key, and returns the new ID.
    pub async fn create_balancer(&self, body: Value) -> Result<String> {
        self.post(BALANCERS, body).await
    }

    pub async fn create(&self, what: Collection, body: Value) -> Result<String> {
        self.post(what.names(), body).await
    }

    pub async fn update_balancer(&self, own: &Owned<LoadBalancer>, body: Value) -> Result<()> {
        self.put(BALANCERS, &own.id, body).await
    }

    /// Replaces its amphorae, while the old ones serve. As a rule it takes `admin`.
    pub async fn fail_over(&self, own: &Owned<LoadBalancer>) -> Result<()> {
        self.client
            .send(&self.call(Method::PUT, BALANCERS.0, &[BALANCERS.1, &own.id, "failover"]))
            .await
            .map(drop)
    }

    pub async fn update(&self, what: Collection, id: &str, body: Value) -> Result<()> {
        self.put(what.names(), id, body).await
    }

    /// With its parts. Each delete succeeds also if the resource is already gone.
    pub async fn delete_balancer(&self, own: &Owned<LoadBalancer>) -> Result<()> {
        let call = self.call(Method::DELETE, BALANCERS.0, &[BALANCERS.1, &own.id]);
        self.remove(&Call { query: vec![("cascade".into(), "true".into())], ..call }).await
    }

    pub async fn delete(&self, _of: &Managed, what: Collection, id: &str) -> Result<()> {
        let (one, many) = what.names();
        self.remove(&self.call(Method::DELETE, one, &[many, id])).await
    }

    pub async fn add_member(&self, pool: &str, body: Value) -> Result<()> {
        let call = self.call(Method::POST, "member", &["pools", pool, "members"]);
        self.client.send(&slow(call, json!({ "member": body }))).await.map(drop)
    }

    pub async fn remove_member(&self, _of: &Managed, pool: &str, id: &str) -> Result<()> {
        self.remove(&self.call(Method::DELETE, "member", &["pools", pool, "members", id])).await
    }

    /// Replaces all members of the pool. Octavia tells them apart by address and port.
    pub async fn set_members(&self, _of: &Managed, pool: &str, members: Vec<Value>) -> Result<()> {
        let call = self.call(Method::PUT, "member", &["pools", pool, "members"]);
        self.client.send(&slow(call, json!({ "members": members }))).await.map(drop)
    }

    async fn post(&self, (one, many): (&'static str, &str), body: Value) -> Result<String> {
        let call = slow(self.call(Method::POST, one, &[many]), json!({ one: body }));
        Ok(self.client.fetch::<Id>(&call, one).await?.id)
    }

    async fn put(&self, (one, many): (&'static str, &str), id: &str, body: Value) -> Result<()> {
        let call = Call { body: Some(json!({ one: body })), ..self.call(Method::PUT, one, &[many, id]) };
        self.client.send(&call).await.map(drop)
    }

    async fn children<T: DeserializeOwned>(&self, what: Collection, parent: &str) -> Result<Vec<T>> {
        let listed: Vec<Child<T>> = self.list(what.names(), &[("load_balancer_id", parent)]).await?;
        // With `allow_filtering` off, Octavia ignores the filter and lists those of every load balancer.
        let own = listed.into_iter().filter(|child| child.loadbalancers.iter().any(|its| its.id == parent));
        Ok(own.map(|child| child.resource).collect())
    }

    async fn list<T: DeserializeOwned>(
        &self,
        (one, many): (&'static str, &str),
        filters: &[(&str, &str)],
    ) -> Result<Vec<T>> {
        let query = filters.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        self.client.list(Call { query, ..self.call(Method::GET, one, &[many]) }, many).await
    }

    async fn remove(&self, call: &Call) -> Result<()> {
        match self.client.send(call).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// All calls are urgent: the gate would hold background ones to a part of its slots.
    fn call(&self, method: Method, resource: &'static str, path: &[&str]) -> Call {
        let call = Call::new(OCTAVIA, Priority::Urgent, method, resource, &[&["lbaas"], path].concat());
        Call { endpoint: self.endpoint.clone(), ..call }
    }
}

/// Gives a write its body, and a deadline that fits the body.
fn slow(call: Call, body: Value) -> Call {
    let members = u32::try_from(members_in(&body)).unwrap_or(u32::MAX);
    Call { extra_time: TIME_PER_WRITE + TIME_PER_MEMBER * members, body: Some(body), ..call }
}

fn members_in(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(members_in).sum(),
        Value::Object(fields) => {
            let own = fields.get("members").and_then(Value::as_array).map_or(0, Vec::len);
            own + fields.values().map(members_in).sum::<usize>()
        }
        _ => 0,
    }
}

/// Octavia's faults have no names, so their wording has to tell them apart.
fn fault(status: StatusCode, body: &[u8]) -> Option<Fault> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let message = body["faultstring"].as_str()?;
    let kind = match status.as_u16() {
        400 if message.starts_with("Provider '") => ErrorKind::Unsupported,
        403 if message.starts_with("Quota has been met") => ErrorKind::OverQuota,
        // It is about a member's subnet, and must not read as if the pool were gone.
        404 if message.starts_with("Subnet ") => ErrorKind::Invalid,
        // An unknown path is a bare "Not Found".
        404 if message.ends_with(" not found.") => ErrorKind::NotFound,
        // The VIP is taken: providers wrap Neutron's 409 in a 500.
        500 if message.contains("already allocated in subnet") => ErrorKind::Conflict,
        _ => ErrorKind::of(status),
    };
    Some(Fault { kind, name: None, message: message.to_owned() })
}
