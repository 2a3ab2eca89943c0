//! The policy barrier. Watches of two kinds have no order, so the index can have a pod and lack a policy that was
//! there before it. One list of the namespace's policies shows whether it does. Likewise, it can lack a running
//! pod's address.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use futures::future::try_join_all;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::{Api, Client, api::ListParams};
use kuryr_config::GroupsDriver;
use kuryr_records::ledger::State;
use kuryr_runtime::k8s::failed;

use crate::{
    index::Shared,
    live::{live_pod, now},
};

/// Before the recovery ends.
const LAST_LOOK: Duration = Duration::from_secs(1);

pub struct Barrier<'a> {
    pub index: &'a Shared,
    pub client: &'a Client,
}

impl Barrier<'_> {
    /// Adds to `cleared` the UIDs of the node's waiting pods for which the index is new enough. False if any is left.
    pub async fn clear_pods(&self, node: &str, cleared: &mut BTreeSet<String>) -> Result<bool> {
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for pod in self.index.lock().node(node).behind_barrier() {
            waiting.entry(pod.namespace.clone()).or_default().push(pod.uid.clone());
        }
        cleared.retain(|uid| waiting.values().any(|uids| uids.contains(uid)));
        waiting.retain(|_, uids| uids.iter().any(|uid| !cleared.contains(uid)));
        let checks = waiting.keys().map(async |namespace| {
            if self.index.lock().config.kubernetes.groups_driver != GroupsDriver::Policy {
                return Ok(true);
            }
            let api = Api::<NetworkPolicy>::namespaced(self.client.clone(), namespace);
            let live = api.list_metadata(&ListParams::default()).await;
            let live = live.map_err(failed("list the NetworkPolicies"))?.into_iter().map(|it| it.metadata);
            let live = live.map(|it| (it.uid.unwrap_or_default(), it.generation.unwrap_or(0)));
            let index = self.index.lock();
            let known =
                index.namespace(namespace).policies.values().map(|it| (it.uid.clone(), it.generation));
            anyhow::Ok(BTreeSet::from_iter(live) == BTreeSet::from_iter(known))
        });
        let current = try_join_all(checks.collect::<Vec<_>>()).await?;
        let pods = waiting.into_values().zip(&current);
        cleared.extend(pods.filter(|(_, current)| **current).flat_map(|(uids, _)| uids));
        Ok(current.into_iter().all(|current| current))
    }

    /// While a lost ledger is being rebuilt, a stalled watch must not hide that a pod runs on one of its ports.
    /// Says when to look for the last time.
    pub async fn look_for_started_pods(&self, name: &str) -> Result<Option<Duration>> {
        let node = self.index.lock().node(name).clone();
        let cooling = node.ports().iter().filter(|port| port.state == State::Cooling);
        let Some(end) = cooling.map(|port| port.since).max().filter(|end| *end > now()) else {
            return Ok(None);
        };
        for pod in node.waiting().into_iter().filter(|pod| pod.addresses.is_empty()) {
            let live = live_pod(self.client, &pod.namespace, &pod.name).await?;
            if let Some(live) = live.filter(|live| live.uid == pod.uid && !live.addresses.is_empty()) {
                self.index.change(|it| {
                    it.change(|index, touched| index.learn_addresses(pod, live.addresses, touched))
                });
            }
        }
        let left = (end - LAST_LOOK).duration_since(now());
        Ok(left.is_positive().then(|| left.unsigned_abs()))
    }
}
