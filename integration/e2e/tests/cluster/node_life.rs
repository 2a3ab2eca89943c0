//! A node is drained, rebooted and replaced.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::kubectl,
    env, kube, neutron,
    node::{HEIR, NODE1, NODE2, Node, await_forwarding, tap},
    pod::HTTP_PORT,
    pool,
    wait::{check, eventually, such_that, within},
    workload,
};
use serde_json::{Value, json};

use crate::machine::{admit_only, await_ready, forward, host_port, power, power_off};

/// Leaves Kuryr's control services on node1, and node2 cordoned.
fn drain_node2(lab: &Lab) {
    lab.defer(|| drop(kubectl("uncordon node2").outcome()));
    kubectl("drain node2 --ignore-daemonsets --force --timeout 120s").run();
    workload::await_all();
}

fn ports_of(node: Node) -> Vec<String> {
    neutron::port_ids(&format!("device_id=node:{}", node.name))
}

/// Deletes the Node and its disk, and waits until Kuryr has let go of it.
fn scrap(node: Node) {
    power("off", node).run();
    power("wipe", node).run();
    kube::delete(&node.path());
    within(180, &format!("{} has left nothing", node.name), || {
        such_that(kube::get(&pool::ledger_path(node)), Value::is_null)?;
        such_that(ports_of(node), Vec::is_empty)
    });
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_drain_of_the_only_node_ends_and_leaks_no_port() {
        let lab = Lab::exclusive();
        lab.defer(|| drop(kubectl("uncordon node1 node2").run()));
        let drain = |node: &str| kubectl("drain --ignore-daemonsets --force --timeout 2m").arg(node).run();
        drain(NODE2.name);
        workload::await_all();
        // They outlast ipam-port.
        let pods = ["a", "b", "c"].map(|name| {
            lab.pod(name)
                .on(NODE1)
                .until_finished()
                .with("terminationGracePeriodSeconds", serde_json::json!(15))
                .create()
        });
        pods.iter().for_each(|pod| drop(pod.active_record()));
        assert!(pods.iter().all(|pod| pod.has_finalizer()));
        drain(NODE1.name);

        kubectl("uncordon node1 node2").run();
        workload::await_all();
        pods.iter().for_each(|pod| pod.await_gone());
        pool::sweep_until("every port is accounted for", pool::accounted_for_with_hosts);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_drained_node_keeps_only_its_own_port_and_a_rebooted_one_clears_its_stale_rows() {
        let lab = Lab::exclusive();
        let (peer, evicted) = (lab.start("peer", NODE1), lab.start("evicted", NODE2));
        evicted.serves();
        let host = host_port(NODE2);
        drain_node2(&lab);
        evicted.await_gone();
        eventually("only the host's port is left", || {
            such_that(ports_of(NODE2), |ids| *ids == [host.id.clone()])
        });
        kubectl("uncordon node2").run();

        forward(NODE2);
        let (stays, leaves) = (lab.backend("stays", NODE2), lab.start("leaves", NODE2));
        let port = lab.service("web").with("type", json!("NodePort")).create().node_port(0);
        leaves.serves();
        let (ip, stale) = (stays.ip(), leaves.port().id);
        let idle = pool::await_pool_on(NODE2, &lab.home().first_network().await_routed());
        power_off(&lab, NODE2);
        leaves.force_delete();
        let rows = NODE1.cmd("ovsdb-tool query /data/node2/etc/openvswitch/conf.db");
        let rows = rows.arg(json!(["Open_vSwitch", {"op": "select", "table": "Port", "where": []}])).run();
        assert!([&stale, &idle[0].id].iter().all(|id| rows.contains(&tap(id))), "{rows}");

        power("on", NODE2).run();
        NODE1.reaches(&ip, "stays");
        assert_eq!(host_port(NODE2).id, host.id);
        NODE2.reaches(&peer.ip(), "peer");
        forward(NODE2);
        Client::outside().reaches(NODE2.address, port, &["stays:7001"]);
        lab.start("new", NODE2).serves();
        eventually("every row of the switch has its link", || {
            let broken = NODE2.cmd("ovs-vsctl --bare --columns=name find interface ofport=-1").run();
            check(broken.is_empty(), broken)
        });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_node_is_replaced_under_its_address_and_then_under_its_name_with_a_port_to_adopt() {
        let lab = Lab::exclusive();
        let peer = lab.backend("peer", NODE1);
        drain_node2(&lab);
        lab.start("lost", NODE2).serves();
        lab.defer(|| {
            if !kube::get(&HEIR.path()).is_null() {
                scrap(HEIR);
            }
            power("on", NODE2).run();
        });
        scrap(NODE2);

        let serves_a_pod = |node: Node| {
            power("on", node).run();
            await_ready(node);
            let ip = lab.start(node.name, node).ip();
            NODE1.reaches(&ip, node.name);
            node.reaches(&peer.ip(), "peer");
            ip
        };
        serves_a_pod(HEIR);
        scrap(HEIR);

        let own = json!({
            "name": "kubelet-node2",
            "network_id": env("LAB_NODE_NET"),
            "fixed_ips": [{"ip_address": NODE2.cloud_address}],
            "security_groups": [env("LAB_POD_SECURITY_GROUP")],
            "binding:host_id": NODE2.name,
        });
        let own = neutron::create("port", own)["id"].text().to_owned();
        let ip = serves_a_pod(NODE2);
        let host = host_port(NODE2);
        assert_eq!(
            (&host.id, &*host.address, &host.record["adopted"]),
            (&own, NODE2.cloud_address, &json!(true))
        );
        let policy = admit_only(&lab.home(), &[]);
        Client::on(NODE1).await_shut_out(&ip, HTTP_PORT);
        NODE2.reaches(&ip, NODE2.name);
        policy.remove();

        // As the original's installers leave it: on the switch already, with a link of their own.
        let stopped = workload::AGENT.stop(&lab);
        let tap = tap(&own);
        NODE2
        .script(&format!(
            "ovs-vsctl remove interface {tap} external_ids kuryr-node; rm /var/lib/kuryr/attachments/{}.json",
            &own[..11]
        ))
        .run();
        let (index, route) = (NODE2.link("kuryr0")["ifindex"].take(), "10.128.0.0/14");
        NODE2.cmd("ip route delete").arg(route).run();
        stopped.start();
        NODE2.reaches(&peer.ip(), "peer");
        assert_eq!(NODE2.link("kuryr0")["ifindex"], index);

        // Outsiders come by an address pair under policy, and else by the port's own address.
        forward(NODE2);
        let port = lab.service("web").with("type", json!("NodePort")).create().node_port(0);
        await_forwarding(NODE2.name, 1);
        Client::on(NODE1).reaches(NODE1.address, port, &["peer:7001"]);
        Client::outside().reaches(NODE2.address, port, &["peer:7001"]);
        lab.deploy(&["kubernetes.pod_security_groups_driver=default"]);
        Client::outside().reaches(NODE2.address, port, &["peer:7001"]);

        drain_node2(&lab);
        scrap(NODE2);
        assert_eq!(neutron::get("port", &own)["name"], "kubelet-node2");
        neutron::delete("port", &own);
    }
}
