//! Rules: those of security groups, and what the ports of a NetworkPolicy's rule take in.

pub mod order;
pub mod rule;

use kuryr_proto::{Pod, network_policy};

use self::rule::Service;

/// What a rule opens by number, or whole.
pub fn numbered(rule: &network_policy::Rule) -> Vec<Service> {
    let ports = rule.ports.iter().filter(|ports| ports.name.is_empty());
    let ports = ports.map(|ports| Service::new(&ports.protocol, ports.first, ports.last));
    ports.chain(rule.ports.is_empty().then(Service::default)).collect()
}

/// Whether a rule's ports take in this port of the pod that is called.
pub fn covers(rule: &network_policy::Rule, protocol: &str, port: u32, called: Option<&Pod>) -> bool {
    let by_name = |ports: &network_policy::Ports| {
        ports.protocol == protocol
            && called.is_some_and(|pod| pod.numbers_of(ports).any(|number| number == port))
    };
    numbered(rule).iter().any(|service| service.covers(protocol, port)) || rule.ports.iter().any(by_name)
}
