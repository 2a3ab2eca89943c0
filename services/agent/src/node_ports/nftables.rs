//! The little of nfnetlink that one NAT table needs. The numbers are those of `linux/netfilter/nf_tables.h`.
//!
//! The image has no `nft`, and the crates that can express NAT link a C library or are under the GPL.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt::SndBufForce},
};

use super::plan::Family;

const SUBSYSTEM: u16 = 10;
const INET: u8 = 1;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NLMSG_ERROR: u16 = 2;

const NEW_TABLE: u16 = 0;
const GET_TABLE: u16 = 1;
const DELETE_TABLE: u16 = 2;
const NEW_CHAIN: u16 = 3;
const NEW_RULE: u16 = 6;
const NEW_SET: u16 = 9;
const NEW_ELEMENTS: u16 = 12;

const REQUEST: u16 = 0x1;
const ACK: u16 = 0x4;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;

/// The first register, of 16 bytes, and what follows its first four bytes and all of it.
const FIRST: u32 = 1;
const AFTER_FOUR: u32 = 9;
const AFTER_SIXTEEN: u32 = 2;
/// Parallel connections then do not race for one source port.
const FULLY_RANDOM: u32 = 0x10;
/// An attribute holds less than 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 512;

/// Netlink attributes, by their numbers.
#[derive(Default)]
struct Attributes(Vec<u8>);

impl Attributes {
    fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(4 + value.len()).expect("an attribute below 64 KiB");
        self.0.extend([&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | 0x8000, &inner.0)
    }

    fn data(self, kind: u16, value: &[u8]) -> Self {
        self.nested(kind, new().bytes(1, value))
    }

    fn list(self, kind: u16, items: impl IntoIterator<Item = Self>) -> Self {
        self.nested(kind, items.into_iter().fold(new(), |list, item| list.nested(1, item)))
    }
}

fn new() -> Attributes {
    Attributes::default()
}

fn message(kind: u16, flags: u16, family: u8, resource: u16, body: Attributes) -> Vec<u8> {
    let length = (20 + body.0.len() as u32).to_ne_bytes();
    let (kind, flags) = (kind.to_ne_bytes(), (flags | REQUEST).to_ne_bytes());
    [&length[..], &kind, &flags, &[0; 8], &[family, 0], &resource.to_be_bytes(), &body.0].concat()
}

fn command(kind: u16, flags: u16, body: Attributes) -> Vec<u8> {
    message(SUBSYSTEM << 8 | kind, flags, INET, 0, body)
}

#[derive(Clone, Copy)]
pub enum Hook {
    Prerouting = 0,
    Output = 3,
    Postrouting = 4,
}

impl Hook {
    fn chain(self) -> &'static str {
        match self {
            Self::Prerouting => "prerouting",
            Self::Output => "output",
            Self::Postrouting => "postrouting",
        }
    }
}

/// What a set holds. The kernel needs only the length; `nft list` needs the ID.
#[derive(Clone, Copy)]
pub struct Type {
    id: u32,
    length: u32,
}

impl Type {
    pub const IPV4: Self = Self { id: 7, length: 4 };
    pub const IPV6: Self = Self { id: 8, length: 16 };
    /// These two have the length that they take in a concatenation.
    pub const PROTOCOL: Self = Self { id: 12, length: 4 };
    pub const PORT: Self = Self { id: 13, length: 4 };

    pub fn then(self, next: Self) -> Self {
        Self { id: self.id << 6 | next.id, length: self.length + next.length }
    }
}

