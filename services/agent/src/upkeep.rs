//! Keeps the node equal to its ledger between CNI calls: idle ports parked, ended ones removed.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use futures::TryFutureExt;
use kuryr_records::ledger::{Port, State};
use kuryr_runtime::{controller::queue::Outcome, stream::subscription::Subscription};
use tokio::time::{sleep, timeout};

use crate::{
    Agent, binding,
    wiring::{Tag, Wiring},
};

const INSPECTION: Duration = Duration::from_secs(60);
/// The agent's own removals count as upsets too; this keeps a wave of them to one inspection.
const INSPECTION_PAUSE: Duration = Duration::from_secs(2);
const BUSY: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq, Eq)]
enum Goal {
    /// In its pod's sandbox.
    Attached,
    /// The port has passed on, and the last holder's link must go before anything else.
    Evicted,
    Parked,
    /// Held, with no sandbox that we know of. ADD does what is needed; if the link is there and not parked,
    /// the original plugged it.
    Untouched,
    Absent,
    /// Not in the ledger, so only what bears our mark may go.
    AbsentIfOurs,
}

fn goal(port: Option<&Port>, attached_uid: Option<&str>) -> Goal {
    match (port, attached_uid) {
        (Some(port), Some(uid)) if !port.is_held_by(uid) => Goal::Evicted,
        // The loss of a ledger unplugs no running pod.
        (_, Some(_)) => Goal::Attached,
        (None, None) => Goal::AbsentIfOurs,
        (Some(port), None) => match port.state {
            State::Idle | State::Changing => Goal::Parked,
            State::Held => Goal::Untouched,
            State::Cooling | State::Deleting | State::Kept => Goal::Absent,
        },
    }
}

impl Agent {
    pub(crate) async fn follow(self: Arc<Self>, mut subscription: Subscription) -> Result<()> {
        loop {
            let (changes, mut changed) = (subscription.next().await, BTreeSet::new());
            self.view.send_modify(|view| changed = view.apply(changes));
            changed.into_iter().for_each(|tag| self.upkeep.push(tag));
        }
    }

    /// Looks at every port, for what changed behind the agent's back or while it was away.
    pub(crate) async fn inspect_regularly(self: Arc<Self>) -> Result<()> {
        let (mut view, mut switch) = (self.view.subscribe(), self.plumbing.switch.state.clone());
        loop {
            view.wait_for(|view| view.ledger().is_some()).await?;
            let needed = self.needs_switch();
            let upsets =
                switch.wait_for(|state| !needed || state.connected().is_ok()).map_ok(|state| state.upsets);
            // The node may turn out to need no switch.
            let Ok(upsets) = timeout(INSPECTION, upsets).await else { continue };
            let upsets = upsets?;
            // The probes report it if the namespaces are out of reach.
            let mut tags = self.plumbing.traces().await.unwrap_or_default();
            if let Some(ledger) = view.borrow().ledger() {
                let ids = ledger
                    .ports
                    .iter()
                    .map(|port| &port.id)
                    .chain(ledger.host.iter().map(|host| &host.port_id));
                tags.extend(ids.map(|id| Tag::of(id)));
            }
            tags.extend(self.plumbing.attachments.all().iter().map(|attachment| attachment.wiring.tag()));
            BTreeSet::from_iter(tags).into_iter().for_each(|tag| self.upkeep.push(tag));
            sleep(INSPECTION_PAUSE).await;
            let _ = timeout(INSPECTION, switch.wait_for(|state| state.upsets != upsets)).await.map(drop);
        }
    }

    pub(crate) async fn reconcile(self: Arc<Self>, tag: Tag) -> Outcome {
        // An ADD can hold a port for a minute, and must not hold up the other ports.
        let Some(port) = self.plumbing.try_lock(tag.clone()) else { return Ok(Some(BUSY)) };
        if self.tend_host(&port).await? {
            return Ok(None);
        }
        let attachment = self.plumbing.attachments.of_port(&tag);
        let (goal, wiring) = {
            let view = self.view.borrow();
            let Some(ledger) = view.ledger() else { return Ok(None) };
            let entry = view.port(&tag);
            let wiring = entry.map(|entry| Wiring::new(ledger, entry, &self.defaults));
            (goal(entry, attachment.as_ref().map(|attachment| attachment.pod_uid.as_str())), wiring)
        };
        match (goal, attachment, wiring) {
            (Goal::Attached, Some(attachment), _) => {
                let was_missing = binding::of(&attachment.wiring).mend(&port, &attachment).await?;
                if was_missing {
                    tracing::warn!(
                        "pod {}: its port was missing from the switch, and is back",
                        attachment.pod
                    );
                }
            }
            // The original has served the node in between, and given the port to a pod of its own.
            (Goal::Evicted, Some(_), _) if port.is_plugged_by_another() => {
                self.plumbing.attachments.remove(&tag)?;
                self.upkeep.push(tag);
            }
            (Goal::Evicted, Some(attachment), _) => {
                port.detach().await?;
                tracing::info!("pod {}: unplugged, as its port was released", attachment.pod);
                self.upkeep.push(tag);
            }
            (Goal::Parked, _, Some(wiring)) => binding::of(&wiring).park(&port, &wiring).await?,
            (Goal::Absent, _, Some(wiring)) if wiring.kind.is_on_switch() => port.cut_off().await?,
            (Goal::AbsentIfOurs, ..) if port.is_plugged() || port.parked_link().await?.is_some() => {
                port.cut_off().await?
            }
            _ => {}
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use kuryr_records::ledger::Holder;

    use super::*;

    #[test]
    fn a_sandbox_loses_its_link_only_when_the_ledger_has_passed_the_port_on() {
        let port = |state| Port { state, ..Port::idle("id".into(), Default::default()) };
        let holder =
            Holder { namespace: "n".into(), name: "p".into(), uid: "new".into(), ..Holder::default() };
        let held = Port { holder: Some(holder), ..port(State::Held) };
        assert_eq!(goal(Some(&held), Some("new")), Goal::Attached);
        assert_eq!(goal(None, Some("old")), Goal::Attached);
        assert_eq!(goal(Some(&held), None), Goal::Untouched);
        for entry in [held, port(State::Idle), port(State::Cooling), port(State::Deleting)] {
            assert_eq!(goal(Some(&entry), Some("old")), Goal::Evicted);
        }
    }
}
