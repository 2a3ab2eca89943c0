//! Runs a controller: one reconcile per key at a time, only for this replica's shards, each key with its own state.

use std::{collections::HashMap, ops::Deref, sync::Arc, time::Duration};

use anyhow::Error;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;

use super::queue::{Key, Outcome, Queue, contained};
use crate::{
    Service,
    sharding::shards::{Shards, Tenure},
};

/// Its fields are all that it may touch. Others reach it through its [`Handle`].
pub trait Controller: Send + Sync + Sized + 'static {
    /// That of its queue's metrics.
    const NAME: &str;
    /// For one reconcile.
    const DEADLINE: Duration;
    type Key: Key + Sync;
    /// What is remembered of one key. It is lost when the key's shard moves, and takes no room while it is the default.
    type State: Default + PartialEq + Send;
    type Message: Send;

    /// `None` if every replica works on the key.
    fn shard_key(&self, key: &Self::Key) -> Option<String> {
        Some(key.to_string())
    }

    /// All that there are. They are reconciled at the start, and when shards move.
    fn keys(&self) -> Vec<Self::Key>;

    /// Those of them that somebody waits for.
    fn urgent_keys(&self) -> Vec<Self::Key> {
        Vec::new()
    }

    /// Called before the key's next reconcile.
    fn receive(_: &mut Self::State, _: Self::Message) {}

    /// Called in place of a reconcile, for a key that is another replica's.
    fn abandon(&self, _: &Self::Key) {}

    fn reconcile(&self, state: &mut Self::State, cx: &Context<Self>) -> impl Future<Output = Outcome> + Send;
}

struct Slot<C: Controller> {
    tenure: Option<Tenure>,
    /// `None` during a reconcile.
    state: Option<C::State>,
    /// A job's result comes with the tenure that started the job, and is of no use to a later one.
    inbox: Vec<(Option<Tenure>, C::Message)>,
}

impl<C: Controller> Default for Slot<C> {
    fn default() -> Self {
        Self { tenure: None, state: Some(C::State::default()), inbox: Vec::new() }
    }
}

impl<C: Controller> Slot<C> {
    /// A sweep leaves one for every key, and a list would make room for four.
    fn post(&mut self, tenure: Option<Tenure>, message: C::Message) {
        self.inbox.reserve_exact(usize::from(self.inbox.is_empty()));
        self.inbox.push((tenure, message));
    }
}

/// A controller's queue, and the way to send it messages.
pub struct Handle<C: Controller> {
    queue: Arc<Queue<C::Key>>,
    slots: Arc<Mutex<HashMap<C::Key, Slot<C>>>>,
}

impl<C: Controller> Clone for Handle<C> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), slots: self.slots.clone() }
    }
}

impl<C: Controller> Deref for Handle<C> {
    type Target = Arc<Queue<C::Key>>;

    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl<C: Controller> Handle<C> {
    pub fn new(registry: &mut Registry) -> Self {
        Self { queue: Queue::new(C::NAME, registry), slots: Arc::default() }
    }

    pub fn send(&self, key: C::Key, message: C::Message) {
        self.leave(key.clone(), message);
        self.push(key);
    }

    /// As `send`, for a sweep, which then queues all keys at its own pace.
    pub fn leave(&self, key: C::Key, message: C::Message) {
        self.slots.lock().entry(key).or_default().post(None, message);
    }

    /// What `show` makes of each key that has a state. It gets `None` for one that is being reconciled.
    pub fn inspect<T>(&self, show: impl Fn(&C::Key, Option<&C::State>) -> Option<T>) -> Vec<T> {
        self.slots.lock().iter().filter_map(|(key, slot)| show(key, slot.state.as_ref())).collect()
    }

    /// Starts the controller. It lets the reconciles under way finish when the service stops.
    pub fn run(&self, service: &mut Service, shards: &Shards, workers: usize, controller: C) -> Arc<C> {
        let (controller, queue) = (Arc::new(controller), self.queue.clone());
        service.health.report(move || queue.problems());

        let (handle, own, mut moving) = (self.clone(), controller.clone(), shards.clone());
        service.spawn(async move {
            loop {
                handle.push_all(own.urgent_keys());
                handle.push_behind(own.keys().into_iter().chain(handle.inspect(|key, _| Some(key.clone()))));
                moving.changed().await;
            }
        });
        let (handle, own, shards) = (self.clone(), controller.clone(), shards.clone());
        let reconcile = move |key| handle.clone().reconcile(own.clone(), shards.clone(), key);
        let work = self.queue.clone().run(workers, C::DEADLINE, service.stop.clone(), reconcile);
        service.spawn_draining(async {
            work.await;
            Ok(())
        });
        controller
    }

    async fn reconcile(self, controller: Arc<C>, shards: Shards, key: C::Key) -> Outcome {
        let shard_key = controller.shard_key(&key);
        let tenure = shard_key.as_ref().and_then(|it| shards.tenure(it));
        if shard_key.is_some() && tenure.is_none() {
            self.slots.lock().remove(&key);
            controller.abandon(&key);
            return Ok(None);
        }
        let state = {
            let mut slots = self.slots.lock();
            let slot = slots.entry(key.clone()).or_default();
            let is_same = std::mem::replace(&mut slot.tenure, tenure) == tenure;
            slot.state.take().filter(|_| is_same).unwrap_or_default()
        };
        let cx = Context { key, handle: self, shards, shard_key, tenure };
        let mut lent = Lent { cx: &cx, state };
        cx.receive(&mut lent.state);
        controller.reconcile(&mut lent.state, &cx).await
    }
}

/// Returns a state to its slot, also after a panic or at the deadline.
struct Lent<'a, C: Controller> {
    cx: &'a Context<C>,
    state: C::State,
}

