use crate::{assert_has, load, password, refusal};

#[test]
fn sections_fold_and_repeat_and_the_last_assignment_wins() {
    let config = load("[Neutron]\nusername = a\n[DEFAULT]\ndebug: on\n[ NEUTRON ] ; again\nusername: b=c");
    assert_eq!(config.neutron.username.as_deref(), Some("b=c"));
    assert!(config.default.debug);
    assert_eq!(config.warnings, [""; 0]);
}

#[test]
fn no_section_inherits_from_default() {
    let config = load("[DEFAULT]\nport_debug = true");
    assert!(!config.kubernetes.port_debug);
    assert_has(&config.warnings[0], "port_debug: unknown option, ignored; it belongs in [kubernetes]");
}

#[test]
fn unknown_names_get_the_nearest_known_one() {
    for (text, advice) in [
        ("[kubernetes]\napi_rot = x", "did you mean api_root?"),
        ("[kuberentes]\napi_root = x\nport_debug = 1", "did you mean [kubernetes]?"),
        ("[default]\ndebug = true", "did you mean [DEFAULT]?"),
        ("[kubernetes]\nzzz = x", "unknown option, ignored"),
    ] {
        let warnings = load(text).warnings;
        assert!(
            matches!(&warnings[..], [one] if one.starts_with("kuryr.conf:2: ") && one.ends_with(advice)),
            "{warnings:?}"
        );
    }
}

#[test]
fn a_key_means_the_same_in_any_letter_case() {
    let config = load("[cni_daemon]\nNode_Ports = false\n[DEFAULT]\nSTATE_DIR = /s");
    assert!(
        config.warnings.is_empty()
            && !config.cni_daemon.node_ports
            && config.default.state_dir.ends_with("s")
    );
}

#[test]
fn an_mtu_that_no_host_takes_and_a_relative_state_dir_are_refused() {
    let refusal =
        |text| kuryr_config::Config::from_text(text).err().map(|it| it.to_string()).unwrap_or_default();
    assert!(refusal("[neutron_defaults]\nnetwork_device_mtu = 10").contains("576"));
    assert!(refusal("[DEFAULT]\nstate_dir = state").contains("an absolute path"));
    assert_eq!(refusal("[neutron_defaults]\nnetwork_device_mtu = 0"), "");
}

#[test]
fn what_devstack_writes_for_python_libraries_passes_in_silence() {
    let config = load(
        "[DEFAULT]\nlogging_exception_prefix = %(color)s $x\n[cache_defaults]\nenabled = true\n\
         [subnet_caching]\ncache_time = 1\n[oslo_concurrency]\nlock_path = $state_path/lock\n\
         [vif_plug_ovs_privileged]\nhelper_command = privsep-helper\n\
         [neutron_defaults]\npod_subnets = a\n[kubernetes]\ncontroller_ha_port = 1\ncontroller_ha = true",
    );
    assert_eq!(config.warnings, [""; 0]);
}

#[test]
fn an_indented_line_continues_a_list_unless_it_sets_an_option() {
    let config = load("[neutron_defaults]\nresource_tags =\n  a,\n  # not b\n  c,\n project = p");
    assert_eq!(config.neutron_defaults.resource_tags, ["a", "c"]);
    assert_eq!(config.neutron_defaults.project.as_deref(), Some("p"));
}

#[test]
fn malformed_lines_are_all_reported() {
    let errors = refusal("debug = true\n[kubernetes\nx = 1\n[neutron]\njust words\n= 1\n[]");
    let lines: Vec<_> = errors.lines().map(|line| line.split(':').nth(1).unwrap()).collect();
    assert_eq!(lines, ["1", "2", "5", "6", "7"]);
}

#[test]
fn a_password_keeps_every_character() {
    for (written, read) in [
        ("a # b", "a # b"),
        ("#a;b", "#a;b"),
        (r"a\nb\", r"a\nb\"),
        ("' a '", " a "),
        ("\"a'", "\"a'"),
        ("\"", "\""),
        ("a=b:c", "a=b:c"),
        (r"a$$b\$c$1$", "a$b$c$1$"),
        ("${a b}", "${a b}"),
        ("x{abc}", "x{abc}"),
        ("'{abc}'", "{abc}"),
    ] {
        assert_eq!(password(&load(&format!("[neutron]\npassword = {written}"))), read);
    }
}

#[test]
fn a_comment_that_stays_in_a_value_gets_a_warning() {
    assert_has(&load("[neutron]\nusername = a # b").warnings[0], "read as part of the value");
    assert_eq!(load("[neutron]\nusername = 'a # b'").warnings, [""; 0]);
    assert_has(&load("[neutron]\nregion_name = # none").warnings[0], "read as part of the value");
}

#[test]
fn a_comment_is_cut_from_a_typed_value_inside_or_outside_its_quotes() {
    assert!(load("[DEFAULT]\ndebug = 'true' ; for now").default.debug);
    assert!(load("[DEFAULT]\ndebug = 'true # for now'").default.debug);
}

#[test]
fn dollar_names_insert_other_options() {
    let config = load(
        "[neutron]\nproject_name = $username-${region_name}x\nusername = kuryr\n\
         cafile = $state_dir/${kubernetes.lease_namespace}.pem\ntoken = t\npassword = ${token}2",
    );
    assert_eq!(config.neutron.project_name.as_deref(), Some("kuryr-x"));
    assert_eq!(config.neutron.cafile, Some("/var/lib/kuryr/kuryr-system.pem".into()));
    assert_eq!(password(&config), "t2");
}

#[test]
fn bad_references_are_errors() {
    assert_has(&refusal("[neutron]\ncafile = $HOME/ca"), ":2: [neutron] cafile: $HOME names no option");
    assert_has(&refusal("[neutron]\nusername = $cloud\ncloud = $username"), "cycle");
    let doubling = format!("[neutron]\ncloud = {}\nusername = {}", "x".repeat(1000), "$cloud".repeat(100));
    assert_has(&refusal(&doubling), "username: expected at most");
}

#[test]
fn no_message_shows_a_secret() {
    for text in [
        "[neutron]\npassword = a$hunter2",
        "[neutron]\npassword = {hunter2}",
        "[neutron]\npassword hunter2",
        "[neutron]\npassword hunter2=x",
        "[neutron\npassword = hunter2",
        "password = hunter2",
        "[neutron]\npassword = a\n  hunter2",
        "[neutron]\ntimeout = 1\n  pasword = hunter2",
        "[neutron]\ntimeout = 1\n  pasword: {hunter2}",
        "[neutron_defaults]\npod_security_groups = ,\n  pasword = hunter2",
        "[neutron]\npassword = hunter2\ntimeout = $password",
        "[neutron]\nauth_url = http://kuryr:hunter2@keystone",
    ] {
        let errors = refusal(text);
        assert!(!errors.contains("hunter2"), "{errors}");
    }
    let config = load(
        "[neutron]\npasword = hunter2\npassword = hunter2 # x\ntoken = hunter2\n\
         application_credential_secret = hunter2",
    );
    assert!(!format!("{config:?} {}", config.effective()).contains("hunter2"));
}
