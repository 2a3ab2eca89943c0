//! What one namespace, or an administrator, can do to the others.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kuryr_integration::{Json, kube::uid};
use kuryr_runtime::k8s::events::WAITING;
use serde_json::{Value, json};

use crate::{
    http::Request,
    run::{REST, Run, SECOND},
    site::{NODES, PROJECT, Profile, node_address},
    world::{Sandbox, World},
};

impl World {
    fn sandbox(&self, namespace: &str, name: &str) -> Result<Sandbox> {
        let pod = self.api.get("pods", &(namespace.into(), name.into())).unwrap_or_default();
        self.running.get(uid(&pod)).cloned().with_context(|| format!("{namespace}/{name} has not started"))
    }

    fn delete(&mut self, plural: &str, namespace: &str, name: &str) {
        let _ = self.api.delete(plural, &(namespace.into(), name.into()), &json!({}));
    }

    fn is_gone(&self, namespace: &str) -> Result<()> {
        ensure!(
            self.api.get("namespaces", &(String::new(), namespace.into())).is_none(),
            "{namespace} is still there"
        );
        Ok(())
    }

    fn has_no_cooling_port(&self) -> Result<()> {
        let ledgers = self.api.all("kuryrnodes");
        let cooling =
            ledgers.iter().flat_map(|it| it["spec"]["ports"].items()).find(|it| it["state"] == "Cooling");
        ensure!(cooling.is_none(), "this is not freed: {cooling:?}");
        Ok(())
    }

    fn change_port(&mut self, id: &str, change: Value) {
        self.cloud.handle(&Request::new("PUT", &format!("/v2.0/ports/{id}"), json!({"port": change})));
    }
}

/// `a` lists others' addresses in a slice, and makes pods that are huge or name groups that do not exist.
pub async fn hostile_tenant(seed: u64) -> Result<u64> {
    let mut run = Run::start(
        seed,
        Profile { policy: true, namespace_subnets: seed.is_multiple_of(2), ..Profile::default() },
    )?;
    run.world.lock().add_pod("b", "victim", "n0");
    run.settle(REST, World::is_as_desired).await?;
    {
        let world = &mut *run.world.lock();
        let addresses = [world.sandbox("b", "victim")?.address, node_address("n0"), "172.16.0.5".into()];
        for (name, kind, ip) in
            [("public", "LoadBalancer", "10.96.0.2"), ("private", "ClusterIP", "10.96.0.3")]
        {
            world.add("services", "a", name, json!({"spec": {"type": kind, "clusterIP": ip, "clusterIPs": [ip], "ports": [{"name": "p", "port": 80}], "selector": {"app": "none"}}}));
            let endpoints = addresses.each_ref().map(|it| json!({"addresses": [it]}));
            let metadata = json!({"labels": {"kubernetes.io/service-name": name}});
            world.add("endpointslices", "a", &format!("{name}-by-hand"), json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"name": "p", "port": 22}], "endpoints": endpoints}));
        }
        for number in 0..60 {
            let groups = Vec::from_iter((0..16).map(|at| format!("missing-{number}-{at}"))).join(",");
            world.add("pods", "a", &format!("picky{number}"), json!({"metadata": {"annotations": {"openstack.org/kuryr-security-groups": groups}}, "spec": {}}));
        }
        for number in 0..8 {
            let annotations = json!({"kubernetes.io/config.mirror": number.to_string().repeat(250_000)});
            world.add(
                "pods",
                "a",
                &format!("huge{number}"),
                json!({"metadata": {"annotations": annotations}, "spec": {"nodeName": "n0"}}),
            );
        }
    }
    let members = |world: &World, count: usize| {
        let found = Vec::from_iter(world.cloud.octavia.all("member").map(|it| it["address"].text()));
        ensure!(found.len() == count, "the members are {found:?}");
        Ok(())
    };
    // All three behind the cluster IP, and only the VM behind the floating IP.
    run.within(REST, |world| members(world, 4)).await?;
    (0..12).for_each(|number| run.world.lock().add_pod("b", &format!("p{number}"), "n0"));
    run.within(REST, |world| {
        (0..12).try_for_each(|number| world.sandbox("b", &format!("p{number}")).map(drop))
    })
    .await?;
    {
        let world = &mut *run.world.lock();
        ensure!(
            world.has_event("KuryrEndpointRefused") && world.has_event("KuryrInvalidAnnotation"),
            "an Event is missing"
        );
        ensure!(
            world.api.all("kuryrnodes").iter().all(|it| it.to_string().len() < 100_000),
            "a ledger has a huge string"
        );
        world.delete("namespaces", "", "b");
    }
    run.within(4 * REST, |world| world.is_gone("b").and(world.has_no_cooling_port())).await?;
    Ok(run.digest())
}

