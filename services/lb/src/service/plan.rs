//! The writes that take a load balancer to what its Service means. No I/O.
//!
//! Octavia takes one write at a time, so only the first is made, and the plan is then made again.

pub mod bodies;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use kuryr_cloud::{
    abilities::provider_name,
    octavia::{self, Collection},
};
use serde_json::json;

use self::bodies::Bodies;
use super::desired::{Desired, Listener};
use crate::model::{
    parse_ip,
    tree::{Tree, failed, serves_despite_failure},
    write::Write,
};

/// Each single change is followed by a read of the whole pool, so more than this many go in a batch.
const MOST_SINGLES: usize = 40;

/// The writes that could be made now, the most pressing first; none if the two agree.
pub fn writes(desired: &Desired, tree: &Tree, bodies: &Bodies) -> Vec<Write> {
    if let Some(reason) = reason_to_rebuild(desired, tree, bodies) {
        return vec![Write::DeleteBalancer(reason)];
    }
    let mut writes = Vec::new();
    let mut kept = BTreeSet::new();
    for wanted in &desired.listeners {
        let Some(listener) = tree.listener(&wanted.protocol, wanted.port) else {
            writes.push(Write::Create(Collection::Listeners, bodies.new_listener(wanted, &tree.balancer.id)));
            continue;
        };
        if is_lost(&listener.provisioning_status, &listener.operating_status, bodies) {
            continue;
        }
        kept.insert(&listener.id);
        if let Some(change) = bodies.listener_change(wanted, listener) {
            // Who is admitted comes first in each round of turns.
            writes.insert(0, Write::Update(Collection::Listeners, listener.id.clone(), change));
        }
        match tree.pool_of(listener) {
            None => writes.push(Write::Create(Collection::Pools, bodies.new_pool(wanted, &listener.id))),
            Some((pool, _)) if is_lost(&pool.provisioning_status, &pool.operating_status, bodies) => {}
            Some((pool, members)) => {
                kept.insert(&pool.id);
                // Octavia changes no member of a failed pool.
                if !failed(&pool.provisioning_status) || tree.has_failed() {
                    writes.extend(member_writes(desired, wanted, &pool.id, members, bodies));
                }
                let change = bodies.pool_change(wanted, pool);
                writes.extend(change.map(|change| Write::Update(Collection::Pools, pool.id.clone(), change)));
                let monitor = || bodies.new_monitor(wanted, &pool.id);
                match (&pool.healthmonitor_id, wanted.monitored) {
                    (None, true) => writes.push(Write::Create(Collection::HealthMonitors, monitor())),
                    (Some(id), false) => writes.push(Write::Delete(Collection::HealthMonitors, id.clone())),
                    _ => {}
                }
            }
        }
    }
    let pools = tree.pools.iter().map(|(pool, _)| (Collection::Pools, &pool.id));
    // Listeners first: deleting a pool would mark its failed listener ACTIVE, and hide it.
    let parts = tree.listeners.iter().map(|listener| (Collection::Listeners, &listener.id)).chain(pools);
    writes
        .extend(parts.filter(|(_, id)| !kept.contains(id)).map(|(kind, id)| Write::Delete(kind, id.clone())));
    writes.extend(bodies.balancer_change(&tree.balancer).map(Write::UpdateBalancer));
    writes
}

/// OVN's provider does not make a part on an update, and yet calls it ACTIVE. So one that never served is made anew.
fn is_lost(provisioning_status: &str, operating_status: &str, bodies: &Bodies) -> bool {
    bodies.is_ovn() && failed(provisioning_status) && ["OFFLINE", "ERROR"].contains(&operating_status)
}

/// Whether a listener may admit a source that it should not. Octavia shows limits that one has failed to take, too.
pub fn is_too_open(desired: &Desired, tree: &Tree) -> bool {
    desired.listeners.iter().filter(|wanted| !wanted.allowed.is_empty()).any(|wanted| {
        let is_wanted = |text: &String| {
            text.parse::<ipnet::IpNet>()
                .is_ok_and(|it| wanted.allowed.iter().any(|range| range.contains(&it)))
        };
        tree.listener(&wanted.protocol, wanted.port).is_some_and(|it| {
            failed(&it.provisioning_status)
                || it.allowed_cidrs.is_empty()
                || !it.allowed_cidrs.iter().all(is_wanted)
        })
    })
}

