//! Named conditions behind `/ready`, `/alive`, `/advice` and gRPC health. A probe only reads them, so it costs no call.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use axum::{Router, http::StatusCode, routing::get};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::process::runtime_dir;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// The service is well, but something around it is not. `kuryr doctor` asks.
    Advice,
    /// The service cannot do its work now.
    Ready,
    /// Not ready, and a restart may help. Never used for a fault of the cloud or the API server.
    Alive,
}

const MOST_TROUBLES: usize = 12;
const TROUBLE_CHARS: usize = 600;

type Failures = BTreeMap<String, (Probe, String)>;

type Report = Box<dyn Fn() -> Vec<String> + Send>;

#[derive(Clone, Default)]
pub struct Health {
    failures: watch::Sender<Failures>,
    reports: Arc<Mutex<Vec<Report>>>,
    pub(crate) dir: Arc<OnceLock<PathBuf>>,
}

#[derive(Clone)]
pub struct Condition {
    health: Health,
    name: String,
    probe: Probe,
}

impl Health {
    /// A condition of `probe`. The service is not ready until it is first set.
    pub fn condition(&self, name: impl Into<String>, probe: Probe) -> Condition {
        let name = name.into();
        self.failures
            .send_modify(|failures| drop(failures.insert(name.clone(), (Probe::Ready, "starting".into()))));
        Condition { health: self.clone(), name, probe }
    }

    /// The reasons why the probe fails, one a line.
    pub fn check(&self, probe: Probe) -> Result<(), String> {
        let failures = self.failures.borrow();
        let failing = failures.iter().filter(|(_, (of, _))| *of >= probe);
        let lines: Vec<_> = failing.map(|(name, (_, reason))| format!("{name}: {reason}")).collect();
        if lines.is_empty() { Ok(()) } else { Err(lines.join("\n")) }
    }

    /// Adds to `troubles`. No probe shows it, since pods can read those, and this may name other tenants' objects.
    pub fn report<T: IntoIterator<Item = String>>(&self, report: impl Fn() -> T + Send + 'static) {
        self.reports.lock().push(Box::new(move || report().into_iter().collect()));
    }

    /// All that is not well, one a line, for `kuryr status`.
    pub(crate) fn troubles(&self) -> String {
        let reports = Vec::from_iter(self.reports.lock().iter().flat_map(|report| report()));
        let lines = self.check(Probe::Advice).err().into_iter().chain(reports).take(MOST_TROUBLES);
        Vec::from_iter(lines.map(|line| String::from_iter(line.chars().take(TROUBLE_CHARS)))).join("\n")
    }

    /// A successor on this host is probed at our port, and replaces us only once it passes.
    fn answer(&self, probe: Probe) -> Result<(), String> {
        let is_awaited = || self.dir.get().is_some_and(|dir| runtime_dir::has_successor(dir));
        self.check(probe).or_else(|why| if probe == Probe::Ready && is_awaited() { Ok(()) } else { Err(why) })
    }

    pub(crate) fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.failures.subscribe()
    }

    pub(crate) fn router(&self) -> Router {
        let answer = |probe| {
            let health = self.clone();
            get(move || async move {
                match health.answer(probe) {
                    Ok(()) => (StatusCode::OK, "ok".to_owned()),
                    Err(reasons) => (StatusCode::INTERNAL_SERVER_ERROR, reasons),
                }
            })
        };
        Router::new()
            .route("/advice", answer(Probe::Advice))
            .route("/ready", answer(Probe::Ready))
            .route("/alive", answer(Probe::Alive))
    }
}

impl Condition {
    pub fn pass(&self) {
        self.health.failures.send_if_modified(|failures| {
            let changed = failures.remove(&self.name).is_some();
            if changed {
                tracing::info!("{}: ok", self.name);
            }
            changed
        });
    }

    /// Logs the reason too, if it is news.
    pub fn fail(&self, reason: impl Display) {
        let failure = (self.probe, format!("{reason:#}"));
        self.health.failures.send_if_modified(|failures| {
            let changed = failures.get(&self.name) != Some(&failure);
            if changed {
                tracing::warn!("{}: {}", self.name, failure.1);
                failures.insert(self.name.clone(), failure);
            }
            changed
        });
    }

    pub fn set<T>(&self, result: &Result<T, impl Display>) {
        match result {
            Ok(_) => self.pass(),
            Err(reason) => self.fail(reason),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_that_starts_or_lost_the_cloud_is_alive_but_not_ready() {
        let health = Health::default();
        let (cloud, switch) =
            (health.condition("cloud", Probe::Ready), health.condition("switch", Probe::Alive));
        assert_eq!(health.check(Probe::Ready), Err("cloud: starting\nswitch: starting".into()));
        cloud.fail("down");
        assert_eq!(health.check(Probe::Alive), Ok(()));
        cloud.pass();
        switch.fail("lost");
        assert_eq!(health.check(Probe::Alive), Err("switch: lost".into()));
        assert_eq!(health.check(Probe::Ready), Err("switch: lost".into()));
        switch.pass();
        assert_eq!(health.check(Probe::Ready), Ok(()));
    }
}
