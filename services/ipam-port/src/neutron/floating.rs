//! Pods' floating IPs. One that we allocated is released; a named one is only ever detached.

use std::net::IpAddr;

use kuryr_cloud::{
    Error, Mark, Priority,
    neutron::{FloatingIp, NewFloatingIp},
};
use kuryr_records::ledger::Floating;

use super::Client;
use crate::model::port::{Cause, Failure};

fn address(ip: &FloatingIp) -> Option<IpAddr> {
    ip.floating_ip_address.parse().ok()
}

impl Client {
    pub async fn find_floating_ip(
        &self,
        wanted: IpAddr,
        priority: Priority,
    ) -> Result<Option<FloatingIp>, Error> {
        let neutron = self.cloud.neutron(priority);
        let found = neutron.floating_ips(&[("floating_ip_address", &wanted.to_string())]).await?;
        Ok(found.into_iter().find(|ip| address(ip) == Some(wanted)))
    }

    /// Those on the port that answer the ledger's entry.
    pub async fn attached(&self, port: &str, floating: Floating) -> Result<Vec<FloatingIp>, Error> {
        let mut ips = self.urgent().floating_ips(&[("port_id", port)]).await?;
        ips.retain(|ip| ip.port_id.as_deref() == Some(port));
        ips.retain(|ip| {
            floating.named.map_or(ip.description == self.ownership.description, |it| address(ip) == Some(it))
        });
        Ok(ips)
    }

    /// `namespace` is a UID. `refusal` says why it may not have an address with certain tags.
    pub async fn float(
        &self,
        port: &str,
        project: &str,
        floating: Floating,
        namespace: &str,
        refusal: impl Fn(IpAddr, &[String]) -> Option<String>,
    ) -> Result<Floating, Failure> {
        let (neutron, defaults) = (self.urgent(), &self.config.neutron_defaults);
        let ip = match (self.attached(port, floating).await?.pop(), floating.named) {
            (Some(ip), _) => ip,
            (None, Some(named)) => {
                // Neutron would take it from another port without a word.
                let Some(ip) =
                    self.find_floating_ip(named, Priority::Urgent).await?.filter(|ip| ip.port_id.is_none())
                else {
                    let message = format!("the floating IP {named} is gone, or in use on another port");
                    return Err(Failure { cause: Cause::AddressTaken, ..message.into() });
                };
                if let Some(why) = refusal(named, &ip.tags) {
                    return Err(Failure { cause: Cause::AddressTaken, ..why.into() });
                }
                neutron.attach_floating_ip(&ip.id, Some(port), Some(ip.revision_number)).await?;
                ip
            }
            (None, None) => {
                let new = NewFloatingIp {
                    project_id: project.to_owned(),
                    network_id: defaults.external_svc_net.clone().unwrap_or_default(),
                    subnet_id: defaults.external_svc_subnet.clone(),
                    description: self.ownership.description.clone(),
                    port_id: port.to_owned(),
                };
                neutron.create_floating_ip(&new).await?
            }
        };
        let attached = address(&ip);
        match self.ownership.claim(ip.clone(), Mark::Cluster) {
            Some(mut own) => neutron.complete_tags(&self.ownership, &mut own).await?,
            None => neutron.claim_floating_ip(&ip, namespace).await?,
        }
        Ok(Floating { attached, ..floating })
    }

    pub async fn unfloat(&self, port: &str, floating: Floating) -> Result<(), Error> {
        let neutron = self.urgent();
        for ip in self.attached(port, floating).await? {
            match self.ownership.claim(ip.clone(), Mark::Cluster).filter(|_| floating.named.is_none()) {
                Some(own) => neutron.delete(&own).await?,
                None => drop(neutron.attach_floating_ip(&ip.id, None, Some(ip.revision_number)).await?),
            }
        }
        Ok(())
    }
}
