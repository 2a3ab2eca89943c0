//! What ipam-port tells Prometheus, beside its queues and cloud calls.

use std::collections::BTreeMap;

use kuryr_cloud::neutron::Quota;
use kuryr_records::ledger::{Counts, Subnet};
use kuryr_runtime::process::telemetry::label_value;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    pub overdue: Counter,
    latency: Histogram,
    starts: Family<Label, Counter>,
    ports: Family<Label, Gauge>,
    waiting: Gauge,
    quota: Family<[(&'static str, String); 1], Gauge>,
    addresses: Family<[(&'static str, String); 2], Gauge>,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        // The original's buckets begin at ten seconds.
        let buckets = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0].into_iter();
        let latency = Histogram::new(buckets.chain((1..=12).map(|tens| f64::from(10 * tens))));
        let help = "Seconds for which a scheduled pod waits for its ports";
        registry.register("kuryr_pod_creation_latency", help, latency.clone());
        Self {
            latency,
            overdue: add(registry, "kuryr_port_readiness", "Pods' ports that stayed DOWN too long"),
            starts: add(registry, "kuryr_port_assignments", "Ports given to pods, from the pool or new"),
            ports: add(registry, "kuryr_ports", "Ports on this replica's nodes"),
            waiting: add(registry, "kuryr_waiting_pods", "Pods with no port on this replica's nodes"),
            quota: add(registry, "kuryr_quota_free_count", "What is left of a quota; -1 if unlimited"),
            addresses: add(registry, "kuryr_port_quota_per_subnet", "Free addresses"),
        }
    }

    pub fn count_start(&self, warm: bool, seconds: f64) {
        self.latency.observe(seconds);
        self.starts.get_or_create(&[("start", if warm { "warm" } else { "cold" })]).inc();
    }

    /// With each node's waiting pods.
    pub fn count_ports(&self, nodes: impl Iterator<Item = (Counts, usize)>) {
        let (mut held, mut idle, mut in_transit, mut waiting) = (0, 0, 0, 0);
        for (counts, pods) in nodes {
            (held, idle, in_transit) =
                (held + counts.held, idle + counts.idle, in_transit + counts.in_transit);
            waiting += pods;
        }
        for (state, count) in [("held", held), ("idle", idle), ("in_transit", in_transit)] {
            self.ports.get_or_create(&[("state", state)]).set(count.into());
        }
        self.waiting.set(waiting as i64);
    }

    pub fn record_quotas(&self, quotas: &BTreeMap<String, Quota>) {
        for resource in ["port", "subnet", "network", "security_group", "security_group_rule"] {
            if let Some(quota) = quotas.get(resource) {
                let free =
                    if quota.limit < 0 { -1 } else { (quota.limit - quota.used - quota.reserved).max(0) };
                self.quota.get_or_create(&[("resource", format!("{resource}s"))]).set(free);
            }
        }
    }

    /// Replaces all earlier counts, since subnets come and go.
    pub fn count_addresses<'a>(&self, subnets: impl Iterator<Item = (&'a Subnet, u64)>) {
        self.addresses.clear();
        for (Subnet { id, network_name, .. }, free) in subnets {
            let labels = [("subnet_id", id.clone()), ("subnet_name", label_value(network_name))];
            self.addresses.get_or_create(&labels).set(free.try_into().unwrap_or(i64::MAX));
        }
    }
}
