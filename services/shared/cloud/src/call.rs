//! One request to a service, and what its reply means.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use openstack::session::ServiceType;
use reqwest::header::RETRY_AFTER;
use reqwest::{Method, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Error, ErrorKind, Reply, Silence, error::Result};

/// The members of a reply, each still as text.
type Members<'a> = HashMap<String, &'a RawValue>;

/// Who goes first when the cloud is busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// A pod waits for the result.
    Urgent,
    /// Filling port pools, sweeping and deleting.
    Background,
}

/// What sets one OpenStack service apart.
#[derive(Clone, Copy)]
pub(crate) struct Service {
    pub name: &'static str,
    pub catalog_type: &'static str,
    /// The path segment of the API version in use.
    pub version: &'static str,
    /// Whether the link to the next page of a listing repeats the filters.
    pub links_keep_filters: bool,
    /// Reads an error reply, if it is in the service's own format.
    pub fault: fn(StatusCode, &[u8]) -> Option<Fault>,
}

pub(crate) struct Fault {
    pub kind: ErrorKind,
    pub name: Option<String>,
    pub message: String,
}

impl ServiceType for Service {
    fn catalog_type(&self) -> &'static str {
        self.catalog_type
    }

    /// Discovery costs a call and follows links that are often wrong behind a proxy.
    fn version_discovery_supported(&self) -> bool {
        false
    }
}

#[derive(Clone)]
pub(crate) struct Call {
    pub service: Service,
    /// In place of the session's endpoint for the service.
    pub endpoint: Option<String>,
    pub priority: Priority,
    pub method: Method,
    /// The kind of resource, as a metric label: never an ID.
    pub resource: &'static str,
    pub path: Vec<String>,
    pub query: Vec<(String, String)>,
    pub body: Option<Value>,
    pub if_match: Option<String>,
    /// Added to the deadline of each try.
    pub extra_time: Duration,
}

impl Call {
    pub fn new(
        service: Service,
        priority: Priority,
        method: Method,
        resource: &'static str,
        path: &[&str],
    ) -> Call {
        Call {
            service,
            endpoint: None,
            priority,
            method,
            resource,
            path: path.iter().map(|&segment| segment.to_owned()).collect(),
            query: Vec::new(),
            body: None,
            if_match: None,
            extra_time: Duration::ZERO,
        }
    }

    /// Whether it may be sent again when the outcome is unknown. A create would make a second resource, and a
    /// conditional update would trip over its own first try.
    pub fn is_repeatable(&self) -> bool {
        self.method.is_idempotent() && self.if_match.is_none()
    }

    /// The address under `endpoint`, which may or may not end in a version.
    pub fn url(&self, mut endpoint: Url) -> Result<Url> {
        // Such a segment would vanish, and the call would hit the collection.
        if self.path.iter().any(|segment| matches!(segment.as_str(), "" | "." | "..")) {
            return Err(self.error(ErrorKind::Invalid, "an ID is empty or malformed"));
        }
        let is_version =
            |segment: &str| segment.strip_prefix('v').is_some_and(|number| number.parse::<f32>().is_ok());
        let mut tail = endpoint.path().trim_end_matches('/').rsplit('/').map(is_version);
        // Older catalogs put the project's ID after Nova's version.
        let (versioned, complete) = (tail.next() == Some(true), tail.next() == Some(true));
        {
            let unusable = |()| self.error(ErrorKind::Config, "the endpoint is not a web address");
            let mut path = endpoint.path_segments_mut().map_err(unusable)?;
            path.pop_if_empty();
            if versioned {
                path.pop();
            }
            path.extend((versioned || !complete).then_some(self.service.version)).extend(&self.path);
        }
        if !self.query.is_empty() {
            endpoint.query_pairs_mut().extend_pairs(&self.query);
        }
        Ok(endpoint)
    }

    pub fn error(&self, kind: ErrorKind, cause: impl fmt::Display) -> Error {
        Error::new(kind, format!("{self}: {cause}"))
    }

