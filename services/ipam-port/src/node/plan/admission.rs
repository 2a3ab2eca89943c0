//! The part of a plan that keeps a pod from starting until its first connection would get the right answer.

use std::time::Duration;

use kuryr_proto::Pod;
use kuryr_records::ledger::Port;

use super::{Input, Planner};
use crate::index::{Surroundings, Wait};

/// After this a pod starts without the groups that are not complete, and gets them later.
const OWN_GROUPS: Duration = Duration::from_secs(5);
const NOT_ADMITTED: &str = "KuryrNotAdmitted";

/// Whether others' rules take its address for that of a VM, and so admit it whatever is denied to its pod.
pub(super) fn passes_for_outside(around: &Surroundings, port: &Port) -> bool {
    around.terrain.as_ref().is_some_and(|terrain| port.addresses.iter().any(|it| !terrain.may_be_pod(it.ip)))
}

impl Planner<'_> {
    pub(super) fn admit(&mut self) {
        let Input { entry, around, .. } = *self.input;
        let mut ports = std::mem::take(&mut self.plan.ledger.ports);
        for port in ports.iter_mut().filter(|port| port.unadmitted) {
            let Some(pod) = entry.pod_on(port) else { continue };
            let mut trouble = None;
            port.unadmitted = match around.unadmitted.get(&port.id) {
                _ if !pod.addresses.is_empty() => false,
                _ if passes_for_outside(around, port) => {
                    let message =
                        "the groups of the ClusterNetworkPolicies do not know its address for a pod's yet";
                    trouble = self.due(port.since + OWN_GROUPS).then(|| message.to_owned());
                    true
                }
                None => false,
                Some(Wait::AtMost(patience)) => !self.due(port.since + *patience),
                Some(Wait::Refused(why)) => {
                    trouble = Some(why.clone());
                    true
                }
            };
            self.plan.troubles.extend(trouble.map(|why| (pod.clone(), NOT_ADMITTED, why)));
        }
        self.plan.ledger.ports = ports;
    }

    pub(super) fn awaits_own_groups(&mut self, pod: &Pod) -> bool {
        if !self.input.entry.desired_of(pod).is_some_and(|desired| desired.groups_to_come) {
            return false;
        }
        let since = *self.state.kept_waiting.entry(pod.uid.clone()).or_insert(self.input.now);
        !self.due(since + OWN_GROUPS)
    }
}
