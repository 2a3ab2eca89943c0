//! The router under NetworkPolicy.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    node::{NODE1, NODE2},
    pod::HTTP_PORT,
    wait::{check, eventually},
};
use serde_json::json;

use crate::world::{self, Routing, backend, rule};

/// The network namespace of the one amphora.
fn amphora() -> Client {
    let spaces = NODE1.cmd("ip netns list").run();
    let name = spaces.split_whitespace().find(|name| name.starts_with("amphora-")).expect("an amphora");
    Client::in_namespace(NODE1, name)
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_router_reaches_just_the_backends_whose_policies_admit_it() {
        let lab = Lab::with_settings(&["kubernetes.pod_security_groups_driver=policy"]);
        let home = lab.home();
        home.enforce("deny", json!({"podSelector": {}, "policyTypes": ["Ingress"]}));
        let routers =
            json!({"namespaceSelector": {"matchLabels": {"policy-group.network.openshift.io/ingress": ""}}});
        let all_but_closed =
            json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["closed"]}]});
        let admit =
            home.enforce("admit", json!({"podSelector": all_but_closed, "ingress": [{"from": [routers]}]}));
        let [open, closed, unrouted] =
            ["open", "closed", "unrouted"].map(|name| backend(&lab, &home, name, NODE2));
        world::defer_removal(&lab);
        let rules = [rule("open.test", &["Prefix / open"]), rule("closed.test", &["Prefix / closed"])];
        let visitor = Routing::ingress(&home, "both", json!({"rules": rules})).await_address();

        visitor.awaits(&[("open.test/", "open")], None);
        assert!(closed.event("KuryrRouterNotAdmitted")["message"].text().contains("7001"));
        visitor.gets(&[("closed.test/", "closed")], None).unwrap_err();
        let amphora = amphora();
        amphora.fetch(&open.ip(), 7001).unwrap();
        for (pod, port) in [(&open, HTTP_PORT), (&closed, 7001), (&unrouted, 7001)] {
            Client::on(NODE2).fetch(&pod.ip(), port).expect("its own node reaches it");
            amphora.fetch(&pod.ip(), port).unwrap_err();
        }

        admit.remove();
        eventually("the router is shut out", || {
            let reply = amphora.fetch(&open.ip(), 7001);
            check(reply.is_err(), reply)
        });
        let source = format!("{}/32", world::record()["sources"][0].text());
        home.enforce(
            "by-address",
            json!({"podSelector": {}, "ingress": [{"from": [{"ipBlock": {"cidr": source}}]}]}),
        );
        visitor.awaits(&[("open.test/", "open"), ("closed.test/", "closed")], None);
    }
}
