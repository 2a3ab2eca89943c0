//! Settings beyond the profile's. Tests start in the order of their names, which here needs the fewest deployments.

mod adopted_ports;
mod all_options;
mod ipv6;
mod spares;
mod subnet_mapping;
