//! Policies, judged by the packets that get through.

mod changes;
mod first_packet;
mod guardrails;
mod inspection;
mod services;
mod specs;
mod tables;
mod vms;
mod with_settings;
mod world;
