//! A keyed work queue: one run per key at a time, requests merged, failures retried with backoff.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    fmt::Display,
    hash::Hash,
    ops::Bound,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use anyhow::anyhow;
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};
use tokio::{
    sync::{Notify, oneshot},
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

use crate::{Stop, process::backoff::Backoff};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(20));

/// So many failures in a row are more than a conflict or a lost reply.
const LASTING: u32 = 3;
const REVISITS: usize = 64;
/// However much news there is, one turn in so many goes to the keys that were put behind it.
const TURNS: usize = 8;

pub trait Key: Clone + Hash + Ord + Display + Send + 'static {}
impl<K: Clone + Hash + Ord + Display + Send + 'static> Key for K {}

/// On success, how soon the key needs another look even if nothing changes.
pub type Outcome = anyhow::Result<Option<Duration>>;

pub struct Queue<K> {
    name: &'static str,
    state: Mutex<State<K>>,
    changed: Notify,
    depth: Gauge,
    failures: Counter,
    duration: Histogram,
}

struct State<K> {
    entries: HashMap<K, Entry>,
    ready: VecDeque<K>,
    /// Bare keys, since these can be all that there are.
    behind: BTreeSet<K>,
    /// The last of `behind` to be taken. They go round, so none is passed over for good.
    last_behind: Option<K>,
    turn: usize,
    timers: BTreeSet<(Instant, K)>,
}

struct Entry {
    /// In `ready`, or to be put there when the present run ends.
    wanted: bool,
    running: bool,
    timer: Option<Instant>,
    backoff: Backoff,
    /// Why it keeps failing.
    problem: Option<Box<str>>,
    waiters: Vec<oneshot::Sender<()>>,
}

impl<K: Key> State<K> {
    fn want(&mut self, key: K) -> &mut Entry {
        let new = || Entry {
            wanted: false,
            running: false,
            timer: None,
            backoff: BACKOFF,
            problem: None,
            waiters: Vec::new(),
        };
        let entry = self.entries.entry(key.clone()).or_insert_with(new);
        if let Some(at) = entry.timer.take() {
            self.timers.remove(&(at, key.clone()));
        }
        if !entry.wanted && !entry.running {
            self.ready.push_back(key);
        }
        entry.wanted = true;
        entry
    }

    fn start_next(&mut self) -> Option<(K, Vec<oneshot::Sender<()>>)> {
        self.turn += 1;
        while self.ready.is_empty() || self.turn.is_multiple_of(TURNS) {
            let Some(key) = self.take_from_behind() else { break };
            let is_idle = self.entries.get(&key).is_none_or(|entry| !entry.wanted && !entry.running);
            self.want(key);
            if is_idle {
                self.ready.rotate_right(1);
                break;
            }
        }
        let key = self.ready.pop_front()?;
        self.behind.remove(&key);
        let entry = self.entries.get_mut(&key)?;
        (entry.wanted, entry.running) = (false, true);
        Some((key, std::mem::take(&mut entry.waiters)))
    }

    fn take_from_behind(&mut self) -> Option<K> {
        let after = self.last_behind.take().map_or(Bound::Unbounded, Bound::Excluded);
        self.last_behind =
            self.behind.range((after, Bound::Unbounded)).next().or(self.behind.first()).cloned();
        self.behind.take(self.last_behind.as_ref()?)
    }

    fn finish(&mut self, key: K, outcome: &Outcome) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.running = false;
        let wait = match outcome {
            Ok(wait) => {
                entry.backoff.reset();
                *wait
            }
            Err(_) => Some(entry.backoff.failed()),
        };
        let lasting = outcome.as_ref().err().filter(|_| entry.backoff.failures() >= LASTING);
        entry.problem = lasting.map(|error| format!("{error:#}").into());
        if entry.wanted {
            self.ready.push_back(key);
        } else if let Some(wait) = wait {
            self.timers.insert((*entry.timer.insert(Instant::now() + wait), key));
        } else {
            self.entries.remove(&key);
        }
    }

    fn depth(&self) -> usize {
        self.ready.len() + self.behind.len()
    }

    /// Readies the keys whose time has come, and says when the next one's will.
    fn fire_timers(&mut self) -> Option<Instant> {
        loop {
            let (at, key) = self.timers.first()?.clone();
            if at > Instant::now() {
                return Some(at);
            }
            self.want(key);
        }
    }
}

