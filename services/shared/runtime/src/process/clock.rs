//! The time of day.

use jiff::Timestamp;

pub fn now() -> Timestamp {
    #[cfg(feature = "simulation")]
    if let Some((start, since)) = SIMULATED.get() {
        return start + since.elapsed();
    }
    Timestamp::now()
}

#[cfg(feature = "simulation")]
thread_local!(static SIMULATED: std::cell::Cell<Option<(Timestamp, tokio::time::Instant)>> = Default::default());

/// On this thread it is now `start`, and time passes as tokio's clock does, which a simulation can pause.
#[cfg(feature = "simulation")]
pub fn simulate(start: Timestamp) {
    SIMULATED.set(Some((start, tokio::time::Instant::now())));
}