impl<C: Controller> Drop for Lent<'_, C> {
    fn drop(&mut self) {
        let (state, mut slots) = (std::mem::take(&mut self.state), self.cx.handle.slots.lock());
        match slots.get_mut(&self.cx.key) {
            Some(slot) if !slot.inbox.is_empty() || state != C::State::default() => slot.state = Some(state),
            _ => drop(slots.remove(&self.cx.key)),
        }
    }
}

/// One reconcile.
pub struct Context<C: Controller> {
    pub key: C::Key,
    handle: Handle<C>,
    shards: Shards,
    shard_key: Option<String>,
    tenure: Option<Tenure>,
}

impl<C: Controller> Context<C> {
    /// Takes in the messages that have come. The runner does so before each reconcile.
    pub fn receive(&self, state: &mut C::State) {
        let inbox = self.handle.slots.lock().get_mut(&self.key).map(|slot| std::mem::take(&mut slot.inbox));
        for (_, message) in inbox.into_iter().flatten().filter(|(of, _)| of.is_none() || *of == self.tenure) {
            C::receive(state, message);
        }
    }

    /// False once the key's shard has been lost, however briefly.
    pub fn is_held(&self) -> bool {
        self.shard_key.as_ref().and_then(|it| self.shards.tenure(it)) == self.tenure
    }

    /// Runs a job apart from the key's reconciles. It always ends in a message: if it panics or passes `deadline`,
    /// the one that `broken` makes.
    pub fn spawn(
        &self,
        deadline: Duration,
        job: impl Future<Output = C::Message> + Send + 'static,
        broken: impl FnOnce(Error) -> C::Message + Send + 'static,
    ) {
        let (handle, key, tenure) = (self.handle.clone(), self.key.clone(), self.tenure);
        tokio::spawn(async move {
            let message = contained(deadline, job).await.unwrap_or_else(broken);
            handle.slots.lock().entry(key.clone()).or_default().post(tenure, message);
            handle.push(key);
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::{sync::mpsc, time::sleep};

    use super::*;
    use crate::{Stop, sharding::shards::tests::Grants};

    const SECOND: Duration = Duration::from_secs(1);

    /// Reports its state, which is all messages so far. Some messages make it do more.
    struct Diary(mpsc::UnboundedSender<Vec<String>>);

    impl Controller for Diary {
        const NAME: &str = "diary";
        const DEADLINE: Duration = SECOND;
        type Key = u8;
        type State = Vec<String>;
        type Message = String;

        fn keys(&self) -> Vec<u8> {
            Vec::new()
        }

        fn receive(state: &mut Vec<String>, message: String) {
            state.push(message);
        }

        async fn reconcile(&self, state: &mut Vec<String>, cx: &Context<Self>) -> Outcome {
            let broken = |error: Error| error.to_string();
            match state.pop_if(|last| last.ends_with('!')).as_deref() {
                Some("panicking job!") => cx.spawn(5 * SECOND, async { panic!("on purpose") }, broken),
                Some("hanging job!") => cx.spawn(5 * SECOND, std::future::pending(), broken),
                Some("panic!") => panic!("on purpose"),
                Some("hang!") => std::future::pending().await,
                Some("forget!") => state.clear(),
                _ => {}
            }
            Ok(self.0.send(state.clone()).map(|()| None)?)
        }
    }

    struct Rig(Handle<Diary>, Grants, mpsc::UnboundedReceiver<Vec<String>>, #[expect(unused)] Service);

    impl Rig {
        fn new() -> Self {
            let (mut service, grants) = (Service::new("test", Stop::new()), Grants::default());
            let (handle, (sender, states)) = (Handle::new(&mut service.registry), mpsc::unbounded_channel());
            grants.hold(true);
            handle.run(&mut service, &grants.shards(), 1, Diary(sender));
            Self(handle, grants, states, service)
        }

        /// The last state that is reported once all is quiet.
        async fn after(&mut self, messages: &[&str]) -> Option<String> {
            messages.iter().for_each(|message| self.0.send(1, message.to_string()));
            sleep(60 * SECOND).await;
            std::iter::from_fn(|| self.2.try_recv().ok()).last().map(|state| state.join(", "))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_job_that_panics_or_hangs_ends_in_a_message() {
        assert_eq!(Rig::new().after(&["panicking job!"]).await.unwrap(), "it panicked");
        assert_eq!(Rig::new().after(&["hanging job!"]).await.unwrap(), "no result in 5s");
    }

    #[tokio::test(start_paused = true)]
    async fn a_state_outlasts_a_reconcile_that_panics_or_hangs_and_takes_no_room_once_it_is_blank() {
        let mut rig = Rig::new();
        assert_eq!(rig.after(&["a", "panic!"]).await.unwrap(), "a");
        assert_eq!(rig.after(&["b", "hang!"]).await.unwrap(), "a, b");
        rig.after(&["forget!"]).await;
        assert!(rig.0.slots.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_state_and_its_jobs_results_go_with_the_shard_even_if_that_comes_straight_back() {
        let mut rig = Rig::new();
        ["a", "hanging job!"].into_iter().for_each(|message| rig.0.send(1, message.into()));
        sleep(SECOND).await;
        rig.1.hold(true);
        assert_eq!(rig.after(&["b"]).await.unwrap(), "b");
        rig.1.hold(false);
        assert_eq!(rig.after(&["c"]).await, None);
        assert!(rig.0.slots.lock().is_empty());
    }
}