/// `a` has a policy and a Service that no quota has room for, while pods come and go.
pub async fn full_quotas(seed: u64) -> Result<u64> {
    let profile = Profile { policy: true, namespace_subnets: seed.is_multiple_of(2), ..Profile::default() };
    let mut run = Run::start(seed, profile)?;
    run.world.lock().add_pod("a", "first", "n0");
    let from_all = json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [{"from": [{"namespaceSelector": {}}]}]});
    run.world.lock().add("networkpolicies", "a", "wide", json!({"spec": from_all}));
    run.settle(REST, World::is_as_desired).await?;
    {
        let world = &mut *run.world.lock();
        let rules = world.cloud.neutron.all("security_group_rule").count();
        world.cloud.neutron.quotas.insert("security_group_rule", rules);
        world.cloud.octavia.quotas.insert("loadbalancer", 0);
        world.add("services", "b", "web", json!({"spec": {"clusterIP": "10.96.0.2", "clusterIPs": ["10.96.0.2"], "ports": [{"name": "p80", "port": 80}], "selector": {"app": "web"}}}));
        for node in NODES {
            world.add(
                "pods",
                "b",
                node,
                json!({"metadata": {"labels": {"app": "web"}}, "spec": {"nodeName": node}}),
            );
        }
    }
    run.pass(2 * REST).await?;
    NODES[1..].iter().for_each(|node| run.world.lock().delete("pods", "b", node));
    run.pass(5 * SECOND).await?;
    run.within(REST, World::has_no_cooling_port).await?;
    run.world.lock().delete("namespaces", "", "b");
    run.within(2 * REST, |world| world.is_gone("b")).await?;
    Ok(run.digest())
}

/// Somebody changes running pods' ports in Neutron, and the pods are then deleted.
pub async fn meddling_administrator(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    let changes = [
        json!({"allowed_address_pairs": [{"ip_address": "0.0.0.0/0", "mac_address": "fa:16:3e:00:00:01"}]}),
        json!({"dns_name": "old"}),
        json!({"extra_dhcp_opts": [{"opt_name": "dns-server", "opt_value": "192.0.2.1"}]}),
        json!({"mac_address": "fa:16:3e:00:00:02"}),
        json!({}),
    ];
    let names = Vec::from_iter((0..changes.len()).map(|number| format!("p{number}")));
    names.iter().for_each(|name| run.world.lock().add_pod("a", name, "n0"));
    run.world.lock().add_pod("b", "isolated", "n1");
    run.world.lock().add(
        "networkpolicies",
        "b",
        "deny",
        json!({"spec": {"podSelector": {}, "policyTypes": ["Ingress"]}}),
    );
    run.settle(REST, World::is_as_desired).await?;
    let (ports, ip) = {
        let world = &mut *run.world.lock();
        let ports =
            names.iter().map(|name| Ok(world.sandbox("a", name)?.port)).collect::<Result<Vec<_>>>()?;
        ports.iter().zip(changes).for_each(|(port, change)| world.change_port(port, change));
        let ip = world
            .cloud
            .neutron
            .create("floatingip", &json!({"project_id": PROJECT, "port_id": ports.last()}))
            .ok()
            .context("no floating IP")?;
        names.iter().for_each(|name| world.delete("pods", "a", name));
        let opened = world.sandbox("b", "isolated")?.port;
        world.change_port(
            &opened,
            json!({"security_groups": [], "port_security_enabled": false, "device_owner": "network:dhcp"}),
        );
        (ports, ip)
    };
    run.pass(REST).await?;
    run.settle(REST, World::is_as_desired).await?;
    let world = run.world.lock();
    let kept = Vec::from_iter(ports.iter().filter_map(|id| world.cloud.neutron.get("port", id).ok()));
    ensure!(kept.is_empty(), "these wait for other pods: {kept:?}");
    ensure!(world.cloud.neutron.get("floatingip", &ip).is_ok(), "the user's floating IP is gone");
    let closed =
        world.cloud.neutron.get("port", &world.sandbox("b", "isolated")?.port).ok().context("no port")?;
    ensure!(closed["port_security_enabled"] == true && closed["device_owner"] == "compute:kuryr", "{closed}");
    Ok(world.digest())
}

