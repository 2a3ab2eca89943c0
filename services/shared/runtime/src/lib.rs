//! What every service runs on: the work queue, Leases and shards, the watcher's client, probes,
//! metrics, traces and an orderly stop.

pub mod backoff;
pub mod brake;
pub mod clock;
pub mod control;
pub mod directory;
pub mod events;
pub mod finalizers;
pub mod gate;
pub mod grpc;
pub mod health;
pub mod index;
pub mod kubernetes;
pub mod lease;
pub mod locks;
pub mod original;
pub mod queue;
mod service;
pub mod shards;
pub mod subscription;
pub mod telemetry;
pub mod tls;

pub use service::{Service, Stop, allow_open_files, host_name, listen, stop_on_signal};

/// Runs a computation that is long in a large cluster, while another thread takes over this one's tasks.
pub fn at_length<T>(compute: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::MultiThread => tokio::task::block_in_place(compute),
        _ => compute(),
    }
}
