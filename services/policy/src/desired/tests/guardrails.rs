//! The same for ClusterNetworkPolicies, and for VMs' groups as peers.

use kuryr_cloud::neutron::{self, SecurityGroup};
use kuryr_proto::{
    ClusterNetworkPolicy,
    cluster_network_policy::{Action, Pods, Rule as Written},
};
use kuryr_records::{
    KuryrGroupSet,
    annotations::SECURITY_GROUPS,
    group_set::Spec,
    membership::{Membership, additions},
};

use super::*;
use crate::{
    desired::questions::Answer,
    explain::{Objects, Place},
};

/// On the pods' subnet, and far from it. The first of each family has the group `db`.
const VMS: [&str; 4] = ["10.0.0.7", "fd00::7", "10.0.1.1", "192.0.2.1"];
const NODE: &str = "10.0.2.2";

fn parsed<T: std::str::FromStr<Err: std::fmt::Debug>, All: FromIterator<T>>(texts: &[&str]) -> All {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

fn group(name: &str, tag: &str, rules: &[Rule]) -> SecurityGroup {
    SecurityGroup {
        id: format!("id-of-{name}"),
        name: name.into(),
        description: String::new(),
        project_id: "p".into(),
        rules: rules.iter().map(neutron::Rule::from).collect(),
        tags: vec![tag.into()],
        stateful: None,
    }
}

fn db() -> SecurityGroup {
    group("db", "kuryr-peer-of=x", &[])
}

fn open() -> Vec<Rule> {
    Direction::BOTH
        .into_iter()
        .flat_map(|way| Rule::in_both_families(way, &Service::default(), &Remote::Any))
        .collect()
}

fn answers() -> Answers {
    let named = |it: SecurityGroup| {
        (Question::Group { project: "p".into(), name: it.name.clone() }, Answer::Groups(vec![it]))
    };
    let ranges =
        Answer::Ranges { pods: parsed(&["10.0.0.0/22", "fd00::/64"]), services: parsed(&["10.96.0.0/16"]) };
    [
        (Question::Defaults, Answer::Rules(open().into_iter().collect())),
        (Question::Ranges, ranges),
        (Question::Neighbours, Answer::Addresses(parsed(&VMS[..3]))),
        (Question::Members(db().id), Answer::Addresses(parsed(&VMS[..2]))),
        named(db()),
        named(group("open", "", &open())),
    ]
    .into()
}

struct Cloud {
    sets: BTreeMap<Owner, Desired>,
}

impl Cloud {
    /// Each of the cluster's groups has its key as its ID.
    fn plan(index: &mut Index, address_groups: bool) -> Self {
        let peers = if address_groups { "address_groups" } else { "prefixes" };
        let text = format!(
            "[neutron_defaults]\nproject = p\n[kubernetes]\npod_security_groups_driver = policy\n[policy]\npeers = {peers}"
        );
        let (config, defaults, answers) =
            (Config::from_text(&text).unwrap(), open().into_iter().collect(), answers());
        let plan = |index: &Index, owner: &Owner| {
            resolve(index, &config, &defaults, &answers, owner).unwrap().unwrap()
        };
        let Desired { groups, sources, .. } = plan(index, &Owner::Cluster);
        let sources =
            sources.into_iter().map(|(key, all)| (key, all.iter().map(IpNet::to_string).collect())).collect();
        let spec = Spec {
            groups: groups.into_keys().map(|key| (key.clone(), key)).collect(),
            sources,
            ..Spec::default()
        };
        let record = std::sync::Arc::new(KuryrGroupSet::new("cluster", spec).into());
        index.set_records(vec![(ObjectName::new("", "cluster"), Some(record))]);
        let sets =
            BTreeMap::from_iter(index.owners().into_iter().map(|owner| (owner.clone(), plan(index, &owner))));
        sets.iter().for_each(|(owner, desired)| index.follow(owner, desired.follows));
        Self { sets }
    }

    /// The rules on a port that carries what ipam-port would give it.
    fn rules_of(&self, index: &Index, pod: &Pod) -> Vec<(Rule, &Desired)> {
        let standing = index.standing(pod).cloned().unwrap_or_default();
        let mut carried = memberships(pod, "node", index.policies.values(), &standing);
        if pod.annotations.contains_key(SECURITY_GROUPS) && !index.is_isolated(pod) {
            let key = standing.limits([true; 2]).key_for("id-of-open");
            carried = carried.map(|_| vec![Membership::new(Owner::Namespace(pod.namespace.clone()), key)]);
        }
        let whole =
            open().into_iter().filter(|_| carried.is_none()).map(|rule| (rule, &self.sets[&Owner::Defaults]));
        let made = carried.iter().flatten().cloned().chain(additions(&standing)).flat_map(
            |Membership { owner, key, .. }| {
                let set = &self.sets[&owner];
                set.groups[&key].iter().map(move |rule| (Rule::from(&neutron::Rule::from(rule)), set))
            },
        );
        whole.chain(made).collect()
    }

    fn count_rules(&self) -> usize {
        self.sets.values().flat_map(|set| set.groups.values()).map(BTreeSet::len).sum()
    }
}

/// `class` is the key of the group that the other end carries.
fn admit(rules: &[(Rule, &Desired)], packet: Packet, class: Option<&String>) -> bool {
    rules.iter().any(|(rule, set)| {
        rule.admits(packet, |remote| match remote {
            Remote::AddressGroup(key) => set.address_groups[key].contains(&packet.remote),
            Remote::Group(id) if *id == db().id => {
                parsed::<_, Vec<IpAddr>>(&VMS[..2]).contains(&packet.remote)
            }
            Remote::Group(id) => Some(id) == class,
            _ => false,
        })
    })
}

fn class_of<'a>(index: &'a Index, pod: Option<&Pod>) -> Option<&'a String> {
    Some(&index.standing(pod?)?.class.as_ref()?.key)
}

