//! The trials. Each needs a paused clock and a `LocalSet`, and gives a digest of all calls.

pub mod guardrails;
pub mod ownership;
pub mod recovery;
pub mod tenants;

use std::time::Duration;

use anyhow::{Result, ensure};
use kuryr_integration::{Json, kube::name};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    kubernetes::{Backup, key},
    link::Power,
    process::ROLES,
    run::{REST, Run, SECOND, sweep},
    site::{NODES, Profile},
    workload::NAMESPACES,
    world::World,
};

/// Users work while all kinds of things go wrong. Then faults stop, and at last everything is deleted.
pub async fn faults(seed: u64) -> Result<u64> {
    let mut dice = fastrand::Rng::with_seed(seed);
    let [namespace_subnets, policy, address_groups, nested, two_replicas] =
        [0.5, 0.7, 0.4, 0.3, 0.3].map(|chance| dice.f64() < chance);
    let mut run =
        Run::start(seed, Profile { namespace_subnets, policy, address_groups, nested, two_replicas })?;
    run.world.lock().weather.failures = [0.02, 0.05, 0.15][dice.usize(..3)];
    // Half of the runs have a backup, and a restore at any later moment.
    let (backup_at, mut backup) = (dice.usize(..500), Backup::default());
    let restore_at = (backup_at < 250).then(|| dice.usize(backup_at..250));
    for step in 0..250 {
        run.tick().await?;
        if step == backup_at {
            backup = run.world.lock().api.back_up();
        }
        if Some(step) == restore_at {
            run.restore_etcd(backup.clone()).await?;
        }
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
    run.world.lock().knows_of_no_original()?;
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
        world.deletions.len()
    };
    run.upset_a_process();
    run.pass(4 * REST).await?;
    {
        let world = run.world.lock();
        let (deletions, limit) = (&world.deletions[before..], world.site.config.kubernetes.max_orphans);
        for kind in deletions {
            let count = deletions.iter().filter(|it| *it == kind).count();
            ensure!(count <= limit as usize, "{count} {kind} were deleted");
        }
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
            let withheld = sweep(process, 1000).await?;
            ensure!(withheld == 0, "{} holds {withheld} back", process.role);
        }
        run.pass(REST).await?;
    }
    run.settle(REST, World::is_as_desired).await?;
    Ok(run.digest())
}
