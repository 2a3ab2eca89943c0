//! Calls to the Kubernetes API.

mod client;
pub mod events;
pub mod finalizers;
pub mod gate;
mod nesting;
pub mod quota;

pub use self::client::*;
