//! This cluster's ports in Neutron: how they are marked, made, found and put right.

use std::{collections::BTreeMap, sync::Arc};

use kuryr_cloud::{
    Cloud, Error, ErrorKind, Marks, Priority,
    neutron::{self, NewPort, Port, PortChange},
};
use kuryr_config::Config;
use kuryr_records::ledger::{Address, Binding, Route, Subnet};
use parking_lot::Mutex;

use crate::{
    class::{Class, Order, sorted},
    networks::NetworkName,
    work::Sighting,
};

pub const DEVICE_OWNER: &str = "compute:kuryr";
/// Keeps a chosen address or MAC out of stock, even if its pod is gone by the time that the port is found.
const BESPOKE_TAG: &str = "kuryr-bespoke";
/// Never a UUID, which would make Neutron tell Nova of every change.
const DEVICE_PREFIX: &str = "node:";

pub struct Ports {
    pub cloud: Cloud,
    pub marks: Marks,
    pools: Vec<String>,
    subnets: Mutex<Arc<BTreeMap<String, Subnet>>>,
}

impl Ports {
    pub fn new(cloud: Cloud, cluster_id: &str, config: &Config) -> Self {
        Self {
            cloud,
            marks: Marks::new(cluster_id, config.neutron_defaults.tags(cluster_id)),
            pools: config.namespace_subnet.pools.clone(),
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
        Ok(self.remember(subnet, network))
    }

    pub fn forget_subnets(&self, unless: impl Fn(&Subnet) -> bool) {
        Arc::make_mut(&mut self.subnets.lock()).retain(|_, subnet| unless(subnet));
    }

    pub fn remember(&self, subnet: neutron::Subnet, network: neutron::Network) -> Subnet {
        // A name is anyone's to give; only the pool shows that the range is the operator's.
        let name = NetworkName::parse(&network.name).filter(|_| self.pools.contains(&subnet.subnetpool_id));
        let size = subnet.size();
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
            project: subnet.project_id,
            namespace: name.map(|name| name.namespace_uid).unwrap_or_default(),
            external: network.external,
            size,
        };
        Arc::make_mut(&mut self.subnets.lock()).insert(subnet.id.clone(), subnet.clone());
        subnet
    }

    /// The marked ports of one node, or of all.
    pub async fn list(&self, node: Option<&str>, priority: Priority) -> Result<Vec<Port>, Error> {
        let device = node.map(device_id);
        let mut filters =
            vec![("device_owner", DEVICE_OWNER), ("description", self.marks.description.as_str())];
        filters.extend(device.as_deref().map(|device| ("device_id", device)));
        let mut ports = self.cloud.neutron(priority).ports(&filters).await?;
        // The database compares without case, and a Neutron may ignore a filter.
        ports.retain(|port| self.node_of(port).is_some_and(|of| node.is_none_or(|node| node == of)));
        Ok(ports)
    }

    /// The node whose port this provably is.
    pub fn node_of<'a>(&self, port: &'a Port) -> Option<&'a str> {
        let marked = port.device_owner == DEVICE_OWNER && port.description == self.marks.description;
        port.device_id.strip_prefix(DEVICE_PREFIX).filter(|node| marked && !node.is_empty())
    }

    /// Whether a port that one of our records names can be ours, marked or not. It cannot once another
    /// cluster has marked it, or someone has attached it elsewhere.
    pub fn may_claim(&self, port: &Port) -> bool {
        port.device_owner == DEVICE_OWNER && !self.marks.is_another_cluster_s(&port.description)
    }

    pub async fn create(
        &self,
        node: &str,
        order: &Order,
        count: u32,
        name: &str,
        priority: Priority,
    ) -> Result<Vec<Port>, Error> {
        let (Order { class, addresses, mac }, mut network_id) = (order, String::new());
        for id in &class.subnets {
            network_id = self.subnet(id, priority).await?.network_id;
        }
        let chosen =
            |id: &String| addresses.iter().find(|address| address.subnet == *id).map(|address| address.ip);
        let bespoke = order.is_particular().then(|| BESPOKE_TAG.to_owned());
        let port = NewPort {
            project_id: class.project.clone(),
            network_id,
            addresses: class.subnets.iter().map(|id| (id.clone(), chosen(id))).collect(),
            mac_address: mac.clone().unwrap_or_default(),
            qos_policy_id: class.qos_policy.clone(),
            name: name.to_owned(),
            description: self.marks.description.clone(),
            device_owner: DEVICE_OWNER.to_owned(),
            device_id: device_id(node),
            host: node.to_owned(),
            security_groups: class.groups.clone(),
            tags: self.marks.tags.iter().cloned().chain(bespoke.clone()).collect(),
        };
        let mut ports = self.cloud.neutron(priority).create_ports(&port, count as usize).await?;
        // Not every Neutron takes tags in the create call.
        ports.iter_mut().for_each(|port| port.tags.extend(bespoke.clone()));
        Ok(ports)
    }

    /// Writes only what differs. `None` if the port is gone, or no longer ours.
    pub async fn repair(
        &self,
        node: &str,
        id: &str,
        name: &str,
        class: &Class,
        priority: Priority,
    ) -> Result<Option<Port>, Error> {
        match self.try_repair(node, id, name, class, priority).await {
            // Neutron raises the revision when a port goes up or down.
            Err(error) if error.kind() == ErrorKind::Stale => {
                self.try_repair(node, id, name, class, priority).await
            }
            result => result,
        }
    }

    async fn try_repair(
        &self,
        node: &str,
        id: &str,
        name: &str,
        class: &Class,
        priority: Priority,
    ) -> Result<Option<Port>, Error> {
        let neutron = self.cloud.neutron(priority);
        let Some(mut port) = neutron.port(id).await?.filter(|port| self.may_claim(port)) else {
            return Ok(None);
        };
        let unless_is = |present: &str, wanted: &str| (present != wanted).then(|| wanted.to_owned());
        let change = PortChange {
            name: unless_is(&port.name, name),
            description: unless_is(&port.description, &self.marks.description),
            device_id: unless_is(&port.device_id, &device_id(node)),
            // Naming the host again makes Neutron try a failed binding again.
            host: binding(&port, node).is_none().then(|| node.to_owned()),
            security_groups: (sorted(port.security_groups.clone()) != class.groups)
                .then(|| class.groups.clone()),
            qos_policy_id: unless_is(&port.qos_policy_id, &class.qos_policy)
                .map(|id| Some(id).filter(|id| !id.is_empty())),
            admin_state_up: (!port.admin_state_up).then_some(true),
        };
        if change != PortChange::default() {
            let updated = neutron.update_port(id, &change, Some(port.revision_number)).await?;
            // The reply to an update leaves out which driver has bound the port.
            let updated = match change.host {
                None => Some(Port { vif_details: port.vif_details, ..updated }),
                Some(_) => neutron.port(id).await?,
            };
            let Some(updated) = updated else { return Ok(None) };
            port = updated;
        }
        if let Some(tags) = self.marks.completed_tags(&port.tags) {
            port.tags = tags;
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
            groups: sorted(port.security_groups.clone()),
            qos_policy: port.qos_policy_id.clone(),
            name: port.name.clone(),
            binding: binding(port, node),
            enabled: port.admin_state_up,
            bespoke: port.tags.iter().any(|tag| tag == BESPOKE_TAG),
            intact: port.admin_state_up
                && self.node_of(port) == Some(node)
                && self.marks.completed_tags(&port.tags).is_none(),
        }
    }
}

fn device_id(node: &str) -> String {
    format!("{DEVICE_PREFIX}{node}")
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
