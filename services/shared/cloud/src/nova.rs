//! The Nova calls in use: plugging a port into a server, and taking it out.

use std::time::Duration;

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use crate::call::{Call, Fault, Service};
use crate::client::Client;
use crate::{Error, ErrorKind, Priority};

const NOVA: Service =
    Service { name: "nova", catalog_type: "compute", version: "v2.1", links_keep_filters: true, fault };
/// Nova answers when the hypervisor has plugged the device.
const PLUG_TIME: Duration = Duration::from_secs(60);

pub struct Nova {
    pub(crate) client: Client,
    pub(crate) priority: Priority,
}

impl Nova {
    pub async fn attach_interface(&self, server: &str, port: &str) -> Result<(), Error> {
        let mut call = self.call(Method::POST, &["servers", server, "os-interface"]);
        (call.body, call.extra_time) = (Some(json!({"interfaceAttachment": {"port_id": port}})), PLUG_TIME);
        self.client.send(&call).await.map(drop)
    }

    /// Nova finishes this after it has answered. Succeeds also if the server lacks the port, or is gone.
    pub async fn detach_interface(&self, server: &str, port: &str) -> Result<(), Error> {
        match self.client.send(&self.call(Method::DELETE, &["servers", server, "os-interface", port])).await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    fn call(&self, method: Method, path: &[&str]) -> Call {
        Call::new(NOVA, self.priority, method, "interface", path)
    }
}

/// The one key of the body names the fault.
fn fault(status: StatusCode, body: &[u8]) -> Option<Fault> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let (name, details) = body.as_object()?.iter().next()?;
    let kind = if name == "itemNotFound" { ErrorKind::NotFound } else { ErrorKind::of(status) };
    Some(Fault { kind, name: Some(name.clone()), message: details["message"].as_str()?.to_owned() })
}
