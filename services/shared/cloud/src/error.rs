//! What went wrong, in the terms that decide what a caller does next.

use std::fmt;
use std::time::Duration;

use reqwest::StatusCode;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) const NOT_IN_CATALOG: &str = "EndpointNotFound";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The service itself says that the resource does not exist. A proxy's 404 is `Unavailable`.
    NotFound,
    OverQuota,
    NoAddressLeft,
    /// Another port has the address or the MAC that was asked for.
    AddressTaken,
    Conflict,
    /// The resource has changed since the given revision.
    Stale,
    Forbidden,
    Unauthorized,
    Invalid,
    /// The service, or the provider behind it, cannot do this.
    Unsupported,
    Unavailable,
    /// The settings are wrong, or do not fit this cloud.
    Config,
}

impl ErrorKind {
    /// What a status means when the body adds nothing.
    pub(crate) fn of(status: StatusCode) -> ErrorKind {
        match status.as_u16() {
            401 => ErrorKind::Unauthorized,
            403 => ErrorKind::Forbidden,
            409 => ErrorKind::Conflict,
            412 => ErrorKind::Stale,
            404 | 408 | 429 => ErrorKind::Unavailable,
            300..400 => ErrorKind::Config,
            400..=499 => ErrorKind::Invalid,
            501 => ErrorKind::Unsupported,
            _ => ErrorKind::Unavailable,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) text: String,
    pub(crate) status: Option<StatusCode>,
    /// The service's own name for the fault, such as `PortNotFound`.
    pub(crate) fault: Option<String>,
    pub(crate) may_have_applied: bool,
    /// Set when another try may soon fare better: the least time to wait for it.
    pub(crate) retry_after: Option<Duration>,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a write may have taken effect all the same: after a timeout, a lost reply, a 5xx or an
    /// unreadable success. Never true of a read.
    pub fn may_have_applied(&self) -> bool {
        self.may_have_applied
    }

    /// Whether the cloud lacks the extension, or does not open it to this account.
    pub fn is_unknown_or_forbidden(&self) -> bool {
        matches!(self.status, Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND))
    }

    pub fn is_not_in_catalog(&self) -> bool {
        self.kind == ErrorKind::Config && self.is(NOT_IN_CATALOG)
    }

    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Error {
        let text = text.into();
        Error { kind, text, status: None, fault: None, may_have_applied: false, retry_after: None }
    }

    pub(crate) fn config(text: impl Into<String>) -> Error {
        Error::new(ErrorKind::Config, text)
    }

    pub(crate) fn into_kind(self, kind: ErrorKind) -> Error {
        Error { kind, ..self }
    }

    pub(crate) fn is(&self, fault: &str) -> bool {
        self.fault.as_deref() == Some(fault)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {}

/// An error with its causes: reqwest's own text says only that a request failed.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
