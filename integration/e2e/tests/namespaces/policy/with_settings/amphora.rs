//! An amphora hides the client's address, so its listener must enforce the backends' policies.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::cmd,
    octavia,
    wait::{check, eventually},
};
use serde_json::json;

use crate::policy::{
    specs::{host, ingress, pods},
    world::{TCP_1, World},
};

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn only_the_clients_that_a_backend_admits_get_through_its_amphora() {
        let lab = Lab::before_deploying();
        cmd("/lab/amphora").run();
        lab.deploy(&[
            "kubernetes.endpoints_driver_octavia_provider=amphora",
            "octavia_defaults.member_mode=L3",
        ]);
        let db = lab.service("db").with("selector", json!({"pod": "a"})).create();
        let world = World::of(&lab, &["xa", "xb", "xc"]);
        // Pods bypass the amphora.
        let vms = [Client::vm(&lab), Client::vm(&lab)];
        let admit = |vm: &Client| {
            let from = json!([{"podSelector": pods("b")}, host(&vm.address())]);
            let spec = ingress(pods("a"), json!([{"from": from, "ports": [{"port": 7001}]}]));
            world
                .case("one admitted pod", spec, |from, to, port| to != "xa" || from == "xb" && port == TCP_1);
        };
        admit(&vms[0]);

        let tree = db.converges(&["TCP:80 xa:7001"]);
        assert_eq!(db.balancers()[0]["provider"], "amphora");
        vms[0].reaches(&db.ip, 80, &["xa:7001"]);
        // The backend admits the amphora only once the listener is narrowed, so this needs no wait.
        vms[1].is_shut_out(&db.ip, 80).unwrap();
        world.client("xb").reaches(&db.ip, 80, &["xa:7001"]);
        world.client("xc").is_shut_out(&db.ip, 80).unwrap();

        admit(&vms[1]);
        world.pod("xc").label("pod", Some("b"));
        world.pod("xb").label("pod", None);
        vms[1].reaches(&db.ip, 80, &["xa:7001"]);
        vms[0].await_shut_out(&db.ip, 80);
        eventually("the listener follows the pods too, for what no node translates", || {
            let admitted =
                octavia::get("listener", tree.listeners().next().unwrap()["id"].text())["allowed_cidrs"]
                    .take();
            let has = |pod| admitted.items().contains(&json!(format!("{}/32", world.ip(pod))));
            check(has("xc") && !has("xb"), &admitted)
        });
    }
}
