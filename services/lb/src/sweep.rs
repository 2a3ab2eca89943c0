//! Has every controller compare its keys with the cloud, on a timer.

use std::sync::Arc;

use anyhow::Result;
use kuryr_proto::SweepServicesResponse;
use kuryr_runtime::{
    controller::{Controller, Handle, orphans::DeletionLimit},
    sharding::shards::Shards,
};

use crate::{
    gates::GateController,
    ingress::controller::IngressController,
    model::capabilities::NoBalancers,
    service::{self, controller::ServiceController},
};

pub struct Sweep {
    pub shards: Shards,
    pub limit: DeletionLimit,
    pub services: (Handle<ServiceController>, Arc<ServiceController>),
    pub gates: (Handle<GateController>, Arc<GateController>),
    pub ingress: (Handle<IngressController>, Arc<IngressController>),
}

impl Sweep {
    /// Unless `thorough`, a load balancer's time stamp answers for its parts.
    pub async fn run(&self, thorough: bool, max_orphans: u32) -> Result<SweepServicesResponse> {
        let (services, ServiceController { cloud, index, .. }) = (&self.services.0, &*self.services.1);
        self.gates.0.push_behind(self.gates.1.keys());
        if !cloud.config.kubernetes.services
            && !index.lock().has_records()
            && self.ingress.1.keys().is_empty()
        {
            return Ok(SweepServicesResponse::default());
        }
        let capabilities = match cloud.discover().await {
            Err(error) if error.is::<NoBalancers>() => None,
            capabilities => Some(capabilities?),
        };
        cloud.capabilities.lock().await.clone_from(&capabilities);
        let mut response = SweepServicesResponse::default();
        if capabilities.is_some() {
            let collector = self.limit.collector(&self.shards, max_orphans);
            response = service::sweep::sweep(cloud, index, services, collector, thorough).await?;
        }
        let routers = self.ingress.1.keys();
        routers.iter().for_each(|key| self.ingress.0.leave(key, thorough));
        tokio::join!(services.revisit(self.services.1.keys()), self.ingress.0.revisit(routers));
        Ok(response)
    }
}
