//! Who calls and who is called, from what the user has typed. No I/O.

use std::{fmt, net::IpAddr};

use anyhow::{Context, Result, bail, ensure};
use kuryr_proto::{Node, ObjectName, Pod, Service, pod::Life};

use crate::snapshot::Snapshot;

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    /// A pod, or else a Service.
    Object(ObjectName),
    Service(ObjectName),
    Node(String),
    /// A Neutron port's name or ID.
    Port(String),
    Address(IpAddr),
}

impl Name {
    pub fn parse(text: &str, namespace: &str) -> Result<Self> {
        let object = |text: &str| {
            text.split_once('/')
                .map_or_else(|| ObjectName::new(namespace, text), |(a, b)| ObjectName::new(a, b))
        };
        let is_id = text.len() == 36 && text.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
        Ok(match (text.parse(), text.split_once(':')) {
            (Ok(address), _) => Self::Address(address),
            (_, None) if is_id => Self::Port(text.into()),
            (_, None) => Self::Object(object(text)),
            (_, Some(("pod", name))) => Self::Object(object(name)),
            (_, Some(("service" | "svc", name))) => Self::Service(object(name)),
            (_, Some(("node", name))) => Self::Node(name.into()),
            (_, Some(("port", name))) if !name.is_empty() => Self::Port(name.into()),
            _ => bail!("{text:?} is not a pod, an address, service:NAME, node:NAME or port:NAME"),
        })
    }

    pub fn namespace(&self) -> Option<&str> {
        if let Self::Object(name) | Self::Service(name) = self { Some(&name.namespace) } else { None }
    }
}

/// One party, at one of its addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct End {
    /// Empty for a mere address.
    pub label: String,
    pub address: IpAddr,
    pub pod: Option<ObjectName>,
    /// Set for a node itself.
    pub node: Option<String>,
    /// Its Neutron port, where that is known without a search.
    pub port: Option<String>,
    /// It is called by a floating IP.
    pub is_floating: bool,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.label.is_empty() {
            self.address.fmt(f)
        } else {
            write!(f, "{} ({})", self.label, self.address)
        }
    }
}

fn parsed(texts: &[String]) -> impl Iterator<Item = IpAddr> {
    texts.iter().filter_map(|text| text.parse().ok())
}

impl End {
    pub fn new(label: impl Into<String>, address: IpAddr) -> Self {
        Self { label: label.into(), address, pod: None, node: None, port: None, is_floating: false }
    }

    pub fn of_pod(cluster: &Snapshot, pod: &Pod, address: IpAddr) -> Self {
        let held =
            cluster.held_by(pod).into_iter().find(|port| port.addresses.iter().any(|it| it.ip == address));
        let name = pod.object_name();
        Self {
            pod: Some(name.clone()),
            port: held.map(|port| port.id.clone()),
            ..Self::new(name.to_string(), address)
        }
    }

    /// Those of its own port come first, since it sends into the cloud by that.
    pub fn all_of_node(cluster: &Snapshot, node: &Node) -> Vec<Self> {
        let ledger = cluster.ledgers.get(&node.name).and_then(|it| it.as_ref().ok());
        let of_host = ledger
            .iter()
            .flat_map(|it| &it.host)
            .flat_map(|host| host.addresses.iter().map(|it| (it.address.addr(), Some(host.port_id.clone()))));
        let more = node.more_addresses.split(',').filter_map(|text| text.trim().parse().ok());
        let others = more
            .chain(ledger.iter().flat_map(|it| it.addresses.iter().copied()))
            .chain(parsed(&node.addresses));
        let end = |(address, port)| Self {
            node: Some(node.name.clone()),
            port,
            ..Self::new(format!("the node {}", node.name), address)
        };
        of_host.chain(others.map(|address| (address, None))).map(end).collect()
    }

    /// The pod or the node that has the address, else the address alone.
    pub fn at(cluster: &Snapshot, address: IpAddr) -> Self {
        let has_it =
            |pod: &&Pod| pod.life() != Life::Finished && parsed(&pod.addresses).any(|it| it == address);
        let pod = cluster.pods.values().find(has_it).map(|pod| Self::of_pod(cluster, pod, address));
        let node = || {
            cluster
                .nodes
                .values()
                .flat_map(|node| Self::all_of_node(cluster, node))
                .find(|it| it.address == address)
        };
        pod.or_else(node).unwrap_or_else(|| Self::new("", address))
    }
}

pub enum Called<'a> {
    Ends(Vec<End>),
    /// With the address that it is called by, if one was given.
    Service(&'a Service, Option<IpAddr>),
}

