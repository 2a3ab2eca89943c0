//! Compares all of the cluster's ports with the ledgers, on a timer. The listing is out of date as soon as it
//! is made, so a difference only earns the node an audit; nothing is changed on its word.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::future::join_all;
use kuryr_cloud::Priority;
use kuryr_proto::SweepResponse;
use kuryr_records::ledger::State;

use crate::{
    Ipam,
    plan::drifted,
    work::{Sighting, Work},
};

impl Ipam {
    pub(crate) async fn sweep(&self) -> Result<SweepResponse> {
        let subnet = &self.policy.class.subnet;
        self.ports
            .read_subnet(subnet, Priority::Background)
            .await
            .context("cannot read [neutron_defaults] pod_subnet")?;
        self.read_capacity().await?;
        let ports = self.ports.list(None, Priority::Background).await?;
        let mut by_node = BTreeMap::<_, BTreeMap<_, Sighting>>::new();
        for (node, port) in ports.iter().filter_map(|port| Some((self.ports.node_of(port)?, port))) {
            by_node.entry(node.to_owned()).or_default().insert(&port.id, self.ports.sighting(port, node));
        }
        let (mut differing, mut everything) = (BTreeSet::new(), self.view.lock().everything());
        for name in &everything.nodes {
            let (view, mut seen) = (self.view.lock(), by_node.remove(name).unwrap_or_default());
            let listed = view.node(name).ports().iter().map(|port| (port, seen.remove(&port.id)));
            let mut kept = listed.filter(|(port, _)| port.state != State::Deleting);
            if kept.any(|(port, seen)| seen.is_none_or(|seen| drifted(port, &seen))) || !seen.is_empty() {
                differing.insert(name.clone());
            }
        }
        differing.extend(by_node.into_keys());
        differing.retain(|node| self.with_work(node, Work::want_audit).is_some());

        everything.nodes.extend(differing.iter().cloned());
        join_all(everything.nodes.into_iter().map(|node| self.nodes.push_and_wait(node))).await;
        join_all(everything.pods.into_iter().map(|pod| self.pods.push_and_wait(pod))).await;
        tracing::debug!("swept {} ports; nodes to audit: {differing:?}", ports.len());
        Ok(SweepResponse { ports: ports.len() as u32, drifted_nodes: differing.into_iter().collect() })
    }
}
