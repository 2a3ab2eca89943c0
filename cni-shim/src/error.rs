//! Errors, as the CNI specification reports them.

use serde_json::{Value, json};

use crate::version::Version;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    IncompatibleVersion = 1,
    UnknownContainer = 3,
    InvalidEnvironment = 4,
    Io = 5,
    Undecodable = 6,
    InvalidConfig = 7,
    TryAgainLater = 11,
    /// For STATUS: ADD cannot work now, but running pods keep their network.
    NotAvailable = 50,
    Internal = 999,
}

#[derive(Debug)]
pub struct Error {
    code: Code,
    message: String,
    details: Option<String>,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), details: None }
    }

    pub fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    pub fn with_details(self, details: impl Into<String>) -> Self {
        Self { details: Some(details.into()), ..self }
    }

    pub fn to_json(&self, version: Version) -> Value {
        let mut error =
            json!({ "cniVersion": version.name(), "code": self.code as u32, "msg": self.message });
        if let Some(details) = &self.details {
            error["details"] = json!(details);
        }
        error
    }
}