/// `a` asks for more of each kind than the quotas have. `b` comes afterwards, and gets what it asks for.
pub async fn greedy_tenant(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    let ask = |world: &mut World, namespace: &str, number: usize| {
        let (name, ip) = (format!("x{number}"), format!("10.96.0.{}", 2 + number));
        let blocks = (0..12).map(|at| json!({"ipBlock": {"cidr": format!("192.0.{number}.{}/32", 2 * at)}}));
        let spec = json!({"podSelector": {"matchLabels": {"app": name}}, "policyTypes": ["Ingress"], "ingress": [{"from": Value::from_iter(blocks)}]});
        world.add("networkpolicies", namespace, &name, json!({"spec": spec}));
        let spec =
            json!({"type": "LoadBalancer", "clusterIP": ip, "clusterIPs": [ip], "ports": [{"port": 80}]});
        world.add("services", namespace, &name, json!({"spec": spec}));
    };
    run.settle(REST, World::is_as_desired).await?;
    {
        let world = &mut *run.world.lock();
        // An even seed runs out of the first of each pair, and an odd one out of the second.
        let (groups, rules, balancers, ips) = [(30, 5000, 30, 100), (100, 300, 100, 30)][seed as usize % 2];
        world.cloud.neutron.quotas.extend([
            ("security_group", groups),
            ("security_group_rule", rules),
            ("floatingip", ips),
        ]);
        world.cloud.octavia.quotas.insert("loadbalancer", balancers);
    }
    // Until the readings from before the quotas have expired.
    run.pass(3 * REST).await?;
    (0..40).for_each(|number| ask(&mut run.world.lock(), "a", number));
    run.pass(4 * REST).await?;
    ask(&mut run.world.lock(), "b", 40);
    run.within(REST, |world| {
        let key = ("b".into(), "x40".into());
        let service = world.api.get("services", &key).unwrap_or_default();
        ensure!(service["status"]["loadBalancer"]["ingress"].is_array(), "b's Service has no floating IP");
        let rules = world.cloud.neutron.all("security_group_rule");
        let count = rules.filter(|it| it["remote_ip_prefix"].text().starts_with("192.0.40.")).count();
        ensure!(count == 12, "b's policy has {count} rules");
        let events = world.api.all("events");
        let refusals =
            events.iter().filter(|it| it["message"].text().contains("kept for namespaces with fewer"));
        let kinds = BTreeSet::from_iter(refusals.map(|it| it["involvedObject"]["kind"].text()));
        ensure!(kinds.len() == 2, "only these were told: {kinds:?}");
        Ok(())
    })
    .await?;
    Ok(run.digest())
}

/// `b` waits for the moment in which the pod of `a` restarts.
pub async fn shared_addresses(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { two_replicas: seed % 2 == 1, ..Profile::default() })?;
    let add = |run: &Run, namespace, node| {
        let metadata = json!({"annotations": {"openstack.org/kuryr-fixed-ip": "10.0.0.200"}});
        run.world.lock().add(
            "pods",
            namespace,
            "db",
            json!({"metadata": metadata, "spec": {"nodeName": node}}),
        );
    };
    add(&run, "a", "n0");
    run.within(REST, |world| world.sandbox("a", "db").map(drop)).await?;
    add(&run, "b", "n1");
    run.world.lock().delete("pods", "a", "db");
    run.pass(3 * REST).await?;
    ensure!(run.world.lock().sandbox("b", "db").is_err(), "b has taken the address");
    ensure!(run.world.lock().has_event("KuryrNotAllowed"), "b has not been told");
    add(&run, "a", "n2");
    run.within(REST, |world| world.sandbox("a", "db").map(drop)).await?;
    Ok(run.digest())
}

