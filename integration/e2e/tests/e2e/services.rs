//! Services on Octavia, with the OVN provider unless a test says otherwise. Pods and nodes bypass Octavia, so
//! these tests call from a VM, or from outside.

mod amphora;
mod backends;
mod choice;
mod floating;
mod gates;
mod neighbours;
mod outages;
mod ownership;
mod repair;
mod traffic;
mod writes;
