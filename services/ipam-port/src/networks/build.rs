//! Makes a network from the pool. Each step looks before it creates, so the whole can run again after any.

use anyhow::{Result, anyhow};
use kuryr_cloud::{
    Error, Marks, Priority,
    neutron::{Network, Subnet},
};
use kuryr_proto::KuryrNetwork;
use kuryr_runtime::k8s::events::Subject;
use serde_json::json;

use super::{Hitch, NetworkName, addressing, hitch, take_turn};
use crate::{
    Ipam,
    wants::{Reason, Stall, guard::Guard},
};

impl Ipam {
    /// The best first. The original marks none, so there the record must name it too.
    pub(super) async fn find_networks(
        &self,
        name: &NetworkName,
        recorded: &str,
    ) -> Result<Vec<Network>, Error> {
        let project = Guard::new(&self.view.lock(), &name.record.namespace)
            .project(self.config.kubernetes.namespace_project_driver);
        let legacy_name = format!("ns/{}-net", name.record.namespace);
        let (neutron, name) = (self.ports.cloud.neutron(Priority::Urgent), name.to_string());
        let mut networks = neutron.networks(&[("name", &name)]).await?;
        // Its project's members can rename it, and it would then be lost for good.
        if !recorded.is_empty() && networks.iter().all(|each| each.id != recorded) {
            let renamed = neutron.networks(&[("id", recorded)]).await?.into_iter().find(|each| {
                let is_legacy = each.name == legacy_name && !Marks::is_managed(&each.description);
                let ours = (each.description == self.ports.marks.description || is_legacy)
                    && project.as_ref() == Ok(&each.project_id);
                each.id == recorded && ours && NetworkName::parse(&each.name).is_none()
            });
            if let Some(renamed) = renamed {
                networks
                    .push(neutron.relabel_network(&renamed.id, &name, &self.ports.marks.description).await?);
            }
        }
        networks.retain(|each| {
            each.name == name && (each.description == self.ports.marks.description || each.id == recorded)
        });
        networks.sort_by_key(|each| (each.id != recorded, each.subnets.is_empty(), each.created_at.clone()));
        Ok(networks)
    }

    pub(super) async fn build_network(
        &self,
        name: &NetworkName,
        record: &mut KuryrNetwork,
    ) -> Result<(), Hitch> {
        let project = self.admit(name, record)?;
        if !record.has_finalizer {
            self.add_finalizer(record).await?;
        }
        let (neutron, text) = (self.ports.cloud.neutron(Priority::Urgent), name.to_string());
        let pools = self.config.namespace_subnet.pools.iter().map(|id| neutron.subnet_pool(id));
        let (pools, found, is_current) = tokio::join!(
            futures::future::try_join_all(pools),
            self.find_networks(name, &record.network_id),
            self.is_namespace(&record.namespace, &name.namespace_uid),
        );
        // Watches of two kinds have no order, so the record may be a namesake's. Its arrival queues the record again.
        if !is_current? {
            return Ok(());
        }
        let (pools, mut found) =
            (pools.map_err(hitch("CreateSubnetFailed"))?, found.map_err(hitch("CreateNetworkFailed"))?);
        let length = Some(record.prefix_length).filter(|length| *length > 0);
        if let Some((pool, length)) =
            pools.first().zip(length).filter(|(pool, length)| *length < pool.default_length())
        {
            let error = anyhow!(
                "prefixLength {length} is shorter than the pool's default, {}",
                pool.default_length()
            );
            return Err(Hitch { reason: Reason::NotAllowed.event(), error });
        }

        // A network that someone else has named and marked like ours is in a project of theirs.
        found.retain(|each| each.project_id == project || each.id == record.network_id);
        let network = match found.first() {
            Some(network) => network.clone(),
            None => {
                let made = neutron.create_network(
                    self.ports.marks.label(&project, &text),
                    self.config.neutron_defaults.network_device_mtu,
                );
                made.await.map_err(hitch("CreateNetworkFailed"))?
            }
        };
        let label = self.ports.marks.label(&network.project_id, &text);
        let mut present = Vec::new();
        if !network.subnets.is_empty() {
            present =
                neutron.subnets(&[("network_id", &network.id)]).await.map_err(hitch("CreateSubnetFailed"))?;
            present.retain(|each| each.network_id == network.id);
            present.sort_by_key(|each| (!record.subnets.contains(&each.id), each.created_at.clone()));
        }
        let mut subnets = Vec::<Subnet>::new();
        for (pool, length) in pools.iter().zip([length, None]) {
            subnets.push(match present.iter().position(|each| each.subnetpool_id == pool.id) {
                Some(at) => present.remove(at),
                None => {
                    let _alone = take_turn(&self.networks.allocating).await;
                    let made = neutron.create_subnet(label, &network.id, pool, length).await;
                    made.map_err(hitch("CreateSubnetFailed"))?
                }
            });
        }
        self.route_hosts(&mut subnets, &network, &pools)
            .await
            .map_err(hitch("AddingSubnetToRouterFailed"))?;

        let described: Vec<_> =
            subnets.iter().map(|each| self.ports.remember(each.clone(), network.clone())).collect();
        if !record.subnets.iter().eq(subnets.iter().map(|each| &each.id)) || record.network_id != network.id {
            let mut status = addressing(&network.id, &described);
            status["routerId"] = json!(null);
            if !self.write_addressing(record, status).await? {
                return Ok(());
            }
        }
        let router = self
            .route(&network, &subnets, !record.router_id.is_empty())
            .await
            .map_err(hitch("AddingSubnetToRouterFailed"))?;
        if record.router_id != router || !record.problem.is_empty() {
            self.write_status(record, json!({"routerId": router, "problem": null})).await?;
            let message = format!("the network {} is on the router {router}", network.id);
            self.events.normal(Subject::network(record), "AddingSubnetToRouterSucceed", message);
        }

        // The sweep comes back to whatever fails from here on.
        present.retain(|twin| pools.iter().any(|pool| pool.id == twin.subnetpool_id));
        if let Err(error) = self.tidy(&network, &subnets, &present, found.get(1..).unwrap_or_default()).await
        {
            tracing::warn!("KuryrNetwork {}: {error:#}", name.record);
        }
        Ok(())
    }

