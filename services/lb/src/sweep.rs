//! Compares the cluster's load balancers and floating IPs with its Services, on a timer.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt, api::ListParams};
use kuryr_cloud::{
    neutron::{FloatingIp, VALUES_PER_FILTER},
    octavia::{Collection, LoadBalancer},
};
use kuryr_proto::{Namespace, SweepServicesResponse};
use kuryr_runtime::{controller::orphans::Tally, k8s::failed};

use crate::{Lb, memory::Memory, need::Need, survey::NoBalancers};

impl Lb {
    pub(crate) async fn sweep(&self, thorough: bool, max_orphans: u32) -> Result<SweepServicesResponse> {
        self.gates.revisit();
        let response = match self.read_survey().await {
            Ok(survey) => {
                *self.survey.lock().await = Some(Arc::new(survey));
                self.compare(thorough, max_orphans).await?
            }
            Err(error) if error.is::<NoBalancers>() => {
                *self.survey.lock().await = None;
                SweepServicesResponse::default()
            }
            Err(error) => return Err(error),
        };
        let names = self.view.lock().names();
        tokio::join!(self.queue.revisit(names), self.router.sweep(thorough));
        Ok(response)
    }

    /// Two listings cover all Services: Octavia stamps a load balancer whenever one of its parts changes, so
    /// only those with a new stamp are read again.
    async fn compare(&self, thorough: bool, max_orphans: u32) -> Result<SweepServicesResponse> {
        let mut balancers = Vec::new();
        for subnet in self.config.neutron_defaults.service_subnets() {
            balancers.extend(self.octavia.load_balancers(&[("vip_subnet_id", &subnet)]).await?);
        }
        let mut ips = self.floating_ips(&balancers).await?;
        ips.sort_by(|a, b| a.id.cmp(&b.id));
        ips.dedup_by(|a, b| a.id == b.id);
        let by_id: HashMap<_, _> = balancers.iter().map(|balancer| (&balancer.id, balancer)).collect();
        let ip_ports: HashMap<_, _> = ips.iter().map(|ip| (&ip.id, ip.port_id.as_ref())).collect();
        let mut owned = HashMap::<&str, (Vec<&LoadBalancer>, Vec<&FloatingIp>)>::new();
        for (uid, balancer) in
            balancers.iter().filter_map(|each| Some((self.marks.owner(&each.description)?, each)))
        {
            owned.entry(uid).or_default().0.push(balancer);
        }
        for (uid, ip) in ips.iter().filter_map(|each| Some((self.marks.owner(&each.description)?, each))) {
            owned.entry(uid).or_default().1.push(ip);
        }
        let load_balancers = owned.values().map(|(balancers, _)| balancers.len() as u32).sum();

        let services: Vec<_> = {
            let view = self.view.lock();
            let needing = view.services().filter(|(_, service)| {
                service.has_finalizer
                    || owned.contains_key(service.uid.as_str())
                    || Need::of(service, &self.config).balancer.is_some()
            });
            needing.map(|(name, service)| (name.clone(), service.uid.clone())).collect()
        };
        let checks = services.into_iter().map(|(name, uid)| {
            let (own_balancers, own_ips) = owned.remove(uid.as_str()).unwrap_or_default();
            let (by_id, ip_ports) = (&by_id, &ip_ports);
            async move {
                let Some(tenure) = self.shards.tenure(&name.to_string()) else { return };
                let memory = self.memory(&name);
                let memory: &mut Memory = &mut *memory.lock().await;
                memory.enter(tenure, &uid);
                let unchanged = memory
                    .tree
                    .as_ref()
                    .is_some_and(|tree| by_id.get(&tree.balancer.id) == Some(&&tree.balancer));
                if thorough || !unchanged || own_balancers.len() > 1 {
                    memory.doubt();
                }
                memory.has_stray_balancer = !own_balancers.is_empty();
                let attached =
                    memory.floating.as_ref().and_then(|(_, port, ip)| Some((&ip.as_ref()?.ip_id, port)));
                memory.has_stray_floating_ip =
                    own_ips.iter().any(|ip| attached.is_none_or(|(id, _)| *id != ip.id));
                if memory.has_stray_floating_ip
                    || attached.is_some_and(|(id, port)| ip_ports.get(id) != Some(&Some(port)))
                {
                    memory.floating = None;
                }
                (memory.refused, memory.build_in_steps) = Default::default();
            }
        });
        join_all(checks.collect::<Vec<_>>()).await;
        let tally = self.brake.begin(&self.events, max_orphans);
        let (orphans, withheld) = (self.delete_orphans(owned, &tally).await?, tally.end());
        Ok(SweepServicesResponse { load_balancers, orphans, withheld })
    }

