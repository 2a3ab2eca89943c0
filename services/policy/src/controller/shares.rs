//! Keeps one namespace's policies from using up the groups and rules of all.

use std::collections::HashMap;

use kuryr_cloud::{Error, shares::Scarce};
use kuryr_records::group_set::Owner;
use parking_lot::Mutex;

use super::GroupController;
use crate::{desired::Desired, diff::Observed};

/// By namespace, the groups and rules of each policy that this replica serves.
pub type Holdings = Mutex<HashMap<String, HashMap<Owner, [usize; 2]>>>;

fn namespace_of<'a>(owner: &Owner, desired: &'a Desired) -> Option<&'a str> {
    desired
        .subject
        .split('/')
        .next()
        .filter(|_| matches!(owner, Owner::Policy(_) | Owner::Identity(_) | Owner::Namespace(_)))
}

impl GroupController {
    pub(super) fn tally(&self, owner: &Owner, desired: &Desired, observed: &Observed) {
        let Some(namespace) = namespace_of(owner, desired) else { return };
        let rules = observed.groups.values().map(|it| it.rules.len()).sum::<usize>();
        let addresses = observed.address_groups.len();
        let mut all = self.holdings.lock();
        let own = all.entry(namespace.to_owned()).or_default();
        match [observed.groups.len(), rules + addresses] {
            [0, 0] => own.remove(owner),
            counts => own.insert(owner.clone(), counts),
        };
        if own.is_empty() {
            all.remove(namespace);
        }
    }

    /// How many of those wanted the owner may add. They count as its namespace's at once.
    pub(super) async fn admit(
        &self,
        owner: &Owner,
        what: Scarce,
        desired: &Desired,
        observed: &Observed,
        wanted: usize,
    ) -> Result<usize, Error> {
        let Some(namespace) = namespace_of(owner, desired).filter(|_| wanted > 0) else { return Ok(wanted) };
        self.tally(owner, desired, observed);
        let at = usize::from(what == Scarce::Rules);
        let held = {
            let mut all = self.holdings.lock();
            let own = all.entry(namespace.to_owned()).or_default();
            let held = own.values().map(|counts| counts[at]).sum();
            own.entry(owner.clone()).or_default()[at] += wanted;
            held
        };
        self.shares.take(what, &desired.project, held, wanted).await
    }
}
