//! Compares all of the cluster's ports with the ledgers, on a timer. The listing is out of date as soon as it
//! is made, so a difference only earns the node an audit; nothing is changed on its word.

mod floating;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use kuryr_cloud::{Priority, neutron::Port};
use kuryr_proto::SweepResponse;
use kuryr_records::ledger::State;
use kuryr_runtime::{
    controller::{
        Handle,
        orphans::{Collector, DeletionLimit, Orphan},
        queue::Queue,
    },
    sharding::shards::Shards,
};
use parking_lot::Mutex;

use crate::{
    index::{NodeEntry, PodName, Shared},
    lookup::LookupController,
    model::{id::Id, settings::Settings},
    network::controller::NetworkController,
    neutron::{Client, target::BindTarget},
    node::{controller::NodeController, plan::drifted, state::Message},
    pool::refresh::PoolBudget,
};

pub struct Sweep {
    pub settings: Settings,
    pub index: Shared,
    pub neutron: Arc<Client>,
    pub shards: Shards,
    pub limit: DeletionLimit,
    pub budget: Arc<PoolBudget>,
    pub lookups: Arc<LookupController>,
    pub nodes: Handle<NodeController>,
    pub pods: Arc<Queue<PodName>>,
    pub namespaces: Arc<Queue<String>>,
    pub networks: (Handle<NetworkController>, Arc<NetworkController>),
}

impl Sweep {
    pub async fn run(&self, max_orphans: u32) -> Result<SweepResponse> {
        self.read_subnets().await?;
        self.budget.read_all_rooms().await?;
        // Or each node whose first refill is waiting for its turn would ask.
        self.neutron.background().extensions().await?;
        let collector = self.limit.collector(&self.shards, max_orphans);
        let (ports, mut news) = self.compare_ports(&collector).await?;

        let (mut hosts, mut forwarding) = (Vec::new(), BTreeMap::new());
        for (name, node) in self.index.lock().nodes() {
            let Some(ledger) = node.ledger() else { continue };
            hosts.extend(ledger.host.clone().map(|host| (name.clone(), host)));
            forwarding
                .extend((!ledger.forwarding.is_empty()).then(|| (name.clone(), ledger.forwarding.clone())));
        }
        let groups = self.index.lock().host_groups.clone();
        // None of these may keep the ports from being looked after.
        let (networks, ips, lookups, hosts, forwarding) = tokio::join!(
            self.networks.1.sweep(&self.networks.0, &collector, &self.shards),
            floating::sweep(self, &collector),
            self.lookups.sweep(),
            self.neutron.sweep_hosts(&hosts, groups),
            self.neutron.sweep_forwarding(forwarding),
        );
        let mut nodes = self.index.lock().node_names();
        let doubted = |found: &Result<Vec<String>, _>, kind| {
            let (known, gone): (Vec<_>, Vec<_>) =
                found.iter().flatten().cloned().partition(|it| nodes.contains(it));
            let orphans = gone.into_iter().map(|it| Orphan::new(&it.clone(), it));
            known.into_iter().chain(collector.admit(kind, orphans))
        };
        news.extend(doubted(&hosts, "hosts' ports").map(|node| (node, Message::DoubtHost)));
        news.extend(doubted(&forwarding, "forwarding addresses").map(|it| (it, Message::DoubtForwarding)));
        let (withheld, mut differing) = (collector.end(), BTreeSet::new());
        for (node, message) in news.into_iter().filter(|(node, _)| self.shards.holds(node)) {
            self.nodes.leave(node.clone(), message);
            differing.insert(node);
        }

        nodes.extend(differing.iter().cloned());
        self.nodes.revisit(nodes).await;
        let pods = self.index.lock().pod_names();
        self.pods.revisit(pods).await;
        let namespaces = self.index.lock().namespace_names();
        self.namespaces.revisit(namespaces).await;
        tracing::debug!("swept {ports} ports; nodes to audit: {differing:?}");
        networks.and(ips).and(lookups)?;
        hosts.and(forwarding)?;
        Ok(SweepResponse { ports, drifted_nodes: differing.into_iter().collect(), withheld })
    }

