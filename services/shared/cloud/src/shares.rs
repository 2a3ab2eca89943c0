//! What one namespace may take of a project's quotas, which all namespaces share.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, ErrorKind, error::Result, neutron::Neutron, octavia::Octavia};

/// How long a reading serves while there is plenty of room.
const FRESH: Duration = Duration::from_secs(60);
/// How long what was granted may take to show in a reading.
const UNDER_WAY: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scarce {
    Groups,
    Rules,
    FloatingIps,
    LoadBalancers,
}

impl Scarce {
    /// Its name in quotas, its name for people, and the most that a namespace has under any quota.
    fn facts(self) -> (&'static str, &'static str, usize) {
        match self {
            Self::Groups => ("security_group", "security groups", 2_000),
            Self::Rules => ("security_group_rule", "security group rules", 100_000),
            Self::FloatingIps => ("floatingip", "floating IPs", 1_000),
            Self::LoadBalancers => ("load_balancer", "load balancers", 5_000),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Room {
    limit: usize,
    free: usize,
}

impl Room {
    /// The last tenth is for namespaces that have less than is left.
    fn reserve(self) -> usize {
        (self.limit / 10).max(1)
    }

    /// How many more a namespace may have.
    fn allowance(self, held: usize) -> usize {
        self.free.saturating_sub(self.reserve()).max((self.free + 1).saturating_sub(held) / 2)
    }
}

/// Clones share their readings.
#[derive(Clone)]
pub struct Shares {
    neutron: Neutron,
    octavia: Option<Octavia>,
    /// The cluster's own. A project that the operator has given to a namespace is that tenant's to fill.
    project: Option<String>,
    readings: Arc<Mutex<Readings>>,
}

type Readings = HashMap<Scarce, Reading>;

#[derive(Default)]
struct Reading {
    at: Option<Instant>,
    /// Less what has been granted since. `None` stands for no limit.
    room: Option<Room>,
    grants: VecDeque<(Instant, usize)>,
}

impl Reading {
    fn renew(&mut self, read: Option<Room>, now: Instant) {
        self.grants.retain(|(at, _)| now - *at < UNDER_WAY);
        let unseen: usize = self.grants.iter().map(|(_, count)| count).sum();
        // Either is safe: the count so far, or the new one as if no late grant showed in it yet.
        let free = |read: Room| {
            read.free.min(self.room.map_or(0, |it| it.free)).max(read.free.saturating_sub(unseen))
        };
        (self.at, self.room) = (Some(now), read.map(|it| Room { free: free(it), ..it }));
    }
}

impl Shares {
    pub fn new(neutron: Neutron, octavia: Option<Octavia>, project: Option<String>) -> Self {
        Self { neutron, octavia, project, readings: Arc::default() }
    }

    /// How many of `wanted` a namespace that has `held` may make now. Fails as `OverQuota` if none.
    pub async fn take(&self, what: Scarce, project: &str, held: usize, wanted: usize) -> Result<usize> {
        let (_, name, most) = what.facts();
        let refuse = |why| {
            Err(Error::new(ErrorKind::OverQuota, format!("the namespace has {held} {name}, and {why}")))
        };
        let wanted = wanted.min(most.saturating_sub(held));
        if wanted == 0 {
            return refuse(format!("may have {most}"));
        } else if self.project.as_deref() != Some(project) {
            return Ok(wanted);
        }
        let is_ample = |room: Room| room.free >= wanted + 2 * room.reserve();
        let serves =
            |it: &Reading| it.at.is_some_and(|at| at.elapsed() < FRESH) && it.room.is_none_or(is_ample);
        let (is_known, mut was_full) = (self.readings.lock().get(&what).is_some_and(serves), false);
        if !is_known {
            let room = self.read(what, project).await?;
            was_full = room.is_some_and(|it| it.free == 0);
            self.readings.lock().entry(what).or_default().renew(room, Instant::now());
        }
        let mut readings = self.readings.lock();
        let Reading { room, grants, .. } = readings.entry(what).or_default();
        // With nothing left to share, the cloud's own refusal says more than ours.
        let Some(room) = room.as_mut().filter(|it| !was_full || it.free > 0) else { return Ok(wanted) };
        match room.allowance(held).min(wanted) {
            0 => refuse(format!(
                "the {} that the project's quota of {} leaves are kept for namespaces with fewer; raise the quota",
                room.free, room.limit
            )),
            granted => {
                room.free -= granted;
                grants.push_back((Instant::now(), granted));
                Ok(granted)
            }
        }
    }

    async fn read(&self, what: Scarce, project: &str) -> Result<Option<Room>> {
        let read = async {
            Ok(match self.octavia.as_ref().filter(|_| what == Scarce::LoadBalancers) {
                Some(octavia) => match octavia.balancer_quota(project).await? {
                    Some(limit) => Some((
                        limit as i64,
                        octavia.load_balancers(&[("project_id", project)]).await?.len() as i64,
                    )),
                    None => None,
                },
                None => self
                    .neutron
                    .quotas(project)
                    .await?
                    .get(what.facts().0)
                    .map(|it| (it.limit, it.used + it.reserved)),
            })
        };
        let quota: Result<_> = read.await;
        match quota {
            Err(error) if error.is_unknown_or_forbidden() => Ok(None),
            quota => Ok(quota?.and_then(|(limit, used)| {
                Some(Room { limit: limit.try_into().ok()?, free: (limit - used).max(0) as usize })
            })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_reading_does_not_give_away_again_what_is_still_under_way() {
        let (now, room) = (Instant::now(), |free| Some(Room { limit: 100, free }));
        let mut reading = Reading { at: Some(now), room: room(10), grants: [(now, 30)].into() };
        for (later, read, free) in [(0, 40, 10), (1, 70, 40), (30, 70, 70)] {
            reading.renew(room(read), now + Duration::from_secs(later));
            assert_eq!(reading.room.unwrap().free, free);
        }
    }

    /// What namespaces get that ask in turn, each for all that it can, in steps of this size.
    fn shares(limit: usize, step: usize) -> [usize; 3] {
        let mut room = Room { limit, free: limit };
        [0; 3].map(|mut held| {
            while let granted @ 1.. = room.allowance(held).min(step) {
                (held, room.free) = (held + granted, room.free - granted);
            }
            held
        })
    }

    #[test]
    fn the_greediest_leaves_a_tenth_and_each_after_it_half_of_the_rest() {
        assert_eq!(shares(1000, 1), [900, 50, 25]);
        assert_eq!(shares(1000, 5000), [900, 50, 25]);
        assert_eq!(shares(10, 1), [9, 1, 0]);
        assert_eq!(shares(1, 1), [1, 0, 0]);
    }
}
