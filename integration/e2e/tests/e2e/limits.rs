//! The project's quota, and a small subnet with settings of its own.

use kuryr_integration::{
    Json, Lab,
    cni::Sandbox,
    neutron::{self, PortQuota},
    node::{NODE1, NODE2, NODES},
    pool,
    wait::{eventually, such_that},
    workload::{self, WORKLOADS, Workload},
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab"]
fn a_pod_names_the_quota_and_starts_unaided_when_it_is_raised() {
    let lab = Lab::exclusive();
    pool::drain(&lab, &NODES);
    let quota = borrow_quota(&lab);
    let (used, processes) = (quota.used(), WORKLOADS.map(Workload::containers));
    quota.set(used);

    let pod = lab.start("waiting", NODE1);
    let event = pod.event("PortQuotaExceeded");
    assert!(event["type"] == "Warning" && event["message"].text().contains("quota"), "{event}");

    // The headroom is for pods: this one may take the very last port.
    quota.set(used + 1);
    pod.serves();
    assert_eq!(WORKLOADS.map(Workload::containers), processes, "nothing restarts");
}

fn borrow_quota(lab: &Lab) -> PortQuota {
    // Kuryr reads the quota when it sweeps, and the next test needs it to know the restored one.
    lab.defer(|| drop(workload::sweep().unwrap()));
    PortQuota::borrow(lab)
}

const MTU: u32 = 1300;

fn pool(first: &str, last: &str) -> Value {
    json!([{"start": first, "end": last}])
}

/// Moves pods to a new subnet of ten addresses, with an empty pool. Gives the IDs of its network and itself.
fn use_small_subnet(lab: &Lab) -> (String, String) {
    pool::drain(lab, &NODES);
    let network =
        neutron::create("network", json!({"name": lab.namespace, "mtu": MTU}))["id"].text().to_owned();
    let (created, on_network) = (network.clone(), format!("network_id={network}&device_owner=compute:kuryr"));
    lab.defer(move || neutron::delete("network", &created));
    lab.defer_standard_deployment();
    lab.defer(move || {
        pool::command("drain").run();
        eventually("the network has no port", || such_that(neutron::port_ids(&on_network), Vec::is_empty));
    });
    let subnet = json!({
        "network_id": network,
        "ip_version": 4,
        "cidr": "10.251.0.0/28",
        "enable_dhcp": false,
        "allocation_pools": pool("10.251.0.2", "10.251.0.11"),
        "dns_nameservers": ["192.0.2.53", "192.0.2.54"],
        "host_routes": [{"destination": "198.51.100.0/24", "nexthop": "10.251.0.14"}],
    });
    let subnet = neutron::create("subnet", subnet)["id"].text().to_owned();
    lab.deploy(&[
        &format!("neutron_defaults.pod_subnet={subnet}"),
        "vif_pool.ports_pool_min=5",
        "vif_pool.ports_pool_batch=5",
    ]);
    (network, subnet)
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn pools_leave_a_tenth_of_the_quota_and_yield_to_a_pod_on_another_node() {
        let lab = Lab::exclusive();
        pool::drain(&lab, &NODES);
        let quota = borrow_quota(&lab);
        // Less than the two batches that the nodes want.
        let limit = (quota.used() + 5).max(10);
        quota.set(limit);
        workload::sweep().unwrap();

        pool::command("reset node2").run();
        eventually("node2 has idle ports", || such_that(pool::idle(NODE2), |idle| !idle.is_empty()));
        pool::command("reset node1").run();
        pool::settle(&lab);
        let used = quota.used();
        assert!(used <= limit - limit / 10, "{used} of {limit} ports are in use");

        pool::drain(&lab, &[NODE1]);
        let spare = pool::ids(&pool::idle(NODE2));
        quota.set(quota.used());
        lab.start("urgent", NODE1).serves();
        assert!(spare.iter().any(|id| pool::state_of(id).is_none()), "node2 still has all of {spare:?}");
    }

    /// One test, since each change of the subnet costs two deployments.
    #[test]
    #[ignore = "needs the lab"]
    fn a_small_subnet_gives_its_routes_mtu_and_dns_keeps_headroom_and_reports_exhaustion() {
        let lab = Lab::exclusive();
        let (network, subnet) = use_small_subnet(&lab);
        let peer = lab.start("peer", NODE2);
        let sandbox = Sandbox::new(&lab.pod("tool").on(NODE1).without_sandbox().create());

        let result = sandbox.cnitool("add", &[], &json!({})).json();
        assert_eq!(result["dns"]["nameservers"], json!(["192.0.2.53", "192.0.2.54"]));
        let in_kernel = sandbox.cmd("ip route").run();
        for (destination, shown_as, gateway) in
            [("0.0.0.0/0", "default", "10.251.0.1"), ("198.51.100.0/24", "198.51.100.0/24", "10.251.0.14")]
        {
            assert!(
                result["routes"].items().contains(&json!({"dst": destination, "gw": gateway})),
                "{result}"
            );
            assert!(in_kernel.contains(&format!("{shown_as} via {gateway} dev eth0")), "{in_kernel}");
        }
        assert_eq!(sandbox.eth0()["mtu"], MTU);
        let (peer_ip, headers) = (peer.ip(), 28);
        let ping = |size: u32| {
            sandbox.cmd(&format!("ping -c 1 -W 5 -M do -s {} {peer_ip}", size - headers)).attempt()
        };
        ping(MTU).unwrap();
        ping(MTU + 1).unwrap_err();

        neutron::update("subnet", &subnet, json!({"allocation_pools": pool(&peer_ip, &peer_ip)}));
        let waiting = lab.start("waiting", NODE1);
        assert_eq!(waiting.event("SubnetExhausted")["type"], "Warning");
        neutron::update("subnet", &subnet, json!({"allocation_pools": pool("10.251.0.2", "10.251.0.11")}));
        peer.pings(&waiting.ip());

        // A pod that kubelet has yet to start would hold back its node's refill.
        drop(sandbox);
        lab.delete_pods();
        let ports = || neutron::port_ids(&format!("network_id={network}&device_owner=compute:kuryr")).len();
        eventually("the subnet is empty", || such_that(ports(), |count| *count == 0));
        workload::sweep().unwrap();
        pool::command("reset").run();
        eventually("there are idle ports", || such_that(ports(), |count| *count >= 5));
        pool::settle(&lab);
        assert!(ports() <= 9, "the pool has all ten addresses");
    }
}
