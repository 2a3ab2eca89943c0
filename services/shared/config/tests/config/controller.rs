use crate::{ID, assert_has, load, password};

/// The keys that the controller misses, given these comma-separated lines of `[neutron]`.
fn gaps(lines: &str) -> Vec<String> {
    let config = load(&format!(
        "[neutron_defaults]\nproject = p\npod_subnet = {ID}\npod_security_groups = {ID}\n\
         service_subnet = {ID}\n[neutron]\nauth_url = http://keystone\n{}",
        lines.replace(',', "\n"),
    ));
    let errors = config.require_controller().err().map(|errors| errors.to_string()).unwrap_or_default();
    errors.lines().map(|line| line.split_once("] ").unwrap().1.split_once(':').unwrap().0.into()).collect()
}

#[test]
fn each_way_to_log_in_names_what_it_lacks() {
    let cases: &[(&str, &[&str])] = &[
        ("cloud=lab", &[]),
        ("auth_type=password,username=u,password=p,project_name=p,default_domain_id=default", &[]),
        ("auth_type=v3password,user_id=u,password=p,trust_id=t", &[]),
        ("auth_type=token,token=t,project_id=p", &[]),
        (
            "auth_type=v3applicationcredential,application_credential_id=i,application_credential_secret=s",
            &[],
        ),
        ("username=u", &["auth_type"]),
        ("auth_type=password", &["username", "password", "project_name"]),
        (
            "auth_type=password,username=u,password=p,project_name=p",
            &["user_domain_name", "project_domain_name"],
        ),
        ("auth_type=password,user_id=u,password=p,project_id=p,trust_id=t", &["project_name"]),
        ("auth_type=v3token,auth_url=", &["auth_url", "token"]),
        (
            "auth_type=v3applicationcredential",
            &["application_credential_secret", "application_credential_id"],
        ),
        (
            "auth_type=v3applicationcredential,application_credential_name=n,application_credential_secret=s",
            &["username"],
        ),
    ];
    for (lines, expected) in cases {
        assert_eq!(gaps(lines), *expected, "{lines}");
    }
}

#[test]
fn the_controller_needs_pods_or_services() {
    let errors = load("[kubernetes]\nenabled_handlers = kuryrport").require_controller().unwrap_err();
    assert_has(
        &errors.to_string(),
        ":2: [kubernetes] enabled_handlers: the controller needs the vif handler",
    );
}

#[test]
fn auth_section_moves_the_credentials_but_not_the_session_options() {
    let config = load(
        "[neutron]\nauth_section = Keystone\nusername = unread\nregion_name = east\n\
         [keystone]\nusername = kuryr\npassword = p",
    );
    assert_eq!(config.neutron.username.as_deref(), Some("kuryr"));
    assert_eq!(config.neutron.region_name.as_deref(), Some("east"));
    assert_eq!(password(&config), "p");
    assert_has(
        &config.warnings[0],
        ":3: [neutron] username: unknown option, ignored; it belongs in [keystone]",
    );
    assert_eq!(load(&config.effective()).neutron.username, config.neutron.username);
}

#[test]
fn old_names_work_with_a_warning() {
    let config = load("[neutron]\nauth_plugin = password\ntenant_name = t\nendpoint_type = internalURL");
    assert_eq!(config.neutron.auth_type.as_deref(), Some("password"));
    assert_eq!(config.neutron.project_name.as_deref(), Some("t"));
    assert_eq!(config.neutron.endpoint_type.as_deref(), Some("internal"));
    assert_eq!(config.warnings.len(), 3);
    assert_eq!(config.warnings[1], "kuryr.conf:3: [neutron] tenant_name: deprecated; write project_name");
}

#[test]
fn the_default_domain_fills_only_a_domain_that_is_not_given() {
    let neutron = load("[neutron]\ndefault_domain_id = default\nuser_domain_name = ldap").neutron;
    assert_eq!((neutron.user_domain_name.as_deref(), neutron.user_domain_id), (Some("ldap"), None));
    assert_eq!(neutron.project_domain_id.as_deref(), Some("default"));
}
