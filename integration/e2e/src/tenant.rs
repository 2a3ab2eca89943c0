//! Keystone projects, and what their users make in Neutron. It all lasts until the test ends.

use serde_json::{Value, json};

use crate::{Json, Lab, annotation::PROJECT, env, namespace::Namespace, neutron};

pub struct Tenant<'a> {
    lab: &'a Lab,
    pub project: String,
}

impl Lab {
    pub fn tenants(&self) -> [Tenant<'_>; 2] {
        ["LAB_TENANT_A", "LAB_TENANT_B"].map(|name| Tenant { lab: self, project: env(name) })
    }

    /// The project of Kuryr's account, and of namespaces that name none.
    pub fn operator(&self) -> Tenant<'_> {
        Tenant { lab: self, project: env("LAB_PROJECT") }
    }
}

impl Tenant<'_> {
    pub fn namespace(&self) -> Namespace {
        self.lab.add_namespace(&[(PROJECT, self.project.as_str())])
    }

    /// `PREFIX.0/24` on a network of its own, with no router. Neutron allocates from .100 up.
    pub fn subnet(&self, prefix: &str) -> Value {
        let network = json!({"project_id": self.project, "name": format!("{}-{prefix}", self.lab.namespace)});
        let subnet = json!({
            "project_id": self.project,
            "network_id": neutron::provide(self.lab, "network", network)["id"],
            "ip_version": 4,
            "cidr": format!("{prefix}.0/24"),
            "enable_dhcp": false,
            "allocation_pools": [{"start": format!("{prefix}.100"), "end": format!("{prefix}.254")}],
        });
        neutron::create("subnet", subnet)
    }

    /// Adds a subnet to the cluster's router.
    pub fn route(&self, subnet: &Value) {
        let id = subnet["id"].text().to_owned();
        neutron::route(&id, true);
        self.lab.defer_past_namespaces(move || neutron::route(&id, false));
    }

    /// A security group that admits one TCP port.
    pub fn group(&self, port: u16) -> Value {
        let fields = json!({"project_id": self.project, "name": format!("{}-{port}", self.lab.namespace)});
        let group = neutron::provide(self.lab, "security_group", fields);
        let rule = json!({
            "project_id": self.project,
            "security_group_id": group["id"],
            "direction": "ingress",
            "protocol": "tcp",
            "port_range_min": port,
            "port_range_max": port,
        });
        neutron::create("security_group_rule", rule);
        group
    }

    pub fn floating_ip(&self) -> Value {
        let fields = json!({"project_id": self.project, "floating_network_id": env("LAB_PUBLIC_NET")});
        neutron::provide(self.lab, "floatingip", fields)
    }

    #[track_caller]
    pub fn owns(&self, resource: &Value) {
        assert!(resource["project_id"] == self.project, "{} does not own {resource}", self.project);
    }
}
