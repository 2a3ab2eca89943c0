//! The harness of the end-to-end tests, which run on the lab's control host.
//!
//! A test starts by taking its turn in the [`Lab`]. Kuryr reaches Neutron, Octavia and the API server
//! through the [`proxy`] servers of the test process; the harness itself goes to them directly. Every
//! helper panics when it fails, with what it saw.

pub mod annotation;
pub mod client;
pub mod cni;
pub mod command;
pub mod doctor;
pub mod keystone;
pub mod kube;
mod lab;
pub mod namespace;
pub mod network;
pub mod neutron;
pub mod newcomer;
pub mod node;
pub mod octavia;
pub mod packets;
pub mod pod;
pub mod policy;
pub mod pool;
pub mod proxy;
mod rig;
pub mod service;
pub mod stateful_set;
pub mod tenant;
pub mod traces;
pub mod vm;
pub mod wait;
pub mod web;
pub mod workload;

pub use lab::Lab;
pub use rig::{NEUTRON_PORT, OCTAVIA_PORT};
use serde_json::Value;

/// A variable of `/lab/env`.
pub fn env(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: these tests run inside the lab, by integration/test"))
}

/// Reads JSON in which an empty value may be left out.
pub trait Json {
    /// The string, or "" if there is none.
    fn text(&self) -> &str;
    /// The array's items, or none.
    fn items(&self) -> &[Value];
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }
}

#[track_caller]
pub fn parse(json: &str) -> Value {
    match serde_json::from_str(json) {
        Ok(value) => value,
        Err(error) => panic!("not JSON ({error}): {json}"),
    }
}
