//! The ways in which Kuryr comes to a cluster. Each test needs a fresh lab with no pod network, and uses it up.

mod connectivity;
mod distributions;
mod init;
mod kubeadm;
mod legacy;
mod pages;

mod shop;
mod steps;
mod takeover;
mod upgrade;

use kuryr_integration::newcomer::SLOW;
