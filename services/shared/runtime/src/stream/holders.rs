//! Whose each address in the cluster is. A namespace can write any address into its EndpointSlices.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use kuryr_proto::{Key, Kind, KuryrNode, ObjectName, Port, object::Body, pod::Life, port::State};
use kuryr_records::prefixes::parse_ip;

use crate::multimap::MultiMap;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    /// `since` is in Unix seconds, and 0 for an address that outlasts its pods.
    Pod {
        namespace: Arc<str>,
        since: i64,
    },
    /// A port in a pool, or on its way there.
    Nobody,
    Node(Arc<str>),
    Service {
        namespace: Arc<str>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Serves,
    /// The pod that the slice meant is gone.
    Outdated,
    /// It is this, which the namespace may not publish.
    Foreign(&'static str),
}

#[derive(Default)]
pub struct Holders {
    /// Two tenants' networks can have the same address.
    of: HashMap<IpAddr, Vec<Holder>>,
    /// Sorted.
    sources: HashMap<Key, Box<[(IpAddr, Holder)]>>,
    /// By namespace, the floating IPs of its pods.
    floating: MultiMap<String, (String, IpAddr)>,
    floating_on: HashMap<String, Vec<(String, IpAddr)>>,
    /// The nodes of the pods on the host's network, and the other way round by namespace.
    hosts: HashMap<ObjectName, String>,
    guests: MultiMap<(String, String), String>,
}

fn in_ledger(ledger: &KuryrNode) -> Vec<(IpAddr, Holder)> {
    let (mut all, mut last) = (Vec::with_capacity(ledger.ports.len()), Arc::<str>::default());
    // A pod may be running on a recovered port, for all that the ledger knows.
    for port in ledger.ports.iter().filter(|port| !port.recovered || port.holder.is_some()) {
        let since = if port.bespoke || port.keep.is_some() { 0 } else { port.since_ms / 1000 };
        let holder = match port.holder.as_ref().filter(|_| port.state() == State::Held) {
            Some(pod) => {
                if *last != pod.namespace {
                    last = pod.namespace.as_str().into();
                }
                Holder::Pod { namespace: last.clone(), since }
            }
            None => Holder::Nobody,
        };
        all.extend(port.addresses.iter().map(|it| (it.ip.as_str(), holder.clone())));
    }
    let of_host = ledger
        .host
        .iter()
        .flat_map(|host| host.addresses.iter().map(|it| &it.address).chain(&host.forwarding));
    let bare =
        of_host.chain(&ledger.forwarding).chain(&ledger.addresses).filter_map(|text| text.split('/').next());
    all.extend(bare.map(|text| (text, Holder::Node(ledger.name.as_str().into()))));
    all.into_iter().filter_map(|(text, holder)| Some((parse_ip(text)?, holder))).collect()
}

impl Holders {
    /// Returns the addresses whose holders have changed.
    pub fn set(&mut self, key: &Key, body: Option<&Body>) -> Vec<IpAddr> {
        let each = |texts: &[String], holder: Holder| {
            texts.iter().filter_map(|text| Some((parse_ip(text)?, holder.clone()))).collect()
        };
        let mut after = match (key.kind, body) {
            (_, Some(Body::KuryrNode(ledger))) => in_ledger(ledger),
            (_, Some(Body::Node(node))) => each(&node.addresses, Holder::Node(node.name.as_str().into())),
            (_, Some(Body::Service(it))) => {
                each(&it.cluster_ips, Holder::Service { namespace: it.namespace.as_str().into() })
            }
            (Kind::KuryrNode | Kind::Node | Kind::Service, _) => Vec::new(),
            _ => return Vec::new(),
        };
        after.sort_unstable();
        after.dedup();
        let before = self.sources.remove(key).unwrap_or_default();
        if key.kind == Kind::KuryrNode {
            self.set_floating(&key.name, body);
        }
        let mut changed = Vec::new();
        for (address, holder) in before.iter().filter(|it| after.binary_search(it).is_err()) {
            changed.push(*address);
            let all = self.of.entry(*address).or_default();
            all.iter().position(|it| it == holder).map(|at| all.swap_remove(at));
            if all.is_empty() {
                self.of.remove(address);
            }
        }
        for (address, holder) in after.iter().filter(|it| before.binary_search(it).is_err()) {
            changed.push(*address);
            self.of.entry(*address).or_insert_with(|| Vec::with_capacity(1)).push(holder.clone());
        }
        self.sources.extend((!after.is_empty()).then(|| (key.clone(), after.into())));
        changed
    }

    fn set_floating(&mut self, node: &str, body: Option<&Body>) {
        let ports = if let Some(Body::KuryrNode(ledger)) = body { &ledger.ports[..] } else { &[] };
        let floating = |port: &Port| {
            Some((port.holder.as_ref()?.namespace.clone(), parse_ip(&port.floating.as_ref()?.attached)?))
        };
        let (before, after) = (
            self.floating_on.remove(node).unwrap_or_default(),
            Vec::from_iter(ports.iter().filter_map(floating)),
        );
        for (all, is_there) in [(&before, false), (&after, true)] {
            all.iter()
                .for_each(|(namespace, ip)| self.floating.set(namespace, &(node.to_owned(), *ip), is_there));
        }
        self.floating_on.extend((!after.is_empty()).then(|| (node.to_owned(), after)));
    }

    pub fn floating_ips_of(&self, namespace: &String) -> usize {
        self.floating.get(namespace).count()
    }

    /// Returns whether the pod has come to a host's network, or left it.
    pub fn set_pod(&mut self, name: &ObjectName, body: Option<&Body>) -> bool {
        let after = match body {
            Some(Body::Pod(pod)) if pod.host_network && pod.life() != Life::Finished => {
                Some(pod.node.clone())
            }
            _ => None,
        };
        let before = self.hosts.remove(name);
        for (node, is_there) in [(&before, false), (&after, true)] {
            node.iter().for_each(|node| {
                self.guests.set(&(name.namespace.clone(), node.clone()), &name.name, is_there)
            });
        }
        self.hosts.extend(after.clone().map(|node| (name.clone(), node)));
        before != after
    }

    /// For a slice of the namespace `own`, with its `written`. An address that nothing in the cluster has is a VM's, or outside.
    pub fn judge(&self, address: IpAddr, own: &str, written: i64, is_public: bool) -> Verdict {
        let verdict = |holder: &Holder| match holder {
            Holder::Nobody => Verdict::Outdated,
            Holder::Pod { namespace, .. } | Holder::Service { namespace } if **namespace == *own => {
                Verdict::Serves
            }
            Holder::Pod { .. } if is_public => Verdict::Foreign("another namespace's pod"),
            Holder::Pod { since, .. } if *since > written => Verdict::Outdated,
            Holder::Service { .. } if is_public => Verdict::Foreign("another namespace's Service"),
            Holder::Node(node) if is_public && !self.guests.has(&(own.to_owned(), node.to_string())) => {
                Verdict::Foreign("a node on whose network this namespace has no pod")
            }
            _ => Verdict::Serves,
        };
        let verdicts = self.of.get(&address).into_iter().flatten().map(verdict);
        verdicts.min_by_key(|it| *it != Verdict::Serves).unwrap_or(Verdict::Serves)
    }
}
