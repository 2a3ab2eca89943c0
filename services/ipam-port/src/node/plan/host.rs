//! The part of a plan that is about the node itself: its driver, its own port and its addresses.

use kuryr_config::VifDriver;

use super::{Input, Planner};
use crate::node::state::Job;

impl Planner<'_> {
    pub(super) fn tend_host(&mut self) {
        let Input { entry, settings, confirmed, .. } = *self.input;
        if self.driver.is_none() && !confirmed.node_gone {
            return;
        }
        // The agent sees no Node, and must know whether to expect a switch.
        let labelled = entry.node.as_ref().is_some_and(|node| !node.vif_driver.is_empty());
        self.plan.ledger.driver = self.driver.filter(|_| labelled).map_or("", VifDriver::name).to_owned();

        let wanted = settings.host_ports && self.driver == Some(VifDriver::NeutronVif);
        let differs = self.state.host.doubted || wanted != self.plan.ledger.host.is_some();
        if differs && !self.state.host.busy && self.due(self.state.host.pause.until()) {
            self.plan.jobs.push(Job::Host { wanted });
        }
    }

    /// The addresses of a node that names no server are all in its Node.
    pub(super) fn tend_server(&mut self) {
        let Input { entry, settings, confirmed, .. } = *self.input;
        if (self.driver.is_none() && !confirmed.node_gone) || self.is_ledger_lost() {
            return;
        }
        let is_concerned =
            settings.node_groups || entry.node.as_ref().is_some_and(|it| !it.server.is_empty());
        if !(is_concerned && self.driver.is_some_and(VifDriver::is_nested)) {
            return self.plan.ledger.addresses.clear();
        }
        let differs = self.state.server.doubted || self.plan.ledger.addresses.is_empty();
        if differs && !self.state.server.busy && self.due(self.state.server.pause.until()) {
            self.plan.jobs.push(Job::Server);
        }
    }

    /// A port that we made has the addresses itself.
    pub(super) fn tend_forwarding(&mut self) {
        let (&Input { settings, confirmed, .. }, ledger) = (self.input, &self.plan.ledger);
        // With only these in it, a lost ledger would pass for whole.
        if (self.driver.is_none() && !confirmed.node_gone) || self.is_ledger_lost() {
            return;
        }
        let is_nested = self.driver.is_some_and(VifDriver::is_nested);
        // Whether they are needed depends on the host's port, which is not known yet.
        if settings.host_ports && self.driver == Some(VifDriver::NeutronVif) && ledger.host.is_none() {
            return;
        }
        let is_adopted = self.driver.is_some() && ledger.host.as_ref().is_some_and(|host| host.adopted);
        let wanted = settings.forwards && (is_nested || is_adopted);
        let differs = self.state.forwarding.doubted || wanted == ledger.forwarding.is_empty();
        if differs && !self.state.forwarding.busy && self.due(self.state.forwarding.pause.until()) {
            self.plan.jobs.push(Job::Forwarding { wanted });
        }
    }
}
