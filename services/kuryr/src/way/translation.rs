//! Where a call leads: to what was called, or by a Service or a hostPort to backends. No I/O.

use std::net::IpAddr;

use kuryr_proto::{Kind, ObjectName, Service, ServicePort};

use super::{
    ends::{Called, End},
    steps::Step,
};
use crate::snapshot::Snapshot;

const STAGE: &str = "translation";

/// Where the packet changes its destination.
#[derive(Debug, Default, PartialEq)]
pub enum Entrance {
    /// On the caller's own link, if at all.
    #[default]
    Caller,
    /// The node calls the backend from the address of `forwarder`.
    Node {
        node: End,
        forwarder: End,
    },
    Balancer {
        id: String,
        at: End,
    },
}

#[derive(Default)]
pub struct Translation {
    pub called: String,
    pub entrance: Entrance,
    pub steps: Vec<Step>,
    pub backends: Vec<(End, u32)>,
}

pub fn translate(cluster: &Snapshot, source: &End, called: Called, protocol: &str, port: u32) -> Translation {
    let is_alike = |address: &IpAddr| address.is_ipv4() == source.address.is_ipv4();
    let mut it = Translation::default();
    match called {
        Called::Service(service, given) => {
            let is_inside = source.pod.is_some() || source.node.is_some() || source.port.is_some();
            let usual =
                if is_inside || service.ingress.is_empty() { &service.cluster_ips } else { &service.ingress };
            let address = given.or(usual.iter().filter_map(|text| text.parse().ok()).find(is_alike));
            it.by_service(cluster, source, service, address, protocol, port);
        }
        Called::Ends(ends) => {
            if let Some(end) = ends.into_iter().find(|end| is_alike(&end.address)) {
                it.called = end.to_string();
                if !it.by_node(cluster, source, &end, protocol, port) {
                    it.backends.push((end, port));
                }
            }
        }
    }
    it
}

/// The node whose program translates the caller's packets.
fn node_of<'a>(cluster: &'a Snapshot, source: &'a End) -> Option<&'a String> {
    source.pod.as_ref().and_then(|name| cluster.pods.get(name)).map(|pod| &pod.node).or(source.node.as_ref())
}

impl Translation {
    fn by_service(
        &mut self,
        cluster: &Snapshot,
        source: &End,
        service: &Service,
        address: Option<IpAddr>,
        protocol: &str,
        number: u32,
    ) {
        let key = ObjectName::new(&service.namespace, &service.name);
        self.called =
            format!("the Service {key}{}", address.map(|it| format!(" ({it})")).unwrap_or_default());
        let Some(port) = service.ports.iter().find(|it| it.port == number && it.protocol == protocol) else {
            let all = Vec::from_iter(service.ports.iter().map(|it| format!("{}/{}", it.port, it.protocol)));
            let details = format!("it has no port {number}/{protocol}");
            return self.steps.push(Step::stops(
                STAGE,
                details,
                format!("call one of its ports: {}", all.join(", ")),
            ));
        };
        let is_cluster_ip = address.is_some_and(|it| service.cluster_ips.contains(&it.to_string()));
        let is_left_to_balancer = protocol == "SCTP" || (!is_cluster_ip && !service.source_ranges.is_empty());
        let own_node = node_of(cluster, source).filter(|_| !is_left_to_balancer);
        let balancer = cluster.balancers.get(&key).map(|it| &it.load_balancer_id).filter(|id| !id.is_empty());
        self.steps.push(match (address, own_node, balancer) {
            (None, ..) => Step::passes(
                STAGE,
                "none: it has no cluster IP, so callers get its backends' addresses from DNS",
            ),
            (_, Some(node), _) => {
                Step::passes(STAGE, format!("{node} picks a backend, on the caller's own link"))
            }
            (Some(address), None, Some(id)) => {
                let at = End { is_floating: !is_cluster_ip, ..End::new("the load balancer", address) };
                self.entrance = Entrance::Balancer { id: id.clone(), at };
                Step::passes(
                    STAGE,
                    format!("no node translates this call, so it goes to the load balancer {id}"),
                )
            }
            _ if cluster.hidden.contains(&Kind::KuryrLoadBalancer) => {
                Step::unknown(STAGE, "it needs a load balancer")
            }
            _ => Step::stops(
                STAGE,
                "no node translates this call, and the Service has no load balancer",
                "make it a LoadBalancer Service, or set [lb] load_balancers = all",
            ),
        });
        let only_on = own_node.filter(|_| is_cluster_ip && service.internal_local);
        self.add_backends(cluster, source, service, port, only_on);
    }

