//! Logs in to Keystone.
//!
//! The `openstack` crate's own login types lack trusts and user IDs, and hold on to a revoked token. So its
//! session is given an [`AuthType`] that is one token with its catalog, and is replaced with that token.

use std::time::Duration;

use async_trait::async_trait;
use openstack::auth::AuthType;
use openstack::session::Session;
use openstack::{EndpointFilters, Error as SessionError};
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use tokio::time::Instant;

use crate::call::{Call, Fault, Service};
use crate::credentials::Credentials;
use crate::exchange::exchange;
use crate::metrics::Metrics;
use crate::profile::{Profile, web_url};
use crate::wire::Wire;
use crate::{Error, ErrorKind, Priority, error::Result};

pub(crate) const KEYSTONE: Service =
    Service { name: "keystone", catalog_type: "identity", version: "v3", links_keep_filters: true, fault };

/// How long before its end a token is renewed, unless that is over half its life.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// A clock that runs ahead must not cause a login for each call. A token that ends sooner gets a 401.
const SHORTEST_LIFE: Duration = Duration::from_secs(60);

/// What the token says of its holder.
#[derive(Clone, Debug, Default)]
pub struct Account {
    /// Empty if the token has another scope.
    pub project: String,
    pub roles: Vec<String>,
    pub user: String,
    /// The login is an application credential.
    pub is_delegated: bool,
}

pub(crate) struct Login {
    pub session: Session,
    pub auth_url: String,
    pub account: Account,
    /// The deadline of one try.
    pub timeout: Duration,
    pub renew_at: Instant,
    pub expires_at: Instant,
}

#[tracing::instrument(name = "keystone login", skip_all, fields(otel.kind = "client"))]
pub(crate) async fn log_in(
    profile: &Profile,
    http: &Client,
    wire: &Wire,
    metrics: &Metrics,
) -> Result<Login> {
    let mut call = Call::new(KEYSTONE, Priority::Urgent, Method::POST, "token", &["auth", "tokens"]);
    let url = call.url(profile.auth_url.clone())?;
    let request = match &profile.credentials {
        Credentials::Request(body) => http.post(url.clone()).json(body),
        Credentials::Token(token) => {
            call.method = Method::GET;
            let token = secret_header(token).ok_or_else(|| Error::config("token has a control character"))?;
            http.get(url.clone()).header("x-auth-token", token.clone()).header("x-subject-token", token)
        }
    };
    let reply = exchange(&call, &url, request, profile.timeout, wire, metrics).await?;
    let issued: Issued = call.read(&reply, "token")?;
    let secret = reply.header("x-subject-token").and_then(secret_header);
    let secret = secret.ok_or_else(|| call.unreadable(&reply, "it has no X-Subject-Token header"))?;

    let token = Token { secret, catalog: issued.catalog.unwrap_or_default() };
    let session = Session::new_with_client(http.clone(), token).await;
    let mut session = session.map_err(|cause| call.error(ErrorKind::Config, cause))?;
    *session.endpoint_filters_mut() = profile.endpoints.clone();
    let network = profile.network_endpoint.clone().map(|url| ("network".into(), url));
    session.endpoint_overrides_mut().extend(network);

    let life = Duration::try_from(issued.expires_at.duration_since(jiff::Timestamp::now()));
    let life = life.unwrap_or_default().max(SHORTEST_LIFE);
    let expires_at = Instant::now() + life;
    let renew_at = expires_at - RENEWAL_MARGIN.min(life / 2);
    let account = Account {
        user: issued.user["id"].as_str().unwrap_or_default().to_owned(),
        is_delegated: !issued.application_credential.is_null(),
        project: issued.project["id"].as_str().unwrap_or_default().to_owned(),
        roles: issued.roles.iter().filter_map(|role| role["name"].as_str()).map(str::to_owned).collect(),
    };
    Ok(Login {
        session,
        auth_url: profile.auth_url.to_string(),
        account,
        timeout: profile.timeout,
        renew_at,
        expires_at,
    })
}

fn secret_header(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn fault(status: StatusCode, body: &[u8]) -> Option<Fault> {
    let body: serde_json::Value = serde_json::from_slice(body).ok()?;
    let message = body["error"]["message"].as_str()?.to_owned();
    // A failed login reaches the caller of any service, who must not take it for a verdict on a resource.
    let kind = match status.as_u16() {
        401 | 403 | 404 => ErrorKind::Unauthorized,
        400 => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    Some(Fault { kind, name: None, message })
}

#[derive(Deserialize)]
struct Issued {
    expires_at: jiff::Timestamp,
    catalog: Option<Vec<CatalogEntry>>,
    #[serde(default)]
    project: serde_json::Value,
    #[serde(default)]
    user: serde_json::Value,
    #[serde(default)]
    application_credential: serde_json::Value,
    #[serde(default)]
    roles: Vec<serde_json::Value>,
}

#[derive(Debug, Deserialize)]
struct CatalogEntry {
    #[serde(rename = "type")]
    service_type: Option<String>,
    #[serde(default)]
    endpoints: Vec<Endpoint>,
}

#[derive(Debug, Deserialize)]
struct Endpoint {
    interface: String,
    region_id: Option<String>,
    region: Option<String>,
    url: String,
}

impl Endpoint {
    fn region(&self) -> Option<&str> {
        self.region_id.as_deref().or(self.region.as_deref())
    }

    fn matches(&self, filters: &EndpointFilters) -> bool {
        filters.interfaces.iter().any(|interface| *interface == self.interface)
            && filters.region.as_deref().is_none_or(|region| self.region() == Some(region))
    }
}

/// `Debug` hides the secret, which is marked as sensitive.
#[derive(Debug)]
struct Token {
    secret: HeaderValue,
    catalog: Vec<CatalogEntry>,
}

#[async_trait]
impl AuthType for Token {
    async fn authenticate(&self, _: &Client, request: RequestBuilder) -> openstack::Result<RequestBuilder> {
        Ok(request.header("x-auth-token", self.secret.clone()))
    }

    async fn get_endpoint(
        &self,
        _: &Client,
        service: &str,
        filters: &EndpointFilters,
    ) -> openstack::Result<Url> {
        let entries = self.catalog.iter().filter(|entry| entry.service_type.as_deref() == Some(service));
        let offered: Vec<_> = entries.flat_map(|entry| &entry.endpoints).collect();
        let problem = match offered.iter().find(|endpoint| endpoint.matches(filters)) {
            Some(endpoint) => match web_url("the catalog's endpoint", &endpoint.url) {
                Ok(url) => return Ok(url),
                Err(error) => error.to_string(),
            },
            None if self.catalog.is_empty() => {
                "the token has no catalog; set project_name or project_id".into()
            }
            None => {
                let describe =
                    |e: &&Endpoint| format!("{} in {}", e.interface, e.region().unwrap_or("no region"));
                let offered: Vec<_> = offered.iter().map(describe).collect();
                format!(
                    "no {service} endpoint fits endpoint_type and region_name; the catalog has {offered:?}"
                )
            }
        };
        Err(SessionError::new(openstack::ErrorKind::EndpointNotFound, problem))
    }

    /// A token cannot be extended; [`crate::access`] replaces the whole session.
    async fn refresh(&self, _: &Client) -> Result<(), SessionError> {
        Ok(())
    }
}
