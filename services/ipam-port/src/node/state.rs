//! What a replica remembers of one node between plans: calls under way, their results, and backoffs.
//! All of it may be lost at any moment; an audit then learns it again from Neutron.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use jiff::Timestamp;
use kuryr_config::VifDriver;
use kuryr_records::{binding::Host, ledger::Floating};
use kuryr_runtime::process::backoff::Backoff;

use crate::model::{
    class::{Class, PortRequest},
    port::{Cause, Failure, ObservedPort},
};

const URGENT: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
const PATIENT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// A node with no switch would otherwise have ports made and deleted for it all day.
const UNBOUND: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(3600));
const UNBOUND_URGENT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// The port as Neutron has it.
    Seen(ObservedPort),
    /// What follows was found by an audit, and not just made.
    Audited,
    /// The audit has followed a restore of etcd.
    Restored,
    /// The port that was just seen is as a repair was to make it.
    Repaired(String),
    /// The port's floating IP has been attached, or detached.
    Floated {
        id: String,
        floating: Option<Floating>,
    },
    /// The port has lost its floating IP behind our back.
    Unfloated(String),
    /// Whether the port that has cooled since then is as we made it.
    Inspected {
        id: String,
        since: Timestamp,
        is_clean: bool,
    },
    Active(String),
    Disconnected(String),
    Host(Option<Host>),
    Forwarding(Vec<IpAddr>),
    /// A VM's own addresses.
    Server(Vec<IpAddr>),
    Named {
        id: String,
        name: String,
    },
    /// Deleted, or no longer ours.
    Gone(String),
}

/// A call to Neutron. It starts only once the ledger that permits it is stored.
#[derive(Clone, Debug, PartialEq)]
pub enum Job {
    /// Makes ports in one call: for waiting pods if `urgent`, or else for the pool.
    Create { request: PortRequest, count: u32, urgent: bool, name: String },
    /// Puts the port as it should be, with this name and the groups and limits of this class.
    Repair { id: String, name: String, class: Class, driver: VifDriver, urgent: bool },
    /// Gives a MACVLAN port its address pair, or attaches a subport anew.
    Connect { id: String },
    /// Takes ports off the one trunk, VM port or server that they hang on.
    Disconnect { ids: Vec<String> },
    /// Puts the node's own port as it should be, or removes it.
    Host { wanted: bool },
    /// Gives forwarding addresses to a node whose own port is not ours, or takes them back.
    Forwarding { wanted: bool },
    /// Reads a VM's addresses, and gives its port the groups of all nodes.
    Server,
    /// Gives the port its floating IP.
    Attach { id: String, project: String, floating: Floating },
    /// Takes the floating IP off the port.
    Detach { id: String, floating: Floating },
    /// Shows in the port's name which pod holds it.
    Rename { id: String, name: String },
    /// Deletes the port, if the ledger says so.
    Delete { id: String },
    /// Asks whether anybody has changed these freed ports, or led a floating IP to them.
    Inspect { ids: Vec<String> },
    /// Asks which of these are ACTIVE.
    Poll { ids: Vec<String> },
    /// Lists the node's ports and looks up any of `ids` that it misses, for the sake of `pods` too.
    /// It runs alone, so that no other call can make its answer out of date.
    Audit { ids: Vec<String>, pods: Vec<String>, takes_orphans: bool },
}

impl Job {
    /// Whether it can wait behind all others.
    pub fn is_chore(&self) -> bool {
        matches!(
            self,
            Self::Create { urgent: false, .. }
                | Self::Repair { urgent: false, .. }
                | Self::Rename { .. }
                | Self::Delete { .. }
        )
    }

    /// The ledger's ports that the job changes.
    pub fn ports(&self) -> &[String] {
        match self {
            Self::Repair { id, .. }
            | Self::Attach { id, .. }
            | Self::Detach { id, .. }
            | Self::Rename { id, .. }
            | Self::Connect { id }
            | Self::Delete { id } => std::slice::from_ref(id),
            Self::Disconnect { ids } | Self::Inspect { ids } => ids,
            Self::Create { .. } | Self::Poll { .. } | Self::Audit { .. } => &[],
            Self::Host { .. } | Self::Forwarding { .. } | Self::Server => &[],
        }
    }
}

