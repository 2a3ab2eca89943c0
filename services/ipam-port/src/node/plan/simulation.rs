//! Drives the planner against a model of Neutron, with failures, lost replies and restarts.

mod world;

use std::collections::HashSet;

use kuryr_proto::{
    EndpointSlice, Kind, KuryrGroupSet, KuryrLoadBalancer, KuryrPort, endpoint_slice::Endpoint, object::Body,
};
use kuryr_records::annotations::{FIXED_IP, FLOATING_IP, STICKY_IP};
use proptest::{prelude::*, test_runner::RngSeed};

use self::world::{FORWARDING, Fate, GROUP, NODES, World};
use super::*;
use crate::model::settings::PoolLimits;

const LIMITS: PoolLimits =
    PoolLimits { min: 2, max: 12, batch: 3, budget: 100, expiry: Duration::from_secs(60) };
const STICKY: &[(&str, &str)] = &[(STICKY_IP, "true")];

fn pooled(name_ports: bool, nodes: usize) -> World {
    let mut world = World::new(LIMITS, name_ports, nodes);
    world.run_for(10);
    world
}

#[test]
fn a_warm_pod_waits_for_no_call_and_costs_one_look_and_with_port_debug_two_renames() {
    for (name_ports, calls) in [(false, 1), (true, 3)] {
        let mut world = pooled(name_ports, 1);
        world.add_pod();
        assert_eq!(world.run_for(1), []);
        assert_eq!(world.started.len(), 1);
        let mut jobs = world.run_for(10);
        world.remove_pods();
        jobs.extend(world.run_for(100));
        assert_eq!(jobs.len(), calls, "{jobs:?}");
    }
}

#[test]
fn a_freed_port_is_not_reused_while_a_load_balancer_has_it_and_the_pool_gets_another() {
    let mut world = pooled(false, 1);
    (0..2).for_each(|_| drop(world.add_pod()));
    world.run_for(1);
    let member_addresses = world.pods().into_iter().flat_map(|pod| pod.addresses).collect();
    let (namespace, name) = ("ns".into(), "web".into());
    world.put(Body::KuryrLoadBalancer(KuryrLoadBalancer {
        namespace,
        name,
        member_addresses,
        ..Default::default()
    }));
    world.remove_pods();
    world.run_for(600);
    let states = |world: &World| {
        let ledger = world.index.node("a").ledger().unwrap();
        world.started.values().map(|id| ledger.port(id).unwrap().state).collect::<Vec<_>>()
    };
    assert_eq!(states(&world), [State::Cooling; 2]);
    assert!(world.index.node("a").ledger().unwrap().counts().idle >= LIMITS.min);
    world.remove(Kind::KuryrLoadBalancer, "web");
    world.run_for(2);
    assert_eq!(states(&world), [State::Idle; 2]);
}

/// Deletes a pod that these slices list, each given by its name and its owner's UID. Gives its port's ID.
fn remove_a_backend(world: &mut World, slices: &[(&str, &str)]) -> String {
    let pod = world.add_pod();
    world.run_for(1);
    let port = world.port_of(&pod).unwrap().clone();
    let (address, pod) = (port.addresses[0].ip.to_string(), pod.object_name().to_string());
    for (name, owner) in slices {
        world.put(Body::EndpointSlice(EndpointSlice {
            namespace: "ns".into(),
            name: (*name).into(),
            service_uid: (*owner).into(),
            endpoints: vec![Endpoint { address: address.clone(), pod: pod.clone(), ..Default::default() }],
            ..Default::default()
        }));
    }
    world.remove_pods();
    port.id.clone()
}

fn state_after(world: &mut World, seconds: u32, id: &str) -> State {
    world.run_for(seconds);
    world.index.node("a").ledger().unwrap().port(id).unwrap().state
}

#[test]
fn a_backend_s_port_starts_its_rest_when_the_last_slice_has_dropped_it() {
    let mut world = pooled(false, 1);
    let id = remove_a_backend(&mut world, &[("web", "u"), ("admin", "v")]);
    world.run_for(10);
    world.remove(Kind::EndpointSlice, "web");
    assert_eq!(state_after(&mut world, 10, &id), State::Cooling);
    let emptied = EndpointSlice { namespace: "ns".into(), name: "admin".into(), ..Default::default() };
    let touched = world.index.apply([kuryr_runtime::stream::Change::Upsert(Body::EndpointSlice(emptied))]);
    assert_eq!(Vec::from_iter(touched.nodes), ["a"]);
    assert_eq!(state_after(&mut world, 2, &id), State::Cooling);
    assert_eq!(state_after(&mut world, 3, &id), State::Idle);
}

