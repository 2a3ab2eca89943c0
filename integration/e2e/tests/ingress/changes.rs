//! A router that is changed while it serves, damaged, and lost.

use kuryr_integration::{
    Json, Lab,
    kube::{self, KURYR},
    node::{NODE1, NODE2},
    octavia, service,
    wait::{eventually, such_that},
    workload::LB,
};
use serde_json::json;

use crate::world::{self, Routing, backend, rule, to};

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn rules_members_and_claims_follow_the_cluster_and_a_bad_rule_affects_no_other() {
        let lab = Lab::exclusive();
        let (home, other) = (lab.home(), lab.add_namespace(&[]));
        let (a, _) = (backend(&lab, &home, "a", NODE1), backend(&lab, &home, "b", NODE2));
        backend(&lab, &other, "rival", NODE2);
        world::defer_removal(&lab);
        let shop = Routing::ingress(&home, "shop", json!({"rules": [rule("shop.test", &["Prefix /a a"])]}));
        let visitor = shop.await_address();
        visitor.awaits(&[("shop.test/a/b", "a"), ("shop.test/", "503")], None);

        let rival =
            Routing::ingress(&other, "rival", json!({"rules": [rule("shop.test", &["Prefix /a/b rival"])]}));
        rival.warns("HostAlreadyClaimed", "shop.test");
        // Another namespace's default backend gets nothing of a host that is taken.
        Routing::ingress(&other, "rest", json!({"defaultBackend": to("rival")})).await_address();
        visitor.awaits(&[("any.test/", "rival"), ("shop.test/a/b", "a"), ("shop.test/", "503")], None);
        assert_eq!(rival.address(), None);

        let paths =
            ["Prefix /a a", "Prefix /a/b b", "ImplementationSpecific /bad?rule b", "Exact /lost absent"];
        shop.change(json!({"rules": [rule("shop.test", &paths)]}));
        shop.warns("KuryrInvalidRule", "/bad?rule");
        shop.warns("KuryrBackendProblem", "absent does not exist");
        visitor.awaits(&[("shop.test/a/b", "b"), ("shop.test/a/c", "a"), ("shop.test/lost", "503")], None);

        let is_reserved = |wanted: bool| {
            let socket = json!(format!("{}:7001", a.ip()));
            eventually("the record follows the member", || {
                such_that(world::record(), |it| {
                    it["backends"][&home.name].items().contains(&socket) == wanted
                })
            });
        };
        a.label("app", None);
        visitor.awaits(&[("shop.test/a", "503")], None);
        is_reserved(false);
        a.label("app", Some("a"));
        visitor.awaits(&[("shop.test/a", "a")], None);
        is_reserved(true);

        shop.change(json!({"ingressClassName": "other"}));
        rival.await_address();
        visitor.awaits(&[("shop.test/a/b", "rival"), ("shop.test/a", "rival")], None);
        assert_eq!(shop.address(), None);
        world::assert_second_reconcile_writes_nothing(&lab);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_restart_writes_nothing_damage_is_repaired_and_a_rebuild_keeps_the_address() {
        let lab = Lab::exclusive();
        let home = lab.home();
        backend(&lab, &home, "a", NODE1).ip();
        backend(&lab, &home, "b", NODE2).ip();
        world::defer_removal(&lab);
        let visitor = Routing::ingress(
            &home,
            "shop",
            json!({"rules": [rule("shop.test", &["Prefix / a", "Prefix /b b"])]}),
        )
        .await_address();
        let answers = [("shop.test/", "a"), ("shop.test/b", "b")];
        visitor.awaits(&answers, None);
        world::assert_second_reconcile_writes_nothing(&lab);

        let (record, writes, stopped) = (world::record(), lab.octavia().record_writes(), LB.stop(&lab));
        kube::delete(&format!("{KURYR}/kuryrrouters/kuryr"));
        stopped.start();
        service::sweep_until("the record is back", || such_that(world::record(), |now| *now == record));
        assert!(writes().is_empty(), "{:?}", writes());

        let router = record["loadBalancerId"].text();
        let listener =
            octavia::get("listener", octavia::get("loadbalancer", router)["listeners"][0]["id"].text());
        for policy in listener["l7policies"].items() {
            octavia::delete(&format!("l7policies/{}", policy["id"].text()));
        }
        service::sweep_until("the policies are back", || {
            let policies = octavia::get("listener", listener["id"].text())["l7policies"].take();
            such_that(policies, |now| {
                now.items().iter().all(|it| !listener["l7policies"].items().contains(it))
            })?;
            visitor.gets(&answers, None)
        });
        world::assert_second_reconcile_writes_nothing(&lab);

        // The lab has no health manager to say that it serves.
        octavia::set("load_balancer", router, "provisioning_status = 'ERROR', operating_status = 'ONLINE'");
        let writes = lab.octavia().record_writes();
        (0..2).for_each(|_| service::sweep().unwrap());
        assert!(writes().is_empty(), "{:?}", writes());
        assert_eq!(world::own_routers()[0]["id"], router);
        visitor.awaits(&answers, None);

        octavia::ruin("load_balancer", router);
        service::sweep_until("the router is a new one", || {
            such_that(world::own_routers(), |all| all.len() == 1 && all[0]["id"] != router)
        });
        visitor.awaits(&answers, None);
    }
}
