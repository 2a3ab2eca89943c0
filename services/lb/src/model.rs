//! What Services and the HTTP router have in common.

pub mod capabilities;
pub mod pacing;
pub mod tree;
pub mod write;

use std::{collections::BTreeMap, net::IpAddr};

use kuryr_config::Config;
use kuryr_proto::{EndpointSlice, ObjectName, Service, ServicePort, endpoint_slice::Endpoint};
pub use kuryr_records::prefixes::parse_ip;

/// Their addresses must fit into an annotation of the record.
pub const MOST_ENDPOINTS: usize = 5000;
/// Of one load balancer, and of one namespace on the router.
pub const MOST_MEMBERS: usize = 20_000;
pub const MOST_PORTS: usize = 1000;

/// Event reasons, each with its causes.
pub type Notes = BTreeMap<&'static str, Vec<String>>;

/// Whether it is ours to give the Service a floating IP.
pub fn is_exposed(service: &Service, config: &Config) -> bool {
    service.r#type == "LoadBalancer"
        && config.lb.exposes(&service.load_balancer_class)
        && !service.other_proxy
        && !service.deleting
}

pub fn is_api_service(name: &ObjectName) -> bool {
    name.namespace == "default" && name.name == "kubernetes"
}

/// As kube-proxy chooses: the ready endpoints, or failing any, those that still serve while they terminate.
/// Each comes with the name for its member.
pub fn endpoints<'a>(
    service: &Service,
    port: &ServicePort,
    slices: impl Iterator<Item = &'a EndpointSlice>,
    is_served: impl Fn(IpAddr) -> bool,
) -> BTreeMap<(IpAddr, u16), String> {
    let mut endpoints = Vec::new();
    // A namesake's slices linger for a moment after it is deleted.
    for slice in slices.filter(|slice| slice.service_uid.is_empty() || slice.service_uid == service.uid) {
        let target = slice.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol);
        let Some(target) = target.map(|it| it.port as u16).filter(|number| *number > 0) else { continue };
        let addressed = slice.endpoints.iter().filter_map(|it| Some((parse_ip(&it.address)?, target, it)));
        endpoints.extend(addressed.filter(|(address, ..)| is_served(*address)));
    }
    let ready = |endpoint: &Endpoint| endpoint.ready || service.publish_not_ready;
    let any_ready = endpoints.iter().any(|(.., endpoint)| ready(endpoint));
    endpoints.retain(|(.., it)| if any_ready { ready(it) } else { it.serving && it.terminating });

    let own = format!("{}/{}", service.namespace, service.name);
    let named = |(address, target, endpoint): (IpAddr, u16, &Endpoint)| {
        let owner: String =
            if endpoint.pod.is_empty() { &own } else { &endpoint.pod }.chars().take(249).collect();
        ((address, target), format!("{owner}:{target}"))
    };
    endpoints.into_iter().map(named).collect()
}
