//! Turns checked values into the settings structs, and applies the rules that span options.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use crate::{
    Secret, VifDriver,
    options::{DEFAULT, Key},
    report::{Origin, Report},
    resolve::Values,
    settings::*,
    value::Value,
};

pub(crate) const SERVICE_HANDLERS: [&str; 3] = ["service", "endpoints", "kuryrloadbalancer"];

const LISTENERS: [Key; 11] = [
    Key::new("health_server", "port"),
    Key::new("cni_health_server", "port"),
    Key::new("prometheus_exporter", "controller_exporter_port"),
    Key::new("prometheus_exporter", "cni_exporter_port"),
    Key::new("watcher", "port"),
    Key::new("watcher", "health_port"),
    Key::new("watcher", "metrics_port"),
    Key::new("lb", "health_port"),
    Key::new("lb", "metrics_port"),
    Key::new("policy", "health_port"),
    Key::new("policy", "metrics_port"),
];

pub(crate) fn build(mut values: Values, program: &str, mut report: Report) -> Config {
    cap_pool_min(&mut values, &mut report);
    warn_of_shared_ports(&values, &mut report);
    let section = |name| Section { values: &values, name };
    let (daemon, ovs, pool) = (section("cni_daemon"), section("os_vif_ovs"), section("vif_pool"));
    let (agent, exporter) = (section("cni_health_server"), section("prometheus_exporter"));
    let kubernetes = kubernetes(section("kubernetes"), stocked_drivers(&values, &mut report));
    let (nested, vhost, dpdk) = (section("pod_vif_nested"), section("vhostuser"), section("nested_dpdk"));
    Config {
        default: default(section(DEFAULT), program),
        neutron_defaults: neutron_defaults(section("neutron_defaults")),
        neutron: neutron(section("neutron")),
        namespace_subnet: namespace_subnet(section("namespace_subnet")),
        tenants: tenants(section("tenants")),
        vif_pool: VifPool {
            ports_pool_min: pool.int("ports_pool_min"),
            ports_pool_max: pool.positive("ports_pool_max"),
            ports_pool_batch: pool.int("ports_pool_batch"),
            ports_pool_idle_budget: pool.int("ports_pool_idle_budget"),
            ports_pool_idle_expiry: pool.seconds("ports_pool_idle_expiry"),
        },
        cni_daemon: CniDaemon {
            vif_annotation_timeout: daemon.seconds("vif_annotation_timeout"),
            docker_mode: daemon.flag("docker_mode"),
            netns_proc_dir: daemon.path("netns_proc_dir"),
            cni_conf_dir: daemon.required("cni_conf_dir").into(),
            translate_services: daemon.flag("translate_services"),
            node_ports: daemon.flag("node_ports"),
            external_ip_ranges: daemon
                .list("external_ip_ranges")
                .iter()
                .filter_map(|cidr| cidr.parse().ok())
                .collect(),
        },
        os_vif_ovs: OsVifOvs {
            ovsdb_connection: match ovs.value("ovsdb_connection") {
                Value::Ovsdb(address) => Some(address.clone()),
                _ => None,
            },
            ovs_vsctl_timeout: ovs.seconds("ovs_vsctl_timeout"),
            network_device_mtu: ovs.int("network_device_mtu"),
        },
        health_server: HealthServer { port: section("health_server").int("port") },
        cni_health_server: CniHealthServer {
            port: agent.int("port"),
            max_memory_usage: agent.positive("max_memory_usage"),
        },
        prometheus_exporter: PrometheusExporter {
            controller_exporter_port: exporter.int("controller_exporter_port"),
            cni_exporter_port: exporter.int("cni_exporter_port"),
        },
        watcher: watcher(section("watcher"), &kubernetes),
        lb: lb(section("lb")),
        ingress: ingress(section("ingress"), &section("kubernetes").list("enabled_handlers")),
        policy: Policy {
            health_port: section("policy").int("health_port"),
            metrics_port: section("policy").int("metrics_port"),
            address_groups: section("policy").required("peers") == "address_groups",
        },
        namespace_sg: NamespaceSg {
            sg_allow_from_namespaces: section("namespace_sg").text("sg_allow_from_namespaces"),
            sg_allow_from_default: section("namespace_sg").text("sg_allow_from_default"),
        },
        octavia_defaults: octavia_defaults(section("octavia_defaults")),
        pod_vif_nested: PodVifNested {
            worker_nodes_subnets: nested.list("worker_nodes_subnets"),
            rev_update_attempts: nested.int("rev_update_attempts"),
            activation_timeout: nested.seconds("activation_timeout"),
        },
        binding: Binding { link_iface: section("binding").text("link_iface") },
        vhostuser: VhostUser {
            mount_point: vhost.required("mount_point").into(),
            ovs_vhu_path: vhost.required("ovs_vhu_path").into(),
        },
        nested_dpdk: NestedDpdk {
            dpdk_driver: dpdk.required("dpdk_driver"),
            pci_mount_point: dpdk.required("pci_mount_point").into(),
        },
        sriov: sriov(section("sriov")),
        host_port: host_port(section("host_port"), section("neutron_defaults")),
        tracing: Tracing { otlp_endpoint: section("tracing").text("otlp_endpoint") },
        kubernetes,
        warnings: report.warnings(),
        values,
    }
}

