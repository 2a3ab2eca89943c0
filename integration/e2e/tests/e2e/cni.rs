//! The shim and the agent, with the test as the container runtime.

use std::{
    thread,
    time::{Duration, Instant},
};

use kuryr_integration::{
    Json, Lab,
    cni::{Sandbox, config, shim},
    node::{NODE1, NODE2, Pings, tap},
    pod::HTTP_PORT,
    pool,
    proxy::Faults,
    wait::{check, eventually, such_that, throughout},
    workload::AGENT,
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab"]
fn cnitool_adds_checks_and_deletes_and_portmap_chains() {
    let lab = Lab::shared();
    let pod = lab.pod("tool").on(NODE1).without_sandbox().create();
    let sandbox = Sandbox::new(&pod);
    let plain = |verb| sandbox.cnitool(verb, &[], &json!({}));

    let result = plain("add").json();
    let port = pod.port();
    // Once, with no second try: ADD returns only when traffic passes.
    assert_eq!(NODE2.fetch(port.ip(), HTTP_PORT).unwrap(), sandbox.id);
    assert_eq!(
        result["ips"],
        json!([{"address": format!("{}/16", port.ip()), "gateway": "10.244.0.1", "interface": 1}])
    );
    assert_eq!(result["interfaces"][0]["name"], tap(&port.id));
    assert_eq!(result["interfaces"][1], json!({"name": "eth0", "mac": port.mac, "sandbox": sandbox.netns()}));
    assert_eq!(sandbox.eth0()["address"], port.mac);

    plain("check").run();
    sandbox.cmd("ip address flush dev eth0").run();
    plain("check").attempt().expect_err("CHECK passes without the address");
    plain("del").run();
    assert_eq!(sandbox.eth0(), json!(null));

    let portmap = [json!({"type": "portmap", "capabilities": {"portMappings": true}})];
    let mapping =
        json!({"portMappings": [{"hostPort": 18080, "containerPort": HTTP_PORT, "protocol": "tcp"}]});
    let chained = |verb| sandbox.cnitool(verb, &portmap, &mapping);
    chained("add").run();
    let through_the_host = NODE1.fetch(NODE1.cloud_address, 18080);
    chained("del").run();
    assert_eq!(through_the_host.unwrap(), sandbox.id);
    NODE1.fetch(NODE1.cloud_address, 18080).expect_err("the host port is still mapped");
}

#[test]
#[ignore = "needs the lab"]
fn status_succeeds_and_gc_removes_only_what_the_runtime_forgot() {
    let lab = Lab::shared();
    let bystander = lab.start("bystander", NODE2);
    let pod = lab.pod("forgotten").on(NODE2).without_sandbox().create();
    let sandbox = Sandbox::new(&pod);
    assert_eq!(shim(NODE2, "STATUS", "", &sandbox.config("1.1.0")), Ok(Value::Null));
    sandbox.call("ADD").unwrap();
    bystander.serves();

    sandbox.collect_garbage(&[&sandbox.id]).unwrap();
    assert_eq!(NODE1.fetch(pod.port().ip(), HTTP_PORT).unwrap(), sandbox.id);

    sandbox.collect_garbage(&[]).unwrap();
    assert_eq!(sandbox.eth0(), json!(null));
    assert_eq!(NODE1.fetch(&bystander.ip(), HTTP_PORT).unwrap(), bystander.name, "it is on another network");
}

#[test]
#[ignore = "needs the lab"]
fn add_fails_at_once_when_its_pod_is_deleted() {
    let lab = Lab::exclusive();
    pool::drain(&lab, &[NODE1]);
    lab.neutron().inject(Faults { down: true, ..Faults::default() });
    let pod = lab.pod("doomed").on(NODE1).without_sandbox().create();
    let sandbox = Sandbox::new(&pod);

    let (reply, waited) = thread::scope(|scope| {
        let add = scope.spawn(|| sandbox.call("ADD"));
        throughout(2, "ADD waits for a port", || check(!add.is_finished(), "it has returned"));
        let deleted = Instant::now();
        pod.delete();
        (add.join().unwrap(), deleted.elapsed())
    });
    let error = reply.unwrap_err();
    assert_eq!((&error["code"], &error["cniVersion"]), (&json!(3), &json!("1.1.0")), "{error}");
    assert!(error["msg"].text().contains(&pod.name), "{error}");
    assert!(waited < Duration::from_secs(10), "ADD went on for {waited:?}");

    pod.await_gone();
    lab.neutron().heal();
    pool::settle(&lab);
    eventually("no port stays", pool::accounted_for);
    pool::await_idle(NODE1, 0);
}

#[test]
#[ignore = "needs the lab"]
fn only_the_newest_sandbox_holds_the_port() {
    let lab = Lab::shared();
    let pod = lab.pod("twice").on(NODE1).without_sandbox().create();
    let (old, new) = (Sandbox::new(&pod), Sandbox::new(&pod));
    old.call("ADD").unwrap();
    let port = pod.port();

    // With its name taken, the link cannot be put in place: this ADD fails halfway.
    new.cmd("ip link add eth0 type veth peer name obstacle").run();
    new.call("ADD").unwrap_err();
    new.cmd("ip link delete obstacle").run();
    new.call("ADD").unwrap();
    assert_eq!(NODE2.fetch(port.ip(), HTTP_PORT).unwrap(), new.id);
    assert_eq!(old.eth0(), json!(null));

    let pings = Pings::start(NODE1, port.ip());
    old.call("DEL").unwrap();
    pings.assert_none_lost();
    assert_eq!(NODE1.container_of(&port.id).unwrap(), new.id);
}

#[test]
#[ignore = "needs the lab"]
fn a_pod_keeps_its_address_when_its_pause_process_is_killed() {
    let lab = Lab::shared();
    let pod = lab.start("paused", NODE2);
    let (ip, port) = (pod.serves(), pod.port());
    let first = NODE2.container_of(&port.id).unwrap();

    NODE2.signal_container(&first, "SIGKILL");

    eventually("a new sandbox has the port", || {
        such_that(NODE2.container_of(&port.id)?, |now| !now.is_empty() && *now != first)
    });
    NODE1.reaches(&ip, &pod.name);
    assert_eq!(pod.port().id, port.id);
}

#[test]
#[ignore = "needs the lab"]
fn repeated_and_stale_dels_succeed_and_delay_no_add() {
    let lab = Lab::shared();
    let pod = lab.pod("stale").on(NODE2).without_sandbox().create();
    let sandbox = Sandbox::new(&pod);
    pod.port();
    let stale_dels = NODE2
        .script(
            r#"config=$(cat); pids=()
            export CNI_COMMAND=DEL CNI_IFNAME=eth0 CNI_NETNS= CNI_PATH=/opt/cni/bin
            for n in $(seq 100); do
              CNI_CONTAINERID=stale-$n CNI_ARGS="K8S_POD_NAMESPACE=gone;K8S_POD_NAME=gone-$n" \
                /opt/cni/bin/kuryr-cni <<<"$config" &
              pids+=($!)
            done
            for pid in "${pids[@]}"; do wait "$pid"; done"#,
        )
        .input(sandbox.config("1.1.0"));

    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| stale_dels.run());
        sandbox.call("ADD").unwrap();
    });
    // The original waits five seconds in each DEL, with thirty workers.
    assert!(start.elapsed() < Duration::from_secs(10), "they took {:?}", start.elapsed());

    for _ in 0..2 {
        sandbox.call_with("DEL", "", &sandbox.config("1.1.0")).unwrap();
        assert_eq!(sandbox.eth0(), json!(null));
    }
}

