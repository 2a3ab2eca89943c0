//! Compares all of the cluster's ports with the ledgers, on a timer. The listing is out of date as soon as it
//! is made, so a difference only earns the node an audit; nothing is changed on its word.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use anyhow::{Context, Result};
use kuryr_cloud::{Priority, neutron::Port};
use kuryr_proto::SweepResponse;
use kuryr_records::ledger::State;

use crate::{Ipam, plan::drifted, site::Site, work::Work};

/// How long a sweep waits for work in the cloud. Readiness follows the sweep, and one call can hang.
pub const PATIENCE: Duration = Duration::from_secs(3);

impl Ipam {
    pub(crate) async fn sweep(&self, max_orphans: u32) -> Result<SweepResponse> {
        self.read_subnets().await?;
        self.read_all_rooms().await?;
        let tally = self.brake.begin(&self.events, max_orphans);
        let listed_before: HashSet<_> =
            self.view.lock().nodes().flat_map(|(_, node)| node.ports()).map(|port| port.id.clone()).collect();
        let ports = self.ports.list(None, Priority::Background).await?;
        let (count, mut by_node) = (ports.len(), self.sort_by_node(&ports).await?);
        let (mut differing, mut everything) = (BTreeSet::new(), self.view.lock().everything());
        let (mut with_strays, mut orphans) = (BTreeSet::new(), 0);
        for name in &everything.nodes | &by_node.keys().cloned().collect() {
            let mut seen = BTreeMap::new();
            if let Some((site, ports)) = by_node.remove(&name) {
                seen.extend(ports.into_iter().map(|port| (&*port.id, self.ports.sighting(port, &site))));
            }
            // The whole comparison is too long for a starting pod to wait for.
            tokio::task::consume_budget().await;
            let view = self.view.lock();
            let node = view.node(&name);
            // The original may have left a pool there.
            if node.node.is_some() && node.ports().is_empty() {
                self.with_work(&name, Work::want_first_audit);
            }
            let listed = Vec::from_iter(node.ports().iter().map(|port| (port, seen.remove(&*port.id))));
            let mut kept = listed.into_iter().filter(|(port, _)| port.state != State::Deleting);
            if kept.any(|(port, seen)| seen.is_none_or(|seen| drifted(port, &seen))) {
                differing.insert(name.clone());
            }
            // The others were deleted during the listing, or have lost their ledger since and count next time.
            let strays = seen.keys().filter(|id| !listed_before.contains(**id)).count();
            orphans += strays.saturating_sub(node.room_for_strays(&self.policy.limits));
            with_strays.extend((strays > 0).then_some(name));
        }
        drop((ports, listed_before));
        if tally.may_delete(orphans, "ports") {
            for node in with_strays {
                self.with_work(&node, |work| work.takes_orphans = true);
                differing.insert(node);
            }
        }
        differing.retain(|node| self.with_work(node, Work::want_audit).is_some());

        // None of these may keep the ports from being looked after.
        let others = tokio::join!(
            self.sweep_networks(&tally),
            self.sweep_floating_ips(&tally),
            self.sweep_answers(),
            self.sweep_hosts()
        );
        let is_known = |node: &&String| everything.nodes.contains(*node);
        let (mut hosts, gone): (Vec<_>, Vec<_>) = others.3.iter().flatten().partition(is_known);
        if tally.may_delete(gone.len(), "hosts' ports") {
            hosts.extend(gone);
        }
        let withheld = tally.end();
        for node in hosts {
            differing.extend(self.with_work(node, |work| work.host.doubted = true).map(|()| node.clone()));
        }

        everything.nodes.extend(differing.iter().cloned());
        self.nodes.revisit(everything.nodes).await;
        self.pods.revisit(everything.pods).await;
        tracing::debug!("swept {count} ports; nodes to audit: {differing:?}");
        others.0.and(others.1).and(others.2)?;
        others.3?;
        Ok(SweepResponse { ports: count as u32, drifted_nodes: differing.into_iter().collect(), withheld })
    }

    async fn sort_by_node<'a>(&self, ports: &'a [Port]) -> Result<BTreeMap<String, (Site, Vec<&'a Port>)>> {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for (node, port) in ports.iter().filter_map(|port| Some((self.ports.node_of(port)?, port))) {
            by_node.entry(node).or_default().push(port);
        }
        let mut nodes: Vec<_> =
            by_node.into_iter().map(|(node, ports)| (self.plain_site(node), ports)).collect();
        let nested = nodes.iter_mut().filter(|(site, ports)| {
            let is_nested = |port: &&Port| self.ports.driver_of(port, site).is_nested();
            self.shards.tenure(&site.node).is_some() && ports.iter().any(is_nested)
        });
        let mut nested: Vec<_> = nested.map(|(site, _)| site).collect();
        self.find_parents(&mut nested, Priority::Background).await?;
        Ok(nodes.into_iter().map(|(site, ports)| (site.node.clone(), (site, ports))).collect())
    }

    /// For changes of routes, DNS servers and MTU. Those from the pool come with their networks' sweep.
    async fn read_subnets(&self) -> Result<()> {
        let configured = self.policy.common.as_ref().map(|class| class.subnets.clone()).unwrap_or_default();
        for id in &configured {
            let read = self.ports.read_subnet(id, Priority::Background).await;
            read.with_context(|| format!("cannot read the pod subnet {id} of [neutron_defaults]"))?;
        }
        let listed: Vec<_> = self.view.lock().listed_subnets().cloned().collect();
        for subnet in
            listed.iter().filter(|subnet| subnet.namespace.is_empty() && !configured.contains(&subnet.id))
        {
            if let Err(error) = self.ports.read_subnet(&subnet.id, Priority::Background).await {
                tracing::warn!("cannot read the subnet {}: {error}", subnet.id);
            }
        }
        Ok(())
    }
}
