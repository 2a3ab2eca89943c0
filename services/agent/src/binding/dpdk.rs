//! A NIC that Nova has plugged into the VM. It goes to a DPDK driver, and a file tells the pod its address.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use rtnetlink::Handle;
use tokio::time::{Instant, sleep};

use super::{Binding, pci::Pci};
use crate::system::{
    Locked,
    attachments::{Attachment, Device},
    files,
    links::{self, Link},
    netns::Netns,
};

/// How long the guest may take to notice the NIC.
const HOT_PLUG: Duration = Duration::from_secs(30);

pub struct Dpdk;

fn note(port: &Locked<'_>, attachment: &Attachment) -> PathBuf {
    port.system.config.nested_dpdk.pci_mount_point.join(attachment.file_name())
}

#[async_trait]
impl Binding for Dpdk {
    async fn choose_device(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<Option<Device>> {
        let (mac, deadline) = (attachment.wiring.mac.clone(), Instant::now() + HOT_PLUG);
        // A pod can choose its MAC, and Neutron keeps that unique only on one network.
        ensure!(mac != attachment.wiring.parent_mac, "the MAC {mac} is that of the node's own NIC");
        let find = async move |handle: &Handle| loop {
            let alike = links::all(handle).await?.into_iter().filter(|link| link.mac == mac).count();
            ensure!(alike < 2, "another link of the node has the MAC {mac} too");
            if let Some(link) = links::with_mac(handle, &mac).await? {
                return Pci::of_link(&link.name);
            }
            ensure!(Instant::now() < deadline, "no NIC with the MAC {mac} has appeared in the VM");
            sleep(Duration::from_millis(200)).await;
        };
        let pci = port.system.host.run(find).await?;
        Ok(Some(Device { address: pci.address().to_owned(), driver: pci.driver(), function: None }))
    }

    async fn add(&self, port: &Locked<'_>, attachment: &Attachment, _: &Netns) -> Result<Option<Link>> {
        let address = &attachment.device()?.address;
        Pci::new(address)?.rebind(&port.system.config.nested_dpdk.dpdk_driver).await?;
        files::write(&note(port, attachment), address).map(|()| None)
    }

    async fn check(&self, port: &Locked<'_>, attachment: &Attachment, _: &Netns) -> Result<()> {
        let (address, driver) = (&attachment.device()?.address, &port.system.config.nested_dpdk.dpdk_driver);
        ensure!(Pci::new(address)?.driver() == *driver, "the device {address} has left the driver {driver}");
        ensure!(fs::exists(note(port, attachment))?, "{} is gone", note(port, attachment).display());
        Ok(())
    }

    /// Only under its own driver does the NIC show its MAC, by which the pod's next sandbox finds it.
    async fn del(&self, port: &Locked<'_>, attachment: &Attachment) -> Result<()> {
        let device = attachment.device()?;
        let pci = Pci::new(&device.address)?;
        // After a reboot, or once Nova has taken it out, the address may be another NIC's.
        if pci.exists() && ["", &port.system.config.nested_dpdk.dpdk_driver].contains(&pci.driver().as_str())
        {
            pci.rebind(&device.driver).await?;
        }
        files::remove(&note(port, attachment))
    }
}
