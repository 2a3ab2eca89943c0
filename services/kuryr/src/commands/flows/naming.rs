//! Gives a failed connection its names, and the policy that explains it. No I/O.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use kuryr_policy::Direction;
use kuryr_proto::{FailedFlow, ObjectName};
use serde::{Deserialize, Serialize};

use crate::{
    snapshot::Snapshot,
    way::{End, policies},
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub last: Timestamp,
    pub node: String,
    pub namespace: String,
    pub pod: String,
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub backend: Option<SocketAddr>,
    pub protocol: String,
    pub reason: String,
    pub count: u64,
    /// NAMESPACE/NAME, like `peer`.
    pub service: Option<String>,
    /// The pod that was called, or picked as the backend.
    pub peer: Option<String>,
    pub because: String,
}

impl TryFrom<FailedFlow> for Flow {
    type Error = anyhow::Error;

    fn try_from(it: FailedFlow) -> anyhow::Result<Self> {
        Ok(Self {
            last: Timestamp::from_second(it.last)?,
            node: String::new(),
            source: it.source.parse()?,
            destination: it.destination.parse()?,
            backend: it.backend.parse().ok(),
            namespace: it.namespace,
            pod: it.pod,
            protocol: it.protocol,
            reason: it.reason,
            count: it.count,
            service: None,
            peer: None,
            because: String::new(),
        })
    }
}

impl Flow {
    pub fn named(self, cluster: &Snapshot) -> Self {
        let (called, target) = (self.destination.ip().to_string(), self.backend.unwrap_or(self.destination));
        let is_node = End::at(cluster, self.destination.ip()).node.is_some();
        let service = cluster.services.iter().find(|(_, it)| {
            let is_its_node_port = || {
                it.node_ports.iter().any(|it| {
                    it.node_port == u32::from(self.destination.port()) && it.protocol == self.protocol
                })
            };
            [&it.cluster_ips, &it.ingress, &it.external_ips].iter().any(|all| all.contains(&called))
                || (is_node && is_its_node_port())
        });
        let mut to = End::at(cluster, target.ip());
        // The address has passed to it since.
        if to.pod.as_ref().is_some_and(|name| cluster.pods[name].created > self.last.as_second()) {
            to = End::new("", target.ip());
        }
        let name = ObjectName::new(&self.namespace, &self.pod);
        let is_known = cluster.pods.contains_key(&name);
        let from = End { pod: Some(name), ..End::new("", self.source) };
        let judge =
            |way| policies::judge(cluster, [&from, &to], None, way, &self.protocol, target.port().into());
        let denial = [Direction::Egress, Direction::Ingress]
            .into_iter()
            .filter_map(judge)
            .find(|it| it.passes == Some(false));
        let because = match (self.reason.as_str(), denial) {
            ("no_backend", _) => "the Service has no ready backend".into(),
            ("table_full" | "no_port", _) => "the node has no room for more of this pod's connections".into(),
            ("refused", _) => "nothing listens on that port".into(),
            _ if !is_known => "the pod has gone, so its policies are unknown".into(),
            _ if service.is_some() && self.backend.is_none() => {
                "the node translates no such port of that Service".into()
            }
            (_, Some(step)) => step.cause(),
            (_, None) => "no policy denies it now; ask `kuryr explain`".into(),
        };
        Self {
            service: service.map(|(name, _)| name.to_string()),
            peer: to.pod.map(|it| it.to_string()),
            because,
            ..self
        }
    }

    pub fn row(&self) -> [String; 7] {
        let backend = self.peer.clone().or(self.backend.map(|it| it.ip().to_string()));
        let to = match (&self.service, backend) {
            (Some(service), Some(backend)) => format!("service {service} > {backend}"),
            (Some(service), None) => format!("service {service}"),
            (None, backend) => backend.unwrap_or_else(|| self.destination.ip().to_string()),
        };
        let (from, port) = (
            format!("{}/{}", self.namespace, self.pod),
            format!("{}/{}", self.destination.port(), self.protocol),
        );
        [
            self.last.to_string(),
            from,
            to,
            port,
            self.count.to_string(),
            self.reason.clone(),
            self.because.clone(),
        ]
    }
}
