//! What an agent that has stopped for good leaves on its node.

use std::{collections::BTreeSet, fmt, fs, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use kuryr_config::Config;
use kuryr_runtime::{Service, Stop, process::runtime_dir::RuntimeDir};
use tokio::time::timeout;

use crate::{
    index::wiring::Tag,
    proxy,
    system::{System, files},
};

pub const NAME: &str = "agent";
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

pub struct Leftovers {
    system: System,
    ports: BTreeSet<Tag>,
    /// Keeps an agent from starting meanwhile.
    dir: RuntimeDir,
    /// Keeps the connection to the switch.
    _service: Service,
}

impl Leftovers {
    pub async fn find(config: Arc<Config>, node: &str) -> Result<Self> {
        let (dir, mut service) =
            (RuntimeDir::claim(&config.default.runtime_dir, NAME)?, Service::new(NAME, Stop::new()));
        let system = System::new(&mut service, config, node, &dir.path)?;
        // The first change is the connection, or its failure: a VM has no switch.
        let _ = timeout(CONNECT_DEADLINE, system.switch.state.clone().changed()).await;
        let mut ports = BTreeSet::from_iter(system.traces().await?);
        let attachments = system.attachments.all();
        if !ports.is_empty() || attachments.iter().any(|attachment| attachment.wiring.kind.is_on_switch()) {
            let switch = system.switch.state.borrow();
            switch.connected().context("start Open vSwitch, so that its ports can go too")?;
        }
        ports.extend(attachments.iter().map(|attachment| attachment.wiring.tag()));
        Ok(Self { system, ports, dir, _service: service })
    }

    /// Leaves running pods and the host plugged, for the original's daemon, and removes the rest.
    pub async fn hand_back(self) -> Result<()> {
        proxy::remove(&self.system).await?;
        for tag in self.ports {
            let port = self.system.lock(tag).await;
            match self.system.attachments.of_port(&port.tag) {
                Some(attachment) if attachment.is_hosts() => {}
                Some(attachment) => {
                    if attachment.wiring.kind.is_on_switch() {
                        self.system.switch.disown(&attachment.wiring).await?;
                    }
                    // It would keep the sandbox, and so its VLAN ID, after the pod has gone.
                    files::remove(&port.pin())?;
                    self.system.attachments.remove(&port.tag)?;
                }
                None => port.cut_off().await?,
            }
        }
        Ok(())
    }

    pub async fn remove(self) -> Result<()> {
        proxy::remove(&self.system).await?;
        for tag in self.ports {
            let port = self.system.lock(tag).await;
            port.detach().await?;
            port.cut_off().await?;
        }
        for dir in [self.system.config.default.state_dir.join("attachments"), self.dir.path] {
            for entry in fs::read_dir(&dir)? {
                files::remove(&entry?.path())?;
            }
            fs::remove_dir(&dir).with_context(|| format!("cannot remove {}", dir.display()))?;
        }
        Ok(())
    }
}

impl fmt::Display for Leftovers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the links of {} ports, the Service proxy, and the agent's state", self.ports.len())
    }
}
