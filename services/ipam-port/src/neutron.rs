//! The calls to the cloud. They decide nothing about which ports a node is to have.

mod floating;
pub mod forwarding;
mod host;
pub mod inspection;
mod nested;
pub mod ports;
mod server;
mod subnets;
pub mod takeover;
pub mod target;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use kuryr_cloud::{
    Cloud, Ownership, Priority,
    neutron::{Neutron, Segment},
};
use kuryr_config::Config;
use kuryr_records::ledger::Subnet;
use kuryr_runtime::locks::Locks;
use parking_lot::Mutex;

pub struct Client {
    pub cloud: Cloud,
    pub ownership: Ownership,
    config: Arc<Config>,
    subnets: Mutex<Arc<BTreeMap<String, Subnet>>>,
    /// Of the networks that a virtual function can be on.
    segments: Mutex<HashMap<String, Segment>>,
    /// By node: one change at a time to its trunk, its address pairs or its NICs.
    parents: Locks<String>,
}

impl Client {
    pub fn new(cloud: Cloud, ownership: Ownership, config: Arc<Config>) -> Self {
        let (subnets, segments, parents) = Default::default();
        Self { cloud, ownership, config, subnets, segments, parents }
    }

    pub fn urgent(&self) -> Neutron {
        self.cloud.neutron(Priority::Urgent)
    }

    pub fn background(&self) -> Neutron {
        self.cloud.neutron(Priority::Background)
    }
}
