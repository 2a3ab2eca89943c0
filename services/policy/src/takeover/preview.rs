//! Which connections the original's groups allow, and the policies do not. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;
use kuryr_cloud::neutron::SecurityGroup;
use kuryr_proto::{ObjectName, Pod, object::Body};
use kuryr_records::prefixes;
use kuryr_runtime::stream::Change;

use crate::{
    explain::{Connection, End},
    index::Index,
    model::rule::{Direction, Packet, Remote, Rule},
};

/// It stands for all ports that nothing names.
const ANY_PORT: u32 = 54_321;
/// These stand for all addresses that nothing names.
const ELSEWHERE: [&str; 2] = ["198.51.100.1", "2001:db8::1"];

#[derive(Debug, PartialEq, Eq)]
pub struct Closure {
    pub source: String,
    pub destination: String,
    pub ports: Vec<String>,
}

/// Pods that policies cannot tell apart, or addresses that are no pod's.
struct Party<'a> {
    name: String,
    end: End<'a>,
    rules: Vec<Rule>,
    is_isolated: bool,
}

/// `groups` are those on each pod's port. `advance` is told how many of how many steps are done.
pub fn closures(
    objects: Vec<Body>,
    groups: &HashMap<ObjectName, Vec<&SecurityGroup>>,
    advance: impl Fn(usize, usize),
) -> Vec<Closure> {
    let mut index = Index::default();
    index.apply(objects.into_iter().map(Change::Upsert).collect());
    let mut parties = pods(&index, groups);
    parties.extend(strangers(&index, &parties));
    let mut found = Vec::new();
    for (done, source) in parties.iter().enumerate() {
        advance(done, parties.len());
        for destination in &parties {
            let (from, to) = (source.end.address, destination.end.address);
            if (source.is_isolated || destination.is_isolated) && from != to && from.is_ipv4() == to.is_ipv4()
            {
                let ports = closed_ports(&index, source, destination);
                let (source, destination) = (source.name.clone(), destination.name.clone());
                found.extend((!ports.is_empty()).then_some(Closure { source, destination, ports }));
            }
        }
    }
    found
}

fn pods<'a>(index: &'a Index, groups: &HashMap<ObjectName, Vec<&SecurityGroup>>) -> Vec<Party<'a>> {
    let mut alike = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in index.pods().filter(|pod| groups.contains_key(&pod.object_name())) {
        let ids = BTreeSet::from_iter(groups[&pod.object_name()].iter().map(|group| &group.id));
        alike.entry((&pod.namespace, &pod.labels, ids)).or_default().push(pod);
    }
    let party = |pods: Vec<&'a Pod>| {
        let (pod, more) = (pods[0], pods.len() - 1);
        let rules = groups[&pod.object_name()].iter().flat_map(|group| &group.rules);
        let others = if more > 0 { format!(" and {more} like it") } else { String::new() };
        Some(Party {
            name: format!("{}{others}", pod.object_name()),
            end: End { address: pod.addresses.first()?.parse().ok()?, pod: Some(pod) },
            rules: rules.map(Rule::from).collect(),
            is_isolated: index.is_isolated(pod),
        })
    };
    alike.into_values().filter_map(party).collect()
}

/// One address for each range that a rule or an exception names.
fn strangers<'a>(index: &Index, pods: &[Party]) -> Vec<Party<'a>> {
    let rules = pods.iter().filter(|pod| pod.is_isolated).flat_map(|pod| &pod.rules);
    let named = rules.filter_map(|rule| match rule.remote {
        Remote::Prefix(prefix) if !prefixes::is_host(&prefix) => Some(prefix),
        _ => None,
    });
    let peers = index.policies.values().flat_map(|policy| policy.rules()).flat_map(|rule| &rule.peers);
    let excepted = peers.flat_map(|peer| &peer.except).filter_map(|text| prefixes::parse(text));
    let last = |range: IpNet| {
        Some((format!("{range}, but for pods and their own nodes"), range.hosts().next_back()?))
    };
    let ranges = BTreeSet::from_iter(named.chain(excepted)).into_iter().filter_map(last);
    let elsewhere =
        ELSEWHERE.iter().filter_map(|text| Some(("any other address".to_owned(), text.parse().ok()?)));
    let party = |(name, address)| {
        let end = End { address, pod: None };
        Party { name, end, rules: Vec::new(), is_isolated: false }
    };
    ranges.chain(elsewhere).map(party).collect()
}

