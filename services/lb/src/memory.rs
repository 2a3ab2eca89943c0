//! What a replica remembers of one Service between reconciles. Any of it can be lost, and read again.

use std::time::Duration;

use kuryr_records::load_balancer::FloatingIp;
use kuryr_runtime::{process::backoff::Backoff, sharding::shards::Tenure};
use tokio::time::Instant;

use crate::{
    desired::{Exposure, Notes},
    gates::pace::Pace,
    plan::{Tree, Write},
};

/// An amphora that fails each time must not be booted again and again.
const REPEAT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

const PUBLISHING: Duration = Duration::from_secs(10);
/// Nothing tells when a quota has room again.
const QUOTA_PAUSE: Duration = Duration::from_secs(15);

struct Attempt {
    write: Write,
    backoff: Backoff,
    not_before: Instant,
}

#[derive(Debug, PartialEq)]
pub enum Turn<'a> {
    Make(&'a Write),
    Wait(Duration, String),
    Refused(String),
    Done,
}

#[derive(Default)]
pub struct Memory {
    /// The load balancer's time stamp when its amphorae were last looked up. A failover changes it.
    pub guarded: Option<String>,
    /// Members for which a new survey has found no subnet.
    pub unplaced: std::collections::BTreeSet<std::net::IpAddr>,
    /// The tenure, and the Service's UID, for which all of this holds.
    scope: Option<(Tenure, String)>,
    pub first_seen: Option<Instant>,
    pub balancer_id: Option<String>,
    /// As read after our last write, with nothing pending.
    pub tree: Option<Tree>,
    pub pending_since: Option<Instant>,
    /// A port that seems left over from a failed create, and since when.
    pub leftover: Option<(String, Instant)>,
    /// Writes that the provider refused, and why. They are left out until the next sweep.
    pub refused: Vec<(Write, String)>,
    /// When a quota last caused one of them. They are then tried again sooner.
    pub over_quota: Option<Instant>,
    /// The populated create was refused, so the parts are added one by one.
    pub build_in_steps: bool,
    /// The floating IP that answers this exposure, on this VIP port.
    pub floating: Option<(Exposure, String, Option<FloatingIp>)>,
    /// The sweep saw a floating IP of this Service that the record may not have.
    pub has_stray_floating_ip: bool,
    /// The sweep saw a load balancer of this Service, which may have no record.
    pub has_stray_balancer: bool,
    /// The Service has no load balancer, and is to have none.
    pub goes_without: bool,
    /// The notes that have been sent as Events.
    pub noted: Notes,
    pub problem: String,
    pub pace: Pace,
    /// When the record and the floating IP were last brought up to date.
    pub published: Option<Instant>,
    /// The writes since the load balancer was last right.
    attempts: Vec<Attempt>,
    /// The pools and listeners that have had their turn in this round.
    served: Vec<String>,
}

impl Memory {
    pub fn enter(&mut self, tenure: Tenure, uid: &str) {
        if self.scope.as_ref().is_none_or(|(of, known)| *of != tenure || known != uid) {
            *self = Self { scope: Some((tenure, uid.to_owned())), ..Self::default() };
        }
    }

    /// Has the load balancer looked up and read afresh.
    pub fn doubt(&mut self) {
        (self.tree, self.balancer_id) = (None, None);
    }

    /// How long to wait before asking Octavia again: briefly at first, since most changes are quick.
    pub fn next_poll(&mut self) -> Duration {
        let waited = self.pending_since.get_or_insert_with(Instant::now).elapsed();
        (waited / 5).clamp(Duration::from_millis(400), Duration::from_secs(5))
    }