#[test]
fn a_slice_that_never_drops_a_backend_keeps_its_port_only_for_a_while_and_pods_start_warm_meanwhile() {
    let mut world = pooled(false, 1);
    let id = remove_a_backend(&mut world, &[("web", "u")]);
    assert_eq!(state_after(&mut world, 30, &id), State::Cooling);
    assert!(world.index.node("a").ledger().unwrap().counts().idle >= LIMITS.min);
    assert_eq!(state_after(&mut world, 5, &id), State::Idle);
}

#[test]
fn a_hand_written_slice_keeps_no_port() {
    let mut world = pooled(false, 1);
    let id = remove_a_backend(&mut world, &[("by-hand", "")]);
    assert_eq!(state_after(&mut world, 5, &id), State::Idle);
}

#[test]
fn a_vm_has_a_forwarding_address_for_as_long_as_it_needs_one_and_starts_pods_without() {
    let mut world = World::new(LIMITS, false, 1).with_driver(VifDriver::NestedVlan);
    let forwarding = |world: &World| world.index.node("a").ledger().map(|ledger| ledger.forwarding.clone());
    world.settings.forwards = false;
    world.run_for(10);
    world.settings.forwards = true;
    let pod = world.add_pod();
    world.reconcile();
    let at = world.running.iter().position(|(_, job)| *job == Job::Forwarding { wanted: true });
    world.finish(at.unwrap(), Fate::Refused);
    assert!(world.port_of(&pod).is_some() && world.state["a"].forwarding.problem.is_some());
    world.run_for(10);
    assert_eq!(forwarding(&world).unwrap(), [FORWARDING]);
    assert_eq!(world.state["a"].forwarding.problem, None);

    world.restart();
    assert!(!world.run_for(10).contains(&Job::Forwarding { wanted: true }));
    world.lose_ledger("a");
    world.run_for(20);
    assert_eq!(forwarding(&world).unwrap(), [FORWARDING]);
    world.settings.forwards = false;
    world.run_for(2);
    assert!(forwarding(&world).unwrap().is_empty());
    world.settings.forwards = true;
    world.run_for(2);
    world.remove_pods();
    world.remove(Kind::Node, "a");
    assert!(world.run_for(20).contains(&Job::Forwarding { wanted: false }));
    assert!(forwarding(&world).unwrap_or_default().is_empty());
}

#[test]
fn a_freed_port_lets_go_of_a_retired_group_that_names_its_address() {
    let mut world = pooled(false, 1);
    let pod = world.add_pod();
    world.run_for(1);
    let port = world.port_of(&pod).unwrap().clone();
    let addresses = vec![port.addresses[0].ip.to_string()];
    world.put(Body::KuryrGroupSet(KuryrGroupSet {
        name: "policy.1".into(),
        addresses,
        ..Default::default()
    }));
    world.remove_pods();
    world.neutron.get_mut(&port.id).unwrap().1.groups = vec!["retired".into()];
    world.sweep();
    world.run_for(10);
    assert_eq!(world.neutron[&port.id].1.groups, [""; 0]);
}

#[test]
fn a_forged_record_or_status_does_not_lead_to_a_port_that_another_pod_has_just_left() {
    let mut world = pooled(false, 1);
    let first = world.add_pod();
    world.run_for(1);
    let left = world.port_of(&first).unwrap().clone();
    world.remove_pods();
    world.run_for(1);
    let forger = Pod { addresses: vec![left.addresses[0].ip.to_string()], ..world.add_pod() };
    let Pod { namespace, name, uid: pod_uid, node, .. } = forger.clone();
    world.put(Body::KuryrPort(KuryrPort {
        namespace,
        name,
        pod_uid,
        node,
        port_id: left.id.clone(),
        ..Default::default()
    }));
    world.put(Body::Pod(forger));
    assert_eq!(state_after(&mut world, 1, &left.id), State::Cooling);
}

