//! `kuryr explain`, from the operator's machine. Packets check each verdict.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::{Cmd, kubectl, kuryr},
    env, neutron,
    node::{NODE1, NODE2},
    packets::Port,
    parse,
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

#[track_caller]
fn says(command: Cmd, verdict: &str, words: &[&str]) -> Value {
    let text = eventually(&format!("`{command}` says {verdict} and {words:?}"), || {
        let fits = |text: &String| {
            text.lines().next().is_some_and(|it| it.ends_with(verdict))
                && words.iter().all(|it| text.contains(it))
        };
        such_that(command.attempt()?, fits)
    });
    println!("$ {command}\n{text}");
    command.words("-o json").json()["stoppedBy"].take()
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn each_kind_of_end_is_followed_to_what_stops_it_and_the_suggested_rule_opens_the_way() {
        let lab = Lab::shared();
        let name = &lab.namespace;
        let explain = |line: &str| kuryr(&format!("explain -n {name} {line}"));
        let (server, caller) =
            (lab.backend("a", NODE1), lab.pod("caller").labelled("app", "caller").on(NODE2).create());
        let (web, vm, client) =
            (lab.service("web").public().create(), Client::vm(&lab), Client::inside(&caller));
        let (public, ip, vm_ip) = (web.await_published(), server.ip(), vm.address());
        let vm_port = neutron::ports(&format!("fixed_ips=ip_address={vm_ip}")).remove(0);
        let vm_name = format!("port:{}", vm_port["name"].text());

        says(
            explain("caller service:web 80"),
            ": allowed",
            &["backends: 1 ready", "routing: both are on", "Neutron agrees"],
        );
        says(explain(&format!("caller {} 81", web.ip)), ": denied", &["it has no port 81/TCP"]);
        says(
            explain(&format!("{vm_name} web 80")),
            ": allowed",
            &["load balancer: ACTIVE", "routing: the router"],
        );
        says(explain(&format!("203.0.113.9 {public} 80")), ": allowed", &["a floating IP leads there"]);
        says(explain(&format!("203.0.113.9 {ip} 7001")), ": denied", &["outside the cloud"]);
        says(explain("caller 203.0.113.9 53/UDP"), ": allowed", &["leaves by the gateway"]);
        says(
            explain(&format!("caller node:{} {}", NODE1.name, web.node_port(0))),
            ": allowed",
            &["the node port of"],
        );
        lab.service("typo").with("selector", json!({"app": "wbe"})).create();
        says(explain("caller svc:typo 80"), ": denied", &["no pod matches its selector app=wbe"]);

        lab.home().enforce("closed", json!({"podSelector": {"matchLabels": {"selected": "true"}}}));
        client.await_shut_out(&web.ip, 80);
        let denial = format!("ingress: denied, as no rule of {name}/closed");
        says(
            explain(&format!("{} {} {}", vm_port["id"].text(), NODE1.address, web.node_port(0))),
            ": denied",
            &["a node with no forwarding address"],
        );
        says(explain(&format!("node:{} a 7001", NODE1.name)), ": allowed", &["the pod's own node"]);

        kubectl(&format!("create role viewer -n {name} --verb get,list --resource pods,services,networkpolicies,endpointslices")).run();
        kubectl(&format!("create rolebinding viewer -n {name} --role viewer --user tenant")).run();
        let (mut config, file) =
            (kubectl("config view --raw -o json").json(), tempfile::NamedTempFile::new().unwrap());
        config["users"][0]["user"]["as"] = json!("tenant");
        std::fs::write(&file, config.to_string()).unwrap();
        let as_tenant = |line| explain(line).arg("--kubeconfig").arg(file.path().display());
        says(as_tenant("caller web 80"), ": denied", &[&denial, "Kubernetes' verdict alone"]);
        assert!(as_tenant("caller kube-system/other 80").attempt().unwrap_err().contains("forbidden"));

        for (from, end) in [("caller", &client), (&*vm_name, &vm)] {
            let stop = says(
                explain(&format!("{from} web 80")),
                ": denied",
                &["ingress: denied", &format!("{name}/closed allows")],
            );
            kubectl("apply -f -").input(stop["fix"].text().split_once('\n').unwrap().1).run();
            end.reaches(&web.ip, 80, &["a:7001"]);
            says(explain(&format!("{from} web 80")), ": allowed", &["allowed by rule 1 of the policy"]);
        }

        let group =
            neutron::provide(&lab, "security_group", json!({"name": name, "project_id": env("LAB_PROJECT")}));
        let (id, _listener) = (vm_port["id"].text().to_owned(), vm.cmd("busybox httpd -f -p 5432").spawn());
        neutron::update("port", &id, json!({"security_groups": [group["id"]]}));
        lab.defer(move || neutron::update("port", &id, json!({"security_groups": []})));
        client.await_shut_out(&vm_ip, 5432);
        let stop = says(
            explain(&format!("caller {vm_ip} 5432")),
            ": denied",
            &["no rule of the groups of the port"],
        );
        kuryr_integration::command::cmd(stop["fix"].text()).run();
        eventually("the VM is reached", || {
            such_that(client.probe([(&*vm_ip, Port::Tcp(5432))])?, |open| open[0])
        });
        assert_eq!(parse(&explain(&format!("caller {vm_ip} 5432 -o json")).run())["verdict"], "allowed");
    }
}
