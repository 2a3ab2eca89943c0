//! The forwarding addresses of a node that came with its port: a VM's own, or an adopted one. That port is the
//! *carrier*. A disabled port of ours reserves the addresses, and address pairs let the carrier use them.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use kuryr_cloud::{
    Error, Marks, Priority,
    neutron::{AddressPair, NewPort, Port, VALUES_PER_FILTER, WantedIp},
};

use crate::{
    Ipam,
    ports::{device_id, node_named},
    work::Failure,
};

const DEVICE_OWNER: &str = "compute:kuryr:forwarding";
/// The description names the carrier, so the pairs can be found when the node and its ledger are gone.
const CARRIER: &str = "forwarding";

/// A port of this cluster's that reserves forwarding addresses.
#[derive(Clone, Copy)]
pub struct Reservation<'a> {
    pub port: &'a Port,
    pub node: &'a str,
    /// A port's ID.
    pub carrier: &'a str,
}

impl<'a> Reservation<'a> {
    pub fn of(port: &'a Port, marks: &Marks) -> Option<Self> {
        let (key, carrier) = marks.detail(&port.description)?;
        (key == CARRIER && port.device_owner == DEVICE_OWNER).then_some(Self {
            port,
            node: node_named(port)?,
            carrier,
        })
    }

    pub fn addresses(self) -> Vec<IpAddr> {
        let mut addresses = Vec::from_iter(self.port.fixed_ips.iter().map(|ip| ip.ip_address));
        addresses.sort();
        addresses
    }

    /// Whether this pair of that port's is one of the reservation's.
    pub fn owns(self, port: &Port, pair: &AddressPair) -> bool {
        port.id == self.carrier && self.addresses().into_iter().any(|ip| lets_through(port, pair, ip))
    }

    fn fits(self, carrier: &Carrier) -> bool {
        self.carrier == carrier.port.id && carrier.subnets.iter().all(|id| self.port.address_on(id).is_some())
    }

    /// The carrier's pairs with ours or without; `None` if they are so already.
    fn pairs(self, carrier: &Port, present: bool) -> Option<Vec<AddressPair>> {
        if !present {
            return without(carrier, |port, pair| self.owns(port, pair));
        }
        let mut pairs = carrier.allowed_address_pairs.clone();
        let mut lacking = self.addresses();
        lacking.retain(|ip| !pairs.iter().any(|pair| lets_through(carrier, pair, *ip)));
        let pair =
            |ip: IpAddr| AddressPair { ip_address: ip.to_string(), mac_address: carrier.mac_address.clone() };
        pairs.extend(lacking.into_iter().map(pair));
        (pairs != carrier.allowed_address_pairs).then_some(pairs)
    }
}

/// `None` if the port has no such pair.
fn without(port: &Port, is_meant: impl Fn(&Port, &AddressPair) -> bool) -> Option<Vec<AddressPair>> {
    let kept = Vec::from_iter(port.allowed_address_pairs.iter().filter(|it| !is_meant(port, it)).cloned());
    (kept != port.allowed_address_pairs).then_some(kept)
}

fn lets_through(carrier: &Port, pair: &AddressPair, ip: IpAddr) -> bool {
    pair.mac_address == carrier.mac_address && pair.ip_address.parse() == Ok(ip)
}

struct Carrier {
    port: Port,
    /// One of each family that the port has.
    subnets: Vec<String>,
}

impl Carrier {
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

impl Ipam {
    /// Leaves the node with one reservation and its pairs, or with none.
    pub(crate) async fn tend_forwarding(&self, node: &str, wanted: bool) -> Result<Vec<IpAddr>, Failure> {
        let found = self.carrier_of(node).await;
        let carrier = if wanted { Some(found?) } else { found.ok() };
        let (ports, known) = (self.reserving_ports(Some(node)).await?, self.known_forwarding(node));
        let mut ours = Vec::from_iter(ports.iter().filter_map(|it| Reservation::of(it, &self.ports.marks)));
        // Somebody has deleted their port, and Neutron may give them to another.
        let lost =
            Vec::from_iter(known.iter().filter(|ip| !ours.iter().any(|it| it.addresses().contains(ip))));
        if let Some(carrier) = carrier.as_ref().filter(|_| !lost.is_empty()) {
            let is_lost =
                |port: &Port, pair: &AddressPair| lost.iter().any(|ip| lets_through(port, pair, **ip));
            self.change_pairs(node, &carrier.port.id, |port| without(port, is_lost)).await?;
        }
        let carrier = carrier.filter(|_| wanted);
        ours.sort_by_key(|it| (it.addresses() != known, &it.port.id));
        let usable = ours.iter().position(|it| carrier.as_ref().is_some_and(|carrier| it.fits(carrier)));
        let usable = usable.map(|at| ours.remove(at).port.clone());
        for stale in ours {
            // First, since only the reservation shows that the pairs are ours.
            self.change_pairs(node, stale.carrier, |carrier| stale.pairs(carrier, false)).await?;
            self.ports.cloud.neutron(Priority::Background).delete_port(&stale.port.id).await?;
            tracing::info!("node {node}: gave up the forwarding addresses {:?}", stale.addresses());
        }
        let Some(carrier) = carrier else { return Ok(Vec::new()) };
        let port = match usable {
            Some(port) => port,
            None => self.reserve(node, &carrier).await?,
        };
        let reservation = Reservation { port: &port, node, carrier: &carrier.port.id };
        if !self.change_pairs(node, reservation.carrier, |carrier| reservation.pairs(carrier, true)).await? {
            return Err(format!("the port {} of the node {node} is gone", reservation.carrier).into());
        }
        Ok(reservation.addresses())
    }

