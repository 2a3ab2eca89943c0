//! Policies through Services: translated for pods, and through the OVN provider's load balancers for others.

use std::collections::BTreeSet;

use kuryr_integration::{
    Lab,
    client::Client,
    env,
    policy::Policy,
    service::Service,
    wait::{check, eventually, such_that},
};
use serde_json::{Value, json};

use super::{
    specs::{all, egress, host, ingress, pods},
    world::{OUTSIDE, TCP_1, World, pod_spec},
};

fn guard_xa(world: &World, peers: Value) -> Policy {
    world.namespace("x").enforce("guard", ingress(pods("a"), json!([{"from": peers}])))
}

fn limit_ya(world: &World, rule: Value) -> Policy {
    world.namespace("y").enforce("limit", egress(pods("a"), json!([rule])))
}

fn to_xa(world: &World) -> Value {
    let peer = json!({"namespaceSelector": world.namespaces(&["x"]), "podSelector": pods("a")});
    json!({"to": [peer], "ports": [{"port": 7001}]})
}

/// Waits until the client gets to `xa`, or does not, both directly and through its Service.
#[track_caller]
fn access(world: &World, client: &Client, service: &Service, allowed: bool) {
    for (ip, port) in [(world.ip("xa"), 7001), (service.ip.as_str(), 80)] {
        if allowed {
            client.reaches(ip, port, &["xa:7001"]);
        } else {
            client.await_shut_out(ip, port);
        }
    }
}

fn access_follows_labels(lab: &Lab, world: &mut World, db: &Service) {
    let friendly = json!({"matchLabels": {"friend-of": lab.namespace}});
    let peers =
        json!([{"namespaceSelector": all(), "podSelector": friendly}, {"namespaceSelector": friendly}]);
    let policy = guard_xa(world, peers);
    let (z, friend) = (world.namespace("z").clone(), Some(lab.namespace.as_str()));
    for value in [friend, None] {
        world.pod("za").label("friend-of", value);
        access(world, world.client("za"), db, value.is_some());
    }
    for value in [friend, None, friend] {
        z.label("friend-of", value);
        access(world, world.client("za"), db, value.is_some());
    }

    let ip = world.leave("za").ip();
    z.delete();
    z.await_gone();
    // Neutron chooses the next subnet, and need not choose the same, so the rules are checked as well.
    let stem = &ip[..=ip.rfind('.').unwrap()];
    such_that(json!(policy.rules()).to_string(), |rules| !rules.contains(stem))
        .expect("no rule for the old subnet");
    let heir = Client::inside(&pod_spec(&lab.add_namespace(&[]), "za").create());
    heir.reaches(world.ip("xb"), 7001, &["xb:7001"]);
    heir.is_shut_out(world.ip("xa"), 7001).unwrap();
    heir.is_shut_out(&db.ip, 80).unwrap();
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn policies_hold_by_cluster_ip_by_floating_ip_and_in_hairpin() {
        let lab = Lab::shared();
        let mut world = World::of(&lab, &["xa", "ya", "za", "xb"]);
        let y = json!({"namespaceSelector": world.namespaces(&["y"])});
        guard_xa(&world, json!([{"podSelector": pods("a")}, y]));
        limit_ya(&world, to_xa(&world));
        let db = lab.service("db").with("selector", json!({"pod": "a"})).public().create();
        let other = lab.service("other").with("selector", json!({"pod": "b"})).create();
        let floating = db.await_published();
        let (ya, za, outside) = (world.client("ya"), world.client("za"), Client::outside());

        // With Services that came after the policies.
        world.shows("the policies of both ends", |from, to, port| {
            if from == "ya" { to == "xa" && port == TCP_1 } else { to != "xa" }
        });
        za.reaches(&other.ip, 80, &["xb:7001"]);
        ya.is_shut_out(&other.ip, 80).unwrap();
        for ip in [&db.ip, &floating] {
            ya.reaches(ip, 80, &["xa:7001"]);
            za.is_shut_out(ip, 80).unwrap();
        }
        outside.is_shut_out(&floating, 80).unwrap();
        let vm = Client::vm(&lab);
        vm.reaches(&other.ip, 80, &["xb:7001"]);
        vm.is_shut_out(&db.ip, 80).unwrap();

        // With the policy first and with the Service first.
        world.client("xa").reaches(&db.ip, 80, &["xa:7001"]);
        let own = world
            .namespace("x")
            .enforce("own", ingress(pods("b"), json!([{"from": [{"podSelector": pods("b")}]}])));
        za.await_shut_out(&other.ip, 80);
        world.client("xb").reaches(&other.ip, 80, &["xb:7001"]);
        own.remove();

        guard_xa(&world, json!([y, host(&env("CONTROL")), host(&vm.address())]));
        vm.reaches(&db.ip, 80, &["xa:7001"]);
        outside.reaches(&floating, 80, &["xa:7001"]);

        limit_ya(&world, json!({"to": [{"namespaceSelector": all()}]}));
        world.shows(
            "all pods, and nothing outside",
            |from, to, _| if from == "ya" { to != OUTSIDE } else { to != "xa" },
        );
        ya.reaches(&db.ip, 80, &["xa:7001"]);
        ya.reaches(&other.ip, 80, &["xb:7001"]);

        other.change(json!({"selector": {"pod": null, "selected": "true"}}));
        let limit = limit_ya(&world, to_xa(&world));
        limit.event("KuryrServicePartlyAllowed");
        eventually("only the load balancer that has no forbidden backend is open", || {
            such_that([&db, &other].map(|it| limit.rules_naming(&it.ip).len()), |rules| *rules == [1, 0])
        });
        ya.await_shut_out(world.ip("xb"), 7001);
        let mut outcomes = BTreeSet::new();
        eventually("calls reach the allowed backend, and those that are sent to the other fail", || {
            outcomes.insert(ya.fetch(&other.ip, 80).ok());
            check(outcomes == [None, Some("xa:7001".to_owned())].into(), &outcomes)
        });

        access_follows_labels(&lab, &mut world, &db);
    }
}
