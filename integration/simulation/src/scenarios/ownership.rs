//! What is ours, and what only looks so.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kuryr_integration::{
    Json,
    kube::{name, uid},
};
use kuryr_records::{POD_FINALIZER, SERVICE_FINALIZER, load_balancer::FINALIZER};
use kuryr_runtime::controller::takeover::TAKEOVER;
use serde_json::{Value, json};

use crate::{
    http::Request,
    kubernetes::key,
    link::Power,
    run::{REST, Run, SECOND, sweep},
    site::{MARK, PROJECT, Profile},
    world::World,
};

fn at(namespace: &str, name: &str) -> (String, String) {
    (namespace.into(), name.into())
}

impl World {
    /// Or Kuryr would take unmarked resources for its own.
    pub fn knows_of_no_original(&self) -> Result<()> {
        let is_noted = self.api.all("leases").iter().any(|it| name(it) == TAKEOVER);
        ensure!(!is_noted, "Kuryr takes its own traces for the original's");
        Ok(())
    }

    /// As the original makes them: a load balancer with no mark, and a floating IP on it.
    fn add_unmarked_balancer(&mut self, name: &str, vip: &str) -> Result<[Value; 2]> {
        let fields = json!({"name": name, "project_id": PROJECT, "provider": "ovn", "vip_subnet_id": self.site.service_subnet, "vip_address": vip});
        let made = self.cloud.handle(&Request::new(
            "POST",
            "/v2/lbaas/loadbalancers",
            json!({"loadbalancer": fields}),
        ));
        let balancer = made.json()["loadbalancer"].take();
        let ip =
            json!({"project_id": PROJECT, "description": "kuryr_lb", "port_id": balancer["vip_port_id"]});
        let ip = self
            .cloud
            .neutron
            .create("floatingip", &ip)
            .and_then(|id| self.cloud.neutron.get("floatingip", &id));
        Ok([balancer, ip.ok().context("no floating IP")?.clone()])
    }

    fn add_public_service(&mut self, namespace: &str, name: &str, ip: &str, finalizers: &[&str]) {
        let spec = json!({"type": "LoadBalancer", "clusterIP": ip, "clusterIPs": [ip], "ports": [{"name": "p80", "port": 80}], "selector": {"app": "web"}});
        self.add("services", namespace, name, json!({"metadata": {"finalizers": finalizers}, "spec": spec}));
    }

    /// A KuryrLoadBalancer that calls the floating IP its own.
    fn add_record(&mut self, (namespace, name): (&str, &str), owner: &str, balancer: &Value, ip: &Value) {
        let owners = json!([{"apiVersion": "v1", "kind": "Service", "name": name, "uid": owner}]);
        let status = json!({"loadbalancer": {"id": balancer["id"], "name": balancer["name"], "project_id": PROJECT, "ip": balancer["vip_address"],
"subnet_id": balancer["vip_subnet_id"], "port_id": balancer["vip_port_id"], "provider": "ovn", "security_groups": []},
"service_pub_ip_info": {"ip_id": ip["id"], "ip_addr": ip["floating_ip_address"], "alloc_method": "pool"}});
        let metadata =
            json!({"finalizers": [FINALIZER], "ownerReferences": (!owner.is_empty()).then_some(owners)});
        self.add(
            "kuryrloadbalancers",
            namespace,
            name,
            json!({"metadata": metadata, "spec": {"ip": balancer["vip_address"]}, "status": status}),
        );
    }

    /// After a takeover, the unmarked port on a node is the original's, and so ours.
    fn leave_a_pooled_port(&mut self) {
        self.foreign.retain(|_, it| it["device_owner"] != "compute:kuryr" || it["description"] != "");
    }

    fn service_uid(&self, namespace: &str, name: &str) -> String {
        uid(&self.api.get("services", &at(namespace, name)).unwrap_or_default()).to_owned()
    }

    fn balancer_and_ip(&self, name: &str) -> Result<[Value; 2]> {
        let balancer = self
            .cloud
            .octavia
            .all("loadbalancer")
            .find(|it| it["name"] == name && it["description"].text().starts_with(&format!("{MARK} ")));
        let balancer = balancer.with_context(|| format!("{name} has no load balancer"))?;
        let ip = self.cloud.neutron.with("floatingip", "port_id", balancer["vip_port_id"].text()).pop();
        Ok([balancer.clone(), ip.with_context(|| format!("{name} has no floating IP"))?])
    }
}

