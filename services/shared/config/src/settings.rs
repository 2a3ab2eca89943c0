//! The checked settings, a struct for each section. `docs/configuration.md` describes the options;
//! comments here say only how a field differs from what is written.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use ipnet::IpNet;

use crate::{
    Ovsdb, Secret, VifDriver,
    resolve::Values,
    section::{FromValue, Section},
    value::Value,
};

pub(crate) const SERVICE_HANDLERS: [&str; 3] = ["service", "endpoints", "kuryrloadbalancer"];

/// Declares the sections, and [`Config`] with a field for each. A field has the value of the option with
/// its name, unless an expression follows it, in which `$s` is the section.
macro_rules! sections {
    (@read $s:ident $field:ident) => { $s.get(stringify!($field)) };
    (@read $s:ident $field:ident $value:expr) => { $value };
    (|$s:ident| $($(#[$doc:meta])* [$section:ident] pub struct $name:ident {
        $($(#[$field_doc:meta])* pub $field:ident: $type:ty $(= $value:expr)?,)*
    })*) => {
        $($(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        })*

        #[derive(Clone, Debug, PartialEq)]
        pub struct Config {
            /// For every program to log once at start.
            pub warnings: Vec<String>,
            $(pub $section: $name,)*
            pub(crate) values: Values,
        }

        impl Config {
            pub(crate) fn new(values: Values, program: &str, warnings: Vec<String>) -> Self {
                $(let $s = Section { program, ..Section::new(&values, stringify!($section)) };
                let $section = $name { $($field: sections!(@read $s $field $($value)?),)* };)*
                Self { warnings, $($section,)* values }
            }
        }
    };
}

sections! { |s|
    [default] pub struct DefaultSection {
        pub debug: bool,
        pub use_stderr: bool,
        /// Joined with `log_dir`, which alone gives `<program>.log`.
        pub log_file: Option<PathBuf> = log_file(s),
        /// Holds `<service>/grpc.sock`.
        pub runtime_dir: PathBuf,
        pub state_dir: PathBuf,
    }

    [kubernetes] pub struct Kubernetes {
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
        /// The drivers whose ports are kept in a port pool.
        pub pooled_drivers: Vec<VifDriver> = pooled_drivers(s),
        /// `nodes_subnets_driver` is `openshift`.
        pub openshift_machines: bool = s.is("nodes_subnets_driver", "openshift"),
        /// The `vif` handler is on.
        pub pods: bool = s.has_handler("vif"),
        /// Any of the handlers for Services is on.
        pub services: bool = SERVICE_HANDLERS.iter().any(|name| s.has_handler(name)),
        /// `None` leaves the choice to Octavia.
        pub octavia_provider: Option<String> =
            s.text("endpoints_driver_octavia_provider").filter(|name| name != "default"),
        /// `pod_subnets_driver` is `namespace`.
        pub namespace_subnets: bool = s.is("pod_subnets_driver", "namespace"),
        /// `multi_vif_drivers` has more than `noop`.
        pub extra_interfaces: bool = s.list("multi_vif_drivers").iter().any(|name| name != "noop"),
        pub additional_ifname_prefix: String,
        pub namespace_project_driver: ProjectDriver,
        pub pod_project_driver: ProjectDriver,
        pub service_project_driver: ProjectDriver,
        pub network_policy_project_driver: ProjectDriver,
        /// `pod_security_groups_driver`.
        pub groups_driver: GroupsDriver = groups_driver(s),
        /// It is written out, and no pod may then start where it does not hold.
        pub insists_on_groups: bool = s.text("pod_security_groups_driver").is_some(),
    }

    [policy] pub struct Policy {
        pub health_port: u16,
        pub metrics_port: u16,
        /// `peers` is `address_groups`.
        pub address_groups: bool = s.is("peers", "address_groups"),
    }

    [ingress] pub struct Ingress {
        pub l7_router_uuid: Option<String>,
        /// Its namespace and its name.
        pub default_tls_secret: Option<(String, String)>,
        /// The `ingresslb` handler is on.
        pub ingresses: bool = s.has_handler("ingresslb"),
        /// The `ocproute` handler is on.
        pub routes: bool = s.has_handler("ocproute"),
    }

    [namespace_sg] pub struct NamespaceSg {
        pub sg_allow_from_namespaces: Option<String>,
        pub sg_allow_from_default: Option<String>,
    }

    [namespace_subnet] pub struct NamespaceSubnet {
        pub pod_router: Option<String>,
        /// `pod_subnet_pool`, then `pod_subnet_pool_v6`.
        pub pools: Vec<String> =
            s.text("pod_subnet_pool").into_iter().chain(s.text("pod_subnet_pool_v6")).collect(),
        pub create_in_advance: bool,
        pub spare_networks: usize,
        pub max_networks: usize,
        pub router_per_project: bool,
    }

    [tenants] pub struct Tenants {
        pub allowed_subnets: Vec<String>,
        pub allowed_security_groups: Vec<String>,
        pub allowed_floating_ips: Vec<IpAddr>,
    }

    [neutron_defaults] pub struct NeutronDefaults {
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

    [octavia_defaults] pub struct OctaviaDefaults {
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

    [pod_vif_nested] pub struct PodVifNested {
        pub worker_nodes_subnets: Vec<String>,
        pub node_security_groups: Vec<String>,
        pub rev_update_attempts: u32,
        pub activation_timeout: Duration,
    }

    [binding] pub struct Binding {
        pub link_iface: Option<String>,
    }

    [vhostuser] pub struct VhostUser {
        pub mount_point: PathBuf,
        pub ovs_vhu_path: PathBuf,
    }

    [nested_dpdk] pub struct NestedDpdk {
        pub dpdk_driver: String,
        pub pci_mount_point: PathBuf,
    }

    [sriov] pub struct Sriov {
        pub default_physnet_subnets: BTreeMap<String, String>,
        pub physnet_resource_mappings: BTreeMap<String, String>,
        pub resource_driver_mappings: BTreeMap<String, String>,
        pub device_plugin_resource_prefix: String,
        pub kubelet_root_dir: PathBuf,
    }

    [host_port] pub struct HostPort {
        /// Empty if hosts get no port.
        pub subnets: Vec<String>,
        pub security_groups: Vec<String>,
        pub routes: Vec<IpNet>,
    }

    /// Access to OpenStack, with `auth_section` followed and `default_domain_*` filled into both domains.
    [neutron] pub struct Neutron {
        /// `password`, `v3password`, `token`, `v3token` or `v3applicationcredential`.
        pub auth_type: Option<String>,
        pub auth_url: Option<String>,
        pub username: Option<String>,
        pub user_id: Option<String>,
        pub user_domain_name: Option<String> = domain(s, "user_domain_name", "user_domain_id").0,
        pub user_domain_id: Option<String> = domain(s, "user_domain_name", "user_domain_id").1,
        pub project_name: Option<String>,
        pub project_id: Option<String>,
        pub project_domain_name: Option<String> = domain(s, "project_domain_name", "project_domain_id").0,
        pub project_domain_id: Option<String> = domain(s, "project_domain_name", "project_domain_id").1,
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

    [vif_pool] pub struct VifPool {
        /// Never above `ports_pool_max`.
        pub ports_pool_min: u32,
        pub ports_pool_max: Option<u32>,
        pub ports_pool_batch: u32,
        /// Idle ports in the whole cluster.
        pub ports_pool_idle_budget: u32,
        /// Idle ports beyond min + batch on a node are deleted after this long.
        pub ports_pool_idle_expiry: Duration,
    }

    [cni_daemon] pub struct CniDaemon {
        pub vif_annotation_timeout: Duration,
        pub docker_mode: bool,
        pub netns_proc_dir: Option<PathBuf>,
        pub cni_conf_dir: PathBuf,
        pub record_flows: bool,
pub translate_services: bool,
        pub node_ports: bool,
        pub external_ip_ranges: Vec<IpNet>,
    }

    [os_vif_ovs] pub struct OsVifOvs {
        /// `None` lets the agent try the usual socket and the usual port.
        pub ovsdb_connection: Option<Ovsdb>,
        pub ovs_vsctl_timeout: Duration,
        pub network_device_mtu: u32,
    }

    [health_server] pub struct HealthServer {
        pub port: u16,
    }

    [cni_health_server] pub struct CniHealthServer {
        pub port: u16,
        /// In MiB.
        pub max_memory_usage: Option<u64>,
    }

    [prometheus_exporter] pub struct PrometheusExporter {
        pub controller_exporter_port: u16,
        pub cni_exporter_port: u16,
    }

    [watcher] pub struct Watcher {
        /// Published to subscribers. `None` stands for the address from which the API server is reached.
        pub address: Option<IpAddr>,
        pub port: u16,
        pub health_port: u16,
        pub metrics_port: u16,
        /// What subscribers present; already filled from [`Kubernetes::token_file`] if not written.
        pub token_file: Option<PathBuf> = s.path("token_file").or(s.other("kubernetes").path("token_file")),
    }

    [lb] pub struct Lb {
        pub health_port: u16,
        pub metrics_port: u16,
        pub load_balancer_class: String,
        pub serves: Serves,
        /// Every Service gets a load balancer, unless its annotation declines.
        pub balances_all: bool = s.is("load_balancers", "all"),
        /// `None` turns readiness gates off.
        pub readiness_gate_timeout: Option<Duration>,
        /// `None` stands for the address from which the API server is reached.
        pub webhook_address: Option<IpAddr>,
        pub webhook_port: u16,
    }

    [tracing] pub struct Tracing {
        pub otlp_endpoint: Option<String>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupsDriver {
    Default,
    Policy,
    Namespace,
}

impl Ingress {
    pub fn is_on(&self) -> bool {
        self.ingresses || self.routes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectDriver {
    Default,
    Annotation,
}

/// How a load balancer reaches its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberMode {
    /// On their own subnets.
    L2,
    /// Through a router.
    L3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serves {
    All,
    Class,
    ClusterIps,
}

/// For an option that the table limits to a few words.
macro_rules! words {
    ($($type:ident: $($word:pat => $variant:ident),+;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Option<Self> {
                String::from_value(value).map(|word| match word.as_str() { $($word => Self::$variant),+ })
            }
        }
    )*};
}

words! {
    GroupsDriver: "policy" => Policy, "namespace" => Namespace, _ => Default;
    ProjectDriver: "annotation" => Annotation, _ => Default;
    MemberMode: "L2" => L2, _ => L3;
    Serves: "class" => Class, "cluster_ips" => ClusterIps, _ => All;
}

fn log_file(s: Section) -> Option<PathBuf> {
    let Some(dir) = s.path("log_dir") else { return s.path("log_file") };
    Some(dir.join(s.path("log_file").unwrap_or_else(|| format!("{}.log", s.program).into())))
}

/// Those that can have a port pool, and get `noop` neither from `vif_pool_driver` nor from a mapping.
fn pooled_drivers(s: Section) -> Vec<VifDriver> {
    let dict = |name| s.other("vif_pool").get::<BTreeMap<String, String>>(name);
    let mut mapping = dict("vif_pool_mapping");
    if mapping.is_empty() {
        mapping = dict("pools_vif_drivers").into_iter().map(|(pool, driver)| (driver, pool)).collect();
    }
    let on = !s.is("vif_pool_driver", "noop");
    let drivers = [VifDriver::NeutronVif, VifDriver::NestedVlan, VifDriver::NestedMacvlan].into_iter();
    drivers.filter(|driver| on && mapping.get(driver.name()).is_none_or(|pool| pool != "noop")).collect()
}

/// Unless it is written, `policy` wherever the pods' ports are filtered.
fn groups_driver(s: Section) -> GroupsDriver {
    let can_hold = s.has_handler("vif") && s.get::<VifDriver>("pod_vif_driver").is_filtered();
    let unset = if can_hold { GroupsDriver::Policy } else { GroupsDriver::Default };
    s.get::<Option<_>>("pod_security_groups_driver").unwrap_or(unset)
}

/// A name from one domain must not meet the ID of another, so the default fills both or neither.
fn domain(s: Section, name: &'static str, id: &'static str) -> (Option<String>, Option<String>) {
    match (s.text(name), s.text(id)) {
        (None, None) => (s.text("default_domain_name"), s.text("default_domain_id")),
        given => given,
    }
}
