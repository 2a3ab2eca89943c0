//! When one Service's gated pods become members, and when their gates open. No I/O.
//!
//! In a rollout, each gate that opens lets an old pod terminate, whose member must go within its `preStop`. Octavia
//! makes one change at a time, so gates open singly, and Octavia is kept idle for the removal that follows.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use kuryr_proto::{EndpointSlice, ObjectName, endpoint_slice::Endpoint, pod::Gate};
use tokio::time::Instant;

use super::desired::{Desired, Listener};
use crate::{
    index::roster::Gated,
    model::{
        parse_ip,
        tree::{Tree, failed},
    },
};

/// How long kubelet and the EndpointSlice may take to show a pod as ready once its gate is open.
const SHOWING: Duration = Duration::from_secs(20);
/// How long a workload's controller may then take to stop an old pod.
const REPLACING: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);
/// The labels by which Deployments, StatefulSets and DaemonSets tell their pods' templates apart.
const REVISIONS: [&str; 2] = ["pod-template-hash", "controller-revision-hash"];

#[derive(Default, PartialEq)]
pub struct Pace {
    /// By UID: the pods that are members though no EndpointSlice has them ready, and when each gate was seen open.
    newcomers: BTreeMap<String, Option<Instant>>,
    /// By UID, with the Services that the pod had then.
    vouched: BTreeMap<String, Vec<ObjectName>>,
    pause: Option<Pause>,
}

/// While it lasts no gate opens, and no gated pod is added.
#[derive(PartialEq)]
struct Pause {
    /// The UID of the pod that is to replace another.
    pod: String,
    until: Instant,
}

type Slices = BTreeMap<String, EndpointSlice>;

fn endpoints(slices: &Slices) -> impl Iterator<Item = &Endpoint> {
    slices.values().flat_map(|slice| &slice.endpoints).filter(|endpoint| !endpoint.terminating)
}

/// The members that a listener has now, and whether each is sound.
fn members(tree: &Tree, wanted: &Listener) -> BTreeMap<(IpAddr, u16), bool> {
    let listener = tree.listener(&wanted.protocol, wanted.port);
    let members = listener.and_then(|it| tree.pool_of(it)).into_iter().flat_map(|(_, members)| members);
    let entry = |it: &kuryr_cloud::octavia::Member| {
        Some(((parse_ip(&it.address)?, it.protocol_port), !failed(&it.provisioning_status)))
    };
    members.filter_map(entry).collect()
}