impl<K: Key> Queue<K> {
    pub fn new(name: &'static str, registry: &mut Registry) -> Arc<Self> {
        let queue = Self {
            name,
            state: Mutex::new(State {
                entries: HashMap::new(),
                ready: VecDeque::new(),
                behind: BTreeSet::new(),
                last_behind: None,
                turn: 0,
                timers: BTreeSet::new(),
            }),
            changed: Notify::new(),
            depth: Gauge::default(),
            failures: Counter::default(),
            duration: Histogram::new([0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0]),
        };
        let registry = registry.sub_registry_with_prefix(format!("kuryr_{name}_queue"));
        registry.register("depth", "Keys that wait for a worker", queue.depth.clone());
        registry.register("failures", "Reconciles that failed", queue.failures.clone());
        registry.register("reconcile_seconds", "Time of one reconcile", queue.duration.clone());
        Arc::new(queue)
    }

    /// Asks for a run that starts after this call.
    pub fn push(&self, key: K) {
        self.state.lock().want(key);
        self.changed.notify_one();
    }

    pub fn push_all(&self, keys: impl IntoIterator<Item = K>) {
        keys.into_iter().for_each(|key| self.push(key));
    }

    /// As `push` for each, but news goes first.
    pub fn push_behind(&self, keys: impl IntoIterator<Item = K>) {
        let (mut keys, mut state) = (BTreeSet::from_iter(keys), self.state.lock());
        // Merging takes the time of both sets, whichever is the smaller.
        if keys.len() > state.behind.len() {
            std::mem::swap(&mut keys, &mut state.behind);
        }
        state.behind.extend(keys);
        self.changed.notify_one();
    }

    /// As `push`; the future ends when that run has, whatever its outcome.
    pub fn push_and_wait(&self, key: K) -> impl Future<Output = ()> + use<K> {
        let (sender, receiver) = oneshot::channel();
        self.state.lock().want(key).waiters.push(sender);
        self.changed.notify_one();
        receiver.map(drop)
    }

    /// As `push_and_wait` for each, but a few at a time, so that news never waits behind all of them.
    pub async fn revisit(&self, keys: impl IntoIterator<Item = K>) {
        stream::iter(keys).for_each_concurrent(REVISITS, |key| self.push_and_wait(key)).await;
    }

    /// Works until `stop`, then lets the runs under way finish. A run that fails, panics or passes
    /// `deadline` holds up only its own key.
    pub async fn run<F: Future<Output = Outcome> + Send + 'static>(
        self: Arc<Self>,
        workers: usize,
        deadline: Duration,
        stop: Stop,
        reconcile: impl Fn(K) -> F,
    ) {
        let mut running = JoinSet::new();
        loop {
            let next_timer = self.state.lock().fire_timers();
            while running.len() < workers {
                let Some((key, waiters)) = self.state.lock().start_next() else { break };
                let (queue, work) = (self.clone(), reconcile(key.clone()));
                running.spawn(async move {
                    queue.run_one(key, deadline, work).await;
                    drop(waiters);
                });
            }
            self.depth.set(self.state.lock().depth() as i64);
            tokio::select! {
                () = stop.cancelled() => break,
                () = self.changed.notified() => {}
                Some(_) = running.join_next() => {}
                () = sleep_until(next_timer.unwrap_or_else(Instant::now)), if next_timer.is_some() => {}
            }
        }
        running.join_all().await;
    }

    /// The first few keys that keep failing, each with its error.
    pub(super) fn problems(&self) -> Vec<String> {
        let state = self.state.lock();
        let failing = state.entries.iter().filter_map(|(key, entry)| Some((key, entry.problem.as_ref()?)));
        let first = BTreeSet::from_iter(failing).into_iter().take(3);
        first.map(|(key, problem)| format!("{} {key}: {problem}", self.name)).collect()
    }

    async fn run_one(&self, key: K, deadline: Duration, work: impl Future<Output = Outcome>) {
        let started = Instant::now();
        let outcome = contained(deadline, work).await.flatten();
        self.duration.observe(started.elapsed().as_secs_f64());
        if let Err(error) = &outcome {
            self.failures.inc();
            tracing::warn!("{} {key}: {error:#}; will try again", self.name);
        }
        self.state.lock().finish(key, &outcome);
    }
}

