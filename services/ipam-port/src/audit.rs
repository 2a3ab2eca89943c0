//! Lists one node's ports, while no other call for that node is under way.

use kuryr_cloud::{Error, Priority, neutron::Port};

use crate::{
    Ipam,
    inheritance::is_inherited,
    inquiry::is_uuid,
    work::{Finding, Report},
};

impl Ipam {
    /// All or nothing: half an audit could show a running pod's port as nobody's.
    pub(crate) async fn audit(&self, node: &str, ids: &[String]) -> Result<Vec<Finding>, Error> {
        let (priority, mut report, mut site) = (Priority::Urgent, Report::default(), self.plain_site(node));
        let mut ports = self.ports.list(Some(node), priority, Some).await?;
        let listed = Vec::from_iter(self.view.lock().node(node).ports().iter().map(|port| port.id.clone()));
        if site.driver.is_nested() {
            self.find_parents(&mut [&mut site], priority).await?;
        }
        let inherited = if self.follows_original && listed.is_empty() {
            self.find_inherited(&site).await?
        } else {
            Vec::new()
        };
        // One that a record names can be any text, and any other node's port.
        for id in ids.iter().filter(|id| is_uuid(id)) {
            if ports.iter().chain(&inherited).all(|port| port.id != *id) {
                let is_its_own = |port: &Port| {
                    listed.contains(id) || self.ports.node_of(port).is_some() || is_inherited(port, &site)
                };
                let found = self.ports.cloud.neutron(priority).port(id).await?;
                match found.filter(|port| self.ports.may_claim(port) && is_its_own(port)) {
                    Some(port) => ports.push(port),
                    None => report.findings.push(Finding::Gone(id.clone())),
                }
            }
        }
        // Whatever Neutron says of it, a port has one ledger.
        ports.retain(|port| !self.view.lock().is_listed_elsewhere(node, &port.id));
        if self.with_work(node, |work| std::mem::take(&mut work.takes_orphans)) != Some(true) {
            self.leave_out_orphans(node, &mut ports);
        }
        ports.extend(inherited);
        if !site.driver.is_nested() && ports.iter().any(|port| self.ports.driver_of(port, &site).is_nested())
        {
            self.find_parents(&mut [&mut site], priority).await?;
        }
        for port in &ports {
            self.take(&site, port, priority, &mut report).await?;
        }
        Ok(report.findings)
    }

    /// What a ledger takes in and cannot use is deleted, and only the sweep knows how much that would be in all.
    fn leave_out_orphans(&self, node: &str, ports: &mut Vec<Port>) {
        let view = self.view.lock();
        let node = view.node(node);
        let (signs, mut room) = (node.signs_of_ports(), node.room_for_strays(&self.policy.limits));
        let is_claimed = |port: &Port| port.is_among(&signs);
        ports.sort_by_key(|port| !is_claimed(port));
        ports.retain(|port| {
            let (listed, fits) = (node.ports().iter().any(|it| it.id == port.id), room > 0);
            room = room.saturating_sub(usize::from(!listed));
            listed || fits || is_claimed(port)
        });
    }
}
