//! The IpamPort gRPC service.

use std::{collections::HashMap, sync::Arc};

use kuryr_proto::{
    ListNodesRequest, ListNodesResponse, SweepRequest, SweepResponse,
    ipam_port_server::{IpamPort, IpamPortServer},
    list_nodes_response::NodeSummary,
};
use tonic::{Request, Response, Status, service::Routes};

use crate::sweep::Sweep;

pub fn routes(sweep: Arc<Sweep>) -> Routes {
    Routes::new(IpamPortServer::from_arc(sweep))
}

#[tonic::async_trait]
impl IpamPort for Sweep {
    async fn list_nodes(&self, _: Request<ListNodesRequest>) -> Result<Response<ListNodesResponse>, Status> {
        let problems =
            self.nodes.inspect(|name, state| Some((name.clone(), state?.problem()?.message.clone())));
        let (index, mut problems) = (self.index.lock(), HashMap::<_, _>::from_iter(problems));
        let nodes = index.nodes().filter(|(name, _)| self.shards.holds(name)).map(|(name, node)| {
            let counts = node.ledger().map(|ledger| ledger.counts()).unwrap_or_default();
            NodeSummary {
                name: name.clone(),
                held: counts.held,
                idle: counts.idle,
                in_transit: counts.in_transit,
                waiting_pods: node.waiting().len() as u32,
                problem: problems.remove(name).unwrap_or_default(),
            }
        });
        Ok(Response::new(ListNodesResponse { shards: self.shards.held(), nodes: nodes.collect() }))
    }

    async fn sweep(&self, request: Request<SweepRequest>) -> Result<Response<SweepResponse>, Status> {
        let swept = self.run(request.get_ref().max_orphans).await;
        swept.map(Response::new).map_err(|error| Status::unavailable(format!("{error:#}")))
    }
}
