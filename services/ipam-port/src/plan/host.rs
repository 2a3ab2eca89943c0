//! The part of a plan that is about the node itself: its driver, and its own port.

use kuryr_config::VifDriver;

use super::{Input, Planner};
use crate::work::Job;

impl Planner<'_> {
    pub(super) fn tend_host(&mut self) {
        let Input { view, policy, confirmed, .. } = *self.input;
        if self.driver.is_none() && !confirmed.node_gone {
            return;
        }
        // The agent sees no Node, and must know whether to expect a switch.
        let labelled = view.node.as_ref().is_some_and(|node| !node.vif_driver.is_empty());
        self.plan.ledger.driver = self.driver.filter(|_| labelled).map_or("", VifDriver::name).to_owned();

        let wanted = policy.host_ports && self.driver == Some(VifDriver::NeutronVif);
        let differs = self.work.host.doubted || wanted != self.plan.ledger.host.is_some();
        if differs && !self.work.host.busy && self.due(self.work.host.pause.until()) {
            self.plan.jobs.push(Job::Host { wanted });
        }
    }
}
