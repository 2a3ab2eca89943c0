//! The Watcher gRPC service.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use kuryr_proto::{
    Kind, SubscribeRequest,
    encoded::{
        SubscribeResponse,
        watcher_server::{Watcher, WatcherServer},
    },
};
use kuryr_runtime::{Service, Stop};
use tokio::{
    sync::{Notify, mpsc},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, metadata::MetadataMap, service::Routes};

use crate::{
    access::Gate,
    hub::{Filter, PROXIES},
    mirror::Mirrors,
};

const CATCH_UP: Duration = Duration::from_secs(30);
/// How long a stream can outlive its caller's rights.
const RECHECK: Duration = Duration::from_secs(600);
/// A request is read before its caller is checked.
const LARGEST_REQUEST: usize = 16 * 1024;

type Sender = mpsc::Sender<Result<SubscribeResponse, Status>>;

#[derive(Clone)]
pub struct Server {
    mirrors: Arc<Mirrors>,
    gate: Option<Gate>,
    stop: Stop,
}

impl Server {
    /// Leave out the gate only on a socket whose permissions stand in for it.
    pub fn routes(mirrors: Arc<Mirrors>, gate: Option<Gate>, service: &Service) -> Routes {
        let server = WatcherServer::new(Self { mirrors, gate, stop: service.stop.clone() });
        Routes::new(server.max_decoding_message_size(LARGEST_REQUEST))
    }

    async fn stream(self, filter: Filter, caller: MetadataMap, sender: Sender) {
        let wake = Arc::new(Notify::new());
        let id = self.mirrors.hub.lock().subscribe(filter.clone(), wake.clone());
        self.mirrors.subscribers.inc();
        // A message is made only when there is room for it, so it holds the latest state.
        let deliver = async {
            while let Ok(room) = sender.reserve().await {
                let message = self.mirrors.hub.lock().take(&id);
                match message {
                    Some(message) => room.send(Ok(message)),
                    None => {
                        drop(room);
                        wake.notified().await;
                    }
                }
            }
        };
        let last_word = tokio::select! {
            () = deliver => None,
            () = sender.closed() => None,
            () = self.stop.cancelled() => None,
            fault = self.mirrors.stale(&filter.kinds) => Some(Status::unavailable(fault)),
            refusal = self.revoked(caller, &filter) => Some(refusal),
        };
        if let Some(status) = last_word {
            let _ = sender.try_send(Err(status));
        }
        self.mirrors.hub.lock().unsubscribe(&id);
        self.mirrors.subscribers.dec();
    }

    /// An expired token ends its stream too; the subscriber comes back with a fresh one.
    async fn revoked(&self, caller: MetadataMap, filter: &Filter) -> Status {
        let Some(gate) = &self.gate else { return std::future::pending().await };
        loop {
            sleep(RECHECK).await;
            if let Err(status) = gate.admit(&caller, filter).await
                && status.code() != Code::Unavailable
            {
                return status;
            }
        }
    }
}

#[tonic::async_trait]
impl Watcher for Server {
    type SubscribeStream = ReceiverStream<Result<SubscribeResponse, Status>>;

    async fn subscribe(
        &self,
        request: Request<SubscribeRequest>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let peer = request.remote_addr();
        let (metadata, _, request) = request.into_parts();
        let mut kinds: Vec<_> =
            request.kinds.iter().map(|kind| Kind::try_from(*kind).unwrap_or_default()).collect();
        kinds.sort();
        kinds.dedup();
        let node = if request.for_proxy { PROXIES.into() } else { request.node };
        let filter = Filter { kinds, node };
        if let Some(gate) = &self.gate {
            let peer = peer.ok_or_else(|| Status::internal("the caller has no address"))?;
            gate.throttle.check(peer, gate.admit(&metadata, &filter)).await?;
        }
        if filter.kinds.is_empty() || !filter.kinds.iter().all(|kind| self.mirrors.has(*kind)) {
            let advice = "name at least one kind, and only kinds that this watcher serves";
            return Err(Status::invalid_argument(advice));
        }
        // Without the ledgers, no endpoint would be marked as foreign.
        let kinds = filter.kinds.iter().chain(filter.is_for_proxy().then_some(&Kind::KuryrNode));
        let caught_up = try_join_all(kinds.map(|kind| self.mirrors.catch_up(*kind, &request.not_older_than)));
        match self.stop.run_until_cancelled(timeout(CATCH_UP, caught_up)).await {
            Some(Ok(result)) => result.map_err(Status::unavailable)?,
            _ => return Err(Status::unavailable("this watcher has not caught up with the API server")),
        };
        let (sender, receiver) = mpsc::channel(1);
        tokio::spawn(self.clone().stream(filter, metadata, sender));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}
