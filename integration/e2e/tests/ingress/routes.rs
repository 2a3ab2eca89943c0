//! OpenShift Routes, on a router that the operator has made, as in `services/shared/config/tests/guides/routes.conf`.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::cmd,
    env, neutron,
    node::{NODE1, NODE2},
    octavia::{self, Tree},
    wait::{check, such_that, within},
};
use serde_json::{Value, json};

use crate::world::{self, Certificate, PATIENCE, Routing, Visitor, backend};

/// The guide, as settings for a deployment.
fn guide(router: &str) -> Vec<String> {
    let text = std::fs::read_to_string("services/shared/config/tests/guides/routes.conf").unwrap();
    let text =
        text.replace("{load_balancer_id}", router).replace("{public_network_id}", &env("LAB_PUBLIC_NET"));
    let settings = text.split('[').filter_map(|part| part.split_once(']')).flat_map(|(section, lines)| {
        lines
            .split_terminator('\n')
            .filter(|line| !line.is_empty())
            .map(move |line| format!("{section}.{}", line.replace(' ', "")))
    });
    settings.collect()
}

/// With a floating IP, and a listener that has a policy. Gives its ID and that address.
fn operator_s_router(lab: &Lab) -> (String, String) {
    let rules = json!([{"type": "HOST_NAME", "compare_type": "EQUAL_TO", "value": "theirs.test"}]);
    let policy =
        json!({"action": "REDIRECT_TO_URL", "redirect_url": "http://elsewhere.test/", "rules": rules});
    let fields = json!({
        "name": "edge", "provider": "amphora", "vip_subnet_id": env("LAB_SERVICE_SUBNET"),
        "listeners": [{"name": "theirs", "protocol": "HTTP", "protocol_port": 80, "l7policies": [policy]}],
    });
    let created =
        cmd("/lab/api load-balancer /v2/lbaas/loadbalancers -d").arg(json!({"loadbalancer": fields})).json();
    let id = created["loadbalancer"]["id"].text().to_owned();
    let own = id.clone();
    lab.defer(move || octavia::delete_balancer(&own));
    within(PATIENCE, "the operator's router is ACTIVE", || Tree::active(&id));
    let ip = neutron::floating_ip(lab, "the operator's");
    neutron::update(
        "floatingip",
        ip["id"].text(),
        json!({"port_id": created["loadbalancer"]["vip_port_id"]}),
    );
    (id, ip["floating_ip_address"].text().to_owned())
}

/// Its listeners, their policies and its pools.
fn parts(router: &str) -> Value {
    let balancer = octavia::get("loadbalancer", router);
    // In one call, since lb may be deleting its own.
    let listeners = Value::from_iter(
        octavia::listeners(router)
            .iter()
            .map(|it| json!([it["id"], it["name"], it["description"], it["l7policies"]])),
    );
    assert!(listeners[0].is_array(), "the operator's listener has gone");
    json!([balancer["description"], balancer["tags"], listeners, balancer["pools"]])
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn routes_are_admitted_weighted_and_terminated_on_the_operator_s_router_which_is_left_as_it_was() {
        let lab = Lab::exclusive();
        let (home, other) = (lab.home(), lab.add_namespace(&[]));
        let (router, address) = operator_s_router(&lab);
        let untouched = parts(&router);
        lab.defer_standard_deployment();
        world::defer_removal(&lab);
        let fallback = Certificate::ecdsa("*.apps.test");
        fallback.store(&home, "default");
        let mut settings = guide(&router);
        settings.push(format!("ingress.default_tls_secret={}/default", home.name));
        lab.deploy(&Vec::from_iter(settings.iter().map(String::as_str)));
        backend(&lab, &home, "a", NODE1);
        backend(&lab, &home, "b", NODE2);
        let visitor = Visitor { client: Client::outside(), address };
        let to = |name: &str, weight: u32| json!({"kind": "Service", "name": name, "weight": weight});

        let plain = Routing::route(
            &home,
            "plain",
            json!({"host": "www.test", "path": "/a", "to": to("a", 100), "port": {"targetPort": 7001}}),
        );
        plain.await_admission("True");
        let theirs = ("theirs.test/", "302 http://elsewhere.test/");
        visitor.awaits(&[("www.test/a/x", "a"), ("www.test/ab", "503"), theirs], None);
        let names = |kind: &str| cmd(&format!("/lab/api load-balancer /v2/lbaas/{kind}?fields=name")).run();
        assert!(
            names("pools").contains(&format!("\"edge/{}/a\"", home.name))
                && names("l7policies").contains(&format!("\"{}plain\"", home.name))
        );
        let rival = Routing::route(&other, "rival", json!({"host": "www.test", "to": to("a", 100)}));
        rival.await_admission("HostAlreadyClaimed");
        let through = Routing::route(
            &home,
            "through",
            json!({"host": "raw.test", "to": to("a", 100), "tls": {"termination": "passthrough"}}),
        );
        through.await_admission("KuryrUnsupported");

        let split = Routing::route(
            &home,
            "split",
            json!({"host": "split.test", "to": to("a", 30), "alternateBackends": [to("b", 10)], "port": {"targetPort": "http"}}),
        );
        split.await_admission("True");
        within(PATIENCE, "a gets three requests of four", || {
            let answers = (0..40).map(|_| visitor.ask("split.test/", None)).collect::<Result<Vec<_>, _>>()?;
            let count = |name: &str| answers.iter().filter(|answer| *answer == name).count();
            check((28..=32).contains(&count("a")) && count("a") + count("b") == 40, &answers)
        });
        split.change(json!({"to": to("a", 0)}));
        visitor.awaits(&[("split.test/", "b"); 8], None);

        let own = Certificate::ecdsa("edge.test");
        let tls = json!({"termination": "edge", "insecureEdgeTerminationPolicy": "Redirect", "certificate": own.pem("crt"), "key": own.pem("key")});
        let edge =
            Routing::route(&home, "edge", json!({"host": "edge.test", "to": to("a", 100), "tls": tls}));
        let open =
            Routing::route(&home, "open", json!({"host": "edge.test", "path": "/open", "to": to("b", 100)}));
        let bare = Routing::route(
            &home,
            "bare",
            json!({"host": "x.apps.test", "to": to("b", 100), "tls": {"termination": "edge", "insecureEdgeTerminationPolicy": "Allow"}}),
        );
        [&edge, &open, &bare].iter().for_each(|route| route.await_admission("True"));
        visitor.awaits(&[("edge.test/", "a")], Some(&own));
        visitor.awaits(&[("x.apps.test/", "b")], Some(&fallback));
        visitor.awaits(
            &[
                ("edge.test/x", "308 https://edge.test/x"),
                ("edge.test/open", "b"),
                ("x.apps.test/", "b"),
                theirs,
            ],
            None,
        );
        world::assert_second_reconcile_writes_nothing(&lab);

        plain.delete();
        rival.await_admission("True");
        [rival, through, split, edge, open, bare].iter().for_each(Routing::delete);
        within(PATIENCE, "the router is as the operator made it", || {
            such_that(parts(&router), |now| *now == untouched)
        });
        visitor.awaits(&[theirs], None);
        assert_eq!(world::own_routers(), Vec::<Value>::new());
    }
}
