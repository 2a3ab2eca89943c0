//! `kuryr status`, `describe` and `audit`, and the columns of `kubectl get`.

use kuryr_integration::{
    Json, Lab,
    annotation::FIXED_IP,
    command::{cmd, kubectl, kuryr},
    env, kube, neutron,
    node::NODE1,
    parse,
    proxy::Faults,
    wait::{eventually, such_that},
    workload::{IPAM_PORT, LB},
};
use serde_json::json;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn objects_are_joined_to_the_cloud_and_what_is_stuck_drifted_or_orphaned_is_named() {
        let lab = Lab::exclusive();
        let name = &lab.namespace;
        let policy = lab.home().enforce("open", json!({"podSelector": {}, "ingress": [{}]}));
        let (server, web) = (lab.backend("a", NODE1), lab.service("web").public().create());
        let (floating_ip, balancer) = (web.await_published(), web.converges(&["TCP:80 a:7001"]));
        let (port, group, network) =
            (server.port(), policy.group_id(), lab.home().first_network().status("netId"));
        server.active_record();
        let shows = |line: &str, words: &[&str]| {
            let command = if line.starts_with("get ") { kubectl(line) } else { kuryr(line) };
            let has_all = |text: &String| words.iter().all(|word| text.contains(word));
            let text = eventually(&format!("`{command}` shows {words:?}"), || {
                such_that(command.outcome().stdout, has_all)
            });
            println!("$ {command}\n{text}");
        };
        shows(&format!("describe pod a -n {name}"), &["nothing", &port.id, "ACTIVE", port.ip(), &group]);
        shows(&format!("describe service {name}/web"), &[balancer.id(), &floating_ip, port.ip()]);
        shows(&format!("describe namespace {name}"), &[&network, &group, balancer.id()]);
        shows(&format!("describe networkpolicy open -n {name}"), &["Selects:      a", &group]);
        shows(
            &format!("describe node {}", NODE1.name),
            &[&port.id, &format!("held by {name}/a, in use, programmed"), "(all)"],
        );
        shows(&format!("describe service {name}/web"), &[&format!("Node port:    {}", web.node_port(0))]);
        lab.service("typo").with("selector", json!({"app": "wbe"})).create();
        shows(&format!("describe service {name}/typo"), &["no pod matches its selector app=wbe"]);
        lab.service("nameless").with("ports", json!([{"port": 80, "targetPort": "htpp"}])).create();
        shows(&format!("describe service {name}/nameless"), &["has a port named htpp"]);
        shows(&format!("get kuryrports -n {name}"), &[&port.id, port.ip(), NODE1.name]);
        shows(&format!("get kuryrloadbalancers -n {name}"), &[&web.ip, &floating_ip, balancer.id()]);
        shows(&format!("get kuryrnetworkpolicies -n {name}"), &[&group, "Ingress"]);
        shows("get kuryrgroupsets", &[&format!("{name}/open"), &group]);
        shows("audit", &["The cloud agrees"]);

        let stuck = lab.pod("stuck").on(NODE1).annotated(FIXED_IP, "192.0.2.1").create();
        shows("status", &[&format!("pod {name}/stuck"), "192.0.2.1"]);
        stuck.remove();
        let (lb, ipam_port) = (LB.stop(&lab), IPAM_PORT.stop(&lab));
        lab.service("late").public().create();
        lab.neutron().inject(Faults { down: true, ..Faults::default() });
        shows(&format!("describe service late -n {name}"), &["a load balancer: lb is not running"]);
        shows(&format!("describe pod a -n {name}"), &["Cloud error", "503"]);
        lab.neutron().heal();
        let status = parse(&kuryr("status -o json").outcome().stdout);
        assert!(status["waiting"].items().iter().any(|it| it["name"] == format!("{name}/late")), "{status}");

        let orphan = neutron::provide(&lab, "port", neutron::marked_port(&kube::cluster_id(), NODE1.name));
        neutron::provide(&lab, "port", neutron::marked_port("another", NODE1.name));
        neutron::update("port", &port.id, json!({"security_groups": [env("LAB_POD_SECURITY_GROUP")]}));
        let (code, found) = kuryr("audit").findings();
        let found = Vec::from_iter(found.iter().map(|it| (it["finding"].text(), it["id"].text())));
        assert_eq!((code, found), (1, vec![("drift", &*port.id), ("orphan", orphan["id"].text())]));
        lb.start();
        ipam_port.start();
        shows("audit", &["The cloud agrees"]);

        let script = "eval \"$(kuryr completion bash)\"; COMP_WORDS=(kuryr doc) COMP_CWORD=1; _kuryr kuryr doc kuryr; echo $COMPREPLY";
        assert_eq!(cmd("env PATH=/data/bin:/usr/bin bash -c").arg(script).run(), "doctor");
    }
}
