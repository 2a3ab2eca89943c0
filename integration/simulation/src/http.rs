//! Requests and answers as the fakes see them.

use reqwest::Url;
use serde_json::Value;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    pub path: Vec<String>,
    pub query: Vec<(String, String)>,
    pub body: Value,
    pub content_type: String,
    pub if_match: Option<String>,
    pub token: String,
}

impl Request {
    /// `target` is a path with its query.
    pub fn new(method: &str, target: &str, body: Value) -> Self {
        let url = Url::parse("http://any.test").and_then(|base| base.join(target)).expect("a path");
        let path = url.path().split('/').filter(|part| !part.is_empty()).map(String::from).collect();
        Self {
            method: method.into(),
            path,
            query: url.query_pairs().into_owned().collect(),
            body,
            ..Self::default()
        }
    }

    pub fn received(method: &http::Method, target: &str, headers: &http::HeaderMap, body: &[u8]) -> Self {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).map(String::from);
        Self {
            content_type: header("content-type").unwrap_or_default(),
            if_match: header("if-match"),
            token: header("x-auth-token").unwrap_or_default(),
            ..Self::new(method.as_str(), target, serde_json::from_slice(body).unwrap_or_default())
        }
    }

    pub fn segments(&self) -> Vec<&str> {
        self.path.iter().map(String::as_str).collect()
    }

    pub fn param(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// 0 if there is none.
    pub fn number(&self, name: &str) -> u64 {
        self.param(name).and_then(|it| it.parse().ok()).unwrap_or(0)
    }

    pub fn is_write(&self) -> bool {
        self.method != "GET"
    }
}

impl std::fmt::Display for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} /{}", self.method, self.path.join("/"))
    }
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
}

/// The error is a response too.
pub type Answer<T = Response> = Result<T, Response>;

impl Response {
    pub fn new(status: u16, body: &Value) -> Self {
        Self { status, body: serde_json::to_string(body).expect("JSON") }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }

    pub fn is_success(&self) -> bool {
        self.status < 300
    }
}

/// Copies the fields of `change` into `target`.
pub fn overlay(target: &mut Value, change: &Value) {
    for (key, value) in change.as_object().into_iter().flatten() {
        target[key] = value.clone();
    }
}

pub fn uuid(dice: &mut fastrand::Rng) -> String {
    let hex = format!("{:032x}", dice.u128(..));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

/// To the second, as both APIs keep it.
pub fn stamp() -> String {
    format!("{:.0}", kuryr_runtime::process::clock::now())
}
