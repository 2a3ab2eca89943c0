//! The part of a plan that says which calls to Neutron start now.

use std::time::Duration;

use kuryr_proto::{ObjectName, Pod, pod::Life};
use kuryr_records::ledger::{Holder, Port, State};

use super::{Input, Planner};
use crate::{
    stock::spare,
    work::{Audit, Job},
};

/// Creates under way for one node's waiting pods.
pub const PARALLEL_CREATES: usize = 4;
/// Updates and deletes under way for one node.
const PARALLEL_CHORES: usize = 4;
/// How long work that no pod needs gives way to pods that are starting.
const COURTESY: Duration = Duration::from_secs(30);

impl Planner<'_> {
    pub(super) fn plan_calls(&mut self, waiting: &[&Pod]) {
        self.poll();
        let calm = waiting.is_empty() && self.none_is_starting();
        let refill = self.refill_size(calm, !waiting.is_empty());
        let needs_ports = !waiting.is_empty() || refill > 0;
        if !self.strangers.is_empty() || (self.work.audit == Audit::BeforeCreate && needs_ports) {
            self.work.require_audit();
        }
        match self.work.audit {
            Audit::Running => {}
            // Once creates fail, the strays that the audit would find may be the only ports to be had.
            Audit::Wanted if !waiting.is_empty() && !self.work.create_pause.follows_failure() => {
                self.create_for(waiting)
            }
            Audit::Wanted | Audit::Required => self.audit(),
            Audit::Done | Audit::BeforeCreate => {
                self.create_for(waiting);
                if refill > 0 {
                    self.plan.jobs.push(Job::Create {
                        count: refill,
                        urgent: false,
                        name: self.input.policy.port_name(None),
                    });
                }
                self.chores(calm);
            }
        }
    }

    fn none_is_starting(&mut self) -> bool {
        let view = self.input.view;
        let starting = self.plan.ledger.ports.iter().filter(|port| {
            let pod = port.holder.as_ref().and_then(|holder| view.pod_of(holder));
            pod.is_some_and(|pod| pod.life() == Life::Live && pod.addresses.is_empty())
        });
        starting.map(|port| port.since).max().is_none_or(|latest| self.due(latest + COURTESY))
    }

    fn audit(&mut self) {
        if self.work.is_quiet() && self.due(self.work.audit_pause.until()) {
            let listed = self.plan.ledger.ports.iter().map(|port| port.id.as_str());
            let ids =
                listed.chain(self.strangers.iter().filter_map(|(_, id)| *id)).map(str::to_owned).collect();
            let pods = self.strangers.iter().map(|(pod, _)| pod.uid.clone()).collect();
            self.plan.jobs.push(Job::Audit { ids, pods });
        }
    }

    /// A refill under way is not counted: a pod's own create ends long before it.
    fn create_for(&mut self, waiting: &[&Pod]) {
        let policy = self.input.policy;
        // A bulk create is all or nothing, so after a refusal find out with one port whether any fit.
        let probing = self.work.create_pause.follows_failure();
        let mut unserved = waiting.get(self.work.creating.iter().sum::<u32>() as usize..).unwrap_or_default();
        for taken in self.work.creating.len()..if probing { 1 } else { PARALLEL_CREATES } {
            let Some(pod) = unserved.first().filter(|_| self.due(self.work.create_pause.until())) else {
                return;
            };
            // Neutron makes the ports of one call in turn, so the free calls share them.
            let part = unserved.len().div_ceil(PARALLEL_CREATES - taken).min(policy.limits.batch as usize);
            let count = if probing { 1 } else { part };
            let name = policy.port_name((count == 1).then(|| ObjectName::new(&pod.namespace, &pod.name)));
            self.plan.jobs.push(Job::Create { count: count as u32, urgent: true, name });
            unserved = &unserved[count..];
        }
    }

    fn refill_size(&mut self, calm: bool, pods_wait: bool) -> u32 {
        let Input { policy, grant, now, .. } = *self.input;
        let spare = spare(&self.plan.ledger.ports, self.input.members);
        let wish = self.demand().map_or(0, |demand| demand.wish(spare, policy.limits.batch));
        // The courtesy counts from when the last pod got its port.
        if wish <= spare || pods_wait {
            self.work.low_since = None;
            return 0;
        }
        let low_since = *self.work.low_since.get_or_insert(now);
        // A grant that answers an older wish is about to be replaced.
        let granted = grant.may_grow && grant.wish == wish;
        let free = self.work.creating.is_empty() && !self.work.refilling;
        let burst_ahead = grant.expected > spare;
        let ready = granted && free && (calm || burst_ahead || self.due(low_since + COURTESY));
        if !ready || !self.due(self.work.refill_pause.until()) {
            return 0;
        }
        let probing = self.work.refill_pause.follows_failure();
        grant.granted.saturating_sub(spare).min(if probing { 1 } else { policy.limits.batch })
    }

    fn chores(&mut self, calm: bool) {
        let mut chores: Vec<_> = self.plan.ledger.ports.iter().filter_map(|port| self.chore(port)).collect();
        chores.sort_by_key(|(job, _)| matches!(job, Job::Rename { .. }));
        let mut room = PARALLEL_CHORES.saturating_sub(self.work.busy.len());
        for (job, port) in chores {
            let pause = self.work.port_pauses.get(&port.id).copied().unwrap_or_default();
            // Wrong groups are put right at once, and a delete may be freeing quota for a waiting pod.
            let pressing = !matches!(job, Job::Rename { .. });
            if room > 0 && (pressing || calm || self.due(port.since + COURTESY)) && self.due(pause.until()) {
                self.plan.jobs.push(job);
                room -= 1;
            }
        }
    }

    fn chore(&self, port: &Port) -> Option<(Job, Port)> {
        let (id, name) =
            (port.id.clone(), self.input.policy.port_name(port.holder.as_ref().map(Holder::pod)));
        let job = match port.state {
            _ if self.work.busy.contains(&id) => return None,
            State::Deleting => Job::Delete { id },
            State::Changing => Job::Repair { id, name },
            State::Held if port.groups != self.input.policy.class.groups => Job::Repair { id, name },
            State::Held | State::Idle if self.work.damaged.contains(&id) => Job::Repair { id, name },
            State::Held | State::Idle if port.name != name => Job::Rename { id, name },
            _ => return None,
        };
        Some((job, port.clone()))
    }

    /// Without OVN, only Neutron knows when a plugged port works. Ask often at first, then ever less.
    fn poll(&mut self) {
        let plugged =
            self.plan.ledger.ports.iter().filter(|port| matches!(port.state, State::Idle | State::Held));
        let down: Vec<_> = plugged.filter(|port| !port.binding.ovn && !port.active).collect();
        let Some(latest) = down.iter().map(|port| port.since).max().filter(|_| !self.work.polling) else {
            return;
        };
        let ids = down.iter().map(|port| port.id.clone()).collect();
        let last = self.work.polled.max(latest);
        let interval = (last.duration_since(latest).unsigned_abs() / 4)
            .clamp(Duration::from_millis(200), Duration::from_secs(60));
        if self.due(last + interval) {
            self.plan.jobs.push(Job::Poll { ids });
        }
    }
}
