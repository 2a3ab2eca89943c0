//! The ways in which a port reaches a sandbox. Every step can run twice, and needs the port's lock.

mod dpdk;
mod macvlan;
mod pci;
mod sriov;
mod stacked;
mod veth;
mod vhost_user;
mod vlan;

use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use kuryr_records::binding::Kind;
use tokio::time::timeout;

use crate::{
    index::wiring::Wiring,
    system::{
        Locked, addressing,
        attachments::{Attachment, Device},
        links::Link,
        netns::Netns,
    },
};

/// How long a removal waits for the switch. Its row is cleared later if need be.
const UNPLUG_DEADLINE: Duration = Duration::from_secs(2);

/// A port in a sandbox, with the host's end if there is one.
pub type Attached = (Attachment, Option<Link>);

#[async_trait]
pub trait Binding: Sync {
    /// Does what can be done before a pod has the port.
    async fn park(&self, _: &Locked<'_>, _: &Wiring) -> Result<()> {
        Ok(())
    }

    /// Does what must be done before the port can turn ACTIVE.
    async fn plug(&self, port: &Locked<'_>, wiring: &Wiring) -> Result<()> {
        self.park(port, wiring).await
    }

    /// Picks the PCI device, if the binding takes one, and notes how to restore it. Changes nothing.
    async fn choose_device(&self, _: &Locked<'_>, _: &Attachment) -> Result<Option<Device>> {
        Ok(None)
    }

    /// Gives the sandbox the port, and returns the host's end if there is one.
    async fn add(&self, port: &Locked<'_>, attachment: &Attachment, sandbox: &Netns) -> Result<Option<Link>>;

    /// Fails with the first difference from what `add` made.
    async fn check(&self, _: &Locked<'_>, attachment: &Attachment, sandbox: &Netns) -> Result<()> {
        check_link(attachment, sandbox).await
    }

    /// Puts back what the host has lost under a running pod. True if there was something.
    async fn mend(&self, _: &Locked<'_>, _: &Attachment) -> Result<bool> {
        Ok(false)
    }

    /// How often `mend` is due, if no change of the switch calls for it.
    fn upkeep(&self) -> Option<Duration> {
        None
    }

    /// Undoes whatever part of `plug` and `add` was done. Needs nothing but the node.
    async fn del(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<()>;
}

pub fn of(wiring: &Wiring) -> &'static dyn Binding {
    match wiring.kind {
        Kind::Veth => &veth::Veth,
        Kind::VhostUser => &vhost_user::VhostUser,
        Kind::Vlan => &vlan::Vlan,
        Kind::Macvlan => &macvlan::Macvlan,
        Kind::Dpdk => &dpdk::Dpdk,
        Kind::Sriov => &sriov::Sriov,
    }
}

impl Locked<'_> {
    /// Gives a plugged port to a sandbox, and returns the host's end. What a failure leaves is for `detach`.
    pub async fn attach(&self, mut attachment: Attachment, sandbox: &Netns) -> Result<Attached> {
        let (binding, attachments) = (of(&attachment.wiring), &self.system.attachments);
        attachment.device = binding.choose_device(self, &attachment).await?;
        // Neutron or kubelet has passed on what it has, so its pod has ended, although no DEL has come.
        while let Some(rival) = attachments.all().into_iter().find(|other| other.contends_with(&attachment)) {
            let port = self.system.try_lock(rival.wiring.tag());
            port.with_context(|| format!("the pod {} is still being unplugged", rival.pod))?.detach().await?;
            attachment.device = binding.choose_device(self, &attachment).await?;
        }
        // Recorded first, so that a crash halfway leaves something for DEL to find.
        attachments.save(attachment.clone())?;
        let host_end = binding.add(self, &attachment, sandbox).await?;
        Ok((attachment, host_end))
    }

    /// Takes the port out of whichever sandbox has it.
    pub async fn detach(&self) -> Result<()> {
        let Some(attachment) = self.system.attachments.of_port(&self.tag) else { return Ok(()) };
        of(&attachment.wiring).del(self, &attachment).await?;
        self.system.attachments.remove(&self.tag)
    }

    /// Takes the port off the switch, and cuts its links even if the switch is down. Only links on the host
    /// are named, so whatever else a sandbox holds is safe.
    pub async fn cut_off(&self) -> Result<()> {
        if !matches!(timeout(UNPLUG_DEADLINE, self.system.switch.unplug(&self.tag)).await, Ok(Ok(()))) {
            tracing::debug!("port {}: its interface stays until the switch is back", self.tag);
        }
        let tag = self.tag.clone();
        self.system.host.run(async move |handle| veth::destroy(handle, &tag).await).await
    }
}

async fn configure_link(attachment: &Attachment, sandbox: &Netns) -> Result<()> {
    let (ifname, wiring) = (attachment.link_name().to_owned(), attachment.wiring.clone());
    sandbox.run(async move |handle| addressing::configure(handle, &ifname, &wiring).await).await
}

async fn check_link(attachment: &Attachment, sandbox: &Netns) -> Result<()> {
    let (ifname, wiring) = (attachment.link_name().to_owned(), attachment.wiring.clone());
    sandbox.run(async move |handle| addressing::verify(handle, &ifname, &wiring).await).await
}
