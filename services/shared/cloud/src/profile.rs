//! All that it takes to reach the cloud, checked, with the content of every file that it depends on. Two
//! profiles are equal exactly when nothing needs reloading.

use std::fs;
use std::path::Path;
use std::time::Duration;

use openstack::{EndpointFilters, InterfaceType};
use reqwest::{Certificate, Identity, Url, redirect};

use crate::credentials::{Credentials, required};
use crate::error::with_causes;
use crate::options::Options;
use crate::{Error, clouds_yaml};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Below Apache's keep-alive of five seconds: a create sent down a closing connection has no known outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(PartialEq)]
pub(crate) struct Profile {
    pub auth_url: Url,
    pub credentials: Credentials,
    pub endpoints: EndpointFilters,
    pub network_endpoint: Option<Url>,
    pub timeout: Duration,
    authorities: Option<Pem>,
    identity: Option<Pem>,
    insecure: bool,
}

#[derive(PartialEq)]
struct Pem {
    /// The option and path, for messages.
    source: String,
    content: Vec<u8>,
}

impl Profile {
    pub fn load(section: &kuryr_config::Neutron) -> Result<Profile, Error> {
        let mut options = Options::from(section);
        if let Some(cloud) = &section.cloud {
            let region = section.region_name.as_deref();
            options = options.over(clouds_yaml::load(cloud, section.clouds_file.as_deref(), region)?);
        }
        let mut endpoints = EndpointFilters::default();
        endpoints.set_interfaces(interface(options.interface.as_deref())?);
        endpoints.region = options.region_name.filter(|region| !region.is_empty());
        let network_endpoint = options.network_endpoint_override.as_deref();
        Ok(Profile {
            auth_url: web_url("auth_url", required(&options.auth.auth_url, "auth_url")?)?,
            credentials: Credentials::new(options.auth_type.as_deref(), &options.auth)?,
            endpoints,
            network_endpoint: network_endpoint.map(|url| web_url("endpoint_override", url)).transpose()?,
            timeout: options.api_timeout.map_or(Ok(DEFAULT_TIMEOUT), timeout)?,
            authorities: options.cacert.map(|path| Pem::read("cafile", &path)).transpose()?,
            identity: identity(options.cert.as_deref(), options.key.as_deref())?,
            insecure: options.insecure == Some(true) || options.verify == Some(false),
        })
    }

    pub fn http_client(&self) -> Result<reqwest::Client, Error> {
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("kuryr/", env!("CARGO_PKG_VERSION")))
            // A redirect would carry the token or the password to wherever it points.
            .redirect(redirect::Policy::none())
            // It must fire before the deadline does, which cannot tell that nothing was sent.
            .connect_timeout(CONNECT_TIMEOUT.min(self.timeout / 2))
            .pool_idle_timeout(IDLE_TIMEOUT)
            .danger_accept_invalid_certs(self.insecure);
        if let Some(pem) = &self.authorities {
            let bundle = Certificate::from_pem_bundle(&pem.content).ok().filter(|bundle| !bundle.is_empty());
            let bundle = bundle.ok_or_else(|| pem.lacks("PEM certificates"))?;
            // As in other OpenStack clients, the file replaces the system's authorities.
            builder = builder.tls_built_in_root_certs(false);
            builder = bundle.into_iter().fold(builder, reqwest::ClientBuilder::add_root_certificate);
        }
        if let Some(pem) = &self.identity {
            let identity = Identity::from_pem(&pem.content);
            builder = builder
                .identity(identity.map_err(|_| pem.lacks("a PEM certificate and its unencrypted key"))?);
        }
        builder.build().map_err(|error| {
            let files: Vec<_> =
                self.authorities.iter().chain(&self.identity).map(|pem| &pem.source).collect();
            Error::config(format!("cannot set up TLS with {files:?}: {}", with_causes(&error)))
        })
    }
}

impl Pem {
    fn read(option: &str, path: &Path) -> Result<Pem, Error> {
        let source = format!("{option} {}", path.display());
        let content =
            fs::read(path).map_err(|error| Error::config(format!("cannot read {source}: {error}")))?;
        Ok(Pem { source, content })
    }

    fn lacks(&self, expected: &str) -> Error {
        Error::config(format!("{}: expected {expected}", self.source))
    }
}

/// The client certificate and its key, which may share a file.
fn identity(cert: Option<&Path>, key: Option<&Path>) -> Result<Option<Pem>, Error> {
    match (cert, key) {
        (None, None) => Ok(None),
        (None, Some(_)) => Err(Error::config("keyfile is set without certfile")),
        (Some(cert), None) => Pem::read("certfile", cert).map(Some),
        (Some(cert), Some(key)) => {
            let (cert, key) = (Pem::read("certfile", cert)?, Pem::read("keyfile", key)?);
            let source = format!("{} and {}", cert.source, key.source);
            Ok(Some(Pem { source, content: [cert.content, key.content].join(&b'\n') }))
        }
    }
}

fn interface(name: Option<&str>) -> Result<InterfaceType, Error> {
    let Some(name) = name else { return Ok(InterfaceType::Public) };
    name.parse()
        .map_err(|_| Error::config(format!("endpoint_type is {name:?}; expected public, internal or admin")))
}

fn timeout(seconds: f64) -> Result<Duration, Error> {
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| Error::config(format!("timeout is {seconds}; expected seconds above zero")))
}

pub(crate) fn web_url(what: &str, text: &str) -> Result<Url, Error> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::config(format!("{what} is {text:?}; expected an http:// or https:// URL")))
}
