//! Kuryr under the lab profile `nested`, seen from outside: node3 is a VM, and the account is a plain member.
//!
//! Tests start in the order of their names, which here needs the fewest deployments.

mod clouds;
mod forwarding;
mod subports;
mod trunks;
mod with_settings;

/// `within` for a wait on the guest or on many calls, which can take several times as long as elsewhere.
const SLOW: u64 = 300;
