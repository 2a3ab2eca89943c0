//! The result of ADD, in the shape that each version of the specification gives it.

use kuryr_proto::{
    AddResponse, Route,
    add_response::{InterfaceAddress, Link},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::version::Version;

/// `RT_SCOPE_LINK`
const SCOPE_LINK: u8 = 253;

/// Entries stay plain JSON, so that those of earlier plugins pass through unchanged.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct CniResult {
    interfaces: Vec<Value>,
    ips: Vec<Value>,
    routes: Vec<Value>,
    dns: Dns,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Dns {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nameservers: Vec<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl CniResult {
    /// Adds what the agent has made in `netns`.
    pub fn extend(mut self, version: Version, netns: &str, mut added: AddResponse) -> Value {
        let extra = std::mem::take(&mut added.extra);
        [added].into_iter().chain(extra).for_each(|interface| self.add(version, netns, interface));
        self.others.insert("cniVersion".into(), version.name().into());
        json!(self)
    }

    fn add(&mut self, version: Version, netns: &str, added: AddResponse) {
        self.interfaces.extend(added.host.map(|link| interface(version, link, None)));
        let index = added.pod.is_some().then_some(self.interfaces.len());
        self.interfaces.extend(added.pod.map(|link| interface(version, link, Some(netns))));
        self.ips.extend(added.addresses.into_iter().map(|address| ip(version, address, index)));
        self.routes.extend(added.routes.into_iter().map(|added| route(version, added)));
        for nameserver in added.nameservers {
            if !self.dns.nameservers.contains(&nameserver) {
                self.dns.nameservers.push(nameserver);
            }
        }
    }
}

fn interface(version: Version, link: Link, sandbox: Option<&str>) -> Value {
    present(json!({
        "name": link.name,
        "mac": link.mac,
        "mtu": (version >= Version::V1_1_0 && link.mtu > 0).then_some(link.mtu),
        "sandbox": sandbox,
    }))
}

fn ip(version: Version, ip: InterfaceAddress, interface: Option<usize>) -> Value {
    let family = if ip.address.contains(':') { "6" } else { "4" };
    present(json!({
        "version": (version < Version::V1_0_0).then_some(family),
        "address": ip.address,
        "gateway": ip.gateway,
        "interface": interface,
    }))
}

fn route(version: Version, route: Route) -> Value {
    present(json!({
        "dst": route.destination,
        "gw": route.gateway,
        "scope": (version >= Version::V1_1_0 && route.gateway.is_empty()).then_some(SCOPE_LINK),
    }))
}

/// Drops the fields that have no value. Protobuf gives those as empty strings, which are no addresses.
fn present(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null() && value != "");
    }
    object
}
