//! `pod_security_groups` usually admit everything, as Kubernetes wants of a pod without a policy. A port that outside
//! can reach gets copies that admit only the cluster, and a group for the ports that are meant to be public.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use kuryr_config::{Config, ProjectDriver};
use kuryr_proto::Pod;
use kuryr_records::group_set::{EGRESS, HOSTS, INGRESS, Owner, digest};
use serde_json::json;

use super::{Desired, Translator, questions::Answers};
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

pub fn resolve(index: &Index, config: &Config, answers: &Answers, site: &Site) -> Result<Desired, String> {
    let project = config.neutron_defaults.project_of(ProjectDriver::Default, None)?;
    let desired = Desired { project, ..Desired::nothing(&Owner::Exposed, String::new()) };
    let mut translator = Translator::new(index, config, answers, desired);
    translator.exposed(site);
    let mut limited = BTreeSet::new();
    for (pod, standing) in index.exposed_pods().filter_map(|pod| Some((pod, index.standing(pod)?))) {
        let keys = translator.desired.carriers.get(&pod.carrier()).into_iter().flatten().cloned();
        let keys = keys.chain([INGRESS.to_owned()]).filter(|_| standing.has_defaults[0]);
        limited.extend(keys.map(|key| (key, standing.limits([true, false]))));
    }
    translator.limit(limited);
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
        let (index, mut targets) = (self.index, BTreeMap::new());
        // Only pods that have their floating IPs, since those are limited and annotations are not.
        for pod in index.exposed_pods().filter(|pod| index.holding(pod).is_some_and(|it| it.is_floating)) {
            let targets =
                targets.entry(&pod.namespace).or_insert_with(|| public_targets(index, &pod.namespace));
            let mut ports = declared(pod);
            ports.extend(targets.remove(&Some(pod.name.as_str())).into_iter().flatten().take(MOST_PORTS));
            if !ports.is_empty() {
                let key = digest(&json!(ports));
                self.desired.allow(&key, opening(&ports));
                self.desired.carriers.insert(pod.carrier(), vec![key]);
            }
        }
        if has_hosts(self.config) {
            self.desired.allow(HOSTS, []);
            for name in index.host_namespaces() {
                let ports = public_targets(index, name).remove(&None).into_iter().flatten().take(MOST_PORTS);
                self.desired.allow(HOSTS, opening(&ports.collect()));
            }
        }
    }
}

fn declared(pod: &Pod) -> BTreeSet<(String, u32)> {
    pod.named_ports.iter().take(MOST_PORTS).map(|it| (it.protocol.clone(), it.port)).collect()
}

/// By the pod's name, or `None` for the hosts. The OVN provider and local node ports keep a client's address, so
/// their backends see outside.
fn public_targets<'a>(
    index: &'a Index,
    namespace: &str,
) -> BTreeMap<Option<&'a str>, BTreeSet<(String, u32)>> {
    let mut targets = BTreeMap::<_, BTreeSet<_>>::new();
    for service in within(&index.services, namespace) {
        // An internal one shows its cluster IP, and one with source ranges hides its clients.
        let is_public = service.r#type == "LoadBalancer"
            && service.source_ranges.is_empty()
            && !service.ingress.iter().any(|ip| service.cluster_ips.contains(ip));
        let keeps_clients = |pod: Option<&Pod>| {
            pod.map_or(is_public, |it| it.namespace == namespace && (is_public || service.external_local))
        };
        for port in &service.ports {
            for backend in index.backends(service, port).into_iter().filter(|it| keeps_clients(it.pod)) {
                let pod = backend.pod.map(|pod| pod.name.as_str());
                targets.entry(pod).or_default().insert((port.protocol.clone(), backend.port));
            }
        }
    }
    targets
}
