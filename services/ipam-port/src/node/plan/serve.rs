//! The part of a plan that hands ports to pods.

use std::time::Duration;

use kuryr_proto::{Pod, pod::Life};
use kuryr_records::ledger::{Address, Port, State};
use kuryr_runtime::k8s::events::{LONG_WAIT, WAITING};

use super::{Input, Planner, Served, admission::passes_for_outside, enter, hold, is_free};
use crate::{
    desired::{Interface, Reason},
    model::class::{Class, PortRequest},
    node::state::Recovery,
};

/// How long pods wait for the first audit by a replica that has not swept yet.
const CONFIRMATION: Duration = Duration::from_secs(2);

/// An interface for which a port must be made.
pub struct Need<'a> {
    pub pod: &'a Pod,
    /// Any one will do; the first is best.
    pub requests: Vec<PortRequest>,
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
        let Input { entry, around, now, .. } = *self.input;
        let cooling = self.plan.ledger.ports.iter().filter(|port| port.state == State::Cooling);
        let recovered = cooling.map(|port| port.since).max();
        if self.state.recovery != Recovery::None || recovered.is_some_and(|recovered| !self.due(recovered)) {
            return Vec::new();
        }
        let mut waiting = entry.portless(&self.plan.ledger.ports);
        let stranger = |pod: &Pod| self.strangers.iter().any(|(other, _)| other.uid == pod.uid);
        waiting.retain(|pod| pod.life() == Life::Live && entry.node.is_some() && !stranger(pod));
        self.state.kept_waiting.retain(|uid, _| waiting.iter().any(|pod| pod.uid == *uid));
        self.drop_unwanted_keeps(&waiting);
        waiting.retain(|pod| {
            self.state.cleared.contains_key(&pod.uid) && self.patient.iter().all(|it| it.uid != pod.uid)
        });
        waiting.retain(|pod| !self.awaits_own_groups(pod));
        if !waiting.is_empty() && self.awaits_confirmation() {
            return Vec::new();
        }
        let requests = |pod: &Pod| entry.desired_of(pod)?.requests();
        let mut waiting = Vec::from_iter(waiting.into_iter().map(|pod| (pod, requests(pod))));
        // Those that can use only one port choose before those that can use any.
        let is_particular =
            |(_, requests): &(_, Vec<PortRequest>)| requests.iter().any(PortRequest::is_particular);
        for all in waiting.iter_mut().flat_map(|(_, all)| all) {
            all.sort_by_key(|each| !is_particular(each));
        }
        waiting.sort_by_key(|(pod, all)| (!all.iter().flatten().any(is_particular), pod.created));

        let mut needs = Vec::new();
        for (pod, interfaces) in waiting {
            let (mut found, mut complete) = (Vec::new(), interfaces.is_some());
            for (interface, requests) in interfaces.into_iter().flatten() {
                match self.search(pod, interface, &requests) {
                    Search::Found(at, class) => {
                        let right_driver =
                            requests.iter().all(|it| self.has_driver_of(it, &self.plan.ledger.ports[at]));
                        complete &= self.prepare(at, class, right_driver);
                        found.push((at, interface));
                        continue;
                    }
                    Search::Later => {}
                    Search::Nothing => needs.push(Need { pod, requests, may_grow: interface.may_grow }),
                }
                complete = false;
            }
            if !complete {
                self.state.kept_waiting.entry(pod.uid.clone()).or_insert(now);
                continue;
            }
            let pooled = |at: usize| entry.ports().iter().any(|old| old.id == self.plan.ledger.ports[at].id);
            let since = self.state.kept_waiting.get(&pod.uid).copied();
            let warm = found.iter().all(|(at, _)| pooled(*at)) && since.is_none();
            for (at, interface) in found {
                let port = &mut self.plan.ledger.ports[at];
                hold(port, pod, interface, now);
                port.unadmitted = (interface.name.is_empty() && around.peers.contains(&pod.uid))
                    || passes_for_outside(around, port);
            }
            self.plan.served.push(Served { pod: pod.clone(), warm, since: since.unwrap_or(now) });
        }
        needs
    }

    /// Pods start without Neutron's word, but only if it does not come in time.
    fn awaits_confirmation(&mut self) -> bool {
        if self.state.is_confirmed || self.plan.ledger.ports.iter().all(|port| port.state == State::Held) {
            return false;
        }
        self.state.want_first_audit();
        let since = *self.state.unconfirmed_since.get_or_insert(self.input.now);
        !self.due(since + CONFIRMATION)
    }

    /// For those that have been told no other cause.
    pub(super) fn tell_long_waits(&mut self, needs: &[Need]) {
        for Need { pod, .. } in needs {
            let is_told = self.plan.troubles.iter().any(|(other, ..)| other.uid == pod.uid);
            if let Some(since) = self.state.kept_waiting.get(&pod.uid).copied()
                && !is_told
                && self.due(since + LONG_WAIT)
            {
                self.plan.troubles.push((
                    (*pod).clone(),
                    WAITING,
                    format!("the cloud has taken over {LONG_WAIT:?} for its port"),
                ));
            }
        }
    }

    /// A kept port whose pod is here and has no use for it.
    fn drop_unwanted_keeps(&mut self, waiting: &[&Pod]) {
        let Input { entry, around, now, .. } = *self.input;
        for port in self.plan.ledger.ports.iter_mut().filter(|port| port.state == State::Kept) {
            let Some(keep) = port.keep.as_ref().filter(|keep| keep.moving_to.is_empty()) else { continue };
            let pod = entry.pod(&keep.pod()).filter(|pod| pod.life() == Life::Live);
            let Some(pod) = pod else { continue };
            let Some(desired) = entry.desired_of(pod).filter(|it| it.is_complete()) else { continue };
            let usable = desired.interfaces.iter().flatten().take(1).all(|main| main.can_use(port));
            let has_other = !waiting.contains(&pod) && !entry.held_by(pod).is_empty();
            if (desired.keep == Some(None) || !usable || has_other) && !around.shared.contains(&port.id) {
                // Idle, since the pod may have named its address.
                (port.keep, port.bespoke) = (None, true);
                enter(port, State::Idle, now);
            }
        }
    }

    fn search(&mut self, pod: &Pod, interface: &Interface, requests: &[PortRequest]) -> Search {
        let (&Input { entry, around, .. }, ports) = (self.input, &self.plan.ledger.ports);
        let Some(first) = requests.first() else { return Search::Later };
        let sticky = entry.desired_of(pod).is_some_and(|desired| matches!(desired.keep, Some(Some(_))));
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
            let spoken_for = self.reserved.contains_key(&port.id) || around.coveted.contains(&port.id);
            port.state == State::Idle && !port.bespoke && !spoken_for && self.has_driver_of(first, port)
        };
        let best = |PortRequest { class, .. }: &PortRequest| {
            let fitting = ports.iter().enumerate().filter(|(_, port)| free(port) && class.has(port));
            // The longest idle is the surest to be wired, and its address the surest to be forgotten.
            let (at, _) = fitting.min_by_key(|(_, port)| (!port.active, port.since))?;
            Some(Search::Found(at, class.clone()))
        };
        // A pool in a later network is no reason to pass over one that has room.
        let roomy = requests.iter().position(|request| self.has_room(request)).unwrap_or(requests.len());
        requests.iter().take(roomy + 1).find_map(best).unwrap_or(Search::Nothing)
    }

    fn search_particular(&mut self, pod: &Pod, interface: &Interface, request: &PortRequest) -> Search {
        let Input { around, now, .. } = *self.input;
        let clashes = |port: &Port| {
            let same_mac = request.mac.as_ref() == Some(&port.mac) && request.class.can_take(port);
            same_mac || port.addresses.iter().any(|address| request.addresses.contains(address))
        };
        let here = self.plan.ledger.ports.iter().position(clashes);
        let state = match here {
            Some(at) => {
                let right_driver = self.has_driver_of(request, &self.plan.ledger.ports[at]);
                let port = &mut self.plan.ledger.ports[at];
                match (is_free(port) && !self.reserved.contains_key(&port.id), port.state) {
                    (true, _) if right_driver && interface.can_use(port) && request.class.can_take(port) => {
                        return Search::Found(at, request.class.clone());
                    }
                    (true, State::Idle) => enter(port, State::Deleting, now),
                    _ => {}
                }
                Some(port.state)
            }
            None => request.addresses.iter().find_map(|address| around.elsewhere.get(address).copied()),
        };
        if matches!(state, Some(State::Held | State::Kept)) {
            let message =
                format!("{} is taken by another pod; this one starts when it is free", chosen(request));
            self.plan.troubles.push((pod.clone(), Reason::Address.event(), message));
        }
        if state.is_some() { Search::Later } else { Search::Nothing }
    }

    /// Sets the port aside, and says whether it can be used as it is.
    fn prepare(&mut self, at: usize, class: Class, right_driver: bool) -> bool {
        let port = &mut self.plan.ledger.ports[at];
        let damaged = port.state == State::Kept && self.state.damaged.contains(&port.id);
        if matches!(port.state, State::Idle | State::Kept) && (!class.has(port) || damaged || !right_driver) {
            enter(port, State::Changing, self.input.now);
        }
        self.reserved.insert(port.id.clone(), class);
        matches!(port.state, State::Idle | State::Kept)
    }
}

/// The addresses and the MAC that a request names.
pub fn chosen(request: &PortRequest) -> String {
    let addresses = request.addresses.iter().map(|Address { ip, .. }| ip.to_string());
    addresses.chain(request.mac.clone()).collect::<Vec<_>>().join(" or ")
}
