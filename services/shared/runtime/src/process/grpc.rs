//! gRPC servers: each with reflection and health, and one per service on a root-only Unix socket.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use rustls::ServerConfig;
use tokio::{
    net::{TcpStream, UnixListener},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::ServingStatus;

use crate::{
    Service,
    process::{health::Probe, runtime_dir::RuntimeDir, service::listen},
};

/// How often each end of a stream checks that the other is there, and how long it waits for the answer.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(5);

/// On one connection.
const MOST_STREAMS: u32 = 8;

impl Service {
    pub fn claim(&self, runtime_dir: &Path) -> Result<RuntimeDir> {
        let dir = RuntimeDir::claim(runtime_dir, self.name)?;
        self.health.dir.get_or_init(|| dir.path.clone());
        Ok(dir)
    }

    /// Serves on the directory's socket. Calls under way are drained at a stop.
    pub fn serve_locally(&mut self, dir: RuntimeDir, routes: Routes) -> Result<()> {
        // The lock proves that any socket here is a dead process's.
        let _ = fs::remove_file(&dir.socket);
        let listener = UnixListener::bind(&dir.socket)
            .and_then(|listener| {
                fs::set_permissions(&dir.socket, Permissions::from_mode(0o600)).map(|()| listener)
            })
            .with_context(|| format!("cannot listen on {}", dir.socket.display()))?;
        let server = Server::builder().add_routes(self.with_introspection(routes)?);
        let stop = self.stop.clone().cancelled_owned();
        self.dir = Some(dir);
        self.spawn_draining(async move {
            Ok(server.serve_with_incoming_shutdown(UnixListenerStream::new(listener), stop).await?)
        });
        Ok(())
    }

    /// Serves over TLS, on the connections that `admit` takes. The routes must check their callers.
    pub async fn serve_tls(
        &mut self,
        port: u16,
        tls: ServerConfig,
        routes: Routes,
        admit: impl Fn(&TcpStream) -> bool + Send + 'static,
    ) -> Result<()> {
        let incoming = TcpIncoming::from(listen(port).await?).with_nodelay(Some(true));
        let incoming = incoming.filter(move |stream| stream.as_ref().map_or(true, &admit));
        // tonic's own acceptor takes no choice of key exchanges.
        let acceptor = TlsAcceptor::from(Arc::new(tls));
        let handshakes = incoming.map(move |stream| {
            let handshake = stream.map(|stream| timeout(KEEPALIVE, acceptor.accept(stream)));
            async move {
                match handshake {
                    Ok(handshake) => Some(Ok(handshake.await.ok()?.ok()?)),
                    Err(error) => Some(Err(error)),
                }
            }
        });
        let incoming = futures::StreamExt::buffer_unordered(handshakes, usize::MAX).filter_map(|it| it);
        let server = Server::builder()
            .max_concurrent_streams(MOST_STREAMS)
            .http2_keepalive_interval(Some(KEEPALIVE * 3))
            .http2_keepalive_timeout(Some(KEEPALIVE * 3))
            .add_routes(self.with_introspection(routes)?);
        self.spawn(async { Ok(server.serve_with_incoming(incoming).await?) });
        Ok(())
    }

    fn with_introspection(&mut self, routes: Routes) -> Result<Routes> {
        let (reporter, health_service) = tonic_health::server::health_reporter();
        let (health, mut changes) = (self.health.clone(), self.health.changes());
        self.spawn(async move {
            loop {
                let ready = health.check(Probe::Ready).is_ok();
                let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
                reporter.set_service_status("", status).await;
                changes.changed().await?;
            }
        });
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(kuryr_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name("grpc.health.v1.Health");
            builder.with_service_name(format!("kuryr.v1.{}", pascal_case(self.name)))
        };
        let routes = routes.add_service(health_service).add_service(reflection().build_v1()?);
        Ok(routes.add_service(reflection().build_v1alpha()?))
    }
}

fn pascal_case(name: &str) -> String {
    name.split('-').flat_map(|word| [word[..1].to_uppercase(), word[1..].to_owned()]).collect()
}
