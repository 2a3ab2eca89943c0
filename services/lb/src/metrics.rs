//! What lb tells Prometheus, beside its queues and cloud calls. The names are the original's.

use std::collections::BTreeMap;

use kuryr_proto::ObjectName;
use kuryr_runtime::process::telemetry::label_value;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::model::tree::Tree;

/// The Services without which a cluster does not work.
const CRITICAL: [(&str, &str); 3] =
    [("default", "kubernetes"), ("kube-system", "kube-dns"), ("openshift-dns", "dns-default")];
const STATES: [&str; 6] =
    ["ACTIVE", "DELETED", "ERROR", "PENDING_CREATE", "PENDING_DELETE", "PENDING_UPDATE"];

type Gauges = Family<[(&'static str, String); 2], Gauge>;
type MembersByPool = BTreeMap<String, usize>;

#[derive(Default)]
pub struct Metrics {
    pub timeouts: Counter,
    states: Gauges,
    members: Gauges,
    /// The provisioning status of each critical load balancer, and its members by pool.
    critical: Mutex<BTreeMap<ObjectName, (String, MembersByPool)>>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let help = "Load balancers that stayed pending too long";
        registry.register("kuryr_load_balancer_readiness", help, metrics.timeouts.clone());
        let help = "1 for the status of the API server's or the DNS's load balancer";
        registry.register("kuryr_critical_lb_state", help, metrics.states.clone());
        registry.register("kuryr_critical_lb_members_count", "The members of those", metrics.members.clone());
        metrics
    }

    pub fn show(&self, name: &ObjectName, tree: Option<&Tree>) {
        if !CRITICAL.contains(&(&name.namespace, &name.name)) {
            return;
        }
        let mut critical = self.critical.lock();
        let (state, pools) = critical.entry(name.clone()).or_default();
        *state = tree.map_or("DELETED", |tree| &tree.balancer.provisioning_status).to_owned();
        // The parts of a pending one are not read.
        if !state.starts_with("PENDING") {
            let read = tree.iter().flat_map(|tree| &tree.pools);
            *pools = read.map(|(pool, members)| (pool.name.clone(), members.len())).collect();
        }
        drop(critical);
        self.publish();
    }

    pub fn forget(&self, name: &ObjectName) {
        if self.critical.lock().remove(name).is_some() {
            self.publish();
        }
    }

    fn publish(&self) {
        let critical = self.critical.lock();
        self.states.clear();
        self.members.clear();
        for (name, (present, pools)) in critical.iter() {
            let labels = |key, value: &str| [("lb_name", name.to_string()), (key, label_value(value))];
            for state in STATES {
                let labels = labels("kuryr_critical_lb_state", state);
                self.states.get_or_create(&labels).set((state == present).into());
            }
            for (pool, count) in pools {
                self.members.get_or_create(&labels("lb_pool_name", pool)).set(*count as i64);
            }
        }
    }
}
