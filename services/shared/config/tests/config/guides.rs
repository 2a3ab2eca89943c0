//! The settings that published install guides prescribe.

use crate::{ID, assert_has, load, password, refusal, settings};

const CONTROLLER: &str = include_str!("../guides/basic-controller.conf");
const NODE: &str = include_str!("../guides/basic-node.conf");
const PODS_ONLY: &str = include_str!("../guides/pods-only.conf");
const ROUTES: &str = include_str!("../guides/routes.conf");
const TENANTS: &str = include_str!("../guides/tenants.conf");

fn filled(guide: &str) -> String {
    let fill = |line: &str| match line.split_once('{') {
        Some((start, "password}")) => format!("{start}hunter2\n"),
        Some((start, _)) => format!("{start}{ID}\n"),
        None => format!("{line}\n"),
    };
    guide.lines().map(fill).collect()
}

#[test]
fn the_basic_controller_runs_pods_and_services_without_a_warning() {
    let config = load(&filled(CONTROLLER));
    config.require_controller().unwrap();
    assert_eq!(config.warnings, [""; 0]);
    assert_eq!(config.kubernetes.api_root.as_deref(), Some("http://192.0.2.1:8080"));
    assert_eq!(config.neutron.auth_url.as_deref(), Some("http://192.0.2.1/identity"));
    assert_eq!(password(&config), "hunter2");
    assert_eq!(config.neutron_defaults.pod_security_groups, [ID]);
    assert_eq!(config.neutron_defaults.service_subnet.as_deref(), Some(ID));
    assert!(config.kubernetes.pods && config.kubernetes.services);
    assert_eq!(config.controller_warnings(), [""; 0]);
}

#[test]
fn the_node_file_is_enough_for_a_node_but_not_for_a_controller() {
    let config = load(NODE);
    assert_eq!(config.warnings, [""; 0]);
    let errors = config.require_controller().unwrap_err().to_string();
    for key in ["] project:", "] pod_subnet:", "] pod_security_groups:", "] service_subnet:", "] auth_type:"]
    {
        assert_has(&errors, key);
    }
}

#[test]
fn the_two_odd_forms_load_with_a_warning_each() {
    let config = load(&filled(PODS_ONLY));
    config.require_controller().unwrap();
    assert!(config.default.use_stderr);
    assert_eq!(config.controller_warnings(), [""; 0]);
    let [header, comment] = &config.warnings[..] else { panic!("{:?}", config.warnings) };
    assert_has(header, "kuryr.conf:1: an option follows the section header");
    assert_has(comment, "kuryr.conf:6: [kubernetes] enabled_handlers: a comment follows");
    assert!(config.kubernetes.pods && !config.kubernetes.services);
    assert_has(&config.effective(), "# kuryr.conf:2; no effect. No helper programs are run.");
}

#[test]
fn every_leftover_placeholder_is_reported_at_its_line() {
    let errors = refusal(CONTROLLER);
    let lines: Vec<_> = errors.lines().map(|line| line.split(':').nth(1).unwrap()).collect();
    assert_eq!(lines, ["11", "18", "19", "20", "21"]);
    assert!(errors.lines().all(|line| line.contains("placeholder")), "{errors}");
    assert!(!errors.contains("{password}"));
}

#[test]
fn the_guide_for_routes_names_the_router_and_turns_on_both_kinds() {
    let config = load(&(filled(CONTROLLER) + &filled(ROUTES)));
    config.require_controller().unwrap();
    assert!(config.ingress.ingresses && config.ingress.routes && config.kubernetes.services);
    assert_eq!(config.ingress.l7_router_uuid.as_deref(), Some(ID));
    assert!(!load(&filled(CONTROLLER)).ingress.is_on());
    let alone = load(&(filled(CONTROLLER) + "[kubernetes]\nenabled_handlers = vif,ocproute"));
    assert_has(&alone.require_controller().unwrap_err().to_string(), "the service handler for");
}

#[test]
fn the_guide_for_tenants_turns_on_all_that_it_names() {
    let settings = load(&filled(TENANTS)).kubernetes;
    assert!(settings.namespace_subnets && settings.extra_interfaces && settings.services);
    assert_eq!(settings.groups_driver, kuryr_config::GroupsDriver::Policy);
    assert_eq!(settings.network_policy_project_driver, kuryr_config::ProjectDriver::Annotation);
}

#[test]
fn the_effective_settings_read_back_as_themselves() {
    let config = load(&(filled(PODS_ONLY) + "[neutron]\nusername = ' a\\\\$$$b #{c} '"));
    let again = load(&config.effective());
    assert_eq!(again.warnings, [""; 0]);
    assert_eq!(settings(&again), settings(&config));
    assert_eq!(password(&again), "****");
}
