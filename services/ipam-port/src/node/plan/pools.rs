//! The part of a plan that keeps the pools to what is wanted and granted.

use std::sync::Arc;

use kuryr_proto::Node;
use kuryr_records::ledger::{Port, State};

use super::{Input, Planner, enter};
use crate::{
    model::class::Class,
    pool::sizes::{Pool, Pools, Sizing},
};

/// The class in which a port that is being changed is of most use.
pub fn best_class<'a>(pools: &'a Pools, port: &Port) -> Option<&'a Class> {
    let fitting = pools.iter().filter(|(class, pool)| pool.is_wanted() && class.can_take(port));
    fitting
        .min_by_key(|(class, pool)| (pool.desired_size() <= pool.spare(), !class.has(port)))
        .map(|(class, _)| &**class)
}

impl Planner<'_> {
    pub(super) fn size_pools(&mut self) -> Pools {
        let Input { entry, settings, around, confirmed, forecasts, now, .. } = *self.input;
        let gone = Node { cordoned: true, ..Node::default() };
        // A node that is missing from the index, yet not known to be gone, keeps what it has.
        let Some(node) = entry.node.as_ref().or(confirmed.node_gone.then_some(&gone)) else {
            return Pools::new();
        };
        let sizing = Sizing { settings, open: &around.open, forecasts, now };
        let mut ports = std::mem::take(&mut self.plan.ledger.ports);
        let (pools, before) = (sizing.pools(node, entry, &ports, &around.awaited()), ports.clone());
        for port in
            ports.iter_mut().filter(|it| it.state != State::Held && !self.reserved.contains_key(&it.id))
        {
            // A port that no pod has must not keep a user from deleting a group, or us a policy.
            let pins = !port.qos_policy.is_empty()
                || port.groups.iter().any(|id| around.passing_groups.contains(id));
            let wanted = pools.iter().any(|(class, pool)| pool.is_wanted() && class.has(port));
            let kept =
                port.state == State::Kept && port.keep.as_ref().is_some_and(|keep| keep.moving_to.is_empty());
            if pins && (kept || (port.state == State::Idle && !wanted)) {
                enter(port, State::Changing, now);
            }
        }
        for port in ports.iter_mut().filter(|port| self.is_loose(port)) {
            let aimless = port.state == State::Changing && best_class(&pools, port).is_none();
            if !sizing.can_pool(node, port) || around.coveted.contains(&port.id) || aimless {
                enter(port, State::Deleting, now);
            }
        }
        for (class, pool) in &pools {
            self.trim(class, pool, &mut ports);
        }
        let pools =
            if ports == before { pools } else { sizing.pools(node, entry, &ports, &around.awaited()) };
        for (class, pool) in &pools {
            self.regroup_for(class, pool, &pools, &mut ports);
        }
        self.plan.ledger.ports = ports;
        pools
    }

    /// Whether nothing has a claim on the port.
    fn is_loose(&self, port: &Port) -> bool {
        matches!(port.state, State::Idle | State::Changing)
            && port.keep.is_none()
            && !self.reserved.contains_key(&port.id)
    }

    fn trim(&mut self, class: &Arc<Class>, Pool { demand, ports: positions, .. }: &Pool, ports: &mut [Port]) {
        let Input { settings, grants, now, .. } = *self.input;
        let grant = grants.get(class).unwrap_or_default();
        let is_cut = grant.granted < grant.desired_size;
        let limit = if is_cut { demand.ceiling.min(grant.granted) } else { demand.ceiling };
        let mut idle: Vec<_> = positions.iter().copied().filter(|at| self.is_loose(&ports[*at])).collect();
        idle.sort_by_key(|at| std::cmp::Reverse((ports[*at].state == State::Idle, ports[*at].since)));
        for (kept, at) in (0..).zip(idle) {
            if kept >= limit || (kept >= demand.resting && self.due(ports[at].since + settings.limits.expiry))
            {
                enter(&mut ports[at], State::Deleting, now);
            }
        }
    }

    /// An update of a port that nobody wants costs less than its delete and a create.
    fn regroup_for(&mut self, class: &Arc<Class>, pool: &Pool, pools: &Pools, ports: &mut [Port]) {
        let granted = self.input.grants.get(class).map_or(0, |grant| grant.granted);
        let short = pool.desired_size().min(granted).saturating_sub(pool.spare());
        if short == 0 || ports.iter().any(|port| port.state == State::Changing && class.can_take(port)) {
            return;
        }
        let unwanted = pools.values().filter(|other| !other.is_wanted()).flat_map(|other| &other.ports);
        let usable = unwanted.filter(|at| self.is_loose(&ports[**at]) && class.can_take(&ports[**at]));
        for at in usable.take(short as usize).copied().collect::<Vec<_>>() {
            enter(&mut ports[at], State::Changing, self.input.now);
        }
    }
}
