//! Lets the HTTP router reach its backends: a group for each target port, which only the backends on that port carry.
//!
//! An Ingress does not override a NetworkPolicy. To selectors, the router is a pod without labels, in a namespace
//! with those that OpenShift gives to its routers'.

use std::net::IpAddr;

use kuryr_config::GroupsDriver;
use kuryr_proto::Pod;

use super::{Subject, Translator};
use crate::{
    index::{peers::Peers, within},
    model::{
        covers,
        rule::{Direction, Rule, Service},
    },
};

pub const ROUTER_LABEL: &str = "policy-group.network.openshift.io/ingress";
const LABELS: [(&str, &str); 2] = [(ROUTER_LABEL, ""), ("network.openshift.io/policy-group", "ingress")];

enum Access {
    /// The pod's own groups decide.
    Settled,
    NeedsGroup,
    Denied,
}

impl Translator<'_> {
    pub(super) fn router(&mut self) {
        let (index, Some(router)) = (self.index, &self.index.router) else { return };
        self.desired.title = "kuryr/router".into();
        let sources = Vec::from_iter(router.sources.iter().filter_map(|text| text.parse::<IpAddr>().ok()));
        for backend in &router.backends {
            let pod = backend.address.parse().ok().and_then(|ip| index.pod_at(&backend.namespace, ip));
            let Some(pod) = pod else { continue };
            match self.access(pod, backend.port, &sources) {
                Access::Settled => {}
                Access::Denied => self.desired.shut_out.push((Subject::pod(pod), backend.port)),
                Access::NeedsGroup => {
                    let key = format!("TCP-{}", backend.port);
                    let port = Service::new("TCP", backend.port, backend.port);
                    let admit = |ip: &IpAddr| Rule::for_prefix(Direction::Ingress, &port, (*ip).into());
                    self.desired.allow(&key, sources.iter().map(admit));
                    self.desired.carriers.entry(pod.carrier()).or_default().push(key);
                }
            }
        }
    }

    fn access(&self, pod: &Pod, port: u32, sources: &[IpAddr]) -> Access {
        if self.config.kubernetes.groups_driver == GroupsDriver::Namespace {
            return Access::NeedsGroup;
        }
        let policies = within(&self.index.policies, &pod.namespace).filter(|policy| policy.selects(pod));
        let policies = Vec::from_iter(policies.filter_map(|policy| Some((policy, policy.ingress.as_ref()?))));
        let rules =
            policies.iter().flat_map(|(policy, all)| all.rules.iter().map(move |rule| (*policy, rule)));
        let rules = rules.filter(|(_, rule)| covers(rule, "TCP", port, Some(pod)));
        let peers = Vec::from_iter(rules.map(|(policy, rule)| Peers::new(self.index, policy, rule)));
        let labels = LABELS.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        if peers.iter().any(|peers| peers.selects_stranger(&labels)) {
            Access::NeedsGroup
        } else if policies.is_empty() || sources.iter().all(|ip| peers.iter().any(|it| it.in_blocks(*ip))) {
            Access::Settled
        } else {
            Access::Denied
        }
    }
}
