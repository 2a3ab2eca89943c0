//! This cluster's ports in Neutron: how they are marked, made, found and put right.

use std::{collections::BTreeMap, sync::Arc};

use kuryr_cloud::{
    Cloud, Error, ErrorKind, Priority,
    neutron::{NewPort, Port, PortChange},
};
use kuryr_records::ledger::{Address, Binding, Route, Subnet};
use parking_lot::Mutex;

use crate::{plan::Class, work::Sighting};

const DEVICE_OWNER: &str = "compute:kuryr";
const DESCRIPTION_PREFIX: &str = "kuryr cluster=";
/// Never a UUID, which would make Neutron tell Nova of every change.
const DEVICE_PREFIX: &str = "node:";

pub struct Ports {
    pub cloud: Cloud,
    pub class: Class,
    /// The proof of ownership. Unlike a tag, every Neutron takes it in the create call.
    description: String,
    tags: Vec<String>,
    subnets: Mutex<Arc<BTreeMap<String, Subnet>>>,
}

impl Ports {
    pub fn new(cloud: Cloud, cluster_id: &str, resource_tags: &[String], class: Class) -> Self {
        let tags = resource_tags.iter().cloned().chain([format!("kuryr-cluster={cluster_id}")]).collect();
        Self {
            cloud,
            class,
            description: format!("{DESCRIPTION_PREFIX}{cluster_id}"),
            tags,
            subnets: Mutex::default(),
        }
    }

    pub fn subnets(&self) -> Arc<BTreeMap<String, Subnet>> {
        self.subnets.lock().clone()
    }

    pub async fn subnet(&self, id: &str, priority: Priority) -> Result<Subnet, Error> {
        match self.subnets().get(id) {
            Some(subnet) => Ok(subnet.clone()),
            None => self.read_subnet(id, priority).await,
        }
    }

    pub async fn read_subnet(&self, id: &str, priority: Priority) -> Result<Subnet, Error> {
        let neutron = self.cloud.neutron(priority);
        let subnet = neutron.subnet(id).await?;
        let network = neutron.network(&subnet.network_id).await?;
        let routes = subnet.host_routes.iter().map(|route| Route {
            destination: route.destination,
            gateway: Some(route.nexthop).filter(|hop| !hop.is_unspecified()),
        });
        let subnet = Subnet {
            id: subnet.id,
            network_id: network.id,
            network_name: network.name,
            mtu: network.mtu.unwrap_or_default(),
            cidr: subnet.cidr,
            gateway: subnet.gateway_ip,
            dns: subnet.dns_nameservers,
            routes: routes.collect(),
        };
        Arc::make_mut(&mut self.subnets.lock()).insert(subnet.id.clone(), subnet.clone());
        Ok(subnet)
    }

    /// The marked ports of one node, or of all.
    pub async fn list(&self, node: Option<&str>, priority: Priority) -> Result<Vec<Port>, Error> {
        let device = node.map(device_id);
        let mut filters = vec![("device_owner", DEVICE_OWNER), ("description", self.description.as_str())];
        filters.extend(device.as_deref().map(|device| ("device_id", device)));
        let mut ports = self.cloud.neutron(priority).ports(&filters).await?;
        // The database compares without case, and a Neutron may ignore a filter.
        ports.retain(|port| self.node_of(port).is_some_and(|of| node.is_none_or(|node| node == of)));
        Ok(ports)
    }