    async fn carrier_of(&self, node: &str) -> Result<Carrier, Failure> {
        let mut site = self.plain_site(node);
        let view = self.view.lock().node(node).clone();
        let host = view.ledger().and_then(|ledger| ledger.host.as_ref());
        let carrier = if let Some(host) = host.filter(|_| !site.driver.is_nested()) {
            let port = self.ports.cloud.neutron(Priority::Background).port(&host.port_id).await?;
            let port = port.ok_or_else(|| format!("the host's port {} is gone", host.port_id))?;
            Carrier::new(port, &Vec::from_iter(host.addresses.iter().map(|it| it.address.addr())))
        } else {
            self.find_parents(&mut [&mut site], Priority::Background).await?;
            let own = view.node.iter().flat_map(|node| &node.addresses).filter_map(|text| text.parse().ok());
            Carrier::new(site.parent?, &Vec::from_iter(own))
        };
        match carrier.subnets.is_empty() {
            true => Err(format!("the port {} of the node {node} has no address", carrier.port.id).into()),
            false => Ok(carrier),
        }
    }

    async fn reserve(&self, node: &str, carrier: &Carrier) -> Result<Port, Failure> {
        let (marks, any_on) =
            (&self.ports.marks, |id: &String| WantedIp { subnet_id: id.clone(), ip_address: None });
        let new = NewPort {
            project_id: self.config.neutron_defaults.project.clone().unwrap_or_default(),
            network_id: carrier.port.network_id.clone(),
            addresses: carrier.subnets.iter().map(any_on).collect(),
            name: format!("forwarding-{node}").chars().take(255).collect(),
            description: marks.detailed(CARRIER, &carrier.port.id),
            device_owner: DEVICE_OWNER.to_owned(),
            device_id: device_id(node),
            // If it were enabled, OVN would answer for the addresses with this port's MAC.
            disabled: true,
            tags: marks.tags.clone(),
            ..NewPort::default()
        };
        let port = self.ports.cloud.neutron(Priority::Background).create_ports(&new, 1).await?.pop();
        tracing::info!("node {node}: reserved its forwarding addresses");
        Ok(port.ok_or_else(|| "Neutron has answered a create with no port".to_owned())?)
    }

    /// The nodes whose reservations or pairs are not what their ledgers say.
    pub(crate) async fn sweep_forwarding(&self) -> Result<Vec<String>, Error> {
        let known: BTreeMap<_, _> = {
            let view = self.view.lock();
            let all = view.nodes().filter_map(|(name, node)| Some((name, &node.ledger()?.forwarding)));
            all.filter(|it| !it.1.is_empty()).map(|(name, ips)| (name.clone(), ips.clone())).collect()
        };
        let ports = self.reserving_ports(None).await?;
        let ours = Vec::from_iter(ports.iter().filter_map(|it| Reservation::of(it, &self.ports.marks)));
        let mut carriers = HashMap::new();
        for some in ours.chunks(VALUES_PER_FILTER) {
            let ids = Vec::from_iter(some.iter().map(|it| ("id", it.carrier)));
            let found = self.ports.cloud.neutron(Priority::Background).ports(&ids).await?;
            carriers.extend(found.into_iter().map(|port| (port.id.clone(), port)));
        }
        Ok(differing(known, &ours, &carriers))
    }

    fn known_forwarding(&self, node: &str) -> Vec<IpAddr> {
        self.view.lock().node(node).ledger().map(|ledger| ledger.forwarding.clone()).unwrap_or_default()
    }

