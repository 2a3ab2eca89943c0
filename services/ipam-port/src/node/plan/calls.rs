//! The part of a plan that says which calls to Neutron start now.

use std::time::Duration;

use jiff::Timestamp;
use kuryr_proto::{Pod, pod::Life};
use kuryr_records::{
    binding::Kind,
    ledger::{Floating, Port, State},
};

use super::{Input, Planner, floating, is_paired, pools::best_class, serve::Need};
use crate::{
    desired::DesiredPorts,
    model::{
        class::{Class, sorted},
        driver,
    },
    node::state::{Audit, Job},
    pool::sizes::Pools,
};

/// Updates and deletes under way for one node.
const PARALLEL_UPDATES: usize = 4;
/// How long a running pod keeps its groups while those that replace them are being made.
const GRACE: Duration = Duration::from_secs(30);
/// One ClusterNetworkPolicy can need hundreds of groups, and bear on every pod.
const GUARDRAILS_GRACE: Duration = Duration::from_secs(600);
/// How long an idle port's update gives way to those of other nodes' pods, and how often it looks whether they are done.
const YIELDING: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// How long work that no pod needs gives way to pods that are starting.
pub const COURTESY: Duration = Duration::from_secs(30);

impl Planner<'_> {
    pub(super) fn plan_calls(&mut self, needs: &[Need], pools: &Pools) {
        self.poll();
        self.time_graces();
        self.review_create_queues(needs, pools);
        let pods_wait = needs.iter().any(|need| self.is_hopeful(need));
        let regrouping = self.is_regrouping_pods();
        let calm = !pods_wait && !regrouping && self.none_is_starting();
        let refill = self.refill(needs, pools, calm);
        let needs_ports = !needs.is_empty() || refill.is_some();
        if !self.strangers.is_empty() || (self.state.audit == Audit::BeforeCreate && needs_ports) {
            self.state.require_audit();
        }
        match self.state.audit {
            Audit::Running => {}
            // Once creates fail, the strays that the audit would find may be the only ports to be had.
            Audit::Wanted if pods_wait => self.create_for(needs),
            Audit::Wanted | Audit::Required => self.audit(),
            Audit::Done | Audit::BeforeCreate => {
                self.create_for(needs);
                self.plan.jobs.extend(refill);
            }
        }
        // Running pods' groups do not wait for an audit that pods keep putting off.
        let audit = self.state.audit;
        if matches!(audit, Audit::Done | Audit::BeforeCreate) || (audit == Audit::Wanted && pods_wait) {
            self.updates(pools, calm, regrouping);
        }
    }

    /// Whether a running pod's groups are being changed, or are about to be.
    fn is_regrouping_pods(&self) -> bool {
        let (entry, failed) = (self.input.entry, &self.state.failed_jobs);
        let mut ports = self.plan.ledger.ports.iter().filter(|port| !failed.contains_key(&port.id));
        ports.any(|port| entry.desired_of_holder(port).is_some_and(|it| !it.is_met_by(port)))
    }

    fn none_is_starting(&mut self) -> bool {
        let is_starting = |pod: &Pod| pod.life() == Life::Live && pod.addresses.is_empty();
        let ports = self.plan.ledger.ports.iter();
        let starting = ports.filter(|port| self.input.entry.pod_on(port).is_some_and(is_starting));
        starting.map(|port| port.since).max().is_none_or(|latest| self.due(latest + COURTESY))
    }

    fn audit(&mut self) {
        if self.state.is_quiet() && self.due(self.state.audit_pause.until()) {
            let listed = self.plan.ledger.ports.iter().map(|port| port.id.as_str());
            let ids = listed
                .chain(self.strangers.iter().filter_map(|(_, id)| id.as_deref()))
                .map(str::to_owned)
                .collect();
            let pods = self.strangers.iter().map(|(pod, _)| pod.uid.clone()).collect();
            self.plan.jobs.push(Job::Audit { ids, pods, takes_orphans: self.state.takes_orphans });
        }
    }

    fn time_graces(&mut self) {
        let (entry, now) = (self.input.entry, self.input.now);
        let (earlier, lingering) =
            (std::mem::take(&mut self.state.awaiting_groups), std::mem::take(&mut self.state.lingering));
        for port in &self.plan.ledger.ports {
            let Some(DesiredPorts { transition, groups_to_come, .. }) = entry.desired_of_holder(port) else {
                continue;
            };
            if self.input.around.is_swapping && !transition.left_classes.is_empty() {
                self.state.lingering.insert(port.id.clone(), lingering.get(&port.id).copied().unwrap_or(now));
            }
            let grace =
                match transition.is_early || (transition.has_new_rules && self.input.around.is_classing) {
                    true => GUARDRAILS_GRACE,
                    false if *groups_to_come => GRACE,
                    false => continue,
                };
            let running = earlier.get(&port.id).copied().filter(|(_, other)| *other == grace);
            self.state.awaiting_groups.insert(port.id.clone(), running.unwrap_or((now, grace)));
        }
        for (since, grace) in self.state.awaiting_groups.clone().into_values() {
            self.due(since + grace);
        }
        for since in self.state.lingering.clone().into_values() {
            self.due(since + GUARDRAILS_GRACE);
        }
    }

    fn updates(&mut self, pools: &Pools, calm: bool, regrouping: bool) {
        let stuck = self.stuck_subports();
        let job = |port: &Port| Some((self.update_for(port, pools, stuck.contains(&port.id))?, port.clone()));
        let mut updates = Vec::from_iter(self.plan.ledger.ports.iter().filter_map(job));
        self.batch_disconnects(&mut updates);
        let is_urgent = |job: &Job| matches!(job, Job::Repair { urgent: true, .. } | Job::Connect { .. });
        updates.sort_by_key(|(job, port)| (!is_urgent(job), self.deferred_since(job, port).is_some()));
        if regrouping {
            updates.retain(|(job, _)| !matches!(job, Job::Repair { urgent: false, .. }));
        }
        let (is_regrouping, now) = (self.input.around.is_regrouping, self.input.now);
        updates.retain(|(job, port)| {
            let is_idle = port.state == State::Changing && matches!(job, Job::Repair { urgent: false, .. });
            !(is_idle && is_regrouping && now < port.since + YIELDING) || self.due(now + LOOK_AGAIN)
        });
        let mut room = PARALLEL_UPDATES.saturating_sub(self.state.updates.len());
        for (job, port) in updates {
            let failed = self.state.failed_jobs.get(&port.id).filter(|failed| failed.job == job);
            let pod = self.input.entry.pod_on(&port);
            let deferred = self.deferred_since(&job, &port);
            if let Some((pod, failed)) = pod.zip(failed).filter(|_| deferred.is_none()) {
                self.plan.troubles.push((pod.clone(), "KuryrPortUpdateFailed", failed.message.clone()));
            }
            let pause = failed.map(|failed| failed.pause).unwrap_or_default();
            if room > 0
                && (calm || deferred.is_none_or(|since| self.due(since + COURTESY)))
                && self.due(pause.until())
            {
                self.plan.jobs.push(job);
                room -= 1;
            }
        }
    }

    /// Only names and tags can give way to starting pods. Wrong groups are put right at once, and a delete may be
    /// freeing quota for a waiting pod.
    fn deferred_since(&self, job: &Job, port: &Port) -> Option<Timestamp> {
        let is_sound =
            matches!(port.state, State::Held | State::Idle) && !self.state.damaged.contains(&port.id);
        match job {
            Job::Rename { .. } => Some(port.since),
            Job::Repair { urgent: false, .. } if is_sound => self.state.untagged.get(&port.id).copied(),
            _ => None,
        }
    }

    /// One at a time, for many ports of one parent port. Those that come meanwhile form the next batch.
    fn batch_disconnects(&self, updates: &mut Vec<(Job, Port)>) {
        let is_disconnect = |job: &Job| matches!(job, Job::Disconnect { .. });
        let ports: Vec<_> =
            updates.extract_if(.., |(job, _)| is_disconnect(job)).map(|(_, port)| port).collect();
        // A parent port that refuses holds up no other.
        let first =
            ports.iter().min_by_key(|port| self.state.failed_jobs.get(&port.id).map(|it| it.pause.until()));
        let Some(first) = first.filter(|_| !self.state.updates.iter().any(is_disconnect)) else { return };
        let batch = ports.iter().filter(|port| port.binding.carrier == first.binding.carrier);
        let ids = batch.take(self.input.settings.limits.batch as usize).map(|port| port.id.clone());
        let ids: Vec<_> = ids.collect();
        let leader = ports.iter().find(|port| ids.contains(&port.id)).cloned();
        updates.splice(..0, leader.map(|port| (Job::Disconnect { ids }, port)));
    }

    /// The original's groups enforce the same policies, so they stay for as long as ours take. Only the port's
    /// lack of marks shows that, so it gets none meanwhile.
    fn stays_unmarked(&self, port: &Port) -> bool {
        self.state.awaiting_groups.contains_key(&port.id) && self.state.taken_over.contains(&port.id)
    }

    /// What the port is to be for now, unless it is that already.
    fn new_class(&self, port: &Port, desired: Option<&DesiredPorts>) -> Option<Class> {
        let (id, now) = (&port.id, self.input.now);
        let keeps_groups = self.stays_unmarked(port)
            || self.state.awaiting_groups.get(id).is_some_and(|(since, grace)| now < *since + *grace);
        let lingers = self.state.lingering.get(id).is_some_and(|since| now < *since + GUARDRAILS_GRACE);
        let desired = desired.filter(|it| keeps_groups || lingers || !it.is_met_by(port))?;
        let (mut class, transition) = (desired.class_of(port), &desired.transition);
        if keeps_groups {
            class.groups = sorted(port.groups.iter().chain(&transition.lacking_class).cloned().collect());
        }
        if lingers {
            class.groups = sorted(class.groups.iter().chain(&transition.left_classes).cloned().collect());
        }
        Some(class).filter(|class| !class.has(port))
    }

    fn update_for(&self, port: &Port, pools: &Pools, stuck: bool) -> Option<Job> {
        let Input { entry, around, settings, .. } = *self.input;
        // A port on its way in is not in the index's ledger, and so not known as shared yet.
        let arriving = around.arrivals.iter().any(|(other, _)| other.id == port.id);
        if self.state.is_busy(&port.id) || around.shared.contains(&port.id) || arriving {
            return None;
        }
        let (desired, driver) = (entry.desired_of_holder(port), driver::of_port(port));
        let (new_class, may_be_marked) = (self.new_class(port, desired), !self.stays_unmarked(port));
        // Most ports need nothing, so the ID and the class are copied only for a job.
        let (id, class) = (|| port.id.clone(), || new_class.clone().unwrap_or_else(|| Class::of(port)));
        let name = settings.port_name(port.holder.as_ref().map(|it| (&*it.namespace, &*it.name)));
        let repair =
            |class, driver, urgent| Job::Repair { id: id(), name: name.clone(), class, driver, urgent };
        let unwanted = |present: &Floating| match desired.and_then(|desired| desired.floating_ip) {
            Some(wanted) => floating(wanted).is_none_or(|wanted| wanted.named != present.named),
            None => port.state != State::Held,
        };
        let is_passing = |group| around.passing_groups.contains(group);
        Some(match (port.state, port.floating) {
            (State::Deleting, _) if !port.binding.carrier.is_empty() => Job::Disconnect { ids: vec![id()] },
            (State::Deleting, _) => Job::Delete { id: id() },
            (state, _) if state != State::Held && is_paired(port) => Job::Disconnect { ids: vec![id()] },
            (State::Changing, _) => {
                let reserved = self.reserved.get(&port.id);
                let idle = best_class(pools, port).filter(|_| port.keep.is_none());
                let bare = Class { groups: Vec::new(), qos_policy: String::new(), ..class() };
                let driver = self.driver.filter(|_| port.keep.is_some()).unwrap_or(driver);
                repair(reserved.or(idle).cloned().unwrap_or(bare), driver, reserved.is_some())
            }
            (State::Held, _) if new_class.is_some() => repair(class(), driver, true),
            // A retired group waits for this port, and its rules may name the port's address, which keeps it cooling.
            (State::Cooling, _)
                if around.referred.contains(&port.id) && port.groups.iter().any(is_passing) =>
            {
                repair(Class { groups: Vec::new(), ..class() }, driver, false)
            }
            (_, Some(floating)) if unwanted(&floating) => Job::Detach { id: id(), floating },
            (State::Held | State::Idle, _) if self.state.damaged.contains(&port.id) && may_be_marked => {
                repair(class(), driver, false)
            }
            (State::Held, _) if port.binding.kind == Kind::Macvlan && !port.active => {
                Job::Connect { id: id() }
            }
            _ if stuck => Job::Connect { id: id() },
            (State::Held, Some(ip)) if ip.attached.is_none() && desired?.may_float() => {
                Job::Attach { id: id(), project: port.project.clone(), floating: ip }
            }
            (State::Held | State::Idle, _) if self.state.untagged.contains_key(&port.id) && may_be_marked => {
                repair(class(), driver, false)
            }
            (State::Held | State::Idle, _) if port.name != name => Job::Rename { id: id(), name },
            _ => return None,
        })
    }
}
