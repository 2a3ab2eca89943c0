//! Gives a namespace a spare: a network that was made and routed in advance.
//!
//! A network is the namespace's whose name it bears, so a rename hands it over. Neutron can let two renames at once
//! succeed, whatever their conditions. So the taker first marks the spare's record, by compare-and-swap, and a network
//! that has been marked is never offered again.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use kuryr_cloud::{ErrorKind, Mark, Owned, Priority, neutron::Network};
use kuryr_proto::KuryrNetwork;
use kuryr_records::{
    ledger::Subnet,
    network::{SPARE_UID, TAKEN_BY},
};
use kuryr_runtime::stream::store::{Conflict, Edit};
use serde_json::json;
use tokio::time::Instant;

use super::{NetworkController, addressing, build::Built, key_of};
use crate::model::{
    class::sorted,
    network_name::{NetworkName, spare_names},
};

const WITHDRAWN: &str = "-withdrawn";
/// How long a taker has to finish.
const HANDOVER: Duration = Duration::from_secs(30);

pub struct Spare {
    record: Arc<KuryrNetwork>,
    pub network: Owned<Network>,
    subnets: Vec<Subnet>,
}

impl NetworkController {
    /// Those that Neutron still has as their records say, if this record could take one.
    pub(super) async fn find_spares(&self, name: &NetworkName, record: &KuryrNetwork) -> Result<Vec<Spare>> {
        let (wanted, mut spares) = (spare_names(&self.config), Vec::new());
        let is_open = |it: &KuryrNetwork| {
            wanted.contains(&it.name) && (it.taken_by.is_empty() || it.taken_by == name.to_string())
        };
        let ready = Vec::from_iter(self.index.lock().ready_spares().filter(|it| is_open(it)).cloned());
        if ready.is_empty() || name.is_spare() || record.prefix_length > 0 || !record.network_id.is_empty() {
            return Ok(spares);
        }
        let largest = self.mtu_of_trunks().await?;
        let ids = Vec::from_iter(ready.iter().map(|it| ("id", it.network_id.as_str())));
        for network in
            self.neutron.urgent().marked::<Network>(&self.neutron.ownership, Mark::Cluster, &ids).await?
        {
            let is_its = |record: &&Arc<KuryrNetwork>| {
                network.name == NetworkName::of(record, SPARE_UID).to_string()
                    && sorted(network.subnets.clone()) == sorted(record.subnets.clone())
            };
            let Some(record) = ready.iter().find(is_its).cloned() else { continue };
            // Nodes have joined since it was made, whose trunks cannot carry it.
            if largest.is_some_and(|most| network.mtu > Some(most)) {
                self.records.write(&key_of(&record), Some(&record), Edit::Delete).await?;
                continue;
            }
            let mut subnets = Vec::new();
            for id in &record.subnets {
                subnets.push(self.neutron.subnet(id, Priority::Urgent).await?);
            }
            if subnets.iter().all(Subnet::is_spare) {
                spares.push(Spare { record, network, subnets });
            }
        }
        spares.sort_by_key(|spare| spare.record.taken_by.is_empty());
        Ok(spares)
    }

    pub(super) async fn take_spare(
        &self,
        name: &NetworkName,
        record: &mut KuryrNetwork,
        spare: Spare,
    ) -> Result<Built> {
        let Spare { record: former, mut network, mut subnets } = spare;
        let mark = Edit::Patch(json!({"metadata": {"annotations": {TAKEN_BY: name.to_string()}}}));
        match self.records.write(&key_of(&former), Some(&former), mark).await {
            Err(error) if error.is::<Conflict>() => return Ok(Built::Overtaken),
            marked => drop(marked?),
        }
        match self.neutron.urgent().rename_if_unchanged(&mut network, &name.to_string()).await {
            Err(error) if error.kind() == ErrorKind::Stale => return Ok(Built::Overtaken),
            renamed => renamed?,
        }
        for subnet in &mut subnets {
            (subnet.network_name, subnet.namespace) = (name.to_string(), name.namespace_uid.clone());
            self.neutron.note_subnet(subnet.clone());
        }
        let mut status = addressing(&network.id, &subnets);
        (status["routerId"], status["problem"]) = (json!(former.router_id), json!(null));
        if !self.write_addressing(record, status).await? {
            return Ok(Built::Overtaken);
        }
        self.announce(record);
        Ok(Built::FromSpare)
    }

    /// Before a spare is torn down, it gets a name that no record has, so that nobody takes it meanwhile. If the teardown
    /// is cut short, that makes it an orphan. False if it has changed since it was read.
    pub(super) async fn withdraw_spare(&self, network: &Owned<Network>) -> Result<bool> {
        if !network.name.starts_with(SPARE_UID) || network.name.ends_with(WITHDRAWN) {
            return Ok(true);
        }
        let name = format!("{}{WITHDRAWN}", network.name);
        match self.neutron.background().rename_if_unchanged(&mut network.clone(), &name).await {
            Err(error) if error.kind() == ErrorKind::Stale => Ok(false),
            renamed => Ok(renamed.map(|()| true)?),
        }
    }

    /// Blanks the record that had the network before, which then gets a new one.
    pub(super) async fn vacate_spare(&self, name: &NetworkName, network_id: &str) {
        let former = self.index.lock().spares().find(|it| it.network_id == network_id).cloned();
        let Some(former) = former.filter(|_| !name.is_spare()) else { return };
        if let Err(error) = self.blank(&former).await {
            tracing::warn!("KuryrNetwork {}: {error:#}", key_of(&former));
        }
    }

    async fn blank(&self, spare: &KuryrNetwork) -> Result<()> {
        let blank = Edit::Patch(json!({"metadata": {"annotations": {TAKEN_BY: null}}, "status": null}));
        self.records.write(&key_of(spare), Some(spare), blank).await.map(drop)
    }

    /// For a marked spare, whose taker may have died. Its network is given up, since the rename may yet arrive.
    pub(super) async fn await_handover(
        &self,
        name: &NetworkName,
        spare: &KuryrNetwork,
        since: Instant,
    ) -> Result<Option<Duration>> {
        if since.elapsed() < HANDOVER {
            return Ok(Some(HANDOVER.saturating_sub(since.elapsed())));
        }
        for network in self.find_networks(name, "").await? {
            if !self.withdraw_spare(&network).await? {
                return Ok(Some(Duration::ZERO));
            }
        }
        self.blank(spare).await.map(|()| None)
    }
}
