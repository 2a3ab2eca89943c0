//! Whether an address on a link answers ARP or neighbour discovery, in the namespace of the given handle.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use nix::errno::Errno;
use rtnetlink::{
    Handle,
    packet_route::neighbour::{NeighbourFlags, NeighbourMessage, NeighbourState},
};
use tokio::time::sleep;

use super::links::{self, tolerate};

/// Asks once, and listens for a quarter of a second. The kernel keeps the answer for the link's first packet.
pub async fn answers(handle: &Handle, ifname: &str, address: IpAddr) -> Result<bool> {
    let index = links::get(handle, ifname).await?.index;
    let mut ask = handle.neighbours().add(index, address).flags(NeighbourFlags::Use).replace();
    let entry = ask.message_mut().clone();
    // With an entry left from the last try, the kernel would ask only once a second.
    tolerate(Errno::ENOENT, handle.neighbours().del(entry.clone()).execute().await)?;
    ask.execute().await.with_context(|| format!("cannot ask for the neighbour {address}"))?;
    let is_answer = |it: &NeighbourMessage| {
        it.header.ifindex == index
            && it.header.state == NeighbourState::Reachable
            && it.attributes.contains(&entry.attributes[0])
    };
    for doublings in 0..8 {
        sleep(Duration::from_millis(1 << doublings)).await;
        let all: Vec<_> = handle.neighbours().get().execute().try_collect().await?;
        if all.iter().any(is_answer) {
            return Ok(true);
        }
    }
    Ok(false)
}
