//! The HTTP router: one Octavia load balancer that leads Ingresses' and Routes' hosts and paths straight to pods.
//!
//! ```text
//! objects ─> sites ─┬─> pools ────────────────────────┬─> table ─> plan ─> Octavia
//!                   └─> certificates ─> vault ─> Barbican ┘
//! ```
//!
//! `reconcile` ties these together. Only it, `balancer`, `vault`, `record` and `status` do I/O.

mod balancer;
mod bodies;
mod certificates;
mod key_pair;
mod layout;
mod objects;
mod pattern;
mod plan;
mod pools;
mod reconcile;
mod record;
mod sites;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod vault;

use std::{collections::BTreeSet, sync::Arc};

use kuryr_config::Ingress;
use kuryr_proto::{Kind, ObjectName};
use kuryr_runtime::{controller::queue::Queue, stream::Change};
use parking_lot::Mutex;
use prometheus_client::registry::Registry;

use self::{objects::Objects, reconcile::State};

/// Its key in the queue and among the shards.
const KEY: &str = "router";
/// The reason of Events about a call that failed.
const ERROR: &str = "KuryrRouterError";

pub struct Router {
    is_on: bool,
    objects: Mutex<Objects>,
    state: tokio::sync::Mutex<State>,
    pub queue: Arc<Queue<&'static str>>,
}

pub fn kinds(settings: &Ingress) -> impl Iterator<Item = Kind> {
    let wanted = [
        (Kind::Ingress, settings.ingresses),
        (Kind::IngressClass, settings.ingresses),
        (Kind::OpenshiftRoute, settings.routes),
        (Kind::Secret, settings.is_on()),
        (Kind::KuryrRouter, settings.is_on()),
    ];
    wanted.into_iter().filter_map(|(kind, wanted)| wanted.then_some(kind))
}

impl Router {
    pub fn new(settings: &Ingress, registry: &mut Registry) -> Self {
        let queue = Queue::new(KEY, registry);
        Self { is_on: settings.is_on(), objects: Mutex::default(), state: Default::default(), queue }
    }

    /// Returns whether any of the changes is about routing.
    pub fn apply(&self, changes: &[Change]) -> bool {
        self.objects.lock().apply(changes)
    }

    pub fn leads_to_any(&self, services: &BTreeSet<ObjectName>) -> bool {
        self.objects.lock().leads_to_any(services)
    }

    pub fn wake(&self) {
        if self.is_on {
            self.queue.push(KEY);
        }
    }

    pub async fn sweep(&self, thorough: bool) {
        if self.is_on {
            self.state.lock().await.doubt(thorough);
            self.queue.push_and_wait(KEY).await;
        }
    }
}
