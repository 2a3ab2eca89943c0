//! Turns the messages of successive streams into one series of changes.

use std::collections::{BTreeMap, HashMap};

use kuryr_proto::{Key, Kind};

use super::{Change, Parts};

/// Each upsert is with a digest of its bytes. Maps are encoded in the order of their keys, so equal objects have equal ones.
pub type Message = Vec<(Change, u64)>;

/// Holds a snapshot back until its marker, and works out how it differs from what the subscriber has. What is the
/// same is dropped as it arrives, so a restart of the watcher does not double the subscriber's memory.
#[derive(Default)]
pub struct Assembler {
    /// By kind, namespace and name.
    known: BTreeMap<Kind, HashMap<String, HashMap<Box<str>, Known>>>,
    /// What the snapshot under way has changed, in order.
    held_back: Option<Vec<Message>>,
    snapshots: u32,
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

    pub fn accept(&mut self, mut changes: Message, ends_snapshot: bool) -> Option<Parts> {
        let Some(mut held_back) = self.held_back.take() else {
            return Some(vec![self.note(changes)]);
        };
        changes.retain(|(change, digest)| self.check_off(change, *digest));
        changes.shrink_to_fit();
        held_back.push(changes);
        if !ends_snapshot {
            self.held_back = Some(held_back);
            return None;
        }
        held_back.insert(0, self.vanished().map(|key| (Change::Remove(key), 0)).collect());
        Some(held_back.into_iter().map(|part| self.note(part)).collect())
    }

    /// Gives what has come of the snapshot under way. If that one breaks off, the next undoes what is outdated.
    pub fn release(&mut self) -> Parts {
        let parts = self.held_back.as_mut().map(std::mem::take).unwrap_or_default();
        parts.into_iter().map(|part| self.note(part)).collect()
    }

    fn vanished(&self) -> impl Iterator<Item = Key> {
        let namespaces = self.known.iter().flat_map(|(kind, all)| all.iter().map(|it| (*kind, it)));
        namespaces.flat_map(move |(kind, (namespace, names))| {
            let names = names.iter().filter(|(_, known)| known.snapshot != self.snapshots);
            names.map(move |(name, _)| Key { kind, namespace: namespace.clone(), name: name.to_string() })
        })
    }

    /// Says whether this part of a snapshot is news. A second word of an object is, since it may undo the first.
    fn check_off(&mut self, change: &Change, digest: u64) -> bool {
        let (kind, namespace, name) = change.identity();
        let known = self.known.get_mut(&kind).and_then(|all| all.get_mut(namespace)?.get_mut(name));
        let Some(known) = known else { return true };
        let is_first = std::mem::replace(&mut known.snapshot, self.snapshots) != self.snapshots;
        !is_first || matches!(change, Change::Remove(_)) || digest != known.digest
    }

    fn note(&mut self, changes: Message) -> Vec<Change> {
        let is_news = |(change, digest): &(Change, u64)| {
            let (kind, namespace, name) = change.identity();
            let of_kind = self.known.entry(kind).or_default();
            let names = of_kind.entry(namespace.to_owned()).or_default();
            if let Change::Upsert(_) = change {
                names.insert(name.into(), Known { digest: *digest, snapshot: self.snapshots });
                return true;
            }
            let was_known = names.remove(name).is_some();
            if names.is_empty() {
                of_kind.remove(namespace);
            }
            was_known
        };
        changes.into_iter().filter(is_news).map(|(change, _)| change).collect()
    }
}

#[cfg(test)]
mod tests {
    use kuryr_proto::{Node, object::Body};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn node(name: u8, state: u8) -> Body {
        Body::Node(Node { name: name.to_string(), uid: state.to_string(), ..Default::default() })
    }

    fn message(name: u8, state: Option<u8>) -> Message {
        let upsert = |state| (Change::Upsert(node(name, state)), state.into());
        vec![state.map_or((Change::Remove(node(name, 0).key()), 0), upsert)]
    }

    #[test]
    fn a_second_snapshot_gives_only_what_vanished_or_changed_between_connections() {
        let mut assembler = Assembler::default();
        assembler.begin_snapshot();
        assert_eq!(assembler.accept(message(1, Some(0)), false), None);
        assert_eq!(assembler.accept(message(2, Some(0)), false), None);
        assert_eq!(assembler.accept(message(3, Some(0)), true).unwrap().concat().len(), 3);

        assembler.begin_snapshot();
        assert_eq!(assembler.accept(message(2, Some(0)), false), None);
        assert_eq!(assembler.held_back, Some(vec![vec![]]));
        let changes = assembler.accept(message(3, Some(1)), true);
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
                let changes = assembler.accept(message(name, state), action == 1 && !is_whole);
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
