//! The parts of a NetworkPolicy's spec.

use serde_json::{Value, json};

/// Selects the pods whose names end in the letter.
pub fn pods(letter: &str) -> Value {
    json!({"matchLabels": {"pod": letter}})
}

pub fn all() -> Value {
    json!({})
}

pub fn expression(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
}

/// A peer of one address.
pub fn host(ip: &str) -> Value {
    json!({"ipBlock": {"cidr": format!("{ip}/{}", if ip.contains(':') { 128 } else { 32 })}})
}

pub fn ingress(selector: Value, rules: Value) -> Value {
    json!({"podSelector": selector, "policyTypes": ["Ingress"], "ingress": rules})
}

pub fn egress(selector: Value, rules: Value) -> Value {
    json!({"podSelector": selector, "policyTypes": ["Egress"], "egress": rules})
}
