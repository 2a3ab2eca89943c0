//! Which Services get a load balancer, and on which address. No I/O.
//!
//! Nodes translate a Service for their pods. A load balancer is for everybody else: VMs, the clients of a floating
//! IP, and whatever the nodes cannot translate.

use std::net::IpAddr;

use kuryr_config::{Config, VifDriver};
use kuryr_proto::Service;

use crate::model::{
    MOST_PORTS, Notes,
    capabilities::{Capabilities, Vip},
    is_exposed, parse_ip,
};

const ANNOTATION: &str = "openstack.org/kuryr-load-balancer";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It is ours to give a floating IP.
    Exposed,
    /// Nodes cannot translate this.
    Untranslated(&'static str),
    Annotated,
    /// `[lb] load_balancers = all`.
    Default,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Need {
    /// With the cluster IP. Of two, the IPv4 one, since a floating IP can lead only to that.
    pub balancer: Option<(Reason, IpAddr)>,
    pub notes: Notes,
}

impl Need {
    pub fn of(service: &Service, config: &Config) -> Self {
        let mut need = Self::default();
        let address = service.cluster_ips.iter().filter_map(|text| parse_ip(text)).min();
        let Some(address) = address.filter(|_| !service.deleting && !service.other_proxy) else {
            return need;
        };
        let required = if is_exposed(service, config) {
            Some(Reason::Exposed)
        } else if service.ports.iter().any(|port| port.protocol == "SCTP") {
            Some(Reason::Untranslated("SCTP"))
        } else if config.kubernetes.pod_vif_driver == VifDriver::NestedDpdk {
            Some(Reason::Untranslated("DPDK pods"))
        } else {
            None
        };
        let usual = config.lb.balances_all.then_some(Reason::Default);
        let mut invalid = |cause| need.notes.insert("KuryrInvalidAnnotation", vec![cause]);
        let chosen = match service.annotations.get(ANNOTATION).map(|text| (text, text.trim().parse())) {
            None => usual,
            Some((_, Ok(true))) => Some(Reason::Annotated),
            Some((_, Ok(false))) => {
                if let Some(reason) = required {
                    invalid(format!("{ANNOTATION} is \"false\", but {}", reason.explanation()));
                }
                None
            }
            Some((text, Err(_))) => {
                invalid(format!("{ANNOTATION} is {text:?}; expected true or false"));
                usual
            }
        };
        need.balancer = required.or(chosen).map(|reason| (reason, address));
        if service.ports.len() > MOST_PORTS {
            need.refuse(&format!("the Service has over {MOST_PORTS} ports"));
        }
        need
    }

    /// Where its load balancer is to be. `None` if it gets none after all.
    pub fn place(&mut self, capabilities: &Capabilities) -> Option<Vip> {
        let (reason, address) = self.balancer?;
        let stand_in = || capabilities.stand_in(address).filter(|_| reason == Reason::Exposed);
        let vip = capabilities.vip(address).or_else(stand_in);
        if vip.is_none() {
            self.refuse(&capabilities.outside(address));
        }
        vip
    }

    /// Nodes serve the Service all the same, so only one that is worse off without it is told.
    pub fn refuse(&mut self, cause: &str) {
        if let Some((reason, _)) = self.balancer.take().filter(|(reason, _)| *reason != Reason::Default) {
            self.notes.insert("KuryrNoLoadBalancer", vec![format!("{}, but {cause}", reason.explanation())]);
        }
    }
}

impl Reason {
    fn explanation(self) -> String {
        match self {
            Self::Exposed => "a floating IP needs a load balancer".into(),
            Self::Untranslated(what) => format!("only a load balancer serves {what}"),
            Self::Annotated => format!("{ANNOTATION} asks for a load balancer"),
            Self::Default => "[lb] load_balancers asks for a load balancer".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use kuryr_proto::ServicePort;

    use super::*;
    use crate::service::desired::tests::capabilities;

    const NEEDED: &str = "[lb]\nload_balancers = needed";

    /// Each word is a trait.
    fn service(traits: &str) -> Service {
        let mut service = Service { cluster_ips: vec!["10.96.0.9".into()], ..Service::default() };
        for word in traits.split_whitespace() {
            match word {
                "LoadBalancer" | "NodePort" => service.r#type = word.into(),
                "SCTP" => service.ports.push(ServicePort { protocol: word.into(), ..Default::default() }),
                "other-class" => service.load_balancer_class = "example.test/other".into(),
                "other-proxy" => service.other_proxy = true,
                "deleting" => service.deleting = true,
                "headless" => service.cluster_ips = vec!["None".into()],
                "outside" => service.cluster_ips = vec!["10.200.0.9".into()],
                value => drop(service.annotations.insert(ANNOTATION.into(), value.into())),
            }
        }
        service
    }

    fn need(settings: &str, traits: &str) -> Need {
        Need::of(&service(traits), &Config::from_text(settings).unwrap())
    }

    #[test]
    fn the_option_and_the_annotation_decide_only_where_nodes_can_serve_alone() {
        let dpdk = format!("{NEEDED}\n[kubernetes]\npod_vif_driver = nested-dpdk");
        for (settings, traits, reason, is_noted) in [
            ("", "", Some(Reason::Default), false),
            ("", "false", None, false),
            ("", "no", Some(Reason::Default), true),
            ("", "headless true", None, false),
            ("", "LoadBalancer deleting", None, false),
            ("", "LoadBalancer SCTP true other-proxy", None, false),
            ("", "LoadBalancer other-class", Some(Reason::Default), false),
            (NEEDED, "", None, false),
            (NEEDED, "NodePort", None, false),
            (NEEDED, "true", Some(Reason::Annotated), false),
            (NEEDED, "yes", None, true),
            (NEEDED, "LoadBalancer", Some(Reason::Exposed), false),
            (NEEDED, "LoadBalancer false", Some(Reason::Exposed), true),
            (NEEDED, "LoadBalancer other-class", None, false),
            (NEEDED, "SCTP", Some(Reason::Untranslated("SCTP")), false),
            (NEEDED, "SCTP false", Some(Reason::Untranslated("SCTP")), true),
            (&dpdk, "", Some(Reason::Untranslated("DPDK pods")), false),
        ] {
            let need = need(settings, traits);
            let found = (need.balancer.map(|(reason, _)| reason), !need.notes.is_empty());
            assert_eq!(found, (reason, is_noted), "{settings:?} {traits:?}");
        }
    }

    #[test]
    fn outside_the_service_subnet_only_a_floating_ip_gets_a_load_balancer() {
        for (traits, stands_in, is_noted) in [
            ("", Some(false), false),
            ("outside", None, false),
            ("outside true", None, true),
            ("outside SCTP", None, true),
            ("outside LoadBalancer", Some(true), false),
        ] {
            let mut need = need("", traits);
            let found = need.place(&capabilities()).map(|vip| vip.stands_in);
            assert_eq!(
                (found, need.notes.contains_key("KuryrNoLoadBalancer")),
                (stands_in, is_noted),
                "{traits}"
            );
        }
    }
}
