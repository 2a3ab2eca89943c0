//! From the original and back, under traffic.

use kuryr_integration::{
    Json,
    client::Client,
    command::{cmd, kubectl, kuryr},
    kube, neutron,
    node::{NODE1, NODE2, NODE3, NODES, Node},
    pod::HTTP_PORT,
    pool,
    wait::{check, such_that, within},
};

use crate::{
    SLOW, legacy,
    shop::{Shop, await_running, port_of},
    steps::{self, listed},
};

fn marked(kind: &str) -> Vec<String> {
    let marked = neutron::list(kind, &format!("description=kuryr%20cluster%3D{}", kube::cluster_id()));
    marked.iter().map(|it| it["id"].text().to_owned()).collect()
}

/// Gives the ports that it says will join the pool.
fn check_beforehand(shop: &Shop) -> Vec<String> {
    for node in NODES {
        let addresses = format!("openstack.org/kuryr-node-addresses={}", node.cloud_address);
        let (_, findings) = kuryr("upgrade check").findings();
        let is_asked_for = listed(&findings, "Probes", "Warning")
            .contains(&format!("{}: {}", node.name, node.cloud_address));
        assert!(is_asked_for, "{findings:#?}");
        kubectl("annotate node").arg(node.name).arg(addresses).run();
    }
    let (code, findings) = kuryr("upgrade check").findings();
    let name = &shop.namespace.name;
    let lists = |check, result, start: String| {
        listed(&findings, check, result).iter().any(|it| it.starts_with(&start))
    };
    let is_complete = lists("Ports", "Success", format!("{name}/server: {}", port_of(&shop.server)))
        && lists("Load balancers", "Success", format!("{name}/web: {}", shop.balancer().unwrap().id()))
        && lists("Networks", "Success", format!("{name}/{name}"))
        && lists("Connections", "Warning", format!("{name}/jailed -> {name}/stranger"))
        && !lists("Connections", "Warning", format!("{name}/client -> {name}/server: TCP 7001"));
    assert!(code == 1 && is_complete, "{code}: {findings:#?}");
    let table = cmd("/data/bin/kuryr-k8s-status --config-file /data/kuryr.conf upgrade check").outcome();
    assert!(table.code == Some(1) && table.stdout.contains("Check: Pod annotations"), "{table:?}");
    let pooled = listed(&findings, "Pools", "Success");
    pooled.iter().filter_map(|line| Some(line.split_once(": ")?.1.to_owned())).collect()
}

fn check_adopted(shop: &Shop, pooled: &[String]) {
    within(SLOW, "every port of the original's is marked, or gone", || {
        let mut ports = shop.ports();
        ports.retain(|port| !port["description"].text().starts_with("kuryr cluster="));
        such_that(ports, Vec::is_empty)?;
        pool::accounted_for()
    });
    let kept = pooled.iter().filter(|id| pool::state_of(id).is_some()).count();
    println!("{kept} of the original's {} pooled ports are in the pool", pooled.len());
    assert!(kept > 0);
    within(SLOW, "the faulty rule has gone, with the original's groups", || {
        Client::inside(&shop.jailed).is_shut_out(&shop.stranger.ip(), HTTP_PORT)?;
        let mut groups = neutron::list("security_group", "fields=description&fields=name");
        groups.retain(|group| group["description"].text().starts_with("Kuryr-Kubernetes"));
        such_that(groups, Vec::is_empty)
    });
    within(SLOW, "the load balancer is marked", || shop.web.tree());
}

/// `nodes` have the original's daemon.
fn take_over(shop: &Shop, nodes: &[Node]) {
    let doomed = Vec::from_iter(
        nodes.iter().map(|node| shop.namespace.start(&format!("doomed-{}", node.name), *node)),
    );
    let ports = Vec::from_iter(doomed.iter().map(|pod| (await_running(pod), port_of(pod)).1));
    within(SLOW, "the original lets the jailed pod out", || shop.jail_leaks());
    let pooled = check_beforehand(shop);
    steps::keep_records("original");

    steps::write_overlay();
    steps::apply_and_see_it_refuse();
    assert_eq!([marked("port"), marked("security_group"), marked("network")].concat(), [""; 0]);
    steps::apply();
    check_adopted(shop, &pooled);
    shop.noticed_nothing("the change of controllers");

    for (done, node) in nodes.iter().enumerate() {
        shop.starts_and_stops_a_pod(&format!("by-the-old-daemon-{done}"), *node);
        steps::replace_daemon(*node);
        shop.starts_and_stops_a_pod(&format!("by-the-agent-{done}"), *node);
        let (pod, port) = (&doomed[done], &ports[done]);
        let vlan = pod.port().binding.vlan;
        pod.remove();
        within(SLOW, "its port serves the pool, or has left the node", || {
            let links = node.script("ip -d -o link; ip -all netns exec ip -d -o link").run();
            match pool::state_of(port) {
                _ if node.is_guest() => check(!links.contains(&format!("802.1Q id {vlan} ")), links),
                Some(pool::State::Idle) => such_that(node.container_of(port)?, String::is_empty).map(drop),
                _ => node.has_no_trace_of(port),
            }
        });
        shop.noticed_nothing(&format!("the change of daemons on {}", node.name));
    }
    within(SLOW, "the audit finds nothing", || such_that(kuryr("audit").findings(), |(code, _)| *code == 0));
    steps::keep_records("ours");
}

