//! The client against a scripted cloud on loopback, for what a real one does not do on demand.

mod calls;
mod fake;
mod floating;
mod login;
mod octavia;
mod tls;
