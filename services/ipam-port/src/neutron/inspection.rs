//! Whether a freed port is still as we made it. All nodes' questions share a few listings.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::try_join_all;
use kuryr_cloud::{
    Error,
    neutron::{FloatingIp, Port, VALUES_PER_FILTER},
};
use kuryr_records::ledger;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Client, ports::is_enabled};
use crate::model::{class::sorted, driver, port::Failure};
use kuryr_cloud::abilities::Extension;

/// By ID. A port that is gone, or no longer ours, is missing.
pub type Verdicts = BTreeMap<String, bool>;

#[derive(Default)]
struct Batch {
    ports: Mutex<Vec<ledger::Port>>,
    verdicts: OnceCell<Result<Arc<Verdicts>, Failure>>,
}

#[derive(Default)]
pub struct Inspector {
    /// It gathers ports while the one before is under way.
    next: Mutex<Arc<Batch>>,
    turn: tokio::sync::Mutex<()>,
}

impl Inspector {
    pub async fn inspect(&self, client: &Client, ports: &[ledger::Port]) -> Result<Arc<Verdicts>, Failure> {
        let batch = {
            let next = self.next.lock();
            next.ports.lock().extend_from_slice(ports);
            next.clone()
        };
        let run = async || {
            let _turn = self.turn.lock().await;
            {
                let mut next = self.next.lock();
                if Arc::ptr_eq(&next, &batch) {
                    *next = Arc::default();
                }
            }
            let ports = batch.ports.lock().clone();
            Ok(Arc::new(client.verdicts(&ports).await?))
        };
        batch.verdicts.get_or_init(run).await.clone()
    }
}

fn is_as_made(entry: &ledger::Port, port: &Port, ips: &[FloatingIp]) -> bool {
    let addresses = BTreeSet::from_iter(port.fixed_ips.iter().map(|it| it.ip_address));
    addresses == entry.addresses.iter().map(|it| it.ip).collect()
        && (&port.mac_address, &port.qos_policy_id) == (&entry.mac, &entry.qos_policy)
        && sorted(port.security_groups.clone()) == *entry.groups
        && port.admin_state_up == is_enabled(driver::of_port(entry))
        && !port.has_additions()
        && !ips.iter().any(|ip| ip.leads_to(port))
}

impl Client {
    async fn verdicts(&self, entries: &[ledger::Port]) -> Result<Verdicts, Error> {
        let neutron = self.urgent();
        let filters = |key, values: BTreeSet<_>| {
            let filters = Vec::from_iter(values.into_iter().map(|value| (key, value)));
            Vec::from_iter(filters.chunks(VALUES_PER_FILTER).map(<[_]>::to_vec))
        };
        let ids = || entries.iter().map(|it| it.id.as_str()).collect();
        let (of_ports, mut of_ips) = (filters("id", ids()), filters("port_id", ids()));
        // No filter finds the floating IPs that forward a port to an address.
        if neutron.extensions().await?.has(Extension::PortForwarding) {
            of_ips.extend(filters("project_id", entries.iter().map(|it| it.project.as_str()).collect()));
        }
        let ips = async {
            match try_join_all(of_ips.iter().map(|it| neutron.floating_ips(it))).await {
                // A cloud with no routers does not know the path.
                Err(error) if error.is_unknown_or_forbidden() => Ok(Vec::new()),
                listed => listed,
            }
        };
        let (ports, ips) = tokio::try_join!(try_join_all(of_ports.iter().map(|it| neutron.ports(it))), ips)?;
        let (ports, ips) = (BTreeMap::from_iter(ports.iter().flatten().map(|it| (&it.id, it))), ips.concat());
        let verdict = |entry: &ledger::Port| {
            let port = ports.get(&entry.id).filter(|port| self.may_claim(port))?;
            Some((entry.id.clone(), is_as_made(entry, port, &ips)))
        };
        Ok(entries.iter().filter_map(verdict).collect())
    }
}
