//! The security groups of pods, and of nodes that are VMs.

use anyhow::Result;
use kuryr_cloud::{
    Mark, Owned,
    neutron::{Label, Neutron, Port, Rule, SecurityGroup},
};

use super::Builder;
use crate::node_groups::{self, Need};

impl Builder<'_> {
    /// A pod that no policy selects is open both ways, as Kubernetes defines, whatever rules the cloud gives a new
    /// group. Once an earlier run has ended, the rules are the operator's.
    pub(super) async fn pod_group(&mut self) -> Result<String> {
        let name = "kuryr-pods";
        let found = self.neutron.security_groups(&self.own(name)).await?.pop().map(|group| group.id);
        let is_theirs = match &found {
            Some(_) if self.args.dir.join("kuryr.conf").exists() => true,
            Some(id) => self
                .neutron
                .ports(&[("security_groups", id)])
                .await?
                .iter()
                .any(|it| it.security_groups.contains(id)),
            None => false,
        };
        let open = |direction: &str| {
            (
                format!("all {direction}"),
                Rule { direction: direction.into(), ethertype: "IPv4".into(), ..Rule::default() },
            )
        };
        let id = self.group(name, found).await?;
        if !is_theirs {
            self.add_rules(&id, ["ingress", "egress"].map(open)).await?;
        }
        Ok(id)
    }

    /// Empty if the VMs need none. Those that join later get it from ipam-port.
    pub(super) async fn node_group(
        &mut self,
        parents: &[Port],
        needs: &[Need],
        is_needed: bool,
    ) -> Result<String> {
        let found =
            self.neutron.security_groups(&self.own(node_groups::NAME)).await?.pop().map(|group| group.id);
        if found.is_none() && !is_needed {
            return Ok(String::new());
        }
        let id = self.group(node_groups::NAME, found).await?;
        self.add_rules(&id, needs.iter().map(|need| (need.name.to_owned(), need.rule(&id)))).await?;
        // The cloud's template may open more than is needed, and groups add up.
        if let Some(mut own) = self.own_group(&id).await?.filter(|_| !self.args.dry_run) {
            let surplus =
                own.rules.iter().filter(|it| it.port_range_min.is_none()).map(|it| it.id.clone()).collect();
            self.neutron.delete_rules(&mut own, &surplus).await?;
        }
        let ids = std::slice::from_ref(&id);
        for port in parents {
            let add = async |neutron: &Neutron, _: Label<'_>| {
                neutron.set_in_groups(&port.id, ids, true).await.map(|()| port.id.clone())
            };
            let found = (!port.lacks_any_of(ids)).then(|| port.id.clone());
            self.ensure(("group on a VM's port", &port.name), found, add).await?;
        }
        Ok(id)
    }

    async fn group(&mut self, name: &str, found: Option<String>) -> Result<String> {
        let create = async |neutron: &Neutron, label: Label<'_>| {
            Ok(neutron.create_security_group(label).await?.id.clone())
        };
        self.ensure(("security group", name), found, create).await
    }

    /// `None` for one that a dry run would create.
    async fn own_group(&self, id: &str) -> Result<Option<Owned<SecurityGroup>>> {
        if id.is_empty() {
            return Ok(None);
        }
        Ok(self.neutron.marked(&self.ownership, Mark::Init, &[("id", id)]).await?.pop())
    }

    async fn add_rules(
        &mut self,
        group: &str,
        rules: impl IntoIterator<Item = (String, Rule)>,
    ) -> Result<()> {
        let mut own = self.own_group(group).await?;
        for (name, rule) in rules {
            let id_in = |group: &SecurityGroup| {
                let is_same = |it: &&Rule| {
                    let remote_ip_prefix = it.remote_ip_prefix.clone().filter(|prefix| prefix != "0.0.0.0/0");
                    rule == Rule { id: String::new(), remote_ip_prefix, ..Rule::clone(it) }
                };
                group.rules.iter().find(is_same).map(|it| it.id.clone())
            };
            let found = own.as_deref().and_then(id_in);
            let add = async |neutron: &Neutron, _: Label<'_>| {
                if let Some(group) = &mut own {
                    neutron.create_rules(group, std::slice::from_ref(&rule)).await?;
                }
                Ok(own.as_deref().and_then(id_in).unwrap_or_default())
            };
            self.ensure(("rule", &name), found, add).await?;
        }
        Ok(())
    }
}