#[test]
fn a_pod_that_starts_as_its_ledger_is_lost_keeps_its_port_though_kubelet_reports_late() {
    let mut world = pooled(false, 1);
    let (first, mut pod) = (world.add_pod(), world.add_pod());
    world.reconcile();
    let before = world.port_of(&pod).unwrap().clone();
    world.remove(Kind::Pod, &first.name);
    world.lose_ledger("a");
    world.restart();
    world.run_for(5);
    pod.addresses = vec![before.addresses[0].ip.to_string()];
    world.put(Body::Pod(pod.clone()));
    world.run_for(30);
    assert_eq!(world.port_of(&pod).unwrap().id, before.id);
}

#[test]
fn a_lost_ledger_s_port_waits_for_the_pod_that_shows_its_address_until_the_pod_s_networks_are_known() {
    let mut world = pooled(false, 1);
    let mut pod = world.add_pod();
    world.reconcile();
    let before = world.port_of(&pod).unwrap().clone();
    world.lose_ledger("a");
    world.restart();
    world.run_for(5);
    pod.addresses = vec![before.addresses[0].ip.to_string()];
    world.put(Body::Pod(Pod {
        annotations: [(FIXED_IP.into(), "a typing error".into())].into(),
        ..pod.clone()
    }));
    let others = Vec::from_iter((0..LIMITS.max).map(|_| world.add_pod()));
    assert_eq!(state_after(&mut world, 120, &before.id), State::Cooling);
    assert!(others.iter().all(|other| world.port_of(other).is_some()));
    world.put(Body::Pod(pod.clone()));
    world.run_for(1);
    assert_eq!(world.port_of(&pod).unwrap().id, before.id);
}

#[test]
fn a_create_that_ends_as_the_ledger_is_lost_does_not_make_a_starting_pod_s_port_look_idle() {
    let mut world = World::new(PoolLimits { max: 0, ..LIMITS }, false, 1);
    let settle = |world: &mut World| {
        for _ in 0..4 {
            world.reconcile();
            world.finish(0, Fate::Succeeds);
        }
    };
    let mut pod = world.add_pod();
    settle(&mut world);
    let before = world.port_of(&pod).unwrap().clone();
    (0..2).for_each(|_| drop(world.add_pod()));
    world.reconcile();
    world.finish(0, Fate::Succeeds);
    world.lose_ledger("a");
    settle(&mut world);
    assert!(world.ports().iter().all(|port| port.state == State::Cooling), "{:?}", world.ports());
    pod.addresses = vec![before.addresses[0].ip.to_string()];
    world.put(Body::Pod(pod.clone()));
    world.run_for(30);
    assert_eq!(world.port_of(&pod).unwrap().id, before.id);
}

#[test]
fn groups_that_a_lost_reply_or_a_crash_left_on_a_port_never_pass_to_the_next_pod() {
    for is_crash in [false, true] {
        let mut world = pooled(false, 1);
        let pod = world.add_pod();
        world.run_for(60);
        let port = world.port_of(&pod).unwrap().clone();
        let class = Class { groups: vec!["another".into()], ..Class::of(&port) };
        let (id, name, driver) = (port.id.clone(), String::new(), driver::of_port(&port));
        world.running.push(("a", Job::Repair { id, name, class, driver, urgent: true }));
        if is_crash {
            world.restart()
        } else {
            world.finish(0, Fate::ReplyLost)
        }
        world.remove_pods();
        world.run_for(20);
        for entry in world.ports() {
            assert_eq!(*entry.groups, world.neutron[&entry.id].1.groups, "crash: {is_crash}");
        }
    }
}

#[test]
fn a_pod_that_the_quota_holds_up_gets_a_stray_port() {
    let mut world = World::new(PoolLimits { max: 0, ..LIMITS }, false, 1);
    world.add_pod();
    world.run_for(5);
    let stray = world.create("a", &world.settings.common.as_deref().cloned().unwrap().into(), "").id;
    let pod = world.add_pod();
    world.sweep();
    for _ in 0..5 {
        world.reconcile();
        let full = matches!(world.running[..], [(_, Job::Create { .. })]);
        world.finish(0, if full { Fate::Refused } else { Fate::Succeeds });
    }
    assert_eq!(world.port_of(&pod).unwrap().id, stray);
}

#[test]
fn a_pod_does_not_wait_for_a_refill_that_is_under_way() {
    let mut world = World::new(LIMITS, false, 1);
    world.run_for(1);
    world.reconcile();
    assert!(matches!(world.running[..], [(_, Job::Create { urgent: false, count: 3, .. })]));
    world.add_pod();
    world.reconcile();
    assert!(matches!(world.running[1..], [(_, Job::Create { urgent: true, count: 1, .. })]));
}

