//! Lists one node's ports, while no other call for that node is under way.

use kuryr_cloud::{Error, Priority, neutron::Port};

use super::{jobs::Jobs, state::Finding};
use crate::{
    model::is_uuid,
    neutron::{takeover::is_inherited, target::BindTarget},
};

impl Jobs {
    /// All or nothing: half an audit could show a running pod's port as nobody's.
    pub(super) async fn audit(
        &self,
        mut target: BindTarget,
        ids: &[String],
        takes_orphans: bool,
    ) -> Result<Vec<Finding>, Error> {
        let (priority, mut findings, node) = (Priority::Urgent, Vec::new(), &target.node.clone());
        let (follows_original, open) =
            (self.neutron.ownership.follows_original, self.index.lock().open.clone());
        let mut ports = self.neutron.list(Some(node), priority, Some).await?;
        let listed = Vec::from_iter(self.index.lock().node(node).ports().iter().map(|port| port.id.clone()));
        if target.driver.is_nested() {
            self.neutron.find_parent(&mut target, priority).await?;
        }
        let taken_over = if follows_original && listed.is_empty() {
            self.neutron.left_on(&target, &open).await?
        } else {
            Vec::new()
        };
        // One that a KuryrPort names can be any text, and any other node's port.
        for id in ids.iter().filter(|id| is_uuid(id)) {
            if ports.iter().chain(&taken_over).all(|port| port.id != *id) {
                let is_its_own = |port: &Port| {
                    listed.contains(id)
                        || self.neutron.node_of(port) == Some(node)
                        || (follows_original && is_inherited(port, &target))
                };
                let found = self.neutron.cloud.neutron(priority).port(id).await?;
                match found.filter(|port| self.neutron.may_claim(port) && is_its_own(port)) {
                    Some(port) => ports.push(port),
                    None => findings.push(Finding::Gone(id.clone())),
                }
            }
        }
        // Whatever Neutron says of it, a port has one ledger.
        ports.retain(|port| !self.index.lock().is_listed_elsewhere(node, &port.id));
        if !takes_orphans {
            self.leave_out_orphans(node, &mut ports);
        }
        ports.extend(taken_over);
        let is_nested = |port: &Port| self.neutron.driver_of(port, &target).is_nested();
        if !target.driver.is_nested() && ports.iter().any(is_nested) {
            self.neutron.find_parent(&mut target, priority).await?;
        }
        for port in &ports {
            findings.push(Finding::Seen(self.neutron.examine(port, &target, priority).await?));
        }
        Ok(findings)
    }

    /// What a ledger takes in and cannot use is deleted, and only the sweep knows how much that would be in all.
    fn leave_out_orphans(&self, node: &str, ports: &mut Vec<Port>) {
        let index = self.index.lock();
        let node = index.node(node);
        let (signs, mut room) = (node.signs_of_ports(), node.room_for_strays(&self.limits));
        let is_claimed = |port: &Port| port.is_among(&signs);
        ports.sort_by_key(|port| !is_claimed(port));
        ports.retain(|port| {
            let (listed, fits) = (node.ports().iter().any(|it| it.id == port.id), room > 0);
            room = room.saturating_sub(usize::from(!listed));
            listed || fits || is_claimed(port)
        });
    }
}
