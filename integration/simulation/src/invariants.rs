//! What must hold after every write, whatever fails.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use kuryr_integration::{Json, kube::uid};
use serde_json::Value;

use crate::{
    http::Request,
    world::{Sandbox, Target, World},
};

impl World {
    pub fn check_write(&self, target: Target, request: &Request) -> Result<()> {
        match target {
            Target::Kubernetes if request.path.iter().any(|it| it == "kuryrnodes") => self.check_ledgers(),
            Target::Kubernetes => Ok(()),
            Target::Cloud => self.check_cloud(request),
        }
    }

    fn check_ledgers(&self) -> Result<()> {
        let (ledgers, mut homes) = (self.api.all("kuryrnodes"), BTreeMap::new());
        for ledger in &ledgers {
            for port in ledger["spec"]["ports"].items() {
                let (id, holder) = (port["id"].text(), port["holder"]["uid"].as_str());
                let other = homes.insert(id, &ledger["metadata"]["name"]);
                ensure!(other.is_none(), "the port {id} is in two ledgers");
                let user =
                    self.running.iter().find(|(_, sandbox)| sandbox.port == id).map(|(uid, _)| uid.as_str());
                ensure!(
                    holder.zip(user).is_none_or(|(a, b)| a == b),
                    "the running pod {user:?} shares {port}"
                );
            }
        }
        Ok(())
    }

    fn check_cloud(&self, request: &Request) -> Result<()> {
        let neutron = &self.cloud.neutron;
        ensure!(
            request.path.iter().all(|it| !self.foreign_balancers.contains(it)),
            "a foreign load balancer was changed"
        );
        let present = neutron.everything().filter(|(kind, it)| {
            // Kuryr is given the trunks to add subports, and the VMs' ports to add address pairs.
            let is_kept =
                |before: &Value| match before.as_object().filter(|_| it["device_owner"] == "compute:nova") {
                    Some(fields) => {
                        fields.iter().all(|(name, value)| name == "revision_number" || it[name] == *value)
                    }
                    None => before == *it,
                };
            self.foreign.get(it["id"].text()).is_some_and(|before| *kind == "trunk" || is_kept(before))
        });
        ensure!(present.count() == self.foreign.len(), "a foreign resource was changed or deleted");
        for (pod, Sandbox { port, vlan, .. }) in &self.running {
            ensure!(neutron.get("port", port).is_ok(), "the running pod {pod} has lost its port");
            let now =
                neutron.trunk_of(port).and_then(|(trunk, vlan)| Some((trunk.to_owned(), vlan.as_u64()?)));
            ensure!(now == *vlan, "the running pod {pod} has lost its VLAN {vlan:?}");
        }
        Ok(())
    }

    /// `port` is as Neutron has it.
    pub fn check_start(&self, pod: &Value, sandbox: &Sandbox, port: &Value) -> Result<()> {
        for (other, theirs) in &self.running {
            let shares_vlan = sandbox.vlan.is_some() && sandbox.vlan == theirs.vlan;
            let shares = theirs.port == sandbox.port || theirs.address == sandbox.address || shares_vlan;
            ensure!(!shares, "it has {sandbox:?}, and the pod {other} has {theirs:?}");
        }
        let Some(birth) = self.births.get(uid(pod)).filter(|_| !self.tampered.contains(&sandbox.port)) else {
            return Ok(());
        };
        for id in port["security_groups"].items() {
            let name = self.cloud.neutron.get("security_group", id.text()).map_or("", |it| it["name"].text());
            let admits_all = *id == self.site.pod_group || name.ends_with("defaults/ingress");
            ensure!(!admits_all || birth.isolated_by.is_empty(), "it is isolated, and carries {name:?}");
            let policy = name.rsplit_once(" policy.").and_then(|(_, rest)| rest.split('/').next());
            ensure!(
                policy.is_none_or(|it| birth.selected_by.contains(it)),
                "it carries {name:?}, which never selected it"
            );
        }
        Ok(())
    }
}
