//! Keeps one login for all callers, in step with the files that it came from.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::keystone::{self, Login};
use crate::metrics::Metrics;
use crate::profile::Profile;
use crate::wire::Wire;
use crate::{Error, ErrorKind};

/// Reads the `[neutron]` section afresh. It is called about once a second while there are requests, and
/// after a 401. If it fails, the settings in use are kept.
pub type Settings = Arc<dyn Fn() -> Result<kuryr_config::Neutron, String> + Send + Sync>;

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after refused credentials, which Keystone may count towards a lockout, and between renewals.
const LOGIN_PAUSE: Duration = Duration::from_secs(5);

/// Between tries of new credentials that were refused. A lockout would end the old login too.
const TRIAL_PAUSE: Duration = Duration::from_secs(60);
/// How long a call waits to learn whether new settings work.
const TRIAL_WAIT: Duration = Duration::from_secs(2);
/// Work that fails is repeated sooner than this, so an older failure has no more bearing.
const OUTAGE_MEMORY: Duration = Duration::from_secs(45);

pub(crate) struct Access {
    pub wire: Wire,
    /// `None` if they never change.
    settings: Option<Settings>,
    metrics: Metrics,
    account: Mutex<Arc<Account>>,
    /// Changed settings, until Keystone has accepted them.
    candidate: Mutex<Option<Arc<Account>>>,
    /// Each service whose last call went unserved.
    outages: Mutex<BTreeMap<&'static str, (Instant, String)>>,
    reloaded_at: Mutex<Instant>,
    /// Why the last reload failed. Held throughout a reload, so an older one cannot overtake a newer.
    reload_problem: Mutex<Option<String>>,
}

/// One version of the settings, and the login made with it.
struct Account {
    profile: Profile,
    http: reqwest::Client,
    wire: Wire,
    metrics: Metrics,
    login: Mutex<Option<Arc<Login>>>,
    /// Held while logging in.
    last_failure: Arc<tokio::sync::Mutex<Option<Failure>>>,
}

struct Failure {
    at: Instant,
    error: Error,
}

impl Access {
    pub fn new(
        section: &kuryr_config::Neutron,
        settings: Option<Settings>,
        wire: Wire,
        metrics: Metrics,
    ) -> Result<Access, Error> {
        let account = Account::new(Profile::load(section)?, wire.clone(), metrics.clone())?;
        let (account, reloaded_at) = (Mutex::new(account), Mutex::new(Instant::now()));
        let (candidate, outages, reload_problem) = Default::default();
        Ok(Access { wire, settings, metrics, account, candidate, outages, reloaded_at, reload_problem })
    }

    pub async fn login(self: &Arc<Self>) -> Result<Arc<Login>, Error> {
        if self.claim_reload() {
            self.reload().await;
        }
        self.working_login().await
    }

    async fn working_login(&self) -> Result<Arc<Login>, Error> {
        match self.account().login().await {
            Err(_) if self.try_candidate(LOGIN_PAUSE).await.is_ok_and(|adopted| adopted) => {
                self.account().login().await
            }
            login => login,
        }
    }

    /// Says whether it has replaced the account in use. A refusal stands for `pause`.
    async fn try_candidate(&self, pause: Duration) -> Result<bool, Error> {
        let Some(candidate) = self.candidate.lock().clone() else { return Ok(false) };
        if let Some(Failure { at, error }) = &*candidate.last_failure.lock().await
            && at.elapsed() < if error.kind == ErrorKind::Unauthorized { pause } else { LOGIN_PAUSE }
        {
            return Err(error.clone());
        }
        candidate.clone().login().await?;
        let mut waiting = self.candidate.lock();
        if waiting.take_if(|it| Arc::ptr_eq(it, &candidate)).is_some() {
            *self.account.lock() = candidate;
            tracing::info!("the cloud settings have changed; the new ones are in use");
        }
        Ok(true)
    }

    /// Fails while the files have settings that cannot be used. With no files, it never ends.
    pub async fn adopt_new_settings(self: &Arc<Self>) -> Result<(), String> {
        if self.settings.is_none() {
            std::future::pending::<()>().await;
        }
        self.reload().await;
        self.reload_problem.lock().clone().map_or(Ok(()), Err)?;
        self.try_candidate(TRIAL_PAUSE).await.map(drop).map_err(|error| error.to_string())
    }

    pub fn note_outcome(&self, service: &'static str, error: Option<&Error>) {
        match error.filter(|it| matches!(it.kind, ErrorKind::Unavailable | ErrorKind::Unauthorized)) {
            Some(error) => self.outages.lock().insert(service, (Instant::now(), error.to_string())),
            None => self.outages.lock().remove(service),
        };
    }

    pub fn outages(&self) -> Vec<String> {
        let outages = self.outages.lock();
        let recent = outages.iter().filter(|(_, (at, _))| at.elapsed() < OUTAGE_MEMORY);
        recent.map(|(service, (_, error))| format!("the last call to {service} failed: {error}")).collect()
    }

