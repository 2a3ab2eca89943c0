//! Kuryr in the lab, seen from outside. `integration/test` runs these.

mod availability;
mod by_hand;
mod clouds;
mod cni;
mod credentials;
mod drift;
mod dual_stack;
mod grpc;
mod limits;
mod manifests;
mod outages;
mod pod_life;
mod pool;
mod probes;
mod restarts;
mod services;
mod telemetry;
mod traffic;
