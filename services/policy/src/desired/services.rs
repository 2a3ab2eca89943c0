//! What load balancers add to a policy's meaning: a security group sees their addresses, not only pods'. A call that
//! a node has translated is one from pod to pod, and needs nothing here.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use kuryr_cloud::abilities::OVN;
use kuryr_proto::{NetworkPolicy, ObjectName, Pod, Service as KubeService};
use kuryr_records::prefixes;

use super::{Claim, Translator, has_too_many_entries};
use crate::{
    index::{Backend, peers::Peers, within},
    model::{
        covers,
        rule::{Direction, Packet, Rule, Service},
    },
};

/// For the load balancers of one other namespace, and of all others. They must not push a policy past its limits.
const FOREIGN_RULES: [usize; 2] = [200, 10_000];

fn parsed<'a>(texts: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = IpAddr> {
    texts.into_iter().filter_map(|text| text.parse().ok())
}

impl Translator<'_> {
    /// Those of its load balancer, and with `as_source` those of its amphorae too. The Service's status may be another
    /// controller's, so all but the cluster IPs come from lb's record, as claims.
    fn addresses_of(&self, service: &KubeService, as_source: bool) -> Vec<(IpAddr, Option<Claim>)> {
        let record = self.index.balancers.get(&ObjectName::new(&service.namespace, &service.name));
        let Some(record) = record else { return Vec::new() };
        let claim = |address| Claim {
            address,
            balancer_id: record.load_balancer_id.clone(),
            service_uid: service.uid.clone(),
            cluster_ips: service.cluster_ips.clone(),
        };
        let amphorae = record.guarded_addresses.iter().filter(|_| as_source);
        let named = parsed(record.floating_ip.iter().map(|ip| &ip.address).chain(amphorae));
        let claimed = named.map(|ip| (ip, Some(claim(ip))));
        parsed(&service.cluster_ips).map(|ip| (ip, None)).chain(claimed).collect()
    }

    /// The first packet to a load balancer meets the egress rules before it is sent on, and cannot be taken back.
    /// So a load balancer is open only if all of its backends are.
    pub(super) fn open_services(&mut self, policy: &NetworkPolicy, group: &str) {
        let rules = policy.egress.iter().flat_map(|all| &all.rules);
        let rules: Vec<_> = rules.map(|rule| (rule, Peers::new(self.index, policy, rule))).collect();
        let (mut spent, mut total) = (HashMap::<_, usize>::new(), 0);
        for service in self.index.services_of(policy).filter_map(|name| self.index.services.get(name)) {
            if self.desired.is_too_large() {
                return;
            }
            let (spent, is_foreign) =
                (spent.entry(&service.namespace).or_default(), service.namespace != policy.namespace);
            for port in &service.ports {
                if is_foreign && (*spent >= FOREIGN_RULES[0] || total >= FOREIGN_RULES[1]) {
                    let note = format!(
                        "the namespace {} has more Services' ports than it has room for; only calls that nodes translate reach the rest",
                        service.namespace
                    );
                    self.desired.notes.insert(("KuryrServicePartlyAllowed", note));
                    break;
                }
                let is_allowed = |Backend { address, port: number, pod }: &Backend| {
                    let is_peer =
                        |it: &Peers| it.in_blocks(*address) || pod.is_some_and(|pod| it.selects(pod));
                    let mut naming = rules.iter().filter(|(_, peers)| is_peer(peers));
                    naming.any(|(rule, _)| covers(rule, &port.protocol, *number, *pod))
                };
                let all = self.index.backends(service, port);
                let (allowed, denied): (Vec<&Backend>, Vec<_>) = all.iter().partition(|it| is_allowed(it));
                let has_family = |backends: &[&Backend], of: IpAddr| {
                    backends.iter().any(|it| it.address.is_ipv4() == of.is_ipv4())
                };
                if parsed(&service.cluster_ips).any(|ip| has_family(&allowed, ip) && has_family(&denied, ip))
                {
                    let (namespace, name, number) = (&service.namespace, &service.name, port.port);
                    let note = format!(
                        "the policy allows only some backends of the Service {namespace}/{name} on port {number}: \
                         it admits no call that is sent to another"
                    );
                    self.desired.notes.insert(("KuryrServicePartlyAllowed", note));
                }
                for (address, claim) in self.addresses_of(service, false) {
                    let (direction, protocol) = (Direction::Egress, &port.protocol);
                    let packet = Packet { direction, remote: address, protocol, port: port.port };
                    if has_family(&allowed, address)
                        && !has_family(&denied, address)
                        && !self.desired.groups[group].iter().any(|rule| rule.admits(packet, |_| false))
                    {
                        let open = Service::new(protocol, port.port, port.port);
                        let rule = Rule::for_prefix(direction, &open, address.into());
                        (*spent, total) = (*spent + 1, total + usize::from(is_foreign));
                        self.desired.allow_if(claim, group, rule);
                    }
                }
            }
        }
    }

    /// Through OVN's load balancer, a pod's call to itself arrives from the Service's address, and no other packet
    /// does. An amphora calls from its own addresses, which lb records once its listeners do the filtering.
    pub(super) fn admit_balancers(&mut self, namespace: &str, is_member: impl Fn(&Pod) -> bool, group: &str) {
        for service in within(&self.index.services, namespace) {
            let sources = self.addresses_of(service, true);
            for port in &service.ports {
                let backends = self.index.backends(service, port);
                for backend in backends.iter().filter(|it| it.pod.is_some_and(&is_member)) {
                    let target = Service::new(&port.protocol, backend.port, backend.port);
                    for (ip, claim) in sources.iter().cloned() {
                        let rule = Rule::for_prefix(Direction::Ingress, &target, ip.into());
                        self.desired.allow_if(claim, group, rule);
                    }
                }
            }
        }
    }

    /// For a provider that hides the client: the sources that all backends of each port admit.
    pub(super) fn guard_listeners(&mut self, service: &KubeService) {
        let record = self.index.balancers.get(&ObjectName::new(&service.namespace, &service.name));
        let hides = record.is_some_and(|record| !["", OVN].contains(&record.provider.as_str()));
        let mut is_limited = false;
        for port in service.ports.iter().filter(|_| hides && self.config.octavia_defaults.enforce_sg_rules) {
            let backends = self.index.backends(service, port);
            let admitted = |backend: &Backend| {
                let sources = backend.pod.and_then(|pod| {
                    let sources = self.sources_of(pod, &port.protocol, backend.port);
                    self.guarded_sources(
                        pod,
                        Service::new(&port.protocol, backend.port, backend.port),
                        sources,
                    )
                });
                is_limited |= sources.is_some();
                sources.unwrap_or_else(prefixes::everyone)
            };
            let sources = backends.iter().map(admitted).reduce(|a, b| prefixes::intersect(&a, &b));
            let listener = format!("{}/{}", port.protocol, port.port);
            self.desired.sources.insert(listener, sources.unwrap_or_default());
        }
        if !is_limited {
            self.desired.sources.clear();
        }
    }

    /// `None` if no policy isolates the pod.
    fn sources_of(&mut self, pod: &Pod, protocol: &str, port: u32) -> Option<BTreeSet<IpNet>> {
        let mut sources = None;
        for policy in within(&self.index.policies, &pod.namespace).filter(|policy| policy.selects(pod)) {
            let Some(ingress) = &policy.ingress else { continue };
            let sources = sources.get_or_insert_with(BTreeSet::new);
            let rules = if has_too_many_entries(policy) { &[][..] } else { &ingress.rules };
            for rule in rules.iter().filter(|rule| covers(rule, protocol, port, Some(pod))) {
                let peers = Peers::new(self.index, policy, rule);
                let pods: Vec<_> =
                    peers.pods().into_iter().flat_map(|peer| self.index.addresses(peer)).collect();
                self.desired.addresses.extend(pods.iter().copied());
                sources.extend(pods.into_iter().map(|address| IpNet::from(*address)).chain(peers.prefixes()));
            }
        }
        sources
    }
}
