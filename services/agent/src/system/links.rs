//! Links, through rtnetlink. Each function works in the namespace of the handle that it is given.

use std::{io, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::TryStreamExt;
use nix::errno::Errno;
use rtnetlink::{
    Handle, LinkUnspec,
    packet_route::link::{InfoData, InfoVlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage, State},
};
use tokio::time::{Instant, sleep};

use crate::system::netns::Netns;

/// The kernel notices a veth's carrier within a second. A card takes longer.
const CARRIER_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mac: String,
    pub mtu: u32,
    pub up: bool,
    pub running: bool,
    /// The index of the link that it sits on, or of its peer, which may be in another namespace.
    pub parent: Option<u32>,
    pub vlan: Option<u16>,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let (index, flags) = (message.header.index, message.header.flags);
        let mut link = Self { index, up: flags.contains(LinkFlags::Up), ..Self::default() };
        // Not every driver reports a state of its own.
        let has_carrier = flags.contains(LinkFlags::LowerUp);
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Link(index) => link.parent = Some(index),
                LinkAttribute::OperState(state) => {
                    link.running = state == State::Up || (state == State::Unknown && has_carrier)
                }
                LinkAttribute::Address(bytes) => link.mac = mac_text(&bytes),
                LinkAttribute::LinkInfo(infos) => link.vlan = infos.iter().find_map(vlan_id),
                _ => {}
            }
        }
        link
    }
}

fn vlan_id(info: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vlan(data)) = info else { return None };
    data.iter().find_map(|each| if let InfoVlan::Id(id) = each { Some(*id) } else { None })
}

pub fn mac_text(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
}

pub fn mac_bytes(mac: &str) -> Result<Vec<u8>> {
    let bytes = mac.split(':').map(|byte| u8::from_str_radix(byte, 16)).collect::<Result<_, _>>();
    bytes.with_context(|| format!("{mac:?} is not a MAC address"))
}

pub fn errno(error: &rtnetlink::Error) -> Option<Errno> {
    match error {
        rtnetlink::Error::NetlinkError(message) => Some(Errno::from_raw(-message.raw_code())),
        _ => None,
    }
}

/// Counts one error as success.
pub fn tolerate(expected: Errno, result: Result<(), rtnetlink::Error>) -> Result<(), rtnetlink::Error> {
    result.or_else(|error| if errno(&error) == Some(expected) { Ok(()) } else { Err(error) })
}

impl Netns {
    pub async fn link(&self, name: String) -> Result<Option<Link>> {
        self.run(async move |handle| find(handle, &name).await).await
    }

    pub async fn links(&self) -> Result<Vec<Link>> {
        self.run(async |handle| all(handle).await).await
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

/// The link that the MAC is first of all for: VLAN links take their parent's.
pub async fn with_mac(handle: &Handle, mac: &str) -> Result<Option<Link>> {
    let alike = all(handle).await?.into_iter().filter(|link| link.mac == mac && link.vlan.is_none());
    Ok(alike.min_by_key(|link| link.index))
}

pub async fn delete(handle: &Handle, link: &Link) -> Result<()> {
    let deleted = tolerate(Errno::ENODEV, handle.link().del(link.index).execute().await);
    deleted.with_context(|| format!("cannot delete the link {}", link.name))
}

/// Gives a link a new name in a sandbox, and moves it there if need be.
pub async fn hand_over(handle: &Handle, name: &str, sandbox: &Netns, ifname: &str) -> Result<()> {
    let link =
        LinkUnspec::new_with_index(get(handle, name).await?.index).setns_by_fd(sandbox.fd()).name(ifname);
    match handle.link().set(link.build()).execute().await {
        Err(error) if errno(&error) == Some(Errno::EEXIST) => {
            bail!("the sandbox already has a link named {ifname}")
        }
        moved => moved.context("cannot move the link into the sandbox"),
    }
}

pub fn sysctl(family: &str, link: &str, key: &str, value: &str) -> Result<()> {
    let path = format!("/proc/sys/net/{family}/conf/{link}/{key}");
    match std::fs::write(&path, value) {
        // The kernel has no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound && family == "ipv6" => Ok(()),
        written => written.with_context(|| format!("cannot write {path}")),
    }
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
