//! Compares all of the cluster's ports with the ledgers, on a timer. The listing is out of date as soon as it
//! is made, so a difference only earns the node an audit; nothing is changed on its word.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use anyhow::{Context, Result};
use kuryr_cloud::{Priority, neutron::Port};
use kuryr_proto::SweepResponse;
use kuryr_records::ledger::State;

use crate::{Ipam, plan::drifted, site::Site, view::NodeView, work::Work};

/// How long a sweep waits for work in the cloud. Readiness follows the sweep, and one call can hang.
pub const PATIENCE: Duration = Duration::from_secs(3);

impl Ipam {
    pub(crate) async fn sweep(&self, max_orphans: u32) -> Result<SweepResponse> {
        self.read_subnets().await?;
        self.read_all_rooms().await?;
        // Or each node whose first refill is waiting for its turn would ask.
        self.ports.cloud.neutron(Priority::Background).extensions().await?;
        let tally = self.brake.begin(&self.events, max_orphans);
        let listed_before: HashSet<_> =
            self.view.lock().nodes().flat_map(|(_, node)| node.ports()).map(|port| port.id.clone()).collect();
        let mut by_node = self.glance_at_ports().await?;
        let count: usize = by_node.values().map(Vec::len).sum();
        let (mut differing, mut nodes) = (BTreeSet::new(), self.view.lock().node_names());
        let (mut with_strays, mut orphans) = (BTreeSet::new(), 0);
        for name in &nodes | &by_node.keys().cloned().collect() {
            let mut seen = BTreeMap::from_iter(by_node.remove(&name).unwrap_or_default());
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
            if kept.any(|(_, has_drifted)| has_drifted != Some(false)) {
                differing.insert(name.clone());
            }
            // The others were deleted during the listing, or have lost their ledger since and count next time.
            let strays = seen.keys().filter(|id| !listed_before.contains(*id)).count();
            orphans += strays.saturating_sub(node.room_for_strays(&self.policy.limits));
            with_strays.extend((strays > 0).then_some(name));
        }
        drop(listed_before);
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
            self.sweep_hosts(),
            self.sweep_forwarding()
        );
        let is_known = |node: &&String| nodes.contains(*node);
        let [hosts, forwarders] =
            [(&others.3, "hosts' ports"), (&others.4, "forwarding addresses")].map(|(found, what)| {
                let (mut doubted, gone): (Vec<_>, Vec<_>) = found.iter().flatten().partition(is_known);
                if tally.may_delete(gone.len(), what) {
                    doubted.extend(gone);
                }
                doubted
            });
        let withheld = tally.end();
        for node in hosts {
            differing.extend(self.with_work(node, |work| work.host.doubted = true).map(|()| node.clone()));
        }
        for node in forwarders {
            let doubt = |work: &mut Work| work.forwarding.doubted = true;
            differing.extend(self.with_work(node, doubt).map(|()| node.clone()));
        }

        nodes.extend(differing.iter().cloned());
        self.nodes.revisit(nodes).await;
        let pods = self.view.lock().pod_names();
        self.pods.revisit(pods).await;
        tracing::debug!("swept {count} ports; nodes to audit: {differing:?}");
        others.0.and(others.1).and(others.2)?;
        others.3.and(others.4)?;
        Ok(SweepResponse { ports: count as u32, drifted_nodes: differing.into_iter().collect(), withheld })
    }

    /// By node, each port's ID and whether it differs from its entry in the ledger. No more is kept of the listing,
    /// which takes a third as much room as the whole view.
    async fn glance_at_ports(&self) -> Result<BTreeMap<String, Vec<(String, bool)>>> {
        let sites = self.nested_sites().await?;
        let glance = |port: Port| {
            let node = self.ports.node_of(&port)?.to_owned();
            let site = sites.get(&node).map_or_else(|| Cow::Owned(self.plain_site(&node)), Cow::Borrowed);
            let (seen, view) = (self.ports.sighting(&port, &site), self.view.lock().node(&node).clone());
            let entry = view.ledger().and_then(|ledger| ledger.port(&port.id));
            Some((node, port.id, entry.is_some_and(|entry| drifted(entry, &seen))))
        };
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for (node, id, has_drifted) in self.ports.list(None, Priority::Background, glance).await? {
            by_node.entry(node).or_default().push((id, has_drifted));
        }
        Ok(by_node)
    }

    /// With their parents, for this replica's nodes that have nested ports.
    async fn nested_sites(&self) -> Result<BTreeMap<String, Site>> {
        let is_nested = |node: &NodeView| node.ports().iter().any(|port| port.binding.kind.is_nested());
        let names =
            Vec::from_iter(self.view.lock().nodes().filter(|it| is_nested(it.1)).map(|it| it.0.clone()));
        let own = names.iter().filter(|name| self.shards.tenure(name).is_some());
        let mut sites = Vec::from_iter(own.map(|name| self.plain_site(name)));
        self.find_parents(&mut Vec::from_iter(&mut sites), Priority::Background).await?;
        Ok(sites.into_iter().map(|site| (site.node.clone(), site)).collect())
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
