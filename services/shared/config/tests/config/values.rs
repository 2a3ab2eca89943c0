use std::time::Duration;

use kuryr_config::Ovsdb;

use kuryr_config::VifDriver::{NestedMacvlan, NestedVlan, NeutronVif};

use crate::{ID, assert_has, load, refusal};

#[test]
fn the_defaults_verify_tls_and_keep_pools() {
    let config = load("");
    assert!(
        config.kubernetes.ssl_verify_server_crt
            && !config.neutron.insecure
            && config.kubernetes.pooled_drivers == [NeutronVif, NestedVlan, NestedMacvlan]
    );
    assert_eq!(config.kubernetes.api_root, None);
    assert_eq!(config.kubernetes.watch_reconcile_period, Some(Duration::from_secs(120)));
    assert_eq!(config.vif_pool.ports_pool_max, None);
    assert_eq!(config.cni_health_server.max_memory_usage, None);
    assert_eq!(config.neutron.max_requests_per_second, Some(50));
    assert_eq!(config.warnings, [""; 0]);
}

#[test]
fn a_bad_value_is_reported_with_what_was_expected() {
    for (section, line, expected) in [
        ("DEFAULT", "debug = maybe", "true or false, found \"maybe\""),
        ("DEFAULT", "debug =", "true or false, found nothing"),
        ("health_server", "port = 65536", "a whole number from 0 to 65535"),
        ("vif_pool", "ports_pool_batch = 0", "a whole number from 1"),
        ("vif_pool", "ports_pool_min =", "a whole number"),
        ("vif_pool", "vif_pool_mapping = noop", "key:value pairs"),
        ("vif_pool", "vif_pool_mapping = generic:noop,generic:noop", "each key once"),
        ("neutron", "max_concurrent_requests = 1", "a whole number from 2"),
        ("neutron", "auth_type = v3oidcpassword", "password or v3password"),
        ("neutron", "auth_url = keystone:5000", "an http:// or https:// URL"),
        ("neutron", "auth_url = http://keystone:port", "an http:// or https:// URL"),
        ("neutron_defaults", "pod_subnet = pods", "a UUID"),
        ("neutron_defaults", "pod_security_groups = default", "a UUID"),
        ("neutron_defaults", "service_subnet = services", "a UUID"),
        ("kubernetes", "cluster_id = a/b", "1 to 40"),
        ("kubernetes", "lease_namespace = Kuryr", "the name of a Kubernetes namespace"),
        (
            "kubernetes",
            "enabled_handlers = vfi",
            "vif or kuryrport or service or endpoints or kuryrloadbalancer or namespace",
        ),
        ("octavia_defaults", "member_mode = L4", "L3 or L2"),
        ("os_vif_ovs", "ovsdb_connection = ssl:host:6640", "unix:/PATH or tcp:HOST:PORT"),
        ("watcher", "address = node1", "an IP address"),
    ] {
        let key = line.split(' ').next().unwrap();
        let errors = refusal(&format!("[{section}]\n{line}"));
        assert_has(&errors, &format!("kuryr.conf:2: [{section}] {key}: expected {expected}"));
    }
}

#[test]
fn what_is_not_built_is_refused_by_name() {
    for (section, line, name) in [
        ("kubernetes", "enable_manager = yes", "true"),
        ("os_vif_ovs", "isolate_vif = true", "true"),
        ("cni_daemon", "daemon_enabled = false", "false"),
    ] {
        let key = line.split(' ').next().unwrap();
        let errors = refusal(&format!("[{section}]\n{line}"));
        assert_has(&errors, &format!("kuryr.conf:2: [{section}] {key}: {name} asks for "));
    }
}

#[test]
fn only_noop_turns_pools_off() {
    for (text, is_pooled) in [
        ("[kubernetes]\nvif_pool_driver = noop", false),
        ("[kubernetes]\nvif_pool_driver = generic\npod_vif_driver = generic", true),
        ("[vif_pool]\nvif_pool_mapping = neutron-vif:noop", false),
        ("[vif_pool]\nvif_pool_mapping = neutron-vif:neutron", true),
        ("[vif_pool]\npools_vif_drivers = noop:generic", false),
    ] {
        assert_eq!(load(text).kubernetes.pooled_drivers.contains(&NeutronVif), is_pooled, "{text}");
    }
    let mixed =
        load("[vif_pool]\nvif_pool_mapping = nested-vlan:nested,neutron-vif:noop,nested-macvlan:noop");
    assert_eq!(mixed.kubernetes.pooled_drivers, [NestedVlan]);
}

#[test]
fn the_pool_maximum_wins_over_the_minimum() {
    let config = load("[vif_pool]\nports_pool_max = 3");
    assert_eq!((config.vif_pool.ports_pool_min, config.vif_pool.ports_pool_max), (3, Some(3)));
    assert_has(&config.warnings[0], ":2: [vif_pool] ports_pool_max: 3 is below ports_pool_min, 5");
}

#[test]
fn zero_or_nothing_turns_a_limit_off() {
    let config =
        load("[kubernetes]\nwatch_reconcile_period =\ntoken_file =\n[neutron]\nmax_requests_per_second = 0");
    assert_eq!(config.kubernetes.watch_reconcile_period, None);
    assert_eq!(config.kubernetes.token_file, None);
    assert_eq!(config.neutron.max_requests_per_second, None);
}

#[test]
fn ids_are_spelt_as_neutron_reports_them_and_only_once() {
    let config = load(&format!("[neutron_defaults]\npod_security_groups = {} , {ID},", ID.to_uppercase()));
    assert_eq!(config.neutron_defaults.pod_security_groups, [ID]);
}

#[test]
fn ovsdb_is_reached_by_socket_or_tcp() {
    for (written, expected) in [
        ("unix:/run/db.sock", Ovsdb::Unix("/run/db.sock".into())),
        ("tcp:[::1]:6641", Ovsdb::Tcp("[::1]:6641".into())),
        ("tcp:127.0.0.1", Ovsdb::Tcp("127.0.0.1:6640".into())),
    ] {
        let config = load(&format!("[os_vif_ovs]\novsdb_connection = {written}"));
        assert_eq!(config.os_vif_ovs.ovsdb_connection, Some(expected));
    }
}

#[test]
fn two_listeners_on_one_port_get_a_warning() {
    let config = load("[health_server]\nport = 8083");
    assert_has(&config.warnings[0], ":2: [health_server] port: 8083 is also [watcher] health_port");
}

#[test]
fn subscribers_present_the_kubernetes_token_unless_given_their_own() {
    let text = "[kubernetes]\ntoken_file = /a\n";
    assert_eq!(load(text).watcher.token_file, Some("/a".into()));
    assert_eq!(load(&format!("{text}[watcher]\ntoken_file = /b")).watcher.token_file, Some("/b".into()));
}