    /// The project in which to build, if the namespace may have this network.
    fn admit(&self, name: &NetworkName, record: &KuryrNetwork) -> Result<String, Hitch> {
        let (view, limit) = (self.view.lock(), self.config.namespace_subnet.max_networks);
        let refuse = |reason: Reason, why: String| Err(Hitch { reason: reason.event(), error: anyhow!(why) });
        let pooled = view.namespace(&record.namespace).pooled();
        // One that is built stays, if the limit is lowered or an older record appears.
        let is_its_own = |id: &String| {
            let subnet = view.listed_subnet(id).filter(|subnet| subnet.namespace == name.namespace_uid);
            subnet.is_some_and(|subnet| subnet.network_name == name.to_string())
        };
        let within =
            record.subnets.iter().any(is_its_own) || pooled.iter().take(limit).any(|it| it.uid == record.uid);
        if !within {
            return refuse(
                Reason::NotAllowed,
                format!("the namespace has its {limit} networks of max_networks"),
            );
        }
        if record.name.len() > NetworkName::LONGEST_RECORD_NAME {
            return refuse(
                Reason::Invalid,
                format!("the name is over {} characters", NetworkName::LONGEST_RECORD_NAME),
            );
        }
        match Guard::new(&view, &record.namespace).project(self.config.kubernetes.namespace_project_driver) {
            Ok(project) => Ok(project),
            Err(Stall::Refused(reason, why)) => refuse(reason, why),
            Err(Stall::Pending) => refuse(Reason::Unavailable, "the namespace is gone".into()),
        }
    }

    /// Marks the original's, sets the tags, which no create call takes, and deletes the twins that a lost reply
    /// has left.
    async fn tidy(
        &self,
        network: &Network,
        subnets: &[Subnet],
        twins: &[Subnet],
        others: &[Network],
    ) -> Result<()> {
        let neutron = self.ports.cloud.neutron(Priority::Background);
        let mark = &self.ports.marks.description;
        for subnet in subnets.iter().filter(|subnet| subnet.description != *mark) {
            neutron.describe_subnet(&subnet.id, mark).await?;
        }
        if network.description != *mark {
            neutron.relabel_network(&network.id, &network.name, mark).await?;
        }
        if let Some(tags) = self.ports.marks.completed_tags(&network.tags) {
            neutron.set_network_tags(&network.id, &tags).await?;
        }
        for (subnet, tags) in
            subnets.iter().filter_map(|each| Some((each, self.ports.marks.completed_tags(&each.tags)?)))
        {
            neutron.set_subnet_tags(&subnet.id, &tags).await?;
        }
        for twin in twins {
            neutron.delete_subnet(&twin.id).await?;
        }
        for twin in others {
            self.tear_down(twin).await?;
        }
        Ok(())
    }
}