fn pods() -> impl Strategy<Value = Pods> {
    (selector(), selector()).prop_map(|(a, b)| Pods { namespaces: Some(a), pods: Some(b) })
}

fn written(is_egress: bool) -> impl Strategy<Value = Vec<Written>> {
    let range = select(&[("", 80, 80), ("", 80, 81), ("", 1, 65_535), ("http", 0, 0), ("dns", 0, 0)][..]);
    let ports = (word(&PROTOCOLS), range).prop_map(|(protocol, (name, first, last))| Ports {
        protocol: if name.is_empty() { protocol } else { String::new() },
        name: name.into(),
        first,
        last,
    });
    let networks = word(&["0.0.0.0/0", "10.0.0.0/8", "10.0.0.2/31", "192.0.2.0/24", "::/0", "fd00::4/126"]);
    let most = 1 + usize::from(is_egress);
    let action = select(&[Action::Accept, Action::Deny, Action::Deny, Action::Pass][..]);
    let rule =
        (action, vec(pods(), 0..3), vec(selector(), 0..most), vec(networks, 0..most), vec(ports, 0..3));
    let rule = rule.prop_map(|(action, pods, nodes, networks, ports)| Written {
        name: String::new(),
        action: action.into(),
        pods,
        nodes,
        networks,
        ports,
    });
    vec(rule, 0..4)
}

fn cluster_policies() -> impl Strategy<Value = Vec<Body>> {
    vec((any::<bool>(), 0..3i64, pods(), written(false), written(true)), 1..4).prop_map(|all| {
        let policy =
            |(number, (is_baseline, priority, subject, ingress, egress)): (usize, _)| ClusterNetworkPolicy {
                name: number.to_string(),
                subject: Some(subject),
                is_baseline,
                priority,
                ingress,
                egress,
                ..Default::default()
            };
        all.into_iter().enumerate().map(policy).map(Body::ClusterNetworkPolicy).collect()
    })
}

