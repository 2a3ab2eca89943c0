//! One test's turn in the lab.

use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use serde_json::{Value, json};

use crate::{
    command::kubectl,
    kube,
    node::Node,
    pod::{Pod, PodSpec},
    proxy::{ApiProxy, NeutronProxy, OctaviaProxy},
    rig::rig,
    stock,
    traces::Collector,
    wait::{eventually, such_that},
    workload::{self, WORKLOADS},
};

pub(crate) const NAMESPACE_PREFIX: &str = "e2e-";

static TURNS: RwLock<()> = RwLock::new(());

enum Turn {
    Shared { _guard: RwLockReadGuard<'static, ()> },
    Exclusive { _guard: RwLockWriteGuard<'static, ()> },
}

/// Gives a test a namespace and a running Kuryr, and cleans up after it, also if it fails.
pub struct Lab {
    pub namespace: String,
    undo: RefCell<Vec<Box<dyn FnOnce()>>>,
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

    fn enter(turn: Turn) -> Self {
        let request = json!({"metadata": {"generateName": NAMESPACE_PREFIX}});
        let namespace = kube::name(&kube::create("/api/v1/namespaces", &request)).to_owned();
        let lab = Self { namespace, undo: RefCell::default(), turn };
        let account = format!("/api/v1/namespaces/{}/serviceaccounts/default", lab.namespace);
        eventually("the namespace admits pods", || such_that(kube::get(&account), Value::is_object));
        lab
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

    pub fn pod(&self, name: &str) -> PodSpec {
        PodSpec::new(&self.namespace, name)
    }

    /// Creates an ordinary pod, and does not wait.
    pub fn start(&self, name: &str, node: Node) -> Pod {
        self.pod(name).on(node).create()
    }

    /// Does not wait.
    pub fn delete_pods(&self) {
        kube::delete(&format!("/api/v1/namespaces/{}/pods?gracePeriodSeconds=1", self.namespace));
    }

    fn describe(&self) {
        let mut commands = vec![
            kubectl("get pods --all-namespaces -o wide"),
            kubectl("get events --sort-by .metadata.creationTimestamp -n").arg(&self.namespace),
        ];
        for pod in WORKLOADS.into_iter().flat_map(|workload| workload.pods()) {
            commands.push(kubectl("logs --tail 30 -n kube-system").arg(pod.name));
        }
        for command in commands {
            eprintln!("--- {command}\n{}", command.attempt().unwrap_or_else(|failure| failure));
        }
        eprintln!("--- ledgers");
        stock::all_ports().iter().for_each(|port| eprintln!("{port:?}"));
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
        step(Box::new(|| kube::delete(&format!("/api/v1/namespaces/{}", self.namespace))));
        if self.is_exclusive() {
            step(Box::new(workload::await_all));
        }
        assert!(clean || failed, "the test passed, but its clean-up failed");
    }
}
