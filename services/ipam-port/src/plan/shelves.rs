//! The part of a plan that keeps stock to what is wanted and granted.

use std::collections::BTreeMap;

use kuryr_proto::Node;
use kuryr_records::ledger::{Port, State};

use super::{Input, Planner, enter};
use crate::{
    class::Class,
    stock::{Market, Shelf},
};

pub type Shelves = BTreeMap<Class, Shelf>;

/// The class in which a port that is being changed is of most use.
pub fn best_class<'a>(shelves: &'a Shelves, port: &Port) -> Option<&'a Class> {
    let fitting = shelves.iter().filter(|(class, shelf)| shelf.is_wanted() && class.can_take(port));
    fitting
        .min_by_key(|(class, shelf)| (shelf.wish() <= shelf.spare(), !class.has(port)))
        .map(|(class, _)| class)
}

impl Planner<'_> {
    pub(super) fn tend_shelves(&mut self) -> Shelves {
        let Input { view, policy, around, confirmed, forecasts, now, .. } = *self.input;
        let gone = Node { cordoned: true, ..Node::default() };
        // A node that is missing from the view, yet not known to be gone, keeps what it has.
        let Some(node) = view.node.as_ref().or(confirmed.node_gone.then_some(&gone)) else {
            return Shelves::new();
        };
        let market = Market {
            limits: &policy.limits,
            drivers: &policy.drivers,
            common: policy.common.as_ref(),
            open: &around.open,
            forecasts,
            now,
        };
        let mut ports = std::mem::take(&mut self.plan.ledger.ports);
        let shelves = market.shelves(node, view, &ports, &around.awaited());
        for port in ports.iter_mut().filter(|port| !self.earmarks.contains_key(&port.id)) {
            // A port that no pod has must not keep a user from deleting a group, or us a policy.
            let pins = !port.qos_policy.is_empty()
                || port.groups.iter().any(|id| around.passing_groups.contains(id));
            let wanted = shelves.iter().any(|(class, shelf)| shelf.is_wanted() && class.has(port));
            let kept =
                port.state == State::Kept && port.keep.as_ref().is_some_and(|keep| keep.moving_to.is_empty());
            if pins && (kept || (port.state == State::Idle && !wanted)) {
                enter(port, State::Changing, now);
            }
        }
        for port in ports.iter_mut().filter(|port| self.is_loose(port)) {
            let aimless = port.state == State::Changing && best_class(&shelves, port).is_none();
            if !market.can_stock(node, port) || around.coveted.contains(&port.id) || aimless {
                enter(port, State::Deleting, now);
            }
        }
        for (class, shelf) in &shelves {
            self.trim(class, shelf, &mut ports);
        }
        let shelves = market.shelves(node, view, &ports, &around.awaited());
        for (class, shelf) in &shelves {
            self.regroup_for(class, shelf, &shelves, &mut ports);
        }
        self.plan.ledger.ports = ports;
        shelves
    }

    /// Whether nothing has a claim on the port.
    fn is_loose(&self, port: &Port) -> bool {
        matches!(port.state, State::Idle | State::Changing)
            && port.keep.is_none()
            && !self.earmarks.contains_key(&port.id)
    }

    fn trim(&mut self, class: &Class, Shelf { demand, ports: positions }: &Shelf, ports: &mut [Port]) {
        let Input { policy, grants, now, .. } = *self.input;
        let grant = grants.get(class).copied().unwrap_or_default();
        let limit =
            if grant.granted < grant.wish { demand.ceiling.min(grant.granted) } else { demand.ceiling };
        let mut stock: Vec<_> = positions.iter().copied().filter(|at| self.is_loose(&ports[*at])).collect();
        stock.sort_by_key(|at| std::cmp::Reverse((ports[*at].state == State::Idle, ports[*at].since)));
        for (kept, at) in (0..).zip(stock) {
            if kept >= limit || (kept >= demand.resting && self.due(ports[at].since + policy.limits.expiry)) {
                enter(&mut ports[at], State::Deleting, now);
            }
        }
    }

    /// An update of a port that nobody wants costs less than its delete and a create.
    fn regroup_for(&mut self, class: &Class, shelf: &Shelf, shelves: &Shelves, ports: &mut [Port]) {
        let granted = self.input.grants.get(class).map_or(0, |grant| grant.granted);
        let short = shelf.wish().min(granted).saturating_sub(shelf.spare());
        if short == 0 || ports.iter().any(|port| port.state == State::Changing && class.can_take(port)) {
            return;
        }
        let unwanted = shelves.values().filter(|other| !other.is_wanted()).flat_map(|other| &other.ports);
        let usable = unwanted.filter(|at| self.is_loose(&ports[**at]) && class.can_take(&ports[**at]));
        for at in usable.take(short as usize).copied().collect::<Vec<_>>() {
            enter(&mut ports[at], State::Changing, self.input.now);
        }
    }
}