fn default(s: Section, program: &str) -> DefaultSection {
    let file = s.path("log_file");
    DefaultSection {
        debug: s.flag("debug"),
        use_stderr: s.flag("use_stderr"),
        log_file: match s.path("log_dir") {
            Some(dir) => Some(dir.join(file.unwrap_or_else(|| format!("{program}.log").into()))),
            None => file,
        },
        runtime_dir: s.required("runtime_dir").into(),
        state_dir: s.required("state_dir").into(),
    }
}

fn kubernetes(s: Section, stocked_drivers: Vec<VifDriver>) -> Kubernetes {
    let handlers = s.list("enabled_handlers");
    let project_driver = |name| {
        if s.required(name) == "annotation" { ProjectDriver::Annotation } else { ProjectDriver::Default }
    };
    Kubernetes {
        api_root: s.text("api_root"),
        kubeconfig: s.path("kubeconfig"),
        token_file: s.path("token_file"),
        ssl_client_crt_file: s.path("ssl_client_crt_file"),
        ssl_client_key_file: s.path("ssl_client_key_file"),
        ssl_ca_crt_file: s.path("ssl_ca_crt_file"),
        ssl_verify_server_crt: s.flag("ssl_verify_server_crt"),
        port_debug: s.flag("port_debug"),
        use_events: s.flag("use_events"),
        watch_connection_timeout: s.seconds("watch_connection_timeout"),
        watch_read_timeout: s.seconds("watch_read_timeout"),
        watch_reconcile_period: s.positive("watch_reconcile_period").map(Duration::from_secs),
        kuryrport_delay: s.seconds("kuryrport_delay"),
        max_orphans: s.int("max_orphans"),
        cluster_id: s.text("cluster_id"),
        lease_namespace: s.required("lease_namespace"),
        pod_vif_driver: VifDriver::parse(&s.required("pod_vif_driver"))
            .expect("the table has the same names"),
        stocked_drivers,
        openshift_machines: s.required("nodes_subnets_driver") == "openshift",
        pods: handlers.iter().any(|name| name == "vif"),
        services: handlers.iter().any(|name| SERVICE_HANDLERS.contains(&name.as_str())),
        octavia_provider: s.text("endpoints_driver_octavia_provider").filter(|name| name != "default"),
        namespace_subnets: s.required("pod_subnets_driver") == "namespace",
        extra_interfaces: s.list("multi_vif_drivers").iter().any(|name| name != "noop"),
        additional_ifname_prefix: s.required("additional_ifname_prefix"),
        namespace_project_driver: project_driver("namespace_project_driver"),
        pod_project_driver: project_driver("pod_project_driver"),
        service_project_driver: project_driver("service_project_driver"),
        network_policy_project_driver: project_driver("network_policy_project_driver"),
        groups_driver: match s.required("pod_security_groups_driver").as_str() {
            "policy" => GroupsDriver::Policy,
            "namespace" => GroupsDriver::Namespace,
            _ => GroupsDriver::Default,
        },
    }
}

fn namespace_subnet(s: Section) -> NamespaceSubnet {
    NamespaceSubnet {
        pod_router: s.text("pod_router"),
        pools: s.text("pod_subnet_pool").into_iter().chain(s.text("pod_subnet_pool_v6")).collect(),
        create_in_advance: s.flag("create_in_advance"),
        max_networks: s.int("max_networks"),
        router_per_project: s.flag("router_per_project"),
    }
}

fn sriov(s: Section) -> Sriov {
    Sriov {
        default_physnet_subnets: s.dict("default_physnet_subnets"),
        physnet_resource_mappings: s.dict("physnet_resource_mappings"),
        resource_driver_mappings: s.dict("resource_driver_mappings"),
        device_plugin_resource_prefix: s.required("device_plugin_resource_prefix"),
        kubelet_root_dir: s.required("kubelet_root_dir").into(),
    }
}

fn host_port(s: Section, defaults: Section) -> HostPort {
    let groups = Some(s.list("security_groups")).filter(|groups| !groups.is_empty());
    HostPort {
        subnets: s.list("subnets"),
        security_groups: groups.unwrap_or_else(|| defaults.list("pod_security_groups")),
        routes: s.list("routes").iter().filter_map(|cidr| cidr.parse().ok()).collect(),
    }
}

