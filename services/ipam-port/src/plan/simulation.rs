//! Drives the planner against a model of Neutron, with failures, lost replies and restarts.

use std::collections::HashSet;

use kuryr_proto::{KuryrPort, Node};
use kuryr_records::ledger::{Address, Binding};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{calls::PARALLEL_CREATES, *};
use crate::{
    stock::spare,
    view::Stored,
    work::{Cause, Failure, Report},
};

const LIMITS: Limits = Limits { min: 2, max: 12, batch: 3, budget: 100, expiry: Duration::from_secs(60) };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Succeeds,
    Refused,
    ReplyLost,
}

struct World {
    policy: Policy,
    view: NodeView,
    work: Work,
    now: Timestamp,
    neutron: BTreeMap<String, Sighting>,
    running: Vec<Job>,
    /// Every job so far.
    log: Vec<Job>,
    /// The port that each pod started on.
    started: BTreeMap<String, String>,
    members: BTreeSet<String>,
    serial: u32,
}

impl World {
    fn new(limits: Limits, name_ports: bool) -> Self {
        let class = Class { project: "p".into(), subnet: "s".into(), groups: vec!["g".into()] };
        Self {
            policy: Policy { class, limits, name_ports },
            view: NodeView { node: Some(Node { ready: true, ..Default::default() }), ..Default::default() },
            work: Work::default(),
            now: Timestamp::from_second(1_000_000).unwrap(),
            neutron: BTreeMap::new(),
            running: Vec::new(),
            log: Vec::new(),
            started: BTreeMap::new(),
            members: BTreeSet::new(),
            serial: 0,
        }
    }

    fn add_pod(&mut self) -> ObjectName {
        self.serial += 1;
        let (name, uid) = (format!("pod-{}", self.serial), format!("uid-{}", self.serial));
        let key = ObjectName::new("", &name);
        self.view.pods.insert(key.clone(), Pod { name, uid, life: Life::Live.into(), ..Default::default() });
        key
    }

    /// kubelet starts the pods that have ports, and their records are written.
    fn start_pods(&mut self) {
        for port in self.view.ports().to_vec() {
            let Some(key) = port.holder.as_ref().map(Holder::pod) else { continue };
            let Some(pod) = self.view.pods.get_mut(&key) else { continue };
            pod.addresses = vec![port.addresses[0].ip.to_string()];
            self.started.insert(pod.uid.clone(), port.id.clone());
            self.view
                .records
                .insert(key, KuryrPort { pod_uid: pod.uid.clone(), port_id: port.id, ..Default::default() });
        }
    }

    fn reconcile(&mut self) {
        let missing = missing_holders(&self.view, &mut self.work, self.now);
        let pods_gone = missing.into_iter().map(|holder| holder.uid).collect();
        let confirmed = Confirmed { node_gone: self.view.node.is_none(), pods_gone };
        let demand = self.view.node.as_ref().map(|node| Demand::of(&self.policy.limits, node, 0));
        let wish = demand.map_or(0, |demand| {
            demand.wish(spare(self.view.ports(), &self.members), self.policy.limits.batch)
        });
        let grant = Grant { expected: 0, wish, granted: wish, may_grow: true };
        let (policy, view, subnets) = (&self.policy, &self.view, &BTreeMap::new());
        let plan = plan(
            &Input {
                policy,
                view,
                confirmed: &confirmed,
                grant,
                members: &self.members,
                subnets,
                now: self.now,
            },
            &mut self.work,
        );
        self.work.findings.clear();
        self.check(&plan);
        if self.view.stored.is_some() || !plan.ledger.ports.is_empty() {
            self.view.stored = Some(Stored { version: 0, ledger: Ok(plan.ledger) });
        }
        plan.jobs.iter().for_each(|job| self.work.begin(job));
        self.log.extend(plan.jobs.clone());
        self.running.extend(plan.jobs);
        let creates = |wanted| {
            self.running
                .iter()
                .filter(move |job| matches!(job, Job::Create { urgent, .. } if *urgent == wanted))
        };
        assert!(creates(false).count() <= 1 && creates(true).count() <= PARALLEL_CREATES);
    }

