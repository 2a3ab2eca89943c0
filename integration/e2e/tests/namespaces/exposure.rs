//! Who reaches a pod: its security groups and its floating IP.

use kuryr_integration::{
    Json, Lab,
    annotation::{FLOATING_IP, FLOATING_IP_ADDRESS, SECURITY_GROUPS},
    client::Client,
    neutron,
    node::{NODE1, NODE2},
    pod::{HTTP_PORT, Pod},
    wait::{check, eventually, such_that},
};
use serde_json::Value;

/// Waits until the backend answers on just these of its first two ports.
#[track_caller]
fn admits(pod: &Pod, open: &[u16]) {
    let ip = pod.ip();
    eventually(&format!("{} admits only {open:?}", pod.name), || {
        let replies = [7001, 7002].map(|port| (port, pod.node().other().fetch(&ip, port)));
        check(replies.iter().all(|(port, reply)| reply.is_ok() == open.contains(port)), &replies)
    });
}

/// Waits until the pod answers the outside on its floating IP, and gives that.
#[track_caller]
fn exposed_at(pod: &Pod) -> String {
    let address = pod.annotation(FLOATING_IP_ADDRESS);
    Client::outside().reaches(&address, HTTP_PORT, &[&pod.name]);
    address
}

/// By ID, since another test may be given the address once it is released.
#[track_caller]
fn await_released(floating_ip: &Value) {
    let query = format!("id={}", floating_ip["id"].text());
    eventually("the floating IP is released", || {
        such_that(neutron::list("floatingip", &query), Vec::is_empty)
    });
}

#[test]
#[ignore = "needs the lab"]
fn groups_filter_and_floating_ips_lead_in_and_both_follow_a_live_change() {
    let lab = Lab::shared();
    let (namespace, owner) = (lab.home(), lab.operator());
    let auto =
        namespace.pod("auto").on(NODE2).declaring(&[HTTP_PORT]).annotated(FLOATING_IP, "auto").create();
    let (first, second, users) = (owner.group(7001), owner.group(7002), owner.floating_ip());
    let users_address = users["floating_ip_address"].text();
    let named = namespace
        .pod("named")
        .on(NODE1)
        .declaring(&[HTTP_PORT])
        .annotated(FLOATING_IP, users_address)
        .create();
    let live = namespace
        .pod("live")
        .on(NODE1)
        .declaring(&[HTTP_PORT])
        .backend()
        .annotated(SECURITY_GROUPS, first["name"].text())
        .create();

    // Once, with no second try: the pod must never run with the default groups.
    NODE2.fetch(&live.ip(), 7002).expect_err("the group does not admit this port");
    admits(&live, &[7001]);
    live.annotate(SECURITY_GROUPS, second["id"].as_str());
    admits(&live, &[7002]);
    live.annotate(SECURITY_GROUPS, None);
    admits(&live, &[7001, 7002]);

    live.annotate(FLOATING_IP, Some("auto"));
    assert_eq!(exposed_at(&named), users_address);
    let allocated = [&auto, &live].map(|pod| {
        neutron::list("floatingip", &format!("floating_ip_address={}", exposed_at(pod))).remove(0)
    });

    live.annotate(FLOATING_IP, None);
    auto.delete();
    named.delete();
    allocated.iter().for_each(await_released);
    eventually("the user's floating IP is detached", || {
        such_that(neutron::get("floatingip", users["id"].text()), |kept| kept["port_id"].is_null())
    });
    eventually("the live pod shows no floating IP", || {
        such_that(live.object()["metadata"]["annotations"].clone(), |all| all[FLOATING_IP_ADDRESS].is_null())
    });
    eventually("the user's address leads nowhere", || {
        such_that(Client::outside().fetch(users_address, HTTP_PORT), Result::is_err).map(drop)
    });
    live.serves();
}
