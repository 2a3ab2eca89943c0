//! A veth to the node's Open vSwitch, directly or by way of a Linux bridge.

use anyhow::{Context, Result};
use async_trait::async_trait;
use rtnetlink::{
    Handle, LinkBridge, LinkUnspec, LinkVeth,
    packet_route::link::{InfoData, InfoVeth, LinkMessage},
};

use super::{Binding, configure_link};
use crate::{
    index::wiring::{Tag, Wiring},
    system::{
        Locked, System,
        attachments::Attachment,
        links::{self, Link, get, sysctl},
        netns::Netns,
    },
};

pub struct Veth;

#[async_trait]
impl Binding for Veth {
    /// Leaves the port on the switch with a link that no pod has ever had.
    async fn park(&self, port: &Locked<'_>, wiring: &Wiring) -> Result<()> {
        let System { switch, host, .. } = port.system;
        // The interface is made last, so it vouches for all the links.
        let plugged = {
            let state = switch.state.borrow();
            state.connected()?;
            state.interface(wiring).is_some_and(|interface| interface.ours)
        };
        if plugged
            && port.parked_link().await?.is_some_and(|link| link.mac == wiring.mac && link.mtu == wiring.mtu)
        {
            return Ok(());
        }
        switch.unplug(&port.tag).await?;
        let (parking, wanted) = (port.system.parking().await?.clone(), wiring.clone());
        host.run(async move |handle| create(handle, &wanted, &parking).await).await?;
        switch.plug_afresh(wiring, None).await
    }

    async fn add(&self, port: &Locked<'_>, attachment: &Attachment, sandbox: &Netns) -> Result<Option<Link>> {
        let (parked, target, name) = (port.tag.parked(), sandbox.clone(), attachment.link_name().to_owned());
        let parking = port.system.parking().await?;
        parking.run(async move |handle| links::hand_over(handle, &parked, &target, &name).await).await?;
        configure_link(attachment, sandbox).await?;
        let tap = port.tag.tap();
        port.system.host.run(async move |handle| links::await_carrier(handle, &tap).await.map(Some)).await
    }

    async fn mend(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<bool> {
        let switch = &port.system.switch;
        let missing = switch.state.borrow().interface(&attachment.wiring).is_none();
        if !missing || port.host_link().await?.is_none() {
            return Ok(false);
        }
        switch.plug(&attachment.wiring, None).await.map(|()| true)
    }

    async fn del(&self, port: &Locked<'_>, _: &Attachment) -> Result<()> {
        port.cut_off().await
    }
}

/// On the host: makes the port's links anew, with the pod's end down in `parking`.
async fn create(handle: &Handle, wiring: &Wiring, parking: &Netns) -> Result<()> {
    let tag = wiring.tag();
    destroy(handle, &tag).await?;
    let mac = links::mac_bytes(&wiring.mac)?;
    let inner =
        LinkUnspec::new_with_name(&tag.parked()).address(mac).mtu(wiring.mtu).setns_by_fd(parking.fd());
    add_veth(handle, &tag.tap(), inner.build(), wiring.mtu).await?;
    if !wiring.hybrid {
        return bring_up(handle, &tag.tap(), None).await.map(drop);
    }
    // With no ageing the bridge floods like a hub, so it can never hold a stale address.
    let [qbr, qvb, qvo] = tag.hybrid();
    let bridge =
        LinkBridge::new(&qbr).down().ageing_time(0).forward_delay(0).mcast_snooping(false).mtu(wiring.mtu);
    let added = handle.link().add(bridge.build()).execute().await;
    added.with_context(|| format!("cannot make the bridge {qbr}"))?;
    add_veth(handle, &qvb, LinkUnspec::new_with_name(&qvo).mtu(wiring.mtu).build(), wiring.mtu).await?;
    let bridge = bring_up(handle, &qbr, None).await?;
    bring_up(handle, &qvo, None).await?;
    bring_up(handle, &qvb, Some(bridge)).await?;
    bring_up(handle, &tag.tap(), Some(bridge)).await.map(drop)
}

async fn add_veth(handle: &Handle, name: &str, peer: LinkMessage, mtu: u32) -> Result<()> {
    let veth = LinkVeth::new(name, "").mtu(mtu).set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
    handle.link().add(veth.build()).execute().await.with_context(|| format!("cannot make the veth {name}"))
}

/// The host's stack must neither speak on these links nor listen: under the userspace datapath it gets a copy
/// of every frame, which no security group has seen.
async fn bring_up(handle: &Handle, name: &str, bridge: Option<u32>) -> Result<u32> {
    sysctl("ipv6", name, "disable_ipv6", "1")?;
    // On a link with no address, the reverse path check drops all IPv4.
    sysctl("ipv4", name, "rp_filter", "1")?;
    let index = get(handle, name).await?.index;
    let mut link = LinkUnspec::new_with_index(index).arp(false).up();
    if let Some(bridge) = bridge {
        link = link.controller(bridge);
    }
    handle.link().set(link.build()).execute().await.with_context(|| format!("cannot bring {name} up"))?;
    Ok(index)
}

/// On the host: removes the port's links. The pod's end goes with its peer, wherever it is.
pub async fn destroy(handle: &Handle, tag: &Tag) -> Result<()> {
    let [qbr, qvb, _] = tag.hybrid();
    // The veth goes last, as it is the trace by which an interrupted removal is found again.
    for name in [qvb, qbr, tag.tap()] {
        if let Some(link) = links::find(handle, &name).await? {
            links::delete(handle, &link).await?;
        }
    }
    Ok(())
}
