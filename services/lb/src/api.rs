//! The Lb gRPC service.

use std::sync::Arc;

use kuryr_proto::{
    ListServicesRequest, ListServicesResponse, SweepServicesRequest, SweepServicesResponse,
    lb_server::{Lb, LbServer},
    list_services_response::ServiceSummary,
};
use tonic::{Request, Response, Status, service::Routes};

use crate::sweep::Sweep;

type Reply<T> = Result<Response<T>, Status>;

pub fn routes(sweep: Arc<Sweep>) -> Routes {
    Routes::new(LbServer::from_arc(sweep))
}

#[tonic::async_trait]
impl Lb for Sweep {
    async fn list_services(&self, _: Request<ListServicesRequest>) -> Reply<ListServicesResponse> {
        let mut services = self.services.0.inspect(|name, state| {
            let status = state.and_then(|it| match it.goes_without {
                true => Some("NONE"),
                false => Some(&it.found.as_ref()?.balancer.provisioning_status),
            });
            let id = state
                .and_then(|it| it.found.as_ref().map(|found| &found.balancer.id).or(it.balancer_id.as_ref()));
            Some(ServiceSummary {
                name: name.to_string(),
                state: status.unwrap_or("RECONCILING").into(),
                load_balancer_id: id.cloned().unwrap_or_default(),
                problem: state.map(|it| it.problem.clone()).unwrap_or_default(),
            })
        });
        services.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Response::new(ListServicesResponse { shards: self.shards.held(), services }))
    }

    async fn sweep(&self, request: Request<SweepServicesRequest>) -> Reply<SweepServicesResponse> {
        let swept = self.run(true, request.get_ref().max_orphans).await;
        swept.map(Response::new).map_err(|error| Status::unavailable(format!("{error:#}")))
    }
}
