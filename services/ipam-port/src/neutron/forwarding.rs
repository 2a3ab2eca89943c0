//! The forwarding addresses of a node that came with its port: a VM's own, or an adopted one. That port is the
//! *parent*. A disabled port of ours reserves the addresses, and address pairs let the parent use them.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use kuryr_cloud::{
    Error, Mark, Owned, Ownership, Priority,
    neutron::{AddressPair, NewPort, Port, VALUES_PER_FILTER, WantedIp},
};

use super::{
    Client,
    ports::{device_id, node_named},
    target::BindTarget,
};
use crate::model::port::Failure;

const DEVICE_OWNER: &str = "compute:kuryr:forwarding";

/// A port of this cluster's that reserves forwarding addresses.
#[derive(Clone, Copy)]
pub struct Reservation<'a> {
    pub port: &'a Port,
    pub node: &'a str,
    /// The ID in its mark, by which the pairs are found when the node and its ledger are gone.
    pub parent: &'a str,
}

impl<'a> Reservation<'a> {
    pub fn of(port: &'a Port, ownership: &Ownership) -> Option<Self> {
        let Mark::Forwarding(parent) = ownership.mark(&port.description)? else { return None };
        (port.device_owner == DEVICE_OWNER).then_some(Self { port, node: node_named(port)?, parent })
    }

    pub fn addresses(self) -> Vec<IpAddr> {
        let mut addresses = Vec::from_iter(self.port.fixed_ips.iter().map(|ip| ip.ip_address));
        addresses.sort();
        addresses
    }

    /// Whether this pair of that port's is one of the reservation's.
    pub fn owns(self, port: &Port, pair: &AddressPair) -> bool {
        port.id == self.parent && self.addresses().into_iter().any(|ip| lets_through(port, pair, ip))
    }

    fn fits(self, parent: &Parent) -> bool {
        self.parent == parent.port.id && parent.subnets.iter().all(|id| self.port.address_on(id).is_some())
    }

    /// The parent port's pairs with ours or without; `None` if they are so already.
    fn pairs(self, parent: &Port, present: bool) -> Option<Vec<AddressPair>> {
        if !present {
            return without(parent, |port, pair| self.owns(port, pair));
        }
        let mut pairs = parent.allowed_address_pairs.clone();
        let mut lacking = self.addresses();
        lacking.retain(|ip| !pairs.iter().any(|pair| lets_through(parent, pair, *ip)));
        let pair =
            |ip: IpAddr| AddressPair { ip_address: ip.to_string(), mac_address: parent.mac_address.clone() };
        pairs.extend(lacking.into_iter().map(pair));
        (pairs != parent.allowed_address_pairs).then_some(pairs)
    }
}

/// `None` if the port has no such pair.
fn without(port: &Port, is_meant: impl Fn(&Port, &AddressPair) -> bool) -> Option<Vec<AddressPair>> {
    let kept = Vec::from_iter(port.allowed_address_pairs.iter().filter(|it| !is_meant(port, it)).cloned());
    (kept != port.allowed_address_pairs).then_some(kept)
}

fn lets_through(parent: &Port, pair: &AddressPair, ip: IpAddr) -> bool {
    pair.mac_address == parent.mac_address && pair.ip_address.parse() == Ok(ip)
}

struct Parent {
    port: Port,
    /// One of each family that the port has.
    subnets: Vec<String>,
}

impl Parent {
    /// `own` are the node's addresses, whose subnets go before the port's others.
    fn new(port: Port, own: &[IpAddr]) -> Self {
        let of_family = |is_ipv4| {
            let ips = port.fixed_ips.iter().filter(|ip| ip.ip_address.is_ipv4() == is_ipv4);
            let best = ips.min_by_key(|ip| (!own.contains(&ip.ip_address), ip.ip_address));
            best.map(|ip| ip.subnet_id.clone())
        };
        Self { subnets: [true, false].into_iter().filter_map(of_family).collect(), port }
    }
}