pub async fn mirror_of_another(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile::default())?;
    run.world.lock().add_pod("b", "victim", "n0");
    run.settle(REST, World::is_as_desired).await?;
    let victim = run.world.lock().api.get("pods", &("b".into(), "victim".into())).unwrap_or_default();
    let metadata = json!({"annotations": {"kubernetes.io/config.mirror": uid(&victim)}});
    run.world.lock().add("pods", "a", "mirror", json!({"metadata": metadata, "spec": {"nodeName": "n0"}}));
    let holders = |world: &World| {
        let ledger = world.api.get("kuryrnodes", &(String::new(), "n0".into())).unwrap_or_default();
        BTreeSet::from_iter(
            ledger["spec"]["ports"]
                .items()
                .iter()
                .filter_map(|it| Some(it["holder"]["name"].as_str()?.to_owned())),
        )
    };
    run.within(REST, |world| {
        holders(world).contains("mirror").then_some(()).context("the mirror has no port")
    })
    .await?;
    run.world.lock().delete("pods", "a", "mirror");
    while holders(&run.world.lock()).contains("mirror") {
        run.tick().await?;
    }
    ensure!(holders(&run.world.lock()).contains("victim"), "the victim has lost its port");
    Ok(run.digest())
}

/// Octavia's provider is still at work on the pools of a Service with a hundred ports.
pub async fn large_service(seed: u64, makes_progress: bool) -> Result<u64> {
    let mut run = Run::start(seed, Profile::default())?;
    let ports = Value::from_iter((1..=100).map(|port| json!({"name": format!("p{port}"), "port": port})));
    run.world.lock().add(
        "services",
        "a",
        "wide",
        json!({"spec": {"clusterIP": "10.96.0.2", "clusterIPs": ["10.96.0.2"], "ports": ports}}),
    );
    run.settle(REST, World::is_as_desired).await?;
    {
        let octavia = &mut run.world.lock().cloud.octavia;
        for pool in
            Vec::from_iter(octavia.all("pool").filter(|it| it["name"].text().starts_with("a/wide")).cloned())
        {
            octavia.put(pool["id"].text(), &json!({"provisioning_status": "PENDING_CREATE"}));
        }
        octavia.member_lists = 0;
    }
    // The OVN provider finishes the parts one by one, and each moves the load balancer's time stamp. A stalled one moves it once.
    for second in 0..REST.as_secs() + 35 {
        if makes_progress || second == 0 {
            let octavia = &mut run.world.lock().cloud.octavia;
            let wide =
                octavia.all("loadbalancer").find(|it| it["name"] == "a/wide").context("it has gone")?;
            let stamp = format!("2031-01-01T00:{:02}:{:02}", second / 60, second % 60);
            octavia.put(wide["id"].clone().text(), &json!({"updated_at": stamp}));
        }
        run.pass(SECOND).await?;
    }
    ensure!(run.world.lock().has_event(WAITING), "it has no Event");
    ensure!(run.world.lock().cloud.octavia.member_lists == 0, "pending pools were read");
    run.world.lock().delete("services", "a", "wide");
    run.within(10 * SECOND, World::is_as_desired).await?;
    Ok(run.digest())
}

/// A running pod gets a policy that admits 200 blocks and one pod, and Neutron takes a second for each rule.
pub async fn large_policy(seed: u64) -> Result<u64> {
    let mut run = Run::start(seed, Profile { policy: true, ..Profile::default() })?;
    for (app, node) in [("db", "n0"), ("web", "n1")] {
        run.world.lock().add(
            "pods",
            "a",
            app,
            json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeName": node}}),
        );
    }
    run.settle(REST, World::is_as_desired).await?;
    let blocks = (0..200).map(|at| json!({"ipBlock": {"cidr": format!("1.0.{at}.0/25")}}));
    let from = Value::from_iter(blocks.chain([json!({"podSelector": {"matchLabels": {"app": "web"}}})]));
    let spec = json!({"podSelector": {"matchLabels": {"app": "db"}}, "policyTypes": ["Ingress"], "ingress": [{"from": from}]});
    run.world.lock().weather.time_per_rule = SECOND;
    run.world.lock().add("networkpolicies", "a", "db", json!({"spec": spec}));
    for second in 0..240 {
        run.pass(SECOND).await?;
        let world = run.world.lock();
        let port =
            world.cloud.neutron.get("port", &world.sandbox("a", "db")?.port).ok().context("no port")?;
        let admits = |address: &str| world.cloud.neutron.admits(port, "ingress", address);
        ensure!(admits(&world.sandbox("a", "web")?.address), "the peer is shut out after {second} s");
        ensure!(
            second < 30 || (!admits("203.0.113.1") && world.has_event(WAITING)),
            "it is open or untold after {second} s"
        );
        ensure!(second < 239 || admits("1.0.199.1"), "the last block is not admitted");
    }
    Ok(run.digest())
}
