//! The part of a plan that finds running pods their own ports.

use kuryr_records::ledger::{Port, State};

use super::{Input, Planner, hold, is_free};
use crate::{
    desired::Interface,
    model::{class::Class, id::Id},
    node::state::Finding,
};

impl Planner<'_> {
    /// Gives running pods back their own ports, after a takeover or the loss of the ledger. This is part of
    /// the write that adopts those ports: the agent would unplug a pod whose port it saw idle.
    pub(super) fn reunite(&mut self) {
        let Input { entry, now, .. } = *self.input;
        let mut portless = entry.portless(&self.plan.ledger.ports);
        // An address is kubelet's word, and outranks another pod's KuryrPort.
        portless.sort_by_key(|pod| pod.addresses.is_empty());
        self.state.audited_pods.retain(|uid| portless.iter().any(|pod| pod.uid == *uid));
        for pod in portless {
            let record = entry.records.get(&pod.object_name());
            let record = record.filter(|record| record.pod_uid.is(&pod.uid) && record.port_id.is_some());
            let id = record.and_then(|record| record.port_id.as_ref()).map(Id::to_string);
            let desired = entry.desired_of(pod);
            let wanted = desired.and_then(|desired| desired.interfaces.as_deref()).unwrap_or_default();
            let has_address =
                |port: &Port| port.addresses.iter().any(|it| pod.addresses.contains(&it.ip.to_string()));
            // Whatever the pod would be given today, it runs on this one.
            let takes_over = |port: &Port| self.state.taken_over.contains(&port.id) && has_address(port);
            let is_new = |port: &Port| entry.ports().iter().all(|known| known.id != port.id);
            // A pod's namespace can write both signs. They must not lead to a port that another pod has just left, whose
            // address others still trust.
            let is_unclaimed = |port: &Port| is_new(port) || port.recovered;
            let available = |port: &Port| {
                let passing = port.keep.as_ref().is_some_and(|keep| !keep.moving_to.is_empty());
                // A KuryrPort is its namespace's to write, and must not lead to what is another's.
                let in_project =
                    desired.is_some_and(|desired| desired.project.as_ref() == Some(&port.project));
                let its_own = match is_new(port) {
                    true => takes_over(port) || in_project || wanted.iter().any(|each| each.can_use(port)),
                    false => wanted.iter().any(|each| each.can_use(port)) && port.state != State::Deleting,
                };
                let anothers = port.keep.as_ref().is_some_and(|keep| keep.pod() != pod.object_name());
                port.state != State::Held && its_own && !anothers && !passing
            };
            // An audit has shown that its port is gone, so another with that address is just that.
            let is_bereft = self.state.audited_pods.contains(&pod.uid)
                && !self.state.findings.contains(&Finding::Audited);
            let own = |port: &&mut Port| {
                // Two tenants' networks can have the same address.
                let is_at_it = has_address(port) && wanted.first().is_none_or(|main| main.can_use(port));
                let is_named = is_unclaimed(port) && (id.as_ref() == Some(&port.id) || is_at_it);
                available(port)
                    && (!is_bereft || port.recovered)
                    && (is_named || takes_over(port) || (is_at_it && port.state != State::Cooling))
            };
            let ports = &mut self.plan.ledger.ports;
            let Some(main) = ports.iter_mut().find(own) else {
                let may_run_on = |port: &&Port| match wanted.first() {
                    // A ledger that was restored before this replica knew it can be older than the pod's start.
                    Some(main) if main.can_use(port) => port.state == State::Cooling,
                    // Only its networks can tell its port from another tenant's, and they are not all known.
                    main => main.is_none_or(|main| main.network_to_come),
                };
                let likely = ports.iter().filter(|it| is_free(it) && has_address(it)).filter(may_run_on);
                let likely = Vec::from_iter(likely.map(|port| (port.id.clone(), Class::of(port))));
                if !likely.is_empty() {
                    self.reserved.extend(likely);
                    self.patient.push(pod);
                    continue;
                }
                if (id.is_some() || !pod.addresses.is_empty()) && !self.state.audited_pods.contains(&pod.uid)
                {
                    self.strangers.push((pod, id));
                }
                continue;
            };
            // After a restore of etcd, a dead pod's address can be on a port that has another pod's groups.
            let is_doubtful = !takes_over(main);
            hold(main, pod, wanted.first().unwrap_or(&Interface::default()), now);
            main.recovered = is_doubtful;
            for (name, id) in record.iter().flat_map(|record| &record.extra_ports) {
                let unknown = Interface { name: name.clone(), ..Interface::default() };
                let interface = wanted.iter().find(|each| each.name == *name).unwrap_or(&unknown);
                let extra =
                    ports.iter_mut().filter(|port| port.id == *id && available(port) && is_unclaimed(port));
                extra.for_each(|port| hold(port, pod, interface, now));
            }
        }
        for port in self.plan.ledger.ports.iter_mut().filter(|port| port.recovered) {
            let due = entry.desired_of_holder(port).and_then(|desired| desired.groups.as_ref());
            // The index can still have the policies from before a restore.
            let is_current = entry.pod_on(port).is_some_and(|pod| self.state.cleared.contains_key(&pod.uid));
            port.recovered =
                !is_current || due.is_none_or(|due| port.groups.iter().any(|id| !due.contains(id)));
        }
    }
}
