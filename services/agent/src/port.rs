//! A port's life on the node.

pub mod cni;
pub mod controller;
mod host;
pub mod leftovers;
mod multus;
