//! Runs plans against a model of Octavia that fills in defaults as the real one does.

use proptest::{prelude::*, test_runner::RngSeed};

use serde_json::Value;

use super::*;
use crate::{
    model::{
        capabilities::Vip,
        pacing::{Pacing, Turn},
    },
    service::desired::{Exposure, Member},
};

const DEFAULT_TIMEOUT: u32 = 50_000;

fn bodies(provider: &str) -> Bodies<'_> {
    Bodies { provider, version: (2, 28), project: "p", description: "ours".into(), tags: &[] }
}

fn listener(port: u16, hosts: impl IntoIterator<Item = u32>) -> Listener {
    let member =
        |host: u32| ((host.to_be_bytes().into(), 8080), Member { name: String::new(), subnet: "s".into() });
    Listener {
        name: port.to_string(),
        protocol: if port == 53 { "UDP" } else { "TCP" }.into(),
        port,
        allowed: BTreeSet::new(),
        timeouts: [None; 2],
        algorithm: "SOURCE_IP_PORT".into(),
        affinity: None,
        monitored: false,
        members: hosts.into_iter().map(member).collect(),
    }
}

fn desired(listeners: Vec<Listener>) -> Desired {
    Desired {
        name: "ns/web".into(),
        vip: Vip { address: [10, 96, 0, 9].into(), subnet: "s".into(), stands_in: false },
        second_vip: None,
        unplaced: BTreeSet::new(),
        admitted_pods: Vec::new(),
        listeners,
        exposure: Exposure::None,
        is_internal: false,
        notes: BTreeMap::new(),
    }
}

#[derive(Default)]
struct Model {
    tree: Tree,
    serial: u32,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

impl Model {
    fn created(desired: &Desired, bodies: &Bodies) -> Self {
        let (body, mut model) = (bodies.new_balancer(desired, true), Self::default());
        let balancer = &mut model.tree.balancer;
        (balancer.provider, balancer.vip_address) = (text(&body["provider"]), text(&body["vip_address"]));
        (balancer.description, balancer.admin_state_up) = (text(&body["description"]), true);
        for listener in body["listeners"].as_array().unwrap() {
            let mut pool = listener["default_pool"].clone();
            pool["listener_id"] = json!(model.create(Collection::Listeners, listener));
            let members = pool["members"].as_array().unwrap().clone();
            let pool = model.create(Collection::Pools, &pool);
            model.apply(Write::SetMembers { pool, members });
        }
        model
    }

    fn id(&mut self) -> String {
        self.serial += 1;
        self.serial.to_string()
    }

    fn pool(&mut self, id: &str) -> &mut (octavia::Pool, Vec<octavia::Member>) {
        self.tree.pools.iter_mut().find(|(pool, _)| pool.id == id).unwrap()
    }

    fn create(&mut self, kind: Collection, body: &Value) -> String {
        let (id, protocol) = (self.id(), text(&body["protocol"]));
        match kind {
            Collection::Listeners => {
                let (protocol_port, timeout) =
                    (body["protocol_port"].as_u64().unwrap() as u16, Some(DEFAULT_TIMEOUT));
                assert!(self.tree.listeners.iter().all(|other| other.protocol_port != protocol_port), "409");
                let listener = octavia::Listener {
                    id: id.clone(),
                    protocol,
                    protocol_port,
                    admin_state_up: true,
                    ..Default::default()
                };
                self.tree.listeners.push(octavia::Listener {
                    timeout_client_data: timeout,
                    timeout_member_data: timeout,
                    ..listener
                });
            }
            Collection::Pools => {
                let listener =
                    self.tree.listeners.iter_mut().find(|each| each.id == body["listener_id"]).unwrap();
                assert_eq!(listener.default_pool_id.replace(id.clone()), None, "409");
                self.tree.pools.push((
                    octavia::Pool { id: id.clone(), protocol, admin_state_up: true, ..Default::default() },
                    vec![],
                ));
            }
            _ => self.pool(&text(&body["pool_id"])).0.healthmonitor_id = Some(id.clone()),
        }
        self.update(&id, body);
        id
    }

