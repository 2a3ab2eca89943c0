//! A port's links, through rtnetlink. Each function works in the namespace of the handle that it is given.

use std::{io, net::IpAddr, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::TryStreamExt;
use ipnet::IpNet;
use kuryr_records::ledger::Route;
use nix::errno::Errno;
use rtnetlink::{
    Handle, LinkBridge, LinkUnspec, LinkVeth, RouteMessageBuilder,
    packet_route::{
        address::{AddressAttribute, AddressFlags},
        link::{InfoData, InfoVeth, LinkAttribute, LinkFlags, LinkMessage, State},
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteScope},
    },
};
use tokio::time::{Instant, sleep};

use crate::{
    netns::Netns,
    wiring::{Tag, Wiring},
};

/// The kernel notices a carrier within a second.
const CARRIER_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default)]
pub struct Link {
    index: u32,
    pub name: String,
    pub mac: String,
    pub mtu: u32,
    up: bool,
    running: bool,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            up: message.header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::OperState(state) => link.running = state == State::Up,
                LinkAttribute::Address(bytes) => {
                    link.mac = bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":");
                }
                _ => {}
            }
        }
        link
    }
}

fn errno(error: &rtnetlink::Error) -> Option<Errno> {
    match error {
        rtnetlink::Error::NetlinkError(message) => Some(Errno::from_raw(-message.raw_code())),
        _ => None,
    }
}

pub async fn find(handle: &Handle, name: &str) -> Result<Option<Link>> {
    match std::pin::pin!(handle.link().get().match_name(name).execute()).try_next().await {
        Err(error) if errno(&error) == Some(Errno::ENODEV) => Ok(None),
        found => Ok(found.with_context(|| format!("cannot look up the link {name}"))?.map(Link::from)),
    }
}

pub async fn get(handle: &Handle, name: &str) -> Result<Link> {
    find(handle, name).await?.ok_or_else(|| anyhow!("the link {name} is missing"))
}

pub async fn all(handle: &Handle) -> Result<Vec<Link>> {
    Ok(handle.link().get().execute().map_ok(Link::from).try_collect().await?)
}