/// Turns a panic, and the passing of the deadline, into errors.
pub(super) async fn contained<T>(deadline: Duration, work: impl Future<Output = T>) -> anyhow::Result<T> {
    let ended = timeout(deadline, AssertUnwindSafe(work).catch_unwind()).await;
    ended.map_err(|_| anyhow!("no result in {deadline:?}"))?.map_err(|_| anyhow!("it panicked"))
}

#[cfg(test)]
mod tests {
    use tokio::{sync::mpsc, time::sleep};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// A running queue, and the start of each run. `work` gets the key and how often it ran before.
    fn start<F>(work: fn(u8, usize) -> F) -> (Arc<Queue<u8>>, mpsc::UnboundedReceiver<(u8, Duration)>)
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let queue = Queue::new("test", &mut Registry::default());
        let (sender, runs) = mpsc::unbounded_channel();
        let (origin, counts) = (Instant::now(), Mutex::new([0; 256]));
        tokio::spawn(queue.clone().run(2, 10 * SECOND, Stop::new(), move |key| {
            sender.send((key, origin.elapsed())).unwrap();
            let count = &mut counts.lock()[usize::from(key)];
            *count += 1;
            work(key, *count - 1)
        }));
        (queue, runs)
    }

    #[tokio::test(start_paused = true)]
    async fn requests_during_a_run_merge_into_one_run_after_it() {
        let (queue, mut runs) = start(|_, _| sleep(SECOND).map(|()| Ok(None)));
        queue.push(1);
        assert_eq!(runs.recv().await, Some((1, Duration::ZERO)));
        (0..5).for_each(|_| queue.push(1));
        queue.push_and_wait(1).await;
        assert_eq!(runs.recv().await, Some((1, SECOND)));
        assert!(timeout(100 * SECOND, runs.recv()).await.is_err());
        assert!(queue.state.lock().entries.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn news_passes_the_keys_put_behind_it_and_starves_none_of_them() {
        let (queue, mut runs) = start(|_, _| sleep(SECOND).map(|()| Ok(None)));
        queue.push_behind(0..100);
        [99].into_iter().chain(100..120).for_each(|key| queue.push(key));
        let mut order = Vec::new();
        while let Ok(Some((key, _))) = timeout(100 * SECOND, runs.recv()).await {
            order.push(key);
        }
        assert_eq!(order[..9], [99, 100, 101, 102, 103, 104, 105, 0, 106]);
        order.sort();
        assert_eq!(order, Vec::from_iter(0..120));
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_put_behind_during_its_run_runs_once_more() {
        let (queue, mut runs) = start(|_, _| sleep(SECOND).map(|()| Ok(None)));
        queue.push(1);
        runs.recv().await;
        queue.push_behind([1]);
        assert_eq!(runs.recv().await, Some((1, SECOND)));
        assert!(timeout(100 * SECOND, runs.recv()).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_that_fails_panics_or_hangs_is_retried_and_holds_up_no_other() {
        let (queue, mut runs) = start(|key, before| async move {
            match (key, before) {
                (1, 0) => std::future::pending().await,
                (1, 1) => panic!("on purpose"),
                (1, 2) => Err(anyhow!("on purpose")),
                _ => Ok(None),
            }
        });
        [1, 2, 3].into_iter().for_each(|key| queue.push(key));
        let mut seen = Vec::new();
        while let Ok(Some(run)) = timeout(100 * SECOND, runs.recv()).await {
            seen.push(run);
        }
        assert_eq!(seen.iter().map(|run| run.0).collect::<Vec<_>>(), [1, 2, 3, 1, 1, 1]);
        assert_eq!(seen[2].1, Duration::ZERO);
        assert!(seen[3].1 > 10 * SECOND);
        assert_eq!(queue.failures.get(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_cuts_short_the_wait_that_a_run_asked_for() {
        let (queue, mut runs) = start(|_, _| async { Ok(Some(5 * SECOND)) });
        queue.push(1);
        runs.recv().await;
        assert_eq!(runs.recv().await, Some((1, 5 * SECOND)));
        sleep(SECOND).await;
        queue.push(1);
        assert_eq!(runs.recv().await, Some((1, 6 * SECOND)));
        assert_eq!(runs.recv().await, Some((1, 11 * SECOND)));
    }
}
