//! The steps that take one Service nearer to what it means. No I/O, and no clock.

#[cfg(test)]
mod tests;

use std::time::Duration;

use kuryr_cloud::{
    Ownership,
    abilities::{AMPHORA, provider_name},
    octavia::Managed,
};
use kuryr_proto::{KuryrLoadBalancer, Service};
use tokio::time::Instant;

use super::{
    desired::{Desired, Exposure},
    plan::{self, bodies::Bodies},
    source_filter::limit_sources,
    state::{Found, State},
};
use crate::{
    index::{ServiceEntry, roster::Gated},
    model::{
        Notes,
        pacing::Turn,
        tree::{Tree, serves_despite_failure},
        write::Write,
    },
};

/// How long a new Service waits for its first EndpointSlice, so that one call can carry its members.
pub const FIRST_SLICE: Duration = Duration::from_secs(1);
/// How long the original's limits on a listener stay, while policy has yet to say what replaces them.
const FIRST_FILTER: Duration = Duration::from_secs(60);
/// Members may never stand still, and the record and the floating IP wait no longer than this for it.
const PUBLISHING: Duration = Duration::from_secs(10);
const REBUILD_QUEUE: Duration = Duration::from_secs(5);

pub struct Observed<'a> {
    pub service: &'a Service,
    pub entry: &'a ServiceEntry,
    pub found: Option<&'a Found>,
    pub gated: &'a [Gated],
    /// Whether NetworkPolicy is enforced.
    pub under_policy: bool,
    /// Few others are being made anew. If the cloud can make none, the rest serve on.
    pub may_rebuild: bool,
}

/// They are carried out in order, up to the first that fails. At most one writes to Octavia.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Warn(&'static str, String),
    /// Takes the amphorae's addresses out of the record, so that the backends stop admitting them; or puts them in.
    Distrust,
    Trust,
    /// Says that these pods are members. A failure holds up nothing.
    OpenGates(Vec<Gated>),
    /// Lists the members' addresses in the record.
    Reserve,
    /// Records the load balancer as it is.
    Describe,
    /// Gives up every floating IP.
    Withdraw,
    /// Marks the original's floating IP, while its place on the VIP's port still shows that it is ours.
    MarkFloatingIp,
    /// Leaves the Service with this floating IP. A failure holds up nothing.
    Expose(Exposure),
    /// Puts the VIP in the Service's status, or takes it out.
    ShowVip(bool),
    /// Tells the Service that it has a load balancer.
    Announce,
    Create,
    Write(Write),
    /// Waits for a load balancer that is in this state.
    Outwait(String),
    Wait(Duration),
    Fail(String),
}

/// Those that have not been sent yet.
pub fn warnings(notes: Notes, state: &mut State) -> Vec<Step> {
    let known = std::mem::replace(&mut state.noted, notes);
    let news = state.noted.iter().filter(|(reason, causes)| known.get(*reason) != Some(causes));
    news.map(|(reason, causes)| Step::Warn(reason, causes.join("; "))).collect()
}

