//! Ingresses and Routes under the lab profile `ingress`, seen from outside. `integration/test` runs these.
//!
//! A cluster has one router, so the tests run one at a time. Each starts without one, and sees that it goes.

mod certificates;
mod changes;
mod policy;
mod routes;
mod traffic;
mod world;