    /// A login in place of one that a service has rejected. All who saw the rejection share it.
    pub async fn replace(self: &Arc<Self>, rejected: &Arc<Login>) -> Result<Arc<Login>, Error> {
        let account = self.account();
        let is_rejected = |login: &Arc<Login>| Arc::ptr_eq(login, rejected);
        if account.login.lock().as_ref().is_some_and(is_rejected) {
            // The token is dropped only after the reload, or others would log in with a replaced password.
            self.reload().await;
            if account.login.lock().take_if(|login| is_rejected(login)).is_some() {
                tracing::info!("the cloud rejected the token; logging in again");
            }
        }
        self.working_login().await
    }

    fn account(&self) -> Arc<Account> {
        self.account.lock().clone()
    }

    fn claim_reload(&self) -> bool {
        let mut reloaded_at = self.reloaded_at.lock();
        let due = reloaded_at.elapsed() >= RELOAD_INTERVAL;
        if due {
            *reloaded_at = Instant::now();
        }
        due
    }

    async fn reload(self: &Arc<Self>) {
        let Some(settings) = self.settings.clone() else { return };
        let this = self.clone();
        let reload = tokio::task::spawn_blocking(move || {
            let mut known = this.reload_problem.lock();
            let is_new = this.read_files(&settings);
            let problem = is_new.as_ref().err().map(ToString::to_string);
            if let Some(problem) = problem.as_ref().filter(|&problem| known.as_ref() != Some(problem)) {
                tracing::warn!("keeping the cloud settings in use, as the new ones are unusable: {problem}");
            }
            *known = problem;
            is_new.unwrap_or_default()
        });
        match reload.await {
            Ok(true) => {
                let this = self.clone();
                let _ =
                    timeout(TRIAL_WAIT, tokio::spawn(async move { this.try_candidate(TRIAL_PAUSE).await }))
                        .await;
            }
            Ok(false) => {}
            Err(error) => tracing::warn!("the cloud settings were not reloaded: {error}"),
        }
    }

    /// Says whether they have settings that are yet to be tried.
    fn read_files(&self, settings: &Settings) -> Result<bool, Error> {
        let profile = Profile::load(&settings().map_err(Error::config)?)?;
        let mut candidate = self.candidate.lock();
        if profile == self.account().profile {
            *candidate = None;
        } else if candidate.as_ref().is_none_or(|it| it.profile != profile) {
            *candidate = Some(Account::new(profile, self.wire.clone(), self.metrics.clone())?);
            return Ok(true);
        }
        Ok(false)
    }
}

impl Account {
    fn new(profile: Profile, wire: Wire, metrics: Metrics) -> Result<Arc<Account>, Error> {
        let http = profile.http_client()?;
        let (login, last_failure) = Default::default();
        Ok(Arc::new(Account { profile, http, wire, metrics, login, last_failure }))
    }

    async fn login(self: Arc<Self>) -> Result<Arc<Login>, Error> {
        let asked_at = Instant::now();
        if let Some(login) = self.cached() {
            if login.renew_at <= asked_at {
                self.renew();
            }
            return Ok(login);
        }
        let mut failure = self.last_failure.lock().await;
        if let Some(login) = self.cached() {
            return Ok(login);
        }
        // Those who waited for an attempt share its failure, rather than each waiting out a timeout in turn.
        if let Some(Failure { at, error }) = &*failure
            && (*at > asked_at || (error.kind == ErrorKind::Unauthorized && at.elapsed() < LOGIN_PAUSE))
        {
            return Err(error.clone());
        }
        self.log_in(&mut failure).await
    }

    fn cached(&self) -> Option<Arc<Login>> {
        self.login.lock().clone().filter(|login| Instant::now() < login.expires_at)
    }

    /// Renews in the background: while the old token lasts, a slow or absent Keystone holds nobody up.
    fn renew(self: Arc<Self>) {
        let Ok(mut failure) = self.last_failure.clone().try_lock_owned() else { return };
        if failure.as_ref().is_none_or(|failure| failure.at.elapsed() >= LOGIN_PAUSE) {
            tokio::spawn(async move {
                if let Err(error) = self.log_in(&mut failure).await {
                    tracing::warn!("cannot renew the token, which is still valid: {error}");
                }
            });
        }
    }

    async fn log_in(&self, failure: &mut Option<Failure>) -> Result<Arc<Login>, Error> {
        match keystone::log_in(&self.profile, &self.http, &self.wire, &self.metrics).await {
            Ok(login) => {
                *failure = None;
                Ok(self.login.lock().insert(Arc::new(login)).clone())
            }
            Err(mut error) => {
                // It becomes the error of a call that was never sent, and that got no status.
                error.may_have_applied = false;
                error.status = None;
                *failure = Some(Failure { at: Instant::now(), error: error.clone() });
                Err(error)
            }
        }
    }
}
