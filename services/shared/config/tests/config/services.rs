use std::time::Duration;

use kuryr_config::{Lb, MemberMode, OctaviaDefaults};

use crate::{ID, assert_has, load, refusal};

#[test]
fn any_service_handler_turns_services_on_and_an_incomplete_set_gets_a_warning() {
    for (handlers, pods, services, missing) in [
        ("vif", true, false, None),
        ("vif,lb,lbaasspec", true, true, None),
        ("service,endpoints,kuryrloadbalancer", false, true, None),
        ("vif,endpoints,kuryrloadbalancer", true, true, Some("add service ")),
        ("service", false, true, Some("add endpoints,kuryrloadbalancer ")),
    ] {
        let config = load(&format!("[kubernetes]\nenabled_handlers = {handlers}"));
        assert_eq!((config.kubernetes.pods, config.kubernetes.services), (pods, services), "{handlers}");
        let warnings = config.controller_warnings().concat();
        match missing {
            Some(advice) => assert_has(&warnings, advice),
            None => assert_eq!(warnings, ""),
        }
    }
}

#[test]
fn a_controller_for_services_alone_needs_their_subnet_and_nothing_for_pods() {
    let text = "[kubernetes]\nenabled_handlers = service\n[neutron]\ncloud = c\n[neutron_defaults]\n";
    let errors = load(text).require_controller().unwrap_err().to_string();
    assert_eq!(errors.lines().count(), 2, "{errors}");
    assert_has(&errors, "] project:");
    assert_has(&errors, "] service_subnet:");
    load(&format!("{text}project = p\nservice_subnet = {ID}")).require_controller().unwrap();
}

#[test]
fn with_load_balancers_only_where_needed_the_service_subnet_is_optional_unless_http_is_routed() {
    let text = |handlers| {
        format!(
            "[kubernetes]\nenabled_handlers = {handlers}\n[neutron]\ncloud = c\n[neutron_defaults]\nproject = p\n\
             [lb]\nload_balancers = needed"
        )
    };
    load(&text("service")).require_controller().unwrap();
    let errors = load(&text("service,ingresslb")).require_controller().unwrap_err().to_string();
    assert_has(&errors, "] service_subnet:");
}

#[test]
fn what_follows_from_the_provider_is_unset_until_it_is_written() {
    let config = load("");
    let unset = OctaviaDefaults {
        enforce_sg_rules: true,
        member_mode: None,
        lb_algorithm: None,
        timeout_client_data: None,
        timeout_member_data: None,
        health_monitors: false,
        max_concurrent_requests: 4,
        endpoint_override: None,
    };
    assert_eq!(config.octavia_defaults, unset);
    assert_eq!(config.kubernetes.octavia_provider, None);
    assert_eq!(config.neutron_defaults.lbaas_activation_timeout, Duration::from_secs(300));
    let Lb { health_port, metrics_port, load_balancer_class, .. } = &config.lb;
    assert_eq!((*health_port, *metrics_port, &**load_balancer_class), (8084, 9657, "openstack.org/kuryr"));

    let config = load(&format!(
        "[kubernetes]\nendpoints_driver_octavia_provider = octavia\n\
         [pod_vif_nested]\nworker_nodes_subnet = {ID}\n\
         [octavia_defaults]\nmember_mode = L3\nlb_algorithm = ROUND_ROBIN\ntimeout_member_data = 7"
    ));
    let written = OctaviaDefaults {
        member_mode: Some(MemberMode::L3),
        lb_algorithm: Some("ROUND_ROBIN".into()),
        timeout_member_data: Some(7),
        ..unset
    };
    assert_eq!(config.octavia_defaults, written);
    assert_eq!(config.kubernetes.octavia_provider.as_deref(), Some("octavia"));
    assert_eq!(config.pod_vif_nested.worker_nodes_subnets, [ID]);
    assert_has(&refusal("[octavia_defaults]\nmax_concurrent_requests = 0"), "from 1 to");
}

#[test]
fn serves_decides_which_classes_are_exposed() {
    for (text, exposed) in [
        ("", [true, true, false]),
        ("[lb]\nserves = class", [false, true, false]),
        ("[lb]\nserves = cluster_ips", [false, false, false]),
    ] {
        let lb = load(text).lb;
        assert_eq!(["", "openstack.org/kuryr", "other"].map(|class| lb.exposes(class)), exposed, "{text}");
    }
}
