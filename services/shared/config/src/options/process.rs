//! Logging, ports, directories and the node's plumbing.

use super::{ANY_INT, Opt, PORT, SECONDS, SECONDS_OR_ZERO, obsolete, opt};
use crate::{feature::Feature::*, value::Kind::*};

const UNREAD: &str = "The original does not use it either.";

#[rustfmt::skip]
pub const DEFAULT: &[Opt] = &[
    opt("debug", Bool, "false", "Log in detail, as -d does."),
    opt("use_stderr", Bool, "false", "Log to standard error even if there is a log file."),
    opt("log_file", Path, "", "A file to log to. A relative one is in log_dir.").formerly(&["logfile"]),
    opt("log_dir", Path, "", "The log file's directory. Alone, it gives a file named after the program.")
        .formerly(&["logdir"]),
    opt("runtime_dir", AbsolutePath, "/run/kuryr", "Holds each service's gRPC socket, as SERVICE/grpc.sock.").added(),
    opt("state_dir", AbsolutePath, "/var/lib/kuryr", "Where the agent keeps what must outlive a restart.").added(),
    opt("use_syslog", Switch(true, Syslog), "false", "Log to syslog.").of(Syslog),
    opt("use_json", Switch(true, JsonLogs), "false", "Log as JSON.").of(JsonLogs),
    obsolete("use_journal", Bool, "Under systemd, standard error already goes to the journal."),
    obsolete("log_config_append", Path, "It configures Python's logging.").formerly(&["log_config"]),
    obsolete("bindir", Path, "No helper programs are run."),
    obsolete("pybasedir", Path, "There is no Python."),
    obsolete("subnetpool_name_prefix", Text, UNREAD),
    obsolete("deployment_type", Text, UNREAD),
];

#[rustfmt::skip]
pub const WATCHER: &[Opt] = &[
    opt("address", Ip, "",
        "The address that a watcher publishes to its subscribers. If not set: the one from which it \
         reaches the API server.").added(),
    opt("port", PORT, "9650", "The port of the watcher's gRPC stream.").added(),
    opt("health_port", PORT, "8083", "The port of the watcher's /ready and /alive.").added(),
    opt("metrics_port", PORT, "9656", "The port of the watcher's /metrics.").added(),
    opt("token_file", Path, "",
        "A file with the token that subscribers present, best one with the audience kuryr-watcher. If \
         not set: [kubernetes] token_file.").added(),
];

#[rustfmt::skip]
pub const LB: &[Opt] = &[
    opt("health_port", PORT, "8084", "The port of the lb service's /ready and /alive.").added().of(Services),
    opt("metrics_port", PORT, "9657", "The port of the lb service's /metrics.").added().of(Services),
    opt("load_balancer_class", Word, "openstack.org/kuryr",
        "The loadBalancerClass that names Kuryr.").added().of(Services),
    opt("serves", OneOf(&[super::plain("all"), super::plain("class"), super::plain("cluster_ips")]), "all",
        "Which LoadBalancer Services get a floating IP and a status: those with load_balancer_class or no class, \
         only those with that class, or none. Their cluster IPs work in any case.").added().of(Services),
    opt("load_balancers", OneOf(&[super::plain("all"), super::plain("needed")]), "all",
        "Which Services get a load balancer: all, so that VMs can call any cluster IP, or only LoadBalancer \
         Services and those that nodes cannot translate.").added().of(Services),
    opt("readiness_gate_timeout", SECONDS_OR_ZERO, "120",
        "Seconds for which a new backend of a floating IP stays unready while it is no member. 0 gives no pod a \
         readiness gate.").added().of(Services),
    opt("webhook_address", Ip, "",
        "The address at which the API server calls lb to put that gate on a pod. If not set: the one from which \
         lb reaches the API server.").added().of(Services),
    opt("webhook_port", PORT, "9651", "The port of that webhook.").added().of(Services),
];

#[rustfmt::skip]
pub const POLICY: &[Opt] = &[
    opt("health_port", PORT, "8085", "The port of the policy service's /ready and /alive.").added(),
    opt("metrics_port", PORT, "9658", "The port of the policy service's /metrics.").added(),
    opt("peers", OneOf(&[super::plain("prefixes"), super::plain("address_groups")]), "prefixes",
        "How rules name pods: one rule for each address, or address groups, which some older Neutron drivers \
         ignore, admitting everyone.").added(),
];

