//! When a freed port has been forgotten everywhere, and may have another pod.

use std::time::Duration;

use jiff::Timestamp;
use kuryr_records::ledger::{Port, State};

use super::{COOLING, Input, Planner, enter, is_paired};
use crate::node::state::{Finding, Job};

/// How long an EndpointSlice can keep a port, in case its controller is stuck or the slice is forged.
const DELISTING: Duration = Duration::from_secs(30);

impl Planner<'_> {
    pub(super) fn end_cooling(&mut self) {
        self.note_delistings();
        let Input { around, now, .. } = *self.input;
        let (mut ports, mut uninspected) = (std::mem::take(&mut self.plan.ledger.ports), Vec::new());
        for port in ports.iter_mut().filter(|port| port.state == State::Cooling) {
            let forgotten =
                !around.referred.contains(&port.id) && port.floating.is_none() && !is_paired(port);
            // The agent would unplug a pod whose port it saw idle.
            let may_be_in_use = port.recovered && self.reserved.contains_key(&port.id);
            let is_ready = forgotten && !may_be_in_use && !self.state.is_busy(&port.id);
            if is_ready && self.due(self.rests_since(port) + COOLING) {
                if !self.state.is_audited {
                    self.state.want_first_audit();
                    continue;
                }
                let next = match port.keep {
                    Some(_) => State::Kept,
                    // Its maker died before attaching it, and it was spared in case a pod had it.
                    None if port.binding.kind.is_nested() && port.binding.carrier.is_empty() => {
                        State::Deleting
                    }
                    None => match self.verdict(port) {
                        None => {
                            uninspected.push(port.id.clone());
                            continue;
                        }
                        Some(false) => State::Deleting,
                        Some(true) if self.state.damaged.contains(&port.id) => State::Changing,
                        Some(true) => State::Idle,
                    },
                };
                enter(port, next, now);
            }
        }
        self.plan.ledger.ports = ports;
        let pause = uninspected
            .iter()
            .filter_map(|id| self.state.failed_jobs.get(id))
            .map(|it| it.pause.until())
            .max();
        let is_inspecting = self.state.updates.iter().any(|job| matches!(job, Job::Inspect { .. }));
        if !uninspected.is_empty() && !is_inspecting && pause.is_none_or(|until| self.due(until)) {
            self.plan.jobs.push(Job::Inspect { ids: uninspected });
        }
    }

    /// Whether it is as we made it. Only an answer that has just come counts.
    fn verdict(&self, port: &Port) -> Option<bool> {
        self.state.findings.iter().find_map(|finding| match finding {
            Finding::Inspected { id, since, is_clean } if *id == port.id && *since == port.since => {
                Some(*is_clean)
            }
            _ => None,
        })
    }

    fn note_delistings(&mut self) {
        let (&Input { around, now, .. }, ledger) = (self.input, &self.plan.ledger);
        self.state.delisted.retain(|id, since| {
            since.get_or_insert(now);
            ledger.port(id).is_some_and(|port| port.state == State::Cooling)
        });
        self.state.delisted.extend(around.listed.iter().map(|id| (id.clone(), None)));
    }

    /// Nodes follow the slices, so their time to forget a backend starts when the last slice has dropped it.
    fn rests_since(&self, port: &Port) -> Timestamp {
        match self.state.delisted.get(&port.id) {
            None => port.since,
            Some(since) => since.unwrap_or(Timestamp::MAX).clamp(port.since, port.since + DELISTING),
        }
    }
}
