//! The kernel's part of the Service proxy: the program, and the keys and values that the agent shares with it.
//!
//! Each type here has a twin in `maps.h`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// Of the maps' layout. They outlive the agent, so a change to any needs a new number, and a migration.
pub const FORMAT: u32 = 1;

pub static PROGRAM: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/proxy.o"));
pub const EGRESS: &str = "kuryr_egress";
pub const INGRESS: &str = "kuryr_ingress";

/// Where nftables sends the clients of node ports, with a last byte that is the client's.
pub const RELAY_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 75, 0);
pub const RELAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd6b, 0x7572, 0x7972, 0, 0, 0, 0, 0);

pub const ANY_NODE: u64 = 1;
/// The index in `usage` of the sum of all connections.
pub const TOTAL: u32 = 0;
/// Lower numbers are accounts that belong to no link.
pub const FIRST_LINK: u32 = 2;
/// By their indices in `refusals`.
pub const REFUSALS: [&str; 3] = ["no_backend", "table_full", "no_port"];

/// The other values of `attempts`.
pub const WAITING: u32 = 3;
pub const REFUSED: u32 = 4;
/// The global that turns `attempts` on.
pub const RECORDS_ATTEMPTS: &str = "records_attempts";

macro_rules! shared {
    ($($(#[$doc:meta])* $name:ident, $size:literal { $($visibility:vis $field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(C)]
        pub struct $name { $($visibility $field: $type),* }

        const _: () = assert!(size_of::<$name>() == $size && 0 $(+ size_of::<$type>())* == $size);

        // SAFETY: it consists of integers, and the assertion shows that it has no padding.
        #[expect(unsafe_code)]
        unsafe impl aya::Pod for $name {}
    )*};
}

shared! {
    /// IPv4 is mapped into IPv6.
    Address, 16 { octets: [u8; 16] }
    Endpoint, 20 { address: Address, port: [u8; 2], unused: u16 }
    /// What a client calls. For a port of a node, the address is unspecified unless the port is bound to one.
    Frontend, 32 { address: Address, pub node: u64, port: [u8; 2], pub protocol: u8, unused: [u8; 5] }
    /// Names a list of backends; with `slot`, one of them.
    PoolId, 24 { pub owner: u64, pub node: u64, pub port: u16, pub protocol: u8, pub ipv6: u8, pub slot: u32 }
    Pool, 8 { pub size: u32, pub affinity_seconds: u32 }
    Member, 48 { pub pool: PoolId, pub backend: Endpoint, unused: u32 }
    Node, 16 { pub id: u64, pub is_local: u64 }
    /// `node` is 0 on a pod's link.
    Link, 16 { pub node: u64, pub mac: [u8; 6], unused: u16 }
    /// The key of a route, without its length.
    Route, 20 { pub link: u32, pub destination: Address }
    Tuple, 36 { source: Address, destination: Address, source_port: [u8; 2], destination_port: [u8; 2] }
    FlowKey, 40 { pub tuple: Tuple, pub link: u16, pub protocol: u8, unused: u8 }
    /// One direction of a translated connection.
    Flow, 52 { lock: u32, pub to: Tuple, state: [u8; 12] }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self { octets: address.octets() }
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(address.octets).to_canonical()
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(at: SocketAddr) -> Self {
        Self { address: at.ip().into(), port: at.port().to_be_bytes(), unused: 0 }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint.address.into(), u16::from_be_bytes(endpoint.port))
    }
}

impl Frontend {
    /// `node` is 0 for a Service's own address.
    pub fn new(node: u64, at: SocketAddr, protocol: u8) -> Self {
        Self { address: at.ip().into(), node, port: at.port().to_be_bytes(), protocol, unused: [0; 5] }
    }

    pub fn at(&self) -> SocketAddr {
        SocketAddr::new(self.address.into(), u16::from_be_bytes(self.port))
    }
}

impl Tuple {
    pub fn source(&self) -> SocketAddr {
        SocketAddr::new(self.source.into(), u16::from_be_bytes(self.source_port))
    }

    pub fn destination(&self) -> SocketAddr {
        SocketAddr::new(self.destination.into(), u16::from_be_bytes(self.destination_port))
    }
}

impl Member {
    pub fn new(pool: PoolId, backend: Endpoint) -> Self {
        Self { pool, backend, unused: 0 }
    }
}

impl Link {
    pub fn new(node: u64, mac: [u8; 6]) -> Self {
        Self { node, mac, unused: 0 }
    }
}

/// The number that stands for a node's name or an object's UID: FNV-1a, kept clear of 0 and `ANY_NODE`.
pub fn id_of(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step) | 1 << 63
}
