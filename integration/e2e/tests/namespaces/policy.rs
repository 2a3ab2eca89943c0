//! NetworkPolicy, judged by the packets that get through.

mod changes;
mod first_packet;
mod inspection;
mod services;
mod specs;
mod tables;
mod with_settings;
mod world;
