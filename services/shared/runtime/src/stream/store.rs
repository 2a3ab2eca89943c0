//! Keeps an index up to date with one kind of our own records, from three sources: the watcher's stream, this
//! process's writes, and live reads.
//!
//! The stream wins, even with a lower version, as after a restore of etcd. The exception is a record that this process
//! has written or read, until the stream has caught up with that. Whatever leaves the order in doubt causes a live read.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream};
use kube::{
    Client, Resource,
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use kuryr_proto::ObjectName;
use kuryr_records::Record;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{Change, shared::SharedIndex};
use crate::{
    Service,
    k8s::{failed, status},
};

/// How long the stream may take to show an own write. It says nothing of a record that came and went unseen.
const ECHO: Duration = Duration::from_secs(30);
const PARALLEL_READS: usize = 8;

/// Records by name, with `None` for one that is gone.
pub type Updates<K> = Vec<(ObjectName, Option<Arc<K>>)>;

pub enum Edit<K: Record> {
    /// Creates the record, or replaces the version that was read.
    Put(K::Object),
    /// A merge patch of the version that was read.
    Patch(Value),
    /// A merge patch of whatever version there is.
    Amend(Value),
    /// Of the version that was read.
    Delete,
}

/// The error of a write that lost to another. The index has the winner by then.
#[derive(Debug)]
pub struct Conflict(String);

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "its {} has changed meanwhile", self.0)
    }
}

impl std::error::Error for Conflict {}

/// One record's versions, in which `None` means that it does not exist.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Versions {
    streamed: Option<u64>,
    /// What the index has in place of that, and when to ask the API server about it.
    own: Option<(Option<u64>, Instant)>,
}

impl Versions {
    fn indexed(&self) -> Option<u64> {
        self.own.map_or(self.streamed, |(version, _)| version)
    }

    /// Whether the index gets this word of the stream.
    fn hear(&mut self, version: Option<u64>, now: Instant) -> bool {
        self.streamed = version;
        let Some((own, due)) = &mut self.own else { return true };
        let is_later = own.is_some() && version > *own;
        if is_later || version == *own {
            self.own = None;
        } else if own.is_none() || version.is_none() {
            // A removal has no version.
            *due = now;
        }
        is_later
    }

    /// Whether the index gets the answer to a call that began when it had `before`.
    fn learn(&mut self, before: Option<u64>, version: Option<u64>, now: Instant) -> bool {
        let indexed = self.indexed();
        let was_overtaken = indexed != before;
        if was_overtaken && version.is_some() && indexed >= version {
            return false;
        }
        let is_in_doubt = was_overtaken && indexed.is_none() != version.is_none();
        self.own =
            (version != self.streamed).then_some((version, if is_in_doubt { now } else { now + ECHO }));
        version != indexed
    }
}

pub struct RecordStore<K> {
    client: Client,
    /// The index is called under this lock, so that it gets updates in the order in which they were judged.
    versions: Mutex<HashMap<ObjectName, Versions>>,
    index: Box<dyn Fn(Updates<K>) + Send + Sync>,
    doubted: Notify,
}

impl<K: Record> RecordStore<K> {
    /// `apply` takes records into the index.
    pub fn start<I: Send + 'static, T: 'static>(
        service: &mut Service,
        client: &Client,
        index: &Arc<SharedIndex<I, T>>,
        apply: fn(&mut I, Updates<K>) -> T,
    ) -> Arc<Self> {
        let (client, shared) = (client.clone(), index.clone());
        let index = Box::new(move |updates| shared.change(|index| apply(index, updates)));
        let store = Arc::new(Self { client, versions: Mutex::default(), index, doubted: Notify::new() });
        service.spawn(store.clone().settle_doubts());
        store
    }

    /// Takes in the changes of its own kind, and gives back the others.
    pub fn observe(&self, mut changes: Vec<Change>) -> Vec<Change> {
        let (mut all, mut updates, now) = (self.versions.lock(), Vec::new(), Instant::now());
        for change in changes.extract_if(.., |change| change.kind() == K::KIND) {
            let (key, body) = change.into_parts();
            let (name, version) = (key.into(), body.as_ref().map(K::version_of));
            let versions = all.entry(ObjectName::clone(&name)).or_default();
            let is_news = versions.hear(version, now);
            self.review(&mut all, &name, now);
            updates.extend(is_news.then(|| (name, body.and_then(K::from_stream).map(Arc::new))));
        }
        if !updates.is_empty() {
            (self.index)(updates);
        }
        changes
    }

    /// `read` is the record on which the edit rests. Gives the record as it is afterwards, or fails with [`Conflict`].
    pub async fn write(&self, name: &ObjectName, read: Option<&K>, edit: Edit<K>) -> Result<Option<Arc<K>>> {
        let (api, before, kind) = (Self::api(name), self.indexed(name), K::Object::kind(&()));
        let version = read.map(|record| record.version().to_string());
        let merge = |patch| api.patch(&name.name, &PatchParams::default(), &Patch::Merge::<Value>(patch));
        let (is_delete, mut whole) = (matches!(edit, Edit::Delete), None);
        let request = match edit {
            Edit::Put(mut object) => {
                object.meta_mut().resource_version = version;
                let (params, body) = (PostParams::default(), serde_json::to_string(&object)?);
                let body = whole.insert((object, body)).1.clone().into_bytes();
                if read.is_some() {
                    api.replace(&name.name, &params, body)
                } else {
                    api.create(&params, body)
                }
            }
            Edit::Patch(mut patch) => {
                patch["metadata"]["resourceVersion"] = json!(version);
                merge(patch)
            }
            Edit::Amend(patch) => merge(patch),
            Edit::Delete => {
                let only_this = Preconditions { resource_version: version, uid: None };
                api.delete(&name.name, &DeleteParams::default().preconditions(only_this))
            }
        };
        let record = match self.client.request_text(request?).await {
            Ok(_) if is_delete => None,
            Ok(reply) => Some(match whole {
                Some((object, request)) => K::as_written(object, &request, &reply)?,
                None => K::from_json(&reply)?,
            }),
            Err(error) if status(&error) == Some(404) && is_delete => None,
            Err(error) if status(&error) == Some(409) || (status(&error) == Some(404) && read.is_some()) => {
                self.read(name).await?;
                return Err(Conflict(kind.into()).into());
            }
            Err(error) => return Err(failed(&format!("write its {kind}"))(error)),
        };
        Ok(self.learn(name, before, record))
    }

