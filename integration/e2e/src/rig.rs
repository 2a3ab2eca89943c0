//! What all tests of one process share: the proxies, the collector and the deployment that uses them.
//!
//! The proxies end with the process, and Kuryr is then cut off until the next deployment.

use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::{
    command::cmd,
    env,
    node::{NODES, workers_are_nested, workers_route_ipv6},
    pool::{BATCH, MIN},
    proxy::{ApiProxy, NeutronProxy, OctaviaProxy, listen},
    traces::Collector,
    workload,
};

pub const NEUTRON_PORT: u16 = 19696;
pub const OCTAVIA_PORT: u16 = 19876;
const API_PORT: u16 = 16443;
const OTLP_PORT: u16 = 14317;

pub(crate) struct Rig {
    pub neutron: NeutronProxy,
    pub octavia: OctaviaProxy,
    pub api: ApiProxy,
    pub traces: Collector,
    /// The settings on top of the standard ones; `None` while the deployment's state is unknown.
    deployed: Mutex<Option<Vec<String>>>,
}

/// Their calls and ports would upset the tests that count these.
const NO_SPARES: &str = "namespace_subnet.spare_networks=0";

pub(crate) fn rig() -> &'static Rig {
    static RIG: LazyLock<Rig> = LazyLock::new(|| {
        // The first `ip netns add` mounts over /run/netns, which must not happen under running pods.
        for node in NODES {
            if node.is_guest() {
                node.boot("");
            }
            node.script("ip netns add e2e; ip netns delete e2e").run();
        }
        if is_target("cluster") || (is_target("proxy") && !workers_are_nested()) {
            cmd("/lab/leave-cloud").run();
        }
        Rig {
            neutron: NeutronProxy::start(listen(NEUTRON_PORT)),
            octavia: OctaviaProxy::start(listen(OCTAVIA_PORT)),
            api: ApiProxy::start(listen(API_PORT)),
            traces: Collector::start(listen(OTLP_PORT)),
            deployed: Mutex::new(None),
        }
    });
    &RIG
}

/// The program is named after its test target.
fn is_target(name: &str) -> bool {
    let program = std::env::current_exe().expect("the test program's path");
    program.file_name().unwrap_or_default().to_string_lossy().starts_with(name)
}

/// The lab profile of the running test target.
fn profile() -> &'static str {
    if workers_are_nested() || is_target("nested") {
        "nested"
    } else if ["namespaces", "devices", "emulated", "cluster", "proxy", "soak", "ovs"]
        .into_iter()
        .any(is_target)
    {
        "namespaces"
    } else if is_target("ingress") {
        "ingress"
    } else {
        "flat"
    }
}

/// Gives nested workers the one pod subnet that the tests of `flat` expect.
fn flattening() -> String {
    if !workers_are_nested() || !is_target("e2e") {
        return String::new();
    }
    format!(
        "kubernetes.pod_subnets_driver=default
         kubernetes.pod_security_groups_driver=default
         neutron_defaults.pod_subnet={}",
        env("LAB_POD_SUBNET")
    )
}

/// The tests of the Service proxy have policy on one pod subnet, whose pool they share, and both families where
/// the workers have them.
fn for_proxy() -> String {
    if !is_target("proxy") {
        return String::new();
    }
    let [pods, pods_v6, nodes, nodes_v6, services_v6] =
        ["POD_SUBNET", "POD_SUBNET_V6", "NODE_SUBNET", "NODE_SUBNET_V6", "SERVICE_SUBNET_V6"]
            .map(|name| env(&format!("LAB_{name}")));
    let by_kind = if std::env::var("LAB_LINKS").is_ok_and(|links| links == "macvlan") {
        // On the nodes' own subnet, a MACVLAN link and its parent do not hear each other.
        format!(
            "kubernetes.pod_vif_driver=nested-macvlan
             kubernetes.pod_security_groups_driver=default
             neutron_defaults.pod_subnet={nodes}"
        )
    } else if !workers_route_ipv6() {
        String::new()
    } else {
        format!(
            "host_port.subnets={nodes},{nodes_v6}
             neutron_defaults.pod_subnet_v6={pods_v6}
             neutron_defaults.service_subnet_v6={services_v6}"
        )
    };
    format!(
        "cni_daemon.external_ip_ranges=198.51.100.0/24,2001:db8:1::/48
         kubernetes.pod_subnets_driver=default
         neutron_defaults.pod_subnet={pods}
         {by_kind}"
    )
}

impl Rig {
    pub fn is_standard(&self) -> bool {
        self.deployed.lock().as_ref().is_some_and(Vec::is_empty)
    }

    pub fn is_deployed(&self) -> bool {
        self.deployed.lock().is_some()
    }

    /// Deploys with these settings on top of the standard ones, unless that is how it runs.
    pub fn deploy(&self, settings: &[&str]) {
        let mut deployed = self.deployed.lock();
        if deployed.as_ref().is_some_and(|present| present == settings) {
            return;
        }
        *deployed = None;
        let (control, profile) = (env("CONTROL"), profile());
        let standard = cmd(&format!(
            "/lab/deploy {profile}
             neutron.endpoint_override=http://{control}:{NEUTRON_PORT}
             octavia_defaults.endpoint_override=http://{control}:{OCTAVIA_PORT}
             kubernetes.api_root=https://{control}:{API_PORT}
             kubernetes.port_debug=true
             kubernetes.watch_read_timeout=5
             {NO_SPARES}
             tracing.otlp_endpoint=http://{control}:{OTLP_PORT}
             vif_pool.ports_pool_min={MIN}
             vif_pool.ports_pool_batch={BATCH}
             vif_pool.ports_pool_idle_expiry=3600"
        ))
        .words(&flattening())
        .words(&for_proxy());
        settings.iter().fold(standard, |line, setting| line.arg(setting)).run();
        workload::await_all();
        *deployed = Some(settings.iter().map(|&setting| setting.to_owned()).collect());
    }
}
