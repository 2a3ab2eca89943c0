//! Gives pods their Neutron ports.