    /// Those of every project that has a namespace or a load balancer, and the addresses that all may use.
    async fn floating_ips(&self, balancers: &[LoadBalancer]) -> Result<Vec<FloatingIp>> {
        let (defaults, driver) =
            (&self.config.neutron_defaults, self.config.kubernetes.service_project_driver);
        let mut projects: BTreeSet<_> =
            balancers.iter().map(|balancer| balancer.project_id.clone()).collect();
        projects.extend(defaults.project.clone());
        let of_namespace =
            |namespace: &Namespace| defaults.project_of(driver, namespace.project.as_deref()).ok();
        projects.extend(self.view.lock().namespaces.values().filter_map(of_namespace));
        let allowed = self.config.tenants.allowed_floating_ips.iter().map(ToString::to_string).collect();
        let mut ips = Vec::new();
        for (key, values) in [("project_id", Vec::from_iter(projects)), ("floating_ip_address", allowed)] {
            for values in values.chunks(VALUES_PER_FILTER) {
                ips.extend(
                    self.neutron
                        .floating_ips(&Vec::from_iter(values.iter().map(|it| (key, it.as_str()))))
                        .await?,
                );
            }
        }
        Ok(ips)
    }

    /// What bears our mark for a Service that the API server, asked after the listing, does not have.
    async fn delete_orphans(
        &self,
        mut suspects: HashMap<&str, (Vec<&LoadBalancer>, Vec<&FloatingIp>)>,
        tally: &Tally<'_>,
    ) -> Result<u32> {
        let (mut params, mut more) = (ListParams::default().limit(500), !suspects.is_empty());
        while more {
            let page = Api::<core::Service>::all(self.client.clone())
                .list(&params)
                .await
                .map_err(failed("list the Services"))?;
            ensure!(
                params.continue_token.is_some() || !page.items.is_empty(),
                "the API server lists no Service, not even its own"
            );
            let addressed = page.items.iter().filter(|service| {
                service
                    .spec
                    .as_ref()
                    .and_then(|spec| spec.cluster_ip.as_deref())
                    .is_some_and(|ip| !["", "None"].contains(&ip))
            });
            let live: HashSet<_> = addressed.filter_map(ResourceExt::uid).collect();
            suspects.retain(|uid, _| !live.contains(*uid));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            more = params.continue_token.is_some();
        }
        if !tally.may_delete(suspects.len(), "Services' load balancers") {
            return Ok(0);
        }
        suspects.retain(|uid, _| self.shards.tenure(uid).is_some());
        let mut deleted = 0;
        let mut count = |what: &str, id: &str, result: Result<(), kuryr_cloud::Error>| match result {
            Ok(()) => {
                tracing::info!("deleted the {what} {id}, whose Service is gone");
                deleted += 1;
            }
            Err(error) => tracing::warn!("cannot delete the {what} {id}, whose Service is gone: {error}"),
        };
        for (balancers, ips) in suspects.into_values() {
            for ip in ips {
                count("floating IP", &ip.id, self.neutron.delete_floating_ip(&ip.id).await);
            }
            for balancer in balancers {
                if !balancer.provisioning_status.starts_with("PENDING") {
                    count(
                        "load balancer",
                        &balancer.id,
                        self.octavia.delete(Collection::LoadBalancers, &balancer.id).await,
                    );
                }
            }
        }
        Ok(deleted)
    }
}
