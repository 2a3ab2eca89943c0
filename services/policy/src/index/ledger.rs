//! What policy needs of a node's ledger. Every pod's start brings a whole one, so it takes the strings as they come.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use kuryr_proto::{KuryrNode, ObjectName, Pod};
use kuryr_records::Ledger;

/// A pod's main port.
#[derive(Clone, Debug, PartialEq)]
pub struct Holding {
    pub port_id: String,
    pub addresses: Vec<IpAddr>,
    /// A floating IP leads to it.
    pub is_floating: bool,
    /// It is a subport under the hybrid firewall.
    pub is_unfiltered: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePorts {
    /// Sorted by the pod's name and runtime UID.
    holdings: Vec<(Arc<ObjectName>, String, Holding)>,
    /// Each address of its ports, sorted, with the pod there. One repeats where tenants' networks overlap.
    holders: Vec<(IpAddr, Option<Arc<ObjectName>>)>,
    /// The groups of all its ports.
    pub carried: BTreeSet<String>,
    /// Those of the node's own port.
    pub host_addresses: Vec<IpAddr>,
    pub forwarding: Vec<IpAddr>,
    /// Those of its ports' subnets.
    pub ranges: BTreeSet<IpNet>,
    pub networks: BTreeSet<String>,
}

impl From<KuryrNode> for NodePorts {
    /// The pods of a ledger that cannot be read are nobody's peers.
    fn from(record: KuryrNode) -> Self {
        let Ledger { ports, host, addresses, forwarding, subnets, .. } =
            Ledger::from_wire(record).unwrap_or_default();
        let (mut holdings, mut holders) = (Vec::with_capacity(ports.len()), Vec::with_capacity(ports.len()));
        let mut carried = BTreeSet::new();
        for mut port in ports {
            let port = &mut *port;
            for id in port.groups.iter() {
                if !carried.contains(id) {
                    carried.insert(id.clone());
                }
            }
            let (is_main, addresses) = (port.interface().is_empty(), port.addresses.iter().map(|it| it.ip));
            let holder = port
                .holder
                .take()
                .map(|it| (Arc::new(ObjectName { namespace: it.namespace, name: it.name }), it.uid));
            holders.extend(addresses.clone().map(|ip| (ip, holder.as_ref().map(|(pod, _)| pod.clone()))));
            let Some((pod, uid)) = holder.filter(|_| is_main) else { continue };
            let holding = Holding {
                port_id: std::mem::take(&mut port.id),
                addresses: addresses.collect(),
                is_unfiltered: port.binding.hybrid && port.binding.kind.is_nested(),
                is_floating: port.floating.is_some_and(|it| it.attached.is_some()),
            };
            holdings.push((pod, uid, holding));
        }
        holdings.sort_by(|a, b| (&a.0, &a.1).cmp(&(&b.0, &b.1)));
        holders.sort_by_key(|(address, _)| *address);
        let of_host = host.iter().flat_map(|host| &host.addresses).map(|it| it.address.addr());
        Self {
            holdings,
            holders,
            carried,
            host_addresses: of_host.chain(addresses).collect(),
            forwarding: host.into_iter().flat_map(|host| host.forwarding).chain(forwarding).collect(),
            ranges: subnets.iter().map(|subnet| subnet.cidr).collect(),
            networks: subnets.into_iter().map(|subnet| subnet.network_id).collect(),
        }
    }
}

impl NodePorts {
    fn find(&self, key: (&str, &str, &str)) -> Option<&Holding> {
        let at = self.holdings.binary_search_by_key(&key, |(pod, uid, _)| (&pod.namespace, &pod.name, uid));
        Some(&self.holdings[at.ok()?].2)
    }

    pub fn holding(&self, pod: &Pod) -> Option<&Holding> {
        self.find((&pod.namespace, &pod.name, pod.runtime_uid()))
    }

    /// The pods whose holdings `other` does not have as they are here.
    pub fn pods_unlike<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a ObjectName> {
        let mut rest = other.holdings.iter().peekable();
        let unlike = self.holdings.iter().filter(move |own| {
            while rest.next_if(|it| (&it.0, &it.1) < (&own.0, &own.1)).is_some() {}
            rest.next_if_eq(own).is_none()
        });
        unlike.map(|(pod, ..)| &**pod)
    }

    pub fn addresses_beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a IpAddr> {
        let is_beyond = |address: &&IpAddr| other.holders.binary_search_by_key(address, |it| &it.0).is_err();
        self.holders.iter().map(|(address, _)| address).filter(is_beyond)
    }

    pub fn holders(&self, address: IpAddr) -> impl Iterator<Item = &ObjectName> {
        let onwards = &self.holders[self.holders.partition_point(|it| it.0 < address)..];
        onwards.iter().take_while(move |it| it.0 == address).filter_map(|(_, pod)| pod.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use kuryr_records::ledger::{Address, Holder, PortFields, State, Subnet};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// By port: its address, and whether its pod holds it.
    type Ports = BTreeMap<u8, (u8, bool)>;

    fn pod(port: u8) -> Pod {
        // Pods' names do not follow their ports' order.
        Pod { name: format!("pod-{}", port * 3 % 7), uid: "uid".into(), ..Pod::default() }
    }

    fn ip(number: u8) -> IpAddr {
        [10, 0, 0, number].into()
    }

    fn read(ports: &Ports) -> NodePorts {
        let port = |(id, (address, is_held)): (&u8, &(u8, bool))| {
            let Pod { name, uid, .. } = pod(*id);
            PortFields {
                addresses: vec![Address { subnet: String::new(), ip: ip(*address) }],
                state: if *is_held { State::Held } else { State::Idle },
                holder: is_held.then(|| Holder { name, uid, ..Holder::default() }),
                ..PortFields::idle(format!("{id:011}"), Default::default())
            }
        };
        let ports = ports.iter().map(port).map(Into::into).collect();
        Ledger { ports, subnets: vec![Subnet::default()], ..Ledger::default() }
            .to_wire("node".into(), 1)
            .into()
    }

    fn ports() -> impl Strategy<Value = Ports> {
        prop::collection::btree_map(0..7u8, (0..4u8, any::<bool>()), 0..7)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn two_versions_differ_in_just_the_pods_and_addresses_that_have_changed(one in ports(), other in ports()) {
            let (these, those) = (read(&one), read(&other));
            let changed = one.iter().filter(|(id, port)| port.1 && other.get(id) != Some(port));
            let changed = BTreeSet::from_iter(changed.map(|(id, _)| pod(*id).object_name()));
            prop_assert!(these.pods_unlike(&those).eq(&changed));
            let addresses = |ports: &Ports| BTreeSet::from_iter(ports.values().map(|it| ip(it.0)));
            let beyond = BTreeSet::from_iter(these.addresses_beyond(&those).copied());
            prop_assert_eq!(beyond, &addresses(&one) - &addresses(&other));
        }

        #[test]
        fn a_pod_is_found_by_its_name_and_at_its_address_even_if_others_have_that_too(ports in ports()) {
            let read = read(&ports);
            for (id, (address, is_held)) in ports {
                prop_assert_eq!(read.holding(&pod(id)).map(|it| it.addresses[0]), is_held.then(|| ip(address)));
                prop_assert_eq!(read.holding(&Pod { uid: "another".into(), ..pod(id) }), None);
                for at in 0..4 {
                    prop_assert_eq!(read.holders(ip(at)).any(|it| it.name == pod(id).name), is_held && at == address);
                }
            }
        }
    }
}
