//! Keeps all of the proxy that is not a map: the node's link, its node ports, and the links of older pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use kuryr_config::GroupsDriver;
use kuryr_proto::Key;
use kuryr_records::ledger::Port;
use tokio::{task::spawn_blocking, time::sleep};

use super::{
    NOT_TRANSLATED, Proxy,
    health_checks::{Answer, Listeners},
    nftables::{self, Forwarding},
    plan::{OnNode, Opening, Target},
    pods::OlderLinks,
    uplink::{Uplink, Wanted},
};
use crate::{
    index::Index,
    system::{System, attachments::Attachment},
};

const NOT_SERVED: &str = "KuryrNodePortsNotServed";
/// How soon a failed write is repeated, and what others have removed is put back.
const CHECK: Duration = Duration::from_secs(5);
/// Gathers a burst of changes into one round.
const PAUSE: Duration = Duration::from_millis(50);

/// What all Services and pods together need of the node.
#[derive(Default)]
pub struct Needs {
    /// Only those with an opening or a health check.
    ports: BTreeMap<Key, OnNode>,
    addresses: BTreeMap<Key, Vec<IpAddr>>,
}

impl Needs {
    /// Says whether that changed anything.
    pub fn set(&mut self, owner: Key, mut needs: OnNode) -> bool {
        let addresses = std::mem::take(&mut needs.cluster_ips);
        put(&mut self.addresses, &owner, addresses) | put(&mut self.ports, &owner, needs)
    }

    fn openings(&self) -> BTreeMap<Opening, Target> {
        self.ports.values().flat_map(|needs| needs.openings.iter().copied()).collect()
    }

    fn health_checks(&self) -> BTreeMap<u16, Answer> {
        let checks = self.ports.iter().filter_map(|(key, needs)| Some((key, needs.health_check?)));
        checks.map(|(key, (port, count))| (port, (key.clone(), count))).collect()
    }
}

fn put<T: Clone + Default + PartialEq>(all: &mut BTreeMap<Key, T>, key: &Key, value: T) -> bool {
    if value == T::default() {
        return all.remove(key).is_some();
    }
    all.insert(key.clone(), value.clone()) != Some(value)
}

/// What the ledger says of the node's own way into the cloud.
#[derive(Clone, Default, PartialEq)]
struct Way {
    mac: Option<String>,
    own: Vec<IpAddr>,
    gateways: Vec<IpAddr>,
    /// Forwarding addresses: those that the host's port brings, and those that the proxy puts on the link.
    brought: Vec<IpAddr>,
    paired: Vec<IpAddr>,
}

/// `None` while the ledger is unknown, or lacks a port that the host has or is going to have.
fn way(system: &System, index: &Index) -> Option<Way> {
    let ledger = index.ledger()?;
    let paired = ledger.forwarding.clone();
    let Some(host) = &ledger.host else {
        let is_due = !system.config.host_port.subnets.is_empty() && !system.driver(ledger).is_nested();
        let has_one = || system.attachments.all().iter().any(Attachment::is_hosts);
        return (!is_due && !has_one()).then(|| Way { paired, ..Way::default() });
    };
    let gateways = host.addresses.iter().filter_map(|each| each.gateway).collect();
    let own = host.addresses.iter().map(|each| each.address.addr()).collect();
    Some(Way { mac: Some(host.mac.clone()), own, gateways, brought: host.forwarding.clone(), paired })
}

