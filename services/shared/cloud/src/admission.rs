//! Decides when a try may start: within the concurrency and rate limits, and urgent ones first.
//!
//! Both limits share one gate because tower's own serve in order of arrival: behind either, an urgent call
//! would queue after background ones.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tower::{Service, ServiceExt};

use crate::call::Call;
use crate::{Error, Priority};

const BACKGROUND_SLOTS: u32 = 2;
/// After so many urgent calls have passed it, a background call goes first.
const URGENT_STREAK: u32 = 4;
/// After a 429. A limiter that names no time gets the first, and one that names an absurd time the second.
const HOLD: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(60));

#[derive(Clone)]
pub(crate) struct Admission<S> {
    pub gate: Arc<Gate>,
    pub inner: S,
}

impl<S> Service<Arc<Call>> for Admission<S>
where
    S: Service<Arc<Call>, Error = Error, Future: Send> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    /// Readiness depends on the call's priority, so the waiting is done in `call`.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Arc<Call>) -> Self::Future {
        let Admission { gate, inner } = self.clone();
        Box::pin(async move {
            let _slot = gate.admit(call.priority).await;
            inner.oneshot(call).await.inspect_err(|error| {
                if error.status == Some(reqwest::StatusCode::TOO_MANY_REQUESTS) {
                    gate.hold(error.retry_after.unwrap_or_default());
                }
            })
        })
    }
}

pub(crate) struct Gate {
    slots: u32,
    background_slots: u32,
    /// The least time between two starts.
    spacing: Duration,
    load: Mutex<Load>,
    eased: Notify,
    /// A fair lock for each priority keeps its callers in order of arrival.
    urgent_queue: tokio::sync::Mutex<()>,
    background_queue: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Load {
    running: u32,
    background: u32,
    urgent_waiting: u32,
    background_waiting: u32,
    streak: u32,
    next_start: Option<Instant>,
}

/// A share of the load, given back on drop so that a cancelled call leaks nothing.
struct Share<'a> {
    gate: &'a Gate,
    give_back: fn(&mut Load),
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        (self.give_back)(&mut self.gate.load.lock());
        self.gate.eased.notify_waiters();
    }
}

impl Gate {
    pub fn new(slots: u32, per_second: Option<u32>) -> Arc<Gate> {
        Arc::new(Gate {
            slots: slots.max(1),
            // One slot is kept for urgent calls, unless it is the only one.
            background_slots: slots.saturating_sub(1).clamp(1, BACKGROUND_SLOTS),
            spacing: per_second.and_then(|rate| Duration::from_secs(1).checked_div(rate)).unwrap_or_default(),
            load: Mutex::default(),
            eased: Notify::new(),
            urgent_queue: Default::default(),
            background_queue: Default::default(),
        })
    }

    /// No call starts for so long: the limit is the account's, and not one call's.
    fn hold(&self, asked: Duration) {
        let mut load = self.load.lock();
        load.next_start = load.next_start.max(Some(Instant::now() + asked.clamp(HOLD.0, HOLD.1)));
    }