fn tenants(s: Section) -> Tenants {
    Tenants {
        allowed_subnets: s.list("allowed_subnets"),
        allowed_security_groups: s.list("allowed_security_groups"),
        allowed_floating_ips: s
            .list("allowed_floating_ips")
            .iter()
            .filter_map(|ip| ip.parse().ok())
            .collect(),
    }
}

fn neutron_defaults(s: Section) -> NeutronDefaults {
    NeutronDefaults {
        project: s.text("project"),
        pod_subnet: s.text("pod_subnet"),
        pod_subnet_v6: s.text("pod_subnet_v6"),
        subnet_mapping: s.dict("subnet_mapping"),
        service_subnet_v6: s.text("service_subnet_v6"),
        pod_security_groups: s.list("pod_security_groups"),
        ovs_bridge: s.text("ovs_bridge"),
        network_device_mtu: s.positive("network_device_mtu"),
        resource_tags: s.list("resource_tags"),
        service_subnet: s.text("service_subnet"),
        external_svc_net: s.text("external_svc_net"),
        external_svc_subnet: s.text("external_svc_subnet"),
        lbaas_activation_timeout: s.seconds("lbaas_activation_timeout"),
    }
}

fn octavia_defaults(s: Section) -> OctaviaDefaults {
    OctaviaDefaults {
        member_mode: s
            .text("member_mode")
            .map(|mode| if mode == "L2" { MemberMode::L2 } else { MemberMode::L3 }),
        lb_algorithm: s.text("lb_algorithm"),
        timeout_client_data: s.positive("timeout_client_data"),
        timeout_member_data: s.positive("timeout_member_data"),
        health_monitors: s.flag("health_monitors"),
        enforce_sg_rules: s.flag("enforce_sg_rules"),
        max_concurrent_requests: s.int("max_concurrent_requests"),
        endpoint_override: s.text("endpoint_override"),
    }
}

fn lb(s: Section) -> Lb {
    Lb {
        health_port: s.int("health_port"),
        metrics_port: s.int("metrics_port"),
        load_balancer_class: s.required("load_balancer_class"),
        balances_all: s.required("load_balancers") == "all",
        readiness_gate_timeout: s.positive("readiness_gate_timeout").map(Duration::from_secs),
        webhook_address: match s.value("webhook_address") {
            Value::Ip(address) => Some(*address),
            _ => None,
        },
        webhook_port: s.int("webhook_port"),
        serves: match s.required("serves").as_str() {
            "class" => crate::Serves::Class,
            "cluster_ips" => crate::Serves::ClusterIps,
            _ => crate::Serves::All,
        },
    }
}

fn ingress(s: Section, handlers: &[String]) -> Ingress {
    let has = |handler| handlers.iter().any(|name| name == handler);
    let split = |text: String| text.split_once('/').map(|(namespace, name)| (namespace.into(), name.into()));
    Ingress {
        l7_router_uuid: s.text("l7_router_uuid"),
        default_tls_secret: s.text("default_tls_secret").and_then(split),
        ingresses: has("ingresslb"),
        routes: has("ocproute"),
    }
}

fn neutron(s: Section) -> Neutron {
    // A name from one domain must not meet the ID of another, so the default fills both or neither.
    let domain = |name, id| match (s.text(name), s.text(id)) {
        (None, None) => (s.text("default_domain_name"), s.text("default_domain_id")),
        given => given,
    };
    let (user_domain_name, user_domain_id) = domain("user_domain_name", "user_domain_id");
    let (project_domain_name, project_domain_id) = domain("project_domain_name", "project_domain_id");
    Neutron {
        auth_type: s.text("auth_type"),
        auth_url: s.text("auth_url"),
        username: s.text("username"),
        user_id: s.text("user_id"),
        user_domain_name,
        user_domain_id,
        project_name: s.text("project_name"),
        project_id: s.text("project_id"),
        project_domain_name,
        project_domain_id,
        domain_name: s.text("domain_name"),
        domain_id: s.text("domain_id"),
        system_scope: s.text("system_scope"),
        trust_id: s.text("trust_id"),
        application_credential_id: s.text("application_credential_id"),
        application_credential_name: s.text("application_credential_name"),
        region_name: s.text("region_name"),
        endpoint_override: s.text("endpoint_override"),
        cloud: s.text("cloud"),
        password: s.secret("password"),
        token: s.secret("token"),
        application_credential_secret: s.secret("application_credential_secret"),
        cafile: s.path("cafile"),
        certfile: s.path("certfile"),
        keyfile: s.path("keyfile"),
        clouds_file: s.path("clouds_file"),
        insecure: s.flag("insecure"),
        timeout: s.positive("timeout").map(Duration::from_secs),
        endpoint_type: s.text("endpoint_type"),
        max_concurrent_requests: s.int("max_concurrent_requests"),
        max_requests_per_second: s.positive("max_requests_per_second"),
    }
}

