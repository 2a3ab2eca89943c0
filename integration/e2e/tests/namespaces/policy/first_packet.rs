//! A policy holds from a pod's start, and goes without a trace.

use kuryr_integration::{
    Lab,
    client::Client,
    command::kuryr,
    neutron,
    node::{NODE1, NODE2},
    pod::{HTTP_PORT, Pod},
    proxy::Faults,
    wait::{eventually, such_that},
    web,
};
use serde_json::json;

#[track_caller]
pub fn first_answer(pod: &Pod) -> String {
    pod.ip();
    eventually(&format!("{} has made its first request", pod.name), || {
        such_that(pod.exec("cat /www/first").attempt()?, |answer| !answer.is_empty())
    })
}

mod slow {
    use super::*;

    /// The clients and the servers may talk only with each other.
    fn tie(lab: &Lab) {
        let of = |app: &str| json!({"matchLabels": {"app": app}});
        let (from, to) = (
            json!([{"from": [{"podSelector": of("client")}]}]),
            json!([{"to": [{"podSelector": of("server")}]}]),
        );
        lab.home().enforce("server", json!({"podSelector": of("server"), "ingress": from}));
        lab.home()
            .enforce("client", json!({"podSelector": of("client"), "policyTypes": ["Egress"], "egress": to}));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_new_pod_s_first_allowed_connection_succeeds_however_slowly_neutron_makes_the_rule() {
        let lab = Lab::exclusive();
        let server = lab.pod("server").on(NODE1).backend().labelled("app", "server").create();
        let service = lab.service("web").create();
        tie(&lab);
        let first = lab.pod("first").on(NODE1).labelled("app", "client").create();
        Client::inside(&first).reaches(&service.ips()[0], 80, &["server:7001"]);
        Client::inside(&lab.start("stranger", NODE1)).await_shut_out(&server.ip(), HTTP_PORT);
        lab.neutron().inject(Faults { rule_delay: std::time::Duration::from_secs(2), ..Faults::default() });
        // Less than the second after which TCP repeats a SYN.
        let request =
            format!("(timeout 0.9 wget -qO- {} || echo lost) >/www/first", web::url(&service.ips()[0], 80));
        for name in ["one", "two", "three"] {
            let pod = lab.pod(name).on(NODE1).labelled("app", "client").beginning_with(&request).create();
            assert_eq!(first_answer(&pod), "server:7001", "from {name}");
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_pod_that_its_peers_cannot_admit_does_not_start_and_its_service_says_so() {
        let lab = Lab::exclusive();
        let server = |name| lab.pod(name).on(NODE1).backend().labelled("app", "server").create();
        let (service, _old) = (lab.service("web").create(), server("old"));
        let other = lab.add_namespace(&[]);
        // It names every pod, and must not be able to hold up another namespace's.
        other.enforce("nosy", json!({"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": {}}]}]}));
        tie(&lab);
        let client = Client::inside(&lab.pod("client").on(NODE1).labelled("app", "client").create());
        client.reaches(&service.ips()[0], 80, &["old:7001"]);

        let restore = neutron::use_up_rules(&lab);
        let new = server("new");
        new.is_held_back(&["KuryrNotAdmitted"], "Quota exceeded");
        service.warns("KuryrNotAdmitted", &["its pod new", "quota"]);
        lab.start("bystander", NODE1).ip();
        assert_eq!(client.answers(&service.ips()[0], 80), Ok(["old:7001".to_owned()].into()));
        for line in ["status".to_owned(), format!("describe service {}/web", lab.namespace)] {
            let shown = kuryr(&line).outcome();
            assert!(shown.stdout.contains("the rules of its peers"), "{shown:?}");
        }
        assert!(new.object()["status"]["podIP"].is_null());
        restore();
        client.reaches(&service.ips()[0], 80, &["new:7001", "old:7001"]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_first_packet_is_blocked_beside_pods_without_addresses_and_no_group_is_left() {
        let lab = Lab::shared();
        let [tenant, _] = lab.tenants();
        let namespace = tenant.namespace();
        let server = lab.start("server", NODE1);
        let portless = [
            namespace.pod("host").on(NODE2).host_network().create(),
            namespace.pod("unschedulable").with("nodeSelector", json!({"lab.test/nowhere": "true"})).create(),
        ];
        namespace.pod("no-address").on(NODE1).without_sandbox().create();
        let ip = server.serves();
        let request =
            format!("(timeout 2 wget -qO- {} || echo blocked) >/www/first", web::url(&ip, HTTP_PORT));
        let hasty = |name: &str| namespace.pod(name).on(NODE1).beginning_with(&request).create();
        let unhindered = hasty("unhindered");
        assert_eq!(first_answer(&unhindered), "server");

        let policy =
            namespace.set_policy("closed", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}));
        // One pod comes before the group can be complete, and one after.
        let early = hasty("early");
        assert_eq!(first_answer(&early), "blocked");
        let group = policy.group_id();
        let late = hasty("late");
        assert_eq!(first_answer(&late), "blocked");
        Client::inside(&unhindered).await_shut_out(&ip, HTTP_PORT);

        let (groups, set) = (policy.groups(), policy.group_set());
        assert!(groups.iter().any(|found| found["id"] == group), "{group} is not among {groups:?}");
        assert!(set["spec"]["groups"].to_string().contains(&group), "{group} is not in {set}");
        for group in &groups {
            tenant.owns(group);
        }
        for pod in &portless {
            assert!(pod.held_ports().is_empty(), "{} holds {:?}", pod.name, pod.held_ports());
        }

        // Its port goes back to the pool with the group on it.
        early.remove();
        policy.remove();
        late.reaches(&server);
        server.reaches(&late);
        assert!(policy.warnings().is_empty(), "{:?}", policy.warnings());
    }
}
