//! Services on the node, with packets of both families. Each behaviour runs twice: in a namespace with no
//! NetworkPolicy, and in one that is closed to all but its own pods. No Service here has a load balancer.
//!
//! What counts single packets stays on one worker, for the reason given at `Pings`.
//!
//! As in `cluster`, the workers get their own ports from Kuryr. docs/proxy.md pairs these tests with Kubernetes'
//! conformance tests.

/// Makes the two tests of each function.
macro_rules! open_and_under_policy {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            #[ignore = "needs the lab"]
            fn open() {
                super::$name(&crate::world::World::shared(false));
            }

            #[test]
            #[ignore = "needs the lab"]
            fn under_policy() {
                super::$name(&crate::world::World::shared(true));
            }
        }
    )*};
}

mod backends;
mod choice;
mod conformance;
mod datagrams;
mod node_ports;
mod operating;
mod policy;
mod world;
