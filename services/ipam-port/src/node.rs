//! A node's ports. This is where a pod gets its own: `plan/serve.rs` picks it, and `controller` writes the ledger.
//!
//! ```text
//! barrier ─> plan ─> the ledger is stored ─> jobs, audit ─> Neutron
//!             ^─────────── state <── findings ───┘
//! ```
//!
//! `plan` and `state` are pure.

mod audit;
mod barrier;
pub mod controller;
pub mod jobs;
pub mod plan;
pub mod state;
