//! The part of a plan that hands ports to pods.

use kuryr_proto::{Pod, pod::Life};
use kuryr_records::ledger::{Address, Port, State};

use super::{Input, Planner, Served, enter, hold};
use crate::{
    class::{Class, Order},
    wants::{Interface, Reason},
};

/// An interface for which a port must be made.
pub struct Need<'a> {
    pub pod: &'a Pod,
    /// Any one will do; the first is best.
    pub orders: Vec<Order>,
    pub may_grow: bool,
}

enum Search {
    /// At this position in the ledger, and to be of this class.
    Found(usize, Class),
    /// The one port that would do is not free yet.
    Later,
    Nothing,
}

impl<'a> Planner<'a> {
    /// A pod gets all its ports in one write or none, so the agent never sees a part of them.
    pub(super) fn serve(&mut self) -> Vec<Need<'a>> {
        let Input { view, now, .. } = *self.input;
        let cooling = self.plan.ledger.ports.iter().filter(|port| port.state == State::Cooling);
        if cooling.map(|port| port.since).max().is_some_and(|recovered| !self.due(recovered)) {
            return Vec::new();
        }
        let mut waiting = view.portless(&self.plan.ledger.ports);
        let stranger = |pod: &Pod| self.strangers.iter().any(|(other, _)| other.uid == pod.uid);
        waiting.retain(|pod| pod.life() == Life::Live && view.node.is_some() && !stranger(pod));
        self.work.kept_waiting.retain(|uid, _| waiting.iter().any(|pod| pod.uid == *uid));
        self.drop_unwanted_keeps(&waiting);
        waiting.retain(|pod| self.work.cleared.contains(&pod.uid));
        let mut waiting: Vec<_> =
            waiting.into_iter().map(|pod| (pod, view.wants_of(pod).and_then(|it| it.orders()))).collect();
        // Those that can use only one port choose before those that can use any.
        let is_particular = |(_, orders): &(_, Vec<Order>)| orders.iter().any(Order::is_particular);
        waiting
            .iter_mut()
            .flat_map(|(_, all)| all)
            .for_each(|all| all.sort_by_key(|each| !is_particular(each)));
        waiting.sort_by_key(|(pod, all)| (!all.iter().flatten().any(is_particular), pod.created));

