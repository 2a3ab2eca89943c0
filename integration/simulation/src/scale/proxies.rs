//! Every node's stream of Services, over TLS. They count what comes and decode none of it, or the two cores would
//! measure them.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use kuryr_config::Config;
use kuryr_proto::{
    Kind, SubscribeRequest,
    encoded::{SubscribeResponse, watcher_client::WatcherClient},
};
use kuryr_runtime::{Stop, k8s::Cluster, stream::directory::Directory};
use prost::Message;
use tonic::{Request, Streaming, transport::Endpoint};

/// About as many as the agents' staggered tries would have under way.
const AT_ONCE: usize = 16;

#[derive(Default)]
pub struct Proxies {
    pub bytes: AtomicUsize,
    /// Those since the snapshots.
    pub changes: AtomicUsize,
    pub stop: Stop,
}

impl Proxies {
    /// Returns when each has had its snapshot.
    pub async fn start(config: &Config, count: usize) -> Result<Arc<Self>> {
        let client = Cluster::new(&config.kubernetes).await?.client;
        let watchers = Directory::new(client, &config.kubernetes.lease_namespace).watchers().await?;
        let (proxies, endpoint) =
            (Arc::new(Self::default()), watchers.first().context("no watcher")?.endpoint()?);
        let starts =
            stream::iter(0..count).map(|_| tokio::spawn(proxies.clone().subscribe(endpoint.clone())));
        starts.buffer_unordered(AT_ONCE).map(|joined| joined?).try_collect::<()>().await?;
        Ok(proxies)
    }

    async fn subscribe(self: Arc<Self>, endpoint: Endpoint) -> Result<()> {
        let kinds = [Kind::Service, Kind::EndpointSlice, Kind::Node, Kind::Pod].map(i32::from).into();
        let mut request = Request::new(SubscribeRequest { kinds, for_proxy: true, ..Default::default() });
        request.metadata_mut().insert("authorization", "Bearer any".parse()?);
        let mut stream = WatcherClient::new(endpoint.connect().await?).subscribe(request).await?.into_inner();
        while !self.receive(&mut stream).await?.snapshot_complete {}
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            while let Ok(message) = self.receive(&mut stream).await {
                self.changes.fetch_add(message.upserts.len(), Relaxed);
            }
        }));
        Ok(())
    }

    async fn receive(&self, stream: &mut Streaming<SubscribeResponse>) -> Result<SubscribeResponse> {
        let message = stream.message().await?.context("the watcher has stopped")?;
        self.bytes.fetch_add(message.encoded_len(), Relaxed);
        Ok(message)
    }
}
