//! The checked settings, a struct for each section. `docs/configuration.md` describes the options;
//! comments here say only how a field differs from what is written.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use ipnet::IpNet;

use crate::{Ovsdb, Secret, VifDriver, resolve::Values};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// For every program to log once at start.
    pub warnings: Vec<String>,
    pub default: DefaultSection,
    pub kubernetes: Kubernetes,
    pub neutron_defaults: NeutronDefaults,
    pub neutron: Neutron,
    pub namespace_subnet: NamespaceSubnet,
    pub tenants: Tenants,
    pub vif_pool: VifPool,
    pub cni_daemon: CniDaemon,
    pub os_vif_ovs: OsVifOvs,
    pub health_server: HealthServer,
    pub cni_health_server: CniHealthServer,
    pub prometheus_exporter: PrometheusExporter,
    pub watcher: Watcher,
    pub lb: Lb,
    pub ingress: Ingress,
    pub policy: Policy,
    pub namespace_sg: NamespaceSg,
    pub octavia_defaults: OctaviaDefaults,
    pub pod_vif_nested: PodVifNested,
    pub binding: Binding,
    pub vhostuser: VhostUser,
    pub nested_dpdk: NestedDpdk,
    pub sriov: Sriov,
    pub host_port: HostPort,
    pub tracing: Tracing,
    pub(crate) values: Values,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DefaultSection {
    pub debug: bool,
    pub use_stderr: bool,
    /// Joined with `log_dir`, which alone gives `<program>.log`.
    pub log_file: Option<PathBuf>,
    /// Holds `<service>/grpc.sock`.
    pub runtime_dir: PathBuf,
    pub state_dir: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kubernetes {
    /// `None` leaves the choice to the caller: the kubeconfig's server, else `https://localhost:6443`.
    pub api_root: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    /// `None` if empty, or if it is the default and that file is missing.
    pub token_file: Option<PathBuf>,
    pub ssl_client_crt_file: Option<PathBuf>,
    pub ssl_client_key_file: Option<PathBuf>,
    /// `None` if empty, or if it is the default and that file is missing.
    pub ssl_ca_crt_file: Option<PathBuf>,
    pub ssl_verify_server_crt: bool,
    pub port_debug: bool,
    pub use_events: bool,
    pub watch_connection_timeout: Duration,
    pub watch_read_timeout: Duration,
    /// The sweep's period; `None` turns it off.
    pub watch_reconcile_period: Option<Duration>,
    pub kuryrport_delay: Duration,
    pub max_orphans: u32,
    /// `None` stands for the UID of `kube-system`.
    pub cluster_id: Option<String>,
    pub lease_namespace: String,
    /// Of a node without the label `pod_vif`.
    pub pod_vif_driver: VifDriver,
    /// The drivers whose ports are kept in stock.
    pub stocked_drivers: Vec<VifDriver>,
    /// `nodes_subnets_driver` is `openshift`.
    pub openshift_machines: bool,
    /// The `vif` handler is on.
    pub pods: bool,
    /// Any of the handlers for Services is on.
    pub services: bool,
    /// `None` leaves the choice to Octavia.
    pub octavia_provider: Option<String>,
    /// `pod_subnets_driver` is `namespace`.
    pub namespace_subnets: bool,
    /// `multi_vif_drivers` has more than `noop`.
    pub extra_interfaces: bool,
    pub additional_ifname_prefix: String,
    pub namespace_project_driver: ProjectDriver,
    pub pod_project_driver: ProjectDriver,
    pub service_project_driver: ProjectDriver,
    pub network_policy_project_driver: ProjectDriver,
    /// `pod_security_groups_driver`.
    pub groups_driver: GroupsDriver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupsDriver {
    Default,
    Policy,
    Namespace,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub health_port: u16,
    pub metrics_port: u16,
    /// `peers` is `address_groups`.
    pub address_groups: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ingress {
    pub l7_router_uuid: Option<String>,
    /// Its namespace and its name.
    pub default_tls_secret: Option<(String, String)>,
    /// The `ingresslb` handler is on.
    pub ingresses: bool,
    /// The `ocproute` handler is on.
    pub routes: bool,
}

impl Ingress {
    pub fn is_on(&self) -> bool {
        self.ingresses || self.routes
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamespaceSg {
    pub sg_allow_from_namespaces: Option<String>,
    pub sg_allow_from_default: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectDriver {
    Default,
    Annotation,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamespaceSubnet {
    pub pod_router: Option<String>,
    /// `pod_subnet_pool`, then `pod_subnet_pool_v6`.
    pub pools: Vec<String>,
    pub create_in_advance: bool,
    pub max_networks: usize,
    pub router_per_project: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tenants {
    pub allowed_subnets: Vec<String>,
    pub allowed_security_groups: Vec<String>,
    pub allowed_floating_ips: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NeutronDefaults {
    pub project: Option<String>,
    /// In lower case, as Neutron reports IDs. So are the groups.
    pub pod_subnet: Option<String>,
    pub pod_subnet_v6: Option<String>,
    pub subnet_mapping: BTreeMap<String, String>,
    pub pod_security_groups: Vec<String>,
    pub ovs_bridge: Option<String>,
    pub network_device_mtu: Option<u32>,
    pub resource_tags: Vec<String>,
    pub service_subnet: Option<String>,
    pub service_subnet_v6: Option<String>,
    pub external_svc_net: Option<String>,
    pub external_svc_subnet: Option<String>,
    pub lbaas_activation_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OctaviaDefaults {
    /// `None` leaves it to follow from the provider.
    pub member_mode: Option<MemberMode>,
    /// `None` leaves it to follow from the provider.
    pub lb_algorithm: Option<String>,
    /// In milliseconds; `None` for Octavia's own.
    pub timeout_client_data: Option<u32>,
    /// In milliseconds; `None` for Octavia's own.
    pub timeout_member_data: Option<u32>,
    pub health_monitors: bool,
    pub enforce_sg_rules: bool,
    pub max_concurrent_requests: u32,
    /// Octavia's URL, in place of the catalog's.
    pub endpoint_override: Option<String>,
}

/// How a load balancer reaches its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberMode {
    /// On their own subnets.
    L2,
    /// Through a router.
    L3,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodVifNested {
    pub worker_nodes_subnets: Vec<String>,
    pub rev_update_attempts: u32,
    pub activation_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub link_iface: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VhostUser {
    pub mount_point: PathBuf,
    pub ovs_vhu_path: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NestedDpdk {
    pub dpdk_driver: String,
    pub pci_mount_point: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sriov {
    pub default_physnet_subnets: BTreeMap<String, String>,
    pub physnet_resource_mappings: BTreeMap<String, String>,
    pub resource_driver_mappings: BTreeMap<String, String>,
    pub device_plugin_resource_prefix: String,
    pub kubelet_root_dir: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostPort {
    /// Empty if hosts get no port.
    pub subnets: Vec<String>,
    /// Already filled from `pod_security_groups` if not written.
    pub security_groups: Vec<String>,
    pub routes: Vec<IpNet>,
}

/// Access to OpenStack, with `auth_section` followed and `default_domain_*` filled into both domains.
#[derive(Clone, Debug, PartialEq)]
pub struct Neutron {
    /// `password`, `v3password`, `token`, `v3token` or `v3applicationcredential`.
    pub auth_type: Option<String>,
    pub auth_url: Option<String>,
    pub username: Option<String>,
    pub user_id: Option<String>,
    pub user_domain_name: Option<String>,
    pub user_domain_id: Option<String>,
    pub project_name: Option<String>,
    pub project_id: Option<String>,
    pub project_domain_name: Option<String>,
    pub project_domain_id: Option<String>,
    pub domain_name: Option<String>,
    pub domain_id: Option<String>,
    pub system_scope: Option<String>,
    pub trust_id: Option<String>,
    pub application_credential_id: Option<String>,
    pub application_credential_name: Option<String>,
    pub region_name: Option<String>,
    /// Neutron's URL, in place of the catalog's.
    pub endpoint_override: Option<String>,
    /// A name in `clouds.yaml`.
    pub cloud: Option<String>,
    pub password: Option<Secret>,
    pub token: Option<Secret>,
    pub application_credential_secret: Option<Secret>,
    pub cafile: Option<PathBuf>,
    pub certfile: Option<PathBuf>,
    pub keyfile: Option<PathBuf>,
    pub clouds_file: Option<PathBuf>,
    pub insecure: bool,
    pub timeout: Option<Duration>,
    /// `public`, `internal` or `admin`; `None` if not written.
    pub endpoint_type: Option<String>,
    pub max_concurrent_requests: u32,
    pub max_requests_per_second: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VifPool {
    /// Never above `ports_pool_max`.
    pub ports_pool_min: u32,
    pub ports_pool_max: Option<u32>,
    pub ports_pool_batch: u32,
    /// Idle ports in the whole cluster.
    pub ports_pool_idle_budget: u32,
    /// Idle ports beyond min + batch on a node are deleted after this long.
    pub ports_pool_idle_expiry: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CniDaemon {
    pub vif_annotation_timeout: Duration,
    pub docker_mode: bool,
    pub netns_proc_dir: Option<PathBuf>,
    pub cni_conf_dir: PathBuf,
    pub translate_services: bool,
    pub node_ports: bool,
    pub external_ip_ranges: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OsVifOvs {
    /// `None` lets the agent try the usual socket and the usual port.
    pub ovsdb_connection: Option<Ovsdb>,
    pub ovs_vsctl_timeout: Duration,
    pub network_device_mtu: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthServer {
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CniHealthServer {
    pub port: u16,
    /// In MiB.
    pub max_memory_usage: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PrometheusExporter {
    pub controller_exporter_port: u16,
    pub cni_exporter_port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Watcher {
    /// Published to subscribers. `None` stands for the address from which the API server is reached.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub health_port: u16,
    pub metrics_port: u16,
    /// What subscribers present; already filled from [`Kubernetes::token_file`] if not written.
    pub token_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lb {
    pub health_port: u16,
    pub metrics_port: u16,
    pub load_balancer_class: String,
    pub serves: Serves,
    /// Every Service gets a load balancer, unless its annotation declines.
    pub balances_all: bool,
    /// `None` turns readiness gates off.
    pub readiness_gate_timeout: Option<Duration>,
    /// `None` stands for the address from which the API server is reached.
    pub webhook_address: Option<IpAddr>,
    pub webhook_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serves {
    All,
    Class,
    ClusterIps,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tracing {
    pub otlp_endpoint: Option<String>,
}
