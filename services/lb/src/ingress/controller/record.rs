//! The KuryrRouter. Only the version that was read is replaced, so a replica that has lost its shard writes nothing.

use std::sync::Arc;

use anyhow::Result;
use kuryr_proto::ObjectName;
use kuryr_records::{
    KuryrRouter, Record as _, StoredRouter,
    router::{NAME, Spec},
};
use kuryr_runtime::stream::store::{Edit, RecordStore};

type Store = RecordStore<StoredRouter>;

#[derive(Default, PartialEq)]
pub struct Record {
    /// With changes that may not be saved yet.
    pub spec: Spec,
    stored: Option<Arc<StoredRouter>>,
    is_read: bool,
}

impl Record {
    /// The index has only its version. One that somebody has deleted is made again from what is remembered.
    pub async fn read(&mut self, store: &Store, indexed: Option<&StoredRouter>) -> Result<()> {
        let known = self.stored.as_deref().map(StoredRouter::version);
        if !self.is_read || indexed.map(StoredRouter::version) != known {
            (self.stored, self.is_read) = (store.read(&ObjectName::new("", NAME)).await?, true);
            self.stored.iter().flat_map(|it| &it.spec).for_each(|spec| self.spec.clone_from(spec));
        }
        Ok(())
    }

    /// An empty one is deleted.
    pub async fn save(&mut self, store: &Store) -> Result<()> {
        let stored = self.stored.as_ref().and_then(|it| it.spec.as_ref());
        let edit = match (stored, self.spec == Spec::default()) {
            (None, true) => return Ok(()),
            (Some(_), true) => Edit::Delete,
            (Some(stored), false) if *stored == self.spec => return Ok(()),
            (_, false) => Edit::Put(KuryrRouter::new(NAME, self.spec.clone())),
        };
        self.stored = store.write(&ObjectName::new("", NAME), self.stored.as_deref(), edit).await?;
        Ok(())
    }
}
