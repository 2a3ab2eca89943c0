//! Collects orphans, and keeps a sweep from a mass deletion.
//!
//! An object that is deleted in the ordinary way leaves a record, through which its resources go. An *orphan* has
//! neither object nor record. Lost replies leave a few; many mean that the cluster has lost its state.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;
use prometheus_client::metrics::gauge::Gauge;

use crate::{
    k8s::events::{Events, Subject},
    sharding::shards::Shards,
};

pub struct Orphan<T> {
    pub shard_key: String,
    /// How much of the limit it takes.
    pub count: usize,
    pub what: T,
}

impl<T> Orphan<T> {
    pub fn new(shard_key: &str, what: T) -> Self {
        Self { shard_key: shard_key.to_owned(), count: 1, what }
    }
}

pub struct DeletionLimit {
    pub(super) max_orphans: u32,
    pub(super) withheld: Gauge,
    pub(super) events: Events,
}

/// For one sweep. Once it has held one kind back, it holds back all that follow.
pub struct Collector<'a> {
    limit: &'a DeletionLimit,
    shards: &'a Shards,
    max_orphans: u32,
    withheld: AtomicU32,
}

impl DeletionLimit {
    /// `consent` is the operator's limit for this one sweep.
    pub fn collector<'a>(&'a self, shards: &'a Shards, consent: u32) -> Collector<'a> {
        Collector { limit: self, shards, max_orphans: self.max_orphans.max(consent), withheld: 0.into() }
    }
}

impl Collector<'_> {
    /// `orphans` are those of the whole cluster, so that all replicas decide alike. Gives the ones that this replica
    /// is to remove.
    pub fn admit<T>(&self, kind: &str, orphans: impl IntoIterator<Item = Orphan<T>>) -> Vec<T> {
        let orphans = Vec::from_iter(orphans);
        let count = u32::try_from(orphans.iter().map(|it| it.count).sum::<usize>()).unwrap_or(u32::MAX);
        if count > self.max_orphans {
            let message = format!(
                "{count} {kind} bear this cluster's mark, and Kubernetes knows nothing of them. That is over \
                 max_orphans, so none is deleted. If etcd was wiped or restored by mistake, put that right; \
                 otherwise run `kuryr sweep --max-orphans {count}`"
            );
            tracing::warn!("{message}");
            let subject = Subject::namespace("kube-system", "");
            self.limit.events.warning(subject, "KuryrDeletionWithheld", message);
        } else if self.withheld.load(Relaxed) == 0 {
            let own = orphans.into_iter().filter(|it| self.shards.holds(&it.shard_key));
            return own.map(|it| it.what).collect();
        }
        self.withheld.fetch_add(count, Relaxed);
        Vec::new()
    }

    /// Deletes those that `admit` gives, and counts them. One that will not go keeps no other.
    pub async fn collect<T, F: Future<Output = Result<u32>>>(
        &self,
        kind: &str,
        orphans: Vec<Orphan<T>>,
        delete: impl Fn(T) -> F,
    ) -> u32 {
        let mut deleted = 0;
        for orphan in self.admit(kind, orphans) {
            match delete(orphan).await {
                Ok(count) => deleted += count,
                Err(error) => tracing::warn!("cannot delete one of the orphaned {kind}: {error:#}"),
            }
        }
        deleted
    }

    /// Gives the number that were held back.
    pub fn end(self) -> u32 {
        let withheld = self.withheld.into_inner();
        self.limit.withheld.set(withheld.into());
        withheld
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sharding::shards::tests::Grants;

    #[tokio::test]
    async fn replicas_apply_the_limit_to_the_whole_cluster_and_share_what_it_admits() {
        let limit = DeletionLimit { max_orphans: 10, withheld: Gauge::default(), events: Events::none() };
        let orphans = |count: usize| (0..count).map(|number| Orphan::new(&number.to_string(), number));
        let mut removed = Vec::new();
        for half in [0..4, 4..8] {
            let shards = Grants::of(half).shards();
            let collector = limit.collector(&shards, 0);
            assert!(collector.admit("ports", orphans(16)).is_empty());
            assert!(collector.admit("networks", orphans(1)).is_empty());
            assert_eq!(collector.end(), 17);
            removed.extend(limit.collector(&shards, 16).admit("ports", orphans(16)));
        }
        removed.sort();
        assert_eq!(removed, Vec::from_iter(0..16));
    }
}
