//! Adds the KuryrNetwork that a namespace lacks, and keeps the spares' records to the settings.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use kuryr_proto::{self as proto, ObjectName};
use kuryr_records::{
    KuryrNetwork,
    network::{FINALIZER, Spec},
};
use kuryr_runtime::{
    controller::{Context, Controller, Outcome},
    stream::store::{Conflict, Edit, RecordStore},
};

use super::growth::{missing_spare, next_network, surplus_spare};
use crate::{desired::tenant::Tenant, index::Shared, live::API_DEADLINE};

const SECOND_LOOK: Duration = Duration::from_secs(2);

pub struct NamespaceController {
    pub index: Shared,
    pub records: Arc<RecordStore<proto::KuryrNetwork>>,
}

impl Controller for NamespaceController {
    const NAME: &str = "namespace";
    const DEADLINE: Duration = API_DEADLINE;
    type Key = String;
    type State = ();
    type Message = ();

    fn keys(&self) -> Vec<String> {
        self.index.lock().namespace_names()
    }

    async fn reconcile(&self, (): &mut (), Context { key: name, .. }: &Context<Self>) -> Outcome {
        let surplus = surplus_spare(&self.index.lock(), name);
        if let Some(spare) = surplus {
            self.records.write(&ObjectName::new(name, &spare.name), Some(&spare), Edit::Delete).await?;
            return Ok(Some(SECOND_LOOK));
        }
        let mut record = {
            let index = self.index.lock();
            let Some(wanted) = next_network(&index, name).or_else(|| missing_spare(&index, name)) else {
                return Ok(None);
            };
            let tenant = Tenant::new(index.inputs(), name);
            let project_id = tenant.network_project().ok();
            let ns_labels = tenant.namespace.map(|it| it.labels.clone());
            let spec = Spec { ns_name: Some(name.clone()), project_id, ns_labels, ..Spec::default() };
            KuryrNetwork::new(&wanted, spec)
        };
        record.finalizers_mut().push(FINALIZER.to_owned());
        match self.records.write(&ObjectName::new(name, &record.name_any()), None, Edit::Put(record)).await {
            Err(error) if error.is::<Conflict>() => Ok(Some(SECOND_LOOK)),
            written => written.map(|_| None),
        }
    }
}
