//! The ways in which a port reaches a sandbox. Every step can run twice, and needs the port's lock.

mod dpdk;
mod macvlan;
mod pci;
mod sriov;
mod stacked;
mod veth;
mod vhost_user;
mod vlan;

use anyhow::Result;
use async_trait::async_trait;
use kuryr_records::binding::Kind;

pub use self::veth::destroy as destroy_veth;
use crate::{
    addressing,
    attachments::{Attachment, Device},
    links::Link,
    netns::Netns,
    plumbing::Locked,
    wiring::Wiring,
};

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

async fn configure_link(attachment: &Attachment, sandbox: &Netns) -> Result<()> {
    let (ifname, wiring) = (attachment.link_name().to_owned(), attachment.wiring.clone());
    sandbox.run(async move |handle| addressing::configure(handle, &ifname, &wiring).await).await
}

async fn check_link(attachment: &Attachment, sandbox: &Netns) -> Result<()> {
    let (ifname, wiring) = (attachment.link_name().to_owned(), attachment.wiring.clone());
    sandbox.run(async move |handle| addressing::verify(handle, &ifname, &wiring).await).await
}
