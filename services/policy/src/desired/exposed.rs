//! `pod_security_groups` usually admit everything, as Kubernetes wants of a pod without a policy. A port that outside
//! can reach gets copies that admit only the cluster, and a group for the ports that are meant to be public.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use kuryr_config::{Config, ProjectDriver};
use kuryr_proto::Pod;
use kuryr_records::group_set::{EGRESS, HOSTS, INGRESS, Owner, digest};
use serde_json::json;

use super::{Desired, Translator};
use crate::{
    index::{Index, within},
    model::rule::{Direction, Remote, Rule, Service},
};

/// Of one pod, and of one namespace's Services on the hosts. The others stay closed.
const MOST_PORTS: usize = 100;

/// What only Neutron knows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    /// The rules of each of `pod_security_groups`.
    pub defaults: BTreeMap<String, BTreeSet<Rule>>,
    /// The cluster's ranges, and those that share its router.
    pub inside: Vec<IpNet>,
}

fn has_hosts(config: &Config) -> bool {
    !config.host_port.subnets.is_empty() && config.host_port.security_groups.is_empty()
}

pub fn is_needed(index: &Index, config: &Config) -> bool {
    has_hosts(config) || index.exposed_pods().next().is_some()
}

pub fn resolve(index: &Index, config: &Config, site: &Site) -> Result<Desired, String> {
    let project = config.neutron_defaults.project_of(ProjectDriver::Default, None)?;
    let desired = Desired { project, ..Desired::nothing(&Owner::Exposed, String::new()) };
    let mut translator = Translator { index, config, desired };
    translator.exposed(site);
    Ok(translator.desired)
}

impl Translator<'_> {
    fn exposed(&mut self, Site { defaults, inside }: &Site) {
        self.desired.title = "kuryr/exposed".into();
        for (id, rules) in defaults {
            let keys = [INGRESS, EGRESS].into_iter().filter(|_| rules.iter().any(Rule::is_wide_open));
            self.desired.carriers.insert(id.clone(), keys.map(str::to_owned).collect());
        }
        let wide = Vec::from_iter(defaults.values().flatten().filter(|rule| rule.is_wide_open()));
        if wide.is_empty() {
            return;
        }
        self.desired.allow(EGRESS, []);
        for rule in defaults.values().flatten() {
            let key = if rule.direction == Direction::Ingress { INGRESS } else { EGRESS };
            let ranges = inside.iter().filter(|range| range.addr().is_ipv6() == rule.ipv6);
            match rule.is_wide_open() {
                true => self
                    .desired
                    .allow(key, ranges.map(|it| Rule::for_prefix(rule.direction, &rule.service, *it))),
                false => self.desired.allow(key, [rule.clone()]),
            }
        }
        // No port opens wider than the groups had it.
        let opening = |ports: &BTreeSet<(String, u32)>| {
            let rules = ports.iter().flat_map(|(protocol, port)| {
                Rule::in_both_families(
                    Direction::Ingress,
                    &Service::new(protocol, *port, *port),
                    &Remote::Any,
                )
            });
            Vec::from_iter(rules.filter(|rule| wide.iter().any(|it| it.contains(rule))))
        };
        let index = self.index;
        // Only pods that have their floating IPs, since those are limited and annotations are not.
        for pod in index.exposed_pods().filter(|pod| index.holding(pod).is_some_and(|it| it.is_floating)) {
            let ports = declared(pod);
            if !ports.is_empty() {
                let key = digest(&json!(ports));
                self.desired.allow(&key, opening(&ports));
                self.desired.carriers.insert(pod.carrier(), vec![key]);
            }
        }
        if has_hosts(self.config) {
            self.desired.allow(HOSTS, []);
            index
                .host_namespaces()
                .for_each(|name| self.desired.allow(HOSTS, opening(&targets_on_hosts(index, name))));
        }
    }
}

fn declared(pod: &Pod) -> BTreeSet<(String, u32)> {
    pod.named_ports.iter().take(MOST_PORTS).map(|it| (it.protocol.clone(), it.port)).collect()
}

/// The OVN provider keeps a client's address, so the backends of a floating IP see outside.
fn targets_on_hosts(index: &Index, namespace: &str) -> BTreeSet<(String, u32)> {
    let public = within(&index.services, namespace).filter(|service| service.r#type == "LoadBalancer");
    let targets = public.flat_map(|service| service.ports.iter().map(move |port| (service, port))).flat_map(
        |(service, port)| {
            index
                .backends(service, port)
                .into_iter()
                .filter(|it| it.pod.is_none())
                .map(|it| (port.protocol.clone(), it.port))
        },
    );
    BTreeSet::from_iter(targets).into_iter().take(MOST_PORTS).collect()
}