    fn update(&mut self, id: &str, body: &Value) {
        let number = |value: &Value| value.as_u64().map(|number| number as u32);
        let listener = self.tree.listeners.iter_mut().find(|each| each.id == id);
        let pool = self.tree.pools.iter_mut().map(|(pool, _)| pool).find(|each| each.id == id);
        let (mut no_listener, mut no_pool) = Default::default();
        let (listener, pool) = (listener.unwrap_or(&mut no_listener), pool.unwrap_or(&mut no_pool));
        (listener.provisioning_status, pool.provisioning_status) = Default::default();
        for (key, value) in body.as_object().unwrap() {
            match key.as_str() {
                "description" => listener.description = text(value),
                "timeout_client_data" => {
                    listener.timeout_client_data = number(value).or(Some(DEFAULT_TIMEOUT))
                }
                "timeout_member_data" => {
                    listener.timeout_member_data = number(value).or(Some(DEFAULT_TIMEOUT))
                }
                "allowed_cidrs" => {
                    listener.allowed_cidrs = value.as_array().into_iter().flatten().map(text).collect()
                }
                "lb_algorithm" => pool.lb_algorithm = text(value),
                "session_persistence" => {
                    let (kind, persistence_timeout) =
                        (text(&value["type"]), number(&value["persistence_timeout"]));
                    pool.session_persistence =
                        value.is_object().then_some(octavia::Persistence { kind, persistence_timeout });
                }
                _ => {}
            }
        }
    }

    fn apply(&mut self, write: Write) {
        match write {
            Write::UpdateBalancer(_) => unreachable!("the model has its marks"),
            Write::DeleteBalancer(_) | Write::FailOver => unreachable!("the caller makes a new model"),
            Write::Create(kind, body) => drop(self.create(kind, &body)),
            Write::Update(_, id, body) => self.update(&id, &body),
            Write::Delete(_, id) => {
                self.tree.listeners.retain(|each| each.id != id);
                self.tree.pools.retain(|(each, _)| each.id != id);
                self.tree
                    .listeners
                    .iter_mut()
                    .for_each(|each| drop(each.default_pool_id.take_if(|pool| *pool == id)));
                self.tree
                    .pools
                    .iter_mut()
                    .for_each(|(each, _)| drop(each.healthmonitor_id.take_if(|monitor| *monitor == id)));
            }
            Write::AddMember { pool, member } => {
                let (id, address) = (self.id(), text(&member["address"]));
                assert!(self.pool(&pool).1.iter().all(|other| other.address != address), "409");
                self.pool(&pool).1.push(octavia::Member {
                    id,
                    address,
                    protocol_port: 8080,
                    admin_state_up: true,
                    ..Default::default()
                });
            }
            Write::RemoveMember { pool, id } => self.pool(&pool).1.retain(|member| member.id != id),
            Write::AddRule { .. } => panic!("a Service has no L7 policies"),
            Write::SetMembers { pool, members } => {
                self.pool(&pool).1.clear();
                members
                    .into_iter()
                    .for_each(|member| self.apply(Write::AddMember { pool: pool.clone(), member }));
            }
        }
    }

    /// Returns the writes that it took.
    fn converge(&mut self, desired: &Desired, bodies: &Bodies) -> Vec<Write> {
        let mut made = Vec::new();
        while let Some(write) = writes(desired, &self.tree, bodies).into_iter().next() {
            assert!(made.len() < 50, "no end: {made:?}");
            match made.push_mut(write).clone() {
                Write::DeleteBalancer(_) => *self = Self::created(desired, bodies),
                write => self.apply(write),
            }
        }
        made
    }

