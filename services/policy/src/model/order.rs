//! Ordered rules, cut into runs of ports and of addresses on which they all agree.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use kuryr_records::guardrails::{Action, PeerClass, Step};

use super::rule::Service;

/// Ports that no step tells apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run<'a> {
    /// Empty for every protocol that has not a run of its own.
    pub protocol: &'a str,
    pub first: u32,
    pub last: u32,
}

impl<'a> Run<'a> {
    const REST: Self = Self { protocol: "", first: 0, last: 0 };

    pub fn of(protocol: &'a str, port: u32) -> Self {
        Self { protocol, first: port, last: port }
    }

    fn is_numbered_in(&self, step: &Step) -> bool {
        let holds = |(protocol, first, last): &(String, u32, u32)| {
            protocol == self.protocol && (*first..=*last).contains(&self.first)
        };
        (step.ports.is_empty() && step.names.is_empty()) || step.ports.iter().any(holds)
    }

    /// A pod that has yet to start can give a name any number.
    fn may_be_in(&self, step: &Step) -> bool {
        self.is_numbered_in(step) || !(step.names.is_empty() || self.protocol.is_empty())
    }
}

/// The steps of a ruleset, each with the prefixes of its networks and nodes.
pub struct Order<'a>(pub Vec<(&'a Step, BTreeSet<IpNet>)>);

impl Order<'_> {
    fn steps(&self, action: Action) -> impl Iterator<Item = &Step> {
        self.0.iter().map(|(step, _)| *step).filter(move |step| step.action == action)
    }

    /// Accept, Deny or nothing. `class` is the peer's, if that is a pod.
    pub fn decide(&self, address: IpAddr, class: Option<&PeerClass>, run: Run) -> Option<Action> {
        let matches = |(step, prefixes): &&(&Step, BTreeSet<IpNet>)| {
            let is_named = |(name, protocol, port): &(String, String, u32)| {
                *port == run.first && protocol == run.protocol && step.names.contains(name)
            };
            let mut around = std::iter::successors(Some(IpNet::from(address)), IpNet::supernet);
            (run.is_numbered_in(step) || class.is_some_and(|it| it.ports.iter().any(is_named)))
                && (class.is_some_and(|it| step.pods.iter().any(|key| it.selectors.contains(key)))
                    || (!prefixes.is_empty() && around.any(|it| prefixes.contains(&it))))
        };
        [false, true].into_iter().find_map(|is_baseline| {
            let first = self.0.iter().filter(|(step, _)| step.is_baseline == is_baseline).find(matches)?;
            Some(first.0.action).filter(|action| *action != Action::Pass)
        })
    }

    pub fn may_deny(&self, run: Run) -> bool {
        self.steps(Action::Deny).any(|step| run.may_be_in(step))
    }

    /// On any port of the run's protocol, since a Service's port need not be its backends'.
    pub fn may_deny_backends(&self, run: Run) -> bool {
        let has_protocol = |step: &Step| step.ports.iter().any(|(protocol, ..)| protocol == run.protocol);
        self.may_deny(run) || self.steps(Action::Deny).any(has_protocol)
    }

    /// Whether a pod can fare worse than something else at its address.
    pub fn may_shut_out_pods(&self, run: Run) -> bool {
        let any = |action, is_such: fn(&Step) -> bool| {
            self.steps(action).any(|it| is_such(it) && run.may_be_in(it))
        };
        any(Action::Deny, Step::knows_pods)
            || (any(Action::Pass, Step::knows_pods) && any(Action::Accept, Step::has_addresses))
    }

    pub fn prefixes(&self, run: Run) -> Vec<IpNet> {
        self.0.iter().filter(|(step, _)| run.may_be_in(step)).flat_map(|(_, all)| all).copied().collect()
    }

    /// What a rule's ports fall into, in order.
    pub fn runs<'c>(
        &self,
        service: &Service,
        classes: impl Iterator<Item = &'c PeerClass>,
    ) -> Vec<Run<'static>> {
        let steps = || self.0.iter().map(|(step, _)| *step);
        if steps().all(|step| step.ports.is_empty() && step.names.is_empty()) {
            return vec![Run::REST];
        }
        let mut edges = Vec::from_iter(steps().flat_map(|step| &step.ports).map(|it| (&it.0, it.1, it.2)));
        let named =
            classes.flat_map(|it| &it.ports).filter(|it| steps().any(|step| step.names.contains(&it.0)));
        edges.extend(named.map(|(_, protocol, port)| (protocol, *port, *port)));
        let (low, high) = ((*service.range().start()).max(1), (*service.range().end()).min(65_535));
        let mut runs = Vec::new();
        for protocol in ["TCP", "UDP", "SCTP"].into_iter().filter(|it| service.covers(it, low)) {
            let starts = edges.iter().filter(|it| it.0 == protocol).flat_map(|it| [it.1, it.2 + 1]);
            let starts = starts.filter(|it| (low..=high).contains(it)).chain([low, high + 1]);
            let starts = Vec::from_iter(BTreeSet::from_iter(starts));
            runs.extend(starts.windows(2).map(|pair| Run { protocol, first: pair[0], last: pair[1] - 1 }));
        }
        runs.extend((service.protocol.is_none() || runs.is_empty()).then_some(Run::REST));
        runs
    }
}

/// The fewest services that take in `chosen` of the runs of `whole`. No rule can say "every other protocol", so of those
/// only ICMP is kept.
pub fn rejoin(whole: &Service, runs: usize, chosen: Vec<Run>, ipv6: bool) -> Vec<Service> {
    if chosen.len() == runs {
        return vec![whole.clone()];
    }
    let service = |joined: &[Run]| match joined[0].protocol {
        "" => Service::new(if ipv6 { "ipv6-icmp" } else { "icmp" }, 0, 0),
        protocol => Service::new(protocol, joined[0].first, joined[joined.len() - 1].last),
    };
    chosen.chunk_by(|a, b| a.protocol == b.protocol && a.last + 1 == b.first).map(service).collect()
}

/// Parts of `whole`, each of which is within or apart from every cut.
pub fn pieces(whole: IpNet, cuts: &[IpNet]) -> Vec<IpNet> {
    let within = Vec::from_iter(cuts.iter().copied().filter(|cut| *cut != whole && whole.contains(cut)));
    if within.is_empty() {
        return vec![whole];
    }
    whole
        .subnets(whole.prefix_len() + 1)
        .into_iter()
        .flatten()
        .flat_map(|half| pieces(half, &within))
        .collect()
}
