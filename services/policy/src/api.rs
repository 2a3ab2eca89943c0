//! The Policy gRPC service.

use std::sync::Arc;

use kuryr_proto::{SweepGroupsRequest, SweepGroupsResponse, policy_server::PolicyServer};
use tonic::{Request, Response, Status, service::Routes};

use crate::controller::sweep::Sweep;

pub fn routes(sweep: Arc<Sweep>) -> Routes {
    Routes::new(PolicyServer::from_arc(sweep))
}

#[tonic::async_trait]
impl kuryr_proto::policy_server::Policy for Sweep {
    async fn sweep(
        &self,
        request: Request<SweepGroupsRequest>,
    ) -> Result<Response<SweepGroupsResponse>, Status> {
        let swept = self.run(request.get_ref().max_orphans).await;
        swept.map(Response::new).map_err(|error| Status::unavailable(format!("{error:#}")))
    }
}
