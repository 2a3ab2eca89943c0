//! When a freed port has been forgotten everywhere, and may have another pod.

use std::time::Duration;

use jiff::Timestamp;
use kuryr_records::ledger::{Port, State};

use super::{COOLING, Input, Planner, enter, is_paired};

/// How long an EndpointSlice can keep a port, in case its controller is stuck or the slice is forged.
const DELISTING: Duration = Duration::from_secs(30);

impl Planner<'_> {
    pub(super) fn end_cooling(&mut self) {
        self.note_delistings();
        let Input { around, now, .. } = *self.input;
        let mut ports = std::mem::take(&mut self.plan.ledger.ports);
        for port in ports.iter_mut().filter(|port| port.state == State::Cooling) {
            let forgotten =
                !around.referred.contains(&port.id) && port.floating.is_none() && !is_paired(port);
            if forgotten && !self.state.is_busy(&port.id) && self.due(self.rests_since(port) + COOLING) {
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
                    None if self.state.damaged.contains(&port.id) => State::Changing,
                    None => State::Idle,
                };
                enter(port, next, now);
            }
        }
        self.plan.ledger.ports = ports;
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