/// For a Service that is to have a load balancer. It narrows `desired` to what may be done now.
pub fn serve(
    desired: &mut Desired,
    observed: &Observed,
    bodies: &Bodies,
    state: &mut State,
    now: Instant,
) -> Vec<Step> {
    let Observed { service, entry, found, gated, under_policy, .. } = *observed;
    let (record, tree) = (entry.record.as_deref(), found.map(|found| &found.tree));
    let is_lent = found.is_some_and(|found| found.balancer.owned().is_none());
    if is_lent && desired.listeners.iter().any(|listener| !listener.allowed.is_empty()) {
        let cause =
            "no floating IP, because loadBalancerSourceRanges are not set on an installer's load balancer";
        desired.notes.insert("KuryrFloatingIPWithheld", vec![cause.to_owned()]);
        desired.exposure = Exposure::None;
    }
    if !service.status_writer.is_empty() && (desired.exposure != Exposure::None || desired.is_internal) {
        let note = format!(
            "{:?} has put its own address in the status, which Kuryr leaves; set [lb] serves = class, or stop that \
 controller and clear status.loadBalancer",
            service.status_writer
        );
        desired.notes.insert("KuryrLoadBalancerContested", vec![note]);
        // Clients may know one that it has.
        if record.is_none_or(|it| it.floating_ip.is_none()) {
            desired.exposure = Exposure::None;
        }
    }
    let waited = now - *state.first_seen.get_or_insert(now);
    let awaits_filter =
        under_policy && !is_lent && entry.filter.is_none() && tree.is_some_and(is_limited_by_original);
    if awaits_filter && waited < FIRST_FILTER {
        return vec![Step::Wait(FIRST_FILTER - waited)];
    }
    let is_filtered = !is_lent && limit_sources(desired, service, entry.filter.as_ref());
    if let Some(tree) = tree.filter(|tree| !is_lent && serves_despite_failure(&tree.balancer)) {
        let id = &tree.balancer.id;
        let note = format!(
            "the load balancer {id} is in ERROR, but Octavia says that it serves, so it stays until it must \
                            change; if it does not answer, have it failed over, or delete it"
        );
        desired.notes.insert("KuryrLoadBalancerFailed", vec![note]);
    }
    let mut steps = warnings(desired.notes.clone(), state);
    // Before any listener opens.
    if !is_filtered || tree.is_none() {
        steps.extend(distrust(record, state));
    }
    if let Some(tree) = tree.filter(|tree| tree.pending().is_none() && !gated.is_empty()) {
        let members = state.pace.step(gated, &entry.slices, desired, tree, now);
        steps.push(Step::OpenGates(members.into_iter().cloned().collect()));
    }
    // No member is added meanwhile, and a load balancer can stay pending for good.
    steps.extend(
        (record.is_none() || tree.is_none_or(|tree| tree.pending().is_none())).then_some(Step::Reserve),
    );
    // Closing does not wait for the load balancer.
    let has_floating_ip = record.is_some_and(|it| it.floating_ip.is_some()) || state.has_stray_floating_ip
        // A restore of etcd can take it out of the record.
        || state.floating.as_ref().is_some_and(|(.., ip)| ip.is_some());
    steps.extend((desired.exposure == Exposure::None && has_floating_ip).then_some(Step::Withdraw));
    match tree.map(|tree| (tree, tree.pending())) {
        None if entry.slices.is_empty() && waited < FIRST_SLICE => {
            steps.push(Step::Wait(FIRST_SLICE - waited))
        }
        None => steps.push(Step::Create),
        Some((_, Some(pending))) => steps.push(Step::Outwait(pending.to_owned())),
        Some((tree, None)) if is_lent && tree.has_failed() => {
            state.found = None;
            let id = &tree.balancer.id;
            let why = format!("the installer's load balancer {id} is in ERROR; repair or delete it");
            steps.push(Step::Fail(why));
        }
        Some((tree, None)) if serves_despite_failure(&tree.balancer) => {
            steps.extend(remedy(desired, observed, tree, bodies, is_filtered, state, now))
        }
        Some((tree, None)) => {
            let writes = if is_lent { plan::writes_to_lent } else { plan::writes }(desired, tree, bodies);
            steps.extend(converge(desired, observed, tree, &writes, is_filtered, state, now));
        }
    }
    steps
}

/// For one in ERROR that serves. It is left alone until a change is due.
fn remedy(
    desired: &Desired,
    observed: &Observed,
    tree: &Tree,
    bodies: &Bodies,
    is_filtered: bool,
    state: &mut State,
    now: Instant,
) -> Vec<Step> {
    let is_too_open = plan::is_too_open(desired, tree);
    let mut steps =
        Vec::from_iter(is_too_open.then(|| distrust(observed.entry.record.as_deref(), state)).flatten());
    let mut members = tree.pools.iter().flat_map(|(_, members)| members);
    let is_due = is_too_open
        || !plan::writes(desired, tree, bodies).iter().all(Write::can_wait)
        || members.any(|it| it.provisioning_status.starts_with("PENDING"));
    let has_amphorae = provider_name(&tree.balancer.provider) == AMPHORA;
    let remedies = if is_due { state.pacing.remedies(has_amphorae, is_too_open) } else { Vec::new() };
    // Its operator may repair it while it waits.
    state.found.take_if(|_| is_due);
    let next = converge(desired, observed, tree, &remedies, is_filtered, state, now);
    let rebuilds = matches!(next.last(), Some(Step::Write(Write::DeleteBalancer(_))));
    if rebuilds && !is_too_open && !observed.may_rebuild {
        let why = "its load balancer is in ERROR, and is made anew once others have been";
        steps.extend([Step::Warn("KuryrRebuildLB", why.into()), Step::Wait(REBUILD_QUEUE)]);
    } else {
        steps.extend(next);
    }
    steps
}