/// On the host: makes the port's links, with the pod's end down in `parking`.
pub async fn create(handle: &Handle, wiring: &Wiring, parking: &Netns) -> Result<()> {
    let tag = wiring.tag();
    let mac = wiring.mac.split(':').map(|byte| u8::from_str_radix(byte, 16)).collect::<Result<_, _>>();
    let mac = mac.with_context(|| format!("{:?} is not a MAC address", wiring.mac))?;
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
    handle
        .link()
        .add(bridge.build())
        .execute()
        .await
        .with_context(|| format!("cannot make the bridge {qbr}"))?;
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

fn sysctl(family: &str, link: &str, key: &str, value: &str) -> Result<()> {
    let path = format!("/proc/sys/net/{family}/conf/{link}/{key}");
    match std::fs::write(&path, value) {
        // The kernel has no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound && family == "ipv6" => Ok(()),
        written => written.with_context(|| format!("cannot write {path}")),
    }
}

/// On the host: removes the port's links. The pod's end goes with its peer, wherever it is.
pub async fn destroy(handle: &Handle, tag: &Tag) -> Result<()> {
    let [qbr, qvb, _] = tag.hybrid();
    // The veth goes last, as it is the trace by which an interrupted removal is found again.
    for name in [qvb, qbr, tag.tap()] {
        let Some(link) = find(handle, &name).await? else { continue };
        match handle.link().del(link.index).execute().await {
            Err(error) if errno(&error) == Some(Errno::ENODEV) => {}
            deleted => deleted.with_context(|| format!("cannot delete the link {name}"))?,
        }
    }
    Ok(())
}

/// In the parking namespace: moves the pod's end into its sandbox.
pub async fn hand_over(handle: &Handle, tag: &Tag, sandbox: &Netns, ifname: &str) -> Result<()> {
    let link = LinkUnspec::new_with_index(get(handle, &tag.parked()).await?.index)
        .setns_by_fd(sandbox.fd())
        .name(ifname);
    match handle.link().set(link.build()).execute().await {
        Err(error) if errno(&error) == Some(Errno::EEXIST) => {
            bail!("the sandbox already has a link named {ifname}")
        }
        moved => moved.context("cannot move the link into the sandbox"),
    }
}

/// In the sandbox.
pub async fn configure(handle: &Handle, ifname: &str, wiring: &Wiring) -> Result<()> {
    let index = get(handle, ifname).await?.index;
    let has_ipv6 = wiring.addresses.iter().any(|each| each.address.addr().is_ipv6());
    // Neighbours may remember another MAC for the address, from a port that had it before.
    sysctl("ipv4", ifname, "arp_notify", "1")?;
    sysctl("ipv6", ifname, "ndisc_notify", "1")?;
    // The ledger has all the addresses and routes, and Neutron has made sure that the MAC is unique.
    sysctl("ipv6", ifname, "accept_ra", "0")?;
    sysctl("ipv6", ifname, "accept_dad", "0")?;
    sysctl("ipv6", ifname, "disable_ipv6", if has_ipv6 { "0" } else { "1" })?;
    for address in wiring.addresses.iter().map(|each| each.address) {
        let mut request = handle.address().add(index, address.addr(), address.prefix_len());
        if address.addr().is_ipv6() {
            // Neutron has made sure that it is unique; a check would keep it unusable for a second.
            request.message_mut().attributes.push(AddressAttribute::Flags(AddressFlags::Nodad));
        }
        request.execute().await.with_context(|| format!("cannot add the address {address}"))?;
    }
    handle
        .link()
        .set(LinkUnspec::new_with_index(index).up().build())
        .execute()
        .await
        .context("cannot bring the link up")?;
    for route in &wiring.routes {
        match handle.route().add(route_message(index, route, wiring)?).execute().await {
            // An earlier interface of the pod leads there.
            Err(error) if errno(&error) == Some(Errno::EEXIST) && route.destination.prefix_len() > 0 => {}
            added => added.with_context(|| format!("cannot add the route to {}", route.destination))?,
        }
    }
    await_carrier(handle, ifname).await.map(drop)
}

fn route_message(index: u32, route: &Route, wiring: &Wiring) -> Result<RouteMessage> {
    let builder = RouteMessageBuilder::<IpAddr>::new().output_interface(index);
    let builder = builder.destination_prefix(route.destination.network(), route.destination.prefix_len())?;
    let on_subnet = |gateway| wiring.addresses.iter().any(|each| each.address.contains(&gateway));
    Ok(match route.gateway {
        None => builder.scope(RouteScope::Link).build(),
        Some(gateway) if on_subnet(gateway) => builder.gateway(gateway)?.build(),
        Some(gateway) => builder.gateway(gateway)?.onlink().build(),
    })
}

/// Until the kernel has noticed the carrier, a link drops what is sent through it.
pub async fn await_carrier(handle: &Handle, name: &str) -> Result<Link> {
    let deadline = Instant::now() + CARRIER_DEADLINE;
    loop {
        let link = get(handle, name).await?;
        if link.running {
            return Ok(link);
        }
        ensure!(Instant::now() < deadline, "the link {name} has no carrier");
        sleep(Duration::from_millis(1)).await;
    }
}

/// In the sandbox: fails with the first difference from what `configure` made.
pub async fn verify(handle: &Handle, ifname: &str, wiring: &Wiring) -> Result<()> {
    let link = get(handle, ifname).await?;
    ensure!(link.mac == wiring.mac, "{ifname} has the MAC {}, not {}", link.mac, wiring.mac);
    ensure!(link.up && link.running, "{ifname} is down");
    let addresses: Vec<_> =
        handle.address().get().set_link_index_filter(link.index).execute().try_collect().await?;
    for wanted in wiring.addresses.iter().map(|each| each.address) {
        let found = addresses.iter().any(|each| {
            each.header.prefix_len == wanted.prefix_len()
                && each.attributes.contains(&AddressAttribute::Address(wanted.addr()))
        });
        ensure!(found, "{ifname} has lost the address {wanted}");
    }
    for route in &wiring.routes {
        let family = RouteMessageBuilder::<IpAddr>::new().build();
        let present: Vec<_> = handle.route().get(family).execute().try_collect().await?;
        ensure!(
            present.iter().any(|each| leads_to(each, route.destination)),
            "the route to {} is gone",
            route.destination
        );
    }
    Ok(())
}

/// By any way: a chained plugin may have changed the next hop, or the table.
fn leads_to(route: &RouteMessage, destination: IpNet) -> bool {
    let attribute = RouteAttribute::Destination(RouteAddress::from(destination.network()));
    route.header.destination_prefix_length == destination.prefix_len()
        && (destination.prefix_len() == 0 || route.attributes.contains(&attribute))
}