#[test]
fn tags_give_way_to_starting_pods_for_a_while_but_wrong_groups_do_not() {
    for pods_start in [true, false] {
        let mut world = World::new(PoolLimits { max: 0, ..LIMITS }, false, 1);
        let step = |world: &mut World| {
            for _ in 0..10 {
                world.reconcile();
                while !world.running.is_empty() {
                    world.finish(0, Fate::Succeeds);
                }
            }
            world.neutron.values().filter(|(_, port)| !port.tagged).count()
        };
        let pods = Vec::from_iter((0..3).map(|_| world.add_pod()));
        step(&mut world);
        assert!(pods.iter().all(|pod| world.port_of(pod).is_some()));
        assert_eq!(step(&mut world), 3);

        world.neutron.values_mut().next().unwrap().1.groups.clear();
        world.sweep();
        assert_eq!(step(&mut world), 2);
        assert!(world.neutron.values().all(|(_, port)| port.groups == [GROUP]));

        if pods_start {
            world.start_pods();
        } else {
            world.now += calls::COURTESY;
            world.add_pod();
        }
        assert_eq!(
            step(&mut world),
            usize::from(!pods_start),
            "only a pod that has just come lacks its tags"
        );
    }
}

#[test]
fn a_hundred_pods_at_once_get_a_hundred_ports_and_the_surplus_expires_after_they_end() {
    let mut world = pooled(false, 1);
    (0..100).for_each(|_| drop(world.add_pod()));
    world.run_for(40);
    assert_eq!(world.started.values().collect::<HashSet<_>>().len(), 100);
    assert_eq!(world.neutron.len(), 103);
    world.remove_pods();
    world.run_for(40);
    assert_eq!(world.neutron.len(), LIMITS.max as usize);
    world.run_for(70);
    assert_eq!(world.neutron.len() as u32, LIMITS.min + LIMITS.batch);
}

#[test]
fn a_static_pod_keeps_its_port_without_a_mirror_until_a_kubelet_that_is_up_has_had_its_time() {
    let mut world = pooled(false, 1);
    let pod = Pod { static_uid: "hash".into(), ..world.add_pod() };
    world.put(Body::Pod(pod.clone()));
    world.reconcile();
    world.remove_pods();
    world.set_ready("a", false);
    world.run_for(600);
    world.set_ready("a", true);
    world.run_for(85);
    assert!(world.port_of(&pod).is_some());
    world.run_for(10);
    assert!(world.port_of(&pod).is_none());
}

#[test]
fn an_idle_port_on_either_node_gives_its_address_to_the_pod_that_names_it() {
    for node in NODES {
        let mut world = pooled(false, 2);
        let address = world.index.node("a").ports()[0].addresses[0].ip;
        let pod = world.add_named("fixed", node, &[(FIXED_IP, &address.to_string())]);
        let rival = world.add_named("rival", "b", &[(FIXED_IP, &address.to_string())]);
        world.run_for(20);
        assert_eq!(world.port_of(&pod).unwrap().addresses[0].ip, address);
        assert!(world.port_of(&rival).is_none());
        assert_eq!(world.run_for(60), [], "a pod that waits for another's address costs no calls");
        world.remove(Kind::Pod, "fixed");
        world.run_for(20);
        assert_eq!(world.port_of(&rival).unwrap().addresses[0].ip, address);
    }
}

