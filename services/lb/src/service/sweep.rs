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

/// By the Service's UID.
type Marked = BTreeMap<String, (Vec<Owned<LoadBalancer>>, Vec<Owned<FloatingIp>>)>;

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
                marked
                    .entry(uid.to_owned())
                    .or_default()
                    .0
                    .extend(cloud.ownership.claim(balancer.clone(), mark));
            }
            listing.balancers.insert(balancer.id.clone(), balancer);
        }
    }
    for ip in floating_ips(cloud, index, &listing).await? {
        if listing.ports.insert(ip.id.clone(), ip.port_id.clone()).is_none()
            && let Some(mark @ Mark::ServiceIp(uid)) = cloud.ownership.mark(&ip.description)
        {
            marked.entry(uid.to_owned()).or_default().1.extend(cloud.ownership.claim(ip.clone(), mark));
        }
    }
    for (uid, (balancers, ips)) in &marked {
        let ids = [
            balancers.iter().map(|it| it.id.clone()).collect(),
            ips.iter().map(|it| it.id.clone()).collect(),
        ];
        listing.marked.insert(uid.clone(), ids);
    }
    let (load_balancers, listing) = (marked.values().map(|it| it.0.len() as u32).sum(), Arc::new(listing));
    for (name, service) in index.lock().services() {
        if marked.remove(&service.uid).is_some()
            || service.has_finalizer
            || Need::of(service, &cloud.config).balancer.is_some()
        {
            services.leave(name.clone(), (service.uid.clone(), listing.clone()));
        }
    }
    clear_suspicion(cloud, &mut marked).await?;
    let delete = async |(balancers, ips): (Vec<Owned<LoadBalancer>>, Vec<Owned<FloatingIp>>)| {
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
            ips.extend(
                cloud
                    .neutron
                    .floating_ips(&Vec::from_iter(values.iter().map(|it| (key, it.as_str()))))
                    .await?,
            );
        }
    }
    Ok(ips)
}

/// Leaves those for which the API server, asked after the listing, has no Service.
async fn clear_suspicion(cloud: &Clients, suspects: &mut Marked) -> Result<()> {
    let (mut params, mut more) = (ListParams::default().limit(500), !suspects.is_empty());
    while more {
        let page = Api::<core::Service>::all(cloud.kube.clone())
            .list(&params)
            .await
            .map_err(failed("list the Services"))?;
        ensure!(
            params.continue_token.is_some() || !page.items.is_empty(),
            "the API server lists no Service, not even its own"
        );
        let address = |service: &core::Service| service.spec.as_ref()?.cluster_ip.clone();
        for service in
            page.items.iter().filter(|it| address(it).is_some_and(|ip| !["", "None"].contains(&&*ip)))
        {
            suspects.remove(&service.uid().unwrap_or_default());
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        more = params.continue_token.is_some();
    }
    Ok(())
}
