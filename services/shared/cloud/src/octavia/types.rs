//! Octavia's resources, cut down to the fields in use.
//!
//! What an API version lacks, and what is `null`, reads as the empty value.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer};

use crate::call::{or_empty, resources};

resources! {
    pub struct LoadBalancer {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
        pub project_id: String,
        pub provider: String,
        pub provisioning_status: String,
        pub operating_status: String,
        pub vip_address: String,
        pub vip_subnet_id: String,
        pub vip_port_id: String,
        pub additional_vips: Vec<AdditionalVip>,
        /// In UTC, without a zone: `2025-04-02T09:30:00`.
        pub created_at: String,
        /// Like `created_at`, or empty until the first change.
        pub updated_at: String,
        pub admin_state_up: bool,
        pub tags: Vec<String>,
    }

    pub struct AdditionalVip {
        ..
        pub ip_address: String,
    }

    pub struct Listener {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
        pub protocol: String,
        pub provisioning_status: String,
        pub operating_status: String,
        pub protocol_port: u16,
        pub default_pool_id: Option<String>,
        pub admin_state_up: bool,
        /// Empty if it admits everyone.
        pub allowed_cidrs: Vec<String>,
        pub timeout_client_data: Option<u32>,
        pub timeout_member_data: Option<u32>,
        pub default_tls_container_ref: Option<String>,
        pub sni_container_refs: Vec<String>,
    }

    pub struct Pool {
        pub id: String,
        #[serde(default, deserialize_with = "ids")]
        pub members: BTreeSet<String>,
        ..
        pub name: String,
        pub protocol: String,
        pub lb_algorithm: String,
        pub description: String,
        pub provisioning_status: String,
        pub operating_status: String,
        pub admin_state_up: bool,
        pub session_persistence: Option<Persistence>,
        pub healthmonitor_id: Option<String>,
    }

    pub struct Persistence {
        ..
        #[serde(rename = "type")]
        pub kind: String,
        pub persistence_timeout: Option<u32>,
    }

    pub struct Member {
        pub id: String,
        ..
        pub name: String,
        pub address: String,
        pub subnet_id: String,
        pub weight: u32,
        pub provisioning_status: String,
        pub protocol_port: u16,
        pub admin_state_up: bool,
    }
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
