//! Makes the kernel forget tracked connections. The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use nix::errno::Errno;

use super::netlink::{self, ACK, DUMP, attribute, message, new};
use crate::proxy::plan::UDP;

const GET: u16 = 1 << 8 | 1;
const DELETE: u16 = 1 << 8 | 2;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ID: u16 = 12;

pub struct Connection {
    pub called: SocketAddr,
    /// Where the call has been sent.
    pub answering: SocketAddr,
}

/// A UDP tuple's source, for the `end` 0, or its destination, for 1.
fn end(tuple: &[u8], end: u16) -> Option<SocketAddr> {
    let (addresses, protocol) = (attribute(tuple, 1)?, attribute(tuple, 2)?);
    let ipv4 =
        attribute(addresses, 1 + end).and_then(|bytes| <[u8; 4]>::try_from(bytes).ok()).map(IpAddr::from);
    let ipv6 = || <[u8; 16]>::try_from(attribute(addresses, 3 + end)?).ok().map(IpAddr::from);
    let port = u16::from_be_bytes(attribute(protocol, 2 + end)?.try_into().ok()?);
    (attribute(protocol, 1)? == [UDP]).then_some(SocketAddr::new(ipv4.or_else(ipv6)?, port))
}

pub fn forget_udp(is_outdated: impl Fn(&Connection) -> bool) -> Result<()> {
    let deletion = |family: u8, body: &[u8]| {
        let original = attribute(body, ORIGINAL)?;
        let connection =
            Connection { called: end(original, 1)?, answering: end(attribute(body, REPLY)?, 0)? };
        let which = new().bytes(ORIGINAL | netlink::NESTED, original).bytes(ID, attribute(body, ID)?);
        is_outdated(&connection).then(|| message(DELETE, ACK, family, 0, which))
    };
    let mut deletions = Vec::new();
    netlink::dump(&message(GET, DUMP, 0, 0, new()), |family, body| deletions.extend(deletion(family, body)))
        .context("cannot list tracked connections")?;
    for deletion in deletions {
        match netlink::exchange(&deletion) {
            Err(error) if error.downcast_ref() == Some(&Errno::ENOENT) => {}
            deleted => deleted.context("cannot delete a tracked connection")?,
        }
    }
    Ok(())
}

pub fn is_at_work() -> bool {
    std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count")
        .is_ok_and(|count| count.trim() != "0")
}
