//! Subnets as ledgers describe them, each as last read.

use std::{collections::BTreeMap, sync::Arc};

use kuryr_cloud::{Error, Priority, neutron};
use kuryr_records::ledger::{Route, Subnet};

use super::Client;
use crate::model::network_name::NetworkName;

impl Client {
    pub fn subnets(&self) -> Arc<BTreeMap<String, Subnet>> {
        self.subnets.lock().clone()
    }

    pub async fn subnet(&self, id: &str, priority: Priority) -> Result<Subnet, Error> {
        match self.subnets().get(id) {
            Some(subnet) => Ok(subnet.clone()),
            None => self.read_subnet(id, priority).await,
        }
    }

    /// As `subnet`, but a spare is read again, since another replica may have given it to a namespace.
    pub async fn subnet_and_its_owner(&self, id: &str, priority: Priority) -> Result<Subnet, Error> {
        match self.subnets().get(id).filter(|subnet| !subnet.is_spare()) {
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
        let name = NetworkName::parse(&network.name)
            .filter(|_| self.config.namespace_subnet.pools.contains(&subnet.subnetpool_id));
        let mut segments = network.segments.into_iter().chain([network.segment]);
        let physical = segments.find(|segment| ["flat", "vlan"].contains(&segment.kind.as_str()));
        self.segments.lock().extend(physical.map(|segment| (network.id.clone(), segment)));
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
        self.note_subnet(subnet.clone());
        subnet
    }

    pub fn note_subnet(&self, subnet: Subnet) {
        Arc::make_mut(&mut self.subnets.lock()).insert(subnet.id.clone(), subnet);
    }
}