    /// What decides where packets go, without IDs.
    fn behaviour(&self) -> BTreeSet<String> {
        assert_eq!(self.tree.pools.len(), self.tree.listeners.len());
        let describe = |listener: &octavia::Listener| {
            let (pool, members) = self.tree.pool_of(listener).unwrap();
            assert!(
                [&listener.provisioning_status, &pool.provisioning_status]
                    .into_iter()
                    .all(|state| !failed(state))
            );
            let members: BTreeSet<_> =
                members.iter().map(|member| (&member.address, &member.provisioning_status)).collect();
            let listener = octavia::Listener { id: String::new(), default_pool_id: None, ..listener.clone() };
            format!(
                "{listener:?} {:?} {:?} {members:?}",
                pool.session_persistence,
                pool.healthmonitor_id.is_some()
            )
        };
        self.tree.listeners.iter().map(describe).collect()
    }
}

#[test]
fn one_backend_more_or_less_is_one_small_write_and_many_are_one_batch() {
    for (provider, size) in [("ovn", 10), ("ovn", 500), ("amphora", 500)] {
        let (bodies, with) = (bodies(provider), |count| desired(vec![listener(80, 0..count)]));
        let mut model = Model::created(&with(size), &bodies);
        assert_eq!(model.converge(&with(size), &bodies), []);
        assert!(matches!(model.converge(&with(size + 1), &bodies)[..], [Write::AddMember { .. }]));
        assert!(matches!(model.converge(&with(size), &bodies)[..], [Write::RemoveMember { .. }]));
        assert!(matches!(model.converge(&with(size / 2), &bodies)[..], [Write::SetMembers { .. }]));
    }
}

#[test]
fn under_ovn_a_rollout_removes_old_members_as_soon_as_half_of_the_new_ones_serve() {
    let (bodies, with) = (bodies("ovn"), |hosts| desired(vec![listener(80, hosts)]));
    let writes = Model::created(&with(0..4), &bodies).converge(&with(10..14), &bodies);
    let sign = |write: &Write| match write {
        Write::AddMember { .. } => '+',
        Write::RemoveMember { .. } => '-',
        _ => '*',
    };
    assert_eq!(writes.iter().map(sign).collect::<String>(), "++----*");
}

#[test]
fn a_borrowed_load_balancer_loses_nothing_but_stale_members() {
    let bodies = bodies("ovn");
    let mut model = Model::created(&desired(vec![listener(443, [1]), listener(22, [1])]), &bodies);
    (model.tree.listeners[0].protocol, model.tree.balancer.description) = ("HTTPS".into(), String::new());
    assert_eq!(writes_to_lent(&desired(vec![listener(443, [1])]), &model.tree, &bodies), []);
    assert_eq!(writes_to_lent(&desired(vec![listener(443, [])]), &model.tree, &bodies), []);
    assert!(matches!(
        writes_to_lent(&desired(vec![listener(443, [2])]), &model.tree, &bodies)[..],
        [Write::AddMember { .. }, Write::RemoveMember { .. }]
    ));
}

#[test]
fn a_failed_create_is_rebuilt_although_its_parts_stay_pending() {
    let (bodies, desired) = (bodies("amphora"), desired(vec![listener(80, [1])]));
    let mut tree = Model::created(&desired, &bodies).tree;
    tree.listeners[0].provisioning_status = "PENDING_CREATE".into();
    assert_eq!(tree.pending(), Some("PENDING_CREATE"));
    tree.balancer.provisioning_status = "ERROR".into();
    assert_eq!(tree.pending(), None);
    assert!(matches!(writes(&desired, &tree, &bodies)[..], [Write::DeleteBalancer(_)]));
}

#[test]
fn failed_parts_that_serve_are_applied_again_and_none_is_deleted() {
    for provider in ["amphora", "ovn"] {
        let (bodies, desired) = (bodies(provider), desired(vec![listener(80, 0..3)]));
        let mut model = Model::created(&desired, &bodies);
        let (pool, members) = &mut model.tree.pools[0];
        let members = members.iter_mut().map(|it| &mut it.provisioning_status);
        let others = [&mut pool.provisioning_status, &mut model.tree.listeners[0].provisioning_status];
        members.chain(others).for_each(|status| *status = "ERROR".into());
        let made = model.converge(&desired, &bodies);
        assert!(
            matches!(made[..], [Write::Update(..), Write::Update(..), Write::SetMembers { .. }]),
            "{made:?}"
        );
    }
}

#[test]
fn under_ovn_a_failed_listener_that_never_served_is_made_anew() {
    let (bodies, desired) = (bodies("ovn"), desired(vec![listener(80, [1])]));
    let mut tree = Model::created(&desired, &bodies).tree;
    (tree.listeners[0].provisioning_status, tree.listeners[0].operating_status) =
        ("ERROR".into(), "OFFLINE".into());
    assert!(matches!(writes(&desired, &tree, &bodies)[0], Write::Delete(Collection::Listeners, _)));
}

#[test]
fn members_follow_their_endpoints_again_once_a_pending_part_is_overdue() {
    let (bodies, with) = (bodies("ovn"), |count| desired(vec![listener(80, 0..count)]));
    let (mut read, mut stuck) = (Model::created(&with(1), &bodies).tree, BTreeSet::new());
    read.listeners[0].provisioning_status = "PENDING_UPDATE".into();
    for (is_overdue, goes_on) in [(false, false), (true, true), (false, true)] {
        let mut tree = read.clone();
        tree.give_up_on(&mut stuck, is_overdue);
        assert_eq!(tree.pending().is_none(), goes_on);
        assert!(writes(&with(2), &tree, &bodies).iter().any(|it| matches!(it, Write::AddMember { .. })));
    }
}

#[test]
fn under_ovn_a_pool_that_has_failed_gets_its_members_again() {
    let (bodies, desired) = (bodies("ovn"), desired(vec![listener(80, [1])]));
    let (mut read, mut pools) = (Model::created(&desired, &bodies).tree, BTreeSet::new());
    read.pools[0].1[0].provisioning_status = "ACTIVE".into();
    let [first, second] = ["ERROR", "ACTIVE"].map(|status| {
        let mut tree = read.clone();
        tree.pools[0].0.provisioning_status = status.into();
        tree.doubt_members(&mut pools);
        writes(&desired, &tree, &bodies).remove(0)
    });
    assert!(matches!((first, second), (Write::Update(..), Write::SetMembers { .. })));
}

#[test]
fn a_listener_that_only_lacks_a_source_is_not_too_open() {
    let with = |ranges: &[&str]| {
        desired(vec![Listener {
            allowed: ranges.iter().map(|it| it.parse().unwrap()).collect(),
            ..listener(80, [1])
        }])
    };
    let tree = Model::created(&with(&["10.0.0.0/24"]), &bodies("amphora")).tree;
    let wanted: [&[&str]; 3] = [&["10.0.0.0/16", "10.1.0.1/32"], &[], &["10.0.0.0/25"]];
    assert_eq!(wanted.map(|ranges| is_too_open(&with(ranges), &tree)), [false, false, true]);
}

#[test]
fn another_name_of_the_same_provider_is_no_reason_to_rebuild() {
    let desired = desired(vec![listener(80, [1])]);
    assert_eq!(
        writes(&desired, &Model::created(&desired, &bodies("octavia")).tree, &bodies("amphorav2")),
        []
    );
}

fn any_service() -> impl Strategy<Value = Desired> {
    let ports = prop::collection::btree_map(
        prop::sample::select(vec![53u16, 80, 443]),
        prop::collection::btree_set(0..6u32, 0..6),
        0..4,
    );
    let sometimes = || prop::option::of(1..3u32);
    (ports, sometimes(), sometimes(), any::<[bool; 2]>()).prop_map(
        |(ports, timeout, affinity, [monitored, limited])| {
            let allowed: BTreeSet<_> = limited.then(|| "192.0.2.0/24".parse().unwrap()).into_iter().collect();
            let listener = |(port, hosts)| Listener {
                allowed: allowed.clone(),
                timeouts: [timeout, None],
                affinity,
                monitored,
                ..listener(port, hosts)
            };
            desired(ports.into_iter().map(listener).collect())
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_edit_and_any_part_in_error_end_as_a_new_load_balancer_would(
        before in any_service(),
        after in any_service(),
        provider in prop::sample::select(vec!["ovn", "amphora"]),
        broken in 0..20usize,
    ) {
        let bodies = bodies(provider);
        let [mut edited, mut fresh] = [&before, &after].map(|desired| Model::created(desired, &bodies));
        edited.converge(&before, &bodies);
        let Tree { balancer, listeners, pools } = &mut edited.tree;
        let mut states = vec![&mut balancer.provisioning_status];
        states.extend(listeners.iter_mut().map(|listener| &mut listener.provisioning_status));
        for (pool, members) in pools {
            states.push(&mut pool.provisioning_status);
            states.extend(members.iter_mut().map(|member| &mut member.provisioning_status));
        }
        states.into_iter().skip(broken).take(1).for_each(|state| *state = "ERROR".into());

        edited.converge(&after, &bodies);
        let extra = fresh.converge(&after, &bodies);
        prop_assert!(extra.iter().all(|write| matches!(write, Write::Create(Collection::HealthMonitors, _))), "{extra:?}");
        prop_assert_eq!(edited.behaviour(), fresh.behaviour());
    }
}

#[test]
fn under_ovn_a_member_is_added_after_the_last_one_of_a_subnet_has_gone() {
    for (before, after) in [(1..2, 2..3), (1..4, 3..4), (1..4, 5..9)] {
        let (mut old, bodies) = (listener(80, before), bodies("ovn"));
        old.members.values_mut().take(2).for_each(|member| member.subnet = "pods".into());
        let (mut model, wanted) =
            (Model::created(&desired(vec![old]), &bodies), desired(vec![listener(80, after)]));
        let mut on_switch = true;
        while let Some(write) = writes(&wanted, &model.tree, &bodies).into_iter().next() {
            let names_pods =
                |model: &Model| model.tree.pools[0].1.iter().any(|member| member.subnet_id == "pods");
            let (named, count) = (names_pods(&model), model.tree.pools[0].1.len());
            model.apply(write);
            on_switch = if named && !names_pods(&model) {
                false
            } else {
                on_switch || model.tree.pools[0].1.len() > count
            };
        }
        assert!(on_switch && model.tree.pools[0].1.len() == wanted.listeners[0].members.len());
    }
}

#[test]
fn sources_that_never_stand_still_go_first_and_do_not_starve_the_members() {
    let bodies = bodies("amphora");
    let (mut model, mut pacing) =
        (Model::created(&desired(vec![listener(80, [0])]), &bodies), Pacing::default());
    let now = tokio::time::Instant::now();
    for round in 1..=6 {
        let allowed = [format!("192.0.2.{round}/32").parse().unwrap()].into();
        let wanted = desired(vec![Listener { allowed, ..listener(80, 0..=round) }]);
        let writes = writes(&wanted, &model.tree, &bodies);
        let Turn::Make(write) = pacing.choose(&writes, now) else { panic!("nothing to do") };
        assert_eq!(write.limits_sources(), round % 2 == 1, "round {round}: {write:?}");
        pacing.wrote(write.clone(), now);
        model.apply(write.clone());
    }
    assert_eq!(model.tree.pools[0].1.len(), 7);
}
