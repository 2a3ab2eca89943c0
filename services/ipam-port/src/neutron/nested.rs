//! Hangs ports on a node that is a VM, and takes them off: as subports, address pairs or further NICs.

mod pairs;
mod trunk;

use kuryr_cloud::{Priority, neutron::Port};
use kuryr_config::VifDriver;
use kuryr_records::{
    binding::{Binding, Kind},
    ledger,
};

use super::{Client, target::BindTarget};
use crate::model::{driver, port::Failure};

impl BindTarget {
    /// The ID of what ports of this driver hang on.
    pub fn parent_id(&self, driver: VifDriver) -> Result<&str, String> {
        let parent = self.parent.as_ref()?;
        let lacks = |what| format!("the port {} of the node {} {what}", parent.id, self.node);
        match driver {
            VifDriver::NestedVlan => Ok(&self.trunk().ok_or_else(|| lacks("is the parent of no trunk"))?.id),
            VifDriver::NestedDpdk if parent.device_id.is_empty() => Err(lacks("belongs to no server")),
            VifDriver::NestedDpdk => Ok(&parent.device_id),
            _ => Ok(&parent.id),
        }
    }

    /// Fails for a network whose ports the VM cannot carry.
    pub fn admits(&self, driver: VifDriver, network: &str) -> Result<(), String> {
        self.parent_id(driver)?;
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
        let (parent, parent_id) = (self.parent.as_ref()?, self.parent_id(driver)?);
        let is_up = port.status == "ACTIVE";
        let found = match driver {
            VifDriver::NestedVlan => {
                self.trunk().and_then(|it| it.vlan_of(&port.id)).map(|vlan| (vlan, is_up))
            }
            VifDriver::NestedMacvlan => {
                Some((0, parent.allowed_address_pairs.iter().any(|it| it.mac_address == port.mac_address)))
            }
            _ => (port.device_id == parent_id).then_some((0, true)),
        };
        let (vlan, active) =
            found.ok_or_else(|| format!("the port {} is not attached to {parent_id}", port.id))?;
        let (kind, parent_mac) = (driver::kind(driver), parent.mac_address.clone());
        // The firewall that needs this plug filters no subport.
        let hybrid = kind == Kind::Vlan && parent.vif_details.ovs_hybrid_plug;
        Ok((
            Binding { kind, vlan, hybrid, carrier: parent_id.into(), parent_mac, ..Binding::default() },
            active,
        ))
    }
}

impl Client {
    /// Attaches those that are not attached. `target` and `ports` then show the outcome. A MACVLAN port needs
    /// nothing until a pod holds it.
    pub async fn attach(
        &self,
        target: &mut BindTarget,
        driver: VifDriver,
        ports: &mut [Port],
        priority: Priority,
    ) -> Result<(), Failure> {
        match driver {
            VifDriver::NestedVlan => {
                let ids: Vec<_> = ports.iter().map(|port| port.id.clone()).collect();
                self.add_subports(target, &ids, priority).await?;
            }
            VifDriver::NestedDpdk => {
                let (server, _turn) = (target.parent_id(driver)?, self.parents.lock(&target.node).await);
                for port in ports.iter_mut().filter(|port| port.device_id != server) {
                    self.cloud.nova(priority).attach_interface(server, &port.id).await?;
                    port.device_id = server.to_owned();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes an attached port pass traffic: a MACVLAN port by its address pair, a subport that has stayed
    /// DOWN by attaching it anew.
    pub async fn connect(&self, mut target: BindTarget, port: &ledger::Port) -> Result<(), Failure> {
        let (node, ports, priority) = (&target.node, std::slice::from_ref(port), Priority::Urgent);
        if port.binding.kind == Kind::Macvlan {
            return self.set_pairs(node, ports, true).await;
        }
        self.disconnect(node, ports, priority).await?;

        self.find_parent(&mut target, priority).await?;
        self.add_subports(&mut target, std::slice::from_ref(&port.id), priority).await
    }

    /// The ports have one parent port, which the ledger names, so this works when the node is gone.
    pub async fn disconnect(
        &self,
        node: &str,
        ports: &[ledger::Port],
        priority: Priority,
    ) -> Result<(), Failure> {
        let Some(Binding { kind, carrier: parent_id, .. }) = ports.first().map(|it| &*it.binding) else {
            return Ok(());
        };
        if *kind == Kind::Macvlan {
            return self.set_pairs(node, ports, false).await;
        }
        let ids = Vec::from_iter(ports.iter().map(|port| port.id.clone()));
        let _turn = self.parents.lock(&node.to_owned()).await;
        if *kind == Kind::Vlan {
            return Ok(self.cloud.neutron(priority).remove_subports(parent_id, &ids).await?);
        }
        for id in ids {
            self.cloud.nova(priority).detach_interface(parent_id, &id).await?;
        }
        Ok(())
    }
}