    fn check(&self, plan: &Plan) {
        let mut holders = HashSet::new();
        for port in &plan.ledger.ports {
            assert!(
                port.holder.as_ref().is_none_or(|holder| holders.insert(&holder.uid)),
                "a pod has two ports"
            );
            let owner = self.view.pods.values().find(|pod| self.started.get(&pod.uid) == Some(&port.id));
            if let Some(pod) = owner.filter(|pod| pod.life() != Life::Finished) {
                assert!(port.is_held_by(&pod.uid), "{} lost its port: {port:?}", pod.name);
            }
        }
        for (pod, _) in &plan.served {
            let port = plan.ledger.held_by(pod.runtime_uid()).unwrap();
            assert!(self.neutron.contains_key(&port.id), "{} got a deleted port", pod.name);
            assert!(
                self.view.ports().iter().all(|old| old.id != port.id || old.holder.is_none()),
                "no cooling"
            );
        }
        for job in &plan.jobs {
            match job {
                Job::Delete { id } => assert_eq!(plan.ledger.port(id).unwrap().state, State::Deleting),
                Job::Create { count, .. } => assert!((1..=self.policy.limits.batch).contains(count)),
                _ => {}
            }
        }
    }

    fn call(&mut self, job: &Job) -> Vec<Finding> {
        let look = |neutron: &BTreeMap<_, Sighting>, id: &String| {
            neutron.get(id).cloned().map_or(Finding::Gone(id.clone()), Finding::Seen)
        };
        match job {
            Job::Create { count, name, .. } => {
                (0..*count).map(|_| Finding::Seen(self.create(name))).collect()
            }
            Job::Repair { id, name } | Job::Rename { id, name } => {
                if let Some(port) = self.neutron.get_mut(id) {
                    port.name = name.clone();
                    if matches!(job, Job::Repair { .. }) {
                        (port.groups, port.enabled, port.intact) =
                            (self.policy.class.groups.clone(), true, true);
                    }
                }
                vec![look(&self.neutron, id)]
            }
            Job::Delete { id } => {
                self.neutron.remove(id);
                vec![Finding::Gone(id.clone())]
            }
            Job::Poll { ids } => ids.iter().cloned().map(Finding::Active).collect(),
            Job::Audit { ids, .. } => {
                ids.iter().chain(self.neutron.keys()).map(|id| look(&self.neutron, id)).collect()
            }
        }
    }

    fn create(&mut self, name: &str) -> Sighting {
        self.serial += 1;
        let port = Sighting {
            id: format!("port-{}", self.serial),
            mac: String::new(),
            addresses: vec![Address { subnet: "s".into(), ip: self.serial.to_be_bytes().into() }],
            project: "p".into(),
            groups: self.policy.class.groups.clone(),
            name: name.to_owned(),
            binding: Some(Binding { ovn: true, ..Default::default() }),
            enabled: true,
            intact: true,
        };
        self.neutron.insert(port.id.clone(), port.clone());
        port
    }

    fn finish(&mut self, which: usize, fate: Fate) {
        if self.running.is_empty() {
            return;
        }
        let job = self.running.remove(which % self.running.len());
        let mut findings = if fate == Fate::Refused { Vec::new() } else { self.call(&job) };
        findings.retain(|_| fate == Fate::Succeeds);
        let failure = Failure {
            cause: Cause::Other,
            message: String::new(),
            may_have_applied: fate == Fate::ReplyLost,
        };
        self.work.finish(
            job,
            Report { findings, failure: (fate != Fate::Succeeds).then_some(failure) },
            self.now,
        );
    }

    fn restart(&mut self) {
        while !self.running.is_empty() {
            self.finish(0, Fate::ReplyLost);
        }
        self.work = Work::default();
    }

