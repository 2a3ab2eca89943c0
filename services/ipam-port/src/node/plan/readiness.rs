//! The part of a plan that waits for Neutron to report ports ACTIVE. Unless the node itself runs OVN, nothing
//! else tells when a port works.

use std::{collections::BTreeSet, time::Duration};

use kuryr_records::{
    binding::Kind,
    ledger::{Port, State},
};

use super::{Input, Planner};
use crate::node::state::Job;

fn is_down(port: &Port) -> bool {
    let plugged = match port.binding.kind {
        Kind::Veth | Kind::Vlan => matches!(port.state, State::Idle | State::Held),
        Kind::VhostUser => port.state == State::Held,
        Kind::Macvlan | Kind::Dpdk | Kind::Sriov => false,
    };
    plugged && !port.binding.ovn && !port.active
}

impl Planner<'_> {
    /// The held ports of pods that have not started in time. If the original's daemon serves the node, it waits
    /// for their KuryrPorts to say that they are active, under OVN too.
    fn awaited_ports(&mut self) -> BTreeSet<String> {
        let Input { entry, settings, .. } = *self.input;
        let unstarted = self.plan.ledger.ports.iter().filter(|port| {
            port.binding.ovn && !port.active && entry.pod_on(port).is_some_and(|pod| pod.addresses.is_empty())
        });
        let unstarted =
            Vec::from_iter(unstarted.map(|port| (port.id.clone(), port.since + settings.kuryrport_delay)));
        unstarted.into_iter().filter(|(_, at)| self.due(*at)).map(|(id, _)| id).collect()
    }

    /// Ask often at first, then ever less.
    pub(super) fn poll(&mut self) {
        let (earlier, awaited) = (std::mem::take(&mut self.state.down), self.awaited_ports());
        let since = |port: &Port| earlier.get(&port.id).copied().unwrap_or(self.input.now);
        let ports = self.plan.ledger.ports.iter();
        let down: Vec<_> = ports.filter(|port| is_down(port) || awaited.contains(&port.id)).collect();
        let is_overdue = |port: &&&Port| {
            port.state == State::Held && self.input.now >= since(port) + self.input.settings.activation
        };
        let overdue = BTreeSet::from_iter(down.iter().filter(is_overdue).map(|port| port.id.clone()));
        self.plan.overdue = overdue.difference(&self.state.overdue).count() as u64;
        self.state.overdue = overdue;
        self.state.down = down.iter().map(|port| (port.id.clone(), since(port))).collect();
        let latest = down.iter().map(|port| port.since.max(since(port))).max();
        let Some(latest) = latest.filter(|_| !self.state.polling) else { return };
        let last = self.state.polled.max(latest);
        let interval = (last.duration_since(latest).unsigned_abs() / 4)
            .clamp(Duration::from_millis(200), Duration::from_secs(60));
        if self.due(last + interval) {
            self.plan.jobs.push(Job::Poll { ids: self.state.down.keys().cloned().collect() });
        }
    }

    /// Under OVN a subport can stay DOWN for ever. That of a running pod is left alone, as it may well pass
    /// traffic; so are those of a VM that is off.
    pub(super) fn stuck_subports(&mut self) -> BTreeSet<String> {
        let Input { entry, settings, .. } = *self.input;
        let candidates = self.plan.ledger.ports.iter().filter(|port| {
            let pod = entry.pod_on(port);
            port.binding.kind == Kind::Vlan
                && pod.is_none_or(|pod| pod.addresses.is_empty())
                && entry.node.as_ref().is_some_and(|node| node.ready)
        });
        let down =
            Vec::from_iter(candidates.filter_map(|it| Some((it.id.clone(), *self.state.down.get(&it.id)?))));
        down.into_iter().filter(|(_, at)| self.due(*at + settings.activation)).map(|(id, _)| id).collect()
    }
}
