//! A rate limit that allows bursts.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy)]
pub struct Rate {
    pub burst: u32,
    /// The time in which one use is earned back.
    pub spacing: Duration,
}

/// One user's balance.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    whole_at: Option<Instant>,
}

impl Budget {
    /// How long until it allows another use.
    pub fn wait(self, rate: Rate, now: Instant) -> Duration {
        let debt = self.whole_at.map_or(Duration::ZERO, |at| at.saturating_duration_since(now));
        debt.saturating_sub(rate.spacing * (rate.burst - 1))
    }

    pub fn spend(&mut self, rate: Rate, now: Instant) {
        self.whole_at = Some(self.whole_at.map_or(now, |at| at.max(now)) + rate.spacing);
    }

    /// If so, it can be forgotten.
    pub fn is_whole(self, now: Instant) -> bool {
        self.whole_at.is_none_or(|at| at <= now)
    }
}
