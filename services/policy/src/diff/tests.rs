use kuryr_cloud::{Mark, Ownership, neutron};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::model::rule::{Direction, Packet, Service};

fn from(prefix: &str) -> Rule {
    Rule::for_prefix(Direction::Ingress, &Service::default(), prefix.parse().unwrap())
}

fn desired(rules: &[Rule]) -> Desired {
    let groups = [("k".to_owned(), rules.iter().cloned().collect())].into();
    Desired {
        owner: "policy.u".into(),
        title: "sg/a-p".into(),
        project: "p".into(),
        groups,
        ..Desired::default()
    }
}

fn group(id: &str, name: &str, project: &str, rules: &[Rule]) -> (String, Owned<SecurityGroup>) {
    let ownership = Ownership::new("c", Vec::new(), false);
    let rules = rules.iter().map(|rule| neutron::Rule { id: format!("{rule:?}"), ..rule.into() }).collect();
    let (name, project_id, description) = (name.into(), project.into(), ownership.description.clone());
    let group = SecurityGroup {
        stateful: None,
        id: id.into(),
        name,
        project_id,
        description,
        rules,
        tags: Vec::new(),
    };
    (id.into(), ownership.claim(group, Mark::Cluster).unwrap())
}

fn against(wanted: &[Rule], present: &[Rule]) -> Changes {
    let observed =
        Observed { groups: [group("g", "sg/a-p policy.u/k", "p", present)].into(), ..Observed::default() };
    diff(&desired(wanted), &observed, &BTreeMap::new())
}

#[test]
fn a_revoked_rule_goes_at_once_unless_a_wider_one_is_to_replace_it() {
    let [host, other, range] = ["10.0.0.5/32", "10.0.1.6/32", "10.0.0.0/24"].map(from);
    for (wanted, present, missing, surplus) in [
        (vec![&host], vec![&host], 0, 0),
        (vec![&other], vec![&host], 1, 1),
        (vec![&range], vec![&host], 1, 0),
        (vec![&range], vec![&host, &range], 0, 1),
        (vec![&host], vec![&range], 1, 1),
    ] {
        let [wanted, present] = [wanted, present].map(|rules| Vec::from_iter(rules.into_iter().cloned()));
        let changes = against(&wanted, &present);
        assert_eq!(
            (changes.missing_rules.len(), changes.surplus_rules.len()),
            (missing, surplus),
            "{wanted:?} {present:?}"
        );
    }
}

#[test]
fn the_recorded_group_serves_under_any_name_and_a_namesake_in_another_project_never_does() {
    let groups = [group("renamed", "mine", "p", &[]), group("theirs", "sg/a-p policy.u/k", "q", &[])];
    let observed = Observed { groups: groups.into(), ..Observed::default() };
    let recorded = BTreeMap::from([("k".to_owned(), "renamed".to_owned())]);
    let changes = diff(&desired(&[]), &observed, &recorded);
    assert_eq!((changes.groups, changes.retired_groups), (recorded, vec!["theirs".to_owned()]));
    assert_eq!(diff(&desired(&[]), &observed, &BTreeMap::new()).new_groups, ["k"]);
}

fn rules() -> impl Strategy<Value = Vec<Rule>> {
    let rule = (0..8u8, 29..=32u8).prop_map(|(host, length)| {
        from(&IpNet::new([10, 0, 0, host].into(), length).unwrap().trunc().to_string())
    });
    prop::collection::btree_set(rule, 0..5).prop_map(Vec::from_iter)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn removals_leave_nothing_open_that_is_revoked_whether_or_not_the_additions_were_made(
        wanted in rules(), before in rules(), can_add in any::<bool>(),
    ) {
        let mut present = before.clone();
        present.extend(against(&wanted, &before).missing_rules.into_iter().filter(|_| can_add).flat_map(|it| it.1));
        let surplus = BTreeSet::from_iter(against(&wanted, &present).surplus_rules.into_iter().flat_map(|it| it.1));
        present.retain(|rule| !surplus.contains(&format!("{rule:?}")));
        for host in 0..8 {
            let packet = Packet { direction: Direction::Ingress, remote: [10, 0, 0, host].into(), protocol: "TCP", port: 1 };
            let admit = |rules: &[Rule]| rules.iter().any(|rule| rule.admits(packet, |_| false));
            prop_assert!(admit(&wanted) || !admit(&present));
        }
        if can_add {
            prop_assert_eq!(BTreeSet::from_iter(&present), BTreeSet::from_iter(&wanted));
        }
    }
}
