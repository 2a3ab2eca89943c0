//! A link's addresses and routes. Each function works in the namespace of the handle that it is given.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use ipnet::IpNet;
use kuryr_records::ledger::Route;
use nix::errno::Errno;
use rtnetlink::{
    Handle, LinkUnspec, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressFlags, AddressMessage, CacheInfo},
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteScope},
    },
};

use super::links::{self, errno, sysctl, tolerate};
use crate::index::wiring::Wiring;

/// Brings the link up with all that it lacks.
pub async fn configure(handle: &Handle, ifname: &str, wiring: &Wiring) -> Result<()> {
    let index = links::get(handle, ifname).await?.index;
    let has_ipv6 = wiring.addresses.iter().any(|each| each.address.addr().is_ipv6());
    // Neighbours may remember another MAC for the address, from a port that had it before.
    sysctl("ipv4", ifname, "arp_notify", "1")?;
    sysctl("ipv6", ifname, "ndisc_notify", "1")?;
    // The ledger has all the addresses and routes, and Neutron has made sure that the MAC is unique.
    sysctl("ipv6", ifname, "accept_ra", "0")?;
    sysctl("ipv6", ifname, "accept_dad", "0")?;
    sysctl("ipv6", ifname, "disable_ipv6", if has_ipv6 { "0" } else { "1" })?;
    for address in wiring.all_addresses() {
        add_address(handle, index, address, wiring.forwarding.contains(&address.addr())).await?;
    }
    let up = LinkUnspec::new_with_index(index).up().build();
    handle.link().set(up).execute().await.context("cannot bring the link up")?;
    add_routes(handle, index, &wiring.routes, wiring).await?;
    links::await_carrier(handle, ifname).await.map(drop)
}

pub async fn add_address(handle: &Handle, index: u32, address: IpNet, is_forwarding: bool) -> Result<()> {
    let mut request = handle.address().add(index, address.addr(), address.prefix_len()).replace();
    if address.addr().is_ipv6() {
        let attributes = &mut request.message_mut().attributes;
        // Neutron has made sure that it is unique; a check would keep it unusable for a second.
        attributes.push(AddressAttribute::Flags(AddressFlags::Nodad));
        if is_forwarding {
            // Deprecated from the start, so the host never takes it as its own source.
            let mut lifetimes = CacheInfo::default();
            lifetimes.ifa_valid = u32::MAX;
            attributes.push(AddressAttribute::CacheInfo(lifetimes));
        }
    }
    request.execute().await.with_context(|| format!("cannot add the address {address}"))
}

pub async fn add_routes(handle: &Handle, index: u32, routes: &[Route], wiring: &Wiring) -> Result<()> {
    for route in routes {
        match handle.route().add(route_message(index, route, wiring)?).execute().await {
            // It is there from before, or another interface leads there.
            Err(error) if errno(&error) == Some(Errno::EEXIST) && route.destination.prefix_len() > 0 => {}
            added => added.with_context(|| format!("cannot add the route to {}", route.destination))?,
        }
    }
    Ok(())
}

pub async fn delete_routes(handle: &Handle, index: u32, routes: &[Route], wiring: &Wiring) -> Result<()> {
    for route in routes {
        delete_route(handle, route_message(index, route, wiring)?, route.destination).await?;
    }
    Ok(())
}

pub async fn delete_route(handle: &Handle, route: RouteMessage, destination: IpNet) -> Result<()> {
    let deleted = tolerate(Errno::ESRCH, handle.route().del(route).execute().await);
    deleted.with_context(|| format!("cannot delete the route to {destination}"))
}

pub async fn routes(handle: &Handle) -> Result<Vec<RouteMessage>> {
    Ok(handle.route().get(RouteMessageBuilder::<IpAddr>::new().build()).execute().try_collect().await?)
}

/// Takes away what `old` has and `new` lacks.
pub async fn retire(handle: &Handle, ifname: &str, old: &Wiring, new: &Wiring) -> Result<()> {
    let index = links::get(handle, ifname).await?.index;
    let routes = Vec::from_iter(old.routes.iter().filter(|route| !new.routes.contains(route)).cloned());
    delete_routes(handle, index, &routes, old).await?;
    let stale = || old.all_addresses().filter(|address| new.all_addresses().all(|kept| kept != *address));
    for message in addresses(handle, index).await? {
        if stale().any(|address| is(&message, address)) {
            handle.address().del(message).execute().await.context("cannot delete an address")?;
        }
    }
    Ok(())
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

pub async fn addresses(handle: &Handle, index: u32) -> Result<Vec<AddressMessage>> {
    Ok(handle.address().get().set_link_index_filter(index).execute().try_collect().await?)
}

pub fn address_of(message: &AddressMessage) -> Option<IpAddr> {
    let mut attributes = message.attributes.iter();
    attributes.find_map(|each| if let AddressAttribute::Address(ip) = each { Some(*ip) } else { None })
}

fn is(message: &AddressMessage, address: IpNet) -> bool {
    message.header.prefix_len == address.prefix_len() && address_of(message) == Some(address.addr())
}

/// Fails with the first difference from what `configure` made.
pub async fn verify(handle: &Handle, ifname: &str, wiring: &Wiring) -> Result<()> {
    let link = links::get(handle, ifname).await?;
    ensure!(link.mac == wiring.mac, "{ifname} has the MAC {}, not {}", link.mac, wiring.mac);
    ensure!(link.up && link.running, "{ifname} is down");
    let present = addresses(handle, link.index).await?;
    for wanted in wiring.all_addresses() {
        ensure!(present.iter().any(|each| is(each, wanted)), "{ifname} has lost the address {wanted}");
    }
    let present = routes(handle).await?;
    for &Route { destination, .. } in &wiring.routes {
        ensure!(present.iter().any(|it| leads_to(it, destination)), "the route to {destination} is gone");
    }
    Ok(())
}

/// By any way: a chained plugin may have changed the next hop, or the table.
fn leads_to(route: &RouteMessage, destination: IpNet) -> bool {
    let attribute = RouteAttribute::Destination(RouteAddress::from(destination.network()));
    (route.header.address_family == AddressFamily::Inet) == destination.addr().is_ipv4()
        && route.header.destination_prefix_length == destination.prefix_len()
        && (destination.prefix_len() == 0 || route.attributes.contains(&attribute))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_family_s_default_route_does_not_stand_in_for_the_other_s() {
        let route = RouteMessageBuilder::<std::net::Ipv6Addr>::new().build();
        assert_eq!(["::/0", "0.0.0.0/0"].map(|it| leads_to(&route, it.parse().unwrap())), [true, false]);
    }
}