    /// Gives the number of ports, and what to tell the nodes that differ. A node's audit removes its orphans.
    async fn compare_ports(&self, collector: &Collector<'_>) -> Result<(u32, Vec<(String, Message)>)> {
        let before = Vec::from_iter(self.index.lock().nodes().filter_map(|(_, node)| node.stored.clone()));
        let listed_before: HashSet<_> =
            before.iter().flat_map(|it| &it.ledger).flat_map(|it| &it.ports).map(|port| &port.id).collect();
        let targets = self.nested_targets().await?;
        let mut by_node = self.glance_at_ports(&targets).await?;
        let count: usize = by_node.values().map(Vec::len).sum();
        let (mut news, mut orphans, nodes) = (Vec::new(), Vec::new(), self.index.lock().node_names());
        let drifted = targets.values().filter(|it| self.neutron.server_has_drifted(it));
        news.extend(drifted.map(|it| (it.node.clone(), Message::DoubtServer)));
        for name in &nodes | &by_node.keys().cloned().collect() {
            let mut seen = BTreeMap::from_iter(by_node.remove(&name).unwrap_or_default());
            // The whole comparison is too long for a starting pod to wait for.
            tokio::task::consume_budget().await;
            let index = self.index.lock();
            let node = index.node(&name);
            // The original may have left a pool there.
            if node.node.is_some() && node.ports().is_empty() {
                self.nodes.leave(name.clone(), Message::WantFirstAudit);
            }
            let listed =
                Vec::from_iter(node.ports().iter().map(|port| (port, seen.remove(&Id::from(&*port.id)))));
            let mut kept = listed.into_iter().filter(|(port, _)| port.state != State::Deleting);
            if kept.any(|(_, has_drifted)| has_drifted != Some(false)) {
                news.push((name.clone(), Message::WantAudit));
            } else if seen.is_empty() && !node.ports().is_empty() && self.shards.holds(&name) {
                self.nodes.leave(name.clone(), Message::InOrder);
            }
            // The others were deleted during the listing, or have lost their ledger since and count next time.
            let strays = seen.keys().filter(|id| !listed_before.contains(&id.to_string())).count();
            let count = strays.saturating_sub(node.room_for_strays(&self.settings.limits));
            if strays > 0 {
                orphans.push(Orphan { count, ..Orphan::new(&name, (name.clone(), Message::TakeOrphans)) });
            }
        }
        news.extend(collector.admit("ports", orphans));
        Ok((count as u32, news))
    }

    /// By node, each port's ID and whether it differs from its entry in the ledger. No more is kept of the listing,
    /// which takes a third as much room as the whole index.
    async fn glance_at_ports(
        &self,
        targets: &BTreeMap<String, BindTarget>,
    ) -> Result<BTreeMap<String, Vec<(Id, bool)>>> {
        let by_node = Mutex::new(BTreeMap::<_, Vec<_>>::new());
        let glance = |port: Port| {
            let node = self.neutron.node_of(&port)?.to_owned();
            let current = BindTarget::of(&self.index.lock(), &node);
            let seen = self.neutron.observe(&port, targets.get(&node).unwrap_or(&current));
            let entry = current.entry.ledger().and_then(|ledger| ledger.port(&port.id));
            let has_drifted = entry.is_some_and(|entry| drifted(entry, &seen));
            by_node.lock().entry(node).or_default().push((Id::from(&*port.id), has_drifted));
            Some(())
        };
        self.neutron.list(None, Priority::Background, glance).await?;
        Ok(by_node.into_inner())
    }

    /// With their parents, for this replica's nodes that have nested ports, or are known as servers.
    async fn nested_targets(&self) -> Result<BTreeMap<String, BindTarget>> {
        let is_nested = |node: &NodeEntry| {
            node.ports().iter().any(|port| port.binding.kind.is_nested())
                || node.ledger().is_some_and(|it| !it.addresses.is_empty())
        };
        let names = self.index.lock().nodes_where(is_nested);
        let own = names.iter().filter(|name| self.shards.holds(name));
        let mut targets = Vec::from_iter(own.map(|name| BindTarget::of(&self.index.lock(), name)));
        self.neutron.find_parents(&mut targets, Priority::Background).await?;
        Ok(targets.into_iter().map(|target| (target.node.clone(), target)).collect())
    }

    /// For changes of routes, DNS servers and MTU. Those from the pool come with their networks' sweep.
    async fn read_subnets(&self) -> Result<()> {
        let configured = self.settings.common.as_ref().map(|class| class.subnets.clone()).unwrap_or_default();
        for id in &configured {
            let read = self.neutron.read_subnet(id, Priority::Background).await;
            read.with_context(|| format!("cannot read the pod subnet {id} of [neutron_defaults]"))?;
        }
        let listed: Vec<_> = self.index.lock().listed_subnets().cloned().collect();
        for subnet in listed.iter().filter(|it| it.namespace.is_empty() && !configured.contains(&it.id)) {
            if let Err(error) = self.neutron.read_subnet(&subnet.id, Priority::Background).await {
                tracing::warn!("cannot read the subnet {}: {error}", subnet.id);
            }
        }
        Ok(())
    }
}
