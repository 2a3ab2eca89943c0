//! Exponential backoff with jitter.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    first: Duration,
    limit: Duration,
    failures: u32,
}

impl Backoff {
    pub const fn new(first: Duration, limit: Duration) -> Self {
        Self { first, limit, failures: 0 }
    }

    /// Counts a failure, and gives the wait before the next try.
    pub fn failed(&mut self) -> Duration {
        let ceiling = self.first.saturating_mul(2u32.saturating_pow(self.failures)).min(self.limit);
        self.failures = self.failures.saturating_add(1);
        // Spread out those who failed together, yet never retry at once.
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_limit_and_start_over_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));
        for ceiling in [1, 2, 4].into_iter().chain([8; 100]).map(Duration::from_secs) {
            assert!((ceiling / 2..=ceiling).contains(&backoff.failed()));
        }
        backoff.reset();
        assert!(backoff.failed() <= Duration::from_secs(1));
    }
}
