//! PCI devices, through sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tokio::task::spawn_blocking;

const BUS: &str = "/sys/bus/pci";

/// An address such as `0000:01:10.0`.
#[derive(Clone)]
pub struct Pci(String);

fn last_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.to_owned())
}

/// Whether the driver hands its devices to programs, and makes no link.
pub fn is_userspace(driver: &str) -> bool {
    ["vfio-pci", "uio", "uio_pci_generic", "igb_uio"].contains(&driver)
}

impl Pci {
    /// The text becomes part of paths.
    pub fn new(address: &str) -> Result<Self> {
        let parts = Vec::from_iter(address.split([':', '.']));
        let is_number = |part: &&str| u32::from_str_radix(part, 16).is_ok();
        ensure!(parts.len() == 4 && parts.iter().all(is_number), "{address:?} is not a PCI address");
        Ok(Self(address.to_owned()))
    }

    /// A virtio NIC's link belongs to a device below the PCI one.
    pub fn of_link(name: &str) -> Result<Self> {
        let device = fs::canonicalize(format!("/sys/class/net/{name}/device"));
        let mut ancestors = device.iter().flat_map(|path| path.ancestors());
        let found = ancestors.find_map(|path| Self::new(&last_name(path)?).ok());
        found.with_context(|| format!("the link {name} is no PCI device"))
    }

    pub fn address(&self) -> &str {
        &self.0
    }

    fn path(&self, file: &str) -> PathBuf {
        Path::new(BUS).join("devices").join(&self.0).join(file)
    }

    pub fn exists(&self) -> bool {
        self.path("").exists()
    }

    /// Empty if it has none.
    pub fn driver(&self) -> String {
        fs::read_link(self.path("driver")).ok().as_deref().and_then(last_name).unwrap_or_default()
    }

    /// Its link on the host.
    pub fn link(&self) -> Option<String> {
        last_name(&fs::read_dir(self.path("net")).ok()?.flatten().next()?.path())
    }

    /// For a virtual function: its card's link, and its number there.
    pub fn place_on_card(&self) -> Result<(String, u32)> {
        let find = || {
            let card = Self::new(&last_name(&fs::read_link(self.path("physfn")).ok()?)?).ok()?;
            let functions =
                (0..).map_while(|n| Some((n, fs::read_link(card.path(&format!("virtfn{n}"))).ok()?)));
            let (number, _) = functions.into_iter().find(|(_, path)| path.ends_with(&self.0))?;
            Some((card.link()?, number))
        };
        find().with_context(|| format!("{} is no virtual function of a card with a link on the host", self.0))
    }

    /// Gives it to the driver, or to none. A kernel driver starts anew: its link, wherever that was, comes back
    /// on the host, with the MAC that the card has for it.
    pub async fn rebind(&self, driver: &str) -> Result<()> {
        let (device, driver) = (self.clone(), driver.to_owned());
        // A driver can take seconds, and vfio waits for the program that has the device.
        spawn_blocking(move || device.rebind_now(&driver)).await?
    }

    fn rebind_now(&self, driver: &str) -> Result<()> {
        let write = |path: PathBuf, text: &str| {
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        match self.driver().as_str() {
            present if present == driver && is_userspace(driver) => return Ok(()),
            "" => {}
            _ => write(self.path("driver/unbind"), &self.0)?,
        }
        if !driver.is_empty() {
            write(self.path("driver_override"), driver)?;
            let probed = write(Path::new(BUS).join("drivers_probe"), &self.0);
            write(self.path("driver_override"), "\n").and(probed)?;
        }
        let is_taken = self.driver() == driver;
        ensure!(is_taken, "the driver {driver} has not taken {}; is its module loaded?", self.0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_address_can_become_part_of_a_path() {
        let accepted =
            ["0000:01:10.0", "10000:af:00.7", "", "../../..", "0000:01:10", "0:0:0.0/x", "virtio1"];
        assert_eq!(
            accepted.map(|text| super::Pci::new(text).is_ok()),
            [true, true, false, false, false, false, false]
        );
    }
}
