//! Keystone and Neutron clients.
