//! A service's index, as its tasks share it.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

/// Each change says what it has touched, and `wake` queues that.
pub struct SharedIndex<Index, Touched> {
    index: Mutex<Index>,
    wake: OnceLock<Box<dyn Fn(Touched) + Send + Sync>>,
}

impl<Index, Touched> SharedIndex<Index, Touched> {
    pub fn new(index: Index) -> Arc<Self> {
        Arc::new(Self { index: Mutex::new(index), wake: OnceLock::new() })
    }

    /// Call it once: after the first snapshot, which is no news, and before the controllers run. `wake` is called under
    /// the lock, so whoever sees a change also finds the messages about it.
    pub fn wake_with(&self, wake: impl Fn(Touched) + Send + Sync + 'static) {
        self.wake.get_or_init(|| Box::new(wake));
    }

    /// To read it.
    pub fn lock(&self) -> MutexGuard<'_, Index> {
        self.index.lock()
    }

    pub fn change(&self, change: impl FnOnce(&mut Index) -> Touched) {
        let mut index = self.lock();
        let touched = change(&mut index);
        if let Some(wake) = self.wake.get() {
            wake(touched);
        }
    }
}