    /// Lets time pass with nothing going wrong, and returns the jobs of that time.
    fn run_for(&mut self, seconds: u32) -> Vec<Job> {
        let start = self.log.len();
        for _ in 0..seconds {
            self.reconcile();
            while !self.running.is_empty() {
                self.finish(0, Fate::Succeeds);
            }
            self.start_pods();
            self.now += Duration::from_secs(1);
        }
        self.log[start..].to_vec()
    }

    fn stocked(name_ports: bool) -> Self {
        let mut world = Self::new(LIMITS, name_ports);
        world.run_for(10);
        world
    }
}

#[test]
fn a_warm_pod_waits_for_no_call_and_costs_none_or_with_port_debug_two() {
    for (name_ports, calls) in [(false, 0), (true, 2)] {
        let mut world = World::stocked(name_ports);
        let pod = world.add_pod();
        assert_eq!(world.run_for(1), []);
        assert_eq!(world.started.len(), 1);
        let mut jobs = world.run_for(10);
        world.view.pods.remove(&pod);
        jobs.extend(world.run_for(100));
        assert_eq!(jobs.len(), calls, "{jobs:?}");
    }
}

#[test]
fn a_freed_port_is_not_reused_while_a_load_balancer_has_it_and_stock_is_made_in_its_place() {
    let mut world = World::stocked(false);
    (0..2).for_each(|_| drop(world.add_pod()));
    world.run_for(1);
    world.view.pods.clear();
    world.members = world.started.values().cloned().collect();
    world.run_for(600);
    let states = |world: &World| {
        world
            .started
            .values()
            .map(|id| world.view.ledger().unwrap().port(id).unwrap().state)
            .collect::<Vec<_>>()
    };
    assert_eq!(states(&world), [State::Cooling; 2]);
    assert!(world.view.ledger().unwrap().counts().idle >= LIMITS.min);
    world.members.clear();
    world.run_for(1);
    assert_eq!(states(&world), [State::Idle; 2]);
}

#[test]
fn a_pod_that_starts_as_its_ledger_is_lost_keeps_its_port_though_kubelet_reports_late() {
    let mut world = World::stocked(false);
    let pods = [world.add_pod(), world.add_pod()];
    world.reconcile();
    let address = |world: &World, key| {
        let port = world.view.ledger().unwrap().held_by(&world.view.pods[key].uid).unwrap();
        port.addresses[0].ip.to_string()
    };
    let before = address(&world, &pods[1]);
    world.view.pods.remove(&pods[0]);
    world.view.stored = None;
    world.restart();
    world.run_for(5);
    world.view.pods.get_mut(&pods[1]).unwrap().addresses = vec![before.clone()];
    world.run_for(30);
    assert_eq!(address(&world, &pods[1]), before);
}

#[test]
fn a_pod_that_the_quota_holds_up_gets_a_stray_port() {
    let mut world = World::new(Limits { max: 0, ..LIMITS }, false);
    world.add_pod();
    world.run_for(5);
    let stray = world.create("").id;
    let pod = world.add_pod();
    world.work.want_audit();
    for _ in 0..5 {
        world.reconcile();
        let full = matches!(world.running[..], [Job::Create { .. }]);
        world.finish(0, if full { Fate::Refused } else { Fate::Succeeds });
    }
    assert!(world.view.ledger().unwrap().port(&stray).unwrap().is_held_by(&world.view.pods[&pod].uid));
}

#[test]
fn a_pod_does_not_wait_for_a_refill_that_is_under_way() {
    let mut world = World::new(LIMITS, false);
    world.run_for(1);
    world.reconcile();
    assert!(matches!(world.running[..], [Job::Create { urgent: false, count: 3, .. }]));
    world.add_pod();
    world.reconcile();
    assert!(matches!(world.running[1..], [Job::Create { urgent: true, count: 1, .. }]));
}

