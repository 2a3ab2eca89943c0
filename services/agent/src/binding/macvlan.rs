//! An allowed address pair of the VM's port: a MACVLAN link.

use std::{net::IpAddr, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use kuryr_records::ledger::Route;
use rtnetlink::{LinkMacVlan, packet_route::link::MacVlanMode};

use super::{Binding, stacked};
use crate::{
    index::wiring::Wiring,
    system::{Locked, addressing, attachments::Attachment, links::Link, netns::Netns},
};

pub struct Macvlan;

#[async_trait]
impl Binding for Macvlan {
    async fn add(&self, port: &Locked<'_>, attachment: &Attachment, sandbox: &Netns) -> Result<Option<Link>> {
        let parent = stacked::parent(port, &attachment.wiring).await?.index;
        let own = addresses_of(port, parent).await?;
        let mut detoured = attachment.clone();
        detoured.wiring.routes.extend(detours(&attachment.wiring, &own));
        if port.system.config.kubernetes.octavia_provider.as_deref() == Some("ovn") {
            detoured.wiring.routes.extend(subnets_by_router(&attachment.wiring));
        }
        stacked::add(port, LinkMacVlan::new("", parent, MacVlanMode::Bridge), &detoured, sandbox).await?;
        route_to_pod(port, parent, &own, attachment.wiring.clone()).await.map(|()| None)
    }

    async fn mend(&self, port: &Locked<'_>, Attachment { wiring, .. }: &Attachment) -> Result<bool> {
        let parent = stacked::parent(port, wiring).await?.index;
        route_to_pod(port, parent, &addresses_of(port, parent).await?, wiring.clone()).await.map(|()| false)
    }

    /// systemd-networkd drops others' routes from the links that it configures, and kubelet's probes then fail.
    fn upkeep(&self) -> Option<Duration> {
        Some(Duration::from_secs(2))
    }

    async fn del(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<()> {
        let wiring = attachment.wiring.clone();
        stacked::del(port, &wiring).await?;
        let Some(Link { index, .. }) = stacked::find_parent(port, &wiring).await? else { return Ok(()) };
        let (host, routes) = (&port.system.host, to_pod(&wiring));
        host.run(async move |handle| addressing::delete_routes(handle, index, &routes, &wiring).await).await
    }
}

async fn addresses_of(port: &Locked<'_>, parent: u32) -> Result<Vec<IpAddr>> {
    let own = port.system.host.run(async move |handle| addressing::addresses(handle, parent).await).await?;
    Ok(own.iter().filter_map(addressing::address_of).collect())
}

async fn route_to_pod(port: &Locked<'_>, parent: u32, own: &[IpAddr], wiring: Wiring) -> Result<()> {
    let routes = if detours(&wiring, own).is_empty() { Vec::new() } else { to_pod(&wiring) };
    port.system
        .host
        .run(async move |handle| addressing::add_routes(handle, parent, &routes, &wiring).await)
        .await
}

/// A MACVLAN link and its parent do not hear each other, so on one subnet kubelet and the pod talk by way of
/// the router. These are the routes to those of `peers` that need it.
fn detours(wiring: &Wiring, peers: &[IpAddr]) -> Vec<Route> {
    let detour = |peer: &IpAddr| {
        let subnet = wiring.addresses.iter().find(|each| each.address.contains(peer))?;
        Some(Route { destination: (*peer).into(), gateway: Some(subnet.gateway?) })
    };
    peers.iter().filter_map(detour).collect()
}

fn to_pod(wiring: &Wiring) -> Vec<Route> {
    detours(wiring, &Vec::from_iter(wiring.addresses.iter().map(|each| each.address.addr())))
}

/// OVN's load balancers keep the client's address. A backend that answered a client on the same VM directly
/// would bypass them, so these routes, each more specific than the subnet's own, lead all through the router.
fn subnets_by_router(wiring: &Wiring) -> impl Iterator<Item = Route> {
    let routed = wiring.addresses.iter().filter(|each| each.gateway.is_some());
    routed.flat_map(|each| {
        let halves = each.address.trunc().subnets(each.address.prefix_len() + 1).into_iter().flatten();
        halves.map(|destination| Route { destination, gateway: each.gateway })
    })
}
