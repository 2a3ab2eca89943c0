//! The node as the bindings see it: its namespaces, its switch, its attachments, and a lock for each port.

pub mod addressing;
pub mod attachments;
pub mod files;
pub mod links;
pub mod neighbours;
pub mod netns;
mod ovsdb;
pub mod runtime;
pub mod switch;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use kuryr_config::{Config, VifDriver};
use kuryr_records::Ledger;
use kuryr_runtime::{
    Service,
    locks::{Guard, Locks},
};
use tokio::sync::OnceCell;

use self::{attachments::Attachments, links::Link, netns::Netns, switch::Switch};
use crate::index::{
    Index,
    wiring::{Defaults, Tag},
};

const PARKING: &str = "parking";

pub struct System {
    pub config: Arc<Config>,
    pub defaults: Defaults,
    pub switch: Switch,
    pub host: Netns,
    pub attachments: Attachments,
    parking: OnceCell<Netns>,
    /// The agent's runtime directory. What is mounted there outlives the agent.
    pub dir: PathBuf,
    locks: Locks<Tag>,
}

/// The right to change one port.
pub struct Locked<'a> {
    pub system: &'a System,
    pub tag: Tag,
    _guard: Guard,
}

impl System {
    pub fn new(service: &mut Service, config: Arc<Config>, node: &str, dir: &Path) -> Result<Self> {
        Ok(Self {
            switch: Switch::start(service, &config.os_vif_ovs, node),
            defaults: Defaults::new(&config),
            host: Netns::own()?,
            attachments: Attachments::open(config.default.state_dir.join("attachments"))?,
            parking: OnceCell::new(),
            dir: dir.to_owned(),
            locks: Locks::default(),
            config,
        })
    }

    /// Where the pods' ends of idle ports wait. It is mounted, so they stay plugged while the agent restarts.
    pub async fn parking(&self) -> Result<&Netns> {
        let path = self.dir.join(PARKING);
        let open = async || match Netns::open(&path) {
            Ok(parking) => Ok(parking),
            Err(_) => Netns::create(&path).await,
        };
        self.parking.get_or_try_init(open).await
    }

    /// The ports of which this agent has left a trace in the parking namespace or on the switch.
    pub async fn traces(&self) -> Result<Vec<Tag>> {
        let parked = match Netns::open(&self.dir.join(PARKING)) {
            Ok(parking) => parking.links().await?,
            Err(_) => Vec::new(),
        };
        let state = self.switch.state.borrow();
        let plugged = state.interfaces().filter(|it| it.ours).map(|it| Tag::of(&it.port_id));
        Ok(parked.iter().filter_map(|link| Tag::of_parked_link(&link.name)).chain(plugged).collect())
    }

    pub fn driver(&self, ledger: &Ledger) -> VifDriver {
        VifDriver::parse(&ledger.driver).unwrap_or(self.config.kubernetes.pod_vif_driver)
    }

    /// Until the ledger has named the node's driver, its running pods show whether it is a VM.
    pub fn needs_switch(&self, index: &Index) -> bool {
        let has_nested_pods = || self.attachments.all().iter().any(|it| !it.wiring.parent_mac.is_empty());
        match index.ledger() {
            Some(ledger) => self.driver(ledger) == VifDriver::NeutronVif,
            None => !has_nested_pods() && self.config.kubernetes.pod_vif_driver == VifDriver::NeutronVif,
        }
    }

    pub async fn lock(&self, tag: Tag) -> Locked<'_> {
        Locked { system: self, _guard: self.locks.lock(&tag).await, tag }
    }

    pub fn try_lock(&self, tag: Tag) -> Option<Locked<'_>> {
        Some(Locked { system: self, _guard: self.locks.try_lock(&tag)?, tag })
    }
}

impl Locked<'_> {
    pub async fn host_link(&self) -> Result<Option<Link>> {
        self.system.host.link(self.tag.tap()).await
    }

    pub async fn parked_link(&self) -> Result<Option<Link>> {
        self.system.parking().await?.link(self.tag.parked()).await
    }

    /// Where the port's sandbox is mounted, if its binding must get back in.
    pub fn pin(&self) -> PathBuf {
        self.system.dir.join(format!("sandbox-{}", self.tag))
    }

    /// Whether the switch has an interface that this agent made for the port.
    pub fn is_plugged(&self) -> bool {
        self.has_interface(true)
    }

    pub fn is_plugged_by_another(&self) -> bool {
        self.has_interface(false)
    }

    fn has_interface(&self, ours: bool) -> bool {
        let state = self.system.switch.state.borrow();
        state.interfaces().any(|interface| interface.ours == ours && Tag::of(&interface.port_id) == self.tag)
    }
}