/// For a load balancer that an installer made: its members follow the Service, and a missing port is added.
/// Nothing else of it is changed.
pub fn writes_to_lent(desired: &Desired, tree: &Tree, bodies: &Bodies) -> Vec<Write> {
    let writes = |wanted: &Listener| {
        // Installers choose HTTPS for a TCP port.
        let over_tcp = |protocol: &str| !["UDP", "SCTP"].contains(&protocol);
        let listener = tree.listeners.iter().find(|listener| {
            listener.protocol_port == wanted.port
                && (listener.protocol == wanted.protocol
                    || (over_tcp(&listener.protocol) && over_tcp(&wanted.protocol)))
        });
        match listener.map(|listener| (listener, tree.pool_of(listener))) {
            None => {
                vec![Write::Create(Collection::Listeners, bodies.new_listener(wanted, &tree.balancer.id))]
            }
            Some((listener, None)) => {
                let mut pool = bodies.new_pool(wanted, &listener.id);
                pool["protocol"] = json!(listener.protocol);
                vec![Write::Create(Collection::Pools, pool)]
            }
            // While the API server restarts it lists no endpoint; the installer's members are then the best we have.
            Some(_) if wanted.members.is_empty() => Vec::new(),
            Some((_, Some((pool, members)))) => member_writes(desired, wanted, &pool.id, members, bodies),
        }
    };
    desired.listeners.iter().flat_map(writes).collect()
}

fn reason_to_rebuild(desired: &Desired, tree: &Tree, bodies: &Bodies) -> Option<String> {
    let balancer = &tree.balancer;
    // OVN keeps affinity for the whole load balancer, takes its timeout for TCP only in the first call,
    // drops it with any pool, and keeps it when a pool's is turned off.
    let sticky = desired.listeners.iter().any(|each| each.affinity.is_some())
        || tree.pools.iter().any(|(pool, _)| pool.session_persistence.is_some());
    let keeps_affinity = || {
        let has = |wanted: &Listener| {
            let listener = tree.listener(&wanted.protocol, wanted.port);
            let listener =
                listener.filter(|it| !is_lost(&it.provisioning_status, &it.operating_status, bodies));
            let pool = listener.and_then(|it| tree.pool_of(it)).map(|(pool, _)| pool);
            let pool = pool.filter(|it| !is_lost(&it.provisioning_status, &it.operating_status, bodies));
            pool.and_then(|pool| pool.session_persistence.as_ref()?.persistence_timeout) == wanted.affinity
        };
        tree.pools.len() == desired.listeners.len() && desired.listeners.iter().all(has)
    };
    let further_vips = balancer.additional_vips.iter().filter_map(|vip| parse_ip(&vip.ip_address));
    if tree.has_failed() && !serves_despite_failure(balancer) {
        Some("it is in ERROR".into())
    } else if !desired.vip.stands_in && parse_ip(&balancer.vip_address) != Some(desired.vip.address) {
        Some(format!("its address is {}, not the cluster IP", balancer.vip_address))
    } else if !further_vips.eq(desired.second_vip.iter().map(|vip| vip.address)) {
        Some("Octavia takes a change of IP families only in a new load balancer".into())
    } else if provider_name(&balancer.provider) != provider_name(bodies.provider) {
        Some(format!("its provider is {}, not {}", balancer.provider, bodies.provider))
    } else if bodies.is_ovn() && sticky && !keeps_affinity() {
        Some("OVN takes a change of sessionAffinity only in a new load balancer".into())
    } else {
        None
    }
}

/// When the last member that names a subnet goes, OVN's provider takes the load balancer off that subnet's
/// switch, and its pods lose the Service until the next member is added. So such a member goes only while an
/// addition is due, and if none is, another member goes first, to be added again.
fn last_of_subnet<'a>(
    desired: &Desired,
    members: &'a [octavia::Member],
    surplus: &[&'a octavia::Member],
    addition_is_due: bool,
) -> Option<Vec<&'a octavia::Member>> {
    let is_abandoned = |subnet: &String| {
        let foreign = !subnet.is_empty() && desired.vips().all(|vip| vip.subnet != *subnet);
        foreign && members.iter().all(|member| member.subnet_id != *subnet || surplus.contains(&member))
    };
    let leaving = *surplus.iter().find(|member| is_abandoned(&member.subnet_id))?;
    let is_last = surplus.iter().filter(|other| other.subnet_id == leaving.subnet_id).count() == 1;
    let staying =
        members.iter().find(|member| !surplus.contains(member)).filter(|_| is_last && !addition_is_due);
    Some(staying.into_iter().chain([leaving]).collect())
}