impl Called<'_> {
    pub fn has_family_of(&self, address: IpAddr) -> bool {
        let is_alike = |other: IpAddr| other.is_ipv4() == address.is_ipv4();
        match self {
            Self::Ends(ends) => ends.iter().any(|end| is_alike(end.address)),
            Self::Service(_, Some(given)) => is_alike(*given),
            Self::Service(service, None) => {
                service.cluster_ips.is_empty() || parsed(&service.cluster_ips).any(is_alike)
            }
        }
    }

    /// The protocol and the number of `80`, `53/UDP` or `http`.
    pub fn port(&self, cluster: &Snapshot, text: &str) -> Result<(String, u32)> {
        let (name, given) =
            text.split_once('/').map_or((text, None), |(name, it)| (name, Some(it.to_uppercase())));
        ensure!(
            given.as_deref().is_none_or(|it| ["TCP", "UDP", "SCTP"].contains(&it)),
            "{text:?}: expected TCP, UDP or SCTP"
        );
        if let Ok(number) = name.parse::<i64>() {
            ensure!((1..=65_535).contains(&number), "{text:?}: expected a port from 1 to 65535");
            return Ok((given.unwrap_or_else(|| "TCP".into()), number as u32));
        }
        let ports = match self {
            Self::Service(service, _) => Some(&service.ports),
            Self::Ends(ends) => {
                ends.iter().find_map(|end| Some(&cluster.pods.get(end.pod.as_ref()?)?.named_ports))
            }
        };
        let fits = |it: &&kuryr_proto::ServicePort| {
            it.name == name && given.as_ref().is_none_or(|given| *given == it.protocol)
        };
        let port = ports
            .into_iter()
            .flatten()
            .find(fits)
            .with_context(|| format!("it has no port named {text:?}"))?;
        Ok((port.protocol.clone(), port.port))
    }
}

pub fn service_called<'a>(cluster: &'a Snapshot, name: &Name) -> Option<&'a ObjectName> {
    let fits = |(key, service): &(&ObjectName, &Service)| match name {
        Name::Service(name) => name == *key,
        Name::Object(name) => name == *key && !cluster.pods.contains_key(name),
        Name::Address(address) => [&service.cluster_ips, &service.ingress, &service.external_ips]
            .into_iter()
            .flat_map(|it| parsed(it))
            .any(|it| it == *address),
        _ => false,
    };
    cluster.services.iter().find(fits).map(|(key, _)| key)
}

/// `None` for what only the cloud can know.
pub fn in_cluster<'a>(cluster: &'a Snapshot, name: &Name) -> Result<Option<Called<'a>>> {
    if let Some(key) = service_called(cluster, name) {
        let address = if let Name::Address(address) = name { Some(*address) } else { None };
        return Ok(Some(Called::Service(&cluster.services[key], address)));
    }
    let ends = match name {
        Name::Service(name) => bail!("there is no Service {name}"),
        Name::Object(name) => {
            let advice = "for one on the host's network, name its node, as node:NAME";
            let pod = cluster
                .pods
                .get(name)
                .with_context(|| format!("no pod {name} is on the pod network; {advice}"))?;
            ensure!(!pod.addresses.is_empty(), "{name} has no address yet; see `kuryr describe pod {name}`");
            parsed(&pod.addresses).map(|address| End::of_pod(cluster, pod, address)).collect()
        }
        Name::Node(name) => End::all_of_node(
            cluster,
            cluster.nodes.get(name).with_context(|| format!("you see no node {name}"))?,
        ),
        Name::Address(address) => {
            Vec::from_iter(Some(End::at(cluster, *address)).filter(|end| !end.label.is_empty()))
        }
        Name::Port(_) => Vec::new(),
    };
    Ok((!ends.is_empty()).then_some(Called::Ends(ends)))
}

pub fn outside(name: &Name) -> Result<End> {
    let Name::Address(address) = name else { bail!("only Neutron knows that one; give its address") };
    Ok(End::new("", *address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_address_is_no_kind_and_a_namespace_may_be_called_service() {
        let parse = |text| Name::parse(text, "own").ok();
        assert_eq!(parse("fd00::1"), Some(Name::Address("fd00::1".parse().unwrap())));
        assert_eq!(parse("service/web"), Some(Name::Object(ObjectName::new("service", "web"))));
        assert_eq!(parse("svc:web"), Some(Name::Service(ObjectName::new("own", "web"))));
        assert_eq!([parse("10.0.0.1:80"), parse("port:")], [None, None]);
    }
}
