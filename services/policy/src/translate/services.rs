//! What load balancers add to a policy's meaning: a security group sees their addresses, not only pods'. A call that
//! a node has translated is one from pod to pod, and needs nothing here.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use kuryr_proto::{NetworkPolicy, ObjectName, Pod, Service as KubeService};
use kuryr_records::prefixes;

use super::{Plan, Translator, covers, has_too_many_entries};
use crate::{
    cluster::{Backend, within},
    peers::Peers,
    rule::{Direction, Packet, Rule, Service},
};

fn parsed<'a>(texts: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = IpAddr> {
    texts.into_iter().filter_map(|text| text.parse().ok())
}

impl Translator<'_> {
    /// Those of its load balancer, by lb's record: the status may be another controller's, or be forged.
    fn addresses_of(&self, service: &KubeService) -> Vec<IpAddr> {
        let record = self.cluster.balancers.get(&ObjectName::new(&service.namespace, &service.name));
        let Some(record) = record else { return Vec::new() };
        let floating = record.floating_ip.as_ref().map(|ip| &ip.address);
        parsed(service.cluster_ips.iter().chain(floating)).collect()
    }

    /// The first packet to a load balancer meets the egress rules before it is sent on, and cannot be taken back.
    /// So a load balancer is open only if all of its backends are.
    pub(super) fn open_services(&self, policy: &NetworkPolicy, group: &str, plan: &mut Plan) {
        let rules = policy.egress.iter().flat_map(|all| &all.rules);
        let rules: Vec<_> = rules.map(|rule| (rule, Peers::new(self.cluster, policy, rule))).collect();
        for service in self.cluster.services_of(policy).filter_map(|name| self.cluster.services.get(name)) {
            if plan.is_too_large() {
                return;
            }
            for port in &service.ports {
                let is_allowed = |Backend { address, port: number, pod }: &Backend| {
                    let is_peer = |peers: &Peers| {
                        peers.in_blocks(*address) || pod.is_some_and(|pod| peers.selects(pod))
                    };
                    rules
                        .iter()
                        .any(|(rule, peers)| is_peer(peers) && covers(rule, &port.protocol, *number, *pod))
                };
                let all = self.cluster.backends(service, port);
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
                    plan.notes.insert(("KuryrServicePartlyAllowed", note));
                }
                for address in self.addresses_of(service) {
                    let packet = Packet {
                        direction: Direction::Egress,
                        remote: address,
                        protocol: &port.protocol,
                        port: port.port,
                    };
                    if has_family(&allowed, address)
                        && !has_family(&denied, address)
                        && !plan.groups[group].iter().any(|rule| rule.admits(packet, |_| false))
                    {
                        let open = Service::new(&port.protocol, port.port, port.port);
                        plan.allow(group, [Rule::for_prefix(Direction::Egress, &open, address.into())]);
                    }
                }
            }
        }
    }

    /// Through OVN's load balancer, a pod's call to itself arrives from the Service's address, and no other packet
    /// does. An amphora calls from its own addresses, which lb records once its listeners do the filtering.
    pub(super) fn admit_balancers(
        &self,
        namespace: &str,
        is_member: impl Fn(&Pod) -> bool,
        group: &str,
        plan: &mut Plan,
    ) {
        for service in within(&self.cluster.services, namespace) {
            let record = self.cluster.balancers.get(&ObjectName::new(namespace, &service.name));
            let amphorae = parsed(record.iter().flat_map(|record| &record.guarded_addresses));
            let sources: Vec<_> = self.addresses_of(service).into_iter().chain(amphorae).collect();
            for port in &service.ports {
                for backend in
                    self.cluster.backends(service, port).iter().filter(|it| it.pod.is_some_and(&is_member))
                {
                    let target = Service::new(&port.protocol, backend.port, backend.port);
                    plan.allow(
                        group,
                        sources.iter().map(|ip| Rule::for_prefix(Direction::Ingress, &target, (*ip).into())),
                    );
                }
            }
        }
    }

    /// For a provider that hides the client: the sources that all backends of each port admit.
    pub(super) fn guard_listeners(&self, service: &KubeService, plan: &mut Plan) {
        let record = self.cluster.balancers.get(&ObjectName::new(&service.namespace, &service.name));
        let hides = record.is_some_and(|record| !["", "ovn"].contains(&record.provider.as_str()));
        let mut is_limited = false;
        for port in service.ports.iter().filter(|_| hides && self.config.octavia_defaults.enforce_sg_rules) {
            let admitted = |backend: &Backend| {
                let sources =
                    backend.pod.and_then(|pod| self.sources_of(pod, &port.protocol, backend.port, plan));
                is_limited |= sources.is_some();
                sources.unwrap_or_else(prefixes::everyone)
            };
            let sources = self
                .cluster
                .backends(service, port)
                .iter()
                .map(admitted)
                .reduce(|a, b| prefixes::intersect(&a, &b));
            plan.sources.insert(format!("{}/{}", port.protocol, port.port), sources.unwrap_or_default());
        }
        if !is_limited {
            plan.sources.clear();
        }
    }

    /// `None` if no policy isolates the pod.
    fn sources_of(&self, pod: &Pod, protocol: &str, port: u32, plan: &mut Plan) -> Option<BTreeSet<IpNet>> {
        let mut sources = None;
        for policy in within(&self.cluster.policies, &pod.namespace).filter(|policy| policy.selects(pod)) {
            let Some(ingress) = &policy.ingress else { continue };
            let sources = sources.get_or_insert_with(BTreeSet::new);
            let rules = if has_too_many_entries(policy) { &[][..] } else { &ingress.rules };
            for rule in rules.iter().filter(|rule| covers(rule, protocol, port, Some(pod))) {
                let peers = Peers::new(self.cluster, policy, rule);
                let pods: Vec<_> =
                    peers.pods().into_iter().flat_map(|peer| self.cluster.addresses(peer)).collect();
                plan.addresses.extend(pods.iter().copied());
                sources.extend(pods.into_iter().map(|address| IpNet::from(*address)).chain(peers.prefixes()));
            }
        }
        sources
    }
}
