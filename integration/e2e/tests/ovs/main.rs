//! What only ML2/OVS has. `integration/matrix ml2-ovs` runs these.

use kuryr_integration::{
    Json, Lab,
    command::cmd,
    doctor, env, neutron,
    node::NODE1,
    vm,
    wait::{eventually, such_that},
};
use serde_json::json;

#[test]
#[ignore = "needs the lab"]
fn under_ml2_ovs_a_bound_port_takes_no_trunk_and_doctor_says_what_to_do() {
    let lab = Lab::exclusive();
    NODE1.plug_vm(&lab, "running", &env("LAB_NODE_NET"), "10.250.0.205");
    let port = neutron::port_ids("fixed_ips=ip_address=10.250.0.205").remove(0);
    let refusal = cmd("/lab/api network /v2.0/trunks -d").arg(json!({"trunk": {"port_id": port}})).outcome();
    assert!(refusal.stdout.contains("ParentPortInUse"), "{}", refusal.stdout);
    vm::register(&lab, "running", "10.250.0.205", "nested-vlan");
    let findings = doctor::with("");
    let fix = findings.find("switches", "Failure", "has no trunk").unwrap()["fix"].text();
    assert!(fix.contains("before the VM") && fix.contains("nested-macvlan"), "{fix}");
}

#[test]
#[ignore = "needs the lab"]
fn under_ml2_ovs_a_namespace_on_a_distributed_router_goes_whole() {
    let lab = Lab::before_deploying();
    let router = json!({"distributed": true, "external_gateway_info": {"network_id": env("LAB_PUBLIC_NET")}});
    let router = neutron::create("router", router)["id"].text().to_owned();
    lab.deploy(&[&format!("namespace_subnet.pod_router={router}")]);
    let namespace = lab.add_namespace(&[]);
    namespace.pod("first").on(NODE1).create();
    let network = namespace.first_network();
    network.await_routed();
    let query =
        format!("network_id={}&device_owner=network:router_centralized_snat", network.status("netId"));
    eventually("it has a port for SNAT", || such_that(neutron::ports(&query), |all| all.len() == 1));
    namespace.delete();
    namespace.await_removed_whole();
}
