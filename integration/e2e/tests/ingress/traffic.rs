//! The main path.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    node::{NODE1, NODE2},
};
use serde_json::json;

use crate::world::{self, Certificate, Routing, Visitor, backend, rule, to};

#[test]
#[ignore = "needs the lab"]
fn an_ingress_leads_hosts_and_paths_to_their_pods_over_http_and_https() {
    let lab = Lab::exclusive();
    let home = lab.home();
    let [a, ..] =
        [("a", NODE1), ("b", NODE2), ("c", NODE1)].map(|(name, node)| backend(&lab, &home, name, node));
    let certificate = Certificate::ecdsa("safe.test");
    certificate.store(&home, "safe");
    let inside = Client::inside(&a);
    world::defer_removal(&lab);
    let foreign = Routing::ingress(
        &home,
        "foreign",
        json!({"ingressClassName": "other", "rules": [rule("other.test", &["Prefix / a"])]}),
    );
    let rules = [
        rule("shop.test", &["Prefix /api a", "Prefix /api/v1.0/ b", "Exact /api b", "Prefix /a&b'(c)+$ b"]),
        rule("*.wild.test", &["Prefix / b"]),
        rule("safe.test", &["Prefix / a"]),
    ];
    let tls = json!([{"hosts": ["safe.test"], "secretName": "safe"}]);
    let outside =
        Routing::ingress(&home, "shop", json!({"rules": rules, "defaultBackend": to("c"), "tls": tls}))
            .await_address();

    let vip = world::own_routers()[0]["vip_address"].text().to_owned();
    let answers = [
        ("shop.test/api/", "a"),
        ("shop.test/api", "b"),
        ("Shop.test:80/api/v1.0?x=y", "b"),
        ("shop.test/api/v1x0", "a"),
        ("shop.test/apis", "c"),
        ("shop.test/a&b'(c)+$/d", "b"),
        ("x.wild.test/", "b"),
        ("y.x.wild.test/", "c"),
        ("other.test/", "c"),
        ("safe.test/x?y", "308 https://safe.test/x?y"),
    ];
    for visitor in [outside, Visitor { client: inside, address: vip }] {
        visitor.awaits(&answers, None);
        visitor.gets(&[("safe.test/x", "a")], Some(&certificate)).unwrap();
    }
    assert_eq!(foreign.address(), None);
    world::assert_second_reconcile_writes_nothing(&lab);
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn an_ingress_with_a_long_host_and_17_000_paths_stops_no_service() {
        let lab = Lab::exclusive();
        let (host, paths) = (vec!["h".repeat(62); 4].join("."), vec!["Exact / a"; 17_000]);
        Routing::ingress(
            &lab.home(),
            "huge",
            json!({"ingressClassName": "other", "rules": [rule(&host, &paths)]}),
        );
        let later = lab.service("later").create();
        later.converges(&["TCP:80"]);
        later.remove();
    }
}
