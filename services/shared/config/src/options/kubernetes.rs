//! The API server, handlers, drivers and port pools.

use super::{ANY_INT, COUNT, Opt, POSITIVE, SECONDS, SECONDS_OR_ZERO, choice, obsolete, opt, plain};
use crate::{
    feature::Feature::*,
    value::Kind::{self, *},
};

const HANDLER: Kind = OneOf(&[
    plain("vif").meaning(&["vif", "kuryrport"]),
    plain("kuryrport"),
    choice("service", Services),
    choice("endpoints", Services),
    choice("kuryrloadbalancer", Services),
    choice("lbaasspec", Services).meaning(&["service"]),
    choice("lb", Services).meaning(&["endpoints", "kuryrloadbalancer"]),
    choice("namespace", NamespaceSubnets).meaning(&["namespace", "kuryrnetwork"]),
    choice("kuryrnetwork", NamespaceSubnets),
    choice("kuryrnetwork_population", NamespaceSubnets),
    choice("kuryrnet", NamespaceSubnets).meaning(&["kuryrnetwork_population"]),
    choice("policy", NetworkPolicy).meaning(&["policy", "kuryrnetworkpolicy"]),
    choice("kuryrnetworkpolicy", NetworkPolicy),
    choice("kuryrnetpolicy", NetworkPolicy).meaning(&["kuryrnetworkpolicy"]),
    choice("pod_label", NetworkPolicy),
    choice("openshift_machine", OpenshiftMachines),
    choice("ocproute", Routes),
    choice("ingresslb", Routes),
]);

const VIF_DRIVER: Kind = OneOf(&[
    plain("neutron-vif"),
    plain("generic").meaning(&["neutron-vif"]),
    choice("nested-vlan", NestedVlan),
    choice("nested-macvlan", NestedMacvlan),
    choice("nested-dpdk", Dpdk),
    choice("sriov", Sriov),
]);

const POOL_DRIVER: Kind = OneOf(&[
    plain("neutron"),
    plain("generic").meaning(&["neutron"]),
    plain("noop"),
    choice("nested", NestedVlan),
    choice("multi_pool", MixedNodes),
]);

const PROJECT_DRIVER: Kind = OneOf(&[plain("default"), choice("annotation", ProjectAnnotation)]);
const SUBNETS_DRIVER: Kind = OneOf(&[plain("default"), choice("namespace", NamespaceSubnets)]);
const GROUPS_DRIVER: Kind =
    OneOf(&[plain("default"), choice("policy", NetworkPolicy), choice("namespace", NamespaceGroups)]);
const MULTI_VIF_DRIVER: Kind =
    OneOf(&[plain("noop"), choice("npwg_multiple_interfaces", ExtraInterfaces), choice("sriov", Sriov)]);
const NODES_DRIVER: Kind = OneOf(&[plain("config"), choice("openshift", OpenshiftMachines)]);

