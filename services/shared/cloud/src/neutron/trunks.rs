//! The subports of trunks. Their present state comes with the parent port.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Neutron, Port, TIME_PER_PORT};
use crate::{Error, Owned, call::or_empty};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Trunk {
    #[serde(rename = "trunk_id")]
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub sub_ports: Vec<Subport>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Subport {
    pub port_id: String,
    #[serde(rename = "segmentation_id")]
    pub vlan: u16,
}

impl Trunk {
    pub fn vlan_of(&self, port: &str) -> Option<u16> {
        self.sub_ports.iter().find(|subport| subport.port_id == port).map(|subport| subport.vlan)
    }
}

impl Error {
    /// The trunk that has kept a port from being deleted.
    fn holding_trunk(&self) -> Option<String> {
        let text = Some(self.to_string()).filter(|_| self.is("PortInUseAsSubPort"))?;
        Some(text.split_once("for trunk ")?.1.get(..36)?.to_owned())
    }

    /// Whether another writer, or an earlier try, has taken one of the VLAN IDs or added one of the ports.
    pub fn is_subport_clash(&self) -> bool {
        self.is("DuplicateSubPort") || self.is("TrunkPortInUse")
    }
}

impl Neutron {
    /// All or nothing.
    pub async fn add_subports(&self, trunk: &str, subports: &[Subport]) -> Result<(), Error> {
        let entry = |Subport { port_id, vlan }: &Subport| json!({"port_id": port_id, "segmentation_type": "vlan", "segmentation_id": vlan});
        self.change_subports(trunk, "add_subports", subports.iter().map(entry).collect()).await
    }

    /// Succeeds also for ports that are not on the trunk, and if the trunk is gone.
    pub async fn remove_subports(&self, trunk: &str, ports: &[String]) -> Result<(), Error> {
        let mut ports = ports.to_vec();
        while !ports.is_empty() {
            let entries = ports.iter().map(|id| json!({"port_id": id})).collect();
            match self.change_subports(trunk, "remove_subports", entries).await {
                // One that is not there fails them all, and is named.
                Err(error) if error.is("SubPortNotFound") => {
                    let text = error.to_string();
                    let missing = ports.iter().position(|id| text.contains(id)).ok_or(error)?;
                    ports.remove(missing);
                }
                Err(error) if !error.is("TrunkNotFound") => return Err(error),
                _ => break,
            }
        }
        Ok(())
    }

    /// Deletes a port that may still be on a trunk, as after a lost reply.
    pub async fn delete_port_or_subport(&self, port: &Owned<Port>) -> Result<(), Error> {
        let Err(error) = self.delete(port).await else { return Ok(()) };
        self.remove_subports(&error.holding_trunk().ok_or(error)?, std::slice::from_ref(&port.id)).await?;
        self.delete(port).await
    }

    async fn change_subports(&self, trunk: &str, action: &str, entries: Vec<Value>) -> Result<(), Error> {
        let mut call = self.call(Method::PUT, "subports", &["trunks", trunk, action]);
        call.extra_time = TIME_PER_PORT.saturating_mul(entries.len() as u32);
        call.body = Some(json!({"sub_ports": entries}));
        self.client.send(&call).await.map(drop)
    }
}
