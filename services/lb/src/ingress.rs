//! The HTTP router: one Octavia load balancer that leads Ingresses' and Routes' hosts and paths straight to pods.
//!
//! ```text
//! hosts ─┬─> pools ─────────────────────────────┬─> table ─> plan ─> Octavia
//!        └─> certificates ─> vault ─> Barbican ─┘
//! ```
//!
//! `controller` ties these together. Only it and its parts do I/O.

mod bodies;
mod certificates;
pub mod controller;
mod hosts;
mod key_pair;
mod layout;
mod pattern;
mod plan;
mod pools;
mod table;
#[cfg(test)]
mod tests;
