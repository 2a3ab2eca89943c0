//! What one namespace, one stolen token or one edit in Neutron cannot do.

use kuryr_integration::{
    Json, Lab,
    annotation::{FLOATING_IP, FLOATING_IP_ADDRESS, SECURITY_GROUPS},
    client::Client,
    command::kubectl,
    neutron,
    node::{NODE1, NODE2},
    wait::{eventually, such_that, within},
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab"]
fn outside_reaches_neither_an_internal_service_nor_another_namespace_s_pod() {
    let lab = Lab::shared();
    let (home, other) = (lab.home(), lab.add_namespace(&[]));
    let (own, victim) =
        (home.pod("own").on(NODE1).backend().create(), other.pod("victim").on(NODE2).backend().create());
    let web = home.service("web").public().with("selector", Value::Null).create();
    web.set_endpoints(&[own.ip(), victim.ip()], 7001);
    web.warns("KuryrEndpointRefused", &["another namespace's pod"]);
    let address = web.await_published();
    Client::outside().reaches(&address, 80, &["own:7001"]);
    assert_eq!(web.member_addresses(), [own.ip()]);

    let ip = neutron::list("floatingip", &format!("floating_ip_address={address}")).remove(0);
    web.change_metadata(
        json!({"annotations": {"service.beta.kubernetes.io/openstack-internal-load-balancer": "true"}}),
    );
    eventually("it shows its cluster IP", || such_that(web.published(), |it| it.as_ref() == Some(&web.ip)));
    assert_eq!(neutron::list("floatingip", &format!("id={}", ip["id"].text())), [Value::Null; 0]);
    Client::inside(&own).reaches(&web.ip, 80, &["own:7001", "victim:7001"]);
}

#[test]
#[ignore = "needs the lab"]
fn a_trusted_group_needs_a_grant_and_a_floating_ip_stays_with_its_first_namespace() {
    let lab = Lab::shared();
    let (home, other, owner) = (lab.home(), lab.add_namespace(&[]), lab.operator());
    let (group, ip) = (owner.group(7001), owner.floating_ip());
    let (id, address) = (group["id"].text(), ip["floating_ip_address"].text());
    neutron::create(
        "security_group_rule",
        json!({"security_group_id": id, "project_id": group["project_id"], "direction": "ingress", "remote_group_id": id}),
    );
    let first = home.pod("first").on(NODE1).annotated(FLOATING_IP, address).create();
    let member = home.pod("member").on(NODE2).annotated(SECURITY_GROUPS, id).create();
    let tag = format!("kuryr-namespace={}", home.name);
    member.is_held_back(&["KuryrNotAllowed"], &tag);
    kuryr_integration::command::cmd(&format!("openstack security group set --tag {tag} {id}")).run();
    assert_eq!(first.annotation(FLOATING_IP_ADDRESS), address);
    first.remove();
    eventually("the address is detached", || {
        such_that(neutron::get("floatingip", ip["id"].text()), |it| it["port_id"].is_null())
    });
    let thief = other.pod("thief").on(NODE1).annotated(FLOATING_IP, address).create();
    thief.is_held_back(&["KuryrNotAllowed"], "belongs to another namespace");
    within(90, "the granted pod starts", || such_that(member.held_ports(), |ports| !ports.is_empty()));
    member.remove();
}

#[test]
#[ignore = "needs the lab"]
fn a_port_to_which_somebody_led_a_floating_ip_is_deleted_with_its_pod() {
    let lab = Lab::shared();
    let (pod, ip) = (lab.home().start("exposed", NODE1), lab.operator().floating_ip());
    pod.serves();
    let port = pod.port().id;
    neutron::update("floatingip", ip["id"].text(), json!({"port_id": port}));
    pod.remove();
    eventually("the port is deleted", || such_that(neutron::port_ids(&format!("id={port}")), Vec::is_empty));
    assert_eq!(neutron::get("floatingip", ip["id"].text())["port_id"], Value::Null);
}

#[test]
#[ignore = "needs the lab"]
fn no_service_s_token_can_change_a_workload_and_no_tenant_can_choose_its_project() {
    let lab = Lab::shared();
    for account in ["watcher", "ipam-port", "lb", "policy", "agent"] {
        for right in [
            "patch pods",
            "patch services",
            "patch networkpolicies",
            "list secrets",
            "create leases -n kube-system",
        ] {
            let asked = kubectl(&format!(
                "auth can-i {right} --as system:serviceaccount:kube-system:kuryr-{account}"
            ));
            assert!(!asked.outcome().success, "{account} may {right}");
        }
    }
    assert!(
        kubectl("auth can-i patch pods --subresource status --as system:serviceaccount:kube-system:kuryr-lb")
            .outcome()
            .success
    );

    let name = lab.home().name;
    kubectl(&format!("create role all -n {name} --verb * --resource *")).run();
    kubectl(&format!("create rolebinding all -n {name} --role all --user tenant")).run();
    let annotate = |key: &str, more: &str| {
        kubectl(&format!("patch namespace {name} --as tenant --type merge {more} -p"))
            .arg(json!({"metadata": {"annotations": {key: "other"}}}))
            .attempt()
    };
    eventually("the tenant may annotate its namespace", || annotate("colour", ""));
    for way in ["", "--subresource status"] {
        let refusal = annotate("openstack.org/kuryr-project", way).unwrap_err();
        assert!(refusal.contains("kuryr-assign-projects"), "{refusal}");
    }
}
