//! A load balancer as Octavia has it.

use std::collections::BTreeSet;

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

    /// Takes parts for failed that have stayed pending under a load balancer that is not: those in `stuck`, and all
    /// if they are overdue. Leaves their IDs there.
    pub fn give_up_on(&mut self, stuck: &mut BTreeSet<String>, are_overdue: bool) {
        if self.balancer.provisioning_status.starts_with("PENDING") {
            return;
        }
        let mut parts =
            Vec::from_iter(self.listeners.iter_mut().map(|it| (&it.id, &mut it.provisioning_status)));
        for (pool, members) in &mut self.pools {
            parts.push((&pool.id, &mut pool.provisioning_status));
            parts.extend(members.iter_mut().map(|it| (&it.id, &mut it.provisioning_status)));
        }
        parts.retain(|(id, status)| status.starts_with("PENDING") && (are_overdue || stuck.contains(*id)));
        *stuck = parts.iter().map(|(id, _)| (*id).clone()).collect();
        parts.into_iter().for_each(|(_, status)| *status = "ERROR".into());
    }

    /// Adds the failed pools to `pools`, and takes a member of each of those for failed, which gets it a batch.
    pub fn doubt_members(&mut self, pools: &mut BTreeSet<String>) {
        for (pool, members) in &mut self.pools {
            pools.extend(failed(&pool.provisioning_status).then(|| pool.id.clone()));
            let member = members
                .first_mut()
                .filter(|it| pools.contains(&pool.id) && it.provisioning_status == "ACTIVE");
            member.into_iter().for_each(|it| it.provisioning_status = "ERROR".into());
        }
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

/// ERROR says only that a change has failed.
pub fn serves_despite_failure(balancer: &LoadBalancer) -> bool {
    failed(&balancer.provisioning_status)
        && ["ONLINE", "DEGRADED"].contains(&balancer.operating_status.as_str())
}

pub fn failed(provisioning_status: &str) -> bool {
    provisioning_status == "ERROR"
}
