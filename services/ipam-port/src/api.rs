//! The IpamPort gRPC service.

use std::sync::Arc;

use kuryr_proto::{
    ListNodesRequest, ListNodesResponse, SweepRequest, SweepResponse,
    ipam_port_server::{IpamPort, IpamPortServer},
    list_nodes_response::NodeSummary,
};
use tonic::{Request, Response, Status, service::Routes};

use crate::Ipam;

pub fn routes(ipam: Arc<Ipam>) -> Routes {
    Routes::new(IpamPortServer::from_arc(ipam))
}

#[tonic::async_trait]
impl IpamPort for Ipam {
    async fn list_nodes(&self, _: Request<ListNodesRequest>) -> Result<Response<ListNodesResponse>, Status> {
        let view = self.view.lock();
        let nodes = view.nodes().filter_map(|(name, node)| {
            let problem = self.with_work(name, |work| work.problem().cloned())?;
            let counts = node.ledger().map(|ledger| ledger.counts()).unwrap_or_default();
            Some(NodeSummary {
                name: name.clone(),
                held: counts.held,
                idle: counts.idle,
                in_transit: counts.in_transit,
                waiting_pods: node.waiting().len() as u32,
                problem: problem.map(|failure| failure.message).unwrap_or_default(),
            })
        });
        Ok(Response::new(ListNodesResponse { shards: self.shards.held(), nodes: nodes.collect() }))
    }

    async fn sweep(&self, request: Request<SweepRequest>) -> Result<Response<SweepResponse>, Status> {
        Ipam::sweep(self, request.get_ref().max_orphans)
            .await
            .map(Response::new)
            .map_err(|error| Status::unavailable(format!("{error:#}")))
    }
}
