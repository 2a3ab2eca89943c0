//! What a replica remembers of one Service between reconciles. Any of it can be lost, and read again.

use std::{collections::BTreeMap, time::Duration};

use kuryr_records::load_balancer::FloatingIp;
use kuryr_runtime::{backoff::Backoff, shards::Tenure};
use tokio::time::Instant;

use crate::{
    desired::Exposure,
    plan::{Tree, Write},
};

/// An amphora that fails each time must not be booted again and again.
const REPEAT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

#[derive(Default)]
pub struct Memory {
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
    /// The populated create was refused, so the parts are added one by one.
    pub build_in_steps: bool,
    /// The floating IP that answers this exposure, on this VIP port.
    pub floating: Option<(Exposure, String, Option<FloatingIp>)>,
    /// The sweep saw a floating IP of this Service that the record may not have.
    pub has_stray_floating_ip: bool,
    /// The notes that have been sent as Events.
    pub noted: BTreeMap<&'static str, Vec<String>>,
    pub problem: String,
    /// The writes since the load balancer was last right.
    attempts: Vec<Write>,
    backoff: Option<Backoff>,
    hold_until: Option<Instant>,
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
        (waited / 5).clamp(Duration::from_millis(200), Duration::from_secs(5))
    }

    /// `Some` while a write that was already made, and did not help, has to wait for its turn.
    pub fn hold(&mut self, write: &Write) -> Option<Duration> {
        if !self.attempts.contains(write) {
            return None;
        }
        let backoff = self.backoff.get_or_insert(REPEAT);
        let until = *self.hold_until.get_or_insert_with(|| Instant::now() + backoff.failed());
        Some(until.saturating_duration_since(Instant::now())).filter(|left| !left.is_zero())
    }

    pub fn wrote(&mut self, write: Write) {
        (self.tree, self.hold_until, self.pending_since) = (None, None, None);
        if !self.attempts.contains(&write) {
            // Under endless churn the load balancer is never right, though every write helps.
            self.attempts.drain(..self.attempts.len().saturating_sub(16));
            self.attempts.push(write);
        }
    }

    pub fn converged(&mut self) {
        (self.attempts, self.backoff, self.hold_until) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_write_that_does_not_help_is_repeated_ever_more_slowly() {
        let (mut memory, write) = (Memory::default(), Write::Rebuild("ERROR".into()));
        assert_eq!(memory.hold(&write), None);
        for ceiling in [1, 2, 4, 8].map(Duration::from_secs) {
            memory.wrote(write.clone());
            assert_eq!(memory.hold(&Write::Rebuild("another".into())), None);
            let wait = memory.hold(&write).unwrap();
            assert!((ceiling / 2..=ceiling).contains(&wait));
            tokio::time::advance(wait).await;
            assert_eq!(memory.hold(&write), None);
        }
        memory.converged();
        assert_eq!(memory.hold(&write), None);
    }
}
