//! Faults that each need a particular order of events.

use anyhow::{Context, Result, ensure};
use kuryr_integration::kube::uid;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    faults::Mishap,
    run::{REST, Run, SECOND},
    site::{NODES, Profile},
    world::World,
};

fn admitting(app: &str) -> Value {
    let ingress = json!([{"from": [{"podSelector": {"matchLabels": {"app": app}}}]}]);
    json!({"spec": {"podSelector": {"matchLabels": {"app": "db"}}, "policyTypes": ["Ingress"], "ingress": ingress}})
}

impl World {
    fn add_app(&mut self, app: &str, node: &str) {
        self.add("pods", "a", app, json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeName": node}}));
    }

    fn shuts_out_the_old(&self) -> Result<()> {
        let [db, old] = ["db", "old"].map(|name| {
            &self.running[uid(&self.api.get("pods", &("a".into(), name.into())).unwrap_or_default())]
        });
        let port = self.cloud.neutron.get("port", &db.port).ok().context("a port is gone")?;
        ensure!(!self.cloud.neutron.admits(port, "ingress", &old.address), "the old peer is admitted");
        Ok(())
    }

    /// The policy admits, and the Service leads to, this one app.
    fn turn_to(&mut self, app: &str) {
        let _ = self.api.patch("networkpolicies", &("a".into(), "db".into()), &admitting(app));
        let _ = self.api.patch(
            "services",
            &("a".into(), "web".into()),
            &json!({"spec": {"selector": {"app": app}}}),
        );
    }
}

/// etcd returns to older versions of records that still exist, and nothing restarts. Within a minute a policy swaps its
/// peer, a Service its backend, and a pod starts. With an odd seed, the peer goes though its record cannot be written.
pub async fn restored_etcd(seed: u64) -> Result<u64> {
    let profile = Profile {
        policy: true,
        namespace_subnets: seed & 2 != 0,
        two_replicas: seed & 4 != 0,
        ..Profile::default()
    };
    let mut run = Run::start(seed, profile)?;
    {
        let mut world = run.world.lock();
        ["db", "old", "new"].into_iter().zip(NODES).for_each(|(app, node)| world.add_app(app, node));
        world.add("networkpolicies", "a", "db", admitting("old"));
        world.add_service("a", "web");
        world.turn_to("old");
    }
    run.settle(REST, World::is_as_desired).await?;
    let backup = run.world.lock().api.back_up();
    for app in ["new", "old"] {
        NODES.into_iter().for_each(|node| run.world.lock().add_pod("a", &format!("{app}-{node}"), node));
        run.world.lock().turn_to(app);
        run.settle(REST, World::is_as_desired).await?;
    }
    // So that the server's version does not soon catch up with the watcher's.
    for number in 0..3000 {
        run.world.lock().add("configmaps", "b", &format!("c{number}"), json!({}));
    }
    run.pass(REST).await?;
    run.restore_etcd(backup).await?;
    run.restarts = false;
    run.world.lock().turn_to("new");
    if seed & 1 != 0 {
        run.world.lock().weather.read_only = Some("kuryrgroupsets");
        run.within(60 * SECOND, World::shuts_out_the_old).await?;
        run.world.lock().weather.read_only = None;
    }
    run.world.lock().add_app("late", NODES[0]);
    run.within(60 * SECOND, World::is_as_desired).await?;
    Ok(run.digest())
}

/// The task that creates ports panics or hangs, after Neutron has made them.
pub async fn broken_job(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile::default())?;
    run.settle(REST, World::is_as_desired).await?;
    let (mishap, limit) = [(Mishap::Panic, REST), (Mishap::Hang, 1000 * SECOND)][seed as usize % 2];
    run.restarts = false;
    run.world.lock().weather.mishap = Some(mishap);
    (0..8).for_each(|number| run.world.lock().add_pod("a", &format!("p{number}"), NODES[0]));
    run.within(limit, World::is_as_desired).await?;
    ensure!(run.world.lock().weather.mishap.is_none(), "no job has met the mishap");
    Ok(run.digest())
}

/// A pod follows its policy at once, and overtakes it on the way to ipam-port.
pub async fn late_policy(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    run.world.lock().add_app("old", NODES[0]);
    run.settle(REST, World::is_as_desired).await?;
    {
        let mut world = run.world.lock();
        world.weather.lagging = Some("networkpolicies");
        world.add("networkpolicies", "a", "db", admitting("old"));
        world.add_app("db", NODES[0]);
        world.note_policies();
    }
    run.within(REST, World::is_as_desired).await?;
    Ok(run.digest())
}

/// A waiting pod gets the label that isolates it, and ipam-port hears of that late.
pub async fn late_label(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    run.world.lock().add_app("old", NODES[0]);
    run.world.lock().add("networkpolicies", "a", "db", admitting("old"));
    run.settle(REST, World::is_as_desired).await?;
    run.world.lock().weather.lagging = Some("pods");
    run.world.lock().add_app("new", NODES[0]);
    sleep(SECOND).await;
    {
        let (mut world, patch) = (run.world.lock(), json!({"metadata": {"labels": {"app": "db"}}}));
        world.api.patch("pods", &("a".into(), "new".into()), &patch).ok().context("the pod is gone")?;
        world.births.clear();
        world.note_policies();
    }
    run.within(REST, World::is_as_desired).await?;
    Ok(run.digest())
}

/// The API server's version is on its way to the watcher while etcd is restored, if the seed hits that moment.
pub async fn late_version(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile::default())?;
    run.settle(REST, World::is_as_desired).await?;
    let backup = run.world.lock().api.back_up();
    run.world.lock().add_app("lost", NODES[0]);
    run.within(REST, World::is_as_desired).await?;
    run.world.lock().weather.dawdling = Some("pods");
    sleep(5 * seed as u32 * SECOND).await;
    run.world.lock().weather.dawdling = None;
    run.restore_etcd(backup).await?;
    run.settle(REST, World::is_as_desired).await?;
    Ok(run.digest())
}

/// The restored ledger shows a port as idle that has had an isolated pod since, and ipam-port has not seen it go back.
pub async fn restored_unseen(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    run.world.lock().add_app("old", NODES[0]);
    run.settle(REST, World::is_as_desired).await?;
    let backup = run.world.lock().api.back_up();
    let add_pods = |run: &Run, prefix| {
        (0..3).for_each(|at| run.world.lock().add_pod("a", &format!("{prefix}{at}"), NODES[0]))
    };
    add_pods(&run, "early");
    run.settle(REST, World::is_as_desired).await?;
    run.world.lock().add(
        "networkpolicies",
        "a",
        "all",
        json!({"spec": {"podSelector": {}, "policyTypes": ["Ingress"]}}),
    );
    run.settle(REST, World::is_as_desired).await?;
    run.stop("ipam-port").await?;
    run.restore_etcd(backup).await?;
    add_pods(&run, "late");
    run.world.lock().note_policies();
    run.restarts = true;
    run.settle(REST, World::is_as_desired).await?;
    Ok(run.digest())
}