impl Client {
    /// Leaves the node with one reservation and its pairs, or with none.
    pub async fn tend_forwarding(
        &self,
        mut target: BindTarget,
        wanted: bool,
    ) -> Result<Vec<IpAddr>, Failure> {
        let (found, node) = (self.parent_of(&mut target).await, &target.node);
        let parent = if wanted { Some(found?) } else { found.ok() };
        let known = target.entry.ledger().map_or(&[][..], |ledger| &ledger.forwarding);
        let ports = self.reserving_ports(Some(node)).await?;
        let mut ours = Vec::from_iter(ports.iter().filter_map(|it| Reservation::of(it, &self.ownership)));
        // Somebody has deleted their port, and Neutron may give them to another.
        let lost =
            Vec::from_iter(known.iter().filter(|ip| !ours.iter().any(|it| it.addresses().contains(ip))));
        if let Some(parent) = parent.as_ref().filter(|_| !lost.is_empty()) {
            let is_lost =
                |port: &Port, pair: &AddressPair| lost.iter().any(|ip| lets_through(port, pair, **ip));
            self.change_pairs(node, &parent.port.id, |port| without(port, is_lost)).await?;
        }
        let parent = parent.filter(|_| wanted);
        ours.sort_by_key(|it| (it.addresses() != known, &it.port.id));
        let usable = ours.iter().position(|it| parent.as_ref().is_some_and(|parent| it.fits(parent)));
        let usable = usable.map(|at| ours.remove(at).port.clone());
        for stale in ours {
            // First, since only the reservation shows that the pairs are ours.
            self.change_pairs(node, stale.parent, |parent| stale.pairs(parent, false)).await?;
            for own in ports.iter().filter(|port| port.id == stale.port.id) {
                self.background().delete(own).await?;
            }
            // At a change of shards, another replica may have been adding them meanwhile.
            self.change_pairs(node, stale.parent, |parent| stale.pairs(parent, false)).await?;
            tracing::info!("node {node}: gave up the forwarding addresses {:?}", stale.addresses());
        }
        let Some(parent) = parent else { return Ok(Vec::new()) };
        let port = match usable {
            Some(port) => port,
            None => self.reserve(node, &parent).await?,
        };
        let reservation = Reservation { port: &port, node, parent: &parent.port.id };
        let paired =
            self.change_pairs(node, reservation.parent, |parent| reservation.pairs(parent, true)).await;
        // Also after a failure, since the pairs may have been added all the same.
        if self.background().port(&port.id).await?.is_none() {
            self.change_pairs(node, reservation.parent, |parent| reservation.pairs(parent, false)).await?;
            return Err("its reservation has been deleted meanwhile".to_owned().into());
        }
        if !paired? {
            return Err(format!("the port {} of the node {node} is gone", reservation.parent).into());
        }
        Ok(reservation.addresses())
    }

    async fn parent_of(&self, target: &mut BindTarget) -> Result<Parent, Failure> {
        let (node, entry) = (target.node.clone(), target.entry.clone());
        let host = entry.ledger().and_then(|ledger| ledger.host.as_ref());
        let parent = if let Some(host) = host.filter(|_| !target.driver.is_nested()) {
            let port = self.background().port(&host.port_id).await?;
            let port = port.ok_or_else(|| format!("the host's port {} is gone", host.port_id))?;
            Parent::new(port, &Vec::from_iter(host.addresses.iter().map(|it| it.address.addr())))
        } else {
            self.find_parent(target, Priority::Background).await?;
            let own = entry.node.iter().flat_map(|node| &node.addresses).filter_map(|text| text.parse().ok());
            Parent::new(target.parent.clone()?, &Vec::from_iter(own))
        };
        match parent.subnets.is_empty() {
            true => Err(format!("the port {} of the node {node} has no address", parent.port.id).into()),
            false => Ok(parent),
        }
    }

    async fn reserve(&self, node: &str, parent: &Parent) -> Result<Port, Failure> {
        let any_on = |id: &String| WantedIp { subnet_id: id.clone(), ip_address: None };
        let new = NewPort {
            project_id: self.config.neutron_defaults.project.clone().unwrap_or_default(),
            network_id: parent.port.network_id.clone(),
            addresses: parent.subnets.iter().map(any_on).collect(),
            name: format!("forwarding-{node}").chars().take(255).collect(),
            description: self.ownership.describe(Mark::Forwarding(&parent.port.id)),
            device_owner: DEVICE_OWNER.to_owned(),
            device_id: device_id(node),
            // If it were enabled, OVN would answer for the addresses with this port's MAC.
            disabled: true,
            tags: self.ownership.tags.clone(),
            ..NewPort::default()
        };
        let port = self.background().create_tagged_port(&new).await?;
        tracing::info!("node {node}: reserved its forwarding addresses");
        Ok(port.ok_or_else(|| "Neutron has answered a create with no port".to_owned())?)
    }

    /// The nodes whose reservations or pairs are not what their ledgers say.
    pub async fn sweep_forwarding(&self, known: BTreeMap<String, Vec<IpAddr>>) -> Result<Vec<String>, Error> {
        let ports = self.reserving_ports(None).await?;
        let ours = Vec::from_iter(ports.iter().filter_map(|it| Reservation::of(it, &self.ownership)));
        let mut parents = HashMap::new();
        for some in ours.chunks(VALUES_PER_FILTER) {
            let ids = Vec::from_iter(some.iter().map(|it| ("id", it.parent)));
            let found = self.background().ports(&ids).await?;
            parents.extend(found.into_iter().map(|port| (port.id.clone(), port)));
        }
        Ok(differing(known, &ours, &parents))
    }

    async fn reserving_ports(&self, node: Option<&str>) -> Result<Vec<Owned<Port>>, Error> {
        let device = node.map(device_id);
        let mut filters = vec![("device_owner", DEVICE_OWNER)];
        filters.extend(device.as_deref().map(|device| ("device_id", device)));
        // The database compares without case, and a Neutron may ignore a filter.
        let is_wanted = |port: &Port| {
            Reservation::of(port, &self.ownership).is_some_and(|it| node.is_none_or(|node| node == it.node))
        };
        let claim = |port: Port| self.ownership.claim_if(Some(port).filter(is_wanted)?, |_| true);
        self.background().sift_ports(&filters, claim).await
    }
}

