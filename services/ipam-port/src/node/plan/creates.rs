//! The part of a plan that says which ports are made now.

use std::{collections::BTreeMap, sync::Arc};

use kuryr_proto::Pod;
use kuryr_records::ledger::{Port, State};

use super::{
    Input, Planner,
    calls::COURTESY,
    serve::{Need, chosen},
};
use crate::{
    desired::Reason,
    model::{
        class::{Class, PortRequest},
        port::{Cause, Failure},
    },
    node::state::Job,
    pool::sizes::{Pool, Pools},
};

/// Creates under way for one node's waiting pods.
pub const PARALLEL_CREATES: usize = 4;

impl Planner<'_> {
    fn problem(&self, request: &PortRequest) -> Option<&Failure> {
        self.state.create_queues.get(request)?.problem.as_ref()
    }

    fn unused(&self, request: &PortRequest) -> u64 {
        let known = request.class.subnets.iter().filter_map(|id| self.input.around.unused.get(id));
        if self.problem(request).is_some() { 0 } else { known.min().copied().unwrap_or(u64::MAX) }
    }

    pub(super) fn has_room(&self, request: &PortRequest) -> bool {
        self.unused(request) > 0
    }

    /// Whether a create is likely to serve the pod.
    pub(super) fn is_hopeful(&self, need: &Need) -> bool {
        need.requests.iter().any(|request| self.problem(request).is_none())
    }

    /// A refill under way is not counted: a pod's own create ends long before it.
    pub(super) fn create_for(&mut self, needs: &[Need]) {
        let mut assigned = BTreeMap::<&PortRequest, Vec<&Pod>>::new();
        for Need { pod, requests, may_grow } in needs {
            let queue = |request: &PortRequest| self.state.create_queues.get(request);
            let has_place = |request: &&PortRequest| {
                let coming = queue(request).map_or(0, |queue| queue.creating.iter().sum::<u32>());
                (assigned.get(request).map_or(0, Vec::len) as u64) < self.unused(request).max(coming.into())
            };
            // The count may be out of date, so where nothing else is in sight, Neutron is asked all the same.
            let soonest = || requests.iter().min_by_key(|it| queue(it).map(|it| it.create_pause.until()));
            let counted_out = *may_grow && requests.iter().all(|request| self.problem(request).is_none());
            let best = requests.iter().find(has_place).or_else(|| soonest().filter(|_| !counted_out));
            if let Some(request) = best {
                assigned.entry(request).or_default().push(pod);
            }
        }
        let mut assigned = Vec::from_iter(assigned);
        assigned.sort_by_key(|(request, pods)| (self.problem(request).is_some(), pods[0].created));
        let mut free = PARALLEL_CREATES.saturating_sub(self.state.creates());
        for (at, (request, pods)) in assigned.iter().enumerate() {
            // One namespace's burst leaves a call to each of the others.
            let share = free.saturating_sub(assigned.len() - at - 1).max(free.min(1));
            free -= self.create_from_queue(request, pods, share);
        }
    }

    /// Returns how many of the `calls` it has used.
    fn create_from_queue(&mut self, request: &PortRequest, pods: &[&Pod], calls: usize) -> usize {
        let (settings, queue) = (self.input.settings, self.state.create_queue(request).clone());
        // A bulk create is all or nothing, so after a refusal find out with one port whether any fit.
        let singly = queue.create_pause.follows_failure() || request.is_particular();
        let calls = if singly { calls.min(1).saturating_sub(queue.creating.len()) } else { calls };
        let mut unserved = pods.get(queue.creating.iter().sum::<u32>() as usize..).unwrap_or_default();
        for used in 0..calls {
            let Some(pod) = unserved.first().filter(|_| self.due(queue.create_pause.until())) else {
                return used;
            };
            // Neutron makes the ports of one call in turn, so the free calls share them.
            let part = unserved.len().div_ceil(calls - used).min(settings.limits.batch as usize);
            let count = if singly { 1 } else { part };
            let name = settings.port_name((count == 1).then_some((&pod.namespace, &pod.name)));
            let job = Job::Create { request: request.clone(), count: count as u32, urgent: true, name };
            self.plan.jobs.push(job);
            unserved = &unserved[count..];
        }
        calls
    }

    /// The one refill that is due, for the emptiest pool that can have one.
    pub(super) fn refill(&mut self, needs: &[Need], pools: &Pools, calm: bool) -> Option<Job> {
        let mut due = Vec::new();
        for (class, pool) in pools {
            let awaited =
                |need: &Need| self.is_hopeful(need) || need.requests.iter().any(|it| it.class == **class);
            let count = self.refill_size(class, pool, calm, needs.iter().any(awaited));
            due.extend((count > 0).then_some((pool.spare(), class, count)));
        }
        let (_, class, count) = due.into_iter().min()?;
        let name = self.input.settings.port_name(None);
        Some(Job::Create { request: Class::clone(class).into(), count, urgent: false, name })
    }

    fn refill_size(&mut self, class: &Arc<Class>, pool: &Pool, calm: bool, pods_wait: bool) -> u32 {
        let Input { settings, grants, forecasts, now, .. } = *self.input;
        let (spare, desired_size) = (pool.spare(), pool.desired_size());
        // The courtesy counts from when the last pod got its port.
        if desired_size <= spare || pods_wait {
            // Most pools end here in every plan, so no request is built to look the queue up by.
            let queues = self.state.create_queues.iter_mut();
            queues.filter(|(it, _)| it.class == **class).for_each(|(_, queue)| queue.low_since = None);
            return 0;
        }
        let request = PortRequest::from(Class::clone(class));
        let queue = self.state.create_queue(&request);
        let (low_since, pause) = (*queue.low_since.get_or_insert(now), queue.refill_pause);
        // A grant that answers an older desired size is about to be replaced.
        let grant = grants.get(class).filter(|grant| grant.may_grow && grant.desired_size == desired_size);
        let Some(grant) = grant else { return 0 };
        let failed = |port: &Port| self.state.failed_jobs.contains_key(&port.id);
        let mut changing = self.plan.ledger.ports.iter().filter(|port| port.state == State::Changing);
        let regrouping = changing.any(|port| class.can_take(port) && !failed(port));
        let free = self.state.creates() == 0 && !self.state.refilling && !regrouping;
        let calm = calm && forecasts.get(class).is_none_or(|forecast| !forecast.unsettled);
        let burst_ahead = forecasts.get(class).is_some_and(|forecast| forecast.expected > spare);
        if !(free && (calm || burst_ahead || self.due(low_since + COURTESY)) && self.due(pause.until())) {
            return 0;
        }
        let batch = if pause.follows_failure() { 1 } else { settings.limits.batch };
        grant.granted.saturating_sub(spare).min(batch)
    }

    /// Tells each pod why it has no port, and forgets the queues that nothing needs.
    pub(super) fn review_create_queues(&mut self, needs: &[Need], pools: &Pools) {
        self.state.create_queues.retain(|request, queue| {
            let pooled = pools.get(&request.class).is_some_and(Pool::is_wanted) && !request.is_particular();
            pooled || !queue.creating.is_empty() || needs.iter().any(|need| need.requests.contains(request))
        });
        for need in needs {
            let Some(request) = need.requests.last() else { continue };
            let own = self.problem(request).filter(|_| !self.is_hopeful(need));
            let Some(failure) = self.state.audit_problem.as_ref().or(own) else { continue };
            let (reason, why) = match failure.cause {
                Cause::Quota => {
                    let project = &request.class.project;
                    ("PortQuotaExceeded", format!("the port quota of project {project} is used up: "))
                }
                Cause::SubnetFull if need.may_grow => continue,
                Cause::SubnetFull => {
                    let subnets = need.requests.iter().flat_map(|it| it.class.subnets.iter().cloned());
                    let subnets = subnets.collect::<Vec<_>>().join(", ");
                    ("SubnetExhausted", format!("subnet {subnets} has no free address: "))
                }
                Cause::AddressTaken => {
                    (Reason::Address.event(), format!("{} is taken by another port: ", chosen(request)))
                }
                Cause::Unbound | Cause::Other => ("PortCreateFailed", String::new()),
            };
            self.plan.troubles.push((need.pod.clone(), reason, why + &failure.message));
        }
    }
}
