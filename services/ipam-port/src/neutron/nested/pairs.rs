//! The address pairs that let a VM's port carry MACVLAN pods. A pair is ours if it has one of our ports' MACs.

use kuryr_cloud::{
    Error, ErrorKind,
    neutron::{self, AddressPair, PortChange},
};
use kuryr_records::ledger::Port;

use crate::{model::port::Failure, neutron::Client};

impl Client {
    pub(super) async fn set_pairs(&self, node: &str, ports: &[Port], present: bool) -> Result<(), Failure> {
        let Some(id) = ports.first().map(|port| &port.binding.carrier) else { return Ok(()) };
        let change = |parent: &neutron::Port| changed(&parent.allowed_address_pairs, ports, present);
        if !self.change_pairs(node, id, change).await? && present {
            return Err(format!("the port {id} of the node {node} is gone").into());
        }
        Ok(())
    }

    /// False if the port is gone. Neutron replaces the list whole, so a write holds only for the revision that
    /// was read.
    pub async fn change_pairs(
        &self,
        node: &str,
        id: &str,
        changed: impl Fn(&neutron::Port) -> Option<Vec<AddressPair>>,
    ) -> Result<bool, Error> {
        let (neutron, _turn) = (self.urgent(), self.parents.lock(&node.to_owned()).await);
        let attempts = self.config.pod_vif_nested.rev_update_attempts;
        for attempt in 1.. {
            let Some(parent) = neutron.port(id).await? else { return Ok(false) };
            let Some(pairs) = changed(&parent) else { break };
            let change = PortChange { allowed_address_pairs: Some(pairs), ..PortChange::default() };
            match neutron.update_port(id, &change, Some(parent.revision_number)).await {
                Err(error) if error.kind() == ErrorKind::Stale && attempt < attempts => {}
                updated => return updated.map(|_| true),
            }
        }
        Ok(true)
    }
}

/// `None` if the list is right as it is.
fn changed(pairs: &[AddressPair], ports: &[Port], present: bool) -> Option<Vec<AddressPair>> {
    let (ours, mut others): (Vec<_>, Vec<_>) =
        pairs.iter().cloned().partition(|pair| ports.iter().any(|port| port.mac == pair.mac_address));
    let addresses =
        ports.iter().filter(|_| present).flat_map(|port| port.addresses.iter().map(move |it| (port, it.ip)));
    let wanted: Vec<_> = addresses
        .map(|(port, ip)| AddressPair { ip_address: ip.to_string(), mac_address: port.mac.clone() })
        .collect();
    (ours.len() != wanted.len() || !wanted.iter().all(|pair| ours.contains(pair))).then(|| {
        others.extend(wanted);
        others
    })
}

#[cfg(test)]
mod tests {
    use kuryr_records::ledger::{Address, PortFields};

    use super::*;

    #[test]
    fn other_people_s_pairs_stay_even_with_our_address_and_a_repeat_writes_nothing() {
        let pair = |mac: &str| AddressPair { ip_address: "10.0.0.5".into(), mac_address: mac.into() };
        let addresses = vec![Address { subnet: String::new(), ip: [10, 0, 0, 5].into() }];
        let ports = [Port::from(PortFields {
            mac: "ours".into(),
            addresses,
            ..PortFields::idle(String::new(), Default::default())
        })];
        let (before, after) = (vec![pair("theirs")], vec![pair("theirs"), pair("ours")]);
        assert_eq!(
            [changed(&before, &ports, true), changed(&after, &ports, true)],
            [Some(after.clone()), None]
        );
        assert_eq!([changed(&after, &ports, false), changed(&before, &ports, false)], [Some(before), None]);
    }
}
