//! The ways in which Kuryr comes to a cluster. Each test needs a fresh lab with no pod network, and uses it up.

mod init;
mod legacy;
mod shop;
mod steps;
mod takeover;
mod upgrade;

/// `within` for a wait on the original or on a guest, which take their time.
const SLOW: u64 = 300;
