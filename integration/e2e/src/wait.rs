//! Waiting on conditions.

use std::{
    fmt::Debug,
    thread::sleep,
    time::{Duration, Instant},
};

/// What a probe found; the error says what it saw instead.
pub type Seen<T = ()> = Result<T, String>;

/// Succeeds if the condition holds, and otherwise reports the observation.
pub fn check(condition: bool, observation: impl Debug) -> Seen {
    if condition { Ok(()) } else { Err(format!("{observation:?}")) }
}

/// Succeeds with the observation if it passes the test, and otherwise reports it.
pub fn such_that<T: Debug>(observation: T, test: impl FnOnce(&T) -> bool) -> Seen<T> {
    check(test(&observation), &observation).map(|()| observation)
}

/// Probes until it succeeds, for up to a minute.
#[track_caller]
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Seen<T>) -> T {
    within(60, what, probe)
}

#[track_caller]
pub fn within<T>(seconds: u64, what: &str, mut probe: impl FnMut() -> Seen<T>) -> T {
    let start = Instant::now();
    loop {
        match probe() {
            Ok(found) => return found,
            Err(last) if start.elapsed().as_secs() >= seconds => {
                panic!("waited {seconds} s in vain until {what}; last seen: {last}")
            }
            // Probes share the processors with the cloud, so they thin out as the wait grows.
            Err(_) => sleep((start.elapsed() / 8).clamp(Duration::from_millis(100), Duration::from_secs(1))),
        }
    }
}

/// For showing that something does not happen: the probe must succeed for the whole time.
#[track_caller]
pub fn throughout(seconds: u64, what: &str, mut probe: impl FnMut() -> Seen) {
    let start = Instant::now();
    while start.elapsed().as_secs() < seconds {
        if let Err(seen) = probe() {
            panic!("after {:.1?} it is no longer true that {what}: {seen}", start.elapsed());
        }
        sleep(Duration::from_millis(250));
    }
}