#[test]
#[ignore = "needs the lab"]
fn del_cleans_up_after_a_pod_that_vanished_while_the_agent_was_down() {
    let lab = Lab::exclusive();
    let pod = lab.pod("vanishing").on(NODE1).without_sandbox().create();
    let sandbox = Sandbox::new(&pod);
    sandbox.call("ADD").unwrap();
    let port = pod.port();
    let on_disk = || {
        let names_and_contents = "find /var/lib/kuryr/attachments -type f -print -exec cat {} ;";
        NODE1.cmd(names_and_contents).outcome().stdout.contains(&sandbox.id)
    };
    assert!(on_disk());

    let agents = AGENT.stop(&lab);
    let error = shim(NODE1, "STATUS", "", &config("kuryr", "1.1.0")).unwrap_err();
    assert!(error["details"].text().contains("kuryr-cni-ds"), "no fix in {error}");
    pod.force_delete();
    pod.await_released();
    agents.start();

    sandbox.call("DEL").unwrap();
    assert_eq!(sandbox.eth0(), json!(null));
    assert_eq!(NODE1.container_of(&port.id).unwrap(), "");
    assert!(!on_disk());
}

#[test]
#[ignore = "needs the lab"]
fn the_nodes_own_eth0_survives_del_and_its_namespace_is_refused() {
    let lab = Lab::shared();
    let pod = lab.pod("careless").on(NODE1).without_sandbox().create();
    let sandbox = Sandbox::new(&pod);
    let config = sandbox.config("1.1.0");
    let eth0 = || ["ifindex", "address", "flags", "addr_info"].map(|field| NODE1.link("eth0")[field].clone());
    let before = eth0();
    assert!(before[0].is_number(), "the node has no eth0");
    // Under /run/netns, the agent sees it from inside its container.
    let own = format!("/run/netns/{}-host", lab.namespace);
    NODE1.script(&format!("touch {own}; mount --bind /proc/self/ns/net {own}")).run();
    let unmount = NODE1.script(&format!("umount {own}; rm {own}"));
    lab.defer(move || drop(unmount.run()));

    let error = sandbox.call_with("ADD", &own, &config).unwrap_err();
    assert_eq!(error["code"], 4, "{error}");

    sandbox.call("ADD").unwrap();
    sandbox.call("DEL").unwrap();
    pod.remove();
    for netns in ["", &own] {
        sandbox.call_with("DEL", netns, &config).unwrap();
    }
    assert_eq!(eth0(), before);
}
