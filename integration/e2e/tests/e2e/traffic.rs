//! Where packets go, and where they do not.

use kuryr_integration::{
    Json, Lab,
    cni::Sandbox,
    env,
    node::{NODE1, NODE2, tap},
    pod::{HTTP_PORT, vif},
    pool::{self, BATCH, State},
    proxy::Faults,
    wait::{eventually, such_that},
};
use serde_json::json;

#[test]
#[ignore = "needs the lab"]
fn pods_on_two_nodes_and_a_vm_ping_each_other() {
    let lab = Lab::shared();
    let (a, b) = (lab.start("a", NODE1), lab.start("b", NODE2));
    let vm_ip = "10.244.250.9";
    NODE2.plug_vm(&lab, "e2e-vm", &env("LAB_POD_NET"), vm_ip);
    let (a_ip, b_ip) = (a.ip(), b.ip());

    // Once, with no second try: ADD has returned, so traffic must pass.
    a.exec("ping -c 1 -W 5").arg(&b_ip).run();
    b.exec("ping -c 1 -W 5").arg(&a_ip).run();

    for (pod, ip) in [(&a, &a_ip), (&b, &b_ip)] {
        pod.pings(vm_ip);
        NODE2.cmd("ip netns exec e2e-vm ping -c 1 -W 5").arg(ip).run();
        pod.serves();
        let port = pod.port();
        assert_eq!(port.ip(), ip);
        assert_eq!(pod.node().switch_interface(&port.id), tap(&port.id));
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_hybrid_port_carries_traffic_through_its_linux_bridge() {
    let lab = Lab::exclusive();
    pool::drain(&lab, &[NODE1]);
    lab.neutron().inject(Faults { hybrid_plug: true, ..Faults::default() });
    let pod = lab.start("hybrid", NODE1);
    pod.port();
    lab.neutron().heal();
    pod.serves();

    let id = pod.port().id;
    let name = |prefix: &str| format!("{prefix}{}", &id[..11]);
    assert_eq!(NODE1.switch_interface(&id), name("qvo"));
    for member in ["tap", "qvb"] {
        assert_eq!(NODE1.link(&name(member))["master"], name("qbr"), "the bridge of {member}");
    }
    let record = pod.active_record();
    assert_eq!(record["status"]["vifs"]["eth0"]["vif"]["versioned_object.name"], "VIFBridge");
    assert_eq!(vif(&record)["bridge_name"], name("qbr"));

    pod.remove();
    eventually("the bridge and its links are gone", || NODE1.has_no_trace_of(&id));
}

#[test]
#[ignore = "needs the lab"]
fn a_pod_cannot_reach_its_host_past_the_switch() {
    let lab = Lab::shared();
    let pod = lab.pod("direct").on(NODE1).without_sandbox().create();
    let sandbox = Sandbox::new(&pod);
    sandbox.call("ADD").unwrap();
    let host_end = NODE1.link(&tap(&pod.port().id));
    let listener = NODE1.cmd("socat -u UDP4-RECV:19999 -").spawn();
    let send =
        |text: &str, ip: &str| sandbox.cmd(&format!("socat -u - UDP4-SENDTO:{ip}:19999")).input(text).run();
    let send_through_the_cloud = |text: &str| {
        eventually("the host hears the pod through the cloud", || {
            send(text, NODE1.cloud_address);
            such_that(listener.log(), |heard| heard.contains(text))
        })
    };
    send_through_the_cloud("first");

    let (host, mac) = (NODE1.address, host_end["address"].text());
    sandbox.cmd(&format!("ip route add {host} dev eth0")).run();
    sandbox.cmd(&format!("ip neighbour add {host} lladdr {mac} dev eth0")).run();
    send("direct", host);

    let heard = send_through_the_cloud("last");
    assert!(!heard.contains("direct"), "the host heard {heard:?}");
}

#[test]
#[ignore = "needs the lab"]
fn a_parked_port_passes_nothing() {
    let lab = Lab::exclusive();
    let parked = pool::one_batch(&lab, NODE1).remove(0);
    let name = tap(&parked.id);
    assert_eq!(NODE1.switch_interface(&parked.id), name);

    for node in [NODE1, NODE2] {
        let ping = node.cmd("ping -c 2 -i 0.2 -W 1").arg(parked.ip()).outcome();
        assert!(ping.stdout.contains("2 packets transmitted, 0 received"), "{ping:?}");
    }

    let host_end = NODE1.link(&name);
    assert!(host_end["flags"].items().contains(&json!("NOARP")), "{host_end}");
    assert_eq!(host_end["addr_info"], json!([]));
    assert_eq!(host_end["stats64"]["rx"]["packets"], 0, "{host_end}");
    let parking = NODE1.cmd("nsenter --net=/run/kuryr/agent/parking ip -j address").json();
    let inner = parking.items().iter().find(|link| link["ifindex"] == host_end["link_index"]);
    let inner = inner.unwrap_or_else(|| panic!("the peer of {host_end} is not in {parking}"));
    assert!(!inner["flags"].items().contains(&json!("UP")), "{inner}");
    assert_eq!(inner["addr_info"], json!([]));
}

#[test]
#[ignore = "needs the lab"]
fn a_reused_port_carries_nothing_over_though_its_old_sandbox_lives() {
    let lab = Lab::exclusive();
    pool::one_batch(&lab, NODE1);
    let old = lab.pod("old").on(NODE1).without_sandbox().create();
    let sandbox = Sandbox::new(&old);
    sandbox.call("ADD").unwrap();
    let port = old.port();
    NODE2.reaches(port.ip(), &sandbox.id);
    let old_link = NODE1.link(&tap(&port.id))["ifindex"].clone();
    sandbox.cmd("ip link set eth0 mtu 1280").run();
    let tracked = NODE1.connections(&port.id).unwrap();
    assert!(tracked.contains(port.ip()), "the switch tracks only {tracked:?}");

    // No DEL comes.
    old.remove();
    eventually("the port is idle", || {
        such_that(pool::state_of(&port.id), |state| *state == Some(State::Idle))
    });
    let mut heirs: Vec<_> = (0..BATCH).map(|n| lab.start(&format!("new-{n}"), NODE1)).collect();
    heirs.retain(|pod| pod.port().id == port.id);
    let [heir] = heirs.as_slice() else { panic!("the port went to {heirs:?}") };
    assert_eq!(heir.ip(), port.ip());

    assert_eq!(sandbox.eth0(), json!(null));
    let link = NODE1.link(&tap(&port.id));
    assert_ne!(link["ifindex"], old_link);
    assert_eq!(heir.exec("cat /sys/class/net/eth0/mtu").json(), link["mtu"]);
    let tracked = NODE1.connections(&port.id).unwrap();
    assert!(!tracked.contains(port.ip()), "the switch still tracks {tracked}");
    heir.serves();
    sandbox.call("DEL").unwrap();
    assert_eq!(NODE2.fetch(port.ip(), HTTP_PORT).unwrap(), heir.name);
}

#[test]
#[ignore = "needs the lab"]
fn a_network_policy_holds_with_no_setting_for_it() {
    let lab = Lab::shared();
    let (server, client) = (lab.start("server", NODE1), lab.start("client", NODE2));
    client.reaches(&server);
    lab.home().set_policy("deny", serde_json::json!({"podSelector": {}}));
    kuryr_integration::client::Client::inside(&client).await_shut_out(&server.ip(), 8080);
}