/// What a job learnt, and how it failed if it did. It can do both.
#[derive(Debug, Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audit {
    /// Neutron may have ports that the ledger lacks. None is created until that is known.
    #[default]
    BeforeCreate,
    Done,
    /// The sweep saw a difference. Waiting pods still go first.
    Wanted,
    /// At once, and before any create.
    Required,
    Running,
}

/// What others tell a node.
#[derive(Debug)]
pub enum Message {
    Finished(Job, Report),
    /// The job has panicked or hung, so nothing is known of what it has done.
    Broken(Job, String),
    RequireAudit,
    WantAudit,
    WantFirstAudit,
    /// The sweep has found its ports as the ledger shows them.
    InOrder,
    /// An audit is wanted, which takes in even the strays that the node has no use for. They are then deleted.
    TakeOrphans,

    DoubtHost,
    DoubtForwarding,
    DoubtServer,
    /// This port has lost its floating IP.
    Unfloated(String),
}

/// After a restore of etcd, a port that the ledger shows as free may have other groups, or a running pod.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Recovery {
    #[default]
    None,
    Due,
    Auditing,
}

/// Holds back one kind of call after a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pause(Option<(Backoff, Timestamp)>);

impl Pause {
    fn extend(&mut self, backoff: Backoff, now: Timestamp) {
        let (backoff, until) = self.0.get_or_insert((backoff, now));
        *until = now + backoff.failed();
    }

    pub fn until(&self) -> Timestamp {
        self.0.map_or(Timestamp::MIN, |(_, until)| until)
    }

    pub fn follows_failure(&self) -> bool {
        self.0.is_some()
    }
}

/// The creates for one request. One tenant's full quota or taken address holds up no other.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CreateQueue {
    /// The sizes of the creates under way for waiting pods.
    pub creating: Vec<u32>,
    pub create_pause: Pause,
    pub refill_pause: Pause,
    pub problem: Option<Failure>,
    /// Since when a refill has been due.
    pub low_since: Option<Timestamp>,
}

impl CreateQueue {
    fn finish(&mut self, count: u32, urgent: bool, failure: Option<Failure>, now: Timestamp) {
        if let Some(at) = self.creating.iter().position(|size| urgent && *size == count) {
            self.creating.swap_remove(at);
        }
        match (urgent, failure.as_ref().map(|failure| failure.cause)) {
            (_, None) => (self.create_pause, self.refill_pause) = Default::default(),
            (true, Some(Cause::Unbound)) => self.create_pause.extend(UNBOUND_URGENT, now),
            (true, _) => self.create_pause.extend(URGENT, now),
            (false, Some(Cause::Unbound)) => self.refill_pause.extend(UNBOUND, now),
            (false, _) => self.refill_pause.extend(PATIENT, now),
        }
        self.problem = failure;
    }
}

/// A call for one port that has failed. Another call for that port need not wait.
#[derive(Clone, Debug, PartialEq)]
pub struct FailedJob {
    pub job: Job,
    pub pause: Pause,
    pub message: String,
}

/// The calls for the node's own port, its forwarding addresses, or its server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostState {
    /// The sweep saw a difference, or the last call failed.
    pub doubted: bool,
    pub busy: bool,
    pub pause: Pause,
    pub problem: Option<String>,
}

impl HostState {
    fn finish(&mut self, failure: Option<Failure>, now: Timestamp) {
        if failure.is_none() {
            self.pause = Pause::default();
        }
        // Also after a success, in case an outdated CRD drops the result from the ledger.
        self.pause.extend(PATIENT, now);
        (self.busy, self.doubted) = (false, self.doubted || failure.is_some());
        self.problem = failure.map(|failure| failure.message);
    }
}

