//! Counts and times every request that is sent, logins and repeats included.

use std::time::Duration;

use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::call::Call;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Request {
    service: &'static str,
    method: String,
    resource: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Outcome {
    status: String,
    #[prometheus(flatten)]
    request: Request,
}

#[derive(Clone)]
pub(crate) struct Metrics {
    requests: Family<Outcome, Counter>,
    durations: Family<Request, Histogram>,
}

impl Default for Metrics {
    fn default() -> Metrics {
        Metrics {
            requests: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.025, 2.0, 12))),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let help = "Requests sent to OpenStack, by HTTP status, or timeout or error if no reply came";
        registry.register("kuryr_cloud_requests", help, self.requests.clone());
        let help = "Time from sending a request to OpenStack to the end of its reply";
        registry.register("kuryr_cloud_request_duration_seconds", help, self.durations.clone());
    }

    pub fn record(&self, call: &Call, status: &str, elapsed: Duration) {
        let request =
            Request { service: call.service.name, method: call.method.to_string(), resource: call.resource };
        self.durations.get_or_create(&request).observe(elapsed.as_secs_f64());
        self.requests.get_or_create(&Outcome { request, status: status.to_owned() }).inc();
    }
}