/// Its first pod has chosen a group, its first policy names VMs, and each pod has a load balancer.
fn index_of(world: &mut World, mut more: Vec<Body>) -> Index {
    world.pods[0].annotations.insert(SECURITY_GROUPS.into(), "open".into());
    let directions =
        world.policies.iter_mut().take(1).flat_map(|it| it.ingress.iter_mut().chain(&mut it.egress));
    for rule in directions.flat_map(|all| all.rules.first_mut()).filter(|rule| !rule.peers.is_empty()) {
        rule.peers.push(Peer { groups: vec!["db".into()], ..Peer::default() });
    }
    let labels = [("a".to_owned(), "1".to_owned())].into();
    let node = Node {
        name: "node".into(),
        uid: "node".into(),
        addresses: vec![NODE.into()],
        labels,
        ..Node::default()
    };
    more.extend(world.pods.iter().flat_map(service_of).chain([Body::Node(node)]));
    world.index(more)
}

fn ports() -> impl Iterator<Item = (&'static str, u32)> {
    PROTOCOLS.into_iter().flat_map(|protocol| PORTS.map(|port| (protocol, port)))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn the_groups_give_every_connection_the_verdict_of_all_three_tiers(
        mut world in worlds(),
        policies in cluster_policies(),
        address_groups in any::<bool>(),
    ) {
        let mut index = index_of(&mut world, policies);
        let cloud = Cloud::plan(&mut index, address_groups);
        let places = &parsed::<_, Vec<_>>(&VMS[..2]).into_iter().map(|ip| (ip, Place { node: None, groups: vec![db()] })).collect();
        let objects = Objects { places, ..Objects::from(&index) };
        let others = VMS.iter().chain(&[NODE]).map(|text| End { address: text.parse().unwrap(), pod: None });
        let pods = world.pods.iter().flat_map(|pod| index.addresses(pod).iter().map(move |ip| End { address: *ip, pod: Some(pod) }));
        let ends = Vec::from_iter(pods.chain(others));
        for (own, pod) in ends.iter().filter_map(|it| Some((*it, it.pod?))) {
            let rules = cloud.rules_of(&index, pod);
            for other in ends.iter().copied().filter(|it| it.address.is_ipv4() == own.address.is_ipv4()) {
                for ((protocol, port), direction) in ports().flat_map(|it| Direction::BOTH.map(|way| (it, way))) {
                    let [source, destination] = if direction == Direction::Egress { [own, other] } else { [other, own] };
                    let connection = Connection { source, destination, protocol, port };
                    let verdict = connection.judge(objects, direction);
                    let is_own_node = other.address.to_string() == NODE && index.is_isolated(pod) && verdict.ruled_by.is_none();
                    let packet = Packet { direction, remote: other.address, protocol, port };
                    let passes = admit(&rules, packet, class_of(&index, other.pod));
                    prop_assert_eq!(passes, verdict.is_allowed() || is_own_node, "{:?} {:?}", direction, connection);
                    if let Some(backend) = other.pod.filter(|_| (direction, protocol, port) == (Direction::Egress, "TCP", 80) && own.address.is_ipv4()) {
                        let packet = Packet { remote: format!("10.96.0.{}", backend.uid).parse().unwrap(), port: 443, ..packet };
                        let is_denied = verdict.ruled_by.is_some_and(|(.., accepts)| !accepts);
                        let is_open = admit(&rules, packet, None);
                        prop_assert!(if is_denied { !is_open } else { is_open || !verdict.is_allowed() }, "its load balancer: {:?}", connection);
                    }
                }
            }
        }
    }

    #[test]
    fn a_deny_holds_against_a_pod_that_starts_before_any_rule_has_changed(mut world in worlds(), policies in cluster_policies()) {
        let after = index_of(&mut world, policies.clone());
        let new = world.pods.pop().unwrap();
        let mut before = index_of(&mut world, policies);
        let cloud = Cloud::plan(&mut before, false);
        for pod in &world.pods {
            let rules = cloud.rules_of(&before, pod);
            for (family, direction) in (0..2).flat_map(|it| Direction::BOTH.map(|way| (it, way))) {
                let [own, other] = [pod, &new].map(|pod| End { address: after.addresses(pod)[family], pod: Some(pod) });
                let [source, destination] = if direction == Direction::Egress { [own, other] } else { [other, own] };
                for (protocol, port) in ports() {
                    let verdict = Connection { source, destination, protocol, port }.judge(&after, direction);
                    let passes = admit(&rules, Packet { direction, remote: other.address, protocol, port }, class_of(&after, other.pod));
                    prop_assert!(!passes || verdict.ruled_by.is_none_or(|(.., accepts)| accepts), "{direction:?} {protocol} {port}");
                    let is_denied_as_a_pod = verdict.ruled_by.is_some_and(|(.., accepts)| !accepts) && direction == Direction::Ingress;
                    let remote = "fe80::1".parse().unwrap();
                    prop_assert!(!is_denied_as_a_pod || !admit(&rules, Packet { direction, remote, protocol, port }, None), "by its link-local address");
                }
            }
        }
    }

    #[test]
    fn under_cluster_policies_every_change_queues_each_owner_whose_plan_it_changes(
        mut world in worlds(),
        other in worlds(),
        policies in [cluster_policies(), cluster_policies()],
        which in 0..4usize,
    ) {
        let mut index = index_of(&mut world, policies[0].clone());
        let old = Cloud::plan(&mut index, false).sets;
        let record = index.records[&Owner::Cluster].clone();
        let changes = [
            Some(Body::Pod(Pod { namespace: world.pods[1].namespace.clone(), ..other.pods[1].clone() })),
            other.namespaces.first().cloned().map(Body::Namespace),
            other.policies.first().cloned().map(Body::NetworkPolicy),
            policies[1].first().cloned(),
        ];
        let mut touched = index.apply(changes[which].clone().map(Change::Upsert).into_iter().collect());
        let followers = Vec::from_iter(old.iter().filter(|(_, it)| it.follows.terrain).map(|(owner, _)| owner.clone()));
        let new = Cloud::plan(&mut index, false).sets;
        touched.extend(followers.into_iter().filter(|_| index.records[&Owner::Cluster] != record));
        for (owner, desired) in new {
            // What a plan has to spare admits no pod, and goes with the next.
            let has_it = |(key, rules)| old.get(&owner).and_then(|it| it.groups.get(key)) == Some(rules);
            prop_assert!(desired.groups.iter().all(has_it) || touched.contains(&owner), "{owner}");
        }
    }
}

