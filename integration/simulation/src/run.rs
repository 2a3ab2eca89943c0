//! One world, with Kuryr's processes in it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use kuryr_proto::{
    SweepGroupsRequest, SweepRequest, SweepServicesRequest, ipam_port_client::IpamPortClient,
    lb_client::LbClient, policy_client::PolicyClient,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    kubernetes::Backup,
    link::Power,
    process::{Launcher, Process, ROLES},
    site::{NODES, Profile},
    workload::NAMESPACES,
    world::{Shared, World},
};

const TICK: Duration = Duration::from_millis(200);
pub const SECOND: Duration = Duration::from_secs(1);
/// Longer than the period of the sweeps.
pub const REST: Duration = Duration::from_secs(25);
/// Longer than the longest backoff of a write.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Run {
    pub world: Shared,
    launcher: Launcher,
    pub processes: Vec<Process>,
    pub restarts: bool,
}

impl Run {
    /// The processes begin at the next `await`, so the world can still be prepared.
    pub fn start(seed: u64, profile: Profile) -> Result<Self> {
        fastrand::seed(seed);
        kuryr_runtime::process::clock::simulate("2030-01-01T00:00:00Z".parse()?);
        tracing::info!("{profile:?}");
        let mut world = World::new(fastrand::Rng::with_seed(!seed), profile);
        NODES.into_iter().for_each(|node| world.add_node(node));
        NAMESPACES.into_iter().for_each(|namespace| world.add_namespace(namespace));
        let world = Arc::new(Mutex::new(world));
        let mut launcher = Launcher::new(world.clone())?;
        let roles = ROLES.repeat(1 + usize::from(profile.two_replicas));
        let processes = roles.into_iter().map(|role| launcher.launch(role)).collect();
        Ok(Self { world, launcher, processes, restarts: true })
    }

    pub async fn tick(&mut self) -> Result<()> {
        sleep(TICK).await;
        for process in self.processes.iter_mut().filter(|it| self.restarts && it.has_ended()) {
            if fastrand::u8(..8) == 0 {
                *process = self.launcher.launch(process.role);
            }
        }
        let mut world = self.world.lock();
        world.tick();
        world.violation.clone().map_or(Ok(()), |violation| Err(anyhow!(violation)))
    }

    pub async fn pass(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.tick().await?;
        }
        Ok(())
    }

    /// Waits until Kuryr has written nothing for `rest`, and the world is right.
    pub async fn settle(&mut self, rest: Duration, is_right: fn(&World) -> Result<()>) -> Result<()> {
        let start = Instant::now();
        loop {
            self.pass(SECOND).await?;
            let world = self.world.lock();
            let (at, write) = &world.last_write;
            if start.elapsed() > PATIENCE {
                is_right(&world).context("the cloud does not become right")?;
                bail!("writes do not cease, the last being {write}");
            } else if at.elapsed() >= rest && is_right(&world).is_ok() {
                return Ok(());
            }
        }
    }

    /// Returns when the API server is back.
    pub async fn restore_etcd(&mut self, backup: Backup) -> Result<()> {
        self.world.lock().restore_etcd(backup);
        while self.world.lock().api_epoch().is_none() {
            self.tick().await?;
        }
        Ok(())
    }

    /// Stops every process of a role, and keeps all from restarting.
    pub async fn stop(&mut self, role: &str) -> Result<()> {
        self.restarts = false;
        self.processes.iter().filter(|it| it.role == role).for_each(|it| it.stop.cancel());
        self.pass(5 * SECOND).await
    }

    /// Fails unless the world is right within `limit`.
    pub async fn within(&mut self, limit: Duration, is_right: impl Fn(&World) -> Result<()>) -> Result<()> {
        let end = Instant::now() + limit;
        loop {
            self.pass(SECOND).await?;
            let verdict = is_right(&self.world.lock());
            if verdict.is_ok() || Instant::now() > end {
                return verdict.with_context(|| format!("after {limit:?}"));
            }
        }
    }

    pub fn upset_a_process(&mut self) {
        let process = &self.processes[fastrand::usize(..self.processes.len())];
        let (power, time) = (process.power.clone(), SECOND * fastrand::u32(2..20));
        let switch = move |from, to| power.send_if_modified(|it| (*it == from).then(|| *it = to).is_some());
        match fastrand::u8(..3) {
            0 => process.stop.cancel(),
            // Only gRPC's keep-alives tell that a watcher is frozen, and there are none in memory.
            1 if process.role != "watcher" => {
                tracing::info!("a {} freezes for {time:?}", process.role);
                switch(Power::On, Power::Frozen);
                tokio::spawn(async move {
                    sleep(time).await;
                    switch(Power::Frozen, Power::On)
                });
            }
            _ => drop(process.power.send_replace(Power::Off)),
        }
    }

    pub fn digest(&self) -> u64 {
        self.world.lock().digest()
    }
}

/// Calls the service's Sweep, and gives the number of orphans that it holds back.
pub async fn sweep(process: &Process, max_orphans: u32) -> Result<u32> {
    let channel = tonic::transport::Endpoint::from_shared(format!("unix:{}", process.socket.display()))?
        .connect()
        .await?;
    Ok(match process.role {
        "lb" => LbClient::new(channel).sweep(SweepServicesRequest { max_orphans }).await?.get_ref().withheld,
        "policy" => {
            PolicyClient::new(channel).sweep(SweepGroupsRequest { max_orphans }).await?.get_ref().withheld
        }
        _ => IpamPortClient::new(channel).sweep(SweepRequest { max_orphans }).await?.get_ref().withheld,
    })
}