    async fn reserving_ports(&self, node: Option<&str>) -> Result<Vec<Port>, Error> {
        let device = node.map(device_id);
        let mut filters = vec![("device_owner", DEVICE_OWNER)];
        filters.extend(device.as_deref().map(|device| ("device_id", device)));
        // The database compares without case, and a Neutron may ignore a filter.
        let is_wanted = |port: &Port| {
            Reservation::of(port, &self.ports.marks).is_some_and(|it| node.is_none_or(|node| node == it.node))
        };
        let neutron = self.ports.cloud.neutron(Priority::Background);
        neutron.sift_ports(&filters, |port| Some(port).filter(is_wanted)).await
    }
}

fn differing(
    mut known: BTreeMap<String, Vec<IpAddr>>,
    ours: &[Reservation],
    carriers: &HashMap<String, Port>,
) -> Vec<String> {
    let is_amiss = |it: &&Reservation| {
        known.remove(it.node) != Some(it.addresses())
            || carriers.get(it.carrier).is_none_or(|carrier| it.pairs(carrier, true).is_some())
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
        let carrier = |description: &str, owner: &str| {
            let (description, device_owner, device_id) = (description.into(), owner.into(), device_id("n"));
            let port = Port { description, device_owner, device_id, ..Port::default() };
            Reservation::of(&port, &Marks::new("a", Vec::new())).map(|it| it.carrier.to_owned())
        };
        assert_eq!(carrier("kuryr cluster=a forwarding=vm", DEVICE_OWNER).as_deref(), Some("vm"));
        assert_eq!(carrier("kuryr cluster=ab forwarding=vm", DEVICE_OWNER), None);
        assert_eq!(carrier("kuryr cluster=a nested-vlan=n", DEVICE_OWNER), None);
        assert_eq!(carrier("kuryr cluster=a forwarding=vm", "compute:nova"), None);
    }

    #[test]
    fn each_family_gets_an_address_on_the_subnet_of_the_node_s_own() {
        let vm = port("vm", &[("storage", "10.0.0.5"), ("v6", "fd00::5"), ("nodes", "10.9.0.5")]);
        let carrier = Carrier::new(vm, &["10.9.0.5".parse().unwrap()]);
        assert_eq!(carrier.subnets, ["nodes", "v6"]);
        let fits = |port: &Port, of| Reservation { port, node: "n", carrier: of }.fits(&carrier);
        let both = port("ours", &[("nodes", "10.9.0.7"), ("v6", "fd00::7")]);
        assert!(fits(&both, "vm") && !fits(&both, "the former vm"));
        assert!(!fits(&port("ours", &[("nodes", "10.9.0.7")]), "vm"));
    }

    #[test]
    fn other_people_s_pairs_stay_and_a_repeat_writes_nothing() {
        let (mut vm, reserved) = (port("vm", &[]), port("ours", &[("s", "10.0.0.7")]));
        let ours = Reservation { port: &reserved, node: "n", carrier: "vm" };
        let theirs =
            vec![pair("10.0.0.0/24", "mac-vm"), pair("10.0.0.8", "mac-vm"), pair("10.0.0.7", "other")];
        vm.allowed_address_pairs.clone_from(&theirs);
        assert_eq!(ours.pairs(&vm, false), None);
        vm.allowed_address_pairs = ours.pairs(&vm, true).unwrap();
        assert_eq!(vm.allowed_address_pairs, [&theirs[..], &[pair("10.0.0.7", "mac-vm")]].concat());
        assert_eq!([ours.pairs(&vm, true), ours.pairs(&vm, false)], [None, Some(theirs)]);
    }

    #[test]
    fn the_sweep_sees_a_lost_pair_port_or_carrier_and_a_second_reservation() {
        let (mut vm, reserved) = (port("vm", &[]), port("ours", &[("s", "10.0.0.7")]));
        let ours = Reservation { port: &reserved, node: "n", carrier: "vm" };
        let sweep = |listed: &[Reservation], carriers: &[&Port]| {
            let carriers = carriers.iter().map(|port| (port.id.clone(), Port::clone(port))).collect();
            differing([("n".to_owned(), ours.addresses())].into(), listed, &carriers)
        };
        assert_eq!(sweep(&[ours], &[&vm]), ["n"]);
        vm.allowed_address_pairs.push(pair("10.0.0.7", "mac-vm"));
        assert_eq!(sweep(&[ours], &[&vm]), [""; 0]);
        assert_eq!([sweep(&[], &[&vm]), sweep(&[ours], &[]), sweep(&[ours; 2], &[&vm])], [["n"]; 3]);
        assert_eq!(sweep(&[ours, Reservation { node: "gone", ..ours }], &[&vm]), ["gone"]);
    }
}
