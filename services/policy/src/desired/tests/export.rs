//! Writes seeded worlds as manifests, with our verdicts, for `integration/crosscheck` to put to an outside analyzer.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use kuryr_proto::{
    NetworkPolicy, Pod, Selector,
    network_policy::{Peer, Ports, Rules},
    selector::Term,
};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::TestRunner,
};
use serde_json::{Value, json};

use super::{PORTS, PROTOCOLS, World, worlds};
use crate::{
    explain::{Connection, End},
    model::rule::Direction,
};

const POD_BLOCK: &str = "172.16.0.0/24";
/// On both sides of the worlds' blocks and exceptions.
const OUTSIDE: [&str; 5] = ["10.0.0.1", "10.0.0.3", "10.0.0.5", "10.0.0.7", "10.0.0.8"];

/// Leaves out IPv6, and what the analyzer gets wrong. It also refuses rules for a direction that is not in
/// `policyTypes`, which our types cannot hold.
fn restrict(world: &mut World) {
    let directions = world.policies.iter_mut().flat_map(|it| it.ingress.iter_mut().chain(&mut it.egress));
    for rule in directions.flat_map(|all| &mut all.rules) {
        rule.peers.retain(|peer| !peer.cidr.contains(':'));
        for peer in &mut rule.peers {
            // To the analyzer, no block holds a pod.
            if peer.cidr == "0.0.0.0/0" {
                peer.except.push(POD_BLOCK.into());
            }
            // It limits a pod selector's Exists and DoesNotExist to the policy's namespace.
            if peer.namespaces.is_some() {
                let terms = peer.pods.iter_mut().flat_map(|selector| &mut selector.terms);
                terms.filter(|term| term.values.is_empty()).for_each(|term| term.values.push("1".into()));
            }
        }
    }
}

/// The analyzer refuses a value of digits, even in quotes, and takes a namespace's missing label for an empty one.
fn label_value(value: &str) -> String {
    format!("v{value}")
}

fn labels(labels: &BTreeMap<String, String>) -> Value {
    labels.iter().map(|(key, value)| (key, label_value(value))).collect()
}

fn selector(selector: &Selector) -> Value {
    let expression = |Term { key, values, negated }: &Term| {
        let values = Vec::from_iter(values.iter().map(|value| label_value(value)));
        match (values.is_empty(), negated) {
            (true, false) => json!({"key": key, "operator": "Exists"}),
            (true, true) => json!({"key": key, "operator": "DoesNotExist"}),
            (false, false) => json!({"key": key, "operator": "In", "values": values}),
            (false, true) => json!({"key": key, "operator": "NotIn", "values": values}),
        }
    };
    json!({"matchExpressions": Value::from_iter(selector.terms.iter().map(expression))})
}

fn peer(peer: &Peer) -> Value {
    if !peer.cidr.is_empty() {
        return json!({"ipBlock": {"cidr": peer.cidr, "except": peer.except}});
    }
    let selectors = [("podSelector", &peer.pods), ("namespaceSelector", &peer.namespaces)];
    selectors.into_iter().filter_map(|(field, it)| Some((field, selector(it.as_ref()?)))).collect()
}

fn ports(Ports { protocol, name, first, last }: &Ports) -> Value {
    match (name.as_str(), first) {
        ("", 0) => json!({"protocol": protocol}),
        ("", _) => json!({"protocol": protocol, "port": first, "endPort": last}),
        _ => json!({"protocol": protocol, "port": name}),
    }
}

fn rules(all: &Rules, peers_field: &str) -> Value {
    Value::from_iter(all.rules.iter().map(|rule| {
        json!({
            peers_field: Value::from_iter(rule.peers.iter().map(peer)),
            "ports": Value::from_iter(rule.ports.iter().map(ports)),
        })
    }))
}

fn policy(policy: &NetworkPolicy) -> Value {
    let (mut spec, mut types) = (json!({"podSelector": policy.pods.as_ref().map(selector)}), Vec::new());
    for (kind, peers_field, all) in [("Ingress", "from", &policy.ingress), ("Egress", "to", &policy.egress)] {
        if let Some(all) = all {
            spec[kind.to_lowercase()] = rules(all, peers_field);
            types.push(kind);
        }
    }
    spec["policyTypes"] = json!(types);
    let metadata = json!({"namespace": policy.namespace, "name": policy.name});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
}

fn pod(pod: &Pod) -> Value {
    let ports = pod.named_ports.iter();
    let ports = ports.map(|it| json!({"name": it.name, "protocol": it.protocol, "containerPort": it.port}));
    let metadata = json!({"namespace": pod.namespace, "name": pod.name, "labels": labels(&pod.labels)});
    let spec = json!({"containers": [{"name": "main", "image": "none", "ports": Value::from_iter(ports)}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

fn manifests(world: &World) -> String {
    let namespaces = world.namespaces.iter().map(|it| {
        let metadata = json!({"name": it.name, "labels": labels(&it.labels)});
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    });
    let objects = namespaces.chain(world.pods.iter().map(pod)).chain(world.policies.iter().map(policy));
    Vec::from_iter(objects.map(|object| format!("{object:#}\n"))).join("---\n")
}

/// A line for each connection: source, destination, protocol, port and verdict.
fn verdicts(world: &World) -> String {
    let index = world.index(Vec::new());
    let pods = world.pods.iter().map(|pod| {
        let address = format!("172.16.0.{}", pod.uid).parse().unwrap();
        (format!("{}/{}", pod.namespace, pod.name), End { address, pod: Some(pod) })
    });
    let outside = OUTSIDE.map(|text| (text.to_owned(), End { address: text.parse().unwrap(), pod: None }));
    let ends = Vec::from_iter(pods.chain(outside));
    let mut lines = Vec::new();
    for ((from, source), (to, destination)) in ends.iter().flat_map(|a| ends.iter().map(move |b| (a, b))) {
        if from == to || source.pod.or(destination.pod).is_none() {
            continue;
        }
        for (protocol, port) in PROTOCOLS.into_iter().flat_map(|it| PORTS.map(|port| (it, port))) {
            let connection = Connection { source: *source, destination: *destination, protocol, port };
            let allows = |direction| connection.judge(&index, direction).is_allowed();
            let is_allowed = allows(Direction::Egress) && allows(Direction::Ingress);
            let verdict = if is_allowed { "allowed" } else { "denied" };
            lines.push(format!("{from} {to} {protocol} {port} {verdict}\n"));
        }
    }
    lines.concat()
}

#[test]
#[ignore = "integration/crosscheck runs it"]
fn writes_worlds_with_their_verdicts() {
    let folder = PathBuf::from(env::var("CROSSCHECK_FOLDER").expect("CROSSCHECK_FOLDER"));
    let count: usize = env::var("CROSSCHECK_WORLDS").expect("CROSSCHECK_WORLDS").parse().unwrap();
    let mut runner = TestRunner::deterministic();
    let worlds = worlds().prop_filter("a policy", |world| !world.policies.is_empty());
    for number in 0..count {
        let mut world = worlds.new_tree(&mut runner).unwrap().current();
        restrict(&mut world);
        fs::write(folder.join(format!("{number:04}.yaml")), manifests(&world)).unwrap();
        fs::write(folder.join(format!("{number:04}.verdicts")), verdicts(&world)).unwrap();
    }
}
