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

use crate::Priority;
use crate::call::Call;

const BACKGROUND_SLOTS: u32 = 2;

#[derive(Clone)]
pub(crate) struct Admission<S> {
    pub gate: Arc<Gate>,
    pub inner: S,
}

impl<S> Service<Arc<Call>> for Admission<S>
where
    S: Service<Arc<Call>, Future: Send> + Clone + Send + 'static,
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
            inner.oneshot(call).await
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

    async fn admit(&self, priority: Priority) -> Share<'_> {
        let (_waiting, queue) = match priority {
            Priority::Urgent => {
                self.load.lock().urgent_waiting += 1;
                (Some(Share { gate: self, give_back: |load| load.urgent_waiting -= 1 }), &self.urgent_queue)
            }
            Priority::Background => (None, &self.background_queue),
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
        let yields = background && (load.urgent_waiting > 0 || load.background >= self.background_slots);
        if yields || load.running >= self.slots {
            return Err(None);
        }
        let now = Instant::now();
        if load.next_start.is_some_and(|next| now < next) {
            return Err(load.next_start);
        }
        load.next_start = Some(now + self.spacing);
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
