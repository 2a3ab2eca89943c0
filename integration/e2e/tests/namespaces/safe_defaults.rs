//! What one namespace, one stolen token or one edit in Neutron cannot do.

use kuryr_integration::{
    Json, Lab,
    annotation::{FIXED_IP, FLOATING_IP, FLOATING_IP_ADDRESS, SECURITY_GROUPS},
    client::Client,
    command::{kubectl, kuryr},
    kube::{self, KURYR},
    neutron,
    node::{NODE1, NODE2},
    wait::{eventually, such_that, within},
};
use serde_json::{Value, json};

/// How many of `kuryr doctor`'s notices of what changes name the object.
fn changes_about(name: &str) -> usize {
    let (_, findings) = kuryr("doctor").findings();
    findings.iter().filter(|it| it["check"] == "changes" && it.to_string().contains(name)).count()
}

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
    Client::inside(&own).reaches(NODE2.address, web.node_port(0), &["own:7001"]);
    assert_eq!(changes_about(&web.key()), 1);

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
fn no_service_s_token_can_change_a_workload_and_no_tenant_can_choose_its_project_or_a_load_balancer_s_address()
 {
    let lab = Lab::shared();
    for account in ["watcher", "ipam-port", "lb", "policy", "agent"] {
        for right in [
            "patch pods",
            "patch services",
            "patch networkpolicies",
            "patch clusternetworkpolicies",
            "list secrets",
            "list secrets --all-namespaces",
            "get secrets -n kube-system",
            "create mutatingwebhookconfigurations",
            "update mutatingwebhookconfigurations/other",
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

    let agent = kube::get("/apis/apps/v1/namespaces/kube-system/daemonsets/kuryr-cni-ds");
    assert!(
        agent["spec"]["template"]["spec"]["volumes"].items().iter().all(|it| it["secret"].is_null()),
        "{agent}"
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
    lab.home().service("web").public().with("loadBalancerClass", json!("lab.test/other")).create();
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    let capture =
        kubectl(&format!("patch service web -n {name} --subresource status --type merge -p")).arg(status);
    let refusal = capture.clone().words("--as tenant").attempt().unwrap_err();
    assert!(refusal.contains("cluster-wide right"), "{refusal}");
    capture.run();
}

#[test]
#[ignore = "needs the lab"]
fn outside_reaches_only_a_pod_s_declared_ports_and_its_floating_ip_counts_against_the_quota() {
    let lab = Lab::shared();
    let home = lab.home();
    kubectl(&format!("create quota public -n {} --hard services.loadbalancers=1", home.name)).run();
    let exposed =
        |name| home.pod(name).on(NODE1).backend().declaring(&[7001]).annotated(FLOATING_IP, "auto").create();
    let (pod, peer, outside) = (exposed("first"), home.start("peer", NODE2), Client::outside());
    let address = pod.annotation(FLOATING_IP_ADDRESS);
    outside.is_shut_out(&address, 7002).unwrap();
    outside.reaches(&address, 7001, &["first:7001"]);
    outside.is_shut_out(&address, 7002).unwrap();
    Client::inside(&peer).reaches(&pod.ip(), 7002, &["first:7002"]);
    Client::on(NODE1).reaches(&pod.ip(), 7002, &["first:7002"]);

    home.enforce("out", json!({"podSelector": {}, "policyTypes": ["Egress"]}));
    Client::inside(&pod).await_shut_out(&peer.ip(), 8080);
    outside.reaches(&address, 7001, &["first:7001"]);
    outside.is_shut_out(&address, 7002).unwrap();

    let second = exposed("second");
    second.await_event(&["KuryrPortUpdateFailed"], "services.loadbalancers");
    let web = home.service("web").public().create();
    web.warns("KuryrFloatingIPError", &["services.loadbalancers"]);
    web.remove();
    pod.remove();
    second.annotation(FLOATING_IP_ADDRESS);
}

#[test]
#[ignore = "needs the lab"]
fn a_named_address_stays_with_its_first_namespace_until_that_has_gone() {
    let lab = Lab::shared();
    let [first, second] = [lab.add_namespace(&[]), lab.home()];
    let (owner, free) = (lab.operator(), lab.operator().floating_ip());
    let (subnet, address) = (owner.subnet("10.77.9"), free["floating_ip_address"].text());

    let [early, late] = [&first, &second].map(|namespace| {
        namespace.add_network("shared", json!({"existingSubnets": [subnet["id"]]}));
        let pod = namespace.pod("db").on(NODE1).annotated("openstack.org/kuryr-network", "shared");
        (
            pod.annotated(FIXED_IP, "10.77.9.5"),
            namespace.service("web").public().with("loadBalancerIP", json!(address)),
        )
    });
    let (pod, web) = (early.0.create(), early.1.create());
    assert_eq!((pod.ip(), web.await_published()), ("10.77.9.5".to_owned(), address.to_owned()));
    pod.remove();
    web.remove();
    let (pod, web) = (late.0.create(), late.1.create());
    pod.is_held_back(&["KuryrNotAllowed"], "belongs to another namespace");
    web.warns("KuryrNotAllowed", &["belongs to another namespace"]);
    first.delete();
    first.await_gone();
    within(120, "the second namespace has both", || {
        such_that((pod.held_ports().len(), web.published()), |it| *it == (1, Some(address.to_owned())))
    });
}

#[test]
#[ignore = "needs the lab"]
fn an_object_too_deep_to_parse_stops_nobody_and_a_forged_record_pins_no_port() {
    let lab = Lab::shared();
    let (home, other) = (lab.home(), lab.add_namespace(&[]));
    let victim = other.start("victim", NODE1);
    let deep = format!("{}{{}}{}", r#"{"a":"#.repeat(200), "}".repeat(200));
    let metadata = json!({
        "name": "forged", "finalizers": ["lab.test/hold"],
        "annotations": {"openstack.org/kuryr-member-addresses": victim.ip()},
    });
    let spec =
        format!(r#"{{"endpointSlices": [{{"endpoints": [{{"addresses": [], "conditions": {deep}}}]}}]}}"#);
    let record = format!(
        r#"{{"apiVersion": "openstack.org/v1", "kind": "KuryrLoadBalancer", "metadata": {metadata}, "spec": {spec}}}"#
    );
    kubectl("create --validate=false -f - -n").arg(&home.name).input(record).run();
    let path = format!("{KURYR}/namespaces/{}/kuryrloadbalancers/forged", home.name);
    assert!(kubectl("get --raw").arg(&path).run().contains(&deep));
    lab.defer(move || kube::patch(&path, &json!({"metadata": {"finalizers": null}})));
    other.start("later", NODE2).serves();
    other.delete();
    other.await_removed_whole();
}

#[test]
#[ignore = "needs the lab"]
fn the_audit_reports_a_port_whose_security_is_off() {
    let lab = Lab::exclusive();
    let pod = lab.start("opened", NODE1);
    let id = pod.port().id;
    pod.serves();
    neutron::update("port", &id, json!({"security_groups": [], "port_security_enabled": false}));
    let (_, findings) = kuryr("audit").findings();
    let is_reported =
        findings.iter().any(|it| it.to_string().contains(&id) && it.to_string().contains("security"));
    let port = neutron::get("port", &id);
    // A sweep may have come first.
    assert!(is_reported || port["port_security_enabled"] == true, "{findings:?}");
    within(120, "it is closed again", || {
        such_that(neutron::get("port", &id), |it| it["port_security_enabled"] == true)
    });
}
