//! Compares the cluster's load balancers and floating IPs with its Services. Two listings cover them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt, api::ListParams};
use kuryr_cloud::{
    Mark, Owned,
    neutron::{FloatingIp, VALUES_PER_FILTER},
    octavia::LoadBalancer,
};
use kuryr_proto::SweepServicesResponse;
use kuryr_runtime::{
    controller::{
        Handle,
        orphans::{Collector, Orphan},
    },
    k8s::failed,
};

use super::{controller::ServiceController, need::Need, state::Listing};
use crate::{index::Shared, octavia::Clients};

#[derive(Default)]
struct Resources {
    balancers: Vec<Owned<LoadBalancer>>,
    ips: Vec<Owned<FloatingIp>>,
}

/// By the Service's UID.
type Marked = BTreeMap<String, Resources>;

pub async fn sweep(
    cloud: &Clients,
    index: &Shared,
    services: &Handle<ServiceController>,
    collector: Collector<'_>,
    thorough: bool,
) -> Result<SweepServicesResponse> {
    let (mut listing, mut marked) = (Listing { thorough, ..Listing::default() }, Marked::new());
    for subnet in cloud.config.neutron_defaults.service_subnets() {
        for balancer in cloud.octavia.load_balancers(&[("vip_subnet_id", &subnet)]).await? {
            if let Some(mark @ Mark::Service(uid)) = cloud.ownership.mark(&balancer.description) {
                let own = marked.entry(uid.to_owned()).or_default();
                own.balancers.extend(cloud.ownership.claim(balancer.clone(), mark));
            }
            listing.balancers.insert(balancer.id.clone(), balancer);
        }
    }
    for ip in floating_ips(cloud, index, &listing).await? {
        if listing.ports.insert(ip.id.clone(), ip.port_id.clone()).is_none()
            && let Some(mark @ Mark::ServiceIp(uid)) = cloud.ownership.mark(&ip.description)
        {
            marked.entry(uid.to_owned()).or_default().ips.extend(cloud.ownership.claim(ip.clone(), mark));
        }
    }
    for (uid, Resources { balancers, ips }) in &marked {
        let balancers = balancers.iter().map(|it| it.id.clone()).collect();
        listing.marked.insert(uid.clone(), [balancers, ips.iter().map(|it| it.id.clone()).collect()]);
    }
    let load_balancers = marked.values().map(|it| it.balancers.len() as u32).sum();
    let listing = Arc::new(listing);
    for (name, service) in index.lock().services() {
        let is_needed = || Need::of(service, &cloud.config).balancer.is_some();
        if marked.remove(&service.uid).is_some() || service.has_finalizer || is_needed() {
            services.leave(name.clone(), (service.uid.clone(), listing.clone()));
        }
    }
    clear_suspicion(cloud, &mut marked).await?;
    let delete = async |Resources { balancers, ips }| {
        let idle =
            Vec::from_iter(balancers.iter().filter(|it| !it.provisioning_status.starts_with("PENDING")));
        for ip in &ips {
            cloud.neutron.delete(ip).await?;
            tracing::info!("deleted the floating IP {}, whose Service is gone", ip.id);
        }
        for balancer in &idle {
            cloud.octavia.delete_balancer(balancer).await?;
            tracing::info!("deleted the load balancer {}, whose Service is gone", balancer.id);
        }
        Ok((ips.len() + idle.len()) as u32)
    };
    let orphans = marked.into_iter().map(|(uid, own)| Orphan::new(&uid, own)).collect();
    let orphans = collector.collect("Services' load balancers", orphans, delete).await;
    Ok(SweepServicesResponse { load_balancers, orphans, withheld: collector.end() })
}

/// Those of every project that has a namespace or a load balancer, and the addresses that all may use.
async fn floating_ips(cloud: &Clients, index: &Shared, listing: &Listing) -> Result<Vec<FloatingIp>> {
    let (config, mut ips) = (&cloud.config, Vec::new());
    let mut projects = BTreeSet::from_iter(listing.balancers.values().map(|it| it.project_id.clone()));
    projects.extend(config.neutron_defaults.project.clone());
    {
        let index = index.lock();
        projects.extend(index.namespaces.keys().filter_map(|name| index.project_of(name)?.ok()));
    }
    let allowed = config.tenants.allowed_floating_ips.iter().map(ToString::to_string).collect();
    for (key, values) in [("project_id", Vec::from_iter(projects)), ("floating_ip_address", allowed)] {
        for values in values.chunks(VALUES_PER_FILTER) {
            let filters = Vec::from_iter(values.iter().map(|it| (key, it.as_str())));
            ips.extend(cloud.neutron.floating_ips(&filters).await?);
        }
    }
    Ok(ips)
}

/// Leaves those for which the API server, asked after the listing, has no Service.
async fn clear_suspicion(cloud: &Clients, suspects: &mut Marked) -> Result<()> {
    let (mut params, mut more) = (ListParams::default().limit(500), !suspects.is_empty());
    while more {
        let page = Api::<core::Service>::all(cloud.kube.clone()).list(&params).await;
        let page = page.map_err(failed("list the Services"))?;
        let is_first = params.continue_token.is_none();
        ensure!(!is_first || !page.items.is_empty(), "the API server lists no Service, not even its own");
        let address = |service: &core::Service| service.spec.as_ref()?.cluster_ip.clone();
        let has_address = |it: &&core::Service| address(it).is_some_and(|ip| !["", "None"].contains(&&*ip));
        for service in page.items.iter().filter(has_address) {
            suspects.remove(&service.uid().unwrap_or_default());
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        more = params.continue_token.is_some();
    }
    Ok(())
}
