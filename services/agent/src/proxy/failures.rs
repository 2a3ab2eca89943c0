//! The connections that have failed, within fixed bounds. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
};

use kuryr_bpf::{self as bpf, FlowKey};
use kuryr_proto::{FailedFlow, ObjectName};

use super::plan::protocol_name;

/// Seconds. TCP has sent its first packet twice by then.
const PATIENCE: i64 = 2;
/// Seconds for which TCP goes on repeating its first packet.
const RETRIES: i64 = 130;
const MOST_RECENT: usize = 1 << 14;
/// For one pod, so that a scanner hides no neighbour's failures.
const MOST_OF_POD: usize = 64;
const MOST_PODS: usize = 512;

/// Decides when an attempt has failed, and counts it once.
#[derive(Default)]
pub struct Attempts {
    waiting_since: HashMap<FlowKey, i64>,
    counted_at: HashMap<FlowKey, i64>,
}

pub struct Ended {
    pub key: FlowKey,
    /// `None` for a repetition.
    pub reason: Option<&'static str>,
}

impl Attempts {
    /// `present` is the kernel's map, from which the caller then takes what this gives.
    pub fn review(&mut self, present: &BTreeMap<FlowKey, u32>, now: i64) -> Vec<Ended> {
        self.waiting_since.retain(|key, _| present.contains_key(key));
        let is_full = self.counted_at.len() >= MOST_RECENT;
        self.counted_at.retain(|_, at| !is_full && now - *at < RETRIES);
        let ended = present.iter().filter_map(|(key, fate)| {
            let reason = match *fate {
                bpf::WAITING if now - *self.waiting_since.entry(*key).or_insert(now) < PATIENCE => {
                    return None;
                }
                bpf::WAITING => {
                    self.waiting_since.remove(key);
                    self.counted_at.insert(*key, now).is_none().then_some("unanswered")
                }
                bpf::REFUSED => Some("refused"),
                refusal => bpf::REFUSALS.get(refusal as usize).copied(),
            };
            Some(Ended { key: *key, reason })
        });
        ended.collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Failure {
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub backend: Option<SocketAddr>,
    pub protocol: u8,
    pub reason: &'static str,
}

struct Tally {
    failure: Failure,
    count: u64,
    last: i64,
}

/// Each pod's latest failures, the newest last. They outlast the pod.
#[derive(Default)]
pub struct History(BTreeMap<ObjectName, Vec<Tally>>);

impl History {
    pub fn add(&mut self, pod: &ObjectName, failure: Failure, now: i64) -> FailedFlow {
        if self.0.len() >= MOST_PODS && !self.0.contains_key(pod) {
            let stalest = self.0.iter().min_by_key(|(_, all)| all.last().map(|it| it.last));
            stalest.map(|(name, _)| name.clone()).and_then(|name| self.0.remove(&name));
        }
        let all = self.0.entry(pod.clone()).or_default();
        let earlier = all.iter().position(|it| it.failure == failure).map_or(0, |at| all.remove(at).count);
        all.drain(..all.len().saturating_sub(MOST_OF_POD - 1));
        let tally = Tally { failure, count: earlier + 1, last: now };
        let flow = tally.of(pod);
        all.push(tally);
        flow
    }

    pub fn list(&self) -> Vec<FailedFlow> {
        let mut all = Vec::from_iter(self.0.iter().flat_map(|(pod, all)| all.iter().map(|it| it.of(pod))));
        all.sort_by_key(|flow| flow.last);
        all
    }
}

impl Tally {
    fn of(&self, pod: &ObjectName) -> FailedFlow {
        let Failure { source, destination, backend, protocol, reason } = self.failure;
        FailedFlow {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            source: source.to_string(),
            destination: destination.to_string(),
            backend: backend.map(|it| it.to_string()).unwrap_or_default(),
            protocol: protocol_name(protocol).into(),
            reason: reason.into(),
            count: self.count,
            last: self.last,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(port: u16) -> Failure {
        let source = IpAddr::from([10, 0, 0, 1]);
        Failure { source, destination: (source, port).into(), backend: None, protocol: 6, reason: "refused" }
    }

    #[test]
    fn silence_counts_after_two_seconds_and_once_however_often_the_packet_is_repeated() {
        let (mut attempts, waiting) =
            (Attempts::default(), BTreeMap::from([(FlowKey::default(), bpf::WAITING)]));
        let mut review =
            |present, now| Vec::from_iter(attempts.review(present, now).into_iter().map(|it| it.reason));
        let answered = BTreeMap::new();
        assert_eq!(
            [review(&waiting, 0), review(&answered, 1), review(&waiting, 2), review(&waiting, 3)],
            [[]; 4]
        );
        assert_eq!(review(&waiting, 4), [Some("unanswered")]);
        assert_eq!((review(&waiting, 7), review(&waiting, 9)), (vec![], vec![None]));
        let refused = BTreeMap::from([(FlowKey::default(), 0)]);
        assert_eq!(review(&refused, 10), [Some("no_backend")]);
    }

    #[test]
    fn a_scanner_and_many_pods_stay_within_the_bounds_and_the_scanner_hides_nobody() {
        let (mut history, name) = (History::default(), |name: &str| ObjectName::new("shop", name));
        history.add(&name("web"), failure(80), 0);
        (1..=5000).for_each(|port| drop(history.add(&name("scanner"), failure(port), 1)));
        assert_eq!(history.add(&name("web"), failure(80), 2).count, 2);
        assert_eq!(history.list().len(), MOST_OF_POD + 1);
        (0..2000).for_each(|n| drop(history.add(&name(&n.to_string()), failure(80), 3 + n)));
        assert_eq!(history.list().len(), MOST_PODS);
    }
}
