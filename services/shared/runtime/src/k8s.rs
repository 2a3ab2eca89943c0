//! Calls to the Kubernetes API.

mod client;
pub mod events;
pub mod finalizers;
pub mod gate;

pub use self::client::*;