    /// Picks the write to make now. One that is refused or does not help holds up no other, and parts take turns.
    pub fn choose<'a>(&mut self, writes: &'a [Write]) -> Turn<'a> {
        if self.over_quota.take_if(|since| since.elapsed() >= QUOTA_PAUSE).is_some() {
            // These keep the backends from trusting a listener that is too open.
            self.refused.retain(|(refused, _)| refused.limits_sources());
        }
        self.refused.retain(|(refused, _)| writes.contains(refused));
        if writes.is_empty() {
            (self.attempts, self.served) = Default::default();
        }
        let allowed = writes.iter().filter(|write| self.refused.iter().all(|(refused, _)| refused != *write));
        let (ready, held): (Vec<_>, Vec<_>) = allowed.partition(|write| self.hold(write).is_none());
        let unserved = ready
            .iter()
            .find(|write| write.taker().is_none_or(|part| !self.served.iter().any(|each| each == part)));
        if unserved.is_none() {
            self.served.clear();
        }
        let soonest = held
            .into_iter()
            .filter_map(|write| Some((self.hold(write)?, write)))
            .min_by_key(|(wait, _)| *wait);
        match (unserved.or(ready.first()), soonest, self.refused.first()) {
            (Some(write), ..) => Turn::Make(write),
            (None, Some((wait, write)), _) => {
                Turn::Wait(wait, format!("this change did not take, and is tried again: {write:?}"))
            }
            (None, None, Some((_, why))) => Turn::Refused(why.clone()),
            (None, None, None) => Turn::Done,
        }
    }

    /// `Some` while a write that was already made, and did not help, has to wait for its next turn.
    pub fn hold(&self, write: &Write) -> Option<Duration> {
        let attempt = self.attempts.iter().find(|attempt| attempt.write == *write)?;
        Some(attempt.not_before.saturating_duration_since(Instant::now())).filter(|left| !left.is_zero())
    }

    pub fn wrote(&mut self, write: Write) {
        (self.tree, self.pending_since) = (None, None);
        self.served.extend(write.taker().map(str::to_owned));
        let earlier = self.attempts.extract_if(.., |attempt| attempt.write == write).next();
        // A first repeat is free: the balancer may only have been busy.
        let (mut backoff, first) = earlier.map_or((REPEAT, true), |attempt| (attempt.backoff, false));
        let not_before = Instant::now() + if first { Duration::ZERO } else { backoff.failed() };
        // Under endless churn the load balancer is never right, though every write helps.
        self.attempts.drain(..self.attempts.len().saturating_sub(16));
        self.attempts.push(Attempt { write, backoff, not_before });
    }

    pub fn publishing_is_overdue(&self) -> bool {
        self.published.is_none_or(|at| at.elapsed() > PUBLISHING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn removal(pool: &str, id: u32) -> Write {
        Write::RemoveMember { pool: pool.into(), id: id.to_string() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_that_does_not_help_is_repeated_ever_more_slowly_and_holds_up_no_other() {
        let (mut memory, writes) = (Memory::default(), [Write::Rebuild("ERROR".into()), removal("a", 1)]);
        memory.wrote(writes[0].clone());
        for ceiling in [1, 2, 4, 8].map(Duration::from_secs) {
            assert_eq!(memory.choose(&writes), Turn::Make(&writes[0]));
            memory.wrote(writes[0].clone());
            assert_eq!(memory.choose(&writes), Turn::Make(&writes[1]));
            let Turn::Wait(wait, _) = memory.choose(&writes[..1]) else { panic!("not held") };
            assert!((ceiling / 2..=ceiling).contains(&wait));
            tokio::time::advance(wait).await;
        }
        memory.wrote(writes[0].clone());
        assert_eq!(memory.choose(&[]), Turn::Done);
        assert_eq!(memory.choose(&writes), Turn::Make(&writes[0]));
    }

    #[test]
    fn pools_that_never_stand_still_take_turns_and_a_refused_write_is_passed_over() {
        let mut memory = Memory { refused: vec![(removal("a", 99), "no".into())], ..Default::default() };
        for (round, pool) in (0..).zip(["a", "b", "a", "b"]) {
            let writes = [removal("a", 99), removal("a", round), removal("b", round)];
            assert_eq!(memory.choose(&writes), Turn::Make(&removal(pool, round)));
            memory.wrote(removal(pool, round));
        }
        assert_eq!(memory.choose(&[removal("a", 99)]), Turn::Refused("no".into()));
    }
}
