//! Makes a network from the pool. Each step looks before it creates, so the whole can run again after any.

use std::cmp::Reverse;

use anyhow::{Result, anyhow};
use kuryr_cloud::{
    Mark, Owned,
    neutron::{Network, Subnet},
};
use kuryr_proto::KuryrNetwork;
use kuryr_runtime::k8s::events::Subject;
use serde_json::json;

use super::{NetworkController, Problem, addressing, problem_of, take_turn};
use crate::neutron::target::BindTarget;
use crate::{
    desired::{Reason, Resolved, Stall, tenant::Tenant},
    index::Index,
    model::network_name::NetworkName,
};
use kuryr_cloud::neutron::VALUES_PER_FILTER;
use kuryr_config::VifDriver;

const SUBNET_FAILED: &str = "CreateSubnetFailed";
const ROUTING_FAILED: &str = "AddingSubnetToRouterFailed";

pub enum Built {
    Whole,
    /// Pods can start on it, and it has yet to be tidied.
    FromSpare,
    /// Another replica has named other subnets meanwhile, or another namespace has taken the spare.
    Overtaken,
}

fn project_of(index: &Index, name: &NetworkName) -> Resolved<String> {
    match &index.config.neutron_defaults.project {
        Some(project) if name.is_spare() => Ok(project.clone()),
        _ => Tenant::new(index.inputs(), &name.record.namespace).network_project(),
    }
}

impl NetworkController {
    /// The best first. `recorded` is the ID in the KuryrNetwork, which only says where else to look.
    pub(super) async fn find_networks(
        &self,
        name: &NetworkName,
        recorded: &str,
    ) -> Result<Vec<Owned<Network>>> {
        let (namespace, ownership) = (&name.record.namespace, &self.neutron.ownership);
        let project = project_of(&self.index.lock(), name).ok();
        // A spare's record still names its network for a moment after a namespace has taken it.
        let is_shared = name.is_spare()
            && self.index.lock().networks().filter(|it| it.network_id == recorded).count() > 1;
        let (neutron, name) = (self.neutron.urgent(), name.to_string());
        let mut found = neutron.networks(&[("name", &name)]).await?;
        if !recorded.is_empty() && found.iter().all(|each| each.id != recorded) {
            let by_id = neutron.networks(&[("id", recorded)]).await?;
            found.extend(by_id.into_iter().filter(|each| each.id == recorded));
        }
        let mut networks = Vec::new();
        for each in found {
            // Its project's members can rename it, and it would then be lost for good.
            let is_renamed = each.id == recorded
                && !is_shared
                && project.as_ref() == Some(&each.project_id)
                && NetworkName::parse(&each.name).is_none();
            let marked =
                ownership.claim(each.clone(), Mark::Cluster).filter(|own| own.name == name || is_renamed);
            let adopt = || ownership.adopt_network(each, &name, namespace, project.as_deref());
            let Some(mut own) = marked.or_else(|| adopt().filter(|it| it.id == recorded)) else { continue };
            if own.name != name {
                neutron.relabel(&mut own, &ownership.description, Some(&name)).await?;
            }
            networks.push(own);
        }
        networks.sort_by_key(|each| (each.id != recorded, each.subnets.is_empty(), each.created_at.clone()));
        Ok(networks)
    }

