//! The little of nftables that one NAT table needs. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::{fmt, net::IpAddr};

use anyhow::{Context, Result};
use nix::errno::Errno;

use super::netlink::{ACK, APPEND, Attributes, CREATE, exchange, message, new};

const SUBSYSTEM: u16 = 10;
const INET: u8 = 1;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;

const NEW_TABLE: u16 = 0;
const GET_TABLE: u16 = 1;
const DELETE_TABLE: u16 = 2;
const NEW_CHAIN: u16 = 3;
const NEW_RULE: u16 = 6;
const NEW_SET: u16 = 9;
const NEW_ELEMENTS: u16 = 12;

/// The first register, of 16 bytes, and what follows its first four bytes, its first eight and all of it.
const FIRST: u32 = 1;
const AFTER_FOUR: u32 = 9;
const AFTER_EIGHT: u32 = 10;
const AFTER_SIXTEEN: u32 = 2;
/// Parallel connections then do not race for one source port.
const FULLY_RANDOM: u32 = 0x10;
const ON_OUTGOING_LINK: u32 = 0x10;
/// An attribute holds less than 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 512;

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

#[derive(Clone, Copy)]
pub enum Expression<'a> {
    Is(Family),
    /// The address begins with these bytes, or with `false` does not.
    DestinationStarts(Family, &'a [u8], bool),
    DestinationIn(Family, &'a str),
    /// In a set of protocols and ports.
    PortIn(&'a str),
    ToLocalAddress(bool),
    FromLocalAddress(bool),
    From(Family, &'a [u8]),
    /// The link that the packet leaves by does not have its source address.
    FromAnotherLink,
    WasDnatted,
    /// By a map from protocol and port, and with `true` the address, to address and port.
    DnatBy(Family, &'a str, bool),
    /// To this address, with the last byte of the client's.
    DnatNear(Family, &'a [u8]),
    Snat(Family, &'a [u8]),
    Masquerade,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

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
        let (nfproto, l4proto, network, transport) = (15, 16, 1, 2);
        let op = |name, arguments| new().text(1, name).nested(2, arguments);
        let meta = |key| op("meta", new().number(1, FIRST).number(2, key));
        let load = |register, base, (offset, length)| {
            op("payload", new().number(1, register).number(2, base).number(3, offset).number(4, length))
        };
        let equals = |value: &[u8]| op("cmp", new().number(1, FIRST).number(2, 0).data(3, value));
        let differs = |value: &[u8]| op("cmp", new().number(1, FIRST).number(2, 1).data(3, value));
        let nat =
            |kind, family: &Family| new().number(1, kind).number(2, family.number().into()).number(3, FIRST);
        let compare = |value: &[u8], is: &bool| if *is { equals(value) } else { differs(value) };
        let is_local = |end, is| {
            let (address_type, local) = (3, 2u32);
            let fib = new().number(1, FIRST).number(2, address_type).number(3, end);
            vec![op("fib", fib), compare(&local.to_ne_bytes(), is)]
        };
        let mask = |and: &[u8], xor: &[u8]| {
            let registers = new().number(1, FIRST).number(2, FIRST).number(3, and.len() as u32);
            op("bitwise", registers.data(4, and).data(5, xor))
        };
        let look_up = |set: &str| op("lookup", new().text(1, set).number(2, FIRST));
        let port = || vec![meta(l4proto), load(AFTER_FOUR, transport, (2, 2))];
        match self {
            Self::Is(family) => vec![meta(nfproto), equals(&[family.number()])],
            Self::DestinationStarts(family, start, is) => {
                vec![load(FIRST, network, (family.destination().0, start.len() as u32)), compare(start, is)]
            }
            Self::DestinationIn(family, set) => {
                vec![load(FIRST, network, family.destination()), look_up(set)]
            }
            Self::PortIn(set) => port().into_iter().chain([look_up(set)]).collect(),
            Self::FromLocalAddress(is) => is_local(1, is),
            Self::ToLocalAddress(is) => is_local(2, is),
            Self::From(family, address) => {
                let (destination, length) = family.destination();
                vec![load(FIRST, network, (destination - length, length)), equals(address)]
            }
            Self::FromAnotherLink => is_local(1 | ON_OUTGOING_LINK, &false),
            Self::WasDnatted => {
                let (status, dnat) = (2, 0x20u32);
                let ct = op("ct", new().number(1, FIRST).number(2, status));
                vec![ct, mask(&dnat.to_ne_bytes(), &[0; 4]), differs(&[0; 4])]
            }
            Self::DnatBy(family, map, by_address) => {
                let mut all = port();
                all.extend(by_address.then(|| load(AFTER_EIGHT, network, family.destination())));
                all.push(op("lookup", new().text(1, map).number(2, FIRST).number(3, FIRST)));
                let port = if *family == Family::V4 { AFTER_FOUR } else { AFTER_SIXTEEN };
                all.push(op("nat", nat(1, family).number(5, port)));
                all
            }
            Self::DnatNear(family, base) => {
                let (destination, length) = family.destination();
                let last_byte = [vec![0; base.len() - 1], vec![0xff]].concat();
                let source = load(FIRST, network, (destination - length, length));
                vec![source, mask(&last_byte, base), op("nat", nat(1, family))]
            }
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
