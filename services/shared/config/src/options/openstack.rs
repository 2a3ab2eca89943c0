//! Access to the cloud, and the resources to use in it.

use super::{ANY_INT, COUNT, Opt, POSITIVE, SECONDS, SECONDS_OR_ZERO, obsolete, opt, plain};
use crate::{
    feature::Feature::*,
    value::Kind::{self, *},
};

const AUTH_TYPE: Kind = OneOf(&[
    plain("password"),
    plain("v3password"),
    plain("token"),
    plain("v3token"),
    plain("v3applicationcredential"),
]);

const ENDPOINT_TYPE: Kind = OneOf(&[
    plain("public"),
    plain("internal"),
    plain("admin"),
    plain("publicURL").meaning(&["public"]),
    plain("internalURL").meaning(&["internal"]),
    plain("adminURL").meaning(&["admin"]),
]);

const ALGORITHM: Kind =
    OneOf(&[plain("ROUND_ROBIN"), plain("LEAST_CONNECTIONS"), plain("SOURCE_IP"), plain("SOURCE_IP_PORT")]);
const MILLISECONDS: Kind = Int(0, i32::MAX as i64);
const LIBNETWORK: &str = "Only Kuryr's Docker plugin reads it.";

#[rustfmt::skip]
pub const NEUTRON: &[Opt] = &[
    opt("cloud", Text, "", "The name of a cloud in clouds.yaml, in place of the credentials below.").added(),
    opt("clouds_file", Path, "", "Where clouds.yaml is, if not in one of its usual places.").added(),
    opt("auth_section", Word, "",
        "Another section, from which to read the options from auth_type to token."),
    opt("auth_type", AUTH_TYPE, "", "How to log in to Keystone.").formerly(&["auth_plugin"]).auth(),
    opt("auth_url", Url, "", "Keystone, with or without /v3.").auth(),
    opt("username", Text, "", "The user's name.").formerly(&["user_name", "user-name"]).auth(),
    opt("user_id", Word, "", "The user's ID, in place of a name and a domain.").auth(),
    opt("password", Secret, "", "The user's password. Write $$ for a dollar sign.").auth(),
    opt("user_domain_name", Text, "", "The name of the user's domain.").auth(),
    opt("user_domain_id", Word, "", "The ID of the user's domain.").auth(),
    opt("project_name", Text, "", "The name of the project to log in to.")
        .formerly(&["tenant_name", "tenant-name"]).auth(),
    opt("project_id", Word, "", "That project's ID, in place of a name and a domain.")
        .formerly(&["tenant_id", "tenant-id"]).auth(),
    opt("project_domain_name", Text, "", "The name of the project's domain.").auth(),
    opt("project_domain_id", Word, "", "The ID of the project's domain.").auth(),
    opt("default_domain_name", Text, "", "The domain's name for a user or project that has none given.").auth(),
    opt("default_domain_id", Word, "", "The domain's ID for a user or project that has none given.").auth(),
    opt("domain_name", Text, "", "The name of a domain to log in to, in place of a project.").auth(),
    opt("domain_id", Word, "", "The ID of a domain to log in to, in place of a project.").auth(),
    opt("system_scope", OneOf(&[plain("all")]), "", "Log in to the system, in place of a project.").auth(),
    opt("trust_id", Word, "", "A trust to log in through, in place of a project.").auth(),
    opt("application_credential_id", Word, "", "An application credential's ID.").auth(),
    opt("application_credential_name", Text, "", "An application credential's name; it needs the user too.")
        .auth(),
    opt("application_credential_secret", Secret, "", "The application credential's secret.").auth(),
    opt("token", Secret, "", "A Keystone token to log in with.").auth(),
    opt("region_name", Text, "", "The region whose endpoints to use."),
    opt("endpoint_type", ENDPOINT_TYPE, "", "Which of the catalog's endpoints to use. If not set: public."),
    opt("endpoint_override", Url, "", "Neutron's URL, in place of the catalog's.").added(),
    opt("cafile", Path, "", "The authority that signed the cloud's certificates."),
    opt("certfile", Path, "", "A client certificate."),
    opt("keyfile", Path, "", "The client certificate's key."),
    opt("insecure", Bool, "false", "Do not verify the cloud's certificates."),
    opt("timeout", SECONDS_OR_ZERO, "", "Seconds to wait for one request. If not set, or 0: the client's own limit."),
    opt("max_concurrent_requests", Int(2, 10_000), "8", "The most requests in flight.").added(),
    opt("max_requests_per_second", COUNT, "50", "The most requests a second; 0 for no limit.")
        .added().optional(),
    obsolete("enable_dhcp", Bool, LIBNETWORK),
    obsolete("default_subnetpool_v4", Text, LIBNETWORK),
    obsolete("default_subnetpool_v6", Text, LIBNETWORK),
    obsolete("vif_plugging_is_fatal", Bool, LIBNETWORK),
    obsolete("vif_plugging_timeout", ANY_INT, LIBNETWORK),
    obsolete("collect_timing", Bool, "It configures a Python library."),
    obsolete("split_loggers", Bool, "It configures a Python library."),
];