pub enum Expression<'a> {
    Is(Family),
    /// The address does not begin with these bytes.
    DestinationOutside(Family, Vec<u8>),
    DestinationIn(Family, &'a str),
    ToLocalAddress,
    LeavesBy(&'a str),
    WasDnatted,
    /// By a map from protocol and port to address and port.
    DnatBy(Family, &'a str),
    Snat(Family, Vec<u8>),
    Masquerade,
}

impl Family {
    fn number(self) -> u8 {
        if self == Self::V4 { 2 } else { 10 }
    }

    /// The offset and the length of the destination in the header.
    fn destination(self) -> (u32, u32) {
        if self == Self::V4 { (16, 4) } else { (24, 16) }
    }
}

impl Expression<'_> {
    fn instructions(&self) -> Vec<Attributes> {
        let (nfproto, l4proto, oifname, network, transport) = (15, 16, 7, 1, 2);
        let op = |name, arguments| new().text(1, name).nested(2, arguments);
        let meta = |key| op("meta", new().number(1, FIRST).number(2, key));
        let load = |register, base, (offset, length)| {
            op("payload", new().number(1, register).number(2, base).number(3, offset).number(4, length))
        };
        let equals = |value: &[u8]| op("cmp", new().number(1, FIRST).number(2, 0).data(3, value));
        let differs = |value: &[u8]| op("cmp", new().number(1, FIRST).number(2, 1).data(3, value));
        let nat =
            |kind, family: &Family| new().number(1, kind).number(2, family.number().into()).number(3, FIRST);
        match self {
            Self::Is(family) => vec![meta(nfproto), equals(&[family.number()])],
            Self::DestinationOutside(family, start) => {
                vec![load(FIRST, network, (family.destination().0, start.len() as u32)), differs(start)]
            }
            Self::DestinationIn(family, set) => {
                vec![
                    load(FIRST, network, family.destination()),
                    op("lookup", new().text(1, set).number(2, FIRST)),
                ]
            }
            Self::ToLocalAddress => {
                let (address_type, of_destination, local) = (3, 2, 2u32);
                let fib = new().number(1, FIRST).number(2, address_type).number(3, of_destination);
                vec![op("fib", fib), equals(&local.to_ne_bytes())]
            }
            Self::LeavesBy(link) => vec![meta(oifname), equals(format!("{link:\0<16}").as_bytes())],
            Self::WasDnatted => {
                let (status, dnat) = (2, 0x20u32);
                let mask = new().number(1, FIRST).number(2, FIRST).number(3, 4).data(4, &dnat.to_ne_bytes());
                let ct = op("ct", new().number(1, FIRST).number(2, status));
                vec![ct, op("bitwise", mask.data(5, &[0; 4])), differs(&[0; 4])]
            }
            Self::DnatBy(family, map) => vec![
                meta(l4proto),
                load(AFTER_FOUR, transport, (2, 2)),
                op("lookup", new().text(1, map).number(2, FIRST).number(3, FIRST)),
                op(
                    "nat",
                    nat(1, family).number(5, if *family == Family::V4 { AFTER_FOUR } else { AFTER_SIXTEEN }),
                ),
            ],
            Self::Snat(family, address) => vec![
                op("immediate", new().number(1, FIRST).data(2, address)),
                op("nat", nat(0, family).number(7, FULLY_RANDOM)),
            ],
            Self::Masquerade => vec![op("masq", new().number(1, FULLY_RANDOM))],
        }
    }
}

/// Changes to one table of the family `inet`, which take effect all at once or not at all.
pub struct Batch {
    table: &'static str,
    messages: Vec<u8>,
}

impl Batch {
    pub fn deleting(table: &'static str) -> Self {
        let mut batch = Self { table, messages: message(BATCH_BEGIN, 0, 0, SUBSYSTEM, new()) };
        // Deleting what is not there would fail the batch.
        batch.add(NEW_TABLE, CREATE | ACK, |body| body);
        batch.add(DELETE_TABLE, 0, |body| body);
        batch
    }

    pub fn replacing(table: &'static str) -> Self {
        let mut batch = Self::deleting(table);
        batch.add(NEW_TABLE, CREATE, |body| body);
        batch
    }

    /// In each command, the first attribute names the table.
    fn add(&mut self, kind: u16, flags: u16, rest: impl FnOnce(Attributes) -> Attributes) {
        self.messages.extend(command(kind, flags, rest(new().text(1, self.table))));
    }

    pub fn nat_chain(&mut self, hook: Hook, priority: i32) {
        let place = new().number(1, hook as u32).number(2, priority.cast_unsigned());
        self.add(NEW_CHAIN, CREATE, |body| body.text(3, hook.chain()).nested(4, place).text(7, "nat"));
    }

    pub fn rule(&mut self, hook: Hook, expressions: &[Expression]) {
        let instructions = expressions.iter().flat_map(Expression::instructions);
        self.add(NEW_RULE, CREATE | APPEND, |body| body.text(2, hook.chain()).list(4, instructions));
    }

    /// A map if it has a type of values; else the entries' values are ignored.
    pub fn set(&mut self, name: &str, key: Type, value: Option<Type>, entries: Vec<(Vec<u8>, Vec<u8>)>) {
        let (id, is_map) = (self.messages.len() as u32, 0x8);
        self.add(NEW_SET, CREATE, |body| {
            let body = body.text(2, name).number(4, key.id).number(5, key.length).number(10, id);
            match value {
                Some(value) => body.number(3, is_map).number(6, value.id).number(7, value.length),
                None => body,
            }
        });
        for entries in entries.chunks(ELEMENTS_PER_MESSAGE) {
            let elements = entries.iter().map(|(key, data)| match value {
                Some(_) => new().data(1, key).data(2, data),
                None => new().data(1, key),
            });
            self.add(NEW_ELEMENTS, CREATE, |body| body.text(2, name).list(3, elements));
        }
    }

    pub fn commit(mut self) -> Result<()> {
        self.messages.extend(message(BATCH_END, 0, 0, SUBSYSTEM, new()));
        exchange(&self.messages).with_context(|| format!("cannot write the nftables table {}", self.table))
    }
}

pub fn exists(table: &str) -> Result<bool> {
    match exchange(&command(GET_TABLE, ACK, new().text(1, table))) {
        Err(error) if error.downcast_ref() == Some(&Errno::ENOENT) => Ok(false),
        found => found.map(|()| true).context("cannot read nftables"),
    }
}

/// The kernel does all its work within the send, so every reply is there afterwards.
fn exchange(messages: &[u8]) -> Result<()> {
    let protocol = SockProtocol::NetlinkNetFilter;
    let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    // A batch must go in one piece.
    socket::setsockopt(&socket, SndBufForce, &messages.len())?;
    socket::send(socket.as_raw_fd(), messages, MsgFlags::empty())?;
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