#[derive(Default)]
struct Keeper {
    older: OlderLinks,
    uplink: Option<Uplink>,
    written: Option<Forwarding>,
    listeners: Listeners,
    /// Of this round, each with the reason of its Event.
    problems: Vec<(&'static str, String)>,
}

impl Proxy {
    pub(super) async fn keep_node(self: Arc<Self>) -> Result<()> {
        let (mut index, mut needs) = (self.index.clone(), self.needs.subscribe());
        let mut keeper = Keeper::default();
        if self.links.is_some() {
            keeper.older = OlderLinks::find(&self.system).await;
        }
        needs.wait_for(Option::is_some).await?;
        index.wait_for(|index| index.ledger().is_some()).await?;
        loop {
            needs.mark_unchanged();
            let known = way(&self.system, &index.borrow());
            if let Err(error) = self.keep_pods(&mut keeper.older).await {
                keeper.problems.push((NOT_TRANSLATED, format!("{error:#}")));
            }
            match &known {
                Some(way) => self.keep_host(&mut keeper, way).await?,
                // Pods can call node ports meanwhile.
                None if keeper.uplink.is_none() => self.set_local_addresses(BTreeSet::new()).await?,
                None => {}
            }
            for (reason, problem) in &keeper.problems {
                self.events.warning(self.subject.clone(), reason, problem.clone());
            }
            let problems = Vec::from_iter(keeper.problems.drain(..).map(|(_, problem)| problem));
            if problems.is_empty() {
                self.advice.pass()
            } else {
                self.advice.fail(problems.join("\n"))
            }
            sleep(PAUSE).await;
            tokio::select! {
                changed = needs.changed() => changed?,
                () = async { drop(index.wait_for(|index| way(&self.system, index) != known).await) } => {}
                () = self.host_changed.notified() => {}
                () = sleep(CHECK) => {}
            }
        }
    }

    async fn keep_pods(&self, older: &mut OlderLinks) -> Result<()> {
        let Some(links) = &self.links else { return Ok(()) };
        let attachments = || self.system.attachments.all().into_iter().filter(|it| it.extra.is_none());
        let mut held = BTreeSet::from_iter(attachments().map(|it| it.wiring.mac));
        let is_main = |port: &&Port| port.holder.is_some() && port.interface().is_empty();
        if let Some(ledger) = self.index.borrow().ledger() {
            held.extend(ledger.ports.iter().filter(is_main).map(|port| port.mac.clone()));
        }
        let attached = older.attach(links, &held).await;
        // An attachment is on record before its link is, so looking again misses none that is new.
        links.retain(|mac| {
            held.contains(mac) || older.has(mac) || attachments().any(|it| it.wiring.mac == mac)
        })?;
        attached
    }

    async fn keep_host(self: &Arc<Self>, keeper: &mut Keeper, way: &Way) -> Result<()> {
        let (openings, health_checks, cluster_ips) = {
            let needs = self.needs.borrow();
            let Some(needs) = needs.as_ref() else { return Ok(()) };
            (needs.openings(), needs.health_checks(), needs.addresses.values().flatten().copied().collect())
        };
        let on_loopback = |(opening, target): (&Opening, &Target)| {
            let ip = opening.at.ip();
            *target != Target::Relay && ip.is_ipv4() && (ip.is_unspecified() || ip.is_loopback())
        };
        let wanted = Wanted {
            mac: way.mac.clone(),
            gateways: way.gateways.clone(),
            cluster_ips,
            forwarding: way.paired.clone(),
            links: self.links.clone(),
            node: self.node,
            routes_loopback: openings.iter().any(on_loopback),
            dir: self.system.dir.clone(),
        };
        let last = keeper.uplink.clone();
        match self.system.host.run(async move |handle| wanted.apply(handle, last.as_ref()).await).await {
            Ok(uplink) => keeper.uplink = Some(uplink),
            Err(error) => keeper.problems.push((NOT_TRANSLATED, format!("the node's own link: {error:#}"))),
        }
        let sources = [way.brought.as_slice(), &way.paired].concat();
        let local = keeper.uplink.as_ref().map(|uplink| uplink.addresses.clone()).unwrap_or_default();
        let own = local.iter().filter(|ip| !ip.is_loopback() && !sources.contains(ip));
        self.set_local_addresses(own.copied().collect()).await?;

        let policed = self.system.config.kubernetes.groups_driver != GroupsDriver::Default;
        let forwarding = Forwarding { openings, sources, policed, own: way.own.clone() };
        keeper.problems.extend(forwarding.problems().into_iter().map(|problem| (NOT_SERVED, problem)));
        if self.system.config.serves_node_ports() {
            let (wanted, written) = (forwarding.clone(), keeper.written.clone());
            match spawn_blocking(move || nftables::write(&wanted, written.as_ref(), &local)).await? {
                Ok(()) => keeper.written = Some(forwarding),
                Err(error) => {
                    keeper.problems.push((NOT_SERVED, format!("node ports are out of date: {error:#}")))
                }
            }
        }
        keeper.listeners.set(&health_checks).await;
        Ok(())
    }
}
