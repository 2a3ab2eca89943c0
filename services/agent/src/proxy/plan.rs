//! What one Service, or one pod's hostPorts, needs on this node. No I/O.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use ipnet::IpNet;
use kuryr_bpf::{self as bpf, ANY_NODE, Frontend, PoolId, id_of};
use kuryr_proto::{Pod, Service, ServicePort};

use super::cluster::{Endpoint, Hints, Slice};

/// For one Service: its ports times its endpoints, and its ports times its addresses.
pub const MOST_BACKENDS: usize = 65_536;
pub const MOST_FRONTENDS: usize = 8_192;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
const SCTP: u8 = 132;

/// The node, and what its operator has chosen.
#[derive(Clone, Default)]
pub struct Place {
    pub node: u64,
    pub zone: Option<u64>,
    /// If false, only node ports are served, by way of the load balancers.
    pub translates: bool,
    pub node_ports: bool,
    pub external_ip_ranges: Vec<IpNet>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub pools: BTreeMap<PoolId, Pool>,
    pub claims: Vec<(Frontend, Claim)>,
    pub on_node: OnNode,
    pub problems: Vec<String>,
}

/// What takes more than the maps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OnNode {
    pub openings: Vec<(Opening, Target)>,
    /// The port, and how many of the node's own endpoints are ready.
    pub health_check: Option<(u16, usize)>,
    /// For which the node needs routes.
    pub cluster_ips: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pool {
    pub backends: BTreeSet<bpf::Endpoint>,
    pub affinity_seconds: u32,
}

/// Of several on one frontend, the least wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub right: Right,
    pub created: i64,
    pub pool: PoolId,
}

/// What Kubernetes or a cloud has allocated goes before what a user has merely named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    Allocated,
    LoadBalancer,
    Named,
}

/// A port of the node that is open to callers whom no program translates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opening {
    /// With an unspecified address, on all of that family.
    pub at: SocketAddr,
    pub protocol: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// The program on the node's link picks a backend.
    Relay,
    Fixed(SocketAddr),
}

pub fn protocol_name(number: u8) -> &'static str {
    match number {
        TCP => "TCP",
        UDP => "UDP",
        _ => "SCTP",
    }
}

fn protocol_number(name: &str) -> Option<u8> {
    [TCP, UDP, SCTP].into_iter().find(|number| protocol_name(*number) == name)
}

fn port_number(number: u32) -> Option<u16> {
    u16::try_from(number).ok().filter(|number| *number > 0)
}

/// The unspecified address of the same family.
pub fn anywhere(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// An endpoint, with the number that one of the Service's ports has there.
type Candidate<'a> = (&'a Endpoint, u16);

fn backends<'a>(chosen: impl IntoIterator<Item = &'a Candidate<'a>>) -> BTreeSet<bpf::Endpoint> {
    chosen.into_iter().map(|(endpoint, port)| SocketAddr::new(endpoint.address, *port).into()).collect()
}

/// The ready ones, or while there are none, those that still serve as they terminate.
fn usable<'a>(all: &[Candidate<'a>]) -> Vec<Candidate<'a>> {
    let any_ready = all.iter().any(|(it, _)| it.ready);
    all.iter().filter(|(it, _)| if any_ready { it.ready } else { it.draining }).copied().collect()
}

/// Hints count only if every ready endpoint has one, and one of them is for this place.
fn nearest<'a>(usable: Vec<Candidate<'a>>, place: &Place) -> Vec<Candidate<'a>> {
    let by = |list: fn(&Hints) -> &Vec<u64>, own: Option<u64>| {
        let (own, mut chosen) = (own?, Vec::new());
        for candidate in &usable {
            let hints = candidate.0.hints.as_deref().map(list);
            if hints.filter(|hints| candidate.0.ready && !hints.is_empty())?.contains(&own) {
                chosen.push(*candidate);
            }
        }
        Some(chosen).filter(|chosen| !chosen.is_empty())
    };
    let hinted = by(|hints| &hints.nodes, Some(place.node)).or_else(|| by(|hints| &hints.zones, place.zone));
    hinted.unwrap_or(usable)
}

/// One port of a Service, in one family.
struct Entrance<'a> {
    service: &'a Service,
    at: SocketAddr,
    protocol: u8,
    node_port: Option<u16>,
    candidates: Vec<Candidate<'a>>,
}

