//! The kernel's routes, as the proxy reads and adds them. Each function works in the namespace of its handle.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::{
    Handle, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType},
    },
};

use super::ebpf::links::Routes;
use crate::system::{addressing, links::tolerate};

/// Marks the routes that the proxy has added. No routing daemon has this number.
const OURS: u8 = 75;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub link: u32,
    pub is_ours: bool,
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

impl Route {
    fn read(message: &RouteMessage) -> Option<Self> {
        let mut destination = match (message.header.kind, message.header.address_family) {
            (RouteType::Unicast, AddressFamily::Inet) => IpAddr::from([0; 4]),
            (RouteType::Unicast, AddressFamily::Inet6) => IpAddr::from([0; 16]),
            _ => return None,
        };
        let (mut gateway, mut link) = (None, None);
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => destination = ip(address)?,
                RouteAttribute::Gateway(address) => gateway = ip(address),
                RouteAttribute::Oif(index) => link = Some(*index),
                _ => {}
            }
        }
        let destination = IpNet::new(destination, message.header.destination_prefix_length).ok()?;
        Some(Self { destination, gateway, link: link?, is_ours: u8::from(message.header.protocol) == OURS })
    }

    fn message(&self) -> Result<RouteMessage> {
        let builder = RouteMessageBuilder::<IpAddr>::new().output_interface(self.link);
        let builder = builder.destination_prefix(self.destination.addr(), self.destination.prefix_len())?;
        let builder = builder.gateway(self.gateway.context("no gateway")?)?;
        Ok(builder.protocol(RouteProtocol::Other(OURS)).build())
    }

    pub async fn add(&self, handle: &Handle) -> Result<()> {
        // The operator may have one to the same place.
        let added = tolerate(Errno::EEXIST, handle.route().add(self.message()?).execute().await);
        added.with_context(|| format!("cannot add a route to {}", self.destination))
    }

    pub async fn delete(&self, handle: &Handle) -> Result<()> {
        addressing::delete_route(handle, self.message()?, self.destination).await
    }
}

/// Of the main table; of those to one destination, the preferred one first.
pub async fn all(handle: &Handle) -> Result<Vec<Route>> {
    let messages = addressing::routes(handle).await?;
    let main = messages.iter().filter(|it| it.header.table == RouteHeader::RT_TABLE_MAIN);
    Ok(main.filter_map(Route::read).collect())
}

/// The one that the kernel would take.
pub async fn toward(handle: &Handle, address: IpAddr) -> Option<Route> {
    let net = IpNet::from(address);
    let question = RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, net.prefix_len()).ok()?;
    Route::read(&std::pin::pin!(handle.route().get(question.build()).execute()).try_next().await.ok()??)
}

/// Those of one link, without ours.
pub fn of_link(all: &[Route], link: u32) -> Routes {
    let own = all.iter().rev().filter(|route| route.link == link && !route.is_ours);
    own.map(|route| (route.destination, route.gateway)).collect()
}
