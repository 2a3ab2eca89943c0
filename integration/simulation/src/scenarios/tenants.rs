//! What one namespace, or an administrator, can do to the others.

use anyhow::{Context, Result, ensure};
use kuryr_integration::{Json, kube::uid};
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