fn watcher(s: Section, kubernetes: &Kubernetes) -> Watcher {
    Watcher {
        address: match s.value("address") {
            Value::Ip(address) => Some(*address),
            _ => None,
        },
        port: s.int("port"),
        health_port: s.int("health_port"),
        metrics_port: s.int("metrics_port"),
        token_file: s.path("token_file").or_else(|| kubernetes.token_file.clone()),
    }
}

/// Those that can have a pool, and get `noop` neither from `vif_pool_driver` nor from a mapping.
fn stocked_drivers(values: &Values, report: &mut Report) -> Vec<VifDriver> {
    let (pool, old) = (Section { values, name: "vif_pool" }, Key::new("vif_pool", "pools_vif_drivers"));
    if values[&old].value != Value::Unset {
        report.warn(&values[&old].origin, format!("{old}: deprecated; write vif_pool_mapping"));
    }
    let mut mapping = pool.dict("vif_pool_mapping");
    if mapping.is_empty() {
        mapping = pool.dict(old.name).into_iter().map(|(pool, driver)| (driver, pool)).collect();
    }
    let on = Section { values, name: "kubernetes" }.required("vif_pool_driver") != "noop";
    let drivers = [VifDriver::NeutronVif, VifDriver::NestedVlan, VifDriver::NestedMacvlan].into_iter();
    drivers.filter(|driver| on && mapping.get(driver.name()).is_none_or(|pool| pool != "noop")).collect()
}

fn cap_pool_min(values: &mut Values, report: &mut Report) {
    let pool = Section { values, name: "vif_pool" };
    let min: i64 = pool.int("ports_pool_min");
    if let Some(max) = pool.positive::<i64>("ports_pool_max").filter(|max| *max < min) {
        let key = Key::new("vif_pool", "ports_pool_max");
        let setting = values[&key].clone();
        report
            .warn(&setting.origin, format!("{key}: {max} is below ports_pool_min, {min}; the maximum wins"));
        values.insert(Key::new("vif_pool", "ports_pool_min"), setting);
    }
}

/// Only a warning: the two programs may never run on the same host.
fn warn_of_shared_ports(values: &Values, report: &mut Report) {
    let mut listeners = LISTENERS;
    // Defaults go first, so that the warning points at a line.
    listeners.sort_by_key(|key| values[key].origin != Origin::Default);
    let mut taken = BTreeMap::new();
    for key in listeners {
        if let Value::Int(port @ 1..) = values[&key].value
            && let Some(other) = taken.insert(port, key)
        {
            report
                .warn(&values[&key].origin, format!("{key}: {port} is also {other}; on one host they clash"));
        }
    }
}

/// Typed access to one section. A mismatch with the table is a bug, which any load at all shows.
#[derive(Clone, Copy)]
pub(crate) struct Section<'a> {
    pub values: &'a Values,
    pub name: &'static str,
}

impl<'a> Section<'a> {
    fn value(self, name: &'static str) -> &'a Value {
        &self.values[&Key::new(self.name, name)].value
    }

    fn flag(self, name: &'static str) -> bool {
        *self.value(name) == Value::Bool(true)
    }

    pub fn text(self, name: &'static str) -> Option<String> {
        match self.value(name) {
            Value::Text(text) => Some(text.clone()),
            _ => None,
        }
    }

    fn required(self, name: &'static str) -> String {
        self.text(name).expect("the table has a default and refuses an empty value")
    }

    fn path(self, name: &'static str) -> Option<PathBuf> {
        self.text(name).map(PathBuf::from)
    }

    fn secret(self, name: &'static str) -> Option<Secret> {
        match self.value(name) {
            Value::Secret(secret) => Some(secret.clone()),
            _ => None,
        }
    }

    pub fn list(self, name: &'static str) -> Vec<String> {
        match self.value(name) {
            Value::List(items) => items.iter().map(Value::to_string).collect(),
            _ => Vec::new(),
        }
    }

    fn dict(self, name: &'static str) -> BTreeMap<String, String> {
        match self.value(name) {
            Value::Dict(pairs) => {
                pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
            }
            _ => BTreeMap::new(),
        }
    }

    fn int<T: TryFrom<i64>>(self, name: &'static str) -> T {
        let number = match self.value(name) {
            Value::Int(number) => T::try_from(*number).ok(),
            _ => None,
        };
        number.expect("the table has a default, and bounds that fit the field")
    }

    /// For options that are turned off by an empty value, 0 or -1.
    fn positive<T: TryFrom<i64>>(self, name: &'static str) -> Option<T> {
        matches!(self.value(name), Value::Int(1..)).then(|| self.int(name))
    }

    fn seconds(self, name: &'static str) -> Duration {
        Duration::from_secs(self.int(name))
    }
}
