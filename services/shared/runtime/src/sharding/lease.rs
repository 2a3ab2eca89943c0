//! Leases: each replica keeps one of its own fresh, and judges the others' by its own clock.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use anyhow::{Result, anyhow};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, Preconditions},
};
use tokio::time::{Instant, timeout};

use crate::{
    k8s::{describe, status, version},
    process::health::Health,
};

pub const ROLE_LABEL: &str = "kuryr.openstack.org/role";

/// On a replica's own Lease: what is not well, one a line.
pub const TROUBLES: &str = "kuryr.openstack.org/troubles";

/// A Lease that has not changed for this long is a dead replica's.
pub const DURATION: Duration = Duration::from_secs(8);
pub const RENEWAL: Duration = Duration::from_secs(2);
const CALL_DEADLINE: Duration = Duration::from_secs(4);

/// The Leases of one role, such as the watchers.
#[derive(Clone)]
pub struct Leases {
    api: Api<Lease>,
    role: &'static str,
    pub(crate) health: Health,
}

impl Leases {
    pub fn new(client: Client, namespace: &str, role: &'static str) -> Self {
        Self { api: Api::namespaced(client, namespace), role, health: Health::default() }
    }

    pub(crate) fn api(&self) -> &Api<Lease> {
        &self.api
    }

    pub(crate) fn selector(&self) -> String {
        format!("{ROLE_LABEL}={}", self.role)
    }

    pub(crate) fn name(&self, suffix: &str) -> String {
        format!("kuryr-{}-{suffix}", self.role)
    }

    /// A name for this process's own Lease, which no earlier or later process has.
    pub(crate) fn new_identity(&self) -> String {
        self.name(&format!("replica-{:012x}", fastrand::u64(..1 << 48)))
    }

    pub(crate) async fn list(&self) -> Result<Vec<Lease>> {
        Ok(call("list Leases", self.api.list(&ListParams::default().labels(&self.selector()))).await?.items)
    }

    pub(crate) fn draft(&self, name: String, annotations: BTreeMap<String, String>) -> Lease {
        let labels = BTreeMap::from([(ROLE_LABEL.to_owned(), self.role.to_owned())]);
        let (name, labels, annotations) = (Some(name), Some(labels), Some(annotations));
        Lease { metadata: ObjectMeta { name, labels, annotations, ..Default::default() }, spec: None }
    }

    /// Creates the Lease, or replaces the version that was read. `None` if someone else wrote first.
    pub(crate) async fn write(&self, mut lease: Lease, holder: Option<&str>) -> Result<Option<Lease>> {
        lease.spec = Some(LeaseSpec {
            holder_identity: holder.map(str::to_owned),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(crate::process::clock::now())),
            ..Default::default()
        });
        let (name, params) = (lease.name_any(), PostParams::default());
        let write = async {
            let exists = lease.metadata.resource_version.is_some();
            let written = if exists {
                self.api.replace(&name, &params, &lease).await
            } else {
                self.api.create(&params, &lease).await
            };
            match written {
                Err(error) if status(&error) == Some(409) => Ok(None),
                Err(error) if exists && status(&error) == Some(404) => Ok(None),
                written => written.map(Some),
            }
        };
        call(&format!("write the Lease {name}"), write).await
    }

    /// Renews a replica's own Lease, or creates it. True if it is still the one in `last`, which is as last written.
    /// It lists nothing: a busy API server puts only the other calls on Leases first.
    pub(crate) async fn renew(&self, draft: &Lease, last: &mut Option<Lease>) -> Result<bool> {
        let name = draft.name_any();
        let mut own = last.as_ref().unwrap_or(draft).clone();
        own.annotations_mut().insert(TROUBLES.into(), self.health.troubles());
        own.annotations_mut().retain(|key, text| key != TROUBLES || !text.is_empty());
        let mut written = self.write(own, Some(&name)).await?;
        if written.is_none() {
            let present = call(&format!("read the Lease {name}"), self.api.get_opt(&name)).await?;
            written = self.write(present.unwrap_or_else(|| draft.clone()), Some(&name)).await?;
        }
        let own = written.ok_or_else(|| anyhow!("the Lease {name} changed while it was being renewed"))?;
        let uid = own.uid();
        Ok(last.replace(own).is_some_and(|last| last.uid() == uid))
    }

    /// With a version, only if the Lease has not been renewed since. A failure costs only time.
    pub(crate) async fn remove(&self, name: &str, resource_version: Option<String>) {
        let params = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        if let Err(error) = call("delete a Lease", self.api.delete(name, &params)).await {
            tracing::debug!("{error:#}");
        }
    }
}

async fn call<T>(what: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let result =
        timeout(CALL_DEADLINE, call).await.map_err(|_| anyhow!("cannot {what}: no answer in time"))?;
    result.map_err(|error| anyhow!("cannot {what}: {}", describe(&error)))
}

pub fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref()
}

/// A replica's own Lease is the one that names itself as holder.
pub fn is_replica(lease: &Lease) -> bool {
    holder(lease) == lease.metadata.name.as_deref()
}

/// Tells live replicas from dead ones with no trust in their clocks.
#[derive(Default)]
pub(crate) struct Liveness(HashMap<String, (u64, Instant)>);

impl Liveness {
    /// The replicas' Leases in a listing that was asked for at `asked`: the live, then the dead.
    pub(crate) fn sort<'a>(&mut self, all: &'a [Lease], asked: Instant) -> (Vec<&'a Lease>, Vec<&'a Lease>) {
        self.0.retain(|name, _| all.iter().any(|lease| lease.metadata.name.as_ref() == Some(name)));
        let replicas = all.iter().filter(|lease| is_replica(lease));
        replicas.partition(|lease| {
            // The watch may have shown a later renewal meanwhile, which would count as new again in the next listing.
            let is_overtaken = self.0.get(&lease.name_any()).is_some_and(|(_, since)| *since > asked);
            is_overtaken || asked.saturating_duration_since(self.saw(lease)) < DURATION
        })
    }

    /// Gives the time at which this version was first seen.
    pub(crate) fn saw(&mut self, lease: &Lease) -> Instant {
        let seen = (version(&lease.metadata), Instant::now());
        let known = self.0.entry(lease.name_any()).or_insert(seen);
        if known.0 != seen.0 {
            *known = seen;
        }
        known.1
    }

    /// When the next replica will count as dead, unless it renews.
    pub(crate) fn next_expiry(&self, after: Instant) -> Option<Instant> {
        self.0.values().map(|(_, since)| *since + DURATION).filter(|expiry| *expiry > after).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(name: &str, holder: &str, version: u64) -> Lease {
        let metadata = serde_json::json!({"name": name, "resourceVersion": version.to_string()});
        serde_json::from_value(serde_json::json!({"metadata": metadata, "spec": {"holderIdentity": holder}}))
            .unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_replica_is_dead_once_its_lease_has_stood_still_for_the_duration() {
        let mut liveness = Liveness::default();
        let first = [lease("a", "a", 1), lease("b", "b", 2), lease("shard-0", "a", 3)];
        assert_eq!(liveness.sort(&first, Instant::now()), (vec![&first[0], &first[1]], vec![]));
        let asked = Instant::now();
        tokio::time::advance(DURATION).await;
        // A listing that was slow to arrive says nothing about now.
        assert!(liveness.sort(&first, asked).1.is_empty());
        let later = [lease("a", "a", 1), lease("b", "b", 4)];
        assert_eq!(liveness.sort(&later, Instant::now()), (vec![&later[1]], vec![&later[0]]));
    }
}
