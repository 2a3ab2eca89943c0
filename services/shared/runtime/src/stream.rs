//! The cluster as it comes from the watcher.

mod assembler;
pub mod directory;
pub mod subscription;

use kuryr_proto::{Key, object::Body};

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly all are upserts, and none is kept")]
pub enum Change {
    Upsert(Body),
    Remove(Key),
}

/// Changes that belong together. In parts, a snapshot can be freed as fast as a view is built from it.
pub type Parts = Vec<Vec<Change>>;