    /// Asks the API server, and tells the index too.
    pub async fn read(&self, name: &ObjectName) -> Result<Option<Arc<K>>> {
        let before = self.indexed(name);
        let what = format!("read its {}", K::Object::kind(&()));
        let request = Self::api(name).get(&name.name, &GetParams::default())?;
        let record = match self.client.request_text(request).await {
            Err(error) if status(&error) == Some(404) => None,
            text => Some(K::from_json(&text.map_err(failed(&what))?)?),
        };
        Ok(self.learn(name, before, record))
    }

    fn api(name: &ObjectName) -> Request {
        Request::new(K::Object::url_path(&(), Some(name.namespace.as_str()).filter(|it| !it.is_empty())))
    }

    fn indexed(&self, name: &ObjectName) -> Option<u64> {
        self.versions.lock().get(name)?.indexed()
    }

    fn learn(&self, name: &ObjectName, before: Option<u64>, record: Option<K>) -> Option<Arc<K>> {
        let (mut all, now, record) = (self.versions.lock(), Instant::now(), record.map(Arc::new));
        if all.entry(name.clone()).or_default().learn(before, record.as_ref().map(|it| it.version()), now) {
            (self.index)(vec![(name.clone(), record.clone())]);
        }
        self.review(&mut all, name, now);
        record
    }

    fn review(&self, all: &mut HashMap<ObjectName, Versions>, name: &ObjectName, now: Instant) {
        match all[name] {
            Versions { streamed: None, own: None } => drop(all.remove(name)),
            Versions { own: Some((_, due)), .. } if due <= now => self.doubted.notify_one(),
            _ => {}
        }
    }

    async fn settle_doubts(self: Arc<Self>) -> Result<()> {
        loop {
            let _ = timeout(ECHO / 10, self.doubted.notified()).await;
            let is_due = |versions: &Versions| versions.own.is_some_and(|(_, due)| due <= Instant::now());
            let due =
                Vec::from_iter(self.versions.lock().iter().filter(|it| is_due(it.1)).map(|it| it.0.clone()));
            let store = &self;
            let read = |name| async move {
                if let Err(error) = store.read(&name).await {
                    tracing::warn!("{name}: {error:#}; will try again");
                }
            };
            stream::iter(due).for_each_concurrent(PARALLEL_READS, read).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn the_stream_wins_with_a_lower_version_unless_it_has_yet_to_show_an_own_write() {
        let (mut versions, now) = (Versions::default(), Instant::now());
        assert!(versions.hear(Some(5), now) && versions.hear(Some(3), now));
        assert!(versions.learn(Some(3), Some(9), now));
        assert!(!versions.hear(Some(7), now) && !versions.hear(Some(9), now));
        assert!(versions.hear(Some(2), now));
    }

    #[test]
    fn a_live_read_wins_over_a_higher_version_that_a_restore_has_undone() {
        let (mut versions, now) = (Versions { streamed: Some(50), own: None }, Instant::now());
        assert!(versions.learn(Some(50), Some(10), now));
        assert_eq!(versions.indexed(), Some(10));
    }

    #[test]
    fn an_answer_that_the_stream_has_overtaken_is_dropped() {
        let (mut versions, now) = (Versions::default(), Instant::now());
        assert!(versions.hear(Some(8), now) && !versions.learn(None, Some(7), now));
        assert_eq!(versions, Versions { streamed: Some(8), own: None });
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Each step is a write or delete by us or another, a late answer, a word of the stream, or a restore.
        #[test]
        fn the_index_ends_with_what_the_api_server_has(steps in prop::collection::vec((0..6u8, any::<bool>()), 0..40)) {
            let (mut versions, mut index, now) = (Versions::default(), None, Instant::now());
            let (mut history, mut streamed, mut clock, mut answers) = (vec![None], 0, 0, Vec::new());
            for (step, exists) in steps.into_iter().chain([(2, true); 40]).chain([(4, false)]) {
                let last = history.len() - 1;
                match step {
                    0 | 1 => {
                        clock += 1;
                        history.push(exists.then_some(clock));
                        answers.extend((step == 0).then(|| (versions.indexed(), history[last + 1])));
                    }
                    2 => if let Some((before, version)) = answers.pop() && versions.learn(before, version, now) {
                        index = version;
                    },
                    5 => history.push(history[last / 2]),
                    _ => {
                        streamed = if step == 3 { last.min(streamed + 1) } else { last };
                        if history[streamed] != versions.streamed && versions.hear(history[streamed], now) {
                            index = history[streamed];
                        }
                    }
                }
                prop_assert_eq!(index, versions.indexed());
            }
            let truth = history[history.len() - 1];
            if versions.own.is_some() && versions.learn(index, truth, now) {
                index = truth;
            }
            prop_assert_eq!((index, versions.own), (truth, None));
        }
    }
}
