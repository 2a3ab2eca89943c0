//! A vhost-user socket to Open vSwitch with DPDK. The sandbox gets no link, and a file tells the pod the socket.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use serde_json::json;

use super::Binding;
use crate::{
    index::wiring::Wiring,
    system::{Locked, attachments::Attachment, files, links::Link, netns::Netns},
};

pub struct VhostUser;

/// Where the pod finds the socket, or makes it.
fn socket(port: &Locked<'_>) -> PathBuf {
    port.system.config.vhostuser.mount_point.join(port.tag.vhost())
}

fn note(port: &Locked<'_>, attachment: &Attachment) -> PathBuf {
    port.system.config.vhostuser.mount_point.join(attachment.file_name())
}

/// The switch makes a listening socket in its own folder, which is often on another file system.
fn share_socket(port: &Locked<'_>, wiring: &Wiring) -> Result<bool> {
    let own = port.system.config.vhostuser.ovs_vhu_path.join(port.tag.vhost());
    if !wiring.vhost_client || files::are_same(&own, &socket(port)) {
        return Ok(false);
    }
    files::bind(&own, &socket(port)).map(|()| true)
}

#[async_trait]
impl Binding for VhostUser {
    /// Not in advance: a socket that waits could be taken by any pod that mounts the folder.
    async fn plug(&self, port: &Locked<'_>, wiring: &Wiring) -> Result<()> {
        port.system.switch.unplug(&port.tag).await?;
        port.system.switch.plug_afresh(wiring, Some(&socket(port))).await
    }

    async fn add(&self, port: &Locked<'_>, attachment: &Attachment, _: &Netns) -> Result<Option<Link>> {
        let wiring = &attachment.wiring;
        let mode = if wiring.vhost_client { "client" } else { "server" };
        share_socket(port, wiring)?;
        let text = json!({"vhostname": port.tag.vhost(), "vhostmac": wiring.mac, "mode": mode}).to_string();
        files::write(&note(port, attachment), &text).map(|()| None)
    }

    async fn check(&self, port: &Locked<'_>, attachment: &Attachment, _: &Netns) -> Result<()> {
        let shared = attachment.wiring.vhost_client.then(|| socket(port));
        for path in shared.into_iter().chain([note(port, attachment)]) {
            ensure!(fs::exists(&path)?, "{} is gone", path.display());
        }
        Ok(())
    }

    async fn mend(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<bool> {
        let (switch, wiring) = (&port.system.switch, &attachment.wiring);
        let missing = switch.state.borrow().interface(wiring).is_none();
        if missing {
            switch.plug(wiring, Some(&socket(port))).await?;
        }
        // A switch that has restarted listens on a new socket.
        Ok(share_socket(port, wiring)? || missing)
    }

    async fn del(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<()> {
        port.cut_off().await?;
        files::remove(&socket(port))?;
        files::remove(&note(port, attachment))
    }
}
