//! What a node that is a VM has in Neutron, apart from its pods: its own addresses, and its port's groups.

use std::net::IpAddr;

use kuryr_cloud::Priority;

use super::{Client, target::BindTarget};
use crate::model::port::Failure;

impl Client {
    /// Gives the VM's port the groups that all nodes are to have. Returns the VM's addresses.
    pub async fn tend_server(&self, mut target: BindTarget) -> Result<Vec<IpAddr>, Failure> {
        self.find_parent(&mut target, Priority::Background).await?;
        let (parent, groups) = (target.parent?, &self.config.pod_vif_nested.node_security_groups);
        if parent.lacks_any_of(groups) {
            self.background().set_in_groups(&parent.id, groups, true).await?;
            tracing::info!("node {}: added {groups:?} to the groups of its port", target.node);
        }
        Ok(Vec::from_iter(target.addresses))
    }

    /// For a target whose parent has been looked for.
    pub fn server_has_drifted(&self, BindTarget { parent, addresses, entry, .. }: &BindTarget) -> bool {
        let known = entry.ledger().map_or(&[][..], |ledger| &ledger.addresses);
        let groups = &self.config.pod_vif_nested.node_security_groups;
        !known.is_empty()
            && parent.as_ref().is_ok_and(|it| it.lacks_any_of(groups) || !addresses.iter().eq(known))
    }
}
