//! The node's way into the cloud: the link on which its own calls, and those to its node ports, are translated.

use std::{
    collections::BTreeSet,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use kuryr_bpf::{RELAY_V4, RELAY_V6};
use rtnetlink::Handle;

use super::{
    ebpf::{filters, links::Links},
    plan::anywhere,
    routes::{self, Route},
};
use crate::system::{addressing, files, links};

/// In the runtime directory, which like an address lasts until a reboot: those that the proxy has put on the link.
const FORWARDING: &str = "forwarding.json";

pub fn relay_range(like: IpAddr) -> IpNet {
    let (address, length) = if like.is_ipv4() { (RELAY_V4.into(), 24) } else { (RELAY_V6.into(), 120) };
    IpNet::new_assert(address, length)
}

pub struct Wanted {
    /// Of the host's port. Without one, the link is that by which the node sends to cluster IPs.
    pub mac: Option<String>,
    pub gateways: Vec<IpAddr>,
    pub cluster_ips: BTreeSet<IpAddr>,
    /// Addresses that the link must have, besides those that came with it.
    pub forwarding: Vec<IpAddr>,
    /// `None` if the node does not translate.
    pub links: Option<Links>,
    pub node: u64,
    /// A hostPort is open on 127.0.0.1.
    pub routes_loopback: bool,
    pub dir: PathBuf,
}

#[derive(Clone)]
pub struct Uplink {
    link: Option<u32>,
    /// Of all the node's links.
    pub addresses: BTreeSet<IpAddr>,
    routes_loopback: bool,
}

impl Wanted {
    async fn find_link(&self, handle: &Handle) -> Result<Option<links::Link>> {
        if let Some(mac) = &self.mac {
            return links::with_mac(handle, mac).await;
        }
        let Some(first) = self.cluster_ips.first() else { return Ok(None) };
        let Some(route) = routes::toward(handle, *first).await else { return Ok(None) };
        Ok(links::all(handle).await?.into_iter().find(|link| link.index == route.link))
    }

    /// `last` is what the last call gave.
    pub async fn apply(&self, handle: &Handle, last: Option<&Uplink>) -> Result<Uplink> {
        let link = self.find_link(handle).await?.filter(|link| link.up);
        let index = link.as_ref().map(|link| link.index);
        set_forwarding(handle, index, &self.forwarding, &self.dir).await?;
        let mut uplink = Uplink { link: index, addresses: addresses(handle).await?, routes_loopback: false };
        let (Some(link), Some(links)) = (link, &self.links) else { return Ok(uplink) };
        let is_new = last.is_none_or(|last| last.link != index);
        if is_new {
            release(handle, index).await?;
        }
        let present = routes::all(handle).await?;
        let mut known = routes::of_link(&present, link.index);
        let mut needed = BTreeSet::new();
        for family in [RELAY_V4.into(), RELAY_V6.into()] {
            let is_alike = |address: &IpAddr| address.is_ipv4() == IpAddr::is_ipv4(&family);
            let mut gateways = self.gateways.iter().chain(known.values().flatten());
            let Some(gateway) = gateways.find(|it| is_alike(it)).copied() else { continue };
            // A packet has to be routed to the link before the program sees it.
            let covers = IpNet::aggregate(&known.keys().copied().collect());
            let is_bare = |ip: &&IpAddr| is_alike(ip) && !covers.iter().any(|net| net.contains(*ip));
            let bare = self.cluster_ips.iter().filter(is_bare);
            let destinations = bare.map(|ip| IpNet::from(*ip)).chain([relay_range(family)]);
            let route =
                |destination| Route { destination, gateway: Some(gateway), link: link.index, is_ours: true };
            needed.extend(destinations.map(route));
            // Every backend is reached by this link, since only here are its replies restored.
            known.entry(IpNet::new_assert(anywhere(family), 0)).or_insert(Some(gateway));
        }
        links.attach(handle, &link, self.node, &known).await?;
        let ours = BTreeSet::from_iter(present.into_iter().filter(|route| route.is_ours));
        for route in ours.difference(&needed) {
            route.delete(handle).await?;
        }
        for route in needed.difference(&ours) {
            route.add(handle).await?;
        }
        // The program drops what neighbours send to or from such addresses.
        uplink.routes_loopback = self.routes_loopback;
        if is_new || last.is_some_and(|last| last.routes_loopback != self.routes_loopback) {
            let value = if self.routes_loopback { "1" } else { "0" };
            links::sysctl("ipv4", &link.name, "route_localnet", value)?;
        }
        Ok(uplink)
    }
}

async fn addresses(handle: &Handle) -> Result<BTreeSet<IpAddr>> {
    let messages: Vec<_> = handle.address().get().execute().try_collect().await?;
    Ok(messages.iter().filter_map(addressing::address_of).collect())
}

/// Takes the program and the proxy's routes off every link of the host but one.
pub async fn release(handle: &Handle, kept: Option<u32>) -> Result<()> {
    for route in routes::all(handle).await?.iter().filter(|route| route.is_ours && Some(route.link) != kept) {
        route.delete(handle).await?;
    }
    for link in links::all(handle).await?.iter().filter(|link| Some(link.index) != kept) {
        if filters::find(handle, link.index).await?.is_some() {
            links::sysctl("ipv4", &link.name, "route_localnet", "0")?;
            filters::detach(handle, link.index).await?;
        }
    }
    Ok(())
}

/// The node must answer for these addresses, or the replies to what it has forwarded would not come back.
pub async fn set_forwarding(handle: &Handle, link: Option<u32>, wanted: &[IpAddr], dir: &Path) -> Result<()> {
    let path = dir.join(FORWARDING);
    let added: Vec<IpAddr> =
        fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    if added.is_empty() && wanted.is_empty() {
        return Ok(());
    }
    let mut missing = BTreeSet::from_iter(wanted);
    for message in handle.address().get().execute().try_collect::<Vec<_>>().await? {
        let Some(address) = addressing::address_of(&message) else { continue };
        if !missing.remove(&address) && added.contains(&address) {
            handle.address().del(message).execute().await.context("cannot delete a forwarding address")?;
        }
    }
    if wanted.is_empty() {
        return files::remove(&path);
    } else if added != wanted {
        files::write(&path, &serde_json::to_string(wanted)?)?;
    }
    for (index, address) in link.into_iter().flat_map(|index| missing.iter().map(move |it| (index, **it))) {
        addressing::add_address(handle, index, address.into(), true).await?;
    }
    Ok(())
}
