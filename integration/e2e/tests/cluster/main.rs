//! What a whole cluster needs of its network. `integration/test` runs these last, under the profile `namespaces`.
//!
//! The workers lose the ports that the lab gave them, until it goes down, and get theirs from Kuryr.

mod boot;
mod dns;
mod host;
mod machine;
mod node_life;
mod node_ports;
mod quotas;
mod restore;
mod uninstall;
mod webhooks;
mod with_settings;