    async fn admit(&self, priority: Priority) -> Share<'_> {
        let (_waiting, queue) = match priority {
            Priority::Urgent => {
                self.load.lock().urgent_waiting += 1;
                (Share { gate: self, give_back: |load| load.urgent_waiting -= 1 }, &self.urgent_queue)
            }
            Priority::Background => {
                self.load.lock().background_waiting += 1;
                (Share { gate: self, give_back: |load| load.background_waiting -= 1 }, &self.background_queue)
            }
        };
        let _first = queue.lock().await;
        loop {
            let eased = self.eased.notified();
            match self.start(priority) {
                Ok(slot) => return slot,
                Err(Some(time)) => tokio::time::sleep_until(time).await,
                Err(None) => eased.await,
            }
        }
    }

    /// Takes a slot, or says until when to wait if only the rate is in the way.
    fn start(&self, priority: Priority) -> Result<Share<'_>, Option<Instant>> {
        let mut load = self.load.lock();
        let background = priority == Priority::Background;
        let is_waiting = load.background_waiting > 0 && load.background < self.background_slots;
        let is_background_s_turn = is_waiting && (load.urgent_waiting == 0 || load.streak >= URGENT_STREAK);
        let yields = background != is_background_s_turn;
        if yields || load.running >= self.slots {
            return Err(None);
        }
        let now = Instant::now();
        if load.next_start.is_some_and(|next| now < next) {
            return Err(load.next_start);
        }
        load.next_start = Some(now + self.spacing);
        load.streak = if background { 0 } else { load.streak + u32::from(is_waiting) };
        load.running += 1;
        load.background += u32::from(background);
        let give_back: fn(&mut Load) = match priority {
            Priority::Urgent => |load| load.running -= 1,
            Priority::Background => |load| {
                load.running -= 1;
                load.background -= 1;
            },
        };
        Ok(Share { gate: self, give_back })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::Priority::{Background, Urgent};

    #[tokio::test]
    async fn background_calls_leave_a_slot_for_urgent_ones() {
        for (slots, for_background) in [(2, 1), (3, 2), (8, 2)] {
            let gate = Gate::new(slots, None);
            let held: Vec<_> = (0..slots).filter_map(|_| gate.admit(Background).now_or_never()).collect();
            assert_eq!(held.len(), for_background);
            assert!(gate.admit(Urgent).now_or_never().is_some());
        }
    }

    #[tokio::test]
    async fn a_freed_slot_goes_to_an_urgent_call_that_came_later() {
        let gate = Gate::new(1, None);
        let held = gate.admit(Urgent).await;
        let (mut background, mut urgent) = (gate.admit(Background).boxed(), gate.admit(Urgent).boxed());
        assert!((&mut background).now_or_never().is_none() && (&mut urgent).now_or_never().is_none());
        drop(held);
        assert!((&mut background).now_or_never().is_none());
        assert!(urgent.now_or_never().is_some());
        assert!(background.now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn the_rate_limit_serves_urgent_calls_first() {
        let (gate, begun) = (&Gate::new(8, Some(10)), Instant::now());
        let starts = [Background, Background, Background, Urgent].map(|priority| async move {
            let _slot = gate.admit(priority).await;
            begun.elapsed().as_millis()
        });
        assert_eq!(join_all(starts).await, [0, 200, 300, 100]);
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_429_no_call_starts_until_the_time_is_up_or_a_minute_has_passed() {
        for (asked, waited) in [(7, 7), (86_400, 60)] {
            let (gate, begun) = (Gate::new(8, None), Instant::now());
            gate.hold(Duration::from_secs(asked));
            gate.hold(Duration::ZERO);
            drop(gate.admit(Urgent).await);
            assert_eq!(begun.elapsed().as_secs(), waited);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_urgent_calls_leaves_background_ones_a_share() {
        let (gate, begun) = (&Gate::new(8, Some(10)), Instant::now());
        let starts = (0..103).map(|at| async move {
            let _slot = gate.admit(if at < 100 { Urgent } else { Background }).await;
            begun.elapsed().as_millis()
        });
        assert_eq!(join_all(starts).await[100..], [500, 1000, 1500]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn limits_hold_and_nothing_leaks_when_calls_are_cancelled(
            slots in 2..6u32,
            rate in prop::option::of(20..200u32),
            calls in prop::collection::vec((any::<bool>(), 0..50u64, 0..50u64, prop::option::of(0..80u64)), 0..40),
        ) {
            let gate = &Gate::new(slots, rate);
            let calls = calls.into_iter().map(|(urgent, arrival, length, patience)| async move {
                tokio::time::sleep(Duration::from_millis(arrival)).await;
                let call = async {
                    let _slot = gate.admit(if urgent { Urgent } else { Background }).await;
                    {
                        let load = gate.load.lock();
                        assert!(load.running <= slots && load.background <= 2 && load.background < slots);
                    }
                    tokio::time::sleep(Duration::from_millis(length)).await;
                };
                let ended = tokio::time::timeout(Duration::from_millis(patience.unwrap_or(60_000)), call).await;
                assert!(ended.is_ok() || patience.is_some(), "a call was never admitted");
            });
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
            runtime.unwrap().block_on(join_all(calls));
            let load = gate.load.lock();
            prop_assert_eq!((load.running, load.background, load.urgent_waiting), (0, 0, 0));
        }
    }
}
