//! Octavia's resources, cut down to the fields in use.
//!
//! What an API version lacks, and what is `null`, reads as the empty value.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer};

use crate::call::or_empty;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct LoadBalancer {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub provider: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub provisioning_status: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub vip_address: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub vip_subnet_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub vip_port_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub additional_vips: Vec<AdditionalVip>,
    /// In UTC, without a zone: `2025-04-02T09:30:00`.
    #[serde(default, deserialize_with = "or_empty")]
    pub created_at: String,
    /// Like `created_at`, or empty until the first change.
    #[serde(default, deserialize_with = "or_empty")]
    pub updated_at: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub admin_state_up: bool,
    #[serde(default, deserialize_with = "or_empty")]
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct AdditionalVip {
    #[serde(default, deserialize_with = "or_empty")]
    pub ip_address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Listener {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub protocol: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub provisioning_status: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub protocol_port: u16,
    pub default_pool_id: Option<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub admin_state_up: bool,
    /// Empty if it admits everyone.
    #[serde(default, deserialize_with = "or_empty")]
    pub allowed_cidrs: Vec<String>,
    pub timeout_client_data: Option<u32>,
    pub timeout_member_data: Option<u32>,
    pub default_tls_container_ref: Option<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub sni_container_refs: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Pool {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub protocol: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub lb_algorithm: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub provisioning_status: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub admin_state_up: bool,
    pub session_persistence: Option<Persistence>,
    pub healthmonitor_id: Option<String>,
    #[serde(default, deserialize_with = "ids")]
    pub members: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Persistence {
    #[serde(default, deserialize_with = "or_empty", rename = "type")]
    pub kind: String,
    pub persistence_timeout: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Member {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub address: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub subnet_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub weight: u32,
    #[serde(default, deserialize_with = "or_empty")]
    pub provisioning_status: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub protocol_port: u16,
    #[serde(default, deserialize_with = "or_empty")]
    pub admin_state_up: bool,
}

/// A listener or a pool, and whose it is.
#[derive(Deserialize)]
pub(super) struct Child<T> {
    #[serde(default, deserialize_with = "or_empty")]
    pub loadbalancers: Vec<Id>,
    #[serde(flatten)]
    pub resource: T,
}

#[derive(Deserialize)]
pub(super) struct Id {
    pub id: String,
}

pub(super) fn ids<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<String>, D::Error> {
    Ok(Option::<Vec<Id>>::deserialize(deserializer)?.into_iter().flatten().map(|each| each.id).collect())
}

#[derive(Deserialize)]
pub(super) struct Provider {
    pub name: String,
}