#[test]
fn a_guardrail_between_namespaces_costs_rules_by_the_namespace_and_none_by_the_pod() {
    let rules = |namespaces: u32, pods_in_each: u32| {
        let names = (0..namespaces).map(|number| format!("tenant-{number}"));
        let namespace = |name: String| Namespace {
            uid: name.clone(),
            labels: [("name".into(), name.clone())].into(),
            name,
            ..Default::default()
        };
        let policy = |name: String| {
            let own = Selector {
                terms: vec![Term { key: "name".into(), values: vec![name.clone()], negated: false }],
            };
            let [own, all] = [own, Selector::default()].map(|it| Pods { namespaces: Some(it), pods: None });
            let rule = |action: Action, pods: &Pods| Written {
                action: action.into(),
                pods: vec![pods.clone()],
                ..Written::default()
            };
            let both = vec![rule(Action::Pass, &own), rule(Action::Deny, &all)];
            Body::ClusterNetworkPolicy(ClusterNetworkPolicy {
                name,
                subject: Some(own),
                ingress: both.clone(),
                egress: both,
                ..Default::default()
            })
        };
        let pods = (0..namespaces * pods_in_each)
            .map(|number| pod(&format!("tenant-{}", number % namespaces), 1 + 2 * number));
        let pods = pods
            .map(|it| Pod { uid: (300 + it.uid.parse::<u32>().unwrap() / 2).to_string(), ..it })
            .collect();
        let world = World { namespaces: names.clone().map(namespace).collect(), pods, policies: Vec::new() };
        Cloud::plan(&mut world.index(names.map(policy).collect()), false).count_rules()
    };
    // One for each direction and IP family.
    assert_eq!([rules(100, 1) - rules(1, 1), rules(100, 5) - rules(100, 1)], [99 * 4, 0]);
}

