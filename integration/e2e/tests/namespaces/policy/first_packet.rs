//! A policy holds from a pod's start, and goes without a trace.

use kuryr_integration::{
    Lab,
    client::Client,
    node::{NODE1, NODE2},
    pod::{HTTP_PORT, Pod},
    wait::{eventually, such_that},
    web,
};
use serde_json::json;

#[track_caller]
fn first_answer(pod: &Pod) -> String {
    pod.ip();
    eventually(&format!("{} has made its first request", pod.name), || {
        such_that(pod.exec("cat /www/first").attempt()?, |answer| !answer.is_empty())
    })
}

mod slow {
    use super::*;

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
