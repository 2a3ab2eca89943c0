//! How a service's replicas split its work.

pub mod lease;
pub mod shards;
