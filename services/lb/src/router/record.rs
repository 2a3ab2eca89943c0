//! The KuryrRouter. Only the version that was read is replaced, so a replica that has lost its shard writes nothing.

use anyhow::Result;
use kube::{
    Api, Client,
    api::{DeleteParams, PostParams, Preconditions},
};
use kuryr_records::{
    KuryrRouter,
    router::{NAME, Spec},
};
use kuryr_runtime::k8s::{failed, or_gone};

#[derive(Default)]
pub struct Record {
    /// With changes that may not be saved yet.
    pub spec: Spec,
    stored: Option<KuryrRouter>,
    is_read: bool,
}

impl Record {
    pub fn doubt(&mut self) {
        self.is_read = false;
    }

    /// One that somebody has deleted is made again from what is remembered.
    pub async fn read(&mut self, client: &Client) -> Result<()> {
        if !self.is_read {
            let stored = Api::<KuryrRouter>::all(client.clone()).get_opt(NAME).await;
            self.stored = stored.map_err(failed("read the KuryrRouter"))?;
            self.stored.iter().for_each(|stored| self.spec.clone_from(&stored.spec));
            self.is_read = true;
        }
        Ok(())
    }

    /// An empty one is deleted.
    pub async fn save(&mut self, client: &Client) -> Result<()> {
        let (api, params) = (Api::<KuryrRouter>::all(client.clone()), PostParams::default());
        let written = match (&self.stored, self.spec == Spec::default()) {
            (None, true) => return Ok(()),
            (None, false) => api.create(&params, &KuryrRouter::new(NAME, self.spec.clone())).await.map(Some),
            (Some(stored), true) => {
                let read =
                    Preconditions { resource_version: stored.metadata.resource_version.clone(), uid: None };
                or_gone(api.delete(NAME, &DeleteParams::default().preconditions(read)).await).map(|()| None)
            }
            (Some(stored), false) if stored.spec == self.spec => return Ok(()),
            (Some(stored), false) => {
                let record = KuryrRouter { metadata: stored.metadata.clone(), spec: self.spec.clone() };
                api.replace(NAME, &params, &record).await.map(Some)
            }
        };
        self.is_read = written.is_ok();
        self.stored = written.map_err(failed("write the KuryrRouter"))?;
        Ok(())
    }
}
