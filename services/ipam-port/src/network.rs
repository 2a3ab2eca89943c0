//! Namespaces' networks: which KuryrNetworks there must be, and each one's life.

pub mod controller;
mod growth;
pub mod namespace;
