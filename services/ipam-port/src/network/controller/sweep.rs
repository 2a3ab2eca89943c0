//! Compares the cluster's networks with its KuryrNetworks, on a timer.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use futures::future::join_all;
use kuryr_cloud::{
    Mark, Owned,
    neutron::{Network, Subnet},
};
use kuryr_proto::{KuryrNetwork, ObjectName};
use kuryr_records::network::SPARE_UID;
use kuryr_runtime::{
    controller::{
        Handle,
        orphans::{Collector, Orphan},
    },
    sharding::shards::Shards,
};
use tokio::time::timeout;

use super::{NetworkController, key_of};
use crate::{live::PATIENCE, model::network_name::NetworkName};

impl NetworkController {
    /// A few listings cover all namespaces. A difference only earns a record another look.
    pub async fn sweep(
        &self,
        handle: &Handle<Self>,
        collector: &Collector<'_>,
        shards: &Shards,
    ) -> Result<()> {
        if !self.config.kubernetes.namespace_subnets {
            return Ok(());
        }
        let (neutron, ownership) = (self.neutron.background(), &self.neutron.ownership);
        let networks = neutron.marked::<Network>(ownership, Mark::Cluster, &[]).await?;
        let subnets = neutron.marked::<Subnet>(ownership, Mark::Cluster, &[]).await?;
        let routed = neutron.ports(&[("device_id", self.pod_router())]).await?;
        let subnets: HashMap<_, _> = subnets.iter().map(|subnet| (&subnet.id, &**subnet)).collect();
        let mut by_record = BTreeMap::<_, Vec<_>>::new();
        for network in &networks {
            let Some(name) = NetworkName::parse(&network.name) else { continue };
            by_record.entry((name.namespace_uid, name.record)).or_default().push(network);
            for subnet in network.subnets.iter().filter_map(|id| subnets.get(id)) {
                self.neutron.remember((*subnet).clone(), Network::clone(network));
            }
        }
        let is_tagged = |tags: &[String]| ownership.completed_tags(tags).is_none();
        let is_whole = |record: &KuryrNetwork, network: &Network| {
            let own: Vec<_> = network.subnets.iter().filter_map(|id| subnets.get(id).copied()).collect();
            let in_order = |subnet: &&Subnet| {
                let is_routed = routed.iter().any(|it| it.address_on(&subnet.id).is_some());
                let is_named = subnet.name == network.name || !subnet.name.starts_with(SPARE_UID);
                is_named && is_tagged(&subnet.tags) && record.subnets.contains(&subnet.id) && is_routed
            };
            is_tagged(&network.tags) && own.len() == record.subnets.len() && own.iter().all(in_order)
        };
        let mut keys = Vec::new();
        {
            let index = self.index.lock();
            for record in index.networks() {
                let (key, namespace) = (key_of(record), &index.namespace(&record.namespace).object);
                let uid = NetworkName::of(record, namespace.as_ref().map_or("", |it| &it.uid)).namespace_uid;
                if record.existing_subnets.is_empty() {
                    let found = by_record.remove(&(uid, key.clone())).unwrap_or_default();
                    if !matches!(found[..], [network] if is_whole(record, network)) {
                        handle.leave(key.clone(), ());
                    }
                }
                keys.push(key);
            }
        }
        let orphan =
            |((uid, key), own): ((_, ObjectName), _)| Orphan::new(&key.namespace.clone(), (uid, key, own));
        let orphans = by_record.into_iter().map(orphan).collect();
        collector.collect("networks", orphans, |(uid, key, own)| self.delete_orphans(uid, key, own)).await;
        for router in self.project_routers(&[]).await?.iter().filter(|it| shards.holds(&it.id)) {
            self.delete_router_if_unused(router).await?;
        }
        let _ = timeout(PATIENCE, join_all(keys.into_iter().map(|key| handle.push_and_wait(key)))).await;
        Ok(())
    }

    async fn delete_orphans(&self, uid: String, key: ObjectName, own: Vec<&Owned<Network>>) -> Result<u32> {
        if self.is_namespace(&key.namespace, &uid).await?
            && self.records.read(&key).await?.is_some_and(|it| {
                it.existing_subnets.is_empty() && NetworkName::of(&it, &uid).namespace_uid == uid
            })
        {
            return Ok(0);
        }
        let mut deleted = 0;
        for network in own {
            deleted += u32::from(self.tear_down(network, false).await?);
        }
        Ok(deleted)
    }
}