#[rustfmt::skip]
pub const KUBERNETES: &[Opt] = &[
    opt("api_root", Url, "",
        "The API server. If not set: the variable K8S_API, else the kubeconfig's server, else \
         https://localhost:6443. If written empty: the address that kubelet gives a pod in \
         KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT_HTTPS."),
    opt("kubeconfig", Path, "", "A kubeconfig file with the server and the credentials.").added(),
    opt("token_file", Path, "/var/run/secrets/kubernetes.io/serviceaccount/token",
        "A file with the bearer token. Empty for none. The default applies only if that file exists.")
        .if_present(),
    opt("ssl_client_crt_file", Path, "", "A client certificate, used if there is no token."),
    opt("ssl_client_key_file", Path, "", "The client certificate's key."),
    opt("ssl_ca_crt_file", Path, "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt",
        "The authority that signed the API server's certificate. The default applies only if that file \
         exists.").if_present(),
    opt("ssl_verify_server_crt", Bool, "true",
        "Verify the API server's certificate. The original's default is false."),
    opt("enabled_handlers", List(&HANDLER), "vif,endpoints,service,kuryrloadbalancer,kuryrport",
        "What the controller handles. vif gives pods their ports, and implies kuryrport. Any of \
         service, endpoints and kuryrloadbalancer gives Services their load balancers. ingresslb \
         serves Ingresses, and ocproute OpenShift Routes."),
    opt("pod_vif_driver", VIF_DRIVER, "neutron-vif",
        "How a pod is attached, unless its node's label pod_vif says otherwise. neutron-vif binds a port to \
         the node, which runs Open vSwitch. The nested drivers are for nodes that are VMs."),
    opt("vif_pool_driver", POOL_DRIVER, "neutron",
        "noop makes a port for each pod; any other keeps a pool of wired ports on each node. The \
         original's default is noop."),
    opt("pod_project_driver", PROJECT_DRIVER, "default",
        "Chooses a pod's project. default takes [neutron_defaults] project; annotation prefers the \
         namespace's openstack.org/kuryr-project."),
    opt("pod_subnets_driver", SUBNETS_DRIVER, "default",
        "Chooses a pod's subnet. default takes [neutron_defaults] pod_subnet; namespace gives each \
         namespace its own, whatever the handlers."),
    opt("pod_security_groups_driver", GROUPS_DRIVER, "",
        "Chooses a pod's security groups. default takes [neutron_defaults] pod_security_groups; policy \
         enforces NetworkPolicies, whatever the handlers; namespace isolates namespaces without them. Unset \
         means policy, or default if pod_vif_driver is nested-macvlan or sriov."),
    opt("port_debug", Bool, "false", "Name each port after its pod, at the cost of more calls to Neutron."),
    opt("use_events", Bool, "true", "Report progress and failures as Kubernetes Events."),
    opt("watch_connection_timeout", SECONDS, "30", "Seconds to wait for a connection to the API server."),
    opt("watch_read_timeout", SECONDS, "60", "Seconds to wait for the API server's answer."),
    opt("watch_reconcile_period", SECONDS_OR_ZERO, "120",
        "Seconds between sweeps for orphans and drift. 0 turns the sweep off.").optional(),
    opt("kuryrport_delay", SECONDS_OR_ZERO, "20",
        "Seconds for which a pod that has not started gets no KuryrPort. The original's daemon waits for that \
         record, so set 0 while it serves some nodes.").added(),
    opt("max_orphans", Int(0, i32::MAX as i64), "20",
        "A sweep that finds more orphans of one kind deletes none, and asks the operator.").added(),
    opt("cluster_id", ClusterId, "",
        "Marks this cluster's resources in OpenStack, so no two clusters may share one. If not set: the \
         UID of the namespace kube-system.").added(),
    opt("lease_namespace", Namespace, "kuryr-system",
        "Where the Leases are, through which services find the watchers and share out work.").added(),

    opt("service_project_driver", PROJECT_DRIVER, "default", "Chooses a Service's project.").of(Services),
    opt("service_subnets_driver", OneOf(&[plain("default")]), "default", "Chooses a Service's subnet.")
        .of(Services),
    opt("service_security_groups_driver", GROUPS_DRIVER, "default", 
        "Read for the original's sake: pod_security_groups_driver decides.")
        .of(Services),
    opt("endpoints_lbaas_driver", OneOf(&[plain("lbaasv2")]), "lbaasv2", "Makes load balancers.").of(Services),
    opt("endpoints_driver_octavia_provider", Word, "default",
        "The Octavia provider, such as ovn or amphora. default leaves the choice to lb.").of(Services),
    opt("service_public_ip_driver", OneOf(&[plain("neutron_floating_ip")]), "neutron_floating_ip",
        "Gives Services their public addresses.").of(Services),
    opt("namespace_project_driver", PROJECT_DRIVER, "default", "Chooses a namespace's project.")
        .of(NamespaceSubnets),
    opt("network_policy_project_driver", PROJECT_DRIVER, "default", "Chooses a policy's project.")
        .of(NetworkPolicy),
    opt("network_policy_driver", OneOf(&[plain("default")]), "default", "Translates policies.")
        .of(NetworkPolicy),
    opt("multi_vif_drivers", List(&MULTI_VIF_DRIVER), "noop", 
        "npwg_multiple_interfaces, or sriov, gives pods the extra interfaces that they ask for.").of(ExtraInterfaces),
    opt("additional_ifname_prefix", Word, "eth", "Extra interfaces are this with 1, 2 and so on.")
        .of(ExtraInterfaces),
    opt("nodes_subnets_driver", NODES_DRIVER, "config", 
        "Finds the nodes' subnets. config takes worker_nodes_subnets; openshift adds those of the Machines.")
        .of(NestedVlan),
    opt("enable_manager", Switch(true, PoolManager), "false", "Serve the pool manager's socket.")
        .of(PoolManager),

    obsolete("watch_retry_timeout", ANY_INT, "A failing watch is retried without end."),
    obsolete("controller_ha", Bool, "Replicas always share the work through Leases."),
    obsolete("controller_ha_elector_port", ANY_INT, "Leases replace the elector sidecar."),
];

#[rustfmt::skip]
pub const VIF_POOL: &[Opt] = &[
    opt("ports_pool_min", COUNT, "5", "Idle ports to keep ready on a node."),
    opt("ports_pool_max", COUNT, "0",
        "The most idle ports on a node; 0 for no limit. It wins over ports_pool_min.").optional(),
    opt("ports_pool_batch", POSITIVE, "10", "Ports to create in one call."),
    opt("ports_pool_idle_budget", COUNT, "1000", "The most idle ports in the whole cluster.").added(),
    opt("ports_pool_idle_expiry", SECONDS_OR_ZERO, "300",
        "Seconds after which a node's idle ports beyond ports_pool_min + ports_pool_batch are deleted.")
        .added(),
    opt("vif_pool_mapping", Dict(&VIF_DRIVER, &POOL_DRIVER), "",
        "The pool driver of each VIF driver. neutron-vif:noop turns pools off."),
    opt("pools_vif_drivers", Dict(&POOL_DRIVER, &VIF_DRIVER), "",
        "Deprecated: vif_pool_mapping the other way round, read if that is not set."),
    obsolete("ports_pool_update_frequency", ANY_INT, "Freed ports return to the pool on events, not on a timer."),
];
