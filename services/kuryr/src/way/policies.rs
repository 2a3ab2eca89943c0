//! Kubernetes' verdict on one side of a connection, and the policy that would allow it. No I/O.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use kuryr_cloud::neutron::SecurityGroup;
use kuryr_policy::{
    Direction,
    explain::{self, Connection, Objects, Place},
};
use kuryr_proto::Pod;
use serde_json::{Value, json};

use super::{ends::End, steps::Step};
use crate::snapshot::Snapshot;

/// Labels that differ between the pods of one workload, or between its rollouts.
const PASSING: [&str; 7] = [
    "pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
    "pod-name",
    "pod-index",
    "controller-uid",
    "job-completion-index",
];

pub fn stage(direction: Direction) -> &'static str {
    if direction == Direction::Egress { "egress" } else { "ingress" }
}

/// `None` if that side is no pod. `groups` are those of the other side's port, if Neutron can be asked.
pub fn judge(
    cluster: &Snapshot,
    [from, to]: [&End; 2],
    groups: Option<Vec<SecurityGroup>>,
    direction: Direction,
    protocol: &str,
    port: u32,
) -> Option<Step> {
    let end = |it: &End| explain::End {
        address: it.address,
        pod: it.pod.as_ref().and_then(|name| cluster.pods.get(name)),
    };
    let connection = Connection { source: end(from), destination: end(to), protocol, port };
    let (stage, pod) = (stage(direction), connection.ends(direction).0.pod?);
    let (other, is_unasked) = (if direction == Direction::Egress { to } else { from }, groups.is_none());
    let places =
        &[(other.address, Place { node: other.node.clone(), groups: groups.unwrap_or_default() })].into();
    let Snapshot { policies, namespaces, cluster_policies, nodes, .. } = cluster;
    let verdict =
        connection.judge(Objects { policies, namespaces, cluster_policies, nodes, places }, direction);
    if let Some((policy, at, accepts)) = verdict.ruled_by {
        let rule = format!("rule {} of the ClusterNetworkPolicy {}", at + 1, policy.name);
        let denied = format!("denied by {rule}");
        return Some(match (accepts, policy.is_baseline) {
            (true, _) => Step::passes(stage, format!("accepted by {rule}")),
            (false, true) => Step::stops(stage, denied, allowing(&connection, direction)),
            (false, false) => {
                Step::stops(stage, denied, "only an administrator can allow it, by an earlier rule")
            }
        });
    }
    let peers = verdict.isolated_by.iter().flat_map(|it| it.rules()).flat_map(|rule| &rule.peers);
    let unless = peers.flat_map(|peer| &peer.groups).next().filter(|_| is_unasked && other.pod.is_none());
    let unless = unless.map(|it| format!(", unless by a security group such as {it}")).unwrap_or_default();
    let names = Vec::from_iter(verdict.isolated_by.iter().map(|policy| policy.object_name().to_string()));
    Some(match verdict.allowed_by {
        _ if names.is_empty() => {
            Step::passes(stage, format!("allowed, as no policy isolates {}", pod.object_name()))
        }
        Some((policy, at)) => {
            Step::passes(stage, format!("allowed by rule {} of the policy {}", at + 1, policy.object_name()))
        }
        None if other.node.as_ref() == Some(&pod.node) => {
            Step::passes(stage, "allowed, as it is the pod's own node")
        }
        None => Step::stops(
            stage,
            format!("denied, as no rule of {} allows it{unless}", names.join(" or ")),
            allowing(&connection, direction),
        ),
    })
}

fn allowing(connection: &Connection, direction: Direction) -> String {
    let ((own, other), mut first) = (connection.ends(direction), String::new());
    let mut selector = |pod: &Pod| {
        let is_lasting =
            |(key, _): &(&String, &String)| !PASSING.iter().any(|it| key.rsplit('/').next() == Some(it));
        let labels = BTreeMap::from_iter(pod.labels.iter().filter(is_lasting));
        if !labels.is_empty() {
            return json!({"matchLabels": labels});
        }
        // An empty selector would take in the whole namespace.
        first += &format!("# First: kubectl label pod -n {} {} app={1}\n", pod.namespace, pod.name);
        json!({"matchLabels": {"app": pod.name}})
    };
    let Some(pod) = own.pod else { return String::new() };
    let (pods, mut peer) = (selector(pod), json!({"ipBlock": {"cidr": ipnet::IpNet::from(other.address)}}));
    if let Some(other) = other.pod {
        peer = json!({"podSelector": selector(other)});
        if other.namespace != pod.namespace {
            peer["namespaceSelector"] =
                json!({"matchLabels": {"kubernetes.io/metadata.name": other.namespace}});
        }
    }
    let (kind, peers) = if direction == Direction::Egress { ("Egress", "to") } else { ("Ingress", "from") };
    let rule = json!({peers: [peer], "ports": [{"protocol": connection.protocol, "port": connection.port}]});
    // Applying one suggestion must not replace another.
    let name = format!(
        "allow-{}-{}-{:04x}",
        stage(direction),
        connection.port,
        BuildHasherDefault::<DefaultHasher>::default().hash_one((&pods, &rule)) as u16
    );
    let policy: Value = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "namespace": pod.namespace},
        "spec": {"podSelector": pods, "policyTypes": [kind], stage(direction): [rule]},
    });
    format!("apply this policy\n{first}{}", serde_saphyr::to_string(&policy).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use kuryr_proto::{NetworkPolicy, network_policy::Rules, object::Body};

    use super::*;

    #[test]
    fn the_suggested_policy_names_lasting_labels_and_never_a_whole_namespace() {
        let (mut cluster, address) = (Snapshot::default(), [10, 0, 0, 1].into());
        let labels =
            [("app", "db"), ("pod-template-hash", "5f")].map(|(a, b)| (a.to_owned(), b.to_owned())).into();
        let db = Pod { namespace: "shop".into(), name: "db".into(), labels, ..Pod::default() };
        let bare = Pod { namespace: "ops".into(), name: "bare".into(), ..Pod::default() };
        let [from, to] = [&bare, &db].map(|pod| End::of_pod(&cluster, pod, address));
        let closed = NetworkPolicy {
            namespace: "shop".into(),
            name: "closed".into(),
            ingress: Some(Rules::default()),
            ..Default::default()
        };
        [Body::Pod(db), Body::Pod(bare), Body::NetworkPolicy(closed)]
            .into_iter()
            .for_each(|it| cluster.add(it));
        let step = judge(&cluster, [&from, &to], None, Direction::Ingress, "TCP", 5432).unwrap();
        assert_eq!(step.details, "denied, as no rule of shop/closed allows it");
        let policy: Value = serde_saphyr::from_str(step.fix.split_once('\n').unwrap().1).unwrap();
        assert_eq!(policy["spec"]["podSelector"], json!({"matchLabels": {"app": "db"}}));
        assert_eq!(
            policy["spec"]["ingress"][0]["from"][0]["podSelector"],
            json!({"matchLabels": {"app": "bare"}})
        );
        assert!(step.fix.contains("kubectl label pod -n ops bare app=bare"));
    }
}
