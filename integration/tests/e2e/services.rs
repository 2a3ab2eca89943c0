//! Services on Octavia, with the OVN provider unless a test says otherwise.

mod amphora;
mod backends;
mod floating;
mod outages;
mod ownership;
mod repair;
mod traffic;
mod writes;