fn closed_ports(index: &Index, source: &Party, destination: &Party) -> Vec<String> {
    let in_rules = source.rules.iter().chain(&destination.rules).filter_map(|rule| {
        Some((rule.service.protocol.as_ref()?.to_uppercase(), u32::from(rule.service.ports.0?)))
    });
    let declared = destination.end.pod.iter().flat_map(|pod| &pod.named_ports);
    let mut ports = BTreeSet::from_iter(in_rules.chain(declared.map(|it| (it.protocol.clone(), it.port))));
    ports.retain(|(protocol, _)| ["TCP", "UDP", "SCTP"].contains(&protocol.as_str()));
    ports.extend(["TCP", "UDP"].map(|protocol| (protocol.to_owned(), ANY_PORT)));
    let closes = |(protocol, port): &&(String, u32)| {
        let connection =
            Connection { source: source.end, destination: destination.end, protocol, port: *port };
        let sides = [(Direction::Egress, source, destination), (Direction::Ingress, destination, source)];
        let was_open = sides.iter().all(|&(direction, own, other)| {
            let packet = Packet { direction, remote: other.end.address, protocol, port: *port };
            // Of the original's, only `pod_security_groups` can name a group, which pods share.
            own.end.pod.is_none()
                || own.rules.iter().any(|rule| rule.admits(packet, |_| other.end.pod.is_some()))
        });
        was_open && sides.iter().any(|(direction, ..)| !connection.judge(index, *direction).is_allowed())
    };
    let name = |(protocol, port): &(String, u32)| match *port {
        ANY_PORT => format!("other {protocol} ports"),
        port => format!("{port}/{protocol}"),
    };
    ports.iter().filter(closes).map(name).collect()
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::neutron;
    use kuryr_proto::{NetworkPolicy, Selector, network_policy::Rules, pod::Life, selector::Term};

    use super::*;

    fn pod(name: &str, app: &str, address: &str) -> Body {
        Body::Pod(Pod {
            namespace: "ns".into(),
            name: name.into(),
            labels: [("app".into(), app.into())].into(),
            addresses: vec![address.into()],
            life: Life::Live.into(),
            ..Pod::default()
        })
    }

    fn group(directions: &[&str]) -> SecurityGroup {
        let rule = |direction: &&str| neutron::Rule {
            direction: direction.to_string(),
            ethertype: "IPv4".into(),
            ..Default::default()
        };
        SecurityGroup {
            id: directions.concat(),
            rules: directions.iter().map(rule).collect(),
            ..Default::default()
        }
    }

    #[test]
    fn an_egress_limit_that_the_original_s_ingress_policy_cancelled_is_shown_and_a_kept_one_is_not() {
        let terms = vec![Term { key: "app".into(), values: vec!["db".into()], negated: false }];
        let no_egress = Body::NetworkPolicy(NetworkPolicy {
            namespace: "ns".into(),
            pods: Some(Selector { terms }),
            egress: Some(Rules::default()),
            ..Default::default()
        });
        let objects = vec![
            pod("a", "db", "10.0.0.1"),
            pod("b", "db", "10.0.0.2"),
            pod("c", "web", "10.0.0.3"),
            no_egress,
        ];
        let (open, closed) = (group(&["ingress", "egress"]), group(&["ingress"]));
        let with = |of_db| {
            let groups = [("a", of_db), ("b", of_db), ("c", &open)];
            let groups = groups.map(|(name, group)| (ObjectName::new("ns", name), vec![group])).into();
            closures(objects.clone(), &groups, |_, _| ())
        };
        let from_db = |destination: &str| Closure {
            source: "ns/a and 1 like it".into(),
            destination: destination.into(),
            ports: vec!["other TCP ports".into(), "other UDP ports".into()],
        };
        assert_eq!(with(&open), [from_db("ns/c"), from_db("any other address")]);
        assert_eq!(with(&closed), []);
    }
}
