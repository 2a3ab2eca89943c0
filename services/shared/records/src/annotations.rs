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
