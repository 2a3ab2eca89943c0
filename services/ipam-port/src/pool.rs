//! Port pools: the idle ports that each node keeps, so that pods start with no call to the cloud.

pub mod budget;
pub mod refresh;
pub mod sizes;
pub mod tally;
