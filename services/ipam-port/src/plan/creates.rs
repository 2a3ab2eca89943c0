//! The part of a plan that says which ports are made now.

use std::collections::BTreeMap;

use kuryr_proto::Pod;
use kuryr_records::ledger::State;

use super::{
    Input, Planner,
    calls::COURTESY,
    serve::{Need, chosen},
    shelves::Shelves,
};
use crate::{
    class::{Class, Order},
    stock::Shelf,
    wants::Reason,
    work::{Cause, Failure, Job},
};

/// Creates under way for one node's waiting pods.
pub const PARALLEL_CREATES: usize = 4;

impl Planner<'_> {
    fn problem(&self, order: &Order) -> Option<&Failure> {
        self.work.lines.get(order)?.problem.as_ref()
    }

    fn unused(&self, order: &Order) -> u64 {
        let known = order.class.subnets.iter().filter_map(|id| self.input.around.unused.get(id));
        if self.problem(order).is_some() { 0 } else { known.min().copied().unwrap_or(u64::MAX) }
    }

    pub(super) fn has_room(&self, order: &Order) -> bool {
        self.unused(order) > 0
    }

    /// Whether a create is likely to serve the pod.
    pub(super) fn is_hopeful(&self, need: &Need) -> bool {
        need.orders.iter().any(|order| self.problem(order).is_none())
    }

    /// A refill under way is not counted: a pod's own create ends long before it.
    pub(super) fn create_for(&mut self, needs: &[Need]) {
        let mut assigned = BTreeMap::<&Order, Vec<&Pod>>::new();
        for Need { pod, orders, may_grow } in needs {
            let line = |order: &Order| self.work.lines.get(order);
            let has_place = |order: &&Order| {
                let coming = line(order).map_or(0, |line| line.creating.iter().sum::<u32>());
                (assigned.get(order).map_or(0, Vec::len) as u64) < self.unused(order).max(coming.into())
            };
            // The count may be out of date, so where nothing else is in sight, Neutron is asked all the same.
            let soonest =
                || orders.iter().min_by_key(|order| line(order).map(|line| line.create_pause.until()));
            let counted_out = *may_grow && orders.iter().all(|order| self.problem(order).is_none());
            if let Some(order) = orders.iter().find(has_place).or_else(|| soonest().filter(|_| !counted_out))
            {
                assigned.entry(order).or_default().push(pod);
            }
        }
        let mut assigned = Vec::from_iter(assigned);
        assigned.sort_by_key(|(order, pods)| (self.problem(order).is_some(), pods[0].created));
        let mut free = PARALLEL_CREATES.saturating_sub(self.work.creates());
        for (at, (order, pods)) in assigned.iter().enumerate() {
            // One namespace's burst leaves a call to each of the others.
            let share = free.saturating_sub(assigned.len() - at - 1).max(free.min(1));
            free -= self.create_in_line(order, pods, share);
        }
    }

    /// Returns how many of the `calls` it has used.
    fn create_in_line(&mut self, order: &Order, pods: &[&Pod], calls: usize) -> usize {
        let (policy, line) = (self.input.policy, self.work.line(order).clone());
        // A bulk create is all or nothing, so after a refusal find out with one port whether any fit.
        let singly = line.create_pause.follows_failure() || order.is_particular();
        let calls = if singly { calls.min(1).saturating_sub(line.creating.len()) } else { calls };
        let mut unserved = pods.get(line.creating.iter().sum::<u32>() as usize..).unwrap_or_default();
        for used in 0..calls {
            let Some(pod) = unserved.first().filter(|_| self.due(line.create_pause.until())) else {
                return used;
            };
            // Neutron makes the ports of one call in turn, so the free calls share them.
            let part = unserved.len().div_ceil(calls - used).min(policy.limits.batch as usize);
            let count = if singly { 1 } else { part };
            let name = policy.port_name((count == 1).then(|| pod.object_name()));
            self.plan.jobs.push(Job::Create {
                order: order.clone(),
                count: count as u32,
                urgent: true,
                name,
            });
            unserved = &unserved[count..];
        }
        calls
    }

    /// The one refill that is due, for the emptiest shelf that can have one.
    pub(super) fn refill(&mut self, needs: &[Need], shelves: &Shelves, calm: bool) -> Option<Job> {
        let mut due = Vec::new();
        for (class, shelf) in shelves {
            let awaited =
                |need: &Need| self.is_hopeful(need) || need.orders.iter().any(|it| it.class == *class);
            let count = self.refill_size(class, shelf, calm, needs.iter().any(awaited));
            due.extend((count > 0).then_some((shelf.spare(), class, count)));
        }
        let (_, class, count) = due.into_iter().min()?;
        Some(Job::Create {
            order: class.clone().into(),
            count,
            urgent: false,
            name: self.input.policy.port_name(None),
        })
    }

    fn refill_size(&mut self, class: &Class, shelf: &Shelf, calm: bool, pods_wait: bool) -> u32 {
        let Input { policy, grants, forecasts, now, .. } = *self.input;
        let (spare, wish, order) = (shelf.spare(), shelf.wish(), Order::from(class.clone()));
        // The courtesy counts from when the last pod got its port.
        if wish <= spare || pods_wait {
            self.work.lines.get_mut(&order).into_iter().for_each(|line| line.low_since = None);
            return 0;
        }
        let line = self.work.line(&order);
        let (low_since, pause) = (*line.low_since.get_or_insert(now), line.refill_pause);
        // A grant that answers an older wish is about to be replaced.
        let Some(grant) = grants.get(class).filter(|grant| grant.may_grow && grant.wish == wish) else {
            return 0;
        };
        let regrouping = self.plan.ledger.ports.iter().any(|port| {
            port.state == State::Changing
                && class.can_take(port)
                && !self.work.setbacks.contains_key(&port.id)
        });
        let free = self.work.creates() == 0 && !self.work.refilling && !regrouping;
        let calm = calm && forecasts.get(class).is_none_or(|forecast| !forecast.unsettled);
        let burst_ahead = forecasts.get(class).is_some_and(|forecast| forecast.expected > spare);
        if !(free && (calm || burst_ahead || self.due(low_since + COURTESY)) && self.due(pause.until())) {
            return 0;
        }
        grant.granted.saturating_sub(spare).min(if pause.follows_failure() { 1 } else { policy.limits.batch })
    }

    /// Tells each pod why it has no port, and forgets the lines that nothing needs.
    pub(super) fn review_lines(&mut self, needs: &[Need], shelves: &Shelves) {
        self.work.lines.retain(|order, line| {
            let stocked = shelves.get(&order.class).is_some_and(Shelf::is_wanted) && !order.is_particular();
            stocked || !line.creating.is_empty() || needs.iter().any(|need| need.orders.contains(order))
        });
        for need in needs {
            let own =
                need.orders.last().and_then(|order| self.problem(order)).filter(|_| !self.is_hopeful(need));
            let (Some(Failure { cause, message, .. }), Some(order)) =
                (self.work.audit_problem.as_ref().or(own), need.orders.last())
            else {
                continue;
            };
            let (reason, message) = match cause {
                Cause::Quota => {
                    let project = &order.class.project;
                    (
                        "PortQuotaExceeded",
                        format!("the port quota of project {project} is used up: {message}"),
                    )
                }
                Cause::SubnetFull if need.may_grow => continue,
                Cause::SubnetFull => {
                    let subnets = need.orders.iter().flat_map(|order| order.class.subnets.iter().cloned());
                    let subnets = subnets.collect::<Vec<_>>().join(", ");
                    ("SubnetExhausted", format!("subnet {subnets} has no free address: {message}"))
                }
                Cause::AddressTaken => (
                    Reason::Address.event(),
                    format!("{} is taken by another port: {message}", chosen(order)),
                ),
                Cause::Unbound | Cause::Other => ("PortCreateFailed", message.clone()),
            };
            self.plan.troubles.push((need.pod.clone(), reason, message));
        }
    }
}
