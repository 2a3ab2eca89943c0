//! An amphora hides the client's address, so its listener must enforce the backends' policies.

use kuryr_integration::{Lab, command::cmd};
use serde_json::json;

use crate::policy::{
    specs::{ingress, pods},
    world::{TCP_1, World},
};

#[test]
#[ignore = "needs the lab"]
fn only_the_clients_that_a_backend_admits_get_through_its_amphora() {
    let lab = Lab::before_deploying();
    cmd("/lab/amphora").run();
    lab.deploy(&["kubernetes.endpoints_driver_octavia_provider=amphora", "octavia_defaults.member_mode=L3"]);
    let db = lab.service("db").with("selector", json!({"pod": "a"})).create();
    let world = World::of(&lab, &["xa", "xb", "xc"]);
    let spec = ingress(pods("a"), json!([{"from": [{"podSelector": pods("b")}], "ports": [{"port": 7001}]}]));
    world.case("one admitted client", spec, |from, to, port| to != "xa" || from == "xb" && port == TCP_1);

    db.converges(&["TCP:80 xa:7001"]);
    assert_eq!(db.balancers()[0]["provider"], "amphora");
    world.client("xb").reaches(&db.ip, 80, &["xa:7001"]);
    // The backend admits the amphora only once the listener is narrowed, so this needs no wait.
    world.client("xc").is_shut_out(&db.ip, 80).unwrap();

    world.pod("xc").label("pod", Some("b"));
    world.pod("xb").label("pod", None);
    world.client("xc").reaches(&db.ip, 80, &["xa:7001"]);
    world.client("xb").await_shut_out(&db.ip, 80);
}
