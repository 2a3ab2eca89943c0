//! Removes networks, from any partial state.

use std::time::Duration;

use anyhow::{Result, anyhow};
use kuryr_cloud::{
    Mark, Owned,
    neutron::{Network, Port},
};
use kuryr_proto::KuryrNetwork;
use kuryr_records::{
    ledger::{self, Holder, Keep},
    network::FINALIZER,
};
use kuryr_runtime::k8s::{events::Subject, finalizers};

use super::{NetworkController, Problem, problem_of, routers::may_be_unfinished};
use crate::{
    live::now, model::network_name::NetworkName, neutron::ports::DEVICE_OWNER, node::state::Message,
};

/// Neutron deletes these with their network, and the last with a distributed router's interface.
const NEUTRON_S_OWN: [&str; 3] = ["network:dhcp", "network:distributed", "network:router_centralized_snat"];
const IN_USE: &str = "KuryrNetworkInUse";
const RETRY: Duration = Duration::from_secs(2);

impl NetworkController {
    pub(super) async fn release_network(
        &self,
        name: &NetworkName,
        record: &KuryrNetwork,
    ) -> Result<Option<Duration>, Problem> {
        if !record.has_finalizer {
            return Ok(None);
        }
        {
            let index = self.index.lock();
            let subnets: Vec<_> = record.subnets().iter().filter_map(|id| index.listed_subnet(id)).collect();
            // A subnet that is not from the pool can serve other namespaces too.
            let its_own = |port: &&ledger::Port| {
                let user = port.holder.as_ref().map(Holder::pod).or(port.keep.as_deref().map(Keep::pod));
                let on = subnets.iter().find(|subnet| port.addresses.iter().any(|at| at.subnet == subnet.id));
                on.is_some_and(|subnet| {
                    let ours = user
                        .map_or(!index.open.contains(&subnet.id), |pod| pod.namespace == record.namespace);
                    subnet.namespace == name.namespace_uid || (ours && port.interface().is_empty())
                })
            };
            let ports: Vec<_> = index.ports().filter(its_own).collect();
            let whole_namespace =
                index.namespace(&record.namespace).object.as_ref().is_some_and(|it| it.deleting);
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
        for network in found.map_err(problem_of(IN_USE))? {
            self.vacate_spare(name, &network.id).await;
            let was_routed = network.id == record.network_id && !record.router_id.is_empty();
            if !self.tear_down(&network, was_routed).await.map_err(problem_of(IN_USE))? {
                return Ok(Some(RETRY));
            }
        }
        finalizers::remove_record(&self.network_api(&record.namespace), &record.name, &record.uid, FINALIZER)
            .await?;
        Ok(None)
    }

    /// False while nodes still have ports on it. They alone delete those, as only they know that no pod has one.
    pub(super) async fn tear_down(&self, network: &Owned<Network>, was_routed: bool) -> Result<bool> {
        if network.subnets.iter().any(|id| self.index.lock().usage(id).listed > 0) {
            return Ok(false);
        }
        let neutron = self.neutron.background();
        let mut ports = neutron.ports(&[("network_id", &network.id)]).await?;
        ports.retain(|it| it.network_id == network.id && !NEUTRON_S_OWN.contains(&&*it.device_owner));
        let strays: Vec<_> = ports.iter().filter_map(|port| self.neutron.node_of(port)).collect();
        for node in &strays {
            self.nodes.send((*node).to_owned(), Message::WantAudit);
        }
        if !strays.is_empty() {
            return Ok(false);
        }
        let (interfaces, others): (Vec<_>, Vec<_>) = ports.into_iter().partition(Port::is_router_interface);
        // The call of a replica that has lost the shard can outlast it. If the interface were removed meanwhile, the
        // switches could hear of it last, and keep a route for a range that the next namespace gets.
        if !was_routed && interfaces.iter().any(|it| may_be_unfinished(it, now())) {
            return Ok(false);
        }
        let (mut routers, mut subnets) = (Vec::new(), Vec::new());
        if interfaces.iter().any(|port| port.device_id != self.pod_router()) {
            routers = self.project_routers(&[("project_id", &network.project_id)]).await?;
            subnets = neutron.subnets(&[("network_id", &network.id)]).await?;
        }
        // The settings may name another router by now, or none. Kuryr's interface is the one at the gateway address.
        let is_gateway = |port: &Port| {
            subnets.iter().any(|it| it.gateway_ip.is_some() && port.address_on(&it.id) == it.gateway_ip)
        };
        let ownership = &self.neutron.ownership;
        let prove = |port: &Port| {
            let is_on_our_router = port.device_id == self.pod_router()
                || is_gateway(port)
                || routers.iter().any(|it| it.id == port.device_id);
            // Neutron clears the owner of a port that it detaches from a trunk.
            let is_loose = port.device_owner.is_empty()
                || (port.device_owner == DEVICE_OWNER && port.status != "ACTIVE");
            let interface = network.router_interface(port.clone()).filter(|_| is_on_our_router);
            let own = interface.or_else(|| ownership.claim(port.clone(), Mark::Cluster).filter(|_| is_loose));
            own.or_else(|| ownership.adopt_port(port.clone(), network)).ok_or_else(|| {
                let Port { id, device_owner, .. } = port;
                anyhow!(
                    "the port {id} ({device_owner:?}) is on the network {}, and is not Kuryr's",
                    network.id
                )
            })
        };
        let proven = others.iter().chain(&interfaces).map(prove).collect::<Result<Vec<_>>>()?;
        if !self.withdraw_spare(network).await? {
            return Ok(false);
        }
        for port in proven {
            if port.is_router_interface() {
                neutron.remove_interface(&port).await?
            } else {
                neutron.delete(&port).await?
            }
        }
        for router in &routers {
            self.delete_router_if_unused(router).await?;
        }
        neutron.delete(network).await?;
        self.neutron.forget_subnets(|subnet| subnet.network_id != network.id);
        tracing::info!("deleted the network {} ({:?})", network.id, network.name);
        Ok(true)
    }
}
