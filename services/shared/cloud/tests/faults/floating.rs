use kuryr_cloud::ErrorKind;
use kuryr_cloud::neutron::{FloatingIp, NewFloatingIp};
use serde_json::json;

use crate::fake::{Fake, fault, ok, ours};

#[tokio::test]
async fn a_floating_ip_is_made_without_what_is_empty_and_detached_with_null() {
    let fake = Fake::start(|_, _| ok(json!({ "floatingip": { "id": "f", "port_id": null } }))).await;
    let neutron = fake.client("").neutron;
    let new = NewFloatingIp { network_id: "n".into(), description: "d".into(), ..NewFloatingIp::default() };
    assert_eq!(neutron.create_floating_ip(&new).await.unwrap().id, "f");
    neutron.attach_floating_ip("f", None, None).await.unwrap();
    let requests = fake.requests.lock();
    assert_eq!(requests[0].body, json!({ "floatingip": { "floating_network_id": "n", "description": "d" } }));
    assert_eq!(requests[1].body, json!({ "floatingip": { "port_id": null } }));
}

#[tokio::test]
async fn a_missing_router_is_not_taken_for_a_missing_floating_ip() {
    for (name, kind) in [
        ("ExternalGatewayForFloatingIPNotFound", ErrorKind::Invalid),
        ("FloatingIPNotFound", ErrorKind::NotFound),
    ] {
        let neutron = Fake::start(move |_, _| fault(404, name)).await.client("").neutron;
        assert_eq!(neutron.attach_floating_ip("f", Some("p"), Some(1)).await.unwrap_err().kind(), kind);
        assert_eq!(neutron.delete(&ours::<FloatingIp>("f")).await.is_ok(), kind == ErrorKind::NotFound);
    }
}
