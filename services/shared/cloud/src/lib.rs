//! Access to an OpenStack cloud: one Keystone session and one kind of request stack.
//!
//! ```text
//! Neutron, Octavia ─> retry ─> admission (priority, slots, rate) ─> transport (token, deadline, metrics) ─> cloud
//! ```
//!
//! Only the public modules know about a particular service. Octavia and Barbican have their own slots.
//! `ownership` and `adoption` say what may be deleted.

pub mod abilities;
mod access;
mod admission;
mod adoption;
pub mod barbican;
mod call;
mod client;
mod clouds_yaml;
mod credentials;
mod error;
mod exchange;
pub mod identity;
mod keystone;
mod metrics;
pub mod neutron;
pub mod nova;
pub mod octavia;
mod options;
mod ownership;
mod profile;
mod retry;
pub mod shares;
mod transport;
mod wire;

use std::sync::Arc;

use prometheus_client::registry::Registry;

use crate::access::Access;
use crate::admission::Gate;
use crate::client::Client;
pub use crate::clouds_yaml::{export, exported};
pub use crate::error::{Error, ErrorKind};
pub use crate::keystone::Account;
use crate::metrics::Metrics;
use crate::neutron::{KnownExtensions, Neutron};
use crate::nova::Nova;
use crate::octavia::Octavia;
pub use crate::ownership::{Mark, Marked, Owned, Ownership};
#[cfg(feature = "simulation")]
pub use crate::wire::Server;
use crate::wire::Wire;
pub use crate::wire::{Reply, Silence};
pub use crate::{access::Settings, call::Priority};
pub use options::Delegation;

/// Which cloud a service calls.
#[derive(Clone)]
pub enum Origin {
    /// That of `[neutron]` in these files, which are followed for new credentials.
    Files(kuryr_config::Sources),
    #[cfg(feature = "simulation")]
    Simulated(Box<kuryr_config::Neutron>, Server),
}

/// A cloud. Clones share the token and the request limits.
#[derive(Clone)]
pub struct Cloud {
    access: Arc<Access>,
    client: Client,
    extensions: KnownExtensions,
    metrics: Metrics,
}

impl Cloud {
    /// Checks the settings and the files that they name, without calling the cloud.
    ///
    /// The request limits are read once, here; all else follows the files.
    pub fn new(settings: Settings, registry: &mut Registry) -> Result<Cloud, Error> {
        Self::with(&settings().map_err(Error::config)?, Some(settings), Wire::Network, registry)
    }

    fn with(
        section: &kuryr_config::Neutron,
        settings: Option<Settings>,
        wire: Wire,
        registry: &mut Registry,
    ) -> Result<Cloud, Error> {
        let metrics = Metrics::default();
        let access = Arc::new(Access::new(section, settings, wire, metrics.clone())?);
        metrics.register(registry);
        let gate = Gate::new(section.max_concurrent_requests, section.max_requests_per_second);
        let client = Client::new(access.clone(), gate, metrics.clone());
        Ok(Cloud { access, client, extensions: KnownExtensions::default(), metrics })
    }

    pub fn open(origin: Origin, registry: &mut Registry) -> Result<Cloud, Error> {
        match origin {
            Origin::Files(sources) => {
                let load = move || sources.load().map(|config| config.neutron).map_err(|it| it.to_string());
                Self::new(Arc::new(load), registry)
            }
            #[cfg(feature = "simulation")]
            Origin::Simulated(section, server) => Self::with(&section, None, Wire::Memory(server), registry),
        }
    }

    pub fn neutron(&self, priority: Priority) -> Neutron {
        Neutron::new(self.client.clone(), priority, self.extensions.clone())
    }

    /// It shares Neutron's limits.
    pub fn nova(&self, priority: Priority) -> Nova {
        Nova { client: self.client.clone(), priority }
    }

    /// Each call makes a new limit on concurrent requests, so call it once and clone the result.
    pub fn octavia(&self, limit_and_url: &kuryr_config::OctaviaDefaults) -> Octavia {
        let gate = Gate::new(limit_and_url.max_concurrent_requests, None);
        let client = Client::new(self.access.clone(), gate, self.metrics.clone());
        Octavia::new(client, limit_and_url.endpoint_override.clone())
    }

    /// One call at a time, apart from the other services' limits.
    pub fn barbican(&self) -> barbican::Barbican {
        barbican::Barbican(Client::new(self.access.clone(), Gate::new(1, None), self.metrics.clone()))
    }

    pub async fn identity(&self) -> Result<identity::Identity, Error> {
        let client = Client::new(self.access.clone(), Gate::new(1, None), self.metrics.clone());
        let login = self.access.login().await?;
        Ok(identity::Identity { client, auth_url: login.auth_url.clone(), account: login.account.clone() })
    }

    /// Changes to the login that the files now have, once it works. Until then this fails, and the old one serves.
    pub async fn adopt_new_settings(&self) -> Result<(), String> {
        self.access.adopt_new_settings().await
    }

    /// Gives a function that names the services whose last call went unserved.
    pub fn outages(&self) -> impl Fn() -> Vec<String> + use<> {
        let access = self.access.clone();
        move || access.outages()
    }

    /// Has or gets a valid token. Nothing is sent while a fresh one is cached.
    pub async fn authenticate(&self) -> Result<Account, Error> {
        Ok(self.access.login().await?.account.clone())
    }
}
