use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::ensure;
use kuryr_proto::{EndpointSlice, Kind, Service, ServicePort, endpoint_slice, object::Body};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::proxy::plan::{Place, Right, TCP};

/// The kernel's maps. After each write they must make sense to a packet.
#[derive(Clone, Debug, Default, PartialEq)]
struct Kernel {
    frontends: BTreeMap<Frontend, PoolId>,
    pools: BTreeMap<PoolId, bpf::Pool>,
    backends: BTreeMap<PoolId, Endpoint>,
    members: BTreeSet<Member>,
    room: Option<usize>,
    /// How many more writes there are before the agent is killed.
    life: Option<usize>,
    writes: usize,
}

fn put<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl Maps for Kernel {
    fn write(&mut self, write: Write) -> Result<()> {
        ensure!(self.life != Some(0), "killed");
        self.life = self.life.map(|life| life - 1);
        self.writes += 1;
        match write {
            Write::Frontend(frontend, pool) => put(&mut self.frontends, frontend, pool),
            Write::Pool(id, pool) => put(&mut self.pools, id, pool),
            Write::Backend(id, backend) => {
                let grows = backend.is_some() && !self.backends.contains_key(&id);
                ensure!(!grows || self.room != Some(self.backends.len()), "full");
                put(&mut self.backends, id, backend);
            }
            Write::Member(member, true) => drop(self.members.insert(member)),
            Write::Member(member, false) => drop(self.members.remove(&member)),
        }
        // Panics if a frontend leads to a missing pool or slot.
        self.served();
        Ok(())
    }
}

impl Kernel {
    fn served(&self) -> BTreeMap<Frontend, BTreeSet<Endpoint>> {
        let slots = |id: &PoolId| {
            (0..self.pools[id].size).map(|slot| self.backends[&PoolId { slot, ..*id }]).collect()
        };
        self.frontends.iter().map(|(frontend, id)| (*frontend, slots(id))).collect()
    }

    fn contents(&self) -> Vec<Write> {
        let frontends = self.frontends.iter().map(|(key, value)| Write::Frontend(*key, Some(*value)));
        let pools = self.pools.iter().map(|(key, value)| Write::Pool(*key, Some(*value)));
        let backends = self.backends.iter().map(|(key, value)| Write::Backend(*key, Some(*value)));
        frontends
            .chain(pools)
            .chain(backends)
            .chain(self.members.iter().map(|it| Write::Member(*it, true)))
            .collect()
    }
}

fn key(owner: u8) -> Key {
    Key { kind: Kind::Service, namespace: String::new(), name: owner.to_string() }
}

fn frontend(address: u8) -> Frontend {
    Frontend::new(0, ([10, 96, 0, address], 80).into(), TCP)
}

fn backends(all: impl IntoIterator<Item = u8>) -> BTreeSet<Endpoint> {
    all.into_iter().map(|last| SocketAddr::from(([10, 0, 0, last], 80)).into()).collect()
}

/// The lower an owner's number, the older it is.
fn plan(owner: u8, addresses: &BTreeSet<u8>, backends: BTreeSet<Endpoint>, affinity_seconds: u32) -> Plan {
    let pool = PoolId { owner: owner.into(), protocol: TCP, ..PoolId::default() };
    let claim = Claim { right: Right::Named, created: owner.into(), pool };
    Plan {
        pools: addresses.first().map(|_| (pool, Pool { backends, affinity_seconds })).into_iter().collect(),
        claims: addresses.iter().map(|address| (frontend(*address), claim)).collect(),
        ..Plan::default()
    }
}

fn serve(table: &mut Table, kernel: &mut Kernel, owner: u8, all: impl IntoIterator<Item = u8>) -> Result<()> {
    let written = table.set(kernel, &key(owner), &plan(owner, &[owner].into(), backends(all), 0));
    table.commit(kernel).and(written)
}

#[test]
fn a_change_to_one_backend_costs_a_few_writes_however_many_there_are() {
    let (mut table, mut kernel) = (Table::default(), Kernel::default());
    serve(&mut table, &mut kernel, 1, 0..200).unwrap();
    for (all, writes) in [(1..200, 3), (2..201, 1), (2..202, 2), (2..202, 0)] {
        kernel.writes = 0;
        serve(&mut table, &mut kernel, 1, all.clone()).unwrap();
        assert_eq!((kernel.writes, &kernel.served()[&frontend(1)]), (writes, &backends(all)));
    }
}

