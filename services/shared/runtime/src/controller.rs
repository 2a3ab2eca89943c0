//! What the services that reconcile have in common.

pub mod orphans;
pub mod queue;
pub mod start;
pub mod takeover;