    /// False if it is no node port and no hostPort.
    fn by_node(&mut self, cluster: &Snapshot, source: &End, end: &End, protocol: &str, number: u32) -> bool {
        let Some(node) = &end.node else { return false };
        let of_service = cluster.services.values().find_map(|service| {
            let found =
                service.node_ports.iter().find(|it| it.node_port == number && it.protocol == protocol)?;
            Some((service, service.ports.iter().find(|it| it.port == found.port && it.protocol == protocol)?))
        });
        let of_pod = cluster.pods.values().filter(|pod| pod.node == *node).find_map(|pod| {
            let found = pod.host_ports.iter().find(|it| it.host_port == number && it.protocol == protocol)?;
            let mut addresses = pod.addresses.iter().filter_map(|text| text.parse::<IpAddr>().ok());
            Some((
                End::of_pod(cluster, pod, addresses.find(|it| it.is_ipv4() == end.address.is_ipv4())?),
                found.port,
            ))
        });
        match (of_service, of_pod) {
            (Some((service, port)), _) => {
                let details = format!(
                    "it is the node port of {}/{} for {}",
                    service.namespace, service.name, port.port
                );
                self.steps.push(Step::passes(STAGE, details));
                self.add_backends(cluster, source, service, port, service.external_local.then_some(node));
            }
            (None, Some(backend)) => {
                self.steps.push(Step::passes(STAGE, format!("it is a hostPort of {}", backend.0.label)));
                self.backends.push(backend);
            }
            (None, None) => return false,
        }
        if node_of(cluster, source).is_none() {
            self.forward(cluster, end, node);
        }
        true
    }

    fn forward(&mut self, cluster: &Snapshot, end: &End, node: &str) {
        let ledger = cluster.ledgers.get(node).and_then(|it| it.as_ref().ok());
        let mut addresses = ledger
            .iter()
            .flat_map(|it| it.host.iter().flat_map(|host| &host.forwarding).chain(&it.forwarding));
        let mut own = cluster.nodes.get(node).into_iter().flat_map(|it| End::all_of_node(cluster, it));
        let own = own.find(|it| it.address.is_ipv4() == end.address.is_ipv4()).unwrap_or_else(|| end.clone());
        let forwarder = match addresses.find(|it| it.is_ipv4() == end.address.is_ipv4()) {
            Some(address) => {
                End { port: own.port, ..End::new(format!("the forwarding address of {node}"), *address) }
            }
            None => own,
        };
        self.steps.push(Step::passes(STAGE, format!("backends see the caller as {forwarder}")));
        self.entrance = Entrance::Node { node: end.clone(), forwarder };
    }

    fn add_backends(
        &mut self,
        cluster: &Snapshot,
        source: &End,
        service: &Service,
        port: &ServicePort,
        only_on: Option<&String>,
    ) {
        if cluster.hidden.contains(&Kind::EndpointSlice) && cluster.slices_of(service).next().is_none() {
            return self.steps.push(Step::unknown("backends", "you see no EndpointSlice of it"));
        }
        for slice in cluster.slices_of(service) {
            let Some(target) = slice.ports.iter().find(|it| it.name == port.name && it.port > 0) else {
                continue;
            };
            let ready =
                slice.endpoints.iter().filter(|it| it.ready && only_on.is_none_or(|node| *node == it.node));
            for (endpoint, address) in ready.filter_map(|it| Some((it, it.address.parse::<IpAddr>().ok()?))) {
                let name =
                    endpoint.pod.split_once('/').map(|(namespace, name)| ObjectName::new(namespace, name));
                let pod = name
                    .and_then(|name| cluster.pods.get(&name))
                    .filter(|pod| pod.addresses.contains(&endpoint.address));
                let end =
                    pod.map_or_else(|| End::at(cluster, address), |pod| End::of_pod(cluster, pod, address));
                self.backends
                    .extend((address.is_ipv4() == source.address.is_ipv4()).then_some((end, target.port)));
            }
        }
        self.steps.push(match (self.backends.len(), cluster.lack_of_backends(service, port), only_on) {
            (0, Some(why), _) => {
                Step::stops("backends", why, "compare the Service's selector and targetPort with its pods")
            }
            (0, None, Some(node)) => Step::stops(
                "backends",
                format!("its traffic policy is Local, and none is on {node}"),
                "run a backend there, or choose Cluster",
            ),
            (0, None, None) => Step::stops("backends", "none has an address of the caller's IP family", ""),
            (count, ..) => Step::passes("backends", format!("{count} ready")),
        });
    }
}