    /// The node whose port this provably is.
    pub fn node_of<'a>(&self, port: &'a Port) -> Option<&'a str> {
        let marked = port.device_owner == DEVICE_OWNER && port.description == self.description;
        port.device_id.strip_prefix(DEVICE_PREFIX).filter(|node| marked && !node.is_empty())
    }

    /// Whether a port that one of our records names can be ours, marked or not. It cannot once another
    /// cluster has marked it, or someone has attached it elsewhere.
    pub fn may_claim(&self, port: &Port) -> bool {
        let foreign =
            port.description.starts_with(DESCRIPTION_PREFIX) && port.description != self.description;
        port.device_owner == DEVICE_OWNER && !foreign
    }

    pub async fn create(
        &self,
        node: &str,
        count: u32,
        name: &str,
        priority: Priority,
    ) -> Result<Vec<Port>, Error> {
        let port = NewPort {
            project_id: self.class.project.clone(),
            network_id: self.subnet(&self.class.subnet, priority).await?.network_id,
            subnet_id: self.class.subnet.clone(),
            name: name.to_owned(),
            description: self.description.clone(),
            device_owner: DEVICE_OWNER.to_owned(),
            device_id: device_id(node),
            host: node.to_owned(),
            security_groups: self.class.groups.clone(),
            tags: self.tags.clone(),
        };
        self.cloud.neutron(priority).create_ports(&port, count as usize).await
    }

    /// Writes only what differs. `None` if the port is gone, or no longer ours.
    pub async fn repair(&self, node: &str, id: &str, name: &str) -> Result<Option<Port>, Error> {
        let neutron = self.cloud.neutron(Priority::Background);
        let Some(mut port) = neutron.port(id).await?.filter(|port| self.may_claim(port)) else {
            return Ok(None);
        };
        let unless_is = |present: &str, wanted: &str| (present != wanted).then(|| wanted.to_owned());
        let change = PortChange {
            name: unless_is(&port.name, name),
            description: unless_is(&port.description, &self.description),
            device_id: unless_is(&port.device_id, &device_id(node)),
            // Naming the host again makes Neutron try a failed binding again.
            host: binding(&port, node).is_none().then(|| node.to_owned()),
            security_groups: (groups(&port) != self.class.groups).then(|| self.class.groups.clone()),
            admin_state_up: (!port.admin_state_up).then_some(true),
        };
        if change != PortChange::default() {
            neutron.update_port(id, &change, Some(port.revision_number)).await?;
            // The reply to an update leaves out which driver has bound the port.
            let Some(updated) = neutron.port(id).await? else { return Ok(None) };
            port = updated;
        }
        let missing: Vec<_> = self.tags.iter().filter(|tag| !port.tags.contains(tag)).cloned().collect();
        if !missing.is_empty() {
            port.tags.extend(missing);
            neutron.set_port_tags(id, &port.tags).await?;
        }
        Ok(Some(port))
    }

    /// False if the port is gone.
    pub async fn rename(&self, id: &str, name: &str) -> Result<bool, Error> {
        let neutron = self.cloud.neutron(Priority::Background);
        let change = PortChange { name: Some(name.to_owned()), ..PortChange::default() };
        match neutron.update_port(id, &change, None).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub fn sighting(&self, port: &Port, node: &str) -> Sighting {
        let addresses =
            port.fixed_ips.iter().map(|ip| Address { subnet: ip.subnet_id.clone(), ip: ip.ip_address });
        let mut addresses: Vec<_> = addresses.collect();
        addresses.sort_by_key(|address| address.ip);
        Sighting {
            id: port.id.clone(),
            mac: port.mac_address.clone(),
            addresses,
            project: port.project_id.clone(),
            groups: groups(port),
            name: port.name.clone(),
            binding: binding(port, node),
            enabled: port.admin_state_up,
            intact: port.admin_state_up
                && self.node_of(port) == Some(node)
                && self.tags.iter().all(|tag| port.tags.contains(tag)),
        }
    }
}

fn device_id(node: &str) -> String {
    format!("{DEVICE_PREFIX}{node}")
}

fn groups(port: &Port) -> Vec<String> {
    let mut groups = port.security_groups.clone();
    groups.sort();
    groups
}

fn binding(port: &Port, node: &str) -> Option<Binding> {
    let details = &port.vif_details;
    (port.host == node && port.vif_type == "ovs").then(|| Binding {
        bridge: details.bridge_name.clone().unwrap_or_default(),
        hybrid: details.ovs_hybrid_plug,
        ovn: details.bound_drivers.values().any(|driver| driver == "ovn"),
        port_filter: details.port_filter,
    })
}