fn member_writes(
    desired: &Desired,
    wanted: &Listener,
    pool: &str,
    members: &[octavia::Member],
    bodies: &Bodies,
) -> Vec<Write> {
    let key = |member: &octavia::Member| Some((parse_ip(&member.address)?, member.protocol_port));
    let remove =
        |member: &octavia::Member| Write::RemoveMember { pool: pool.to_owned(), id: member.id.clone() };
    let is_wanted =
        |member: &octavia::Member| key(member).is_some_and(|key| wanted.members.contains_key(&key));
    let has_failed = |member: &&octavia::Member| failed(&member.provisioning_status);
    // A batch would leave these as they are.
    let broken =
        members.iter().filter(|member| !member.admin_state_up || (has_failed(member) && !is_wanted(member)));
    let broken: Vec<_> = broken.map(remove).collect();
    // It may well serve: one failed batch marks all that it lists, and a good one mends them.
    let doubtful = members.iter().filter(has_failed).find(|member| is_wanted(member));
    let present: BTreeSet<_> = members.iter().filter_map(key).collect();
    let missing = wanted.members.iter().filter(|(key, _)| !present.contains(key));
    let additions = missing
        .map(|(key, member)| Write::AddMember { pool: pool.to_owned(), member: bodies.member(*key, member) });
    let surplus = members.iter().filter(|member| !is_wanted(member));
    let (additions, surplus): (Vec<_>, Vec<_>) = (additions.collect(), surplus.collect());
    if bodies.is_ovn()
        && let Some(first) = last_of_subnet(desired, members, &surplus, !additions.is_empty())
    {
        // If no member is to stay, one of several additions goes ahead, so that the pool does not run empty.
        let ahead = additions.into_iter().skip(1).take(usize::from(surplus.len() == members.len()));
        return ahead.chain(first.into_iter().map(remove)).collect();
    }
    let removals: Vec<_> = surplus.into_iter().map(remove).collect();
    let (changes, staying) = (additions.len() + removals.len(), members.len() - removals.len());
    // Under OVN a batch costs as much for an unchanged member as for a changed one, and removes last.
    let replacing = !additions.is_empty() && !removals.is_empty();
    let batch_is_slower = bodies.is_ovn()
        && (changes * 10 < staying || (changes <= MOST_SINGLES && (replacing || changes < staying)));
    // OVN refuses a batch of two families. Then one member at a time is made anew, while the others serve.
    let last_resort = doubtful.filter(|_| bodies.is_ovn() && additions.is_empty()).map(remove);
    // A member that is no longer wanted is about to stop answering. It goes as soon as the others can carry the load.
    let singles = match staying * 2 >= wanted.members.len() {
        true => [removals, additions].concat(),
        false => [additions, removals].concat(),
    };
    if !broken.is_empty() || (doubtful.is_none() && (changes <= 1 || batch_is_slower)) {
        return broken.into_iter().chain(singles).collect();
    }
    // OVN would take a member whose subnet changed for a new one, and then delete it as the old.
    let subnets: BTreeMap<_, _> =
        members.iter().filter_map(|member| Some((key(member)?, &member.subnet_id))).collect();
    let listed = wanted.members.iter().map(|(key, member)| {
        let mut body = bodies.member(*key, member);
        if let Some(subnet) = subnets.get(key) {
            body["subnet_id"] = json!(Some(subnet).filter(|id| !id.is_empty()));
        }
        body
    });
    // Octavia refuses a batch whole, for one bad member or the quota. The rest then goes one by one.
    let batch = Write::SetMembers { pool: pool.to_owned(), members: listed.collect() };
    [batch].into_iter().chain(singles).chain(last_resort).collect()
}