impl Pace {
    /// The slices as they would be without the gates.
    pub fn admit<'a>(&mut self, pods: &[Gated], slices: &'a Slices, now: Instant) -> Cow<'a, Slices> {
        let mut known = std::mem::take(&mut self.newcomers);
        let ready = endpoints(slices).filter(|it| it.ready && !pods.is_empty()).map(|it| it.pod.as_str());
        let (ready, mut admitted) = (BTreeSet::from_iter(ready), BTreeSet::new());
        for pod in pods {
            let name = pod.name.to_string();
            let opened = match (pod.gate, known.remove(&pod.uid)) {
                (Gate::Awaited, _) => None,
                (Gate::Open, Some(opened)) if !ready.contains(name.as_str()) => opened.or(Some(now)),
                _ => continue,
            };
            if opened.is_none_or(|opened| now < opened + SHOWING) {
                self.newcomers.insert(pod.uid.clone(), opened);
                admitted.insert(name);
            }
        }
        self.vouched.retain(|uid, _| self.newcomers.contains_key(uid));
        if let Some(pause) = self.pause.as_mut().filter(|pause| !self.newcomers.contains_key(&pause.pod)) {
            pause.until = pause.until.min(now + REPLACING);
        }
        self.pause.take_if(|pause| pause.until <= now);
        let mut slices = Cow::Borrowed(slices);
        if !admitted.is_empty() {
            for endpoint in slices.to_mut().values_mut().flat_map(|slice| &mut slice.endpoints) {
                endpoint.ready |= !endpoint.terminating && admitted.contains(&endpoint.pod);
            }
        }
        slices
    }

    /// For a load balancer with nothing pending. Returns the pods whose gates may open, and takes those out of
    /// `desired` whose addition must wait.
    pub fn step<'a>(
        &mut self,
        pods: &'a [Gated],
        slices: &Slices,
        desired: &mut Desired,
        tree: &Tree,
        now: Instant,
    ) -> Vec<&'a Gated> {
        let mut addresses = BTreeMap::<&str, Vec<IpAddr>>::new();
        let awaited = Vec::from_iter(pods.iter().filter(|pod| pod.gate == Gate::Awaited));
        for endpoint in endpoints(slices).filter(|_| !awaited.is_empty()) {
            addresses.entry(&endpoint.pod).or_default().extend(parse_ip(&endpoint.address));
        }
        let addresses_of = |pod: &Gated| addresses.get(pod.name.to_string().as_str());
        let present = Vec::from_iter(desired.listeners.iter().map(|wanted| members(tree, wanted)));
        let pools = || desired.listeners.iter().map(|wanted| &wanted.members).zip(&present);
        let is_leaving = pools().any(|(wanted, present)| present.keys().any(|key| !wanted.contains_key(key)));
        let is_staying = pools().all(|(wanted, present)| present.keys().any(|key| wanted.contains_key(key)));
        let is_member = |pod: &Gated| {
            let Some(own) = addresses_of(pod) else { return false };
            pools().all(|(wanted, present)| {
                wanted.keys().filter(|key| own.contains(&key.0)).all(|key| present.get(key) == Some(&true))
            })
        };

        let mut opening = Vec::<&Gated>::new();
        if is_leaving {
            self.pause = None;
        } else if self.pause.is_none() && !tree.has_failed() {
            let is_new = |pod: &Gated| self.vouched.get(&pod.uid) != Some(&pod.services);
            opening.extend(awaited.iter().copied().filter(|pod| is_new(pod) && is_member(pod)));
            if let Some(&first) = opening.iter().find(|pod| may_replace(pod, pods, slices)) {
                opening = vec![first];
                self.pause = Some(Pause { pod: first.uid.clone(), until: now + SHOWING / 2 });
            }
        }
        // A pool in which nobody stays needs its additions first.
        if self.pause.is_some() || (is_leaving && is_staying) {
            let held = BTreeSet::from_iter(awaited.into_iter().filter_map(addresses_of).flatten());
            for (wanted, present) in desired.listeners.iter_mut().zip(&present) {
                wanted.members.retain(|key, _| present.contains_key(key) || !held.contains(&key.0));
            }
        }
        opening
    }

    pub fn vouched(&mut self, pod: &Gated) {
        self.vouched.insert(pod.uid.clone(), pod.services.clone());
    }

    pub fn try_again(&mut self, now: Instant) {
        self.pause = Some(Pause { pod: String::new(), until: now + RETRY });
    }

    /// When something changes that no news will announce.
    pub fn next_look(&self, now: Instant) -> Option<Duration> {
        let shown = self.newcomers.values().flatten().map(|opened| *opened + SHOWING);
        let next = shown.chain(self.pause.as_ref().map(|pause| pause.until)).min()?;
        Some(next.saturating_duration_since(now))
    }
}

/// Whether a ready backend is of another template, or may be.
fn may_replace(pod: &Gated, pods: &[Gated], slices: &Slices) -> bool {
    let revision = |pod: &Gated| REVISIONS.map(|key| pod.labels.get(key).cloned());
    let alike = pods.iter().filter(|other| revision(other) == revision(pod));
    let alike = BTreeSet::from_iter(alike.map(|other| other.name.to_string()));
    endpoints(slices).any(|endpoint| endpoint.ready && !alike.contains(&endpoint.pod))
}

#[cfg(test)]
mod tests {
    use kuryr_cloud::octavia;

    use super::*;
    use crate::service::desired::tests::{desired, service, slice};

