//! Extra interfaces.

use std::collections::BTreeMap;

use kuryr_integration::{
    Json, Lab,
    annotation::{ATTACHMENTS, NETWORK_STATUS},
    client::Client,
    neutron,
    node::{NODE1, NODE2},
    parse,
    pod::{HTTP_PORT, Pod},
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

const VM_IP: &str = "10.201.2.9";
const CHOSEN_IP: &str = "10.201.2.5";
const CHOSEN_MAC: &str = "fa:16:3e:00:00:05";

/// The entries of `network-status` by interface. They, the KuryrPort and the kernel must agree on these names.
#[track_caller]
fn interfaces(pod: &Pod, sorted_names: &[&str]) -> BTreeMap<String, Value> {
    let inside = Client::inside(pod);
    let status = parse(&pod.annotation(NETWORK_STATUS));
    let entries: BTreeMap<_, _> =
        status.items().iter().map(|entry| (entry["interface"].text().to_owned(), entry.clone())).collect();
    assert!(entries.keys().eq(sorted_names), "{status}");
    let record = pod.active_record();
    for (name, entry) in &entries {
        let link = inside.link(name);
        let has_address = link["addr_info"].items().iter().any(|address| address["local"] == entry["ips"][0]);
        assert!(has_address && link["address"] == entry["mac"], "{entry} describes {link}");
        assert_eq!(entry["default"] == true, name == "eth0", "{entry}");
        assert!(record["status"]["vifs"][name].is_object(), "no {name} in {record}");
    }
    let defaults = inside.cmd("ip -j route show default").json();
    assert!(defaults.items().len() == 1 && defaults[0]["dev"] == "eth0", "{defaults}");
    entries
}

#[test]
#[ignore = "needs the lab"]
fn both_forms_give_interfaces_on_a_tenants_networks_whose_ports_go_with_the_pod() {
    let lab = Lab::shared();
    let [tenant, _] = lab.tenants();
    let (namespace, library) = (tenant.namespace(), tenant.namespace());
    let (storage, backup) = (tenant.subnet("10.201.2"), tenant.subnet("10.201.3"));
    let routes = json!([{"destination": "198.51.100.0/24", "nexthop": "10.201.3.2"}]);
    neutron::update("subnet", backup["id"].text(), json!({"host_routes": routes}));
    namespace.define_attachment("storage", storage["id"].as_str());
    library.define_attachment("backup", backup["id"].as_str());
    namespace.define_attachment("not-ours", None);

    let pod = |name: &str, wish: &str| namespace.pod(name).annotated(ATTACHMENTS, wish);
    let short = pod("short", &format!("storage,{}/backup@bak0,not-ours", library.name)).on(NODE1).create();
    let wish = json!([{"name": "storage", "interface": "st0", "ips": [CHOSEN_IP], "mac": CHOSEN_MAC}]);
    let long = pod("long", &wish.to_string()).on(NODE2).create();
    let malformed = pod("malformed", r#"[{"name": "#).on(NODE1).create();
    let lost = pod("lost", "absent").on(NODE1).create();
    NODE2.plug_vm(&lab, "e2e-storage", storage["network_id"].text(), VM_IP);

    let (of_short, of_long) =
        (interfaces(&short, &["bak0", "eth0", "eth1"]), interfaces(&long, &["eth0", "st0"]));
    let chosen = &of_long["st0"];
    assert!(chosen["ips"] == json!([CHOSEN_IP]) && chosen["mac"] == CHOSEN_MAC, "{chosen}");
    assert!(of_short["bak0"]["ips"][0].text().starts_with("10.201.3."), "{of_short:?}");
    assert!(of_short["eth1"]["name"].text().ends_with("storage"), "{of_short:?}");
    let routes = Client::inside(&short).cmd("ip route").run();
    assert!(routes.contains("198.51.100.0/24 via 10.201.3.2 dev bak0"), "{routes}");

    // The storage network has no router, so only the extra interfaces can carry these.
    Client::inside(&short).reaches(CHOSEN_IP, HTTP_PORT, &["long"]);
    Client::inside(&long).reaches(of_short["eth1"]["ips"][0].text(), HTTP_PORT, &["short"]);
    for pod in [&short, &long] {
        pod.pings(VM_IP);
        pod.serves();
    }
    short.event("KuryrAttachmentSkipped");
    malformed.is_held_back(&["KuryrInvalidAnnotation"], "");
    lost.is_held_back(&["KuryrNetworkUnavailable"], "absent");

    let extra_ports = || [&storage, &backup].map(neutron::pod_ports_beside).concat();
    let ports = extra_ports();
    assert_eq!(ports.len(), 3, "{ports:?}");
    for port in &ports {
        tenant.owns(port);
    }
    lab.delete_pods();
    eventually("the extra ports are gone", || such_that(extra_ports(), Vec::is_empty));
    for pod in [&short, &long] {
        for port in &ports {
            eventually("the node has let go of the port", || pod.node().has_no_trace_of(port["id"].text()));
        }
    }
}
