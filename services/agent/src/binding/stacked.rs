//! What VLAN and MACVLAN links share. They sit on the VM's own link, and have no end on the host.

use anyhow::{Context, Result, ensure};
use rtnetlink::{Handle, LinkMessageBuilder};

use super::configure_link;
use crate::{
    index::wiring::Wiring,
    system::{
        Locked,
        attachments::Attachment,
        files,
        links::{self, Link},
        netns::Netns,
    },
};

/// The link that `link_iface` names, if this node has it, or else the one with the MAC of the VM's port.
pub async fn find_parent(port: &Locked<'_>, wiring: &Wiring) -> Result<Option<Link>> {
    let (name, mac) = (port.system.config.binding.link_iface.clone(), wiring.parent_mac.clone());
    let find = async move |handle: &Handle| {
        let named = if let Some(name) = name { links::find(handle, &name).await? } else { None };
        if named.is_some() { Ok(named) } else { links::with_mac(handle, &mac).await }
    };
    port.system.host.run(find).await
}

/// One that can carry the port.
pub async fn parent(port: &Locked<'_>, wiring: &Wiring) -> Result<Link> {
    let parent = find_parent(port, wiring).await?.with_context(|| {
        format!("no link has the MAC of the VM's port, {}; set [binding] link_iface", wiring.parent_mac)
    })?;
    ensure!(
        wiring.mtu <= parent.mtu,
        "the pod's network has the MTU {}, and the node's link {} only {}; raise that, or set [neutron_defaults] \
         network_device_mtu",
        wiring.mtu,
        parent.name,
        parent.mtu
    );
    Ok(parent)
}

/// Makes the link right in the sandbox, since a move would take longer than all the rest.
pub async fn add<T>(
    port: &Locked<'_>,
    link: LinkMessageBuilder<T>,
    attachment: &Attachment,
    sandbox: &Netns,
) -> Result<()> {
    // Older kernels look for a clash of names on the host, which may well have an eth0.
    let (wiring, name, ifname) = (&attachment.wiring, port.tag.tap(), attachment.link_name().to_owned());
    let link = link.name(&name).address(links::mac_bytes(&wiring.mac)?).mtu(wiring.mtu).down();
    let link = link.setns_by_fd(sandbox.fd()).build();
    // A namespace that dies gives up its links only some time later, and a sandbox can outlive its pod.
    sandbox.pin(&port.pin())?;
    let create =
        async move |handle: &Handle| handle.link().add(link).execute().await.context("cannot make the link");
    port.system.host.run(create).await?;
    let target = sandbox.clone();
    sandbox.run(async move |handle| links::hand_over(handle, &name, &target, &ifname).await).await?;
    configure_link(attachment, sandbox).await
}

pub async fn del(port: &Locked<'_>, wiring: &Wiring) -> Result<()> {
    // After a reboot there is none.
    if let Ok(sandbox) = Netns::open(&port.pin()) {
        let mac = wiring.mac.clone();
        delete_where(&sandbox, move |link| link.mac == mac).await?;
    }
    files::remove(&port.pin())
}

pub async fn delete_where(netns: &Netns, is_it: impl Fn(&Link) -> bool + Send + 'static) -> Result<()> {
    let delete = async move |handle: &Handle| {
        for link in links::all(handle).await?.iter().filter(|link| is_it(link)) {
            links::delete(handle, link).await?;
        }
        Ok(())
    };
    netns.run(delete).await
}
