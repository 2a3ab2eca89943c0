//! The ways in which a pod's port reaches its node.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum VifDriver {
    #[default]
    NeutronVif,
    NestedVlan,
    NestedMacvlan,
    NestedDpdk,
    Sriov,
}

impl VifDriver {
    pub const ALL: [Self; 5] =
        [Self::NeutronVif, Self::NestedVlan, Self::NestedMacvlan, Self::NestedDpdk, Self::Sriov];

    pub fn name(self) -> &'static str {
        match self {
            Self::NeutronVif => "neutron-vif",
            Self::NestedVlan => "nested-vlan",
            Self::NestedMacvlan => "nested-macvlan",
            Self::NestedDpdk => "nested-dpdk",
            Self::Sriov => "sriov",
        }
    }

    /// The error says what was expected.
    pub fn parse(text: &str) -> Result<Self, String> {
        let named = |driver: &Self| driver.name() == text || (text, *driver) == ("generic", Self::NeutronVif);
        let expected = || format!("one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL.into_iter().find(named).ok_or_else(expected)
    }

    /// Whether the node is a VM, whose own port carries its pods'.
    pub fn is_nested(self) -> bool {
        matches!(self, Self::NestedVlan | Self::NestedMacvlan | Self::NestedDpdk)
    }

    /// Whether the port's own security groups see its traffic.
    pub fn is_filtered(self) -> bool {
        !matches!(self, Self::NestedMacvlan | Self::Sriov)
    }
}

impl fmt::Display for VifDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
