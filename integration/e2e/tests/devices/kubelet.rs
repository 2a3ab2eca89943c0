//! kubelet's PodResources API, on the guest.

use kuryr_integration::{command::Process, env, node::NODE5, wait::eventually};
use kuryr_proto::kubelet::{
    ListPodResourcesRequest, ListPodResourcesResponse, PodResources,
    pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer},
};
use tokio::{net::TcpListener, runtime::Runtime};
use tonic::{
    Request, Response, Status,
    transport::{Server, server::TcpIncoming},
};

const FOLDER: &str = "/var/lib/kubelet/pod-resources";

struct Lister(Vec<PodResources>);

#[tonic::async_trait]
impl PodResourcesLister for Lister {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        Ok(Response::new(ListPodResourcesResponse { pod_resources: self.0.clone() }))
    }
}

/// Answers with these until it is dropped.
pub fn serve(pods: Vec<PodResources>) -> (Process, Runtime) {
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind((env("CONTROL"), 0))).unwrap();
    let address = listener.local_addr().unwrap();
    let service = PodResourcesListerServer::new(Lister(pods));
    runtime.spawn(Server::builder().serve_with_incoming(service, TcpIncoming::from(listener)));
    NODE5.script(&format!("rm -rf {FOLDER}; mkdir {FOLDER}")).run();
    let relay = NODE5.cmd(&format!("socat UNIX-LISTEN:{FOLDER}/kubelet.sock,fork TCP:{address}")).spawn();
    eventually("the socket exists", || NODE5.cmd(&format!("test -S {FOLDER}/kubelet.sock")).attempt());
    (relay, runtime)
}
