//! One test's turn in the lab.

use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::{
    command::kubectl,
    namespace::Namespace,
    node::Node,
    pod::{Pod, PodSpec},
    pool,
    proxy::{ApiProxy, NeutronProxy, OctaviaProxy},
    rig::rig,
    traces::Collector,
    workload::{self, WORKLOADS},
};

pub(crate) const NAMESPACE_PREFIX: &str = "e2e-";

static TURNS: RwLock<()> = RwLock::new(());

enum Turn {
    Shared { _guard: RwLockReadGuard<'static, ()> },
    Exclusive { _guard: RwLockWriteGuard<'static, ()> },
}

type Steps = RefCell<Vec<Box<dyn FnOnce()>>>;

/// Gives a test a namespace and a running Kuryr, and cleans up after it, also if it fails.
pub struct Lab {
    pub namespace: String,
    /// The one above, and then those that the test has added.
    namespaces: RefCell<Vec<Namespace>>,
    undo: Steps,
    undo_last: Steps,
    turn: Turn,
}

impl Lab {
    /// For a test that disturbs no other, and that others' pods do not disturb.
    pub fn shared() -> Self {
        let mut guard = TURNS.read();
        if !rig().is_standard() {
            drop(guard);
            let alone = TURNS.write();
            rig().deploy(&[]);
            guard = RwLockWriteGuard::downgrade(alone);
        }
        Self::enter(Turn::Shared { _guard: guard })
    }

    pub fn exclusive() -> Self {
        Self::with_settings(&[])
    }

    /// Exclusive, with `section.option=value` settings on top of the standard ones. They stay until a
    /// test needs others, which saves a deployment between two that differ from the standard.
    pub fn with_settings(settings: &[&str]) -> Self {
        let _guard = TURNS.write();
        rig().deploy(settings);
        Self::enter(Turn::Exclusive { _guard })
    }

    /// Exclusive, with whatever settings the last test left. For a test that prepares the cloud, and then
    /// calls [`Self::deploy`].
    pub fn before_deploying() -> Self {
        let _guard = TURNS.write();
        if !rig().is_deployed() {
            rig().deploy(&[]);
        }
        Self::enter(Turn::Exclusive { _guard })
    }

    fn enter(turn: Turn) -> Self {
        let mut lab = Self {
            namespace: String::new(),
            namespaces: RefCell::default(),
            undo: RefCell::default(),
            undo_last: RefCell::default(),
            turn,
        };
        lab.namespace = lab.add_namespace(&[]).name;
        lab
    }

    /// The namespace that every test is given.
    pub fn home(&self) -> Namespace {
        self.namespaces.borrow()[0].clone()
    }

    /// Another namespace, with these annotations from the start.
    pub fn add_namespace(&self, annotations: &[(&str, &str)]) -> Namespace {
        let namespace = Namespace::create(annotations);
        self.namespaces.borrow_mut().push(namespace.clone());
        namespace.await_account();
        namespace
    }

    fn is_exclusive(&self) -> bool {
        matches!(self.turn, Turn::Exclusive { .. })
    }

    #[track_caller]
    fn assert_exclusive(&self) {
        assert!(self.is_exclusive(), "this would disturb other tests: use Lab::exclusive");
    }

    /// Replaces the settings on top of the standard ones.
    pub fn deploy(&self, settings: &[&str]) {
        self.assert_exclusive();
        rig().deploy(settings);
    }

    /// Goes back to the standard settings at this point of the clean-up.
    pub fn defer_standard_deployment(&self) {
        self.assert_exclusive();
        self.defer(|| rig().deploy(&[]));
    }

    /// Restarts `neutron` or `octavia` with these lines after its settings, until the test ends.
    pub fn retune(&self, service: &'static str, lines: &[&str]) {
        self.assert_exclusive();
        let retune = move || crate::command::cmd("/lab/retune").arg(service);
        self.defer(move || drop(retune().run()));
        lines.iter().fold(retune(), |command, line| command.arg(line)).run();
    }

    pub fn neutron(&self) -> &'static NeutronProxy {
        self.assert_exclusive();
        &rig().neutron
    }

    pub fn octavia(&self) -> &'static OctaviaProxy {
        self.assert_exclusive();
        &rig().octavia
    }

    pub fn api_server(&self) -> &'static ApiProxy {
        self.assert_exclusive();
        &rig().api
    }

    pub fn traces(&self) -> &'static Collector {
        &rig().traces
    }

    /// Runs when the test ends, after its pods are told to go; the last one first.
    pub fn defer(&self, undo: impl FnOnce() + 'static) {
        self.undo.borrow_mut().push(Box::new(undo));
    }

    /// Runs once the test's namespaces have gone, and with them Kuryr's ports; the last one first.
    pub fn defer_past_namespaces(&self, undo: impl FnOnce() + 'static) {
        self.undo_last.borrow_mut().push(Box::new(undo));
    }

    pub fn pod(&self, name: &str) -> PodSpec {
        PodSpec::new(&self.namespace, name)
    }

    /// Creates an ordinary pod, and does not wait.
    pub fn start(&self, name: &str, node: Node) -> Pod {
        self.pod(name).on(node).create()
    }

    /// Does not wait.
    pub fn delete_pods(&self) {
        self.namespaces.borrow().iter().for_each(Namespace::delete_pods);
    }

    fn describe(&self) {
        let mut commands = vec![kubectl("get pods,kuryrnetworks --all-namespaces -o wide")];
        for namespace in self.namespaces.borrow().iter() {
            commands
                .push(kubectl("get events --sort-by .metadata.creationTimestamp -n").arg(&namespace.name));
        }
        for pod in WORKLOADS.into_iter().flat_map(|workload| workload.pods()) {
            commands.push(kubectl("logs --tail 30 -n kube-system").arg(pod.name));
        }
        for command in commands {
            eprintln!("--- {command}\n{}", command.attempt().unwrap_or_else(|failure| failure));
        }
        eprintln!("--- ledgers");
        pool::all_ports().iter().for_each(|port| eprintln!("{port:?}"));
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let failed = thread::panicking();
        let mut clean = true;
        // A step that fails must not keep the later ones from running.
        let mut step = |work: Box<dyn FnOnce() + '_>| clean &= catch_unwind(AssertUnwindSafe(work)).is_ok();
        if failed {
            step(Box::new(|| self.describe()));
        }
        if self.is_exclusive() {
            rig().neutron.heal();
            rig().octavia.heal();
            rig().api.heal();
        }
        step(Box::new(|| self.delete_pods()));
        self.undo.take().into_iter().rev().for_each(&mut step);
        let (namespaces, undo_last) = (self.namespaces.take(), self.undo_last.take());
        step(Box::new(|| namespaces.iter().for_each(Namespace::delete)));
        if !undo_last.is_empty() {
            step(Box::new(|| namespaces.iter().for_each(Namespace::await_gone)));
        }
        undo_last.into_iter().rev().for_each(&mut step);
        if self.is_exclusive() {
            step(Box::new(workload::await_all));
        }
        assert!(clean || failed, "the test passed, but its clean-up failed");
    }
}
