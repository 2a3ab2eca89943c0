//! The pods of one node. A plan looks up the pod of each port several times, so that takes one step.

use std::{hash::BuildHasher, sync::Arc};

use hashbrown::{DefaultHashBuilder, HashTable};
use kuryr_proto::{ObjectName, Pod};

use crate::desired::DesiredPorts;

#[derive(Clone, Debug)]
pub struct Resident {
    /// Without its labels and named ports.
    pub pod: Arc<Pod>,
    /// `None` once it has finished.
    pub desired: Option<Arc<DesiredPorts>>,
}

/// In no order.
#[derive(Clone, Debug, Default)]
pub struct Residents {
    table: HashTable<Resident>,
    hasher: DefaultHashBuilder,
}

impl Resident {
    fn name(&self) -> (&str, &str) {
        (&self.pod.namespace, &self.pod.name)
    }
}

impl Residents {
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Resident> {
        self.table.iter()
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&Resident> {
        self.table.find(self.hasher.hash_one((namespace, name)), |it| it.name() == (namespace, name))
    }

    fn get_mut(&mut self, name: (&str, &str)) -> Option<&mut Resident> {
        self.table.find_mut(self.hasher.hash_one(name), |it| it.name() == name)
    }

    /// It takes over the desired ports of a namesake, until they are worked out again.
    pub fn insert(&mut self, pod: Arc<Pod>) {
        if let Some(known) = self.get_mut((&pod.namespace, &pod.name)) {
            known.pod = pod;
            return;
        }
        let (new, hash) = (Resident { pod, desired: None }, |it: &Resident| self.hasher.hash_one(it.name()));
        self.table.insert_unique(hash(&new), new, hash);
    }

    pub fn remove(&mut self, key: &ObjectName) {
        let name = (&*key.namespace, &*key.name);
        if let Ok(entry) = self.table.find_entry(self.hasher.hash_one(name), |it| it.name() == name) {
            entry.remove();
        }
    }

    /// Gives those that it had.
    pub fn set_desired(
        &mut self,
        key: &ObjectName,
        desired: Option<Arc<DesiredPorts>>,
    ) -> Option<Arc<DesiredPorts>> {
        std::mem::replace(&mut self.get_mut((&key.namespace, &key.name))?.desired, desired)
    }
}
