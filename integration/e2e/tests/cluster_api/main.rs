//! A cluster as Cluster API leaves it. Its worker needs a kernel with NAT, so `integration/matrix` boots the lab for it.

mod cloud_controller;

use std::slice;

use kuryr_integration::{
    Json,
    client::Client,
    command::{Cmd, cmd, kubectl},
    doctor::Findings,
    env,
    kube::{self, KURYR},
    namespace::Namespace,
    neutron,
    newcomer::{Application, SLOW, await_ready},
    node::{NODE3, NODE5},
    vm::Parent,
    wait::{check, such_that, throughout, within},
};
use serde_json::json;

use crate::cloud_controller::CloudController;

/// With the variables of an openrc file for a plain member's application credential.
fn as_member(line: &str) -> Cmd {
    let section = cmd("/lab/member").run();
    let variables = section.lines().filter_map(|line| line.split_once(" = "));
    variables
        .fold(cmd("env"), |env, (name, value)| env.arg(format!("OS_{}={value}", name.to_uppercase())))
        .words(line)
}

fn kuryr(line: &str) -> Cmd {
    cmd("/data/bin/kuryr").words(line)
}

#[test]
#[ignore = "needs the lab"]
fn a_new_cluster_comes_up_unaided_and_shares_its_nodes_and_services_with_the_cloud_controller() {
    cmd("/lab/cluster-api").run();
    let (image, nodes) = (cmd("/lab/import").run(), || kube::list("/api/v1/nodes"));
    let has_no_address = |node: &serde_json::Value| {
        node["status"]["addresses"].items().iter().all(|it| it["type"] == "Hostname")
    };
    assert!(nodes().iter().all(has_no_address), "{:?}", nodes());
    let own_groups = || [NODE3, NODE5].map(|node| Parent::of(node).port()["security_groups"].items().len());
    let init = kuryr("init --cloud kuryr --dry-run --keep-node-groups --image").arg(&image);
    let said = such_that(init.outcome(), |it| it.success).unwrap().stderr;
    assert!(said.contains("portRangeMin: 9650") && said.contains("managedSecurityGroups"), "{said}");

    // Cluster API creates what the set's Secret holds.
    let set = as_member("deploy/cluster-api/resource-set shop --image").arg(&image).json();
    kubectl("create -f -").input(set["items"][0]["stringData"]["kuryr.yaml"].text()).run();
    within(2 * SLOW, "Kuryr and the nodes are ready", || {
        kubectl("wait job/kuryr-init -n kube-system --for condition=Complete --timeout 0").attempt()?;
        kubectl("wait pods -n kube-system -l app.kubernetes.io/name=kuryr --for condition=Ready --timeout 0")
            .attempt()?;
        check(nodes().iter().all(kube::is_ready), nodes())
    });
    assert!(nodes().iter().all(has_no_address) && own_groups() == [2, 2]);
    assert_eq!(neutron::list("router", "").len(), 1);
    // The cloud controller runs on the host's network, and calls the cluster IP.
    Client::on(NODE3).reaches_api_server();
    let application = Application::start(NODE5, NODE3);
    application.works();

    // A node gets its group with its first isolated pod.
    let guarded = Namespace::lasting();
    guarded.enforce("all", json!({"podSelector": {}}));
    await_ready(&guarded.start("a", NODE5));
    let node_group = || {
        let sets = kube::list(&format!("{KURYR}/kuryrgroupsets"));
        let set = sets.iter().find(|set| set["spec"]["subject"] == NODE5.name).expect("the node's");
        let id = set["spec"]["groups"].as_object().and_then(|all| all.values().next()).expect("a group");
        let group = neutron::get("security_group", id.text());
        (group["id"].clone(), group["security_group_rules"].items().len())
    };
    let before = node_group();
    let controller = CloudController::start((1..=200).map(|last| format!("10.131.0.{last}")).collect());
    within(SLOW, "the worker's Node lists its pods", || {
        such_that(kube::get(&NODE5.path())["status"]["addresses"].to_string(), |all| {
            all.contains(&application.pods[1].ip())
        })
    });
    let theirs = application.namespace.service("theirs").public().create();
    let ours = application
        .namespace
        .service("ours")
        .public()
        .with("loadBalancerClass", json!("openstack.org/kuryr"))
        .create();
    let (outside, addresses) = (Client::outside(), [&theirs, &ours].map(|it| it.await_published()));
    addresses.iter().for_each(|ip| outside.reaches(ip, 80, &["a:7001"]));
    assert_eq!(neutron::floating_ips().len(), 2);

    application.isolate();
    application.is_isolated();
    addresses.iter().for_each(|ip| outside.await_shut_out(ip, 80));
    await_ready(&application.namespace.start("later", NODE5));
    throughout(10, "the node's group is as it was", || {
        such_that(node_group(), |now| *now == before).map(drop)
    });
    assert_eq!(controller.stop(), 1, "writes of the status");

    let findings = || Findings(kuryr("doctor").findings().1);
    assert!(findings().0.iter().all(|it| it["result"] != "Failure"), "{}", json!(findings().0));
    let steps = kuryr("init --cloud kuryr --dry-run --image").arg(&image).findings().1;
    let is_new = |step: &&serde_json::Value| {
        step["outcome"] != "found" && !["file", "application credential"].contains(&step["kind"].text())
    };
    assert_eq!(steps.iter().find(is_new), None);

    // As on a machine that joins later.
    let (worker, group) = (Parent::of(NODE5), neutron::list("security_group", "name=worker").remove(0));
    neutron::update("port", &worker.id, json!({"security_groups": slice::from_ref(&group["id"])}));
    let lacking = findings().find("node groups", "Failure", "lack").unwrap()["items"].to_string();
    assert!(
        lacking.contains("portRangeMin: 9650") && lacking.contains("remoteIPPrefix: 10.128.0.0/14"),
        "{lacking}"
    );
    kuryr_integration::pool::sweep_until("ipam-port has given it the group", || {
        check(own_groups() == [2, 2], own_groups())
    });

    kubectl("delete deployments,daemonsets -n kube-system --all --cascade=foreground").run();
    within(SLOW, "purge succeeds", || kuryr("purge --cloud kuryr --yes --even-active").attempt());
    assert_eq!(own_groups(), [1, 1]);
    assert_eq!(neutron::routed_subnets().iter().filter(|id| **id == env("LAB_NODE_SUBNET")).count(), 1);
}
