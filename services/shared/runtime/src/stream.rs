//! The cluster as it comes from the watcher.

mod assembler;
pub mod directory;
pub mod holders;
pub mod shared;
pub mod store;
pub mod subscription;

use kuryr_proto::{Key, Kind, object::Body};

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly all are upserts, and none is kept")]
pub enum Change {
    Upsert(Body),
    Remove(Key),
}

impl Change {
    pub fn kind(&self) -> Kind {
        self.identity().0
    }

    fn identity(&self) -> (Kind, &str, &str) {
        match self {
            Self::Upsert(body) => body.identity(),
            Self::Remove(key) => (key.kind, &key.namespace, &key.name),
        }
    }

    /// With `None` for a removal.
    pub fn into_parts(self) -> (Key, Option<Body>) {
        match self {
            Self::Upsert(body) => (body.key(), Some(body)),
            Self::Remove(key) => (key, None),
        }
    }
}

/// Changes that belong together. In parts, a snapshot can be freed as fast as an index is built from it.
pub type Parts = Vec<Vec<Change>>;