/// The node's BPF file systems, and what is pinned in them.
fn pins(node: Node) -> String {
    node.script(r#"awk '$3 == "bpf" { print $2 }' /proc/mounts | xargs -r find"#).run()
}

fn give_back(shop: &Shop, nodes: &[Node]) {
    let ours = shop.namespace.start("plugged-by-us", nodes[0]);
    // The original has never seen it either, and the server's policy selects it.
    let guarded = shop.namespace.pod("guarded").labelled("pod", "server").on(nodes[0]).create();
    let (ip, guarded_ip) = (await_running(&ours), await_running(&guarded));
    let knocks = Client::inside(&shop.stranger).keep_knocking(&guarded_ip, HTTP_PORT);
    // The original has plugged all but the first.
    let pods = [&ours, &shop.server, &shop.jailed, &shop.stranger].map(Client::inside);
    let hosts = Vec::from_iter(nodes.iter().copied().map(Client::on));
    for place in pods.iter().chain(&hosts) {
        assert_eq!(place.programs().len(), 2, "{}", place.cmd(""));
    }
    assert!(nodes.iter().all(|node| !pins(*node).is_empty()));
    steps::prepare_to_roll_back(nodes);
    let revision = || neutron::get("port", &port_of(&shop.stranger))["revision_number"].as_u64().unwrap();
    let untouched = revision();
    steps::start_the_original_again();
    for place in pods.iter().chain(&hosts) {
        assert_eq!(place.programs(), [""; 0], "{}", place.cmd(""));
    }
    for node in nodes {
        assert_eq!(pins(*node), "", "{node:?}");
    }
    steps::finish_rolling_back();
    assert_eq!(marked("security_group"), [""; 0]);
    assert_eq!(knocks.made(), 0, "a pod was open to a stranger while its groups changed");
    assert_eq!(revision(), untouched, "the original has regrouped pods that a policy does not select");
    NODE1.reaches(&ip, &ours.name);
    shop.starts_and_stops_a_pod("after-the-rollback", nodes[0]);
    ours.delete();
    within(SLOW, "the original deletes our pod", || {
        check(ours.object().is_null() && ours.record().is_null(), &ours)
    });
    shop.noticed_nothing("the rollback");

    let backend = shop.namespace.pod("second").backend().on(nodes[0]).create();
    await_running(&backend);
    within(SLOW, "the original adds a member", || {
        such_that(Client::on(NODE1).answers(&shop.web.ip, 80)?, |answers| answers.len() == 2)
    });
}

fn nested(options: &str) -> Shop {
    NODE3.boot("");
    let shop = Shop::open(options, [NODE3; 2]);
    take_over(&shop, &[NODE3]);
    shop
}

#[test]
#[ignore = "needs the lab"]
fn plain_nodes_with_tags_go_over_one_by_one_and_back() {
    let shop = Shop::open("", NODES);
    take_over(&shop, &[NODE2, NODE1]);
    give_back(&shop, &NODES);
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn plain_nodes_without_tags_go_over_from_the_legacy_annotations() {
        let shop = Shop::open("untagged", NODES);
        steps::stop_the_original_s_controller();
        legacy::regress(&shop);
        let (code, findings) = kuryr("upgrade check").findings();
        let missing = listed(&findings, "Legacy state", "Failure");
        for kind in ["KuryrPort ", "KuryrLoadBalancer ", "KuryrNetwork ", "KuryrNetworkPolicy "] {
            assert!(code == 2 && missing.iter().any(|item| item.starts_with(kind)), "{findings:#?}");
        }
        assert_eq!(kuryr("upgrade convert").findings().1.len(), missing.len());
        assert_eq!(kuryr("upgrade convert").findings(), (0, Vec::new()));

        let pooled = check_beforehand(&shop);
        steps::write_overlay();
        steps::apply();
        NODES.into_iter().for_each(steps::replace_daemon);
        check_adopted(&shop, &pooled);
        shop.starts_and_stops_a_pod("new", NODE2);
        shop.noticed_nothing("the takeover");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_nested_node_without_tags_goes_over_and_back() {
        give_back(&nested("nested untagged"), &[NODE3]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_nested_node_with_tags_goes_over() {
        nested("nested");
    }
}