/// A tenant's KuryrLoadBalancers name a user's, another Service's and another cluster's load balancers and floating IPs.
pub async fn forged_records(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    run.world.lock().add_public_service("a", "victim", "10.96.0.2", &[]);
    run.settle(REST, World::is_as_desired).await?;
    run.stop("lb").await?;
    let before = {
        let world = &mut *run.world.lock();
        let (victim, victims) = (world.service_uid("a", "victim"), world.balancer_and_ip("a/victim")?);
        // All that it lacks to be the original's is a takeover.
        let users = world.add_unmarked_balancer("b/s0", "10.96.0.98")?;
        world.foreign_balancers.extend([&users[0], &victims[0]].map(|it| it["id"].text().to_owned()));
        world.foreign.extend([&users[1], &victims[1]].map(|it| (it["id"].text().to_owned(), it.clone())));
        let others = world
            .cloud
            .octavia
            .all("loadbalancer")
            .find(|it| it["name"] == "a/s0")
            .cloned()
            .unwrap_or_default();
        let others_ip = world.cloud.neutron.with("floatingip", "description", "kuryr cluster=sim2").remove(0);
        for (number, [balancer, ip]) in [users, victims.clone(), [others, others_ip]].iter().enumerate() {
            let name = format!("s{number}");
            world.add_public_service("b", &name, &format!("10.96.0.1{number}"), &[]);
            world.add_record(("b", &name), &world.service_uid("b", &name), balancer, ip);
            world.add_record(("b", &format!("lone{number}")), "", balancer, ip);
            world.add_record(("b", &format!("lent{number}")), &victim, balancer, ip);
        }
        world.add_record(("b", "victim"), &victim, &victims[0], &victims[1]);
        world.add(
            "pods",
            "b",
            "web",
            json!({"metadata": {"labels": {"app": "web"}}, "spec": {"nodeName": "n0"}}),
        );
        let to_itself =
            json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"to": [{"podSelector": {}}]}]});
        world.add("networkpolicies", "b", "near", json!({"spec": to_itself}));
        victims
    };
    let is_open = |world: &World, ip: &Value| {
        let prefix = format!("{}/32", ip["floating_ip_address"].text());
        world.cloud.neutron.all("security_group_rule").any(|rule| rule["remote_ip_prefix"] == prefix)
    };
    run.pass(REST).await?;
    ensure!(!is_open(&run.world.lock(), &before[1]), "a forged record has opened a policy");
    run.restarts = true;
    run.settle(REST, World::is_as_desired).await?;
    let [_, own] = run.world.lock().balancer_and_ip("b/s1")?;
    ensure!(is_open(&run.world.lock(), &own), "the policy is closed to its own Service");
    ensure!(run.world.lock().has_event("KuryrForeignResource"), "no Event tells of the forgery");
    let _ = run.world.lock().api.delete("namespaces", &at("", "b"), &json!({}));
    run.settle(REST, World::is_as_desired).await?;
    ensure!(run.world.lock().balancer_and_ip("a/victim")? == before, "the victim's resources have changed");
    Ok(run.digest())
}

/// The original's load balancer is in ERROR at the takeover. It is rebuilt with its floating IP, and both go with the Service.
pub async fn broken_at_takeover(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile::default())?;
    let [old, ip] = {
        let world = &mut *run.world.lock();
        world.leave_a_pooled_port();
        world.add_public_service("a", "web", "10.96.0.2", &[SERVICE_FINALIZER]);
        let theirs = world.add_unmarked_balancer("a/web", "10.96.0.2")?;
        world.add_record(("a", "web"), &world.service_uid("a", "web"), &theirs[0], &theirs[1]);
        theirs
    };
    run.pass(3 * SECOND).await?;
    run.world
        .lock()
        .cloud
        .octavia
        .put(old["id"].text(), &json!({"provisioning_status": "ERROR", "operating_status": "OFFLINE"}));
    run.settle(REST, World::is_as_desired).await?;
    let [new, kept] = run.world.lock().balancer_and_ip("a/web")?;
    ensure!(new["id"] != old["id"] && kept["id"] == ip["id"], "{old} with {ip} has become {new} with {kept}");
    let _ = run.world.lock().api.delete("services", &at("a", "web"), &json!({}));
    run.settle(REST, World::is_as_desired).await?;
    let world = run.world.lock();
    ensure!(world.cloud.neutron.get("floatingip", ip["id"].text()).is_err(), "the floating IP is left");
    ensure!(world.cloud.octavia.get(old["id"].text()).is_err(), "the original's load balancer is left");
    Ok(world.digest())
}

