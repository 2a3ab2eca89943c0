//! The watcher: the one service that watches Kubernetes, and streams what it sees to the others.
//!
//! ```text
//! API server ─> mirror (one per kind) ─> normalize ─> hub ─> server ══ gRPC ══> subscribers
//! ```

mod access;
mod gates;
mod hub;
mod listing;
mod mirror;
mod normalize;
mod packed;
mod server;
mod throttle;
mod vetting;

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, Result};
use kuryr_config::Config;
use kuryr_runtime::{
    Service, Stop,
    k8s::{Cluster, events::Events},
    process::tls,
    stream::directory::{Directory, Listing, fingerprint},
};
use tonic::service::Routes;

pub use crate::listing::{Forbidden, list_once};
use crate::{access::Gate, mirror::Mirrors, normalize as n, server::Server, throttle::Throttle};

/// Watches the whole cluster, for any subscriber that may read it.
pub async fn run(config: Arc<Config>, cluster: Cluster, stop: Stop) -> Result<()> {
    let mut service = Service::new("watcher", stop);
    let dir = service.claim(&config.default.runtime_dir)?;
    let mirrors = mirror_cluster(&mut service, &config, &cluster);
    let (client, timeout) = (cluster.client.clone(), config.lb.readiness_gate_timeout);
    let events =
        Events::start(&mut service, client.clone(), "kuryr-controller", config.kubernetes.use_events);
    service.spawn(gates::open_overdue(mirrors.hub.clone(), client, events, timeout));
    // Each agent has a connection.
    kuryr_runtime::allow_open_files();

    // The key never leaves this process; subscribers pin the certificate.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["kuryr-watcher".to_owned()])?.self_signed(&key)?;
    let tls = tls::grpc_server(certificate.der().clone(), key.into())?;
    let hub = mirrors.hub.clone();
    let throttle = Throttle::new(move || hub.lock().node_addresses());
    let gate = Gate { client: cluster.client.clone(), throttle: throttle.clone() };
    let guarded = Server::routes(mirrors.clone(), Some(gate), &service);
    service.serve_tls(config.watcher.port, tls, guarded, move |stream| throttle.accept(stream)).await?;
    service.serve_locally(dir, Server::routes(mirrors, None, &service))?;
    service.serve_http(config.watcher.health_port, config.watcher.metrics_port).await?;

    let fingerprint = fingerprint(certificate.der());
    let directory = Directory::new(cluster.client.clone(), &config.kubernetes.lease_namespace);
    directory.publish(&mut service, move || {
        let (config, cluster, fingerprint) = (config.clone(), cluster.clone(), fingerprint.clone());
        async move {
            let unknown = "cannot find this host's address; set [watcher] address";
            let ip = match config.watcher.address {
                Some(ip) => ip,
                None => cluster.own_address().await.context(unknown)?,
            };
            Ok(Listing { address: SocketAddr::new(ip, config.watcher.port), fingerprint })
        }
    });
    service.wait().await
}

/// Watches the whole cluster for whoever has the routes, with no socket and no Lease.
pub fn start_direct(config: &Config, cluster: &Cluster, stop: Stop) -> (Service, Routes) {
    let mut service = Service::new("watcher", stop);
    let routes = Server::routes(mirror_cluster(&mut service, config, cluster), None, &service);
    (service, routes)
}

fn mirror_cluster(service: &mut Service, config: &Config, cluster: &Cluster) -> Arc<Mirrors> {
    let mut mirrors = Mirrors::new(service, config, cluster);
    mirrors.hub.lock().vetting = Some(Default::default());
    mirrors.add::<n::Pod>(service, None);
    mirrors.add::<n::Node>(service, None);
    mirrors.add::<n::KuryrNode>(service, None);
    mirrors.add::<n::KuryrPort>(service, None);
    mirrors.add::<n::Namespace>(service, None);
    mirrors.add::<n::StatefulSet>(service, None);
    mirrors.add::<n::NetworkPolicy>(service, None);
    mirrors.add::<n::ClusterNetworkPolicy>(service, None);
    mirrors.add::<n::KuryrIdentity>(service, None);
    // Also of features that are off, since what those have made must still be released.
    mirrors.add::<n::KuryrNetwork>(service, None);
    mirrors.add::<n::KuryrGroupSet>(service, None);
    mirrors.add::<n::Service>(service, None);
    mirrors.add::<n::EndpointSlice>(service, None);
    mirrors.add::<n::KuryrLoadBalancer>(service, None);
    mirrors.add::<n::KuryrRouter>(service, None);
    if config.kubernetes.extra_interfaces {
        mirrors.add::<n::AttachmentDefinition>(service, None);
    }
    if config.kubernetes.openshift_machines {
        mirrors.add::<n::Machine>(service, None);
    }
    if config.ingress.ingresses {
        mirrors.add::<n::Ingress>(service, None);
        mirrors.add::<n::IngressClass>(service, None);
    }
    if config.ingress.routes {
        mirrors.add::<n::OpenshiftRoute>(service, None);
    }
    Arc::new(mirrors)
}

/// Watches one node's pods and ledger, for an agent in this process that has no token to show a shared
/// watcher. It reads with that agent's own access to the API server, and serves only under `runtime_dir`.
pub async fn run_for_node(
    config: &Config,
    cluster: &Cluster,
    node: &str,
    runtime_dir: &Path,
    stop: Stop,
) -> Result<()> {
    let mut service = Service::new("watcher", stop);
    let dir = service.claim(runtime_dir)?;
    let mut mirrors = Mirrors::new(&mut service, config, cluster);
    mirrors.add::<n::Pod>(&mut service, Some(format!("spec.nodeName={node}")));
    mirrors.add::<n::KuryrNode>(&mut service, Some(format!("metadata.name={node}")));
    if config.kubernetes.services {
        mirrors.add::<n::Node>(&mut service, None);
        mirrors.add::<n::Service>(&mut service, None);
        mirrors.add::<n::EndpointSlice>(&mut service, None);
    }
    service.serve_locally(dir, Server::routes(Arc::new(mirrors), None, &service))?;
    service.wait().await
}
