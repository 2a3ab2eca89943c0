//! The annotations through which users choose a pod's addresses, and those in which Kuryr answers.

pub const PROJECT: &str = "openstack.org/kuryr-project";
pub const NETWORK: &str = "openstack.org/kuryr-network";
pub const FIXED_IP: &str = "openstack.org/kuryr-fixed-ip";
pub const STICKY_IP: &str = "openstack.org/kuryr-sticky-ip";
pub const SECURITY_GROUPS: &str = "openstack.org/kuryr-security-groups";
pub const FLOATING_IP: &str = "openstack.org/kuryr-floating-ip";
pub const FLOATING_IP_ADDRESS: &str = "openstack.org/kuryr-floating-ip-address";
pub const INGRESS_BANDWIDTH: &str = "kubernetes.io/ingress-bandwidth";
pub const EGRESS_BANDWIDTH: &str = "kubernetes.io/egress-bandwidth";
pub const ATTACHMENTS: &str = "k8s.v1.cni.cncf.io/networks";
pub const ATTACHMENT_STATUS: &str = "k8s.v1.cni.cncf.io/network-status";
pub const ATTACHMENT_CONFIG: &str = "openstack.org/kuryr-config";
/// On a Node: further addresses from which it reaches its pods.
pub const NODE_ADDRESSES: &str = "openstack.org/kuryr-node-addresses";
/// On the mirror of a static pod: the UID under which kubelet runs it.
pub const MIRROR: &str = "kubernetes.io/config.mirror";

/// Those that the watcher passes on.
pub const OF_PODS: [&str; 10] = [
    NETWORK,
    FIXED_IP,
    STICKY_IP,
    SECURITY_GROUPS,
    FLOATING_IP,
    FLOATING_IP_ADDRESS,
    INGRESS_BANDWIDTH,
    EGRESS_BANDWIDTH,
    ATTACHMENTS,
    ATTACHMENT_STATUS,
];

/// kubelet's is a hash of 32 characters. The value goes into the ledger that all of a node's pods share.
pub const LONGEST_MIRROR: usize = 128;

/// On a Service, as cloud-provider-openstack reads it.
pub const INTERNAL: &str = "service.beta.kubernetes.io/openstack-internal-load-balancer";
pub const FLOATING_NETWORK: &str = "loadbalancer.openstack.org/floating-network-id";
pub const FLOATING_SUBNET: &str = "loadbalancer.openstack.org/floating-subnet-id";
/// These choose a floating IP's network in ways that Kuryr does not follow.
pub const FLOATING_CHOICES: [&str; 3] = [
    "loadbalancer.openstack.org/class",
    "loadbalancer.openstack.org/floating-subnet",
    "loadbalancer.openstack.org/floating-subnet-tags",
];

pub fn is_of_services(key: &str) -> bool {
    let own =
        ["load-balancer", "lb-algorithm", "health-monitor", "timeout-client-data", "timeout-member-data"];
    key.strip_prefix("openstack.org/kuryr-").is_some_and(|name| own.contains(&name))
        || [INTERNAL, FLOATING_NETWORK, FLOATING_SUBNET].contains(&key)
        || FLOATING_CHOICES.contains(&key)
}
