//! What the services that reconcile have in common.

pub mod orphans;
pub mod queue;
mod runner;
pub mod start;
pub mod takeover;

pub use self::{
    queue::Outcome,
    runner::{Context, Controller, Handle},
};
