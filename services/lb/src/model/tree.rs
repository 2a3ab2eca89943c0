//! A load balancer as Octavia has it.

use kuryr_cloud::octavia::{Listener, LoadBalancer, Member, Pool};

/// A load balancer with its parts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    pub balancer: LoadBalancer,
    pub listeners: Vec<Listener>,
    pub pools: Vec<(Pool, Vec<Member>)>,
}

impl Tree {
    pub fn has_failed(&self) -> bool {
        failed(&self.balancer.provisioning_status)
    }

    /// The first part that Octavia is still working on. The parts of a failed create stay pending for good.
    pub fn pending(&self) -> Option<&str> {
        if self.has_failed() {
            return None;
        }
        let pools = self.pools.iter().map(|(pool, _)| &pool.provisioning_status);
        let members = self.pools.iter().flat_map(|(_, members)| members).map(|it| &it.provisioning_status);
        let listeners = self.listeners.iter().map(|listener| &listener.provisioning_status);
        let mut states =
            [&self.balancer.provisioning_status].into_iter().chain(listeners).chain(pools).chain(members);
        states.find(|state| state.starts_with("PENDING")).map(String::as_str)
    }

    pub fn listener(&self, protocol: &str, port: u16) -> Option<&Listener> {
        self.listeners.iter().find(|it| it.protocol_port == port && it.protocol == protocol)
    }

    pub fn pool_of(&self, listener: &Listener) -> Option<&(Pool, Vec<Member>)> {
        self.pools.iter().find(|(pool, _)| listener.default_pool_id.as_ref() == Some(&pool.id))
    }
}

pub fn failed(provisioning_status: &str) -> bool {
    provisioning_status == "ERROR"
}