#[test]
fn a_hundred_pods_at_once_get_a_hundred_ports_and_the_surplus_expires_after_they_end() {
    let mut world = World::stocked(false);
    (0..100).for_each(|_| drop(world.add_pod()));
    world.run_for(40);
    assert_eq!(world.started.values().collect::<HashSet<_>>().len(), 100);
    assert_eq!(world.neutron.len(), 103);
    world.view.pods.clear();
    world.run_for(40);
    assert_eq!(world.neutron.len(), LIMITS.max as usize);
    world.run_for(70);
    assert_eq!(world.neutron.len() as u32, LIMITS.min + LIMITS.batch);
}

#[test]
fn a_static_pod_keeps_its_port_without_a_mirror_until_a_kubelet_that_is_up_has_had_its_time() {
    let mut world = World::stocked(false);
    let key = world.add_pod();
    world.view.pods.get_mut(&key).unwrap().static_uid = "hash".into();
    let held = |world: &World| world.view.ledger().unwrap().held_by("hash").is_some();
    world.reconcile();
    world.view.pods.clear();
    world.view.node.as_mut().unwrap().ready = false;
    world.run_for(600);
    world.view.node.as_mut().unwrap().ready = true;
    world.run_for(85);
    assert!(held(&world));
    world.run_for(10);
    assert!(!held(&world));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn whatever_fails_no_pod_loses_its_port_nothing_leaks_and_calls_cease(
        steps in prop::collection::vec((0..20u8, 0..16usize), 0..120),
        stocking in any::<bool>(),
        name_ports in any::<bool>(),
    ) {
        let mut world = World::new(Limits { max: if stocking { LIMITS.max } else { 0 }, ..LIMITS }, name_ports);
        for (action, pick) in steps {
            let pod = world.view.pods.keys().nth(pick % world.view.pods.len().max(1)).cloned();
            let port = world.neutron.keys().nth(pick % world.neutron.len().max(1)).cloned();
            match (action, pod, port) {
                (0..=2, ..) => drop(world.add_pod()),
                (3, Some(pod), _) => drop(world.view.pods.remove(&pod)),
                (4, Some(pod), _) => {
                    let pod = world.view.pods.get_mut(&pod).unwrap();
                    pod.set_life(if pod.life() == Life::Live { Life::Terminating } else { Life::Finished });
                }
                (5, ..) => world.finish(pick, Fate::Refused),
                (6, ..) => world.finish(pick, Fate::ReplyLost),
                (7, ..) => world.restart(),
                (8, ..) => world.work.want_audit(),
                (9, _, Some(port)) => world.neutron.get_mut(&port).unwrap().groups.clear(),
                (10, ..) if pick < 4 => {
                    world.view.stored = None;
                    world.work.require_audit();
                }
                (11 | 12, ..) => world.now += Duration::from_secs(pick as u64),
                (13, ..) => world.start_pods(),
                _ => world.finish(pick, Fate::Succeeds),
            }
            world.reconcile();
        }
        world.run_for(40);
        world.work.want_audit();
        world.run_for(100);

        let ledger = world.view.ledger().cloned().unwrap_or_default();
        prop_assert!(world.view.waiting().is_empty());
        prop_assert_eq!(ledger.ports.iter().map(|port| &port.id).collect::<BTreeSet<_>>(), world.neutron.keys().collect());
        prop_assert!(ledger.ports.iter().all(|port| !drifted(port, &world.neutron[&port.id]) && port.groups == ["g"]));
        let stock = if stocking { LIMITS.min..=LIMITS.min + LIMITS.batch } else { 0..=0 };
        prop_assert!(stock.contains(&spare(&ledger.ports, &world.members)));
        prop_assert_eq!(world.run_for(100), []);

        (world.view.node, world.view.pods) = Default::default();
        world.run_for(40);
        prop_assert!(world.neutron.is_empty());
    }
}
