//! From an earlier release of ours, which `lab stage-earlier` has built.

use kuryr_integration::{
    client::Client,
    command::cmd,
    namespace::Namespace,
    node::{NODE1, NODES, Pings},
    pod::Pod,
    stock,
    wait::within,
    workload::{AGENT, IPAM_PORT},
};
use serde_json::json;

use crate::{
    SLOW,
    shop::{await_running, port_of},
};

#[test]
#[ignore = "needs the lab"]
fn the_services_go_first_and_the_agents_follow_without_a_lost_packet() {
    let deploy = |how: &str| cmd(&format!("env {how} /lab/deploy namespaces +ha")).run();
    deploy("STAGE=/data/earlier");
    let namespace = Namespace::lasting();
    let from = json!([{"podSelector": {"matchLabels": {"role": "friend"}}}]);
    let selected = json!({"matchLabels": {"selected": "true"}});
    namespace.set_policy("web", json!({"podSelector": selected, "ingress": [{"from": from}]}));
    let (backend, steady) =
        (namespace.pod("backend").on(NODE1).backend().create(), namespace.start("steady", NODE1));
    let web = namespace.service("web").create();
    let [backend_ip, steady_ip] = [&backend, &steady].map(await_running);
    let start_friends = |round: &str| {
        NODES.map(|node| {
            let pod =
                namespace.pod(&format!("{round}-{}", node.name)).labelled("role", "friend").on(node).create();
            await_running(&pod);
            within(SLOW, "a new pod reaches the Service", || Client::inside(&pod).fetch(&web.ip, 80));
            Client::inside(&steady).is_shut_out(&backend_ip, 7001).unwrap();
            pod
        })
    };
    let first = start_friends("before");
    let resources = || (port_of(&backend), within(SLOW, "the balancer rests", || web.tree()).id().to_owned());
    let (before, pings) = (resources(), Pings::start(NODE1, &steady_ip));
    let images =
        || [IPAM_PORT, AGENT].map(|it| it.pods()[0].object()["spec"]["containers"][0]["image"].clone());
    let [_, earlier] = images();

    deploy("ONLY=app.kubernetes.io/component!=agent");
    assert_eq!(images().map(|image| image == earlier), [false, true]);
    let second = start_friends("between");
    first.iter().for_each(Pod::remove);

    deploy("");
    assert_eq!(images().map(|image| image == earlier), [false, false]);
    start_friends("after");
    second.iter().for_each(Pod::remove);
    pings.assert_none_lost();
    assert_eq!(resources(), before);
    within(SLOW, "every port is accounted for", stock::accounted_for);
}
