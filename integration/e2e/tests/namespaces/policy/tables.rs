//! What Kubernetes' own NetworkPolicy suite covers. Most cases edit one policy that selects one pod, which takes the
//! fewest calls to Neutron.

use kuryr_integration::{
    Lab, env,
    packets::Port,
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

use super::{
    specs::{all, egress, expression, host, ingress, pods},
    world::{OUTSIDE, TCP_1, TCP_2, UDP_1, World},
};

/// `xa` has these ingress rules, and admits just `admits(from, port)`.
#[track_caller]
fn inbound(world: &World, what: &str, rules: Value, admits: impl Fn(&str, Port) -> bool + Sync) {
    world.case(what, ingress(pods("a"), rules), |from, to, port| to != "xa" || admits(from, port));
}

/// `xa` has these egress rules, and reaches just `reaches(to, port)`.
#[track_caller]
fn outbound(world: &World, what: &str, rules: Value, reaches: impl Fn(&str, Port) -> bool + Sync) {
    world.case(what, egress(pods("a"), rules), |from, to, port| from != "xa" || reaches(to, port));
}

/// Holds for any subnets and families, and leaves no policy.
pub fn sample(world: &World) {
    world.is_open();
    world.case("ingress denied by default", json!({"podSelector": {}}), |_, to, _| !to.starts_with('x'));

    let rules = json!([{"from": [{"podSelector": pods("b")}]}]);
    inbound(world, "a pod selector, which stays in its namespace", rules, |from, _| from == "xb");

    let peer = json!({"namespaceSelector": world.namespaces(&["y", "z"]), "podSelector": pods("b")});
    let rules = json!([{"from": [peer], "ports": [{"port": 7001}]}]);
    inbound(world, "both selectors, and a port that is TCP by default", rules, |from, port| {
        matches!(from, "yb" | "zb") && port == TCP_1
    });

    let blocks: Vec<_> = world.member("ya").ips.iter().map(|ip| host(ip)).collect();
    let rules = json!([
        {"from": blocks, "ports": [{"protocol": "UDP", "port": 7001}]},
        {"from": [{"podSelector": pods("b")}], "ports": [{"protocol": "UDP", "port": "echo"}]},
    ]);
    inbound(world, "an ipBlock of a pod, and a port of UDP by number and by name", rules, |from, port| {
        matches!(from, "ya" | "xb") && port == UDP_1
    });

    let rules =
        json!([{"to": [{"namespaceSelector": world.namespaces(&["z"])}], "ports": [{"port": "web"}]}]);
    let second = world.namespace("x").enforce("second", egress(pods("a"), rules));
    let rules = json!([{"from": [{"namespaceSelector": world.namespaces(&["y"])}]}]);
    let first = world.case("a policy for each direction", ingress(pods("a"), rules), |from, to, port| {
        (to != "xa" || from.starts_with('y'))
            && (from != "xa" || [("za", TCP_1), ("zb", TCP_2)].contains(&(to, port)))
    });

    first.remove();
    second.remove();
    world.is_open();
}

fn directions(world: &World) {
    let x = world.namespace("x");
    outbound(world, "egress denied", json!([]), |_, _| false);
    let mut spec = ingress(pods("a"), json!([]));
    spec["egress"] = json!([{"ports": [{"port": 7001}]}]);
    world.case("that rules outside policyTypes do not count", spec, |_, to, _| to != "xa");

    let second = x.enforce("second", ingress(pods("a"), json!([{"ports": [{"port": 9}]}, {}])));
    world.shows("that an empty rule admits all, beside a policy that admits none", |_, _, _| true);
    x.enforce("second", ingress(pods("a"), json!([{"ports": [{"port": 7002}]}])));
    inbound(world, "stacked policies", json!([{"ports": [{"port": 7001}]}]), |_, port| port != UDP_1);

    let spec = json!({"podSelector": pods("a"), "policyTypes": ["Ingress", "Egress"], "egress": [{}]});
    world.case("that open egress opens no ingress", spec, |_, to, port| to != "xa" || port == TCP_2);

    x.enforce("second", ingress(pods("b"), json!([{"ports": [{"port": 7001}, {"port": 7002}]}])));
    let rules = json!([{"ports": [{"port": 7001}, {"protocol": "UDP"}]}]);
    world.case("that both ends must agree", egress(pods("a"), rules), |from, to, port| {
        (from != "xa" || port == TCP_1 || port == UDP_1) && (to != "xb" || port != UDP_1)
    });
    second.remove();
}

fn egress_peers(world: &World) {
    let rules = json!([{"to": [{"podSelector": pods("b")}, host(&env("CONTROL"))]}]);
    outbound(world, "egress to a pod and an ipBlock", rules, |to, _| to == "xb" || to == OUTSIDE);

    let peer = json!({"namespaceSelector": world.namespaces(&["y"]), "podSelector": pods("a")});
    let rules = json!([{"to": [peer], "ports": [{"port": 7002}]}]);
    outbound(world, "egress by both selectors", rules, |to, port| to == "ya" && port == TCP_2);

    let rules = json!([{"to": [host(world.ip("yb")), {"podSelector": {}}], "ports": [{"port": "web"}]}]);
    outbound(world, "a named port in an ipBlock and in the own namespace", rules, |to, port| {
        matches!(to, "xb" | "yb") && port == TCP_2
    });
}

fn ingress_peers(world: &World) {
    let peers = json!([{"namespaceSelector": world.namespaces(&["y"])}, {"podSelector": pods("b")}]);
    inbound(world, "either of two peers", json!([{"from": peers}]), |from, _| {
        matches!(from, "xb" | "ya" | "yb")
    });

    let mut others = expression(&world.namespace("x").name, "NotIn", &["y"]);
    let ours = json!({"key": world.namespace("x").name, "operator": "Exists"});
    others["matchExpressions"].as_array_mut().unwrap().push(ours);
    let peer = json!({"namespaceSelector": others, "podSelector": expression("absent", "DoesNotExist", &[])});
    inbound(world, "match expressions", json!([{"from": [peer]}]), |from, _| !from.starts_with('y'));

    let by_name = json!({"matchLabels": {"kubernetes.io/metadata.name": world.namespace("z").name}});
    let rules = json!([
        {"from": [{"namespaceSelector": by_name}], "ports": [{"port": 7001}]},
        {"from": [{"podSelector": {}}], "ports": [{"port": 7002}]},
    ]);
    inbound(world, "that each rule has its own ports", rules, |from, port| {
        from.starts_with('z') && port == TCP_1 || from == "xb" && port == TCP_2
    });

    let except = ["y", "z"].map(|letter| world.namespace(letter).first_network().status("subnetCIDR"));
    let block = json!({"ipBlock": {"cidr": "10.128.0.0/14", "except": except}});
    inbound(world, "an ipBlock with two exceptions", json!([{"from": [block]}]), |from, _| from == "xb");
    let rules = json!([{"from": [block, host(world.ip("ya"))]}]);
    inbound(world, "that another peer admits an exception", rules, |from, _| matches!(from, "xb" | "ya"));
}

fn ports(world: &World) {
    let only = |port: Value| json!([{"ports": [port]}]);
    inbound(world, "the end of a range", only(json!({"port": 6990, "endPort": 7001})), |_, port| {
        port == TCP_1
    });
    inbound(world, "a protocol with no port", only(json!({"protocol": "TCP"})), |_, port| port != UDP_1);

    // The lab's kernel has no SCTP sockets.
    let spec = ingress(pods("a"), only(json!({"protocol": "SCTP", "port": 7001})));
    let policy = world.case("that SCTP opens neither TCP nor UDP", spec, |_, to, _| to != "xa");
    let is_sctp = |rule: &Value| {
        (rule["protocol"] == "sctp" || rule["protocol"] == "132")
            && rule["direction"] == "ingress"
            && rule["port_range_min"] == 7001
    };
    eventually("a rule admits SCTP", || such_that(policy.rules(), |rules| rules.iter().any(is_sctp)));

    let rules =
        json!([{"ports": [{"port": "echo"}, {"port": "echo", "protocol": "UDP"}, {"port": "absent"}]}]);
    inbound(world, "that a name counts only with its protocol", rules, |_, port| port == UDP_1);
}

fn selected_pods(world: &World) {
    // A Deployment's own label, and an empty value, are labels like any other.
    let key = "pod-template-hash";
    world.pod("xa").label(key, Some(""));
    let spec = ingress(json!({"matchLabels": {key: ""}}), json!([]));
    world.case("a label with an empty value", spec, |_, to, _| to != "xa");
    world.pod("xa").label(key, None);
    world.pod("xb").label(key, Some(""));
    world.shows("that isolation follows the label", |_, to, _| to != "xb");

    let spec = json!({"podSelector": all(), "policyTypes": ["Ingress", "Egress"]});
    world.case("a namespace closed both ways", spec, |from, to, _| {
        !from.starts_with('x') && !to.starts_with('x')
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_sample_of_the_cases_holds() {
    let lab = Lab::shared();
    sample(&World::whole(&lab));
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_other_cases_and_np_02_hold() {
        let lab = Lab::shared();
        let world = World::whole(&lab);
        directions(&world);
        egress_peers(&world);
        ingress_peers(&world);
        ports(&world);
        selected_pods(&world);
    }
}
