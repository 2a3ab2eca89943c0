//! The trials. Each needs a paused clock and a `LocalSet`, and gives a digest of all calls.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kuryr_integration::{Json, kube::name};
use kuryr_proto::{
    SweepGroupsRequest, SweepRequest, SweepServicesRequest, ipam_port_client::IpamPortClient,
    lb_client::LbClient, policy_client::PolicyClient,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    kubernetes::{Backup, key},
    link::Power,
    process::{Launcher, Process, ROLES},
    site::{NODES, Profile},
    workload::NAMESPACES,
    world::{Shared, World},
};

const TICK: Duration = Duration::from_millis(200);
const SECOND: Duration = Duration::from_secs(1);
/// Longer than the period of the sweeps.
const REST: Duration = Duration::from_secs(25);
/// Longer than the longest backoff of a write.
const PATIENCE: Duration = Duration::from_secs(600);

struct Run {
    world: Shared,
    launcher: Launcher,
    processes: Vec<Process>,
    restarts: bool,
}

impl Run {
    fn start(seed: u64, profile: Profile) -> Result<Self> {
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

    async fn tick(&mut self) -> Result<()> {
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

    async fn pass(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.tick().await?;
        }
        Ok(())
    }

    /// Waits until Kuryr has written nothing for `rest`, and the world is right.
    async fn settle(&mut self, rest: Duration, is_right: fn(&World) -> Result<()>) -> Result<()> {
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

    fn upset_a_process(&mut self) {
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

    fn digest(&self) -> u64 {
        self.world.lock().digest()
    }
}

/// Users work while all kinds of things go wrong. Then faults stop, and at last everything is deleted.
pub async fn faults(seed: u64) -> Result<u64> {
    let mut dice = fastrand::Rng::with_seed(seed);
    let [namespace_subnets, policy, address_groups, nested, two_replicas] =
        [0.5, 0.7, 0.4, 0.3, 0.3].map(|chance| dice.f64() < chance);
    let mut run =
        Run::start(seed, Profile { namespace_subnets, policy, address_groups, nested, two_replicas })?;
    run.world.lock().weather.failures = [0.02, 0.05, 0.15][dice.usize(..3)];
    for _ in 0..250 {
        run.tick().await?;
        match dice.u8(..100) {
            0..35 => run.world.lock().act(),
            35..39 => run.world.lock().meddle(),
            39 => run.upset_a_process(),
            _ => {}
        }
    }
    run.world.lock().weather.failures = 0.0;
    run.world.lock().lift_quotas();
    run.settle(REST, World::is_as_desired).await?;
    for (plural, names) in [("namespaces", &NAMESPACES[..]), ("nodes", &NODES)] {
        for name in names {
            let _ = run.world.lock().api.delete(plural, &(String::new(), name.to_string()), &json!({}));
        }
    }
    run.settle(Duration::ZERO, World::is_bare).await?;
    Ok(run.digest())
}

/// The survivor holds every shard within 10 s of a kill, and within 1 s of a stop.
pub async fn failover(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, two_replicas: true, ..Profile::default() })?;
    for (is_killed, limit) in [(true, 10 * SECOND), (false, SECOND)] {
        run.restarts = true;
        run.settle(10 * SECOND, World::is_as_desired).await?;
        sleep(Duration::from_millis(fastrand::u64(..2000))).await;
        run.restarts = false;
        for process in &run.processes[..ROLES.len()] {
            match is_killed {
                true => drop(process.power.send_replace(Power::Off)),
                false => process.stop.cancel(),
            }
        }
        NODES
            .into_iter()
            .for_each(|node| run.world.lock().add_pod("a", &format!("{node}-{is_killed}"), node));
        run.pass(limit).await?;
        let world = run.world.lock();
        ensure!(world.running.len() == world.api.all("pods").len(), "pods wait longer than {limit:?}");
        let leases = world.api.all("leases");
        let holders = leases.iter().map(|lease| lease["spec"]["holderIdentity"].text());
        let holders = std::collections::BTreeSet::from_iter(holders);
        ensure!(
            holders.len() == 3 && leases.iter().filter(|it| name(it).contains("shard")).count() == 24,
            "{holders:?}"
        );
    }
    Ok(run.digest())
}

/// A cluster with more of each kind than `max_orphans`, and a backup from before it had any.
async fn populated(seed: u64) -> Result<(Run, Backup)> {
    let profile = Profile { namespace_subnets: seed.is_multiple_of(2), policy: true, ..Profile::default() };
    let mut run = Run::start(seed, profile)?;
    run.settle(5 * SECOND, World::is_as_desired).await?;
    let early = run.world.lock().api.back_up();
    for number in 0..45 {
        let (mut world, name) = (run.world.lock(), format!("x{number}"));
        world.add_pod("a", &name, NODES[number % NODES.len()]);
        if number < 22 {
            world.add_service(NAMESPACES[number % 2], &name);
            world.add_policy("b", &name);
        }
    }
    run.settle(REST, World::is_as_desired).await?;
    Ok((run, early))
}

/// After the API server has listed nothing for a while, all is as it was.
pub async fn empty_lists(seed: u64) -> Result<u64> {
    let (mut run, _) = populated(seed).await?;
    let before = {
        let mut world = run.world.lock();
        world.weather.hollow = true;
        let same = world.api.back_up();
        world.api.restore(same);
        world.cloud_writes
    };
    run.pass(REST).await?;
    // A new watcher has nothing to compare its lists with.
    run.processes[0].stop.cancel();
    run.pass(2 * REST).await?;
    {
        let mut world = run.world.lock();
        world.weather.hollow = false;
        let same = world.api.back_up();
        world.api.restore(same);
    }
    run.settle(REST, World::is_as_desired).await?;
    let writes = run.world.lock().cloud_writes - before;
    ensure!(writes == 0, "the cloud got {writes} writes");
    Ok(run.digest())
}

/// etcd is wiped, or goes back to before there was any pod. Nothing is deleted on a large scale until the
/// operator says so.
pub async fn lost_state(seed: u64) -> Result<u64> {
    let (mut run, early) = populated(seed).await?;
    let before = {
        let mut world = run.world.lock();
        world.api.restore(if seed % 4 < 2 { early } else { Backup::default() });
        world.found_cluster();
        world.add_node(NODES[0]);
        world.running.clear();
        world.deletions
    };
    run.upset_a_process();
    run.pass(4 * REST).await?;
    {
        let world = run.world.lock();
        let (deletions, limit) = (world.deletions - before, world.site.config.kubernetes.max_orphans);
        ensure!(deletions <= limit as usize, "{deletions} resources were deleted");
        let events = world.api.all("events");
        let pleas = Vec::from_iter(events.iter().filter(|it| it["reason"] == "KuryrDeletionWithheld"));
        for kind in ["ports", "load balancers", "security groups"] {
            let names_it =
                pleas.iter().any(|it| it["message"].text().contains(kind) && key(it).0 == "default");
            ensure!(names_it, "no Event asks about the {kind}");
        }
    }
    // A network can go only after its ports, and a group after its carriers.
    for _ in 0..2 {
        for process in &run.processes[1..] {
            let (socket, max_orphans) = (format!("unix:{}", process.socket.display()), 1000);
            let channel = tonic::transport::Endpoint::from_shared(socket)?.connect().await?;
            let withheld = match process.role {
                "lb" => {
                    LbClient::new(channel)
                        .sweep(SweepServicesRequest { max_orphans })
                        .await?
                        .get_ref()
                        .withheld
                }
                "policy" => {
                    PolicyClient::new(channel)
                        .sweep(SweepGroupsRequest { max_orphans })
                        .await?
                        .get_ref()
                        .withheld
                }
                _ => {
                    IpamPortClient::new(channel).sweep(SweepRequest { max_orphans }).await?.get_ref().withheld
                }
            };
            ensure!(withheld == 0, "{} holds {withheld} back", process.role);
        }
        run.pass(REST).await?;
    }
    run.settle(REST, World::is_as_desired).await?;
    Ok(run.digest())
}
