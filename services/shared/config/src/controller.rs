//! What the controller needs beyond a valid file. A node's file has none of it.

use crate::{
    Config, Errors, GroupsDriver, Kubernetes, Neutron, options::Key, report::Report, section::Section,
    settings::SERVICE_HANDLERS,
};

const HANDLERS: Key = Key::new("kubernetes", "enabled_handlers");

/// An option, and what was expected of it.
type Gap = (&'static str, &'static str);

impl Config {
    /// Checks that pods or Services are on, that each has its IDs, and that the credentials are complete.
    pub fn require_controller(&self) -> Result<(), Errors> {
        let defaults = &self.neutron_defaults;
        let (pods, services) = (self.kubernetes.pods, self.kubernetes.services);
        let per_namespace = pods && self.kubernetes.namespace_subnets;
        let (balances_all, routes) = (self.lb.balances_all, self.ingress.is_on());
        let mut report = Report::default();
        let mut need = |section, is_met: bool, name, expected: &str| {
            if !is_met {
                let key = Key::new(section, name);
                report.error(&self.values[&key].origin, format!("{key}: the controller needs {expected}"));
            }
        };

        let Key { section, name } = HANDLERS;
        need(section, pods || services, name, "the vif handler, the service handler or both");
        need(section, services || !routes, name, "the service handler for ingresslb or ocproute");
        let Kubernetes { pod_vif_driver, groups_driver, .. } = self.kubernetes;
        let is_filtered = pod_vif_driver.is_filtered() || groups_driver == GroupsDriver::Default;
        let expected = "`default` here, or another pod_vif_driver: a pod's own groups never see nested-macvlan or sriov \
                        traffic, so no policy would hold";
        need(section, is_filtered, "pod_security_groups_driver", expected);

        let section = "neutron_defaults";
        let has_subnet = per_namespace || defaults.pod_subnet.is_some();
        let has_groups = !defaults.pod_security_groups.is_empty();
        need(
            section,
            defaults.project.is_some(),
            "project",
            "the ID of the project that owns what it creates",
        );
        need(section, !pods || has_subnet, "pod_subnet", "the ID of the subnet for pods");
        need(section, !pods || has_groups, "pod_security_groups", "at least one group's ID");
        let (is_used, expected) = match balances_all {
            true => (services, "the ID of the subnet for cluster IPs, or else [lb] load_balancers = needed"),
            false => (routes, "the ID of the subnet for the load balancer of Ingresses and Routes"),
        };
        need(section, !is_used || defaults.service_subnet.is_some(), "service_subnet", expected);

        let section = "namespace_subnet";
        let is_met = |name| !per_namespace || Section::new(&self.values, section).text(name).is_some();
        need(section, is_met("pod_subnet_pool"), "pod_subnet_pool", "the ID of a subnet pool");
        need(section, is_met("pod_router"), "pod_router", "the ID of the router for namespaces' subnets");

        for (is_met, (name, expected)) in credential_needs(&self.neutron) {
            need("neutron", is_met, name, expected);
        }
        report.check()
    }

    /// Warnings that concern only the controller, to log beside [`Config::warnings`].
    pub fn controller_warnings(&self) -> Vec<String> {
        let section = Section::new(&self.values, HANDLERS.section);
        let missing = Vec::from_iter(SERVICE_HANDLERS.into_iter().filter(|name| !section.has_handler(name)));
        let mut warnings = Vec::new();
        if self.kubernetes.services && !missing.is_empty() {
            let missing = missing.join(",");
            warnings.push(format!(
                "only some of the handlers for Services are named, which turns on all; add {missing} to confirm that"
            ));
        }
        if section.has_handler("policy") && self.kubernetes.groups_driver != GroupsDriver::Policy {
            warnings.push("no NetworkPolicy is enforced without pod_security_groups_driver = policy".into());
        }
        let origin = &self.values[&HANDLERS].origin;
        warnings.iter().map(|warning| format!("{origin}: {HANDLERS}: {warning}")).collect()
    }
}

/// Each with whether it is met.
fn credential_needs(n: &Neutron) -> Vec<(bool, Gap)> {
    if n.cloud.is_some() {
        return Vec::new();
    }
    let Some(auth_type) = n.auth_type.as_deref() else {
        return vec![(
            false,
            ("auth_type", "a way to log in to Keystone, such as password, or else `cloud`"),
        )];
    };
    let user_is_placed = n.username.is_none()
        || n.user_id.is_some()
        || n.user_domain_name.is_some()
        || n.user_domain_id.is_some();
    let user = [
        (n.username.is_some() || n.user_id.is_some(), ("username", "this or user_id")),
        (user_is_placed, ("user_domain_name", "this or user_domain_id with username")),
    ];
    let has_domain = n.project_domain_name.is_some() || n.project_domain_id.is_some();
    let project_is_placed = n.project_name.is_none() || n.project_id.is_some() || has_domain;
    let scopes = [
        n.project_name.is_some() || n.project_id.is_some(),
        n.domain_name.is_some() || n.domain_id.is_some(),
        n.system_scope.is_some(),
        n.trust_id.is_some(),
    ];
    let scopes = scopes.into_iter().filter(|given| *given).count();

    let scope = [
        (scopes <= 1, ("project_name", "one scope only: a project, a domain, system_scope or trust_id")),
        (project_is_placed, ("project_domain_name", "this or project_domain_id with project_name")),
    ];

    let mut needs = vec![(n.auth_url.is_some(), ("auth_url", "Keystone's URL"))];
    match auth_type {
        "v3applicationcredential" => {
            let secret = n.application_credential_secret.is_some();
            needs.push((secret, ("application_credential_secret", "the credential's secret")));
            match (&n.application_credential_id, &n.application_credential_name) {
                (Some(_), _) => {}
                (None, Some(_)) => needs.extend(user),
                (None, None) => {
                    needs.push((false, ("application_credential_id", "this or application_credential_name")));
                }
            }
        }
        "token" | "v3token" => {
            needs.push((n.token.is_some(), ("token", "a Keystone token")));
            needs.extend(scope);
        }
        _ => {
            needs.extend(user);
            needs.push((n.password.is_some(), ("password", "the user's password")));
            needs.push((scopes > 0, ("project_name", "this, project_id or another scope such as trust_id")));
            needs.extend(scope);
        }
    }
    needs
}
