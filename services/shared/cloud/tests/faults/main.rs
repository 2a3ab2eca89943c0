//! The client against a scripted cloud on loopback, for what a real one does not do on demand.

mod calls;
mod fake;
mod login;
mod tls;
