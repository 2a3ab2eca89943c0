//! A Service's load balancer and floating IP.
//!
//! ```text
//! need ─> desired ─> decide (source_filter, pace, plan) ─> steps ─> balancer, floating, record
//! ```
//!
//! `controller` reads what `decide` needs, and carries its steps out. All up to the steps is pure.

mod balancer;
pub mod controller;
mod decide;
mod desired;
mod floating;
pub mod need;
mod pace;
mod plan;
mod record;
mod source_filter;
mod state;
pub mod sweep;
