//! Neutron's default quotas, and each of them and Octavia's used up. `e2e` has the tests of the port quota.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::cmd,
    env, kube, neutron,
    node::{NODE1, NODE2},
    octavia,
    pod::HTTP_PORT,
    service::Service,
    wait::{Seen, such_that, within},
    workload::{WORKLOADS, Workload},
};
use serde_json::{Value, json};

use crate::machine::{admit_only, host_port};

fn defaults() -> Value {
    json!({"security_group": 10, "security_group_rule": 100, "port": 500, "network": 100, "subnet": 100, "floatingip": 50})
}

fn set(limits: Value) {
    neutron::update("quota", &env("LAB_PROJECT"), limits);
}

fn use_up(resource: &str) {
    let used = neutron::get("quota", &format!("{}/details", env("LAB_PROJECT")))[resource]["used"].take();
    // The pool may have grown since.
    set(json!({resource: used, "force": true}));
}

fn set_in_octavia(limits: Value) {
    let path = format!("/v2/lbaas/quotas/{}", env("LAB_PROJECT"));
    cmd("/lab/api load-balancer").arg(path).words("-X PUT -d").arg(json!({"quota": limits})).run();
}

/// Exclusive, with the namespaces of earlier tests gone, since they would make room as they go.
fn under_default_quotas() -> Lab {
    let lab = Lab::exclusive();
    within(180, "earlier tests' namespaces are gone", || -> Seen<_> {
        let mut all = kube::list("/api/v1/namespaces");
        all.retain(|it| it["status"]["phase"] == "Terminating");
        such_that(all, Vec::is_empty)
    });
    set(defaults());
    lab.defer(|| {
        neutron::delete("quota", &env("LAB_PROJECT"));
        octavia::delete(&format!("quotas/{}", env("LAB_PROJECT")));
    });
    lab
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn without_room_for_a_network_a_group_or_a_rule_pods_stay_closed_and_then_open_unaided() {
        let lab = under_default_quotas();
        let processes = WORKLOADS.map(Workload::containers);
        use_up("network");
        let pod = lab.start("a", NODE1);
        pod.is_held_back(&["KuryrNetworkUnavailable"], "Quota exceeded for resources: ['network']");
        set(defaults());
        let (ip, peer) = (pod.serves(), Client::on(NODE2));
        let names = |quota: &str| {
            let selector =
                format!("involvedObject.namespace={},involvedObject.kind=NetworkPolicy", lab.namespace);
            kube::await_event(
                "the policy",
                &selector,
                &["KuryrPolicyError"],
                &format!("resources: ['{quota}']"),
            );
        };

        use_up("security_group");
        admit_only(&lab.home(), &[&host_port(NODE2).address]);
        names("security_group");
        let late = lab.start("late", NODE1).ip();
        peer.is_shut_out(&late, HTTP_PORT).unwrap();
        peer.await_shut_out(&ip, HTTP_PORT);
        set(defaults());
        NODE2.reaches(&ip, "a");
        NODE2.reaches(&late, "late");
        NODE1.reaches(&late, "late");

        // What an edit takes away goes, although what it adds does not fit.
        use_up("security_group_rule");
        let other = Client::inside(&lab.add_namespace(&[]).start("other", NODE2));
        let address = other.link("eth0")["addr_info"][0]["local"].text().to_owned();
        admit_only(&lab.home(), &[&address, "192.0.2.1", "192.0.2.9"]);
        names("security_group_rule");
        peer.await_shut_out(&ip, HTTP_PORT);
        other.is_shut_out(&ip, HTTP_PORT).unwrap();
        set(defaults());
        other.reaches(&ip, HTTP_PORT, &["a"]);
        assert_eq!(WORKLOADS.map(Workload::containers), processes, "nothing restarts");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_service_names_each_quota_that_it_meets_and_comes_up_unaided() {
        let lab = under_default_quotas();
        Client::on(NODE1).reaches_api_server();
        lab.backend("a", NODE1);
        use_up("floatingip");
        set_in_octavia(json!({"load_balancer": Service::api_server().balancers().len()}));
        let web = lab.service("web").public().create();
        web.warns("KuryrEnsureLBError", &["quota", "load balancer"]);

        // The address of a load balancer is a port.
        use_up("port");
        set_in_octavia(json!({"load_balancer": 2, "member": 2}));
        web.warns("KuryrEnsureLBError", &["quota", "'port'"]);
        set(json!({"port": 500}));
        web.warns("KuryrFloatingIPError", &["quota", "floatingip"]);
        Client::on(NODE2).reaches(&web.ip, 80, &["a:7001"]);
        assert_eq!(web.published(), None);
        set(defaults());
        let floating = web.await_published();
        Client::outside().reaches(&floating, 80, &["a:7001"]);

        // Its readiness gate stays closed until it is a member.
        lab.pod("b").on(NODE2).backend().create().serves();
        web.warns("KuryrEnsureLBError", &["quota", "member"]);
        set_in_octavia(json!({"member": 3}));
        Client::outside().reaches(&floating, 80, &["a:7001", "b:7001"]);
    }
}
