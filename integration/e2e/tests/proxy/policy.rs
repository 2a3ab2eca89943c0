//! What a NetworkPolicy means for a connection through a Service.

use kuryr_integration::node::{NODE1, NODE2};
use serde_json::json;

use crate::world::{PORT, PROTOCOLS, Sockets, World};

#[test]
#[ignore = "needs the lab"]
fn rules_name_the_backends_port_and_the_callers_own_address_by_every_way_in() {
    let world = World::shared(false);
    let (_server, (client, _)) = (world.server("a", NODE1), world.client("client", NODE1));
    let web = world.service("web").with("type", json!("NodePort")).create();
    let leads_to = |word: &str| {
        client.await_meeting(&web.ips(), 80, &[word]);
        // Its own node too, which a pod may always call.
        client.await_meeting(&[NODE1.address.into(), NODE2.address.into()], web.node_port(0), &[word]);
    };
    let (selected, others) = (
        json!({"matchLabels": {"selected": "true"}}),
        json!({"matchExpressions": [{"key": "selected", "operator": "DoesNotExist"}]}),
    );
    leads_to("a");
    for (port, word) in [(80, "silence"), (PORT, "a")] {
        let ports = PROTOCOLS.map(|protocol| json!({"protocol": protocol.to_uppercase(), "port": port}));
        let egress = json!([{"to": [{"podSelector": selected}], "ports": ports}]);
        world
            .home()
            .enforce("out", json!({"podSelector": others, "policyTypes": ["Egress"], "egress": egress}));
        leads_to(word);
    }
    for (peer, word) in [(&selected, "silence"), (&others, "a")] {
        world
            .home()
            .enforce("in", json!({"podSelector": selected, "ingress": [{"from": [{"podSelector": peer}]}]}));
        leads_to(word);
    }
}
