//! TLS through Barbican, and without it.

use kuryr_integration::{
    Lab,
    command::{cmd, kubectl},
    node::NODE1,
    wait::{such_that, within},
    workload::LB,
};
use serde_json::{Value, json};

use crate::world::{self, Certificate, PATIENCE, Routing, backend, rule};

const PROBLEM: &str = "KuryrCertificateProblem";

fn tls(host: &str) -> Value {
    json!([{"hosts": [host], "secretName": host}])
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn each_host_shows_its_own_certificate_through_rotation_and_none_falls_back_to_http() {
        let lab = Lab::exclusive();
        let home = lab.home();
        backend(&lab, &home, "a", NODE1);
        world::defer_removal(&lab);
        let [one, two] = ["one.test", "two.test"]
            .map(|host| Routing::ingress(&home, host, json!({"rules": [rule(host, &["Prefix / a"])]})));
        let visitor = one.await_address();
        visitor.awaits(&[("one.test/", "a"), ("two.test/", "a")], None);

        // Between them, the keys have all three formats.
        let (first, second) = (
            Certificate::issue("one.test", "genrsa -traditional 2048"),
            Certificate::issue("two.test", "ecparam -genkey -name secp384r1"),
        );
        for (ingress, host, certificate) in [(&one, "one.test", &first), (&two, "two.test", &second)] {
            certificate.store(&home, host);
            ingress.change(json!({"tls": tls(host)}));
        }
        visitor.awaits(&[("one.test/", "a")], Some(&first));
        visitor.awaits(&[("two.test/", "a")], Some(&second));
        visitor
            .awaits(&[("one.test/", "308 https://one.test/"), ("two.test/", "308 https://two.test/")], None);

        world::set_secret(&home, "one.test", &first.pem("crt"), &second.pem("key"));
        one.warns(PROBLEM, "the key is not that of the first certificate");
        visitor.gets(&[("one.test/", "a")], Some(&first)).unwrap();
        let renewed = Certificate::ecdsa("one.test");
        renewed.store(&home, "one.test");
        visitor.awaits(&[("one.test/", "a")], Some(&renewed));
        visitor.gets(&[("two.test/", "a")], Some(&second)).unwrap();
        within(PATIENCE, "the old certificate has left Barbican", || {
            such_that(world::barbican_secrets(), |all| all.len() == 2)
        });
        world::assert_second_reconcile_writes_nothing(&lab);

        kubectl("delete secret one.test -n").arg(&home.name).run();
        one.warns(PROBLEM, "does not exist");
        visitor.awaits(&[("one.test/", "503")], None);
        visitor.gets(&[("one.test/", "a")], Some(&renewed)).unwrap_err();
        visitor.gets(&[("two.test/", "a")], Some(&second)).unwrap();

        two.change(json!({"tls": null}));
        visitor.awaits(&[("two.test/", "a")], None);
        within(PATIENCE, "Barbican is empty", || such_that(world::barbican_secrets(), Vec::is_empty));
        let log = kubectl("logs -n kube-system --selector app.kubernetes.io/name=kuryr --tail -1").run();
        assert!(log.contains("router") && !log.contains("PRIVATE KEY"));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn without_barbican_an_event_says_so_and_the_host_is_not_served_in_the_clear() {
        // A token carries the catalog, so lb needs a new one.
        let offer_barbican = |state: &str| {
            cmd("openstack service set barbican").arg(state).run();
            LB.restart();
        };
        let lab = Lab::exclusive();
        let home = lab.home();
        backend(&lab, &home, "a", NODE1);
        world::defer_removal(&lab);
        lab.defer(move || offer_barbican("--enable"));
        offer_barbican("--disable");
        Certificate::ecdsa("safe.test").store(&home, "safe.test");
        let rules = ["safe.test", "*.test"].map(|host| rule(host, &["Prefix / a"]));
        let ingress = Routing::ingress(&home, "both", json!({"rules": rules, "tls": tls("safe.test")}));
        ingress.warns(PROBLEM, "TLS needs Barbican");
        ingress.await_address().awaits(&[("plain.test/", "a"), ("safe.test/", "503")], None);
    }
}
