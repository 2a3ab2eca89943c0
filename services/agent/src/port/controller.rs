//! Keeps the node equal to its ledger between CNI calls: idle ports parked, ended ones removed.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use futures::TryFutureExt;
use kuryr_records::ledger::{Port, State};
use kuryr_runtime::controller::{Context, Controller, Outcome, queue::Queue};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::host::Host;
use crate::{
    binding,
    index::{
        Index,
        wiring::{Tag, Wiring},
    },
    proxy::Proxy,
    system::System,
};

const INSPECTION: Duration = Duration::from_secs(60);
/// The agent's own removals count as upsets too; this keeps a wave of them to one inspection.
const INSPECTION_PAUSE: Duration = Duration::from_secs(2);
const BUSY: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq, Eq)]
enum Goal {
    /// In its pod's sandbox.
    Attached,
    /// Its pod runs, and the ledger gives it to nobody, as after a restore of etcd. ipam-port will give it back.
    Disowned,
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

/// `runs` says whether the attached pod does.
fn goal(port: Option<&Port>, attached_uid: Option<&str>, runs: bool) -> Goal {
    match (port, attached_uid) {
        (Some(port), Some(_)) if runs && port.holder.is_none() && port.state != State::Deleting => {
            Goal::Disowned
        }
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

pub struct PortController {
    pub index: watch::Receiver<Index>,
    pub system: Arc<System>,
    pub proxy: Arc<Proxy>,
}

impl PortController {
    /// Looks at every port, for what changed behind the agent's back or while it was away.
    pub async fn inspect_regularly(self: Arc<Self>, queue: Arc<Queue<Tag>>) -> Result<()> {
        let (mut index, mut switch) = (self.index.clone(), self.system.switch.state.clone());
        loop {
            index.wait_for(|index| index.ledger().is_some()).await?;
            let needed = self.system.needs_switch(&index.borrow());
            let upsets =
                switch.wait_for(|state| !needed || state.connected().is_ok()).map_ok(|state| state.upsets);
            // The node may turn out to need no switch.
            let Ok(upsets) = timeout(INSPECTION, upsets).await else { continue };
            let upsets = upsets?;
            // The probes report it if the namespaces are out of reach.
            let mut tags = self.system.traces().await.unwrap_or_default();
            if let Some(ledger) = index.borrow().ledger() {
                tags.extend(ledger.ports.iter().map(|port| Tag::of(&port.id)));
                tags.extend(ledger.host.iter().map(|host| Tag::of(&host.port_id)));
            }
            tags.extend(self.system.attachments.all().iter().map(|attachment| attachment.wiring.tag()));
            queue.push_all(BTreeSet::from_iter(tags));
            sleep(INSPECTION_PAUSE).await;
            let _ = timeout(INSPECTION, switch.wait_for(|state| state.upsets != upsets)).await.map(drop);
        }
    }
}

impl Controller for PortController {
    const NAME: &str = "port";
    const DEADLINE: Duration = Duration::from_secs(300);
    type Key = Tag;
    type State = ();
    type Message = ();

    fn shard_key(&self, _: &Tag) -> Option<String> {
        None
    }

    /// The first inspection finds them.
    fn keys(&self) -> Vec<Tag> {
        Vec::new()
    }

    async fn reconcile(&self, (): &mut (), Context { key: tag, .. }: &Context<Self>) -> Outcome {
        // An ADD can hold a port for a minute, and must not hold up the other ports.
        let Some(port) = self.system.try_lock(tag.clone()) else { return Ok(Some(BUSY)) };
        if (Host { system: &self.system, index: &self.index }).tend(&port).await? {
            self.proxy.note_host_changed();
            return Ok(None);
        }
        let attachment = self.system.attachments.of_port(tag);
        let (goal, wiring) = {
            let index = self.index.borrow();
            let Some(ledger) = index.ledger() else { return Ok(None) };
            let entry = index.port(tag);
            let wiring = entry.map(|entry| Wiring::new(ledger, entry, &self.system.defaults));
            let uid = attachment.as_ref().map(|attachment| attachment.pod_uid.as_str());
            (goal(entry, uid, uid.is_some_and(|uid| index.runs(uid))), wiring)
        };
        match (goal, attachment, wiring) {
            (Goal::Attached, Some(attachment), _) => {
                let binding = binding::of(&attachment.wiring);
                if binding.mend(&port, &attachment).await? {
                    let pod = attachment.pod;
                    tracing::warn!("pod {pod}: its port was missing from the switch, and is back");
                }
                return Ok(binding.upkeep());
            }
            (Goal::Disowned, ..) => return Ok(Some(BUSY)),
            // The original has served the node in between, and given the port to a pod of its own.
            (Goal::Evicted, Some(_), _) if port.is_plugged_by_another() => {
                self.system.attachments.remove(tag)?;
                return Ok(Some(Duration::ZERO));
            }
            (Goal::Evicted, Some(attachment), _) => {
                port.detach().await?;
                tracing::info!("pod {}: unplugged, as its port was released", attachment.pod);
                return Ok(Some(Duration::ZERO));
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
    use kuryr_records::ledger::{Holder, PortFields};

    use super::*;

    #[test]
    fn a_sandbox_loses_its_link_only_when_the_ledger_has_passed_the_port_on() {
        let port =
            |state| Port::from(PortFields { state, ..PortFields::idle("id".into(), Default::default()) });
        let holder =
            Holder { namespace: "n".into(), name: "p".into(), uid: "new".into(), ..Holder::default() };
        let mut held = port(State::Held);
        held.holder = Some(holder);
        for runs in [false, true] {
            assert_eq!(goal(Some(&held), Some("new"), runs), Goal::Attached);
            assert_eq!(goal(None, Some("old"), runs), Goal::Attached);
            assert_eq!(goal(Some(&held), Some("old"), runs), Goal::Evicted);
            assert_eq!(goal(Some(&port(State::Deleting)), Some("old"), runs), Goal::Evicted);
        }
        assert_eq!(goal(Some(&held), None, false), Goal::Untouched);
        for entry in [port(State::Idle), port(State::Cooling)] {
            assert_eq!(goal(Some(&entry), Some("old"), false), Goal::Evicted);
        }
    }

    #[test]
    fn a_running_pod_keeps_its_link_when_a_restored_ledger_shows_its_port_as_free() {
        for state in [State::Idle, State::Cooling, State::Changing] {
            let port = Port::from(PortFields { state, ..PortFields::idle("id".into(), Default::default()) });
            assert_eq!(goal(Some(&port), Some("uid"), true), Goal::Disowned);
        }
    }
}
