//! What a replica remembers of one node between plans: calls under way, their results, and backoffs.
//! All of it may be lost at any moment; an audit then learns it again from Neutron.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use kuryr_records::ledger::{Address, Binding};
use kuryr_runtime::backoff::Backoff;

const URGENT: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
const PATIENT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// A node with no switch would otherwise have ports made and deleted for it all day.
const UNBOUND: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(3600));
const UNBOUND_URGENT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// A port as Neutron has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub id: String,
    pub mac: String,
    pub addresses: Vec<Address>,
    pub project: String,
    pub groups: Vec<String>,
    pub name: String,
    /// `None` if it is not bound to this node's Open vSwitch.
    pub binding: Option<Binding>,
    pub enabled: bool,
    /// It is enabled, and has our marks and tags.
    pub intact: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Seen(Sighting),
    /// What follows was found by an audit, and not just made.
    Audited,
    Active(String),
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
    Create {
        count: u32,
        urgent: bool,
        name: String,
    },
    /// Puts the port as it should be, with this name.
    Repair {
        id: String,
        name: String,
    },
    Rename {
        id: String,
        name: String,
    },
    Delete {
        id: String,
    },
    /// Asks which of these are ACTIVE.
    Poll {
        ids: Vec<String>,
    },
    /// Lists the node's ports and looks up any of `ids` that it misses, for the sake of `pods` too.
    /// It runs alone, so that no other call can make its answer out of date.
    Audit {
        ids: Vec<String>,
        pods: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
    pub may_have_applied: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Quota,
    SubnetFull,
    Unbound,
    Other,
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

/// Holds back one kind of call after a failure.
#[derive(Clone, Copy, Debug, Default)]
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

#[derive(Clone, Debug, Default)]
pub struct Work {
    /// Not yet in the ledger.
    pub findings: Vec<Finding>,
    /// The sizes of the creates under way for waiting pods.
    pub creating: Vec<u32>,
    pub refilling: bool,
    pub polling: bool,
    pub polled: Timestamp,
    /// Ports with a call under way.
    pub busy: BTreeSet<String>,
    /// Ports that differ from what we made in a way that the ledger does not show.
    pub damaged: BTreeSet<String>,
    pub audit: Audit,
    /// Pods with signs of an earlier port, for which an audit found none.
    pub audited_pods: BTreeSet<String>,
    pub create_pause: Pause,
    pub refill_pause: Pause,
    pub audit_pause: Pause,
    pub port_pauses: BTreeMap<String, Pause>,
    /// Why the node gets no new ports.
    pub problem: Option<Failure>,
    /// Since when a refill has been due.
    pub low_since: Option<Timestamp>,
    /// Since when each static pod has had no mirror, on a node that is up.
    pub mirrorless: BTreeMap<String, Timestamp>,
}

impl Work {
    pub fn is_quiet(&self) -> bool {
        self.creating.is_empty() && !self.refilling && self.busy.is_empty() && self.audit != Audit::Running
    }

    pub fn want_audit(&mut self) {
        self.audit = match self.audit {
            Audit::Done => Audit::Wanted,
            Audit::BeforeCreate => Audit::Required,
            unchanged => unchanged,
        };
    }

    pub fn require_audit(&mut self) {
        if self.audit != Audit::Running {
            self.audit = Audit::Required;
        }
    }

    pub fn begin(&mut self, job: &Job) {
        match job {
            Job::Create { count, urgent: true, .. } => self.creating.push(*count),
            Job::Create { urgent: false, .. } => self.refilling = true,
            Job::Repair { id, .. } | Job::Rename { id, .. } | Job::Delete { id } => {
                self.busy.insert(id.clone());
            }
            Job::Poll { .. } => self.polling = true,
            Job::Audit { .. } => self.audit = Audit::Running,
        }
    }

    pub fn finish(&mut self, job: Job, Report { findings, failure }: Report, now: Timestamp) {
        self.findings.extend(matches!(job, Job::Audit { .. }).then_some(Finding::Audited));
        self.findings.extend(findings);
        match job {
            Job::Create { count, urgent, .. } => self.finish_create(count, urgent, failure, now),
            Job::Repair { id, .. } | Job::Rename { id, .. } | Job::Delete { id } => {
                self.busy.remove(&id);
                match failure {
                    Some(_) => self.port_pauses.entry(id).or_default().extend(PATIENT, now),
                    None => _ = self.port_pauses.remove(&id),
                }
            }
            Job::Poll { .. } => (self.polling, self.polled) = (false, now),
            Job::Audit { .. } if failure.is_some() => {
                (self.audit, self.problem) = (Audit::Required, failure);
                self.audit_pause.extend(URGENT, now);
            }
            Job::Audit { pods, .. } => {
                (self.audit, self.audit_pause) = (Audit::Done, Pause::default());
                self.audited_pods.extend(pods);
                self.problem.take_if(|_| {
                    !self.create_pause.follows_failure() && !self.refill_pause.follows_failure()
                });
            }
        }
    }

    fn finish_create(&mut self, count: u32, urgent: bool, failure: Option<Failure>, now: Timestamp) {
        if !urgent {
            self.refilling = false;
        } else if let Some(at) = self.creating.iter().position(|size| *size == count) {
            self.creating.swap_remove(at);
        }
        match &failure {
            None => (self.create_pause, self.refill_pause) = Default::default(),
            Some(failure) => {
                if failure.may_have_applied {
                    self.require_audit();
                }
                match (urgent, failure.cause) {
                    (true, Cause::Unbound) => self.create_pause.extend(UNBOUND_URGENT, now),
                    (true, _) => self.create_pause.extend(URGENT, now),
                    (false, Cause::Unbound) => self.refill_pause.extend(UNBOUND, now),
                    (false, _) => self.refill_pause.extend(PATIENT, now),
                }
            }
        }
        self.problem = failure;
    }
}
