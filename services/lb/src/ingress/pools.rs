//! The members behind a rule. No I/O.

use std::{collections::BTreeMap, net::SocketAddr};

use kuryr_proto::{ObjectName, ServicePort, routing::Backend};
use kuryr_records::group_set::digest;
use serde_json::json;

use crate::{
    index::{ServiceEntry, routing::Object},
    model::{MOST_MEMBERS, endpoints},
};

const HEAVIEST: f64 = 256.0;
/// The key of the pool that never has a member. Unlike Octavia's REJECT, it keeps its place in the order.
pub const NOWHERE: &str = "nowhere";

/// The Services that a rule leads to. Rules with equal keys share a pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// `NAMESPACE/DIGEST`
    pub key: String,
    namespace: String,
    backends: Vec<Backend>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pool {
    /// What follows the load balancer's name in its own.
    pub name: String,
    pub members: BTreeMap<SocketAddr, Member>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub weight: u32,
}

pub fn namespace_of(key: &str) -> Option<&str> {
    Some(key.split_once('/')?.0)
}

impl Target {
    pub fn new(owner: &Object, all: &[Backend]) -> Option<Self> {
        let backends =
            Vec::from_iter(all.iter().filter(|it| it.weight > 0 && !it.service.is_empty()).cloned());
        let first = backends.first()?;
        // A Route with several Services has a pool of its own, so that new weights are one change of members.
        let identity = match all {
            [_] => json!([first.service, first.port_name, first.service_port, first.target_port]),
            _ => json!([owner.spec.name]),
        };
        let namespace = owner.spec.namespace.clone();
        Some(Self { key: format!("{namespace}/{}", digest(&identity)), namespace, backends })
    }

    /// As `pool`, but empty if its namespace, which has `size` members so far, has no room for it.
    pub fn pool_within(
        &self,
        size: &mut usize,
        ipv4: bool,
        look_up: impl Fn(&ObjectName) -> ServiceEntry,
    ) -> (Pool, Vec<String>) {
        let (mut pool, mut problems) = self.pool(ipv4, look_up);
        if *size + pool.members.len() > MOST_MEMBERS {
            pool.members.clear();
            problems.push(format!("with it, its namespace would have over {MOST_MEMBERS} members"));
        }
        *size += pool.members.len();
        (pool, problems)
    }

    /// With what is wrong with its Services. A Service's weight is spread over its endpoints of the VIP's family.
    pub fn pool(&self, ipv4: bool, look_up: impl Fn(&ObjectName) -> ServiceEntry) -> (Pool, Vec<String>) {
        let (mut shares, mut problems) = (BTreeMap::<_, (String, f64)>::new(), Vec::new());
        for backend in &self.backends {
            let entry = look_up(&ObjectName::new(&self.namespace, &backend.service));
            problems.extend(entry.refusals.iter().cloned());
            let found = sockets(backend, &entry, ipv4).unwrap_or_else(|why| {
                problems.push(why);
                BTreeMap::new()
            });
            let share = f64::from(backend.weight) / found.len() as f64;
            for (socket, name) in found {
                shares.entry(socket).or_insert((name, 0.0)).1 += share;
            }
        }
        let most = shares.values().map(|(_, share)| *share).fold(0.0, f64::max);
        let member = |(socket, (name, share)): (_, (_, f64))| {
            (socket, Member { name, weight: (HEAVIEST * share / most).round().max(1.0) as u32 })
        };
        let name = format!("{}/{}", self.namespace, self.backends[0].service);
        (Pool { name, members: shares.into_iter().map(member).collect() }, problems)
    }
}

/// Each with the name of its member.
type Sockets = BTreeMap<SocketAddr, String>;

fn sockets(backend: &Backend, entry: &ServiceEntry, ipv4: bool) -> Result<Sockets, String> {
    let name = &backend.service;
    let service = entry.service.as_ref().ok_or_else(|| format!("the Service {name} does not exist"))?;
    if service.r#type == "ExternalName" {
        return Err(format!("the Service {name} is an ExternalName, which has no endpoints"));
    }
    let is_meant = |port: &&ServicePort| match (backend.service_port, backend.target_port) {
        (0, 0) => backend.port_name.is_empty() || port.name == backend.port_name,
        (0, target) => port.target.parse().ok().is_none_or(|number: u32| number == target),
        (number, _) => port.port == number,
    };
    let mut ports =
        Vec::from_iter(service.ports.iter().filter(|port| port.protocol == "TCP").filter(is_meant));
    // Only its endpoints tell which number a named target port has.
    if backend.target_port == 0 {
        ports.truncate(1);
    }
    if ports.is_empty() {
        return Err(match (backend.service_port, backend.target_port) {
            (0, 0) => format!("the Service {name} has no TCP port {:?}", backend.port_name),
            (0, target) => format!("the Service {name} has no TCP port with the target port {target}"),
            (number, _) => format!("the Service {name} has no TCP port {number}"),
        });
    }
    let of_port = |port| endpoints(service, port, entry.slices.values(), |ip| ip.is_ipv4() == ipv4);
    let found = ports.into_iter().flat_map(of_port);
    let found = found.filter(|((_, port), _)| [0, u32::from(*port)].contains(&backend.target_port));
    Ok(found.map(|(socket, name)| (socket.into(), name)).collect())
}
