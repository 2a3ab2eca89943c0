//! Services on the node, with packets of both families. Each behaviour runs twice: in a namespace with no
//! NetworkPolicy, and in one that is closed to all but its own pods. No Service here has a load balancer.
//!
//! What counts single packets stays on one worker, for the reason given at `Pings`.
//!
//! As in `cluster`, the workers get their own ports from Kuryr. docs/proxy.md pairs these tests with Kubernetes'
//! conformance tests.

/// Makes the two tests of each function.
macro_rules! open_and_under_policy {
    ($($name:ident $(: $slow:ident)?),* $(,)?) => {$(
        mod $name {
            use super::$name as body;
            open_and_under_policy!(@ $($slow)?);
        }
    )*};
    (@) => { open_and_under_policy!(@ [open false, under_policy true]); };
    (@ slow) => { open_and_under_policy!(@ [] [open false, under_policy true]); };
    (@ slow_open) => { open_and_under_policy!(@ [under_policy true] [open false]); };
    (@ slow_under_policy) => { open_and_under_policy!(@ [open false] [under_policy true]); };
    (@ [$($name:ident $policed:literal),*] $($slow:tt)?) => {
        $(#[test]
        #[ignore = "needs the lab"]
        fn $name() {
            body(&crate::world::World::shared($policed));
        })*
        $(mod slow {
            use super::body;
            open_and_under_policy!(@ $slow);
        })?
    };
}

mod backends;
mod choice;
mod conformance;
mod datagrams;
mod node_ports;
mod operating;
mod policy;
mod world;
