//! ClusterNetworkPolicies that come and go under running pods.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kuryr_integration::kube::{name, uid};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    run::{REST, Run},
    site::{NODES, Profile},
    world::World,
};

impl World {
    /// How many running pods admit `peer`, and how many run.
    fn admitting(&self, peer: &str) -> (usize, usize) {
        let pods = self.api.all("pods");
        let address = &self.running[uid(pods.iter().find(|it| name(it) == peer).expect("the peer"))].address;
        let ports = self.running.values().flat_map(|it| self.cloud.neutron.get("port", &it.port).ok());
        (ports.filter(|port| self.cloud.neutron.admits(port, "ingress", address)).count(), self.running.len())
    }

    fn has_cut_nothing_allowed(&self) {
        for number in 0..PODS {
            let (admitting, running) = self.admitting(&format!("good{number}"));
            assert_eq!(admitting, running, "good{number} has been shut out");
        }
    }
}

const PODS: usize = 15;

/// Until it holds. A gap of less than a second must not go unseen.
async fn at_each_tick(run: &mut Run, is_right: impl Fn(&World) -> Result<()>) -> Result<()> {
    let end = Instant::now() + REST;
    loop {
        run.pass(Duration::from_millis(1)).await?;
        let verdict = is_right(&run.world.lock());
        if verdict.is_ok() || Instant::now() > end {
            return verdict;
        }
    }
}

/// Every pod is regrouped for it, and again when it goes. Meanwhile no allowed connection fails, and a pod that overtakes
/// the policy starts with the Deny.
pub async fn first_guardrail(seed: u64) -> Result<u64> {
    let mut run =
        Run::start(seed, Profile { policy: true, two_replicas: seed & 1 != 0, ..Profile::default() })?;
    let pod = |app, node| json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeName": node}});
    for (number, node) in (0..PODS).zip(NODES.into_iter().cycle()) {
        run.world.lock().add("pods", "a", &format!("good{number}"), pod("good", node));
    }
    run.world.lock().add("pods", "b", "bad", pod("bad", NODES[0]));
    run.settle(REST, World::is_as_desired).await?;

    let bad = json!({"pods": {"podSelector": {"matchLabels": {"app": "bad"}}}});
    let spec = json!({"tier": "Admin", "subject": {"namespaces": {}}, "ingress": [{"action": "Deny", "from": [bad]}]});
    run.world.lock().add("clusternetworkpolicies", "", "guardrail", json!({"spec": spec}));
    at_each_tick(&mut run, |world: &World| {
        world.has_cut_nothing_allowed();
        ensure!(world.admitting("bad").0 == 0, "the denied pod is admitted");
        Ok(())
    })
    .await?;
    run.world.lock().remove("clusternetworkpolicies");
    at_each_tick(&mut run, |world: &World| {
        world.has_cut_nothing_allowed();
        world.is_as_desired()
    })
    .await?;

    run.world.lock().weather.lagging = Some("clusternetworkpolicies");
    run.world.lock().add("clusternetworkpolicies", "", "guardrail", json!({"spec": spec}));
    run.world.lock().add("pods", "a", "hasty", pod("good", NODES[0]));
    at_each_tick(&mut run, |world: &World| {
        let hasty = world.api.get("pods", &("a".into(), "hasty".into())).unwrap_or_default();
        let Some(sandbox) = world.running.get(uid(&hasty)) else { anyhow::bail!("it has not started") };
        let bad =
            &world.running[uid(&world.api.get("pods", &("b".into(), "bad".into())).unwrap_or_default())];
        let port = world.cloud.neutron.get("port", &sandbox.port).ok().context("its port is gone")?;
        assert!(
            !world.cloud.neutron.admits(port, "ingress", &bad.address),
            "it has started without the Deny"
        );
        Ok(())
    })
    .await?;
    Ok(run.digest())
}
