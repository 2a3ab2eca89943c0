//! `kuryr init`, and `kuryr purge`, which undoes it.

use std::{fs, path::Path};

use kuryr_integration::{
    Json,
    client::Client,
    command::{Cmd, cmd, kubectl},
    env, kube,
    namespace::Namespace,
    neutron,
    node::{NODE1, NODE2},
    octavia,
    wait::{eventually, such_that, within},
    workload::{self, WORKLOADS},
};
use serde_json::json;

use crate::SLOW;

const DIR: &str = "/data/mine";
const CLOUDS: &str = "/data/clouds.yaml";

/// As the cloud `empty`, whose project has nothing.
fn kuryr(line: &str) -> Cmd {
    cmd(&format!(
        "env OS_CLIENT_CONFIG_FILE={CLOUDS} OS_CLOUD=empty PATH=/data/bin:{} kubectl kuryr",
        env("PATH")
    ))
    .words(line)
}

fn in_project() -> Vec<String> {
    let query = format!("project_id={}", env("LAB_TENANT_A"));
    let kinds = ["port", "network", "subnet", "subnetpool", "router", "security_group", "floatingip"];
    let all =
        kinds.into_iter().flat_map(|kind| neutron::list(kind, &query)).chain(octavia::balancers(&query));
    // Neutron makes that group by itself.
    all.filter(|it| it["name"] != "default").map(|it| format!("{} {}", it["id"], it["name"])).collect()
}

#[test]
#[ignore = "needs the lab"]
fn three_commands_lead_from_an_empty_project_to_a_pod_and_purge_empties_it_without_the_cluster() {
    cmd("/lab/leave-cloud").run();
    cmd("openstack role add --user kuryr --project tenant-a admin").run();
    let auth = json!({
        "auth_url": format!("http://{}:5000/v3", env("CONTROL")),
        "username": "kuryr", "password": "lab", "user_domain_name": "Default", "project_id": env("LAB_TENANT_A"),
    });
    let other = json!({"auth": {"password": "not-for-the-cluster"}});
    fs::write(CLOUDS, json!({"clouds": {"empty": {"auth": auth}, "other": other}}).to_string()).unwrap();
    let init = |flags: &str| kuryr(&format!("init --dir {DIR} --image {} {flags}", cmd("/lab/import").run()));
    let outcomes = |flags| {
        let (_, steps) = init(flags).findings();
        Vec::from_iter(
            steps.iter().filter(|it| it["kind"] != "file").map(|it| it["outcome"].text().to_owned()),
        )
    };
    such_that(outcomes("--dry-run"), |all| all.len() > 5 && all.iter().all(|it| it == "would be created"))
        .unwrap();
    assert!(in_project().is_empty() && !Path::new(DIR).exists());

    println!("{}", init("").run());
    kubectl("apply -k").arg(DIR).run();
    kubectl("run first --image lab.test/busybox:1 --command -- sleep inf").run();
    kubectl("wait pod first --for condition=Ready --timeout 4m").run();

    such_that(outcomes(""), |all| all.iter().all(|it| it == "found")).unwrap();
    assert!(
        !fs::read_to_string(format!("{DIR}/secret/clouds.yaml")).unwrap().contains("not-for-the-cluster")
    );
    workload::await_all();
    let namespace = Namespace::lasting();
    let (server, web) =
        (namespace.pod("a").on(NODE1).backend().create(), namespace.service("web").public().create());
    server.serves();
    Client::on(NODE2).reaches(&web.ip, 80, &["a:7001"]);
    Client::outside().reaches(&web.await_published(), 80, &["a:7001"]);
    Client::inside(&server).reaches_api_server();
    eventually("the doctor finds nothing", || such_that(kuryr("doctor").findings(), |(code, _)| *code == 0));

    let refusal = kuryr("purge --yes").attempt().unwrap_err();
    assert!(refusal.contains("still runs"), "{refusal}");
    kubectl("delete deployments,daemonsets -n kube-system --all").run();
    within(SLOW, "Kuryr's pods are gone", || {
        such_that(WORKLOADS.map(|it| it.pods().len()), |all| *all == [0; 5])
    });
    let (id, before) = (kube::cluster_id(), in_project());
    let purge = |flags: &str| kuryr("purge --cloud empty --kubeconfig /nowhere").words(flags);
    assert!(purge("").attempt().unwrap_err().contains(&id));
    assert!(purge("--cluster-id").arg(&id).run().contains(&server.port().id));
    assert_eq!(in_project(), before);
    purge("--yes --cluster-id").arg(&id).run();
    assert_eq!(in_project(), [""; 0]);
    assert_eq!(neutron::get("subnet", &env("LAB_POD_SUBNET"))["name"], "pods");
}