/// Pods by UID, each with the labels that it had at the policy barrier.
pub type Cleared = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    /// Not yet in the ledger.
    pub findings: Vec<Finding>,
    pub create_queues: BTreeMap<PortRequest, CreateQueue>,
    /// Waiting pods whose policies the index is known to have.
    pub cleared: Cleared,
    /// Since when each held port has been waiting for groups to be completed, and how long it may.
    pub awaiting_groups: BTreeMap<String, (Timestamp, Duration)>,
    /// Since when each has stayed in a class for the sake of others' old rules.
    pub lingering: BTreeMap<String, Timestamp>,
    /// Since when each pod that found no port in the pool has been waiting.
    pub kept_waiting: BTreeMap<String, Timestamp>,
    pub refilling: bool,
    pub polling: bool,
    pub polled: Timestamp,
    /// Since when each plugged port has been waiting for Neutron to report it ACTIVE.
    pub down: BTreeMap<String, Timestamp>,
    /// The calls under way that change ports.
    pub updates: Vec<Job>,
    pub host: HostState,
    pub forwarding: HostState,
    pub server: HostState,
    /// The cooling ports that EndpointSlices have listed, and since when none does.
    pub delisted: BTreeMap<String, Option<Timestamp>>,
    /// Ports that differ from what we made in a way that the ledger does not show, or may after a failed repair.
    pub damaged: BTreeSet<String>,
    /// Those of them that are as the original made them.
    pub taken_over: BTreeSet<String>,
    /// Since when each port has been known to lack tags.
    pub untagged: BTreeMap<String, Timestamp>,
    /// Held ports that have been counted for staying DOWN.
    pub overdue: BTreeSet<String>,
    pub audit: Audit,
    /// Until the first audit, a port may have groups that an earlier replica set and did not live to record.
    pub is_audited: bool,
    /// Neutron has borne the ledger out, which may have been restored before this replica knew the node.
    pub is_confirmed: bool,
    /// Since when pods have been waiting for that.
    pub unconfirmed_since: Option<Timestamp>,
    pub recovery: Recovery,
    /// That of the restored ledger for which the recovery began.
    restored_version: Option<u64>,
    /// The next audit takes in even the strays that the node has no use for, which are then deleted.
    pub takes_orphans: bool,
    /// Pods with signs of an earlier port, for which an audit found none.
    pub audited_pods: BTreeSet<String>,
    pub audit_pause: Pause,
    pub audit_problem: Option<Failure>,
    pub failed_jobs: BTreeMap<String, FailedJob>,
    /// Since when each static pod has had no mirror, on a node that is up.
    pub mirrorless: BTreeMap<String, Timestamp>,
}

impl NodeState {
    pub fn receive(&mut self, message: Message, now: Timestamp) {
        match message {
            Message::Finished(job, report) => self.finish(job, report, now),
            Message::Broken(job, why) => {
                let message = format!("a call to the cloud has broken off: {why}");
                let failure = Failure { may_have_applied: true, ..message.into() };
                self.finish(job, Report { findings: Vec::new(), failure: Some(failure) }, now);
                self.want_audit();
            }
            Message::RequireAudit => self.require_audit(),
            Message::WantAudit => self.want_audit(),
            Message::WantFirstAudit => self.want_first_audit(),
            Message::InOrder => self.is_confirmed = true,
            Message::TakeOrphans => {
                self.takes_orphans = true;
                self.want_audit();
            }

            Message::DoubtHost => self.host.doubted = true,
            Message::DoubtForwarding => self.forwarding.doubted = true,
            Message::DoubtServer => self.server.doubted = true,
            Message::Unfloated(id) => self.findings.push(Finding::Unfloated(id)),
        }
    }

    /// The index keeps this news, since a message is lost if the node changes hands before it is read.
    pub fn note_restore(&mut self, version: Option<u64>, forwards: bool) {
        if std::mem::replace(&mut self.restored_version, version) != version && version.is_some() {
            (self.recovery, self.is_audited) = (Recovery::Due, false);
            self.forwarding.doubted |= forwards;
            self.audited_pods.clear();
            self.require_audit();
        }
    }

    /// Call it once the findings are in the ledger. Every node has a state, and an emptied list or map keeps its room:
    /// after an audit, a third of what the node takes in the index.
    pub fn settle(&mut self) {
        fn release<K, V>(map: &mut BTreeMap<K, V>) {
            if map.is_empty() {
                *map = BTreeMap::new();
            }
        }
        self.findings = Vec::new();
        self.updates.shrink_to_fit();
        self.create_queues.retain(|_, queue| *queue != CreateQueue::default());
        release(&mut self.create_queues);
        release(&mut self.cleared);
        [&mut self.kept_waiting, &mut self.untagged, &mut self.down].into_iter().for_each(release);
    }

    pub fn is_quiet(&self) -> bool {
        self.creates() == 0 && !self.refilling && self.updates.is_empty() && self.audit != Audit::Running
    }

    pub fn is_busy(&self, port: &String) -> bool {
        self.updates.iter().any(|job| job.ports().contains(port))
    }

    /// The calls under way for waiting pods.
    pub fn creates(&self) -> usize {
        self.create_queues.values().map(|queue| queue.creating.len()).sum()
    }

