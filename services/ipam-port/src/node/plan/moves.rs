//! The part of a plan that looks after kept ports. One passes between two ledgers in three writes: the sender
//! gives it up, the receiver copies it, and the sender forgets it. Only then does the receiver use it, so the
//! port is always in a ledger, and never of use to two.

use kuryr_records::ledger::State;

use super::{Input, Planner, enter};
use crate::node::state::Audit;

impl Planner<'_> {
    pub(super) fn move_kept_ports(&mut self) {
        let Input { around, confirmed, now, .. } = *self.input;
        let (ports, state) = (&mut self.plan.ledger.ports, &*self.state);
        // An audit that began before would find the port again, and take it for a stray.
        if state.audit != Audit::Running {
            ports.retain(|port| {
                port.keep.as_ref().is_none_or(|keep| keep.moving_to.is_empty())
                    || !around.shared.contains(&port.id)
            });
        }
        for port in ports.iter_mut().filter(|port| matches!(port.state, State::Kept | State::Changing)) {
            let at_rest = !state.is_busy(&port.id) && !around.shared.contains(&port.id);
            let Some(keep) = port.keep.as_ref().filter(|keep| at_rest && keep.moving_to.is_empty()) else {
                continue;
            };
            if confirmed.scaled_away.contains(&keep.pod()) {
                port.keep = None;
                enter(port, State::Deleting, now);
            } else if let Some(node) = around.departures.get(&port.id) {
                port.keep.iter_mut().for_each(|keep| keep.moving_to.clone_from(node));
                enter(port, State::Kept, now);
            }
        }
        for (port, _) in &around.arrivals {
            if ports.iter().all(|listed| listed.id != port.id) {
                let mut port = port.clone();
                port.keep.iter_mut().for_each(|keep| keep.moving_to.clear());
                // Neutron still has it bound to the sender.
                enter(&mut port, State::Changing, now);
                ports.push(port);
            }
        }
    }
}