#[rustfmt::skip]
pub const CNI_DAEMON: &[Opt] = &[
    opt("vif_annotation_timeout", SECONDS, "60", "Seconds that a CNI ADD waits for the pod's port."),
    opt("docker_mode", Bool, "false", "The agent runs in a container, with the host's /proc at netns_proc_dir."),
    opt("netns_proc_dir", Path, "", "Replaces /proc in the paths of network namespaces; usually /host_proc."),
    opt("cni_conf_dir", AbsolutePath, "/etc/cni/net.d",
        "The runtime's CNI directory, checked for another plugin's file that sorts first.").added(),
    opt("record_flows", Bool, "true", "Note pods' connections that fail, for `kuryr flows` and its metric.").added(),
    opt("translate_services", Bool, "true",
        "Translate Services on the node, with eBPF. If false, they need load balancers.").added().of(Services),
    opt("node_ports", Bool, "true", "Serve node ports and hostPorts.").added(),
    opt("external_ip_ranges", List(&Cidr), "",
        "Where a Service's externalIPs may lie. Whoever can make a Service can capture pods' traffic to these.")
        .added().of(Services),
    opt("daemon_enabled", Switch(false, Daemonless), "true", "Let the node daemon do the plumbing.")
        .of(Daemonless),
    obsolete("bind_address", Word, "kuryr-cni reaches the agent over a Unix socket in runtime_dir."),
    obsolete("worker_num", ANY_INT, "The agent serves calls concurrently in one process."),
    obsolete("pyroute2_timeout", ANY_INT, "It configures a Python library."),
    obsolete("cni_failures_count", ANY_INT, "The probes check for causes and do not count failed calls."),
];

#[rustfmt::skip]
pub const OS_VIF_OVS: &[Opt] = &[
    opt("ovsdb_connection", Ovsdb, "",
        "The Open vSwitch database. If not set, the agent tries unix:/run/openvswitch/db.sock and \
         tcp:127.0.0.1:6640."),
    opt("ovs_vsctl_timeout", SECONDS, "120", "Seconds to wait for the Open vSwitch database."),
    opt("network_device_mtu", Int(68, 65_535), "1500", "The MTU if Neutron gives none."),
    opt("isolate_vif", Switch(true, IsolatedPorts), "false", "Plug ports on the dead VLAN.").of(IsolatedPorts),
    obsolete("ovsdb_interface", Word, "The agent always speaks the OVSDB protocol itself."),
];

pub const HEALTH_SERVER: &[Opt] =
    &[opt("port", PORT, "8082", "The port of the controller's /ready and /alive.")];

#[rustfmt::skip]
pub const CNI_HEALTH_SERVER: &[Opt] = &[
    opt("port", PORT, "8090", "The port of the agent's /ready and /alive."),
    opt("max_memory_usage", Int(-1, i32::MAX as i64), "-1",
        "MiB of memory above which the agent's /alive fails; -1 for no limit.").optional(),
    obsolete("cg_path", Path, "The agent is one process, and measures itself."),
];

pub const PROMETHEUS_EXPORTER: &[Opt] = &[
    opt("controller_exporter_port", PORT, "9654", "The port of the controller's /metrics."),
    opt("cni_exporter_port", PORT, "9655", "The port of the agent's /metrics."),
];

pub const TRACING: &[Opt] =
    &[opt("otlp_endpoint", Url, "", "An OTLP/gRPC receiver for traces. If not set, none are sent.").added()];

pub const BINDING: &[Opt] = &[
    opt(
        "link_iface",
        Word,
        "",
        "The parent of VLAN and MACVLAN links. If not set, or not there: the link with the VM port's MAC.",
    )
    .of(NestedVlan),
    obsolete("default_driver", Word, "pod_vif_driver alone decides how a port is bound.")
        .formerly(&["driver"]),
    obsolete("enabled_drivers", List(&Word), UNREAD),
    obsolete("veth_dst_prefix", Word, UNREAD),
];

pub const POOL_MANAGER: &[Opt] =
    &[opt("sock_file", Path, "/run/kuryr/kuryr_manage.sock", "The pool manager's socket.").of(PoolManager)];

pub const VHOSTUSER: &[Opt] = &[
    opt("mount_point", Path, "/var/cni/vhostuser", "Where pods find vhost-user sockets.").of(Dpdk),
    opt("ovs_vhu_path", Path, "/var/run/openvswitch/", "Where Open vSwitch keeps them.").of(Dpdk),
];

pub const NESTED_DPDK: &[Opt] = &[
    opt("dpdk_driver", Word, "uio_pci_generic", "The kernel driver for DPDK devices.").of(Dpdk),
    opt("pci_mount_point", Path, "/var/pci_address", "Where pods find their PCI addresses.").of(Dpdk),
];

#[rustfmt::skip]
pub const SRIOV: &[Opt] = &[
    opt("default_physnet_subnets", Dict(&Word, &Uuid), "", "Subnets that any pod may use, by physical network.").of(Sriov),
    opt("physnet_resource_mappings", Dict(&Word, &Word), "", "The resource of each physical network.").of(Sriov),
    opt("resource_driver_mappings", Dict(&Word, &Word), "", "The kernel driver of each resource.").of(Sriov),
    
    opt("device_plugin_resource_prefix", Word, "intel.com", "The prefix of resource names.").of(Sriov),
    opt("kubelet_root_dir", Path, "/var/lib/kubelet", "Where kubelet's socket is.").of(Sriov),
    obsolete("physical_device_mappings", List(&Word), "kubelet names each pod's functions."),
    obsolete("enable_pod_resource_service", Bool, "The agent always asks kubelet for a pod's functions."),
    obsolete("enable_node_annotations", Bool, "The agent itself sets a function's MAC and VLAN, and tells Neutron nothing."),
];