#[test]
fn a_group_that_the_operator_has_not_granted_admits_nobody_and_says_how_to_grant_it() {
    let plan = |namespace: &str| {
        let peers = vec![Peer { groups: vec!["db".into()], ..Peer::default() }];
        let ingress = Some(Rules { rules: vec![network_policy::Rule { peers, ports: Vec::new() }] });
        let policies = vec![NetworkPolicy {
            namespace: namespace.into(),
            uid: "1".into(),
            ingress,
            ..Default::default()
        }];
        let namespaces = vec![Namespace { name: namespace.into(), ..Default::default() }];
        let mut index = World { namespaces, pods: Vec::new(), policies }.index(Vec::new());
        Cloud::plan(&mut index, false).sets.remove(&Owner::Policy("1".into())).unwrap()
    };
    let (granted, refused) = (plan("x"), plan("y"));
    assert_eq!([&granted, &refused].map(|it| it.groups.values().flatten().count()), [2, 0]);
    assert!(granted.notes.is_empty() && refused.notes.first().unwrap().1.contains("kuryr-peer-of=y"));
}

#[test]
fn one_namespace_gets_groups_for_only_so_many_treatments_and_a_policy_names_only_so_many_groups() {
    let http =
        |port| vec![ServicePort { name: "http".into(), protocol: "TCP".into(), port, ..Default::default() }];
    let peers = vec![Peer { groups: (0..150).map(|it| it.to_string()).collect(), ..Peer::default() }];
    let egress = Some(Rules { rules: vec![network_policy::Rule { peers, ports: Vec::new() }] });
    let world = World {
        namespaces: vec![Namespace { name: "x".into(), ..Default::default() }],
        pods: (1..100).map(|number| Pod { named_ports: http(number), ..pod("x", number) }).collect(),
        policies: vec![NetworkPolicy {
            namespace: "x".into(),
            uid: "1".into(),
            egress,
            ..Default::default()
        }],
    };
    let ports = vec![Ports { name: "http".into(), ..Ports::default() }];
    let ingress = vec![Written {
        action: Action::Accept.into(),
        pods: vec![Pods::default()],
        ports,
        ..Written::default()
    }];
    let policy = ClusterNetworkPolicy { subject: Some(Pods::default()), ingress, ..Default::default() };
    let sets = Cloud::plan(&mut world.index(vec![Body::ClusterNetworkPolicy(policy)]), false).sets;
    assert_eq!((sets[&Owner::Cluster].groups.len(), sets[&Owner::Cluster].notes.len()), (32, 1));
    assert_eq!(sets[&Owner::Policy("1".into())].asked.len(), 100);
}

#[test]
fn an_exception_for_one_port_adds_few_rules_to_a_deny() {
    let rules = |actions: &[Action]| {
        let ports = vec![Ports { protocol: "TCP".into(), first: 80, last: 80, ..Ports::default() }];
        let rule = |action: &Action| Written {
            action: (*action).into(),
            networks: vec!["192.0.2.1/32".into()],
            ports: if *action == Action::Pass { ports.clone() } else { Vec::new() },
            ..Written::default()
        };
        let policy = ClusterNetworkPolicy {
            subject: Some(Pods::default()),
            egress: actions.iter().map(rule).collect(),
            ..Default::default()
        };
        let world = World { namespaces: vec![Namespace::default()], pods: Vec::new(), policies: Vec::new() };
        Cloud::plan(&mut world.index(vec![Body::ClusterNetworkPolicy(policy)]), false).count_rules()
    };
    assert_eq!(rules(&[Action::Pass, Action::Deny]), rules(&[Action::Deny]) + 1);
}
