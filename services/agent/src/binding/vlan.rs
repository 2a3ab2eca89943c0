//! A subport of the VM's trunk: an 802.1Q link.

use std::fs;

use anyhow::Result;
use async_trait::async_trait;
use nix::errno::Errno;
use rtnetlink::LinkVlan;

use super::{Binding, stacked};
use crate::system::{
    Locked,
    attachments::Attachment,
    links::{self, Link},
    netns::{Netns, SANDBOXES},
};

pub struct Vlan;

#[async_trait]
impl Binding for Vlan {
    async fn add(&self, port: &Locked<'_>, attachment: &Attachment, sandbox: &Netns) -> Result<Option<Link>> {
        let (parent, id) = (stacked::parent(port, &attachment.wiring).await?.index, attachment.wiring.vlan);
        let add = || stacked::add(port, LinkVlan::new("", parent, id), attachment, sandbox);
        match add().await {
            Err(error) if error.downcast_ref().and_then(links::errno) == Some(Errno::EEXIST) => {
                // Neutron has given the ID to this port, so a sandbox that still has it, as the original can
                // leave one, has lost its own.
                let paths = fs::read_dir(SANDBOXES).into_iter().flatten().flatten();
                let others = Vec::from_iter(paths.filter_map(|entry| Netns::open(&entry.path()).ok()));
                let has_id = move |link: &Link| (link.parent, link.vlan) == (Some(parent), Some(id));
                for other in others.iter().filter(|other| **other != port.system.host) {
                    stacked::delete_where(other, has_id).await?;
                }
                add().await.map_err(|error| error.context(format!("another link has the VLAN {id}")))?;
            }
            added => added?,
        }
        Ok(None)
    }

    async fn del(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<()> {
        stacked::del(port, &attachment.wiring).await
    }
}
