//! The gRPC API, through `grpcurl`.

use kuryr_integration::{
    Json, Lab,
    command::{Cmd, cmd, kubectl},
    node::{NODE1, NODE2},
    wait::{eventually, such_that},
    workload::{self, AGENT, IPAM_PORT, LB, POLICY, WATCHER, grpc, grpcurl},
};
use serde_json::{Value, json};

const SUBSCRIBE: &str = "kuryr.v1.Watcher/Subscribe";

/// Runs a subscription, whose stream has no end. Gives the snapshot, or the refusal's status code.
fn snapshot(subscription: &Cmd) -> Result<Vec<Value>, String> {
    let mut process = subscription.spawn();
    let output = eventually("the marker or a refusal comes", || {
        let ended = !process.is_running();
        such_that(process.log(), |log| {
            ended || log.contains("\"snapshotComplete\": true") && log.ends_with("\n}\n")
        })
    });
    if let Some((_, status)) = output.split_once("Code: ") {
        return Err(status.lines().next().unwrap_or_default().to_owned());
    }
    let messages = serde_json::Deserializer::from_str(&output).into_iter::<Value>();
    Ok(messages.flat_map(|message| message.expect(&output)["upserts"].items().to_vec()).collect())
}

#[test]
#[ignore = "needs the lab"]
fn grpcurl_lists_and_calls_each_service_on_its_socket() {
    let lab = Lab::shared();
    let pod = lab.start("seen", NODE1);
    pod.ip();
    for (workload, service) in
        [(WATCHER, "Watcher"), (IPAM_PORT, "IpamPort"), (LB, "Lb"), (POLICY, "Policy"), (AGENT, "Agent")]
    {
        let (node, component) = (workload.pods()[0].node(), workload.component);
        let services = grpcurl(node, component, "").arg("list").run();
        assert!(services.lines().any(|line| line == format!("kuryr.v1.{service}")), "{services}");
        assert_eq!(grpc(node, component, "grpc.health.v1.Health/Check").unwrap()["status"], "SERVING");
        let socket = format!("/run/kuryr/{component}/grpc.sock");
        assert_eq!(node.cmd("stat -c %U").arg(&socket).run(), "root");
        let open_to_others = format!("setpriv --reuid 65534 --regid 65534 --clear-groups test -w {socket}");
        node.cmd(&open_to_others).attempt().expect_err("others than root can use the socket");
    }

    let request = json!({"kinds": ["KIND_POD"], "node": NODE1.name});
    let objects =
        snapshot(&grpcurl(WATCHER.pods()[0].node(), "watcher", &format!("-d {request}")).arg(SUBSCRIBE))
            .unwrap();
    assert!(objects.iter().any(|object| object["pod"]["uid"] == pod.uid), "{objects:?}");
    assert!(objects.iter().all(|object| object["pod"]["node"] == NODE1.name), "{objects:?}");

    let shares = workload::shares().unwrap();
    let mut summaries = shares.iter().flat_map(|reply| reply["nodes"].items());
    assert!(
        summaries.any(|node| node["name"] == NODE1.name && node["held"].as_u64() >= Some(1)),
        "{shares:?}"
    );

    let (id, wired) = (pod.port().id, NODE1.wired_ports().unwrap());
    let port =
        wired.iter().find(|port| port["id"] == id).unwrap_or_else(|| panic!("{id} is not in {wired:?}"));
    assert_eq!(port["pod"], format!("{}/seen", lab.namespace));
    assert_eq!((&port["state"], &port["programmed"]), (&json!("STATE_HELD"), &json!(true)));
}

#[test]
#[ignore = "needs the lab"]
fn the_watcher_serves_a_caller_only_what_its_token_allows() {
    let lab = Lab::shared();
    let address = format!("{}:9650", WATCHER.pods()[0].node().address);
    let leases = workload::watcher_leases();
    let mut published = leases.iter().map(|lease| &lease["metadata"]["annotations"]);
    let pins_a_key = |notes: &Value| !notes["kuryr.openstack.org/fingerprint"].text().is_empty();
    assert!(
        published.any(|notes| notes["kuryr.openstack.org/address"] == address && pins_a_key(notes)),
        "{leases:?}"
    );

    let ask = |token: &str, kind: &str, node: &str| {
        let mut line = cmd("grpcurl -insecure -import-path proto -proto kuryr/v1/watcher.proto -d");
        line = line.arg(json!({"kinds": [kind], "node": node}));
        if !token.is_empty() {
            line = line.arg("-H").arg(format!("authorization: Bearer {token}"));
        }
        snapshot(&line.arg(&address).arg(SUBSCRIBE))
    };
    let token = |line: &str| kubectl(&format!("create token --audience kuryr-watcher {line}")).run();
    let nobody = token(&format!("default -n {}", lab.namespace));
    let unbound = token("kuryr-agent -n kube-system");
    let agent = AGENT.pod_on(NODE1).name;
    let bound =
        token(&format!("kuryr-agent -n kube-system --bound-object-kind Pod --bound-object-name {agent}"));

    for (who, token, node, refusal) in [
        ("no token", "", NODE1.name, "Unauthenticated"),
        ("a false token", "not-a-token", NODE1.name, "Unauthenticated"),
        ("an account with no rights", &nobody, NODE1.name, "PermissionDenied"),
        ("an agent's token bound to no node", &unbound, NODE1.name, "PermissionDenied"),
        ("an agent that asks for another node", &bound, NODE2.name, "PermissionDenied"),
        ("an agent that asks for all nodes", &bound, "", "PermissionDenied"),
        ("a request of over 16 KiB", &bound, &"n".repeat(20_000), "OutOfRange"),
    ] {
        assert_eq!(ask(token, "KIND_KURYR_NODE", node), Err(refusal.to_owned()), "{who}");
    }

    let ledgers = |token: &str, node: &str| {
        let objects = eventually("the ledgers exist", || {
            such_that(ask(token, "KIND_KURYR_NODE", node).unwrap(), |objects| {
                objects.len() > usize::from(node.is_empty())
            })
        });
        let mut names: Vec<_> =
            objects.iter().map(|object| object["kuryrNode"]["name"].text().to_owned()).collect();
        names.sort();
        names.dedup();
        names
    };
    assert_eq!(ledgers(&bound, NODE1.name), [NODE1.name]);
    assert_eq!(ledgers(&token("kuryr-ipam-port -n kube-system"), ""), [NODE1.name, NODE2.name]);
}

#[test]
#[ignore = "needs the lab"]
fn a_service_s_socket_refuses_a_message_of_over_4_mib() {
    let _lab = Lab::shared();
    let is_out_of_range = |bytes: usize| {
        let request = json!({"attachment": {"containerId": "/", "ifname": "x".repeat(bytes)}});
        grpcurl(NODE1, "agent", "-d @")
            .arg("kuryr.v1.Agent/Del")
            .input(request)
            .outcome()
            .stderr
            .contains("OutOfRange")
    };
    assert_eq!([(4 << 20) - 100, 4 << 20].map(is_out_of_range), [false, true]);
}
