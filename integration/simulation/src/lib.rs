//! The real watcher, ipam-port, lb and policy, against a Kubernetes and a cloud in memory.
//!
//! ```text
//! workload, faults ─┐                   ┌─> kubernetes <── controllers
//! processes ─> link ┴─> world ─> routes ┴─> cloud: neutron, octavia
//!                         └─> invariants after each write; outcome at rest
//! ```

pub mod cloud;
mod controllers;
mod faults;
pub mod http;
mod invariants;
pub mod kubernetes;
mod link;
mod outcome;
mod process;
mod run;
pub mod scale;
pub mod scenarios;
mod site;
mod workload;
mod world;
