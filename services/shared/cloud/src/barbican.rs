//! The Barbican calls in use. A secret belongs to the project of the account that stores it.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{Call, Fault, Service, or_empty};
use crate::client::Client;
use crate::{Error, ErrorKind, Marked, Owned, Priority};

const BARBICAN: Service = Service {
    name: "barbican",
    catalog_type: "key-manager",
    version: "v1",
    links_keep_filters: false,
    fault,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Secret {
    /// The URL by which Octavia names it.
    #[serde(rename = "secret_ref")]
    pub reference: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
}

impl Marked for Secret {
    fn id(&self) -> &str {
        &self.reference
    }

    fn description(&self) -> &str {
        &self.name
    }
}

/// Every call fails as `Config` if the catalog has no Barbican.
#[derive(Clone)]
pub struct Barbican(pub(crate) Client);

impl Barbican {
    /// All whose names start so.
    pub async fn secrets(&self, prefix: &str) -> Result<Vec<Secret>, Error> {
        let mut all = Vec::<Secret>::new();
        loop {
            // The name is an SQL pattern, and the link to the next page drops it.
            let query =
                [("name", format!("{prefix}%")), ("limit", "100".into()), ("offset", all.len().to_string())];
            let call = Call {
                query: query.map(|(key, value)| (key.into(), value)).into(),
                ..call(Method::GET, &[])
            };
            let reply = self.0.send(&call).await?;
            let (page, total): (Vec<Secret>, usize) =
                (call.read(&reply, "secrets")?, call.read(&reply, "total")?);
            let is_last = page.is_empty() || all.len() + page.len() >= total;
            all.extend(page);
            if is_last {
                all.retain(|secret| secret.name.starts_with(prefix));
                return Ok(all);
            }
        }
    }

    pub async fn store(&self, name: &str, payload: &[u8]) -> Result<Secret, Error> {
        let body = json!({
            "name": name,
            "payload": BASE64_STANDARD.encode(payload),
            "payload_content_type": "application/octet-stream",
            "payload_content_encoding": "base64",
        });
        let reference =
            self.0.fetch(&Call { body: Some(body), ..call(Method::POST, &[]) }, "secret_ref").await?;
        Ok(Secret { reference, name: name.to_owned() })
    }

    /// Succeeds also if it is already gone.
    pub async fn delete(&self, secret: &Owned<Secret>) -> Result<(), Error> {
        let id = secret.reference.rsplit('/').next().unwrap_or_default();
        match self.0.send(&call(Method::DELETE, &[id])).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

fn call(method: Method, path: &[&str]) -> Call {
    Call::new(BARBICAN, Priority::Urgent, method, "secret", &[&["secrets"], path].concat())
}

fn fault(status: StatusCode, body: &[u8]) -> Option<Fault> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let description = body["description"].as_str()?;
    let (kind, message) = match status.as_u16() {
        // It may quote the request, which holds a key.
        400 => (ErrorKind::Invalid, "the request is not valid"),
        403 if description.starts_with("Quota") => (ErrorKind::OverQuota, description),
        404 if description.contains("Secret not found") => (ErrorKind::NotFound, description),
        _ => (ErrorKind::of(status), description),
    };
    Some(Fault { kind, name: None, message: message.to_owned() })
}
