//! What a file can ask for, and which of it exists.

use std::fmt;

/// Taking a feature out of here accepts its handlers and drivers, and puts its options into the sample.
const UNBUILT: &[Feature] =
    &[Feature::PoolManager, Feature::IsolatedPorts, Feature::Daemonless, Feature::Syslog, Feature::JsonLogs];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    Pods,
    Services,
    NamespaceSubnets,
    NamespaceGroups,
    NetworkPolicy,
    ProjectAnnotation,
    ExtraInterfaces,
    NestedVlan,
    NestedMacvlan,
    MixedNodes,
    Dpdk,
    Sriov,
    Routes,
    OpenshiftMachines,
    PoolManager,
    IsolatedPorts,
    Daemonless,
    Syslog,
    JsonLogs,
}

impl Feature {
    pub fn is_built(self) -> bool {
        !UNBUILT.contains(&self)
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pods => "pod networking",
            Self::Services => "load balancing for Services",
            Self::NamespaceSubnets => "a subnet per namespace",
            Self::NamespaceGroups => "a security group per namespace",
            Self::NetworkPolicy => "NetworkPolicy",
            Self::ProjectAnnotation => "a project per namespace",
            Self::ExtraInterfaces => "more than one interface per pod",
            Self::NestedVlan => "nested VLAN mode",
            Self::NestedMacvlan => "nested MACVLAN mode",
            Self::MixedNodes => "a VIF driver per node",
            Self::Dpdk => "DPDK",
            Self::Sriov => "SR-IOV",
            Self::Routes => "routing for Ingresses and OpenShift Routes",
            Self::OpenshiftMachines => "subnet discovery from OpenShift Machines",
            Self::PoolManager => "the pool manager's socket",
            Self::IsolatedPorts => "plugging on the dead VLAN",
            Self::Daemonless => "running without the node daemon",
            Self::Syslog => "logging to syslog",
            Self::JsonLogs => "logging as JSON",
        })
    }
}
