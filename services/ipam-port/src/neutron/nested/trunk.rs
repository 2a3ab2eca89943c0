//! Subports and their VLAN IDs. Neutron keeps an ID unique on a trunk, so a clash costs only another try.

use std::collections::BTreeSet;

use kuryr_cloud::{
    Priority,
    neutron::{Subport, Trunk},
};
use kuryr_config::VifDriver;
use kuryr_records::{binding::Kind, ledger::Port};

use crate::{
    model::port::Failure,
    neutron::{Client, target::BindTarget},
};

const LAST_VLAN: u16 = 4094;
const ATTEMPTS: u32 = 3;

impl Client {
    /// One call for all that the trunk lacks.
    pub(super) async fn add_subports(
        &self,
        target: &mut BindTarget,
        ids: &[String],
        priority: Priority,
    ) -> Result<(), Failure> {
        let _turn = self.parents.lock(&target.node).await;
        for attempt in 1.. {
            target.parent_id(VifDriver::NestedVlan)?;
            let Some(trunk) = target.parent.as_mut().ok().and_then(|it| it.trunk.as_mut()) else { break };
            let subports = number(ids, trunk, target.entry.ports(), fastrand::u16(1..=LAST_VLAN));
            let subports = subports.ok_or_else(|| format!("the trunk {} has no free VLAN ID", trunk.id))?;
            if subports.is_empty() {
                break;
            }
            match self.cloud.neutron(priority).add_subports(&trunk.id, &subports).await {
                Err(error) if error.is_subport_clash() && attempt < ATTEMPTS => {
                    self.find_parent(target, priority).await?;
                }
                added => return Ok(added.map(|()| trunk.sub_ports.extend(subports))?),
            }
        }
        Ok(())
    }
}

/// A port that has had an ID gets it back, as its pod's link has it. Others count up from `start`, which is
/// random so that a freed ID is seldom the next one.
fn number(ids: &[String], trunk: &Trunk, listed: &[Port], start: u16) -> Option<Vec<Subport>> {
    let on_trunk = BTreeSet::from_iter(trunk.sub_ports.iter().map(|subport| subport.vlan));
    let listed = || listed.iter().filter(|port| port.binding.kind == Kind::Vlan && port.binding.vlan > 0);
    let mut taken =
        BTreeSet::from_iter(listed().map(|port| port.binding.vlan).chain(on_trunk.iter().copied()));
    let mut given = on_trunk;
    let subport = |id: &String| {
        let former = listed().find(|port| port.id == *id).map(|port| port.binding.vlan);
        let free = || (start..=LAST_VLAN).chain(1..start).find(|vlan| taken.insert(*vlan));
        let vlan = former.filter(|vlan| given.insert(*vlan)).or_else(free)?;
        Some(Subport { port_id: id.clone(), vlan })
    };
    ids.iter().filter(|id| trunk.vlan_of(id).is_none()).map(subport).collect()
}

#[cfg(test)]
mod tests {
    use kuryr_records::binding::Binding;
    use proptest::{prelude::*, test_runner::RngSeed};

    use kuryr_records::ledger::PortFields;

    use super::*;

    fn trunk(vlans: impl IntoIterator<Item = u16>) -> Trunk {
        let sub_ports =
            vlans.into_iter().map(|vlan| Subport { port_id: format!("on-{vlan}"), vlan }).collect();
        Trunk { id: String::new(), sub_ports }
    }

    fn listed(id: &str, vlan: u16) -> Port {
        let binding = Binding { kind: Kind::Vlan, vlan, ..Binding::default() };
        Port::from(PortFields { binding: binding.into(), ..PortFields::idle(id.into(), Default::default()) })
    }

    #[test]
    fn a_port_gets_its_own_id_back_and_a_full_trunk_gives_none() {
        let ids = ["new", "back", "on-1"].map(String::from);
        let given = number(&ids, &trunk([1]), &[listed("back", LAST_VLAN)], LAST_VLAN).unwrap();
        assert_eq!(Vec::from_iter(given.iter().map(|it| it.vlan)), [2, LAST_VLAN]);
        assert_eq!(number(&ids[..2], &trunk(2..=LAST_VLAN), &[], 7), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_id_is_given_twice(
            used in prop::collection::btree_set(1..20u16, 0..15),
            former in prop::collection::vec(0..20u16, 0..60),
            start in prop_oneof![1..20u16, 4090..=LAST_VLAN],
        ) {
            let ports: Vec<_> = former.iter().enumerate().map(|(at, vlan)| listed(&at.to_string(), *vlan)).collect();
            let ids: Vec<_> = ports.iter().map(|port| port.id.clone()).collect();
            let given = number(&ids, &trunk(used.clone()), &ports, start).unwrap();
            let all = BTreeSet::from_iter(given.iter().map(|it| it.vlan).chain(used.clone()));
            prop_assert_eq!(all.len(), ids.len() + used.len());
            prop_assert!(all.iter().all(|vlan| (1..=LAST_VLAN).contains(vlan)));
        }
    }
}