/// With nothing pending.
fn converge(
    desired: &Desired,
    observed: &Observed,
    tree: &Tree,
    writes: &[Write],
    is_filtered: bool,
    state: &mut State,
    now: Instant,
) -> Vec<Step> {
    let (record, balancer, mut steps) = (observed.entry.record.as_deref(), &tree.balancer, Vec::new());
    let (turn, is_too_open) = (state.pacing.choose(writes, now), writes.iter().any(Write::limits_sources));
    // A listener that Octavia will not tighten admits too many, so the backends must stop trusting it.
    if state.pacing.refused.iter().any(|(write, _)| write.limits_sources()) {
        steps.extend(distrust(record, state));
    }
    let only_members =
        writes.iter().all(|write| write.pool().is_some() || (is_filtered && write.limits_sources()));
    let is_overdue = only_members && state.published.is_none_or(|at| now - at > PUBLISHING);
    if (!matches!(turn, Turn::Make(_)) || is_overdue) && (!tree.has_failed() || writes.is_empty()) {
        steps.push(Step::Describe);
        let is_trusted = state.trusted.as_ref() == Some(&balancer.updated_at)
            && record.is_some_and(|it| !it.guarded_addresses.is_empty());
        steps.extend((is_filtered && !is_too_open && !is_trusted).then_some(Step::Trust));
        // A listener whose sources could not be limited must not be reachable from outside.
        let must_close = is_too_open && !observed.service.source_ranges.is_empty();
        steps.push(Step::Expose(if must_close { Exposure::None } else { desired.exposure }));
        let is_shown = observed.service.ingress.contains(&balancer.vip_address);
        steps.extend((is_shown != desired.is_internal).then_some(Step::ShowVip(desired.is_internal)));
        steps.extend(record.is_none_or(|it| it.load_balancer_id != balancer.id).then_some(Step::Announce));
    }
    match turn {
        Turn::Make(write) => {
            if let Write::DeleteBalancer(reason) = write {
                let message =
                    format!("deleting the load balancer {} to make it anew, because {reason}", balancer.id);
                steps.extend([Step::Warn("KuryrRebuildLB", message), Step::MarkFloatingIp]);
            }
            steps.push(Step::Write(write.clone()));
        }
        Turn::Wait(wait, why) => steps.extend([Step::Warn("KuryrEnsureLBError", why), Step::Wait(wait)]),
        Turn::Refused(why) => steps.push(Step::Fail(why)),
        Turn::Done => {}
    }
    steps
}

/// For a Service that is to have none, or is gone. With no step that waits, nothing of it is left in Octavia.
pub fn release(is_present: bool, balancer: Option<&Managed>, state: &mut State, now: Instant) -> Vec<Step> {
    let own = balancer.and_then(Managed::owned);
    // Without the Service, only a load balancer that has both shows that the record's UID went with its name.
    let is_exposed = state.floating.as_ref().is_none_or(|(exposure, ..)| *exposure != Exposure::None);
    let withdrawal = (is_exposed && (is_present || own.is_some())).then_some(Step::Withdraw);
    let writes = [Write::DeleteBalancer("its Service needs none".into())];
    let deletion = own.map(|own| match state.pacing.choose(&writes, now) {
        _ if own.provisioning_status.starts_with("PENDING") => Step::Outwait(own.provisioning_status.clone()),
        Turn::Wait(wait, _) => Step::Wait(wait),
        Turn::Refused(why) => Step::Fail(why),
        Turn::Make(_) | Turn::Done => Step::Write(writes[0].clone()),
    });
    withdrawal.into_iter().chain(deletion).collect()
}

fn distrust(record: Option<&KuryrLoadBalancer>, state: &mut State) -> Option<Step> {
    state.trusted = None;
    record.is_some_and(|record| !record.guarded_addresses.is_empty()).then_some(Step::Distrust)
}

fn is_limited_by_original(tree: &Tree) -> bool {
    let is_limited = tree.listeners.iter().any(|it| !it.allowed_cidrs.is_empty() || !it.admin_state_up);
    is_limited && !Ownership::is_marked(&tree.balancer.description)
}