    /// Each pod is a word: its number, then `a`waited or `o`pen unless it has no gate, `r`eady or `t`erminating in
    /// the slice, and `m`ember. Returns the members that are wanted, and the pods whose gates open.
    fn step(pace: &mut Pace, state: &str) -> (String, String) {
        let (mut pods, mut slice, mut members) = (Vec::new(), slice(80, &[]), Vec::new());
        for word in state.split(' ') {
            let (number, address) = (&word[..1], format!("10.244.0.{}", &word[..1]));
            let gate = [('a', Gate::Awaited), ('o', Gate::Open)].into_iter().find(|it| word.contains(it.0));
            let name = ObjectName::new("ns", number);
            let (ready, terminating) = (word.contains('r'), word.contains('t'));
            let (pod, serving) = (name.to_string(), ready || terminating);
            let member =
                octavia::Member { address: address.clone(), protocol_port: 80, ..Default::default() };
            members.extend(word.contains('m').then_some(member));
            slice.endpoints.push(Endpoint {
                address,
                ready,
                serving,
                terminating,
                pod,
                ..Default::default()
            });
            pods.extend(gate.map(|(_, gate)| Gated {
                name,
                uid: number.into(),
                gate,
                created: 0,
                labels: [].into(),
                services: Vec::new(),
            }));
        }
        let listener = octavia::Listener {
            protocol: "TCP".into(),
            protocol_port: 80,
            default_pool_id: Some(String::new()),
            ..Default::default()
        };
        let tree =
            Tree { listeners: vec![listener], pools: vec![(Default::default(), members)], ..Tree::default() };
        let slices = Slices::from([(String::new(), slice)]);
        let admitted = Vec::from_iter(pace.admit(&pods, &slices, Instant::now()).values().cloned());
        let mut desired = desired(&service(), &admitted, "ovn");
        let opening = pace.step(&pods, &slices, &mut desired, &tree, Instant::now());
        opening.iter().for_each(|pod| pace.vouched(pod));
        let wanted = desired.listeners[0].members.keys().map(|(address, _)| address.to_string().split_off(9));
        (wanted.collect(), opening.iter().map(|pod| pod.uid.as_str()).collect())
    }

    #[track_caller]
    fn play(pace: &mut Pace, steps: &[(&str, &str, &str)]) {
        for (state, wanted, opening) in steps {
            assert_eq!(step(pace, state), ((*wanted).into(), (*opening).into()), "{state}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_rollout_opens_one_gate_and_keeps_octavia_idle_for_the_removal_that_follows() {
        play(
            &mut Pace::default(),
            &[
                ("1rm 2rm 3tm 4a 5a 6a", "12", ""),
                ("1rm 2rm 3t 4a 5a 6a", "12456", ""),
                ("1rm 2rm 4am 5am 6a", "1245", "4"),
                ("1rm 2rm 4om 5am 6a", "1245", ""),
                ("1rm 2rm 4orm 5am 6a", "1245", ""),
                ("1rm 2tm 4orm 5am 6a", "145", ""),
                ("1rm 2t 4orm 5am 6a", "145", "5"),
            ],
        );
    }

    #[tokio::test(start_paused = true)]
    async fn the_pause_ends_when_no_pod_is_stopped_and_a_pod_that_never_shows_ready_leaves() {
        let mut pace = Pace::default();
        play(&mut pace, &[("1rm 2am 3a", "12", "2"), ("1rm 2orm 3a", "12", "")]);
        assert_eq!(pace.next_look(Instant::now()), Some(REPLACING));
        tokio::time::advance(REPLACING).await;
        play(&mut pace, &[("1rm 2orm 3a", "123", ""), ("1rm 2orm 3om", "123", "")]);
        assert_eq!(pace.next_look(Instant::now()), Some(SHOWING));
        tokio::time::advance(SHOWING).await;
        // The second was ready, and no longer is.
        play(&mut pace, &[("1rm 2om 3om", "1", "")]);
        assert_eq!(pace.next_look(Instant::now()), None);
    }

    #[tokio::test(start_paused = true)]
    async fn pods_that_replace_nobody_do_not_take_turns() {
        play(&mut Pace::default(), &[("1orm 2am 3am 4a", "1234", "23"), ("1orm 2am 3am 4am", "1234", "4")]);
        play(&mut Pace::default(), &[("1tm 2a", "2", ""), ("1t 2am", "2", "2")]);
    }
}
