//! Policies that the original has served. Its one group for each is retired like any of ours: ports swap it for
//! ours in one update, and it goes when none has it. Edited in place, it would lose its rules for the uncovered
//! direction before the ports had the group that replaces them.

pub mod preview;

use std::time::Duration;

use kuryr_cloud::abilities::OVN;
use kuryr_config::Config;
use kuryr_proto::{NetworkPolicy, Pod};
use kuryr_records::group_set::Owner;

use crate::index::{Index, peers::Peers, within};

/// After this, one node that cannot be audited holds up no policy any longer.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Addresses come from the ledgers, and rules that were written before those are whole would shut peers out.
fn lacks_peers(index: &Index, policy: &NetworkPolicy) -> bool {
    let is_unlisted = |pod: &Pod| !pod.addresses.is_empty() && index.holding(pod).is_none();
    index.pods_in(&policy.namespace).any(is_unlisted)
        || policy.rules().any(|rule| Peers::new(index, policy, rule).pods().into_iter().any(is_unlisted))
}

/// The original admitted all amphorae. We admit those whose addresses lb has recorded.
fn lacks_amphorae(index: &Index, policy: &NetworkPolicy) -> bool {
    within(&index.services, &policy.namespace).any(|service| {
        let record = index.balancers.get(&kuryr_proto::ObjectName::new(&service.namespace, &service.name));
        let mut backends = service.ports.iter().flat_map(|port| index.backends(service, port));
        record.is_some_and(|record| record.provider != OVN && record.guarded_addresses.is_empty())
            && backends.any(|backend| backend.pod.is_some_and(|pod| policy.selects(pod)))
    })
}

/// Whether an owner's first groups or sources must wait for the other services' takeover.
pub fn is_awaited(index: &Index, config: &Config, owner: &Owner) -> bool {
    let Some(name) = index.names.get(owner) else { return false };
    let mut taken_over = within(&index.policies, &name.namespace).filter(|policy| policy.has_finalizer);
    match owner {
        Owner::Service(_) => taken_over.any(|policy| lacks_peers(index, policy)),
        Owner::Policy(uid) => taken_over.find(|policy| policy.uid == *uid).is_some_and(|policy| {
            let guards = policy.ingress.is_some() && config.octavia_defaults.enforce_sg_rules;
            lacks_peers(index, policy) || (guards && lacks_amphorae(index, policy))
        }),
        _ => false,
    }
}
