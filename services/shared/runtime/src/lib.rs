//! What every service runs on. A module imports only those above it.
//!
//! | Module | Holds |
//! |---|---|
//! | `multimap`* | a map to sets, for indexes |
//! | `locks` | a lock for each key |
//! | `process` | tasks, probes, gRPC, TLS, telemetry, the clock, backoff |
//! | `k8s` | the API client, Events, finalizers |
//! | `sharding` | Leases and shards |
//! | `stream` | the watcher's client, and the store for our own records |
//! | `controller` | the work queue, the runner, the collector of orphans, a control service's start |
//!
//! Those with `*` do no I/O and read no clock.

pub mod controller;
pub mod k8s;
pub mod locks;
pub mod multimap;
pub mod process;
pub mod sharding;
pub mod stream;

pub use process::service::{Service, Stop, allow_open_files, host_name, listen, stop_on_signal};

/// Runs a computation that is long in a large cluster, while another thread takes over this one's tasks.
pub fn at_length<T>(compute: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::MultiThread => tokio::task::block_in_place(compute),
        _ => compute(),
    }
}
