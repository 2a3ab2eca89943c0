//! Hangs ports on a node that is a VM, and takes them off: as subports, address pairs or further NICs.

mod pairs;
mod trunk;

use kuryr_cloud::{Priority, neutron::Port};
use kuryr_config::VifDriver;
use kuryr_records::{
    binding::{Binding, Kind},
    ledger,
};

use crate::{Ipam, driver, site::Site, work::Failure};

impl Site {
    /// The ID of what ports of this driver hang on.
    pub fn carrier(&self, driver: VifDriver) -> Result<&str, String> {
        let parent = self.parent.as_ref()?;
        let lacks = |what| format!("the port {} of the node {} {what}", parent.id, self.node);
        match driver {
            VifDriver::NestedVlan => {
                parent.trunk.as_ref().map(|it| &*it.id).ok_or_else(|| lacks("is the parent of no trunk"))
            }
            VifDriver::NestedDpdk if parent.device_id.is_empty() => Err(lacks("belongs to no server")),
            VifDriver::NestedDpdk => Ok(&parent.device_id),
            _ => Ok(&parent.id),
        }
    }

    /// Fails for a network whose ports the VM cannot carry.
    pub fn admits(&self, driver: VifDriver, network: &str) -> Result<(), String> {
        self.carrier(driver)?;
        let own = &self.parent.as_ref()?.network_id;
        if driver == VifDriver::NestedMacvlan && own != network {
            return Err(format!(
                "{driver} needs a subnet of the node's own network {own}, and not of {network}"
            ));
        }
        Ok(())
    }

    /// How the port hangs on this VM, and whether it is ready for traffic.
    pub fn nested_binding(&self, driver: VifDriver, port: &Port) -> Result<(Binding, bool), String> {
        self.admits(driver, &port.network_id)?;
        let (parent, carrier) = (self.parent.as_ref()?, self.carrier(driver)?);
        let found = match driver {
            VifDriver::NestedVlan => parent
                .trunk
                .as_ref()
                .and_then(|it| it.vlan_of(&port.id))
                .map(|vlan| (vlan, port.status == "ACTIVE")),
            VifDriver::NestedMacvlan => {
                Some((0, parent.allowed_address_pairs.iter().any(|it| it.mac_address == port.mac_address)))
            }
            _ => (port.device_id == carrier).then_some((0, true)),
        };
        let (vlan, active) =
            found.ok_or_else(|| format!("the port {} is not attached to {carrier}", port.id))?;
        let (kind, carrier, parent_mac) =
            (driver::kind(driver), carrier.to_owned(), parent.mac_address.clone());
        Ok((Binding { kind, vlan, carrier, parent_mac, ..Binding::default() }, active))
    }
}

impl Ipam {
    /// Attaches those that are not attached. `site` and `ports` then show the outcome. A MACVLAN port needs
    /// nothing until a pod holds it.
    pub(crate) async fn attach(
        &self,
        site: &mut Site,
        driver: VifDriver,
        ports: &mut [Port],
        priority: Priority,
    ) -> Result<(), Failure> {
        match driver {
            VifDriver::NestedVlan => {
                let ids: Vec<_> = ports.iter().map(|port| port.id.clone()).collect();
                self.add_subports(site, &ids, priority).await?;
            }
            VifDriver::NestedDpdk => {
                let (server, _turn) = (site.carrier(driver)?, self.carriers.lock(&site.node).await);
                for port in ports.iter_mut().filter(|port| port.device_id != server) {
                    self.ports.cloud.nova(priority).attach_interface(server, &port.id).await?;
                    port.device_id = server.to_owned();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes an attached port pass traffic: a MACVLAN port by its address pair, a subport that has stayed
    /// DOWN by attaching it anew.
    pub(crate) async fn connect(&self, node: &str, port: &ledger::Port) -> Result<(), Failure> {
        let (ports, priority) = (std::slice::from_ref(port), Priority::Urgent);
        if port.binding.kind == Kind::Macvlan {
            return self.set_pairs(node, ports, true).await;
        }
        self.disconnect(node, ports, priority).await?;
        let mut site = self.plain_site(node);
        self.find_parents(&mut [&mut site], priority).await?;
        self.add_subports(&mut site, std::slice::from_ref(&port.id), priority).await
    }

    /// The ports have one carrier, which the ledger names, so this works when the node is gone.
    pub(crate) async fn disconnect(
        &self,
        node: &str,
        ports: &[ledger::Port],
        priority: Priority,
    ) -> Result<(), Failure> {
        let Some(Binding { kind, carrier, .. }) = ports.first().map(|port| &port.binding) else {
            return Ok(());
        };
        if *kind == Kind::Macvlan {
            return self.set_pairs(node, ports, false).await;
        }
        let (ids, _turn) =
            (ports.iter().map(|port| port.id.clone()), self.carriers.lock(&node.to_owned()).await);
        if *kind == Kind::Vlan {
            return Ok(self
                .ports
                .cloud
                .neutron(priority)
                .remove_subports(carrier, &Vec::from_iter(ids))
                .await?);
        }
        for id in Vec::from_iter(ids) {
            self.ports.cloud.nova(priority).detach_interface(carrier, &id).await?;
        }
        Ok(())
    }
}
