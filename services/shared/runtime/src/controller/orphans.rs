//! Keeps a sweep from a mass deletion.
//!
//! An object that is deleted in the ordinary way leaves a record, through which its resources go. An *orphan* has
//! neither object nor record. Lost replies leave a few; many mean that the cluster has lost its state.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use kuryr_config::Kubernetes;
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};

use crate::k8s::events::{Events, Subject};

pub struct Brake {
    limit: u32,
    withheld: Gauge,
}

/// The brake during one sweep. Once it has held one kind back, it holds back all that follow.
pub struct Tally<'a> {
    brake: &'a Brake,
    events: &'a Events,
    limit: u32,
    withheld: AtomicU32,
}

impl Brake {
    pub fn new(settings: &Kubernetes, registry: &mut Registry) -> Self {
        let withheld = Gauge::default();
        registry.register(
            "kuryr_orphans_withheld",
            "Orphans that wait for the operator's word",
            withheld.clone(),
        );
        Self { limit: settings.max_orphans, withheld }
    }

    /// `consent` is the operator's limit for this one sweep.
    pub fn begin<'a>(&'a self, events: &'a Events, consent: u32) -> Tally<'a> {
        Tally { brake: self, events, limit: self.limit.max(consent), withheld: AtomicU32::new(0) }
    }
}

impl Tally<'_> {
    /// `count` is of the whole cluster, so that all replicas decide alike.
    pub fn may_delete(&self, count: usize, what: &str) -> bool {
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        if count > self.limit {
            let message = format!(
                "{count} {what} bear this cluster's mark, and Kubernetes knows nothing of them. That is over \
                 max_orphans, so none is deleted. If etcd was wiped or restored by mistake, put that right; \
                 otherwise call each replica's Sweep with {{\"max_orphans\": {count}}}"
            );
            tracing::warn!("{message}");
            self.events.warning(Subject::namespace("kube-system", ""), "KuryrDeletionWithheld", message);
        } else if self.withheld.load(Relaxed) == 0 {
            return true;
        }
        self.withheld.fetch_add(count, Relaxed);
        false
    }

    /// Gives the number that were held back.
    pub fn end(self) -> u32 {
        let withheld = self.withheld.into_inner();
        self.brake.withheld.set(withheld.into());
        withheld
    }
}
