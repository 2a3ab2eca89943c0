//! Named conditions behind `/ready`, `/alive`, `/advice` and gRPC health. A probe only reads them, so it costs no call.

use std::{collections::BTreeMap, fmt::Display};

use axum::{Router, http::StatusCode, routing::get};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// The service is well, but something around it is not. `kuryr doctor` asks.
    Advice,
    /// The service cannot do its work now.
    Ready,
    /// Not ready, and a restart may help. Never used for a fault of the cloud or the API server.
    Alive,
}

type Failures = BTreeMap<String, (Probe, String)>;

#[derive(Clone, Default)]
pub struct Health(watch::Sender<Failures>);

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
        self.0.send_modify(|failures| drop(failures.insert(name.clone(), (Probe::Ready, "starting".into()))));
        Condition { health: self.clone(), name, probe }
    }

    /// The reasons why the probe fails, one a line.
    pub fn check(&self, probe: Probe) -> Result<(), String> {
        let failures = self.0.borrow();
        let failing = failures.iter().filter(|(_, (of, _))| *of >= probe);
        let lines: Vec<_> = failing.map(|(name, (_, reason))| format!("{name}: {reason}")).collect();
        if lines.is_empty() { Ok(()) } else { Err(lines.join("\n")) }
    }

    pub(crate) fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.0.subscribe()
    }

    pub(crate) fn router(&self) -> Router {
        let answer = |probe| {
            let health = self.clone();
            get(move || async move {
                match health.check(probe) {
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
        self.health.0.send_if_modified(|failures| {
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
        self.health.0.send_if_modified(|failures| {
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
