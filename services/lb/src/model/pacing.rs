//! Which of a load balancer's writes is made next, and when. Octavia takes one at a time.

use std::time::Duration;

use kuryr_runtime::process::backoff::Backoff;
use tokio::time::Instant;

use super::write::Write;

/// An amphora that fails each time must not be booted again and again.
const REPEAT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

/// Nothing tells when a quota has room again.
const QUOTA_PAUSE: Duration = Duration::from_secs(15);

#[derive(PartialEq)]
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

#[derive(Default, PartialEq)]
pub struct Pacing {
    pub pending_since: Option<Instant>,
    /// When Octavia last finished one of its parts.
    pub progressed_at: Option<Instant>,
    /// It has been pending for too long since then.
    pub is_overdue: bool,

    /// Writes that the provider refused, and why. They are left out until the next sweep.
    pub refused: Vec<(Write, String)>,
    /// When a quota last caused one of them. They are then tried again sooner.
    pub over_quota: Option<Instant>,
    /// The populated create was refused, so the parts are added one by one.
    pub build_in_steps: bool,

    /// The writes since the load balancer was last right.
    attempts: Vec<Attempt>,
    /// The pools and listeners that have had their turn in this round.
    served: Vec<String>,
}

impl Pacing {
    /// How long to wait before asking Octavia again: briefly at first, since most changes are quick.
    pub fn next_poll(&mut self, now: Instant) -> Duration {
        let waited = now - *self.pending_since.get_or_insert(now);
        (waited / 5).clamp(Duration::from_millis(400), Duration::from_secs(5))
    }

    /// For how long it has been pending, and how much of that has passed with no progress.
    pub fn waited(&self, now: Instant) -> (Duration, Duration) {
        let since = |moment: Option<Instant>| moment.map_or(Duration::ZERO, |it| now - it);
        (since(self.pending_since), since(self.pending_since.max(self.progressed_at)))
    }

    /// Picks the write to make now. One that is refused or does not help holds up no other, and parts take turns.
    pub fn choose<'a>(&mut self, writes: &'a [Write], now: Instant) -> Turn<'a> {
        if self.over_quota.take_if(|since| now - *since >= QUOTA_PAUSE).is_some() {
            // These keep the backends from trusting a listener that is too open.
            self.refused.retain(|(refused, _)| refused.limits_sources());
        }
        self.refused.retain(|(refused, _)| writes.contains(refused));
        if writes.is_empty() {
            (self.attempts, self.served) = Default::default();
        }
        let allowed = writes.iter().filter(|write| self.refused.iter().all(|(refused, _)| refused != *write));
        let (ready, held): (Vec<_>, Vec<_>) = allowed.partition(|write| self.hold(write, now).is_none());
        let is_served = |part: &str| self.served.iter().any(|each| each == part);
        let unserved = ready.iter().find(|write| !write.taker().is_some_and(is_served));
        if unserved.is_none() {
            self.served.clear();
        }
        let waits = held.into_iter().filter_map(|write| Some((self.hold(write, now)?, write)));
        let soonest = waits.min_by_key(|(wait, _)| *wait);
        match (unserved.or(ready.first()), soonest, self.refused.first()) {
            (Some(write), ..) => Turn::Make(write),
            (None, Some((wait, write)), _) => {
                Turn::Wait(wait, format!("this change did not take, and is tried again: {write:?}"))
            }
            (None, None, Some((_, why))) => Turn::Refused(why.clone()),
            (None, None, None) => Turn::Done,
        }
    }

    /// For one in ERROR that serves, and takes no change. While a failover is allowed it is not deleted, since
    /// whatever fails that would fail its successor too; unless it `is_too_open`.
    pub fn remedies(&self, has_amphorae: bool, is_too_open: bool) -> Vec<Write> {
        let is_refused = self.refused.iter().any(|(write, _)| *write == Write::FailOver);
        let rebuild = Write::DeleteBalancer("it is in ERROR, and takes no change".into());
        let rebuild = (!has_amphorae || is_refused || is_too_open).then_some(rebuild);
        has_amphorae.then_some(Write::FailOver).into_iter().chain(rebuild).collect()
    }

    /// `Some` while a write that was already made, and did not help, has to wait for its next turn.
    pub fn hold(&self, write: &Write, now: Instant) -> Option<Duration> {
        let attempt = self.attempts.iter().find(|attempt| attempt.write == *write)?;
        Some(attempt.not_before.saturating_duration_since(now)).filter(|left| !left.is_zero())
    }

    pub fn wrote(&mut self, write: Write, now: Instant) {
        self.pending_since = None;
        self.served.extend(write.taker().map(str::to_owned));
        let earlier = self.attempts.extract_if(.., |attempt| attempt.write == write).next();
        // A first repeat is free: the balancer may only have been busy.
        let (mut backoff, first) = earlier.map_or((REPEAT, true), |attempt| (attempt.backoff, false));
        let not_before = now + if first { Duration::ZERO } else { backoff.failed() };
        // Under endless churn the load balancer is never right, though every write helps.
        self.attempts.drain(..self.attempts.len().saturating_sub(16));
        self.attempts.push(Attempt { write, backoff, not_before });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn removal(pool: &str, id: u32) -> Write {
        Write::RemoveMember { pool: pool.into(), id: id.to_string() }
    }

    #[test]
    fn a_write_that_does_not_help_is_repeated_ever_more_slowly_and_holds_up_no_other() {
        let mut now = Instant::now();
        let (mut pacing, writes) =
            (Pacing::default(), [Write::DeleteBalancer("ERROR".into()), removal("a", 1)]);
        pacing.wrote(writes[0].clone(), now);
        for ceiling in [1, 2, 4, 8].map(Duration::from_secs) {
            assert_eq!(pacing.choose(&writes, now), Turn::Make(&writes[0]));
            pacing.wrote(writes[0].clone(), now);
            assert_eq!(pacing.choose(&writes, now), Turn::Make(&writes[1]));
            let Turn::Wait(wait, _) = pacing.choose(&writes[..1], now) else { panic!("not held") };
            assert!((ceiling / 2..=ceiling).contains(&wait));
            now += wait;
        }
        pacing.wrote(writes[0].clone(), now);
        assert_eq!(pacing.choose(&[], now), Turn::Done);
        assert_eq!(pacing.choose(&writes, now), Turn::Make(&writes[0]));
    }

    #[test]
    fn pools_that_never_stand_still_take_turns_and_a_refused_write_is_passed_over() {
        let now = Instant::now();
        let mut pacing = Pacing { refused: vec![(removal("a", 99), "no".into())], ..Default::default() };
        for (round, pool) in (0..).zip(["a", "b", "a", "b"]) {
            let writes = [removal("a", 99), removal("a", round), removal("b", round)];
            assert_eq!(pacing.choose(&writes, now), Turn::Make(&removal(pool, round)));
            pacing.wrote(removal(pool, round), now);
        }
        assert_eq!(pacing.choose(&[removal("a", 99)], now), Turn::Refused("no".into()));
    }
}