        let mut needs = Vec::new();
        for (pod, interfaces) in waiting {
            let (mut found, mut complete) = (Vec::new(), interfaces.is_some());
            for (interface, orders) in interfaces.into_iter().flatten() {
                match self.search(pod, interface, &orders) {
                    Search::Found(at, class) => {
                        let right_driver =
                            orders.iter().all(|it| self.has_driver_of(it, &self.plan.ledger.ports[at]));
                        complete &= self.prepare(at, class, right_driver);
                        found.push((at, interface));
                        continue;
                    }
                    Search::Later => {}
                    Search::Nothing => needs.push(Need { pod, orders, may_grow: interface.may_grow }),
                }
                complete = false;
            }
            if !complete {
                self.work.kept_waiting.entry(pod.uid.clone()).or_insert(now);
                continue;
            }
            let stocked = |at: usize| view.ports().iter().any(|old| old.id == self.plan.ledger.ports[at].id);
            let since = self.work.kept_waiting.get(&pod.uid).copied();
            let warm = found.iter().all(|(at, _)| stocked(*at)) && since.is_none();
            for (at, interface) in found {
                hold(&mut self.plan.ledger.ports[at], pod, interface, now);
            }
            self.plan.served.push(Served { pod: pod.clone(), warm, since: since.unwrap_or(now) });
        }
        needs
    }

    /// A kept port whose pod is here and has no use for it.
    fn drop_unwanted_keeps(&mut self, waiting: &[&Pod]) {
        let Input { view, around, now, .. } = *self.input;
        for port in self.plan.ledger.ports.iter_mut().filter(|port| port.state == State::Kept) {
            let Some(keep) = port.keep.as_ref().filter(|keep| keep.moving_to.is_empty()) else { continue };
            let Some(pod): Option<&Pod> =
                view.pods.get(&keep.pod()).map(AsRef::as_ref).filter(|pod| pod.life() == Life::Live)
            else {
                continue;
            };
            let Some(wants) = view.wants_of(pod).filter(|wants| wants.is_complete()) else { continue };
            let usable = wants.interfaces.iter().flatten().take(1).all(|main| main.can_use(port));
            let has_other = !waiting.contains(&pod) && !view.held_by(pod).is_empty();
            if (wants.keep == Some(None) || !usable || has_other) && !around.shared.contains(&port.id) {
                // Idle, since the pod may have named its address.
                (port.keep, port.bespoke) = (None, true);
                enter(port, State::Idle, now);
            }
        }
    }

    fn search(&mut self, pod: &Pod, interface: &Interface, orders: &[Order]) -> Search {
        let (&Input { view, around, .. }, ports) = (self.input, &self.plan.ledger.ports);
        let Some(first) = orders.first() else { return Search::Later };
        let sticky = view.wants_of(pod).is_some_and(|wants| matches!(wants.keep, Some(Some(_))));
        if sticky && interface.name.is_empty() {
            let key = pod.object_name();
            if around.kept_elsewhere.contains(&key) {
                return Search::Later;
            }
            let own = ports.iter().enumerate().find_map(|(at, port)| {
                port.keep.as_ref().filter(|keep| keep.pod() == key).map(|keep| (at, port, keep))
            });
            if let Some((at, port, keep)) = own {
                let Class { groups, qos_policy, .. } = first.class.clone();
                return match port.state != State::Held && keep.moving_to.is_empty() && interface.can_use(port)
                {
                    true => Search::Found(at, Class { groups, qos_policy, ..Class::of(port) }),
                    false => Search::Later,
                };
            }
        }
        if first.is_particular() {
            return self.search_particular(pod, interface, first);
        }
        let free = |port: &Port| {
            let spoken_for = self.earmarks.contains_key(&port.id) || around.coveted.contains(&port.id);
            port.state == State::Idle && !port.bespoke && !spoken_for && self.has_driver_of(first, port)
        };
        let best = |Order { class, .. }: &Order| {
            let fitting = ports.iter().enumerate().filter(|(_, port)| free(port) && class.has(port));
            // The longest idle is the surest to be wired, and its address the surest to be forgotten.
            let (at, _) = fitting.min_by_key(|(_, port)| (!port.active, port.since))?;
            Some(Search::Found(at, class.clone()))
        };
        // Stock in a later network is no reason to pass over one that has room.
        let roomy = orders.iter().position(|order| self.has_room(order)).unwrap_or(orders.len());
        orders.iter().take(roomy + 1).find_map(best).unwrap_or(Search::Nothing)
    }

    fn search_particular(&mut self, pod: &Pod, interface: &Interface, order: &Order) -> Search {
        let Input { around, now, .. } = *self.input;
        let clashes = |port: &Port| {
            let same_mac = order.mac.as_ref() == Some(&port.mac) && order.class.can_take(port);
            same_mac || port.addresses.iter().any(|address| order.addresses.contains(address))
        };
        let here = self.plan.ledger.ports.iter().position(clashes);
        let state = match here {
            Some(at) => {
                let right_driver = self.has_driver_of(order, &self.plan.ledger.ports[at]);
                let port = &mut self.plan.ledger.ports[at];
                let free = matches!(port.state, State::Idle | State::Changing | State::Cooling)
                    && port.keep.is_none();
                match (free && !self.earmarks.contains_key(&port.id), port.state) {
                    (true, _) if right_driver && interface.can_use(port) && order.class.can_take(port) => {
                        return Search::Found(at, order.class.clone());
                    }
                    (true, State::Idle) => enter(port, State::Deleting, now),
                    _ => {}
                }
                Some(port.state)
            }
            None => order.addresses.iter().find_map(|address| around.elsewhere.get(address).copied()),
        };
        if matches!(state, Some(State::Held | State::Kept)) {
            let message =
                format!("{} is taken by another pod; this one starts when it is free", chosen(order));
            self.plan.troubles.push((pod.clone(), Reason::Address.event(), message));
        }
        if state.is_some() { Search::Later } else { Search::Nothing }
    }

    /// Sets the port aside, and says whether it can be used as it is.
    fn prepare(&mut self, at: usize, class: Class, right_driver: bool) -> bool {
        let port = &mut self.plan.ledger.ports[at];
        let damaged = port.state == State::Kept && self.work.damaged.contains(&port.id);
        if matches!(port.state, State::Idle | State::Kept) && (!class.has(port) || damaged || !right_driver) {
            enter(port, State::Changing, self.input.now);
        }
        self.earmarks.insert(port.id.clone(), class);
        matches!(port.state, State::Idle | State::Kept)
    }
}

/// The addresses and the MAC that an order names.
pub fn chosen(order: &Order) -> String {
    let addresses = order.addresses.iter().map(|Address { ip, .. }| ip.to_string());
    addresses.chain(order.mac.clone()).collect::<Vec<_>>().join(" or ")
}