impl Plan {
    pub fn of_service(service: &Service, slices: &[&Slice], place: &Place) -> Self {
        let mut plan = Self::default();
        if service.other_proxy {
            return plan;
        }
        let endpoints: usize = slices.iter().map(|slice| slice.ports.len() * slice.endpoints.len()).sum();
        let addresses = service.cluster_ips.len() + service.ingress.len() + service.external_ips.len();
        for (count, limit, what) in [
            (endpoints, MOST_BACKENDS, "endpoints"),
            (addresses * service.ports.len(), MOST_FRONTENDS, "addresses"),
        ] {
            if count > limit {
                plan.problems.push(format!(
                    "nodes do not translate it: its ports times its {what} come to {count}, and the limit is {limit}"
                ));
                return plan;
            }
        }
        let outer = plan.outer_addresses(service, place);
        let mut offers = BTreeMap::<_, Vec<_>>::new();
        for slice in slices {
            for ServicePort { name, protocol, port, .. } in &slice.ports {
                offers.entry((name, protocol)).or_default().extend(port_number(*port).map(|n| (slice, n)));
            }
        }
        let node_ports = service.node_ports.iter().filter(|_| place.node_ports);
        let node_ports = BTreeMap::from_iter(node_ports.map(|it| ((it.port, &it.protocol), it.node_port)));
        for text in &service.cluster_ips {
            let Some(ip) = plan.parse(text, "cluster IP") else { continue };
            plan.on_node.cluster_ips.push(ip);
            for ServicePort { name, protocol, port, .. } in &service.ports {
                let Some((number, protocol_number)) = port_number(*port).zip(protocol_number(protocol))
                else {
                    plan.problems.push(format!("{port}/{protocol} is not a port that can be served"));
                    continue;
                };
                let offered = offers.get(&(name, protocol)).into_iter().flatten();
                let candidates =
                    offered.flat_map(|(slice, port)| slice.endpoints.iter().map(|it| (it, *port)));
                let entrance = Entrance {
                    service,
                    at: SocketAddr::new(ip, number),
                    protocol: protocol_number,
                    node_port: node_ports.get(&(*port, protocol)).and_then(|number| port_number(*number)),
                    candidates: candidates.filter(|(it, _)| it.address.is_ipv4() == ip.is_ipv4()).collect(),
                };
                plan.add_entrance(entrance, &outer, place);
            }
        }
        if let Some(port) = port_number(service.health_check_node_port).filter(|_| place.node_ports) {
            let own = slices.iter().flat_map(|slice| &slice.endpoints);
            let own = own.filter(|it| it.ready && it.node == Some(place.node));
            let own = BTreeSet::from_iter(own.map(|it| it.address));
            // A pod with two families is one endpoint.
            let ipv4 = own.iter().filter(|address| address.is_ipv4()).count();
            plan.on_node.health_check = Some((port, ipv4.max(own.len() - ipv4)));
        }
        // The EndpointSlice controller's own are foreign only while they lag.
        let by_hand = slices.iter().filter(|it| it.service_uid.is_empty()).flat_map(|it| &it.endpoints);
        plan.problems.extend(by_hand.filter(|it| it.is_foreign).take(1).map(|it| {
            format!("its node ports do not lead to {}, which is not this namespace's", it.address)
        }));
        plan.problems.dedup();
        plan
    }

    fn parse(&mut self, text: &str, what: &str) -> Option<IpAddr> {
        let parsed = text.parse().ok().filter(|ip: &IpAddr| ip.to_canonical() == *ip && !ip.is_unspecified());
        if parsed.is_none() {
            self.problems.push(format!("the {what} {text:?} is not an address that can be served"));
        }
        parsed
    }

    fn outer_addresses(&mut self, service: &Service, place: &Place) -> Vec<(IpAddr, Right)> {
        let mut outer = Vec::new();
        // Only the load balancer knows which address a caller has by the time that it checks source ranges.
        let is_open = service.r#type == "LoadBalancer" && service.source_ranges.is_empty();
        // An internal Service shows its cluster IP there.
        let is_outer =
            |text: &&String| !service.proxied_ingress.contains(text) && !service.cluster_ips.contains(text);
        for text in service.ingress.iter().filter(|text| is_open && is_outer(text)) {
            outer.extend(self.parse(text, "load balancer's address").map(|ip| (ip, Right::LoadBalancer)));
        }
        for text in &service.external_ips {
            match self.parse(text, "external IP") {
                Some(ip) if place.external_ip_ranges.iter().any(|range| range.contains(&ip)) => {
                    outer.push((ip, Right::Named))
                }
                Some(ip) => self.problems.push(format!(
                    "the external IP {ip} is not served: it is outside [cni_daemon] external_ip_ranges"
                )),
                None => {}
            }
        }
        outer
    }

    fn add_entrance(&mut self, mut entrance: Entrance, outer: &[(IpAddr, Right)], place: &Place) {
        let uid = &entrance.service.uid;
        if entrance.candidates.iter().all(|it| !it.0.is_foreign) {
            return self.add_frontends(&entrance, id_of(uid), Some(outer), place);
        }
        let node_port = entrance.node_port.take();
        self.add_frontends(&entrance, id_of(uid), Some(outer), place);
        entrance.candidates.retain(|it| !it.0.is_foreign);
        // Untranslated, a node port would lead to the cluster IP, and so to all of them.
        if entrance.protocol != SCTP && place.translates {
            self.add_frontends(
                &Entrance { node_port, ..entrance },
                id_of(&format!("{uid}/own")),
                None,
                place,
            );
        }
    }

