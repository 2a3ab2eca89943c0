use std::sync::Arc;

use kuryr_cloud::{Mark, octavia};
use kuryr_proto::{KuryrGroupSet, ObjectName, Prefixes, kuryr_load_balancer::FloatingIp};
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::{Step::*, *};
use crate::service::desired::tests::{desired, service, slice};

const MARK: &str = "kuryr cluster=c service=u";

#[derive(Clone, Copy, Debug, Default)]
struct Case {
    /// Empty if there is no load balancer.
    status: &'static str,
    is_lent: bool,
    is_online: bool,
    /// Others are being rebuilt.
    is_queued: bool,
    has_member: bool,
    has_slice: bool,
    is_exposed: bool,
    /// Policy limits the sources.
    is_filtered: bool,
    /// The record has the load balancer, its amphorae and a floating IP.
    is_recorded: bool,
}

const SERVING: Case = Case {
    status: "ACTIVE",
    is_lent: false,
    is_online: false,
    is_queued: false,
    has_member: true,
    has_slice: true,
    is_exposed: false,
    is_filtered: false,
    is_recorded: false,
};

impl Case {
    fn found(self) -> Option<Found> {
        let balancer = octavia::LoadBalancer {
            id: "lb".into(),
            description: if self.is_lent { "" } else { MARK }.into(),
            provider: "amphora".into(),
            provisioning_status: self.status.into(),
            operating_status: if self.is_online { "ONLINE" } else { "OFFLINE" }.into(),
            vip_address: "10.96.0.9".into(),
            admin_state_up: true,
            ..Default::default()
        };
        let listener = octavia::Listener {
            id: "l".into(),
            protocol: "TCP".into(),
            protocol_port: 80,
            default_pool_id: Some("p".into()),
            admin_state_up: true,
            ..Default::default()
        };
        let pool = octavia::Pool {
            id: "p".into(),
            lb_algorithm: "ROUND_ROBIN".into(),
            admin_state_up: true,
            ..Default::default()
        };
        let member = octavia::Member {
            address: "10.244.0.1".into(),
            protocol_port: 8080,
            admin_state_up: true,
            ..Default::default()
        };
        let pools = vec![(pool, Vec::from_iter(self.has_member.then_some(member)))];
        let tree = Tree { balancer: balancer.clone(), listeners: vec![listener], pools };
        let balancer = match self.is_lent {
            true => Ownership::borrow_balancer(
                balancer,
                &ObjectName::new("default", "kubernetes"),
                [10, 96, 0, 9].into(),
            ),
            false => {
                Ownership::new("c", Vec::new(), false).claim(balancer, Mark::Service("u")).map(Managed::Owned)
            }
        };
        (!self.status.is_empty()).then(|| Found { balancer: balancer.unwrap(), tree })
    }

    fn steps(self, state: &mut State, now: Instant) -> Vec<Step> {
        let service = Service {
            r#type: if self.is_exposed { "LoadBalancer" } else { "ClusterIP" }.into(),
            ..service()
        };
        let slices = Vec::from_iter(self.has_slice.then(|| slice(8080, &[("10.244.0.1", "r")])));
        let sources = [("TCP/80".to_owned(), Prefixes { prefixes: vec!["10.0.0.0/8".into()] })].into();
        let record = KuryrLoadBalancer {
            load_balancer_id: "lb".into(),
            floating_ip: Some(FloatingIp::default()),
            guarded_addresses: vec!["10.96.0.200".into()],
            ..Default::default()
        };
        let entry = ServiceEntry {
            service: None,
            refusals: Vec::new(),
            slices: slices.iter().map(|slice| (String::new(), slice.clone())).collect(),
            record: self.is_recorded.then(|| Arc::new(record)),
            filter: self.is_filtered.then(|| KuryrGroupSet {
                name: "service.u".into(),
                sources,
                ..Default::default()
            }),
        };
        let found = self.found();
        let observed = Observed {
            service: &service,
            entry: &entry,
            found: found.as_ref(),
            gated: &[],
            under_policy: true,
            may_rebuild: !self.is_queued,
        };
        let bodies = Bodies {
            provider: "amphora",
            version: (2, 28),
            project: "p",
            description: MARK.into(),
            tags: &[],
        };
        serve(&mut desired(&service, &slices, "amphora"), &observed, &bodies, state, now)
    }
}

fn names(steps: &[Step]) -> String {
    Vec::from_iter(steps.iter().map(|step| format!("{step:?}").split('(').next().unwrap().to_owned()))
        .join(" ")
}

