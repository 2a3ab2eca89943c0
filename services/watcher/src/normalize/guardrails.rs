//! ClusterNetworkPolicies. What cannot be read or enforced is closed here, as their API asks.

use kuryr_proto::{
    self as proto, Selector,
    cluster_network_policy::{Action, Condition, Pods, Rule},
    network_policy::Ports,
    object::Body,
};
use kuryr_records::{guardrails, prefixes};
use serde_json::Value;

use super::{Object, Watched, policies::checked_selector};

/// `Object<Value, Value>` is another kind already.
#[derive(Clone, Default, serde::Deserialize)]
pub struct Spec(Value);

pub type ClusterNetworkPolicy = Object<Spec, Value>;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

impl Watched for ClusterNetworkPolicy {
    const VERSION: &str = guardrails::VERSION;
    const IS_OPTIONAL: bool = true;

    fn normalize(self) -> Body {
        let Self { metadata, spec: Spec(spec), status } = self;
        let (subject, mut problems) = (pods(&spec["subject"]), Vec::new());
        problems
            .extend(subject.is_none().then(|| "its subject cannot be read, so it selects no pod".to_owned()));
        let [ingress, egress] = [("ingress", "from"), ("egress", "to")].map(|(direction, peers)| {
            let read = |(number, written): (usize, &Value)| {
                let (rule, problem) = rule(written, peers);
                problems.extend(problem.map(|it| format!("{direction} rule {number} {it}")));
                rule
            };
            (1..).zip(items(&spec[direction])).map(read).collect()
        });
        let condition = items(&status["conditions"]).find(|it| it["type"] == guardrails::CONDITION);
        Body::ClusterNetworkPolicy(proto::ClusterNetworkPolicy {
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            is_baseline: spec["tier"] == "Baseline",
            priority: spec["priority"].as_i64().unwrap_or_default(),
            condition: condition.map(|it| Condition {
                holds: it["status"] == "True",
                reason: text(&it["reason"]),
                message: text(&it["message"]),
                generation: it["observedGeneration"].as_i64().unwrap_or_default(),
            }),
            subject,
            ingress,
            egress,
            problems,
        })
    }
}

fn pods(written: &Value) -> Option<Pods> {
    let part = |name| written["pods"].get(name).map_or(Some(Selector::default()), checked_selector);
    let (namespaces, pods) = match (written.get("namespaces"), written.get("pods")) {
        (Some(namespaces), None) => (checked_selector(namespaces)?, Selector::default()),
        (None, Some(_)) => (part("namespaceSelector")?, part("podSelector")?),
        _ => return None,
    };
    Some(Pods { namespaces: Some(namespaces), pods: Some(pods) })
}

fn ports(written: &Value) -> Option<Ports> {
    if let Some(name) = written["destinationNamedPort"].as_str().filter(|it| !it.is_empty()) {
        return Some(Ports { name: name.to_owned(), ..Ports::default() });
    }
    let protocol = ["tcp", "udp", "sctp"].into_iter().find(|it| written.get(it).is_some())?;
    let number = |value: &Value| value.as_u64().filter(|it| (1..=65_535).contains(it)).map(|it| it as u32);
    let (first, last) = match written[protocol].get("destinationPort") {
        None => (1, 65_535),
        Some(port) if port.get("range").is_some() => {
            (number(&port["range"]["start"])?, number(&port["range"]["end"])?)
        }
        Some(port) => (number(&port["number"])?, number(&port["number"])?),
    };
    Some(Ports { protocol: protocol.to_uppercase(), name: String::new(), first, last })
}

/// With what is wrong with it, if anything.
fn rule(written: &Value, peers: &str) -> (Rule, Option<&'static str>) {
    let action = Action::from_str_name(&format!("ACTION_{}", text(&written["action"]).to_uppercase()));
    let bare =
        Rule { name: text(&written["name"]), action: action.unwrap_or_default().into(), ..Rule::default() };
    let (accepts, mut problem) = (action == Some(Action::Accept), None);
    let mut read = || {
        let mut rule =
            Rule { ports: items(&written["protocols"]).map(ports).collect::<Option<_>>()?, ..bare.clone() };
        for peer in items(&written[peers]) {
            if let Some(nodes) = peer.get("nodes") {
                rule.nodes.push(checked_selector(nodes)?);
            } else if let Some(networks) = peer.get("networks") {
                let network = |it: &Value| Some(prefixes::parse(it.as_str()?)?.to_string());
                rule.networks.extend(items(networks).map(network).collect::<Option<Vec<_>>>()?);
            } else if peer.get("domainNames").is_some() && accepts {
                problem =
                    Some("has domainNames, which security groups cannot match, so it accepts none of them");
            } else {
                rule.pods.push(pods(peer)?);
            }
        }
        action.map(|_| rule)
    };
    match read() {
        Some(rule) => (rule, problem),
        None if accepts => {
            (bare, Some("has a peer or a port that Kuryr cannot match, so it accepts nothing"))
        }
        None => {
            let networks = prefixes::everyone().iter().map(ToString::to_string).collect();
            let closed = Rule { action: Action::Deny.into(), networks, ..bare };
            (closed, Some("has a peer or a port that Kuryr cannot match, so it denies everything"))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_cannot_be_matched_accepts_nothing_and_denies_everything() {
        let read = |action: &str, peer: Value| {
            let (rule, problem) =
                rule(&json!({"action": action, "to": [{"networks": ["10.0.0.1/8"]}, peer]}), "to");
            (rule.action(), rule.networks.join(" "), problem.is_some())
        };
        let mistyped = json!({"namespaces": {"matchExpressions": [{"key": "a", "operator": "In"}]}});
        for peer in [json!({}), mistyped, json!({"networks": ["10.0.0"]})] {
            assert_eq!(read("Accept", peer.clone()), (Action::Accept, String::new(), true));
            assert_eq!(read("Pass", peer), (Action::Deny, "0.0.0.0/0 ::/0".into(), true));
        }
        let names = json!({"domainNames": ["example.org"]});
        assert_eq!(read("Accept", names.clone()), (Action::Accept, "10.0.0.0/8".into(), true));
        assert_eq!(read("Deny", names), (Action::Deny, "0.0.0.0/0 ::/0".into(), true));
        assert_eq!(read("Pass", json!({"namespaces": {}})), (Action::Pass, "10.0.0.0/8".into(), false));
    }
}
