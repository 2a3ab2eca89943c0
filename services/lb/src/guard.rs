//! NetworkPolicy on a provider that hides the client. Its listeners admit only what policy has published, and
//! only once they do is the amphora's address published, for the backends to admit.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use kuryr_cloud::octavia::LoadBalancer;
use kuryr_proto::{KuryrGroupSet, Service};
use kuryr_records::{group_set::Owner, prefixes};

use crate::{Lb, desired::Desired};

/// Returns whether the Service is guarded.
pub fn limit_sources(desired: &mut Desired, service: &Service, guard: Option<&KuryrGroupSet>) -> bool {
    let Some(guard) = guard.filter(|guard| guard.name == Owner::Service(service.uid.clone()).to_string())
    else {
        return false;
    };
    let vips: Vec<_> = desired.vips().map(|vip| vip.address).collect();
    for listener in &mut desired.listeners {
        // A port that policy has not seen yet admits nobody.
        let sources = guard.sources.get(&format!("{}/{}", listener.protocol, listener.port));
        let sources =
            sources.iter().flat_map(|sources| &sources.prefixes).filter_map(|text| prefixes::parse(text));
        let sources =
            sources.filter(|it| vips.iter().any(|vip| vip.is_ipv4() == it.addr().is_ipv4())).collect();
        listener.allowed = if listener.allowed.is_empty() {
            sources
        } else {
            prefixes::intersect(&listener.allowed, &sources)
        };
        // To Octavia none means everyone, and no client has the VIP.
        if listener.allowed.is_empty() {
            listener.allowed.insert(vips[0].into());
        }
    }
    desired.admitted_pods.clone_from(&guard.addresses);
    true
}

impl Lb {
    /// Those of every port of the servers that hold the VIP.
    pub(crate) async fn amphora_addresses(&self, balancer: &LoadBalancer) -> Result<BTreeSet<IpAddr>> {
        let Some(vip) = self.neutron.port(&balancer.vip_port_id).await? else {
            return Ok(BTreeSet::new());
        };
        let mut holders = self.neutron.ports(&[("network_id", &vip.network_id)]).await?;
        holders.retain(|port| {
            let mut pairs =
                port.allowed_address_pairs.iter().filter_map(|pair| prefixes::parse(&pair.ip_address));
            let shares_its_group =
                port.security_groups.iter().any(|group| vip.security_groups.contains(group));
            shares_its_group
                && !port.device_id.is_empty()
                && pairs.any(|pair| vip.fixed_ips.iter().any(|ip| pair.addr() == ip.ip_address))
        });
        let mut addresses = BTreeSet::new();
        for holder in holders {
            let ports = self.neutron.ports(&[("device_id", &holder.device_id)]).await?;
            let own = ports.into_iter().filter(|port| port.device_id == holder.device_id);
            addresses.extend(own.flat_map(|port| port.fixed_ips).map(|ip| ip.ip_address));
        }
        Ok(addresses)
    }
}