    pub fn create_queue(&mut self, request: &PortRequest) -> &mut CreateQueue {
        self.create_queues.entry(request.clone()).or_default()
    }

    /// Why the node gets no new ports, of some class or of all.
    pub fn problem(&self) -> Option<&Failure> {
        self.audit_problem.as_ref().or_else(|| self.create_queues.values().find_map(|it| it.problem.as_ref()))
    }

    pub fn want_audit(&mut self) {
        self.audit = match self.audit {
            Audit::Done => Audit::Wanted,
            Audit::BeforeCreate => Audit::Required,
            unchanged => unchanged,
        };
    }

    /// Without waiting for a reason to create a port.
    pub fn want_first_audit(&mut self) {
        if self.audit == Audit::BeforeCreate {
            self.want_audit();
        }
    }

    pub fn require_audit(&mut self) {
        if self.audit != Audit::Running {
            self.audit = Audit::Required;
        }
    }

    pub fn begin(&mut self, job: &Job) {
        match job {
            Job::Create { request, count, urgent: true, .. } => {
                self.create_queue(request).creating.push(*count)
            }
            Job::Create { urgent: false, .. } => self.refilling = true,
            Job::Poll { .. } => self.polling = true,
            Job::Audit { .. } => {
                (self.audit, self.takes_orphans) = (Audit::Running, false);
                if self.recovery == Recovery::Due {
                    self.recovery = Recovery::Auditing;
                }
            }
            Job::Host { .. } => (self.host.busy, self.host.doubted) = (true, false),
            Job::Forwarding { .. } => (self.forwarding.busy, self.forwarding.doubted) = (true, false),
            Job::Server => (self.server.busy, self.server.doubted) = (true, false),
            _ => self.updates.push(job.clone()),
        }
    }

    pub fn finish(&mut self, job: Job, Report { findings, failure }: Report, now: Timestamp) {
        self.findings.extend(matches!(job, Job::Audit { .. }).then_some(Finding::Audited));
        self.findings.extend(findings);
        match job {
            Job::Create { request, count, urgent, .. } => {
                self.refilling &= urgent;
                if failure.as_ref().is_some_and(|failure| failure.may_have_applied) {
                    self.require_audit();
                }
                self.create_queue(&request).finish(count, urgent, failure, now);
            }
            Job::Poll { .. } => (self.polling, self.polled) = (false, now),
            Job::Audit { takes_orphans, .. } if failure.is_some() => {
                self.takes_orphans |= takes_orphans;
                (self.audit, self.audit_problem) = (Audit::Required, failure);
                self.audit_pause.extend(URGENT, now);
            }
            // It began before the restore.
            Job::Audit { .. } if self.recovery == Recovery::Due => self.audit = Audit::Required,
            Job::Audit { pods, .. } => {
                let is_restored = std::mem::take(&mut self.recovery) == Recovery::Auditing;
                self.findings.extend(is_restored.then_some(Finding::Restored));
                // The sweep may have spoken meanwhile.
                self.audit = if self.takes_orphans { Audit::Wanted } else { Audit::Done };
                (self.audit_pause, self.audit_problem) = (Pause::default(), None);
                self.audited_pods.extend(pods);
                (self.is_audited, self.is_confirmed) = (true, true);
            }
            Job::Host { .. } => self.host.finish(failure, now),
            Job::Forwarding { .. } => self.forwarding.finish(failure, now),
            Job::Server => self.server.finish(failure, now),
            job => self.finish_update(job, failure, now),
        }
    }

    fn finish_update(&mut self, job: Job, failure: Option<Failure>, now: Timestamp) {
        self.updates.retain(|other| *other != job);
        // A port that was attached anew gets its full time again. Where that failed, the next try is soon.
        if let (Job::Connect { id }, None) = (&job, &failure) {
            self.down.remove(id);
        }
        if let (Job::Repair { id, .. }, Some(_)) = (&job, &failure) {
            self.damaged.insert(id.clone());
        }
        let earlier = job.ports().iter().filter_map(|id| self.failed_jobs.remove(id));
        let earlier = earlier.filter(|failed| failed.job == job).last();
        if let Some(Failure { message, .. }) = failure {
            let mut pause = earlier.map(|failed| failed.pause).unwrap_or_default();
            pause.extend(PATIENT, now);
            let failed = FailedJob { job: job.clone(), pause, message };
            self.failed_jobs.extend(job.ports().iter().map(|id| (id.clone(), failed.clone())));
        }
    }
}
