//! Kuryr's processes, which can be stopped, killed and frozen.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use futures::{FutureExt, future::LocalBoxFuture};
use kuryr_cloud::Origin;
use kuryr_runtime::{Stop, process::runtime_dir::socket_path, stream::subscription::Source};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{sync::watch, task::JoinHandle};
use tonic::service::Routes;

use crate::{
    link::{Link, Power},
    world::Shared,
};

pub const ROLES: [&str; 4] = ["watcher", "ipam-port", "lb", "policy"];

/// The watchers that run, by name.
type Directory = Arc<Mutex<BTreeMap<Arc<str>, Routes>>>;

pub struct Process {
    pub role: &'static str,
    pub power: watch::Sender<Power>,
    pub stop: Stop,
    pub socket: PathBuf,
    task: JoinHandle<()>,
}

impl Process {
    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }
}

pub struct Launcher {
    world: Shared,
    dir: TempDir,
    watchers: Directory,
    launched: u32,
}

impl Launcher {
    pub fn new(world: Shared) -> Result<Self> {
        // The usual name is drawn from the seeded generator, and two runs of one seed would share it.
        let dir = tempfile::Builder::new().prefix(&format!("kuryr-{}-", std::process::id())).tempdir()?;
        Ok(Self { world, dir, watchers: Directory::default(), launched: 0 })
    }

    pub fn launch(&mut self, role: &'static str) -> Process {
        self.launched += 1;
        let name: Arc<str> = format!("{role}-{}", self.launched).into();
        let (power, stop, dir) = (watch::Sender::new(Power::On), Stop::new(), self.dir.path().join(&*name));
        let link = Link { world: self.world.clone(), name, power: power.clone() };
        let (service, watchers, halt) =
            (self.service(role, &link, &dir, stop.clone()), self.watchers.clone(), stop.clone());
        let task = tokio::task::spawn_local(async move {
            let mut power = link.power.subscribe();
            tokio::select! {
                _ = power.wait_for(|power| *power == Power::Off) => tracing::info!("{} is killed", link.name),
                ended = service => if let Err(error) = ended {
                    link.world.lock().violate(format!("{} has ended: {error:#}", link.name));
                },
            }
            // What it has spawned lives on, and can reach nothing.
            link.power.send_replace(Power::Off);
            watchers.lock().remove(&link.name);
            halt.cancel();
        });
        Process { role, power, stop, socket: socket_path(&dir, role), task }
    }

    fn service(
        &self,
        role: &str,
        link: &Link,
        dir: &std::path::Path,
        stop: Stop,
    ) -> LocalBoxFuture<'static, Result<()>> {
        let mut config = self.world.lock().site.config.clone();
        config.default.runtime_dir = dir.into();
        let cloud = Origin::Simulated(config.neutron.clone().into(), link.cloud());
        let (config, cluster, watchers) = (Arc::new(config), link.cluster(), self.watchers.clone());
        let find = move || fastrand::choice(watchers.lock().values()).cloned().context("no watcher runs");
        let source = Source::Direct(Arc::new(find));
        match role {
            "ipam-port" => kuryr_ipam_port::run(config, cloud, cluster, source, stop).boxed_local(),
            "lb" => kuryr_lb::run(config, cloud, cluster, source, stop).boxed_local(),
            "policy" => kuryr_policy::run(config, cloud, cluster, source, stop).boxed_local(),
            _ => {
                let (service, routes) = kuryr_watcher::start_direct(&config, &cluster, stop);
                self.watchers.lock().insert(link.name.clone(), routes);
                service.wait().boxed_local()
            }
        }
    }
}