    pub(super) async fn build_network(
        &self,
        name: &NetworkName,
        record: &mut KuryrNetwork,
    ) -> Result<Built, Problem> {
        let project = self.admit(name, record)?;
        if !record.has_finalizer {
            self.add_finalizer(record).await?;
        }
        let (neutron, text) = (self.neutron.urgent(), name.to_string());
        let (spares, found, is_current) = tokio::join!(
            self.find_spares(name, record),
            self.find_networks(name, &record.network_id),
            self.is_namespace(&record.namespace, &name.namespace_uid),
        );
        // Watches of two kinds have no order, so the record may be a namesake's. Its arrival queues the record again.
        if !is_current? {
            return Ok(Built::Whole);
        }
        let mut found = found?;
        // A network that someone else has named and marked like ours is in a project of theirs.
        found.retain(|each| each.project_id == project || each.id == record.network_id);
        let spare = spares?.into_iter().find(|spare| found.is_empty() && spare.network.project_id == project);
        if let Some(spare) = spare {
            return Ok(self.take_spare(name, record, spare).await?);
        }

        let pools = self.config.namespace_subnet.pools.iter().map(|id| neutron.subnet_pool(id));
        let pools = futures::future::try_join_all(pools).await.map_err(problem_of(SUBNET_FAILED))?;
        let length = Some(record.prefix_length).filter(|length| *length > 0);
        if let Some((length, default)) = length.zip(pools.first().map(|pool| pool.default_length()))
            && length < default
        {
            let error = anyhow!("prefixLength {length} is shorter than the pool's default, {default}");
            return Err(Problem { reason: Reason::NotAllowed.event(), error });
        }

        let mut network = match found.first() {
            Some(network) => network.clone(),
            None => {
                let label = self.neutron.ownership.label(&project, &text);
                let made = neutron.create_network(label, self.config.neutron_defaults.network_device_mtu);
                made.await.map_err(anyhow::Error::from)?
            }
        };
        if network.subnets.is_empty()
            && let Some(most) = self.mtu_of_trunks().await?
        {
            neutron.limit_mtu(&mut network, most).await.map_err(anyhow::Error::from)?;
        }
        let label = self.neutron.ownership.label(&network.project_id, &text);
        let mut present = Vec::new();
        if !network.subnets.is_empty() {
            let listed = neutron.subnets(&[("network_id", &network.id)]).await;
            present = listed.map_err(problem_of(SUBNET_FAILED))?;
            present.retain(|each| each.network_id == network.id);
            let mut ports = Vec::new();
            // A restored record no longer says which of two twins the pods are on.
            if record.subnets.is_empty() && present.len() > 1 {
                ports =
                    neutron.ports(&[("network_id", &network.id)]).await.map_err(problem_of(SUBNET_FAILED))?;
            }
            let users = |id: &str| ports.iter().filter(|port| port.address_on(id).is_some()).count();
            present.sort_by_key(|each| {
                (!record.subnets.contains(&each.id), Reverse(users(&each.id)), each.created_at.clone())
            });
        }
        let mut subnets = Vec::<Subnet>::new();
        for (pool, length) in pools.iter().zip([length, None]) {
            subnets.push(match present.iter().position(|each| each.subnetpool_id == pool.id) {
                Some(at) => present.remove(at),
                None => {
                    let _alone = take_turn(&self.allocating).await;
                    let made = neutron.create_subnet(label, &network.id, pool, length).await;
                    made.map_err(problem_of(SUBNET_FAILED))?
                }
            });
        }
        self.route_hosts(&mut subnets, &network, &pools).await.map_err(problem_of(ROUTING_FAILED))?;

        let described: Vec<_> =
            subnets.iter().map(|each| self.neutron.remember(each.clone(), (*network).clone())).collect();
        if !record.subnets.iter().eq(subnets.iter().map(|each| &each.id)) || record.network_id != network.id {
            let mut status = addressing(&network.id, &described);
            status["routerId"] = json!(null);
            if !self.write_addressing(record, status).await? {
                return Ok(Built::Overtaken);
            }
        }
        let router = self.route(&network, &subnets, !record.router_id.is_empty()).await;
        let router = router.map_err(problem_of(ROUTING_FAILED))?;
        if record.router_id != router || !record.problem.is_empty() {
            self.write_status(record, json!({"routerId": router, "problem": null})).await?;
            self.announce(record);
        }

        // The sweep comes back to whatever fails from here on.
        self.vacate_spare(name, &network.id).await;
        present.retain(|twin| pools.iter().any(|pool| pool.id == twin.subnetpool_id));
        if let Err(error) = self.tidy(network, subnets, present, found.get(1..).unwrap_or_default()).await {
            tracing::warn!("KuryrNetwork {}: {error:#}", name.record);
        }
        Ok(Built::Whole)
    }