#[test]
fn a_full_map_stalls_only_what_grows_and_never_keeps_a_departed_backend() {
    let (mut table, mut kernel) = (Table::default(), Kernel { room: Some(4), ..Kernel::default() });
    serve(&mut table, &mut kernel, 1, 1..3).unwrap();
    serve(&mut table, &mut kernel, 2, 3..5).unwrap();
    assert!(serve(&mut table, &mut kernel, 2, 10..20).is_err());
    assert!(serve(&mut table, &mut kernel, 3, 20..21).is_err());
    serve(&mut table, &mut kernel, 1, 2..4).unwrap();
    assert_eq!(kernel.served(), [(frontend(1), backends(2..4)), (frontend(2), backends(10..12))].into());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn wherever_an_agent_is_killed_the_next_leaves_exactly_what_is_planned(
        steps in prop::collection::vec(
            (
                0..4u8,
                prop::collection::btree_set(0..4u8, 0..3),
                prop::collection::btree_set(0..8u8, 0..6),
                0..2u32,
                prop::option::weighted(0.3, 0..10usize),
            ),
            1..25,
        ),
    ) {
        let (mut table, mut kernel, mut plans) = (Table::default(), Kernel::default(), BTreeMap::new());
        for (owner, addresses, all, affinity, life) in steps {
            plans.insert(owner, plan(owner, &addresses, backends(all), affinity));
            kernel.life = life;
            let _ = (table.set(&mut kernel, &key(owner), &plans[&owner]), table.commit(&mut kernel));
            if kernel.life.take().is_some() {
                let contents = kernel.contents();
                table = Table::taking_over(&mut kernel, contents).unwrap();
                plans.iter().rev().for_each(|(owner, plan)| table.set(&mut kernel, &key(*owner), plan).unwrap());
                table.commit(&mut kernel).unwrap();
            }
            let claims = plans.values().rev().flat_map(|plan| plan.claims.iter().map(move |claim| (plan, claim)));
            let expected = claims.map(|(plan, (at, claim))| (*at, plan.pools[&claim.pool].backends.clone()));
            prop_assert_eq!(kernel.served(), BTreeMap::from_iter(expected));
            let pools = Vec::from_iter(plans.values().flat_map(|plan| &plan.pools));
            let sticky = pools.iter().filter(|(_, pool)| pool.affinity_seconds > 0);
            let members = sticky.flat_map(|(id, pool)| pool.backends.iter().map(|it| Member::new(**id, *it)));
            prop_assert_eq!(&kernel.members, &BTreeSet::from_iter(members));
            let slots = pools.iter().map(|(_, pool)| pool.backends.len()).sum();
            prop_assert_eq!((kernel.pools.len(), kernel.backends.len()), (pools.len(), slots));
            prop_assert_eq!(table.size(), (kernel.frontends.len(), slots));
        }
    }
}

#[test]
fn at_the_limit_a_service_has_all_its_backends() {
    struct Sink;
    impl Maps for Sink {
        fn write(&mut self, _: Write) -> Result<()> {
            Ok(())
        }
    }
    let tenths: usize = std::env::var("KURYR_TENTHS").map_or(10, |it| it.parse().unwrap());
    let ports = vec![ServicePort { protocol: "UDP".into(), port: 53, ..Default::default() }];
    let endpoint = |n| endpoint_slice::Endpoint {
        address: Ipv4Addr::from_bits(0x0a00_0000 + n as u32).to_string(),
        ready: true,
        ..Default::default()
    };
    let slice = EndpointSlice {
        ports: ports.clone(),
        endpoints: (0..6553 * tenths).map(endpoint).collect(),
        ..Default::default()
    };
    let service = Service { cluster_ips: vec!["10.96.0.9".into()], ports, ..Default::default() };
    let plan = Plan::of_service(&service, &[&slice.into()], &Place { translates: true, ..Place::default() });
    let mut table = Table::default();
    table
        .set(&mut Sink, &Body::Service(service).key(), &plan)
        .and_then(|()| table.commit(&mut Sink))
        .unwrap();
    assert_eq!(table.size(), (1, 6553 * tenths));
}
