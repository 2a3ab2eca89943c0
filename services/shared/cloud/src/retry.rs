//! A few quick repeats, where a repeat is safe. Riding out an outage is left to the caller's own backoff.

use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::{call::Call, wire::Reply};

const REPEATS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// After a longer one, the caller hears of the failure. The gate holds its next try for a rate limiter.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// tower clones it for each call, so it holds the history of one.
#[derive(Clone, Default)]
pub(crate) struct Retries {
    repeats: u32,
    may_have_applied: bool,
}

impl tower::retry::Policy<Arc<Call>, Reply, Error> for Retries {
    type Future = tokio::time::Sleep;

    fn retry(&mut self, call: &mut Arc<Call>, result: &mut Result<Reply, Error>) -> Option<Self::Future> {
        let error = result.as_mut().err()?;
        // A later try that fails cleanly does not settle what an earlier one did.
        self.may_have_applied |= error.may_have_applied;
        error.may_have_applied = self.may_have_applied;

        let asked = error.retry_after.filter(|&pause| pause <= LONGEST_PAUSE)?;
        if self.repeats == REPEATS || (self.may_have_applied && !call.is_repeatable()) {
            return None;
        }
        let pause = asked + (FIRST_PAUSE * 2u32.pow(self.repeats)).mul_f64(0.5 + fastrand::f64());
        self.repeats += 1;
        tracing::debug!(?pause, "trying again after: {error}");
        Some(tokio::time::sleep(pause))
    }

    fn clone_request(&mut self, call: &Arc<Call>) -> Option<Arc<Call>> {
        Some(call.clone())
    }
}
