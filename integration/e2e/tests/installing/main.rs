//! The ways in which Kuryr comes to a cluster. Each test needs a fresh lab with no pod network, and uses it up.

mod distributions;
mod init;
mod kubeadm;
mod legacy;

mod shop;
mod steps;
mod takeover;
mod upgrade;

use kuryr_integration::newcomer::SLOW;