#[rustfmt::skip]
pub const NEUTRON_DEFAULTS: &[Opt] = &[
    opt("project", Word, "", "The ID of the project that owns what Kuryr creates."),
    opt("pod_subnet", Uuid, "", "The ID of the subnet for pods."),
    opt("pod_subnet_v6", Uuid, "", "For dual stack: the ID of an IPv6 subnet on the network of pod_subnet.")
        .added(),
    opt("pod_security_groups", List(&Uuid), "", "The IDs of the security groups for pods."),
    opt("ovs_bridge", Word, "", "The bridge to plug into if Neutron names none, usually br-int."),
    opt("network_device_mtu", Mtu, "0", 
        "A cap on the MTU of pods' interfaces, and the MTU of namespaces' networks; 0 for none.").optional(),
    opt("resource_tags", List(&Text), "", "Tags to put on what Kuryr creates."),
    opt("service_subnet", Uuid, "",
        "The ID of the subnet for load balancers, which holds the cluster IPs. Optional with [lb] load_balancers = needed.")
        .of(Services),
    opt("service_subnet_v6", Uuid, "",
        "For dual stack: the ID of an IPv6 subnet on the network of service_subnet.").added().of(Services),
    opt("external_svc_net", Uuid, "", "The ID of the network for floating IPs.").of(Services),
    opt("external_svc_subnet", Uuid, "", "The ID of the subnet for floating IPs.").of(Services),
    opt("lbaas_activation_timeout", SECONDS, "300", "Seconds to wait for a load balancer.").of(Services),
    opt("subnet_mapping", Dict(&Word, &Uuid), "", "The subnet of extra interfaces, by driver.")
        .of(ExtraInterfaces),
];

#[rustfmt::skip]
pub const OCTAVIA_DEFAULTS: &[Opt] = &[
    opt("member_mode", OneOf(&[plain("L3"), plain("L2")]), "",
        "How a balancer reaches its members: L3 through a router, L2 on their own subnets. If not set: \
         what suits the provider.").of(Services),
    opt("lb_algorithm", ALGORITHM, "", "How a balancer picks a member. If not set: what suits the provider.")
        .of(Services),
    opt("timeout_client_data", MILLISECONDS, "0", "Milliseconds that a client may idle; 0 for Octavia's own.")
        .of(Services),
    opt("timeout_member_data", MILLISECONDS, "0", "Milliseconds that a member may idle; 0 for Octavia's own.")
        .of(Services),
    opt("health_monitors", Bool, "false", "Let Octavia probe the members, in addition to kubelet's probes.")
        .added().of(Services),
    opt("max_concurrent_requests", Int(1, 10_000), "4",
        "The most requests to Octavia in flight. They do not count towards the limits in [neutron].")
        .added().of(Services),
    opt("endpoint_override", Url, "", "Octavia's URL, in place of the catalog's.").added().of(Services),
    opt("enforce_sg_rules", Bool, "true", 
        "Let an amphora's listeners enforce policy. If false, no amphora reaches an isolated pod.").of(NetworkPolicy),
    obsolete("sg_mode", OneOf(&[plain("update"), plain("create")]),
        "Octavia itself keeps the security group of a load balancer."),
];

