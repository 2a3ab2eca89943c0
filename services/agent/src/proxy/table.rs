//! The node's table: which claim wins each frontend, and the fewest writes that bring the kernel's maps there.
//!
//! Packets read the maps between any two writes, so the order matters: a pool is whole before a frontend leads to
//! it, and a slot is filled before the pool's size covers it.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    mem::take,
};

use anyhow::Result;
use kuryr_bpf::{self as bpf, Endpoint, Frontend, Member, PoolId};
use kuryr_proto::Key;

use super::plan::{Claim, Plan, Pool, UDP};

/// `None` and `false` delete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Frontend(Frontend, Option<PoolId>),
    Pool(PoolId, Option<bpf::Pool>),
    Backend(PoolId, Option<Endpoint>),
    Member(Member, bool),
}

pub trait Maps {
    fn write(&mut self, write: Write) -> Result<()>;
}

/// A pool as the kernel has it.
#[derive(Default)]
struct Stored {
    header: Option<bpf::Pool>,
    slots: Vec<Endpoint>,
    members: BTreeSet<Endpoint>,
}

#[derive(Default)]
struct Owned {
    pools: Vec<PoolId>,
    claims: Vec<(Frontend, Claim)>,
}

#[derive(Default)]
pub struct Table {
    owners: HashMap<Key, Owned>,
    /// Each sorted.
    claims: HashMap<Frontend, Vec<Claim>>,
    frontends: HashMap<Frontend, PoolId>,
    pools: HashMap<PoolId, Stored>,
    backends: usize,
    /// Both are for `commit`.
    unsettled: HashSet<Frontend>,
    retired: HashSet<PoolId>,
}

impl Table {
    /// Takes over what the maps hold, even if an agent was killed halfway through a change. It all stays in force
    /// until the first `commit`, which removes what no plan has asked for.
    pub fn taking_over(maps: &mut impl Maps, contents: Vec<Write>) -> Result<Self> {
        let (mut table, mut slots) = (Self::default(), Vec::new());
        for entry in contents {
            match entry {
                Write::Frontend(frontend, pool) => table.frontends.extend(pool.map(|pool| (frontend, pool))),
                Write::Pool(id, header) => table.pools.entry(id).or_default().header = header,
                Write::Member(it, _) => {
                    table.pools.entry(it.pool).or_default().members.insert(it.backend);
                }
                Write::Backend(id, backend) => slots.extend(backend.map(|backend| (id, backend))),
            }
        }
        slots.sort_unstable();
        for (id, backend) in slots {
            let stored = table.pools.entry(PoolId { slot: 0, ..id }).or_default();
            if id.slot as usize == stored.slots.len() {
                stored.slots.push(backend);
                table.backends += 1;
            } else {
                maps.write(Write::Backend(id, None))?;
            }
        }
        table.unsettled = table.frontends.keys().copied().collect();
        table.retired = table.pools.keys().copied().collect();
        Ok(table)
    }

    /// How many frontends and backends the maps hold.
    pub fn size(&self) -> (usize, usize) {
        (self.frontends.len(), self.backends)
    }

    fn claims_of(&self, owner: &Key) -> &[(Frontend, Claim)] {
        self.owners.get(owner).map_or(&[], |owned| &owned.claims)
    }

    /// The frontends that lead to the owner's pools, each with its backends and its affinity.
    pub fn served(&self, owner: &Key) -> impl Iterator<Item = (Frontend, &[Endpoint], u32)> {
        self.claims_of(owner).iter().filter_map(|(at, claim)| {
            let stored = self.pools.get(self.frontends.get(at).filter(|pool| **pool == claim.pool)?)?;
            Some((*at, stored.slots.as_slice(), stored.header?.affinity_seconds))
        })
    }

    /// The owner's frontends on which another has the better claim.
    pub fn lost(&self, owner: &Key) -> impl Iterator<Item = Frontend> {
        let is_lost = |(at, claim): &&(Frontend, Claim)| self.claims[at][0].pool.owner != claim.pool.owner;
        self.claims_of(owner).iter().filter(is_lost).map(|(frontend, _)| *frontend)
    }

    /// Whether the maps have all of the owner's frontends, as far as they are its to have.
    pub fn is_settled(&self, owner: &Key) -> bool {
        self.claims_of(owner).iter().all(|(frontend, _)| !self.unsettled.contains(frontend))
    }

