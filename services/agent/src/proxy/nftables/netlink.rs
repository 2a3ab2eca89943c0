//! Messages of nfnetlink, which nftables and connection tracking share.
//!
//! The image has no `nft`, and the crates that can express NAT link a C library or are under the GPL.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Result, ensure};
use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt::SndBufForce},
};
use rtnetlink::packet_core::{NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator};

const REQUEST: u16 = 0x1;
pub const ACK: u16 = 0x4;
pub const DUMP: u16 = 0x300;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
pub const NESTED: u16 = 0x8000;

/// Netlink attributes, by their numbers.
#[derive(Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(4 + value.len()).expect("an attribute below 64 KiB");
        self.0.extend([&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }

    pub fn data(self, kind: u16, value: &[u8]) -> Self {
        self.nested(kind, new().bytes(1, value))
    }

    pub fn list(self, kind: u16, items: impl IntoIterator<Item = Self>) -> Self {
        self.nested(kind, items.into_iter().fold(new(), |list, item| list.nested(1, item)))
    }
}

pub fn new() -> Attributes {
    Attributes::default()
}

pub fn message(kind: u16, flags: u16, family: u8, resource: u16, body: Attributes) -> Vec<u8> {
    let length = (20 + body.0.len() as u32).to_ne_bytes();
    let (kind, flags) = (kind.to_ne_bytes(), (flags | REQUEST).to_ne_bytes());
    [&length[..], &kind, &flags, &[0; 8], &[family, 0], &resource.to_be_bytes(), &body.0].concat()
}

/// The value of one among a series of attributes.
pub fn attribute(all: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(all).flatten().find(|each| each.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

fn send(messages: &[u8]) -> Result<OwnedFd> {
    let protocol = SockProtocol::NetlinkNetFilter;
    let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    // A batch must go in one piece.
    socket::setsockopt(&socket, SndBufForce, &messages.len())?;
    socket::send(socket.as_raw_fd(), messages, MsgFlags::empty())?;
    Ok(socket)
}

/// Gives each entry's family and attributes to `take`.
pub fn dump(request: &[u8], mut take: impl FnMut(u8, &[u8])) -> Result<()> {
    let (socket, mut buffer) = (send(request)?, vec![0; 1 << 16]);
    loop {
        let length = socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let reply = NetlinkBuffer::new_checked(rest)?;
            match (reply.message_type(), reply.payload().split_first_chunk::<4>()) {
                (NLMSG_DONE, _) | (_, None) => return Ok(()),
                (NLMSG_ERROR, Some((code, _))) => {
                    return Err(Errno::from_raw(-i32::from_ne_bytes(*code)).into());
                }
                (_, Some((header, attributes))) => take(header[0], attributes),
            }
            rest = rest.get((reply.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// The kernel does all its work within the send, so every reply is there afterwards.
pub fn exchange(messages: &[u8]) -> Result<()> {
    let socket = send(messages)?;
    // Each reply comes alone, and only its start matters.
    let (mut reply, mut acknowledged) = ([0; 20], false);
    loop {
        match socket::recv(socket.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN) => break,
            received => received?,
        };
        let [_, _, _, _, kind_0, kind_1, .., a, b, c, d] = reply;
        if u16::from_ne_bytes([kind_0, kind_1]) == NLMSG_ERROR {
            match i32::from_ne_bytes([a, b, c, d]) {
                0 => acknowledged = true,
                code => return Err(Errno::from_raw(-code).into()),
            }
        }
    }
    ensure!(acknowledged, "the kernel did not answer");
    Ok(())
}
