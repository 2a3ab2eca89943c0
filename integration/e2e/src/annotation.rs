//! The annotations that users set and read, spelled apart from the product's own constants.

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
pub const ATTACHMENT_CONFIG: &str = "openstack.org/kuryr-config";
pub const NETWORK_STATUS: &str = "k8s.v1.cni.cncf.io/network-status";