#[rustfmt::skip]
pub const NAMESPACE_SUBNET: &[Opt] = &[
    opt("pod_router", Uuid, "", "The ID of the router that joins the subnets.").of(NamespaceSubnets),
    opt("pod_subnet_pool", Uuid, "", "The ID of the pool from which subnets come.").of(NamespaceSubnets),
    opt("pod_subnet_pool_v6", Uuid, "", "For dual stack: the ID of an IPv6 pool.").added().of(NamespaceSubnets),
    opt("create_in_advance", Bool, "false", "Give every namespace a network, without waiting for its first pod.")
        .added().of(NamespaceSubnets),
    opt("spare_networks", Int(0, 100), "2", "The routed networks that are kept ready for new namespaces.")
        .added().of(NamespaceSubnets),
    opt("max_networks", POSITIVE, "8", "The most networks that one namespace takes from the pool.")
        .added().of(NamespaceSubnets),
    opt("router_per_project", Bool, "false", "Give new subnets a router of their project as their gateway.")
        .added().of(NamespaceSubnets),
];

#[rustfmt::skip]
pub const TENANTS: &[Opt] = &[
    opt("allowed_subnets", List(&Uuid), "", "The IDs of subnets that any namespace may use.").added(),
    opt("allowed_security_groups", List(&Uuid), "", "The IDs of security groups that any pod may choose.")
        .added(),
    opt("allowed_floating_ips", List(&Ip), "", "Floating IPs that any pod or Service may take.").added(),
];

#[rustfmt::skip]
pub const NAMESPACE_SG: &[Opt] = &[
    opt("sg_allow_from_namespaces", Uuid, "", "The ID of the group that admits every namespace.")
        .of(NamespaceGroups),
    opt("sg_allow_from_default", Uuid, "", "The ID of the group that admits the default namespace.")
        .of(NamespaceGroups),
];

#[rustfmt::skip]
pub const POD_VIF_NESTED: &[Opt] = &[
    opt("worker_nodes_subnets", List(&Uuid), "",
        "The IDs of the nodes' subnets. A VM's port is sought there, no pod may choose their networks, and a \
         balancer in L2 mode reaches backends on the host network there.")
        .formerly(&["worker_nodes_subnet"]).of(Services),
    opt("node_security_groups", List(&Uuid), "",
        "The IDs of groups that each VM's port gets beside its own, so that nodes reach the watcher and pods their \
         nodes. kuryr init makes one if the VMs' groups are too narrow.").added().of(NestedVlan),
    opt("rev_update_attempts", POSITIVE, "3", "Attempts to update a node's address pairs.").of(NestedMacvlan),
    opt("activation_timeout", SECONDS, "90", "Seconds after which a subport that stays DOWN is attached anew.")
        .added().of(NestedVlan),
];

#[rustfmt::skip]
pub const HOST_PORT: &[Opt] = &[
    opt("subnets", List(&Uuid), "",
        "Gives each neutron-vif node a port of its own, through which it reaches pods and Services: the ID of \
         a subnet, and for dual stack that of another on its network.").added(),
    opt("security_groups", List(&Uuid), "",
        "The IDs of its groups. If not set: pod_security_groups, closed to outside but for Services' target ports.")
        .added(),
    opt("routes", List(&Cidr), "", "What to route through it besides the pod and service ranges.").added(),
];

#[rustfmt::skip]
pub const INGRESS: &[Opt] = &[
    opt("l7_router_uuid", Uuid, "",
        "The ID of the load balancer that serves Ingresses and Routes. If not set: Kuryr makes one.").of(Routes),
    opt("default_tls_secret", ObjectName, "",
        "The TLS Secret for hosts that ask for TLS and bring no certificate.").added().of(Routes),
];
