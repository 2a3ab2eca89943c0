//! Compares pods' floating IPs with the ledgers.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use kuryr_cloud::{Mark, Owned, neutron::FloatingIp};
use kuryr_records::{StoredLedger, ledger::Floating};
use kuryr_runtime::controller::orphans::{Collector, Orphan};

use super::Sweep;
use crate::node::state::Message;

/// By port: its node, and what its ledger says.
type Entries = HashMap<String, (String, Option<Floating>)>;

/// Of the ports that have a floating IP by their ledger or by Neutron, which are few of all.
fn entries(ledgers: Vec<(String, Arc<StoredLedger>)>, listed: &[Owned<FloatingIp>]) -> Entries {
    let listed = HashSet::<_>::from_iter(listed.iter().flat_map(|ip| &ip.port_id));
    let mut entries = Entries::new();
    for (node, stored) in ledgers {
        let ports = stored.ledger.iter().flat_map(|ledger| &ledger.ports);
        let concerned = ports.filter(|port| port.floating.is_some() || listed.contains(&port.id));
        entries.extend(concerned.map(|port| (port.id.clone(), (node.clone(), port.floating))));
    }
    entries
}

/// Ours are made on their ports, so one that has none, or whose port's entry does not know it, is left over.
/// Only a node's own replica is sure to have its latest ledger.
fn orphan(ip: Owned<FloatingIp>, before: &Entries, after: &Entries) -> Option<Orphan<Owned<FloatingIp>>> {
    let shard_key = match ip.port_id.as_ref().map(|port| before.get(port).zip(after.get(port))) {
        None => ip.id.clone(),
        Some(Some(((_, None), (node, None)))) => node.clone(),
        Some(_) => return None,
    };
    Some(Orphan::new(&shard_key, ip))
}

pub async fn sweep(sweep: &Sweep, collector: &Collector<'_>) -> Result<()> {
    let Sweep { neutron: client, index, nodes, shards, .. } = sweep;
    let ledgers = || {
        Vec::from_iter(index.lock().nodes().filter_map(|(name, it)| Some((name.clone(), it.stored.clone()?))))
    };
    let (neutron, before) = (&client.background(), ledgers());
    let ours = match neutron.marked::<FloatingIp>(&client.ownership, Mark::Cluster, &[]).await {
        Err(error) if error.is_unknown_or_forbidden() => return Ok(()),
        listed => listed?,
    };
    let before = entries(before, &ours);
    let after = if ours.is_empty() { Entries::new() } else { entries(ledgers(), &ours) };
    let orphans = ours.iter().filter_map(|ip| orphan(ip.clone(), &before, &after)).collect();
    let delete = async |ip: Owned<FloatingIp>| {
        neutron.delete(&ip).await?;
        tracing::info!("deleted the floating IP {}, whose pod is gone", ip.floating_ip_address);
        Ok(1)
    };
    collector.collect("floating IPs", orphans, delete).await;
    for (id, (node, floating)) in before {
        let Some(floating) = floating.filter(|it| it.attached.is_some() && shards.holds(&node)) else {
            continue;
        };
        let in_place = match floating.named {
            None => ours.iter().any(|ip| ip.port_id.as_ref() == Some(&id)),
            Some(_) => {
                let attached = client.attached(&id, floating).await?;
                let namespace = index.lock().holding_namespace(&node, &id).map(|it| it.uid.clone());
                for (ip, namespace) in attached.iter().zip(namespace) {
                    neutron.claim_floating_ip(ip, &namespace).await?;
                }
                !attached.is_empty()
            }
        };
        if !in_place {
            nodes.leave(node, Message::Unfloated(id));
        }
    }
    Ok(())
}