    /// Writes the plan's pools; its frontends wait for `commit`. After an error, what has fitted is served.
    pub fn set(&mut self, maps: &mut impl Maps, owner: &Key, plan: &Plan) -> Result<()> {
        let old = self.owners.remove(owner).unwrap_or_default();
        self.retired.extend(old.pools);
        for (frontend, claim) in old.claims {
            let rivals = self.claims.entry(frontend).or_default();
            rivals.retain(|rival| *rival != claim);
            if rivals.is_empty() {
                self.claims.remove(&frontend);
            }
            self.unsettled.insert(frontend);
        }
        let (mut outcome, mut unusable) = (Ok(()), HashSet::new());
        for (id, pool) in &plan.pools {
            self.retired.remove(id);
            let written = self.write_pool(maps, *id, Some(pool));
            // An empty pool refuses callers, who might yet be served by a load balancer.
            if written.is_err() && self.pools[id].header.is_none_or(|header| header.size == 0) {
                unusable.insert(*id);
            }
            outcome = outcome.and(written);
        }
        let mut claims = plan.claims.clone();
        claims.retain(|(_, claim)| !unusable.contains(&claim.pool));
        for (frontend, claim) in &claims {
            let rivals = self.claims.entry(*frontend).or_insert_with(|| Vec::with_capacity(1));
            rivals.insert(rivals.partition_point(|rival| rival < claim), *claim);
            self.unsettled.insert(*frontend);
        }
        if !plan.pools.is_empty() {
            self.owners.insert(owner.clone(), Owned { pools: plan.pools.keys().copied().collect(), claims });
        }
        outcome
    }

    /// What fails is tried again by the next call.
    pub fn commit(&mut self, maps: &mut impl Maps) -> Result<()> {
        let winner = |frontend| (frontend, self.claims.get(&frontend).map(|rivals| rivals[0].pool));
        let mut changes = Vec::from_iter(take(&mut self.unsettled).into_iter().map(winner));
        changes.retain(|(frontend, pool)| self.frontends.get(frontend) != pool.as_ref());
        // Removals make room. But a node's own frontend must not go before the one for any node can take over.
        changes.sort_by_key(|(frontend, pool)| match (pool, frontend.node) {
            (None, 0) => 0,
            (Some(_), 0 | bpf::ANY_NODE) => 2,
            (Some(_), _) => 1,
            (None, _) => 3,
        });
        let (mut outcome, mut in_use) = (Ok(()), HashSet::new());
        for (frontend, pool) in changes {
            match (maps.write(Write::Frontend(frontend, pool)), pool) {
                (Ok(()), Some(pool)) => drop(self.frontends.insert(frontend, pool)),
                (Ok(()), None) => drop(self.frontends.remove(&frontend)),
                (Err(error), _) => {
                    self.unsettled.insert(frontend);
                    in_use.extend(self.frontends.get(&frontend).copied());
                    outcome = Err(error);
                }
            }
        }
        for id in take(&mut self.retired) {
            if in_use.contains(&id) || self.write_pool(maps, id, None).is_err() {
                self.retired.insert(id);
            } else {
                self.pools.remove(&id);
            }
        }
        outcome
    }

    fn write_pool(&mut self, maps: &mut impl Maps, id: PoolId, wanted: Option<&Pool>) -> Result<()> {
        let stored = self.pools.entry(id).or_default();
        self.backends -= stored.slots.len();
        let outcome = stored.change(maps, id, wanted);
        self.backends += stored.slots.len();
        outcome
    }
}

impl Stored {
    /// A full map stops additions, but never removals: a departed backend's address goes to another pod.
    fn change(&mut self, maps: &mut impl Maps, id: PoolId, wanted: Option<&Pool>) -> Result<()> {
        let empty = Pool::default();
        let Pool { backends, affinity_seconds } = wanted.unwrap_or(&empty);
        let members = if id.protocol == UDP || *affinity_seconds > 0 { backends } else { &empty.backends };
        let mut outcome = Ok(());
        for backend in members - &self.members {
            outcome = maps.write(Write::Member(Member::new(id, backend), true));
            if outcome.is_err() {
                break;
            }
            self.members.insert(backend);
        }
        let slot = |at: usize| PoolId { slot: at as u32, ..id };
        let mut layout = rearranged(&self.slots, backends);
        self.slots.reserve_exact(layout.len().saturating_sub(self.slots.len()));
        for at in 0..layout.len() {
            if self.slots.get(at) != Some(&layout[at]) {
                match (maps.write(Write::Backend(slot(at), Some(layout[at]))), self.slots.get_mut(at)) {
                    (Ok(()), Some(present)) => *present = layout[at],
                    (Ok(()), None) => self.slots.push(layout[at]),
                    (Err(error), _) => {
                        outcome = Err(error);
                        layout.truncate(at);
                        break;
                    }
                }
            }
        }
        let header =
            wanted.map(|_| bpf::Pool { size: layout.len() as u32, affinity_seconds: *affinity_seconds });
        if header != self.header {
            maps.write(Write::Pool(id, header))?;
            self.header = header;
        }
        while self.slots.len() > layout.len() {
            maps.write(Write::Backend(slot(self.slots.len() - 1), None))?;
            self.slots.pop();
        }
        for backend in &self.members - members {
            maps.write(Write::Member(Member::new(id, backend), false))?;
            self.members.remove(&backend);
        }
        outcome
    }
}

/// The wanted backends, with as many as can be in the slots that they have.
fn rearranged(slots: &[Endpoint], wanted: &BTreeSet<Endpoint>) -> Vec<Endpoint> {
    let mut homeless = wanted.clone();
    let kept = Vec::from_iter((0..wanted.len()).map(|at| homeless.take(slots.get(at)?)));
    kept.into_iter().filter_map(|kept| kept.or_else(|| homeless.pop_first())).collect()
}
