//! What the controller needs beyond a valid file. A node's file has none of it.

use crate::{
    Config, Errors, GroupsDriver, Kubernetes, Neutron,
    build::{SERVICE_HANDLERS, Section},
    options::Key,
    report::Report,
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
        let given = |name| Section { values: &self.values, name: "namespace_subnet" }.text(name).is_some();
        let pools = [
            (!per_namespace || given("pod_subnet_pool"), ("pod_subnet_pool", "the ID of a subnet pool")),
            (
                !per_namespace || given("pod_router"),
                ("pod_router", "the ID of the router for namespaces' subnets"),
            ),
        ];
        let ids = [
            (defaults.project.is_some(), ("project", "the ID of the project that owns what it creates")),
            (
                !pods || per_namespace || defaults.pod_subnet.is_some(),
                ("pod_subnet", "the ID of the subnet for pods"),
            ),
            (
                !pods || !defaults.pod_security_groups.is_empty(),
                ("pod_security_groups", "at least one group's ID"),
            ),
            (
                !services || !self.lb.balances_all || defaults.service_subnet.is_some(),
                (
                    "service_subnet",
                    "the ID of the subnet for cluster IPs, or else [lb] load_balancers = needed",
                ),
            ),
            (
                self.lb.balances_all || !self.ingress.is_on() || defaults.service_subnet.is_some(),
                ("service_subnet", "the ID of the subnet for the load balancer of Ingresses and Routes"),
            ),
        ];
        let work = [
            (pods || services, (HANDLERS.name, "the vif handler, the service handler or both")),
            (
                services || !self.ingress.is_on(),
                (HANDLERS.name, "the service handler for ingresslb or ocproute"),
            ),
        ];

        let Kubernetes { pod_vif_driver, groups_driver, .. } = self.kubernetes;
        let filtered = [(
            pod_vif_driver.is_filtered() || groups_driver == GroupsDriver::Default,
            (
                "pod_security_groups_driver",
                "`default` here, or another pod_vif_driver: a pod's own groups never see nested-macvlan or sriov \
                 traffic, so no policy would hold",
            ),
        )];

        let mut report = Report::default();
        for (section, gaps) in [
            (HANDLERS.section, unmet(work)),
            (HANDLERS.section, unmet(filtered)),
            ("neutron_defaults", unmet(ids)),
            ("namespace_subnet", unmet(pools)),
            ("neutron", credential_gaps(&self.neutron)),
        ] {
            for (name, expected) in gaps {
                let key = Key::new(section, name);
                report.error(&self.values[&key].origin, format!("{key}: the controller needs {expected}"));
            }
        }
        report.check()
    }

    /// Warnings that concern only the controller, to log beside [`Config::warnings`].
    pub fn controller_warnings(&self) -> Vec<String> {
        let handlers = Section { values: &self.values, name: HANDLERS.section }.list(HANDLERS.name);
        let missing: Vec<_> =
            SERVICE_HANDLERS.into_iter().filter(|name| !handlers.iter().any(|given| given == name)).collect();
        let mut warnings = Vec::new();
        if self.kubernetes.services && !missing.is_empty() {
            let missing = missing.join(",");
            warnings.push(format!(
                "only some of the handlers for Services are named, which turns on all; add {missing} to confirm that"
            ));
        }
        if handlers.iter().any(|name| name == "policy")
            && self.kubernetes.groups_driver != GroupsDriver::Policy
        {
            warnings.push("no NetworkPolicy is enforced without pod_security_groups_driver = policy".into());
        }
        warnings
            .iter()
            .map(|warning| format!("{}: {HANDLERS}: {warning}", self.values[&HANDLERS].origin))
            .collect()
    }
}

fn unmet(needs: impl IntoIterator<Item = (bool, Gap)>) -> Vec<Gap> {
    needs.into_iter().filter(|(met, _)| !met).map(|(_, gap)| gap).collect()
}

fn credential_gaps(n: &Neutron) -> Vec<Gap> {
    if n.cloud.is_some() {
        return Vec::new();
    }
    let Some(auth_type) = n.auth_type.as_deref() else {
        return vec![("auth_type", "a way to log in to Keystone, such as password, or else `cloud`")];
    };
    let user_is_placed = n.user_id.is_some() || n.user_domain_name.is_some() || n.user_domain_id.is_some();
    let user = [
        (n.username.is_some() || n.user_id.is_some(), ("username", "this or user_id")),
        (
            n.username.is_none() || user_is_placed,
            ("user_domain_name", "this or user_domain_id with username"),
        ),
    ];
    let project_is_placed =
        n.project_id.is_some() || n.project_domain_name.is_some() || n.project_domain_id.is_some();
    let scopes = [
        n.project_name.is_some() || n.project_id.is_some(),
        n.domain_name.is_some() || n.domain_id.is_some(),
        n.system_scope.is_some(),
        n.trust_id.is_some(),
    ];
    let scopes = scopes.into_iter().filter(|given| *given).count();
    let scope = [
        (scopes <= 1, ("project_name", "one scope only: a project, a domain, system_scope or trust_id")),
        (
            n.project_name.is_none() || project_is_placed,
            ("project_domain_name", "this or project_domain_id with project_name"),
        ),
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
    unmet(needs)
}
