//! Compares the cluster's networks with its KuryrNetworks, on a timer.

use std::collections::HashMap;

use anyhow::Result;
use futures::future::join_all;
use kuryr_cloud::{
    Priority,
    neutron::{Network, Subnet},
};
use kuryr_proto::{KuryrNetwork, ObjectName};
use kuryr_runtime::{controller::orphans::Tally, k8s::failed};
use tokio::time::timeout;

use super::NetworkName;
use crate::{Ipam, sweep::PATIENCE};

impl Ipam {
    /// A few listings cover all namespaces. A difference only earns a record another look.
    pub(crate) async fn sweep_networks(&self, tally: &Tally<'_>) -> Result<()> {
        if !self.config.kubernetes.namespace_subnets {
            return Ok(());
        }
        let (neutron, marked) = (
            self.ports.cloud.neutron(Priority::Background),
            [("description", &*self.ports.marks.description)],
        );
        let (mut networks, subnets) = (neutron.networks(&marked).await?, neutron.subnets(&marked).await?);
        networks.retain(|network| network.description == self.ports.marks.description);
        let routed = neutron.ports(&[("device_id", self.pod_router())]).await?;
        let subnets: HashMap<_, _> = subnets.iter().map(|subnet| (&subnet.id, subnet)).collect();
        let mut by_record = HashMap::<_, Vec<_>>::new();
        for (name, network) in
            networks.iter().filter_map(|each| Some((NetworkName::parse(&each.name)?, each)))
        {
            by_record.entry((name.namespace_uid, name.record)).or_default().push(network);
            for subnet in network.subnets.iter().filter_map(|id| subnets.get(id)) {
                self.ports.remember((*subnet).clone(), network.clone());
            }
        }
        let is_whole = |record: &KuryrNetwork, network: &Network| {
            let own: Vec<_> = network.subnets.iter().filter_map(|id| subnets.get(id)).collect();
            let in_order = |subnet: &Subnet| {
                let tagged = self.ports.marks.completed_tags(&subnet.tags).is_none();
                tagged
                    && record.subnets.contains(&subnet.id)
                    && routed.iter().any(|it| it.address_on(&subnet.id).is_some())
            };
            let tagged = self.ports.marks.completed_tags(&network.tags).is_none();
            tagged && own.len() == record.subnets.len() && own.iter().all(|subnet| in_order(subnet))
        };
        let mut keys = Vec::new();
        {
            let view = self.view.lock();
            for record in view.networks() {
                let key = ObjectName::new(&record.namespace, &record.name);
                let uid = view
                    .namespace(&key.namespace)
                    .object
                    .as_ref()
                    .map(|it| it.uid.clone())
                    .unwrap_or_default();
                if record.existing_subnets.is_empty() {
                    let found = by_record.remove(&(uid, key.clone())).unwrap_or_default();
                    if !matches!(found[..], [network] if is_whole(record, network)) {
                        self.networks.doubted.lock().insert(key.clone());
                    }
                }
                keys.push(key);
            }
        }
        if !tally.may_delete(by_record.len(), "networks") {
            by_record.clear();
        }
        for ((uid, key), orphans) in
            by_record.into_iter().filter(|((_, key), _)| self.shards.tenure(&key.namespace).is_some())
        {
            if let Err(error) = self.delete_orphans(&uid, &key, &orphans).await {
                tracing::warn!(
                    "cannot delete the network of the KuryrNetwork {key}, which is gone: {error:#}"
                );
            }
        }
        for router in
            self.project_routers(&[]).await?.iter().filter(|it| self.shards.tenure(&it.id).is_some())
        {
            self.delete_router_if_unused(router).await?;
        }
        let _ =
            timeout(PATIENCE, join_all(keys.into_iter().map(|key| self.networks.records.push_and_wait(key))))
                .await;
        Ok(())
    }

    async fn delete_orphans(
        &self,
        namespace_uid: &str,
        key: &ObjectName,
        orphans: &[&Network],
    ) -> Result<()> {
        if self.is_namespace(&key.namespace, namespace_uid).await? {
            let record =
                self.network_api(&key.namespace).get_opt(&key.name).await.map_err(failed("read it"))?;
            if record.is_some_and(|record| record.spec.existing_subnets.is_none()) {
                return Ok(());
            }
        }
        for network in orphans {
            self.tear_down(network).await?;
        }
        Ok(())
    }
}
