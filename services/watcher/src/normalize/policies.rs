//! NetworkPolicies, identities and their records.

pub use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::{
    api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort},
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kuryr_proto::{
    self as proto, Selector,
    network_policy::{Peer, Ports, Rule, Rules},
    object::Body,
    selector::Term,
};

pub use kuryr_records::KuryrGroupSet;
use kuryr_records::{grants::GROUP_LABEL, identity, network_policy::FINALIZER};
use serde::Deserialize;
use serde_json::Value;

use super::{Object, Watched, protocol};

impl Watched for NetworkPolicy {
    fn normalize(self) -> Body {
        let (metadata, spec) = (self.metadata, self.spec.unwrap_or_default());
        // The API server has filled these in.
        let covers = |direction: &str| spec.policy_types.iter().flatten().any(|each| each == direction);
        let ingress = spec.ingress.into_iter().flatten().map(|each| rule(each.from, each.ports));
        let egress = spec.egress.into_iter().flatten().map(|each| rule(each.to, each.ports));
        let pods = spec.pod_selector.unwrap_or_default();
        Body::NetworkPolicy(proto::NetworkPolicy {
            has_finalizer: metadata.finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            match_labels: pods.match_labels.as_ref().map_or(0, |labels| labels.len() as u32),
            pods: Some(selector(pods)),
            ingress: covers("Ingress").then(|| Rules { rules: ingress.collect() }),
            egress: covers("Egress").then(|| Rules { rules: egress.collect() }),
        })
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IdentitySpec {
    pod_selector: Value,
}

pub type KuryrIdentity = Object<IdentitySpec, Value>;

impl Watched for KuryrIdentity {
    const IS_OPTIONAL: bool = true;

    fn normalize(self) -> Body {
        let Self { metadata, spec, status } = self;
        Body::KuryrIdentity(proto::KuryrIdentity {
            has_finalizer: metadata.finalizers.iter().flatten().any(|it| it == identity::FINALIZER),
            deleting: metadata.deletion_timestamp.is_some(),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            pods: checked_selector(&spec.pod_selector),
            group: status["securityGroupId"].as_str().unwrap_or_default().to_owned(),
        })
    }
}

impl Watched for KuryrGroupSet {
    fn normalize(self) -> Body {
        Body::KuryrGroupSet(self.into())
    }
}

fn rule(peers: Option<Vec<NetworkPolicyPeer>>, ports: Option<Vec<NetworkPolicyPort>>) -> Rule {
    let peers = peers.into_iter().flatten().map(|peer| {
        let block = peer.ip_block.unwrap_or_default();
        let pods = peer.pod_selector.map(selector);
        if let (Some([term]), None) = (pods.as_ref().map(|it| &it.terms[..]), &peer.namespace_selector)
            && term.key == GROUP_LABEL
            && !term.negated
            && !term.values.is_empty()
        {
            return Peer { groups: term.values.clone(), ..Peer::default() };
        }
        Peer {
            pods,
            groups: Vec::new(),
            namespaces: peer.namespace_selector.map(selector),
            cidr: block.cidr,
            except: block.except.unwrap_or_default(),
        }
    });
    let ports = ports.into_iter().flatten().map(|ports| {
        let (name, first) = match ports.port {
            Some(IntOrString::String(name)) => (name, 0),
            Some(IntOrString::Int(number)) => (String::new(), number.unsigned_abs()),
            None => (String::new(), 0),
        };
        let last = ports.end_port.map_or(first, i32::unsigned_abs);
        Ports { protocol: protocol(ports.protocol), name, first, last }
    });
    Rule { peers: peers.collect(), ports: ports.collect() }
}

/// The API server does not check those in custom resources.
pub(super) fn checked_selector(written: &Value) -> Option<Selector> {
    let written = LabelSelector::deserialize(written).ok()?;
    let is_valid = written.match_expressions.iter().flatten().all(|each| {
        let has_values = each.values.as_ref().is_some_and(|values| !values.is_empty());
        (if has_values { ["In", "NotIn"] } else { ["Exists", "DoesNotExist"] }).contains(&&*each.operator)
    });
    is_valid.then(|| selector(written))
}

fn selector(selector: LabelSelector) -> Selector {
    let labels = selector.match_labels.into_iter().flatten();
    let labels = labels.map(|(key, value)| Term { key, values: vec![value], negated: false });
    let expressions = selector.match_expressions.into_iter().flatten().map(|each| Term {
        key: each.key,
        values: each.values.unwrap_or_default(),
        negated: matches!(each.operator.as_str(), "NotIn" | "DoesNotExist"),
    });
    Selector { terms: labels.chain(expressions).collect() }
}