    /// With no `outer`, only those of the node port.
    fn add_frontends(
        &mut self,
        entrance: &Entrance,
        owner: u64,
        outer: Option<&[(IpAddr, Right)]>,
        place: &Place,
    ) {
        let &Entrance { service, at, protocol, .. } = entrance;
        let node_port = entrance.node_port.map(|port| SocketAddr::new(anywhere(at.ip()), port));
        if protocol == SCTP || !place.translates {
            let opening = node_port.map(|port| (Opening { at: port, protocol }, Target::Fixed(at)));
            self.on_node.openings.extend(opening);
            return;
        }
        let mut by_node = BTreeMap::<u64, Vec<_>>::new();
        let is_local = service.internal_local || service.external_local;
        for candidate in entrance.candidates.iter().filter(|_| is_local) {
            by_node.entry(candidate.0.node.unwrap_or_default()).or_default().push(*candidate);
        }

        // Its node is 0 for the whole cluster's backends, and `ANY_NODE`, which no endpoint has, for none.
        let mut serve = |frontend: Frontend, right, node| {
            let pool = PoolId { owner, node, port: at.port(), protocol, ipv6: at.is_ipv6().into(), slot: 0 };
            self.claims.push((frontend, Claim { right, created: service.created, pool }));
            let choose = || match node {
                0 => nearest(usable(&entrance.candidates), place),
                node => usable(by_node.get(&node).map_or(&[], Vec::as_slice)),
            };
            let fill = || Pool { backends: backends(&choose()), affinity_seconds: service.affinity_seconds };
            !self.pools.entry(pool).or_insert_with(fill).backends.is_empty()
        };
        let for_inside = if service.internal_local { place.node } else { 0 };
        if outer.is_some() {
            serve(Frontend::new(0, at, protocol), Right::Allocated, for_inside);
        }
        for (ip, right) in outer.into_iter().flatten().filter(|(ip, _)| ip.is_ipv4() == at.is_ipv4()) {
            serve(Frontend::new(0, SocketAddr::new(*ip, at.port()), protocol), *right, 0);
        }
        let Some(node_port) = node_port else { return };
        let on = |node| Frontend::new(node, node_port, protocol);
        let mut answers =
            serve(on(ANY_NODE), Right::Allocated, if service.external_local { ANY_NODE } else { 0 });
        for &node in by_node.keys().filter(|node| service.external_local && **node != 0) {
            answers |= serve(on(node), Right::Allocated, node) && node == place.node;
        }
        // With no backend the port stays closed, and the node's own stack refuses callers.
        if answers {
            self.on_node.openings.push((Opening { at: node_port, protocol }, Target::Relay));
        }
    }

    /// `is_node_port` says whether a Service has this number and protocol, which Kubernetes has allocated to it.
    pub fn of_pod(pod: &Pod, place: &Place, is_node_port: impl Fn(u32, &str) -> bool) -> Self {
        let (mut plan, node) = (Self::default(), id_of(&pod.node));
        if pod.host_ports.len() > MOST_FRONTENDS {
            plan.problems.push(format!("its hostPorts are not served: the limit is {MOST_FRONTENDS}"));
            return plan;
        }
        for port in pod.host_ports.iter().filter(|_| place.node_ports) {
            if is_node_port(port.host_port, &port.protocol) {
                plan.problems.push(format!(
                    "the hostPort {} is not served: it is a Service's node port",
                    port.host_port
                ));
                continue;
            }
            let bound =
                if port.host_ip.is_empty() { Ok(None) } else { port.host_ip.parse::<IpAddr>().map(Some) };
            let numbers = port_number(port.host_port).zip(port_number(port.port));
            let (Ok(bound), Some((outer, inner)), Some(protocol)) =
                (bound, numbers, protocol_number(&port.protocol))
            else {
                plan.problems
                    .push(format!("the hostPort {} on {:?} cannot be served", port.host_port, port.host_ip));
                continue;
            };
            let own = pod.addresses.iter().filter_map(|text| text.parse::<IpAddr>().ok());
            for ip in own.filter(|ip| bound.is_none_or(|bound| bound.is_ipv4() == ip.is_ipv4())) {
                let (at, to) =
                    (SocketAddr::new(bound.unwrap_or(anywhere(ip)), outer), SocketAddr::new(ip, inner));
                if node == place.node {
                    plan.on_node.openings.push((Opening { at, protocol }, Target::Fixed(to)));
                }
                if place.translates && protocol != SCTP {
                    let (owner, ipv6) = (id_of(&pod.uid), ip.is_ipv6().into());
                    let pool = PoolId { owner, node, port: inner, protocol, ipv6, slot: 0 };
                    plan.pools.insert(pool, Pool { backends: [to.into()].into(), affinity_seconds: 0 });
                    // The frontend names the node, so a hostIP captures no address but that node's.
                    let claim = Claim { right: Right::Named, created: pod.created, pool };
                    plan.claims.push((Frontend::new(node, at, protocol), claim));
                }
            }
        }
        plan
    }
}
