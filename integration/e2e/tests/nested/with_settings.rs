//! Settings beyond the profile's.

mod activation;
mod macvlan;
mod mixed;
mod regions;