    pub(super) fn announce(&self, record: &KuryrNetwork) {
        let message = format!("the network {} is on the router {}", record.network_id, record.router_id);
        self.events.normal(Subject::network(record), "AddingSubnetToRouterSucceed", message);
    }

    pub(super) async fn mtu_of_trunks(&self) -> Result<Option<u32>> {
        let targets = {
            let index = self.index.lock();
            let all = index.nodes().map(|(name, _)| BindTarget::of(&index, name));
            // A sample, so that a namespace costs one call however many nodes there are.
            Vec::from_iter(all.filter(|it| it.driver == VifDriver::NestedVlan).take(VALUES_PER_FILTER / 2))
        };
        Ok(if targets.is_empty() { None } else { self.neutron.mtu_of_trunks(targets).await? })
    }

    /// The project in which to build, if the namespace may have this network.
    fn admit(&self, name: &NetworkName, record: &KuryrNetwork) -> Result<String, Problem> {
        let (index, limit) = (self.index.lock(), self.config.namespace_subnet.max_networks);
        let refuse =
            |reason: Reason, why: String| Err(Problem { reason: reason.event(), error: anyhow!(why) });
        let pooled = index.namespace(&record.namespace).pooled();
        // One that is built stays, if the limit is lowered or an older record appears.
        let is_its_own = |id: &String| {
            let subnet = index.listed_subnet(id).filter(|subnet| subnet.namespace == name.namespace_uid);
            subnet.is_some_and(|subnet| subnet.network_name == name.to_string())
        };
        let within = name.is_spare()
            || record.subnets.iter().any(is_its_own)
            || pooled.iter().take(limit).any(|it| it.uid == record.uid);
        if !within {
            let why = format!("the namespace has its {limit} networks of max_networks");
            return refuse(Reason::NotAllowed, why);
        }
        if record.name.len() > NetworkName::LONGEST_RECORD_NAME {
            let why = format!("the name is over {} characters", NetworkName::LONGEST_RECORD_NAME);
            return refuse(Reason::Invalid, why);
        }
        match project_of(&index, name) {
            Ok(project) => Ok(project),
            Err(Stall::Refused(reason, why)) => refuse(reason, why),
            Err(Stall::Pending) => refuse(Reason::Unavailable, "the namespace is gone".into()),
        }
    }

    /// Marks the original's, renames a spare's subnets, sets the tags, which no create call takes, and deletes the
    /// twins that a lost reply has left.
    async fn tidy(
        &self,
        mut network: Owned<Network>,
        subnets: Vec<Subnet>,
        twins: Vec<Subnet>,
        others: &[Owned<Network>],
    ) -> Result<()> {
        let (neutron, ownership) = (self.neutron.background(), &self.neutron.ownership);
        for mut subnet in Vec::from_iter(subnets.into_iter().filter_map(|it| network.subnet(it))) {
            let is_outdated = subnet.name != network.name
                && NetworkName::parse(&subnet.name).is_some_and(|it| it.is_spare());
            neutron
                .relabel(&mut subnet, &ownership.description, is_outdated.then_some(&network.name))
                .await?;
            neutron.complete_tags(ownership, &mut subnet).await?;
        }
        neutron.relabel(&mut network, &ownership.description, None).await?;
        neutron.complete_tags(ownership, &mut network).await?;
        for twin in Vec::from_iter(twins.into_iter().filter_map(|it| network.subnet(it))) {
            let mut ports = neutron.ports(&[("network_id", &network.id)]).await?;
            ports.retain(|port| port.address_on(&twin.id).is_some());
            if let [port] = &ports[..]
                && let Some(interface) =
                    network.router_interface(port.clone()).filter(|it| it.device_id == self.pod_router())
            {
                neutron.remove_interface(&interface).await?;
            }
            neutron.delete(&twin).await?;
        }
        for twin in others {
            self.tear_down(twin, false).await?;
        }
        Ok(())
    }
}