fn differing(
    mut known: BTreeMap<String, Vec<IpAddr>>,
    ours: &[Reservation],
    parents: &HashMap<String, Port>,
) -> Vec<String> {
    let is_amiss = |it: &&Reservation| {
        known.remove(it.node) != Some(it.addresses())
            || parents.get(it.parent).is_none_or(|parent| it.pairs(parent, true).is_some())
    };
    let amiss = Vec::from_iter(ours.iter().filter(is_amiss).map(|it| it.node.to_owned()));
    amiss.into_iter().chain(known.into_keys()).collect()
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::neutron::FixedIp;

    use super::*;

    fn port(id: &str, addresses: &[(&str, &str)]) -> Port {
        let ip = |(subnet, ip): &(&str, &str)| FixedIp {
            subnet_id: (*subnet).into(),
            ip_address: ip.parse().unwrap(),
        };
        Port {
            id: id.into(),
            mac_address: format!("mac-{id}"),
            fixed_ips: addresses.iter().map(ip).collect(),
            ..Port::default()
        }
    }

    fn pair(ip: &str, mac: &str) -> AddressPair {
        AddressPair { ip_address: ip.into(), mac_address: mac.into() }
    }

    #[test]
    fn only_this_cluster_s_whole_mark_makes_a_reservation() {
        let parent = |description: &str, owner: &str| {
            let (description, device_owner, device_id) = (description.into(), owner.into(), device_id("n"));
            let port = Port { description, device_owner, device_id, ..Port::default() };
            Reservation::of(&port, &Ownership::new("a", Vec::new(), false)).map(|it| it.parent.to_owned())
        };
        assert_eq!(parent("kuryr cluster=a forwarding=vm", DEVICE_OWNER).as_deref(), Some("vm"));
        assert_eq!(parent("kuryr cluster=ab forwarding=vm", DEVICE_OWNER), None);
        assert_eq!(parent("kuryr cluster=a nested-vlan=n", DEVICE_OWNER), None);
        assert_eq!(parent("kuryr cluster=a forwarding=vm", "compute:nova"), None);
    }

    #[test]
    fn each_family_gets_an_address_on_the_subnet_of_the_node_s_own() {
        let vm = port("vm", &[("storage", "10.0.0.5"), ("v6", "fd00::5"), ("nodes", "10.9.0.5")]);
        let parent = Parent::new(vm, &["10.9.0.5".parse().unwrap()]);
        assert_eq!(parent.subnets, ["nodes", "v6"]);
        let fits = |port: &Port, of| Reservation { port, node: "n", parent: of }.fits(&parent);
        let both = port("ours", &[("nodes", "10.9.0.7"), ("v6", "fd00::7")]);
        assert!(fits(&both, "vm") && !fits(&both, "the former vm"));
        assert!(!fits(&port("ours", &[("nodes", "10.9.0.7")]), "vm"));
    }

    #[test]
    fn other_people_s_pairs_stay_and_a_repeat_writes_nothing() {
        let (mut vm, reserved) = (port("vm", &[]), port("ours", &[("s", "10.0.0.7")]));
        let ours = Reservation { port: &reserved, node: "n", parent: "vm" };
        let theirs =
            vec![pair("10.0.0.0/24", "mac-vm"), pair("10.0.0.8", "mac-vm"), pair("10.0.0.7", "other")];
        vm.allowed_address_pairs.clone_from(&theirs);
        assert_eq!(ours.pairs(&vm, false), None);
        vm.allowed_address_pairs = ours.pairs(&vm, true).unwrap();
        assert_eq!(vm.allowed_address_pairs, [&theirs[..], &[pair("10.0.0.7", "mac-vm")]].concat());
        assert_eq!([ours.pairs(&vm, true), ours.pairs(&vm, false)], [None, Some(theirs)]);
    }

    #[test]
    fn the_sweep_sees_a_lost_pair_port_or_parent_and_a_second_reservation() {
        let (mut vm, reserved) = (port("vm", &[]), port("ours", &[("s", "10.0.0.7")]));
        let ours = Reservation { port: &reserved, node: "n", parent: "vm" };
        let sweep = |listed: &[Reservation], parents: &[&Port]| {
            let parents = parents.iter().map(|port| (port.id.clone(), Port::clone(port))).collect();
            differing([("n".to_owned(), ours.addresses())].into(), listed, &parents)
        };
        assert_eq!(sweep(&[ours], &[&vm]), ["n"]);
        vm.allowed_address_pairs.push(pair("10.0.0.7", "mac-vm"));
        assert_eq!(sweep(&[ours], &[&vm]), [""; 0]);
        assert_eq!([sweep(&[], &[&vm]), sweep(&[ours], &[]), sweep(&[ours; 2], &[&vm])], [["n"]; 3]);
        assert_eq!(sweep(&[ours, Reservation { node: "gone", ..ours }], &[&vm]), ["gone"]);
    }
}