    /// No whole reply came.
    pub fn unanswered(&self, url: &Url, Silence { cause, malformed, unsent, late }: Silence) -> Error {
        if malformed {
            return self.error(ErrorKind::Invalid, cause);
        }
        let server = url.origin().ascii_serialization();
        let mut error = self.error(ErrorKind::Unavailable, format!("no reply from {server}: {cause}"));
        error.may_have_applied = !unsent && !self.method.is_safe();
        // A server too busy to answer in time is not helped by the same request again.
        error.retry_after = (unsent || !late).then_some(Duration::ZERO);
        error
    }

    /// The reply is not a success.
    pub fn refused(&self, reply: &Reply) -> Error {
        let status = reply.status;
        let fault = (self.service.fault)(status, &reply.body).unwrap_or_else(|| Fault {
            kind: ErrorKind::of(status),
            name: None,
            message: match reply.header("location") {
                Some(location) => format!("redirects to {location} are not followed"),
                None => String::from_utf8_lossy(&reply.body).into_owned(),
            },
        });
        let name = fault.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        let cause = format!("{status}: {name}{}{}", one_line(&fault.message), reply.request_id());
        let mut error = self.error(fault.kind, cause);
        error.status = Some(status);
        error.fault = fault.name;
        let broke = status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED;
        error.may_have_applied = broke && !self.method.is_safe();
        if broke || status == StatusCode::TOO_MANY_REQUESTS {
            error.retry_after = Some(pause_asked(reply).unwrap_or_default());
        }
        error
    }

    /// The member `key` of a successful reply.
    pub fn read<T: DeserializeOwned>(&self, reply: &Reply, key: &str) -> Result<T> {
        self.member(reply, &self.members(reply)?, key)
    }

    pub fn members<'a>(&self, reply: &'a Reply) -> Result<Members<'a>> {
        serde_json::from_slice(&reply.body).map_err(|cause| self.unreadable(reply, cause))
    }

    pub fn member<T: DeserializeOwned>(&self, reply: &Reply, members: &Members, key: &str) -> Result<T> {
        serde_json::from_str(members.get(key).map_or("null", |member| member.get()))
            .map_err(|cause| self.unreadable(reply, format!("{key}: {cause}")))
    }

    pub fn unreadable(&self, reply: &Reply, cause: impl fmt::Display) -> Error {
        let cause = format!("{}, but the reply is unreadable: {cause}{}", reply.status, reply.request_id());
        let mut error = self.error(ErrorKind::Unavailable, cause);
        error.may_have_applied = !self.method.is_safe();
        error
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} /{}", self.service.name, self.method, self.path.join("/"))
    }
}

/// In seconds, or as a date, which is held against the server's own clock.
fn pause_asked(reply: &Reply) -> Option<Duration> {
    let date = |text| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok();
    let asked = reply.header(RETRY_AFTER.as_str())?;
    asked.parse().ok().map(Duration::from_secs).or_else(|| {
        let now = reply.header("date").and_then(date).unwrap_or_else(jiff::Timestamp::now);
        date(asked)?.duration_since(now).try_into().ok()
    })
}

/// Reads `null` as the empty value.
pub(crate) fn or_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Declares what a service sends. The fields after `..` read as empty if they are missing or `null`.
macro_rules! resources {
    ($($(#[$doc:meta])* pub struct $name:ident {
        $($(#[$attribute:meta])* $visibility:vis $field:ident: $type:ty,)*
        .. $($(#[$lenient_attribute:meta])* pub $lenient:ident: $lenient_type:ty,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
        pub struct $name {
            $($(#[$attribute])* $visibility $field: $type,)*
            $(#[serde(default, deserialize_with = "crate::call::or_empty")]
            $(#[$lenient_attribute])* pub $lenient: $lenient_type,)*
        }
    )*};
}
pub(crate) use resources;

/// A proxy's error page must fit in a log line or an Event.
fn one_line(text: &str) -> String {
    let words: Vec<_> =
        text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|w| !w.is_empty()).collect();
    words.join(" ").chars().take(400).collect()
}
