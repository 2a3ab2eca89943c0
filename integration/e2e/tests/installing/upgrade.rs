//! From an earlier release of ours, which `lab stage-earlier` has built.

use kuryr_integration::{
    client::Client,
    command::{cmd, kubectl},
    env,
    namespace::Namespace,
    node::{NODE1, NODES, Pings, await_forwarding},
    packets::{Drops, Port},
    pod::Pod,
    pool,
    wait::{such_that, within},
    workload::{AGENT, IPAM_PORT, LB},
};
use serde_json::json;

use crate::{
    SLOW,
    shop::{ECHO_PORT, await_running, port_of},
};

const VM: &str = "10.244.9.9";

#[test]
#[ignore = "needs the lab"]
fn the_services_go_first_and_the_agents_follow_with_no_loss_but_the_kernel_s() {
    cmd("/lab/leave-cloud").run();
    NODE1.cmd("sysctl -w net.ipv4.ip_forward=1").run();
    let deploy =
        |how: &str| cmd(&format!("env {how} /lab/deploy namespaces +ha cni_daemon.node_ports=true")).run();
    deploy("STAGE=/data/earlier");
    let namespace = Namespace::lasting();
    NODE1.cmd("/lab/plug vm").arg(env("LAB_POD_NET")).words(&format!("{VM} eth0 vm")).run();
    let forwarding = await_forwarding(NODE1.name, 1).remove(0);
    let [vm, outsiders] = [VM, &forwarding].map(|ip| json!({"ipBlock": {"cidr": format!("{ip}/32")}}));
    let from = json!([{"podSelector": {"matchLabels": {"role": "friend"}}}, vm, outsiders]);
    let selected = json!({"matchLabels": {"selected": "true"}});
    namespace.set_policy("web", json!({"podSelector": selected, "ingress": [{"from": from}]}));
    let echo = format!("nc -ll -p {ECHO_PORT} -e cat");
    let backend = namespace.pod("backend").on(NODE1).backend().beginning_with(&echo).create();
    let steady = namespace.start("steady", NODE1);
    let caller = namespace.pod("caller").labelled("role", "friend").on(NODE1).create();
    let ports = json!([{"name": "web", "port": 80, "targetPort": 7001}, {"name": "echo", "port": ECHO_PORT}]);
    let web = namespace.service("web").with("type", json!("NodePort")).with("ports", ports).create();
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
    let (caller, vm) = (Client::inside(&caller), Client::in_namespace(NODE1, "vm"));
    let routes = [
        ("a pod", &caller, &*web.ip, [80, ECHO_PORT]),
        ("the node", &Client::on(NODE1), &web.ip, [80, ECHO_PORT]),
        ("a VM", &vm, &web.ip, [80, ECHO_PORT]),
        ("an outsider", &Client::outside(), NODE1.address, [0, 1].map(|index| web.node_port(index))),
    ];
    let traffic = routes.map(|(who, client, ip, [page, echo])| {
        client.reaches(ip, page, &["backend:7001"]);
        within(SLOW, "the echo answers", || {
            such_that(client.probe([(ip, Port::Tcp(echo))])?, |open| open[0])
        });
        (who, client.keep_talking(ip, echo), client.keep_connecting(ip, page))
    });
    let pods = [&caller, &Client::inside(&backend), &Client::inside(&steady)];
    let drops =
        Drops::watch(pods.map(|pod| (pod, "eth0")).into_iter().chain([(&Client::on(NODE1), "kuryr0")]));
    let nothing_is_lost = |during: &str| {
        let lost = traffic.each_ref().map(|(who, open, new)| (who, open.lost() + new.lost()));
        let (connections, pings) = (lost.iter().map(|it| it.1).sum(), pings.lost());
        drops.explain(
            connections,
            pings.len(),
            backend.overflows(),
            &format!("{during}: {lost:?}, {pings:?}"),
        );
    };
    let images = || {
        [IPAM_PORT, AGENT].map(|it| {
            // A rollout counts as done while the old pods are still ending.
            it.await_ready();
            it.pods()[0].object()["spec"]["containers"][0]["image"].clone()
        })
    };
    let [_, earlier] = images();

    deploy("ONLY=app.kubernetes.io/component!=agent");
    assert_eq!(images().map(|image| image == earlier), [false, true]);
    let second = start_friends("between");
    first.iter().for_each(Pod::remove);
    nothing_is_lost("the services' upgrade");

    deploy("");
    assert_eq!(images().map(|image| image == earlier), [false, false]);
    start_friends("after");
    second.iter().for_each(Pod::remove);
    nothing_is_lost("the agents' upgrade");
    assert_eq!(resources(), before);
    within(SLOW, "every port is accounted for", pool::accounted_for_with_hosts);

    // With no load balancer, only the pod's own link can lead there.
    let scale_lb =
        |replicas: u8| kubectl("-n kube-system scale deployment kuryr-lb --replicas").arg(replicas).run();
    scale_lb(0);
    LB.await_ready();
    let late = namespace.service("late").create();
    caller.reaches(&late.ip, 80, &["backend:7001"]);
    assert!(late.balancers().is_empty());
    scale_lb(2);
    within(SLOW, "a VM reaches a new Service too", || vm.fetch(&late.ip, 80));
    nothing_is_lost("all of it");
}
