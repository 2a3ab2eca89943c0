//! Removes networks, from any partial state.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use kuryr_cloud::{
    Priority,
    neutron::{Network, Port},
};
use kuryr_proto::KuryrNetwork;
use kuryr_records::{
    ledger::{self, Holder, Keep},
    network::FINALIZER,
};
use kuryr_runtime::k8s::{events::Subject, finalizers};

use super::{Hitch, NetworkName};
use crate::{Ipam, ports::DEVICE_OWNER, work::Work};

/// Neutron deletes these with their network.
const NEUTRON_S_OWN: [&str; 2] = ["network:dhcp", "network:distributed"];
const IN_USE: &str = "KuryrNetworkInUse";
const RETRY: Duration = Duration::from_secs(2);

impl Ipam {
    pub(super) async fn release_network(
        &self,
        name: &NetworkName,
        record: &KuryrNetwork,
    ) -> Result<Option<Duration>, Hitch> {
        if !record.has_finalizer {
            return Ok(None);
        }
        {
            let view = self.view.lock();
            let subnets: Vec<_> = record.subnets().iter().filter_map(|id| view.listed_subnet(id)).collect();
            // A subnet that is not from the pool can serve other namespaces too.
            let its_own = |port: &&ledger::Port| {
                let user = port.holder.as_ref().map(Holder::pod).or(port.keep.as_ref().map(Keep::pod));
                let on = subnets.iter().find(|subnet| port.addresses.iter().any(|at| at.subnet == subnet.id));
                on.is_some_and(|subnet| {
                    let ours =
                        user.map_or(!view.open.contains(&subnet.id), |pod| pod.namespace == record.namespace);
                    subnet.namespace == name.namespace_uid || (ours && port.interface().is_empty())
                })
            };
            let ports: Vec<_> = view.nodes().flat_map(|(_, node)| node.ports()).filter(its_own).collect();
            let whole_namespace =
                view.namespace(&record.namespace).object.as_ref().is_some_and(|it| it.deleting);
            if !whole_namespace && ports.iter().any(|port| port.holder.is_some() || port.keep.is_some()) {
                let message = "pods have or keep ports on it; it goes when they have".to_owned();
                self.events.warning(Subject::network(record), IN_USE, message);
            }
            // The ledgers' changes queue the record again.
            if !ports.is_empty() {
                return Ok(None);
            }
        }
        let found = self.find_networks(name, &record.network_id).await;
        for network in found.map_err(|error| Hitch { reason: IN_USE, error: anyhow!(error) })? {
            if !self.tear_down(&network).await.map_err(|error| Hitch { reason: IN_USE, error })? {
                return Ok(Some(RETRY));
            }
        }
        finalizers::remove_record(&self.network_api(&record.namespace), &record.name, &record.uid, FINALIZER)
            .await?;
        Ok(None)
    }

    /// False while nodes still have ports on it. They alone delete those, as only they know that no pod has one.
    pub(super) async fn tear_down(&self, network: &Network) -> Result<bool> {
        if network.subnets.iter().any(|id| self.view.lock().usage(id).listed > 0) {
            return Ok(false);
        }
        let neutron = self.ports.cloud.neutron(Priority::Background);
        let mut ports = neutron.ports(&[("network_id", &network.id)]).await?;
        ports.retain(|port| {
            port.network_id == network.id && !NEUTRON_S_OWN.contains(&port.device_owner.as_str())
        });
        let strays: Vec<_> = ports.iter().filter_map(|port| self.ports.node_of(port)).collect();
        for node in &strays {
            self.with_work(node, Work::want_audit);
            self.nodes.push((*node).to_owned());
        }
        if !strays.is_empty() {
            return Ok(false);
        }
        let (interfaces, others): (Vec<_>, Vec<_>) = ports.into_iter().partition(Port::is_router_interface);
        let mut routers = Vec::new();
        if interfaces.iter().any(|port| port.device_id != self.pod_router()) {
            routers = self.project_routers(&[("project_id", &network.project_id)]).await?;
        }
        let our_router =
            |id: &String| id == self.pod_router() || routers.iter().any(|router| router.id == *id);
        // Neutron clears the owner of a port that it detaches from a trunk; the original's have no other mark.
        let detached =
            |port: &Port| port.description == self.ports.marks.description && port.device_owner.is_empty();
        let original_s = |port: &Port| {
            port.device_owner == DEVICE_OWNER && port.status != "ACTIVE" && self.ports.may_claim(port)
        };
        let foreign = others.iter().find(|port| !detached(port) && !original_s(port));
        if let Some(port) = foreign.or(interfaces.iter().find(|port| !our_router(&port.device_id))) {
            bail!(
                "the port {} ({:?}) is on the network {}, and is not Kuryr's",
                port.id,
                port.device_owner,
                network.id
            );
        }
        for port in others {
            neutron.delete_port(&port.id).await?;
        }
        for port in interfaces {
            neutron.remove_interface(&port.device_id, &port.id).await?;
        }
        for router in &routers {
            self.delete_router_if_unused(router).await?;
        }
        neutron.delete_network(&network.id).await?;
        self.ports.forget_subnets(|subnet| subnet.network_id != network.id);
        tracing::info!("deleted the network {} ({:?})", network.id, network.name);
        Ok(true)
    }
}
