//! The time of day.

use std::cell::Cell;

use jiff::Timestamp;
use tokio::time::Instant;

thread_local!(static SIMULATED: Cell<Option<(Timestamp, Instant)>> = const { Cell::new(None) });

pub fn now() -> Timestamp {
    SIMULATED.get().map_or_else(Timestamp::now, |(start, since)| start + since.elapsed())
}

/// On this thread it is now `start`, and time passes as tokio's clock does, which a simulation can pause.
pub fn simulate(start: Timestamp) {
    SIMULATED.set(Some((start, Instant::now())));
}
