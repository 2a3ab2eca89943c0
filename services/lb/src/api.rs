//! The Lb gRPC service.

use std::sync::Arc;

use kuryr_proto::{
    ListServicesRequest, ListServicesResponse, SweepServicesRequest, SweepServicesResponse,
    lb_server::LbServer, list_services_response::ServiceSummary,
};
use tonic::{Request, Response, Status, service::Routes};

use crate::Lb;

pub fn routes(lb: Arc<Lb>) -> Routes {
    Routes::new(LbServer::from_arc(lb))
}

#[tonic::async_trait]
impl kuryr_proto::lb_server::Lb for Lb {
    async fn list_services(
        &self,
        _: Request<ListServicesRequest>,
    ) -> Result<Response<ListServicesResponse>, Status> {
        let mut services = Vec::new();
        for (name, memory) in self.memories.lock().iter() {
            let mut summary =
                ServiceSummary { name: name.to_string(), state: "RECONCILING".into(), ..Default::default() };
            if let Ok(memory) = memory.try_lock() {
                let balancer = memory.tree.as_ref().map(|tree| &tree.balancer);
                summary.load_balancer_id =
                    balancer.map(|each| each.id.clone()).or(memory.balancer_id.clone()).unwrap_or_default();
                summary.state = balancer.map_or(summary.state, |each| each.provisioning_status.clone());
                if memory.goes_without {
                    summary.state = "NONE".into();
                }
                summary.problem = memory.problem.clone();
            }
            services.push(summary);
        }
        services.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Response::new(ListServicesResponse { shards: self.shards.held(), services }))
    }

    async fn sweep(
        &self,
        request: Request<SweepServicesRequest>,
    ) -> Result<Response<SweepServicesResponse>, Status> {
        Lb::sweep(self, true, request.get_ref().max_orphans)
            .await
            .map(Response::new)
            .map_err(|error| Status::unavailable(format!("{error:#}")))
    }
}
