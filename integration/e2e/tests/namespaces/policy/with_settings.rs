//! Settings beyond the profile's. Only the last of these, by name, goes back to the standard ones.

mod address_groups;
mod amphora;
mod namespace_driver;
