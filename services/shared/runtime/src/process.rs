//! One service's process: its tasks, probes, gRPC, TLS, telemetry and time.

pub mod backoff;
pub mod budget;
pub mod clock;
pub mod grpc;
pub mod health;
pub mod runtime_dir;
pub mod service;
pub mod telemetry;
pub mod tls;