#[test]
fn a_sticky_port_follows_its_pod_even_from_a_deleted_node_until_it_is_scaled_away() {
    let mut world = pooled(false, 2);
    world.scale(1);
    let mut ids = BTreeSet::new();
    for node in ["a", "a", "b", "a"] {
        let pod = world.add_named("web-0", node, STICKY);
        world.run_for(20);
        ids.insert(world.port_of(&pod).unwrap().id.clone());
        world.remove_pods();
        if node == "b" {
            world.remove(Kind::Node, "b");
        }
        world.run_for(100);
    }
    let [id] = &Vec::from_iter(ids)[..] else { panic!("the port changed") };
    assert!(world.neutron.contains_key(id));
    world.scale(0);
    world.run_for(5);
    assert!(!world.neutron.contains_key(id));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 60, ..ProptestConfig::default() })]

    #[test]
    fn whatever_fails_no_pod_loses_its_port_nothing_leaks_and_calls_cease(
        steps in prop::collection::vec((0..26u8, 0..16usize), 0..150),
        pooling in any::<bool>(),
        name_ports in any::<bool>(),
        ledgers_get_lost in any::<bool>(),
        driver in prop::sample::select(&VifDriver::ALL[..3]),
    ) {
        let mut world = World::new(PoolLimits { max: if pooling { LIMITS.max } else { 0 }, ..LIMITS }, name_ports, 2).with_driver(driver);
        world.scale(2);
        for (step, (action, pick)) in steps.into_iter().enumerate() {
            let (pods, node, name) = (world.pods(), NODES[pick % 2], format!("p{step}"));
            let pod = pods.get(pick % pods.len().max(1)).cloned();
            let port = world.neutron.keys().nth(pick % world.neutron.len().max(1)).cloned();
            match (action, pod, port) {
                (0 | 1, ..) => drop(world.add_named(&name, node, &[])),
                (2, ..) if driver.is_filtered() => drop(world.add_named(&name, node, &[(FLOATING_IP, "auto")])),
                (3, Some(pod), _) => world.remove(Kind::Pod, &pod.name),
                (4, Some(mut pod), _) => {
                    pod.set_life(if pod.life() == Life::Live { Life::Terminating } else { Life::Finished });
                    world.put(Body::Pod(pod));
                }
                (5, ..) => world.finish(pick, Fate::Refused),
                (6, ..) => world.finish(pick, Fate::ReplyLost),
                (7, ..) => world.restart(),
                (8, ..) => world.sweep(),
                (9, _, Some(port)) => world.neutron.get_mut(&port).unwrap().1.groups.clear(),
                (10, ..) if pick < 4 && ledgers_get_lost => world.lose_ledger(node),
                (11 | 12, ..) => world.now += Duration::from_secs(pick as u64),
                (13, ..) => world.start_pods(),
                // The loss of a ledger forgets what it kept.
                (14 | 15, ..) if !ledgers_get_lost => drop(world.add_named(&format!("web-{}", pick / 8), node, STICKY)),
                (16, ..) => drop(world.add_named("fixed", node, &[(FIXED_IP, "10.0.200.1")])),
                _ => world.finish(pick, Fate::Succeeds),
            }
            let kept = |world: &World| BTreeSet::from_iter(world.ports().iter().filter_map(|port| Some((port.keep.as_ref()?.pod(), port.id.clone()))));
            let before = kept(&world);
            world.reconcile();
            let after = kept(&world);
            prop_assert!(after.is_superset(&before), "a kept port was dropped");
            prop_assert_eq!(after.iter().map(|(pod, _)| pod).collect::<HashSet<_>>().len(), after.len());
        }
        world.run_for(40);
        world.sweep();
        world.run_for(100);

        let ports = world.ports();
        let waiting: Vec<_> = world.index.nodes().flat_map(|(_, node)| node.waiting()).collect();
        prop_assert!(waiting.is_empty(), "{waiting:?} with {ports:?}");
        let mut ids: Vec<_> = ports.iter().map(|port| &port.id).collect();
        ids.sort();
        prop_assert_eq!(ids, world.neutron.keys().collect::<Vec<_>>());
        let seen = |port: &Port| world.as_bound(world.neutron[&port.id].0, world.neutron[&port.id].1.clone());
        let in_order = |port: &&Port| !drifted(port, &seen(port)) && *port.groups == [GROUP];
        if driver == VifDriver::NestedMacvlan {
            let held = ports.iter().filter(|port| port.state == State::Held).map(|port| port.id.clone());
            prop_assert_eq!(&BTreeSet::from_iter(held), &world.hanging);
        }
        prop_assert!(ports.iter().all(|port| in_order(port) || port.state == State::Kept), "{ports:?}");
        for (_, node) in world.index.nodes() {
            let idle = if pooling { LIMITS.min..=LIMITS.min + LIMITS.batch } else { 0..=0 };
            prop_assert!(idle.contains(&node.ledger().map_or(0, |ledger| ledger.counts().idle)));
        }
        prop_assert_eq!(world.run_for(100), []);

        world.remove_pods();
        world.scale(0);
        NODES.iter().for_each(|node| world.remove(Kind::Node, node));
        world.run_for(40);
        prop_assert!(world.neutron.is_empty() && world.hanging.is_empty(), "{:?}", world.hanging);
        prop_assert!(ledgers_get_lost || world.floating.is_empty());
    }
}