#[test]
fn each_situation_has_its_steps() {
    for (case, expected) in [
        (Case::default(), "Reserve Wait"),
        (Case { has_slice: true, ..Case::default() }, "Reserve Create"),
        (Case { status: "PENDING_CREATE", ..SERVING }, "Reserve Outwait"),
        (SERVING, "Reserve Describe Expose Announce"),
        (Case { has_member: false, ..SERVING }, "Reserve Describe Expose Announce Write"),
        (Case { status: "PENDING_UPDATE", is_recorded: true, ..SERVING }, "Distrust Withdraw Outwait"),
        (Case { status: "ERROR", is_exposed: true, ..SERVING }, "Reserve Warn MarkFloatingIp Write"),
        (Case { status: "ERROR", is_lent: true, ..SERVING }, "Reserve Fail"),
        (Case { is_filtered: true, ..SERVING }, "Reserve Describe Expose Announce Write"),
    ] {
        assert_eq!(names(&case.steps(&mut State::default(), Instant::now())), expected, "{case:?}");
    }
}

#[test]
fn one_in_error_that_serves_stays_until_a_change_is_due_and_is_rebuilt_in_its_turn_if_failover_is_refused() {
    let (mut state, now) = (State::default(), Instant::now());
    let failed = Case { status: "ERROR", is_online: true, ..SERVING };
    assert_eq!(names(&failed.steps(&mut state, now)), "Warn Reserve Describe Expose Announce");
    let due = Case { has_member: false, ..failed };
    for _ in 0..2 {
        assert_eq!(due.steps(&mut state, now), [Reserve, Write(super::Write::FailOver)]);
        state.pacing.wrote(super::Write::FailOver, now);
    }
    assert_eq!(names(&due.steps(&mut state, now)), "Reserve Warn Wait");
    state.pacing.refused.push((super::Write::FailOver, "403".into()));
    assert_eq!(names(&Case { is_queued: true, ..due }.steps(&mut state, now)), "Reserve Warn Wait");
    assert_eq!(names(&due.steps(&mut state, now)), "Reserve Warn MarkFloatingIp Write");
}

#[test]
fn a_service_with_no_slice_gets_its_load_balancer_after_a_second() {
    let (mut state, now) = (State::default(), Instant::now());
    assert_eq!(Case::default().steps(&mut state, now), [Reserve, Wait(FIRST_SLICE)]);
    assert_eq!(Case::default().steps(&mut state, now + FIRST_SLICE), [Reserve, Create]);
}

#[test]
fn a_record_without_its_service_leads_to_no_floating_ip_unless_its_load_balancer_vouches_for_it() {
    let steps = |is_present, case: Case| {
        names(&release(
            is_present,
            case.found().as_ref().map(|it| &it.balancer),
            &mut State::default(),
            Instant::now(),
        ))
    };
    assert_eq!(steps(false, Case::default()), "");
    assert_eq!(steps(true, Case::default()), "Withdraw");
    assert_eq!(steps(false, SERVING), "Withdraw Write");
    assert_eq!(steps(false, Case { status: "PENDING_DELETE", ..SERVING }), "Withdraw Outwait");
    assert_eq!(steps(true, Case { is_lent: true, ..SERVING }), "Withdraw");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn one_write_at_most_comes_last_and_after_its_addresses_are_reserved(
        cases in prop::collection::vec((select(vec!["", "ACTIVE", "ERROR", "PENDING_UPDATE"]), any::<[bool; 6]>(), 0..20u64), 1..6),
    ) {
        let (mut state, mut now) = (State::default(), Instant::now());
        for (status, [is_lent, has_member, has_slice, is_exposed, is_filtered, is_recorded], seconds) in cases {
            now += Duration::from_secs(seconds);
            let steps = Case { status, is_lent, has_member, has_slice, is_exposed, is_filtered, is_recorded, is_online: seconds % 2 == 0, is_queued: false }.steps(&mut state, now);
            if let Some(at) = steps.iter().position(|step| matches!(step, Create | Write(_))) {
                prop_assert!(at + 1 == steps.len() && steps[..at].contains(&Reserve) && status != "PENDING_UPDATE");
            }
            let deletes = steps.iter().any(|step| matches!(step, Write(super::Write::DeleteBalancer(_))));
            prop_assert!(!deletes || (!is_lent && steps.contains(&MarkFloatingIp)));
            // The listener of every case admits everyone.
            prop_assert!(!steps.contains(&Trust));
            prop_assert!(is_exposed || !steps.contains(&Expose(Exposure::Allocated)));
        }
    }
}