/// Two replicas of each service look for the original, which runs, but at times stalls or misses one service's decoys.
/// One dies with its decoy in place. With an odd seed, the original has served only pods.
pub async fn beside_the_original(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, two_replicas: true, ..Profile::default() })?;
    run.world.lock().has_original = true;
    let finalizers = Vec::from_iter(seed.is_multiple_of(2).then_some(SERVICE_FINALIZER));
    run.world.lock().add_public_service("a", "web", "10.96.0.2", &finalizers);
    run.world.lock().add(
        "pods",
        "a",
        "old",
        json!({"metadata": {"finalizers": [POD_FINALIZER]}, "spec": {"nodeName": "n0"}}),
    );
    for _ in 0..20 {
        run.pass(Duration::from_millis(fastrand::u64(1000..9000))).await?;
        run.processes[fastrand::usize(..run.processes.len())].power.send_replace(Power::Off);
    }
    for answers in [false, true, false, true] {
        run.world.lock().has_original = answers;
        run.pass(Duration::from_secs(25)).await?;
    }
    for service in ["ipam-port", "lb", "policy"] {
        run.world.lock().overlooked = Some(service);
        run.pass(Duration::from_secs(60)).await?;
    }
    {
        let mut world = run.world.lock();
        let leases = world.api.all("leases");
        ensure!(
            world.cloud_writes == 0 && leases.iter().all(|it| !name(it).contains("shard")),
            "a replica has started"
        );
        world.has_original = false;
        world.leave_a_pooled_port();
    }
    let decoys =
        |world: &World| world.api.all("kuryrports").iter().filter(|it| name(it).contains("decoy")).count();
    run.within(REST, |world| (decoys(world) > 0).then_some(()).context("there is no decoy")).await?;
    for process in &run.processes {
        process.power.send_replace(Power::Off);
    }
    run.settle(REST, World::is_as_desired).await?;
    ensure!(decoys(&run.world.lock()) == 0, "a dead replica's decoy is left");
    Ok(run.digest())
}

/// The namespace of the Leases is deleted, and Kuryr installed again. With an odd seed lb comes late, so that our own
/// ipam-port answers its decoy.
pub async fn reinstalled(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    run.world.lock().add_pod("a", "web", "n1");
    run.settle(REST, World::is_as_desired).await?;
    for process in &run.processes {
        process.power.send_replace(Power::Off);
    }
    {
        let mut world = run.world.lock();
        for lease in world.api.all("leases") {
            let _ = world.api.delete("leases", &key(&lease), &json!({}));
        }
    }
    run.pass(Duration::from_secs(20)).await?;
    for lb in run.processes.iter().filter(|it| it.role == "lb" && !seed.is_multiple_of(2)) {
        lb.power.send_replace(Power::Off);
    }
    run.pass(2 * REST).await?;
    run.world.lock().add_pod("a", "later", "n0");
    run.settle(REST, World::is_as_desired).await?;
    run.world.lock().knows_of_no_original()?;
    Ok(run.digest())
}

/// There are more orphaned floating IPs than `max_orphans`, but fewer than that for each of two replicas.
pub async fn orphans_of_two_replicas(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { two_replicas: true, ..Profile::default() })?;
    run.settle(REST, World::is_as_desired).await?;
    let count = run.world.lock().site.config.kubernetes.max_orphans * 8 / 5;
    for _ in 0..count {
        let _ = run
            .world
            .lock()
            .cloud
            .neutron
            .create("floatingip", &json!({"project_id": PROJECT, "description": MARK}));
    }
    run.pass(2 * REST).await?;
    for (consent, withheld, left) in [(0, count, count), (count, 0, 0)] {
        for process in run.processes.iter().filter(|it| it.role == "ipam-port") {
            let said = sweep(process, consent).await?;
            ensure!(said == withheld, "a replica holds {said} back, not {withheld}");
        }
        let found = run.world.lock().ours("floatingip").count();
        ensure!(found == left as usize, "{found} floating IPs are left, not {left}");
    }
    Ok(run.digest())
}
