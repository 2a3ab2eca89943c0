//! Turns the messages of successive streams into one series of changes.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use kuryr_proto::{Key, SubscribeResponse, object::Body};

use super::{Change, Parts};

/// Holds a snapshot back until its marker, and works out how it differs from what the subscriber has. What is the
/// same is dropped as it arrives, so a restart of the watcher does not double the subscriber's memory.
#[derive(Default)]
pub struct Assembler {
    known: HashMap<Key, Known>,
    /// What the snapshot under way has changed, in order.
    held_back: Option<Parts>,
    snapshots: u32,
    hasher: RandomState,
}

struct Known {
    digest: u64,
    /// The last snapshot that had it.
    snapshot: u32,
}

impl Assembler {
    pub fn begin_snapshot(&mut self) {
        (self.held_back, self.snapshots) = (Some(Vec::new()), self.snapshots.wrapping_add(1));
    }

    pub fn is_in_snapshot(&self) -> bool {
        self.held_back.is_some()
    }

    pub fn accept(&mut self, message: SubscribeResponse) -> Option<Parts> {
        // A newer watcher may know kinds that this release does not.
        let upserts = message.upserts.into_iter().filter_map(|object| object.body).map(Change::Upsert);
        let changes = message.removals.into_iter().map(|it| Change::Remove(it.into())).chain(upserts);
        let Some(mut held_back) = self.held_back.take() else {
            return Some(vec![self.note(changes.collect())]);
        };
        let mut part = Vec::from_iter(changes.filter(|change| self.check_off(change)));
        part.shrink_to_fit();
        held_back.push(part);
        if !message.snapshot_complete {
            self.held_back = Some(held_back);
            return None;
        }
        let vanished = self.known.iter().filter(|(_, known)| known.snapshot != self.snapshots);
        held_back.insert(0, vanished.map(|(key, _)| Change::Remove(key.clone())).collect());
        Some(held_back.into_iter().map(|part| self.note(part)).collect())
    }

    /// Gives what has come of the snapshot under way. If that one breaks off, the next undoes what is outdated.
    pub fn release(&mut self) -> Parts {
        let parts = self.held_back.as_mut().map(std::mem::take).unwrap_or_default();
        parts.into_iter().map(|part| self.note(part)).collect()
    }

    /// Says whether this part of a snapshot is news. A second word of an object is, since it may undo the first.
    fn check_off(&mut self, change: &Change) -> bool {
        let (key, body) = match change {
            Change::Upsert(body) => (&body.key(), Some(body)),
            Change::Remove(key) => (key, None),
        };
        let Some(known) = self.known.get_mut(key) else { return true };
        let is_first = std::mem::replace(&mut known.snapshot, self.snapshots) != self.snapshots;
        !is_first || body.is_none_or(|body| digest(&self.hasher, body) != known.digest)
    }

    fn note(&mut self, mut changes: Vec<Change>) -> Vec<Change> {
        changes.retain(|change| match change {
            Change::Remove(key) => self.known.remove(key).is_some(),
            Change::Upsert(body) => {
                let known = Known { digest: digest(&self.hasher, body), snapshot: self.snapshots };
                self.known.insert(body.key(), known);
                true
            }
        });
        changes
    }
}

/// Maps are encoded in the order of their keys, so equal objects have equal bytes.
fn digest(hasher: &RandomState, body: &Body) -> u64 {
    let mut bytes = Vec::with_capacity(1024);
    body.encode(&mut bytes);
    hasher.hash_one(bytes)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use kuryr_proto::{Node, Object};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn node(name: u8, state: u8) -> Body {
        Body::Node(Node { name: name.to_string(), uid: state.to_string(), ..Default::default() })
    }

    fn message(name: u8, state: Option<u8>, snapshot_complete: bool) -> SubscribeResponse {
        SubscribeResponse {
            upserts: state.map(|state| Object { body: Some(node(name, state)) }).into_iter().collect(),
            removals: state.is_none().then(|| node(name, 0).key().into()).into_iter().collect(),
            snapshot_complete,
            ..Default::default()
        }
    }

    #[test]
    fn a_second_snapshot_gives_only_what_vanished_or_changed_between_connections() {
        let mut assembler = Assembler::default();
        assembler.begin_snapshot();
        assert_eq!(assembler.accept(message(1, Some(0), false)), None);
        assert_eq!(assembler.accept(message(2, Some(0), false)), None);
        assert_eq!(assembler.accept(message(3, Some(0), true)).unwrap().concat().len(), 3);

        assembler.begin_snapshot();
        assert_eq!(assembler.accept(message(2, Some(0), false)), None);
        assert_eq!(assembler.held_back, Some(vec![vec![]]));
        let changes = assembler.accept(message(3, Some(1), true));
        assert_eq!(changes.unwrap().concat(), [Change::Remove(node(1, 0).key()), Change::Upsert(node(3, 1))]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn however_streams_are_cut_the_subscriber_has_what_the_last_whole_one_said(
            steps in prop::collection::vec((0..6u8, 0..3u8, prop::option::of(0..2u8)), 0..60),
            is_eager: bool,
        ) {
            let (mut assembler, mut said, mut copy) = (Assembler::default(), BTreeMap::new(), BTreeMap::new());
            let mut is_whole = false;
            assembler.begin_snapshot();
            for (action, name, state) in steps {
                if action == 0 {
                    (said, is_whole) = (BTreeMap::new(), false);
                    assembler.begin_snapshot();
                }
                said.remove(&node(name, 0).key());
                said.extend(state.map(|state| (node(name, 0).key(), node(name, state))));
                let changes = assembler.accept(message(name, state, action == 1 && !is_whole));
                is_whole |= action == 1;
                prop_assert_eq!(changes.is_some(), is_whole);
                let changes = changes.or_else(|| is_eager.then(|| assembler.release()));
                for change in changes.into_iter().flatten().flatten() {
                    match change {
                        Change::Upsert(body) => drop(copy.insert(body.key(), body)),
                        Change::Remove(key) => prop_assert!(copy.remove(&key).is_some()),
                    }
                }
                prop_assert!(!is_whole || copy == said);
            }
        }
    }
}
