//! Pods' names as keys.

use std::{borrow::Borrow, cmp::Ordering, sync::Arc};

use kuryr_proto::{ObjectName, Pod};
use kuryr_records::ledger::Holder;

/// One copy serves all maps and queues that have an entry for every pod.
pub type PodName = Arc<ObjectName>;

/// Finds an entry without a copy of its name being made. A plan does that several times for each port.
pub(super) trait Named {
    fn name(&self) -> (&str, &str);
}

macro_rules! named {
    ($($type:ty),*) => {$(
        impl Named for $type {
            fn name(&self) -> (&str, &str) {
                (&self.namespace, &self.name)
            }
        }
    )*};
}

named!(ObjectName, Pod, Holder);

impl Borrow<dyn Named> for PodName {
    fn borrow(&self) -> &(dyn Named + 'static) {
        &**self
    }
}

impl Ord for dyn Named {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name().cmp(&other.name())
    }
}

impl PartialOrd for dyn Named {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for dyn Named {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for dyn Named {}
