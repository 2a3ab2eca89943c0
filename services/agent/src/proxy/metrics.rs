//! The proxy's metrics.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType,
        counter::ConstCounter,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::ebpf::Counters;

pub struct Metrics {
    pub frontends: Gauge,
    pub backends: Gauge,
    pub lag: Histogram,
}

impl Metrics {
    pub fn new(registry: &mut Registry, counters: Option<Counters>) -> Self {
        let lag = Histogram::new(exponential_buckets(0.0005, 2.0, 16));
        let metrics = Self { frontends: Gauge::default(), backends: Gauge::default(), lag };
        let help = "Addresses and ports in the table";
        registry.register("kuryr_proxy_frontends", help, metrics.frontends.clone());
        registry.register("kuryr_proxy_backends", "Backends in the table", metrics.backends.clone());
        let help = "From when the watcher learnt of a change until the table had it";
        registry.register("kuryr_proxy_lag_seconds", help, metrics.lag.clone());
        if let Some(counters) = counters {
            registry.register_collector(Box::new(FromKernel(counters)));
        }
        metrics
    }
}

struct FromKernel(Counters);

impl fmt::Debug for FromKernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("FromKernel")
    }
}

impl Collector for FromKernel {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "Translated connections, with ended ones whose entries are not needed yet.";
        let flows = encoder.encode_descriptor("kuryr_proxy_flows", help, None, MetricType::Gauge)?;
        ConstGauge::new(self.0.flows()).encode(flows)?;
        let help = "Connections and datagrams that were refused.";
        let mut refused =
            encoder.encode_descriptor("kuryr_proxy_refused", help, None, MetricType::Counter)?;
        for (reason, count) in self.0.refusals() {
            ConstCounter::new(count).encode(refused.encode_family(&[("reason", reason)])?)?;
        }
        Ok(())
    }
}
