//! The cloud and the API server behind one HTTP port, with no delays and no faults.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use axum::{
    Router,
    body::{Body, Bytes},
    extract::State,
    serve::ListenerExt,
};
use futures::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use tokio::{
    net::TcpSocket,
    time::{Instant, timeout_at},
};

use super::api::Api;
use crate::{
    cloud::Cloud,
    http::{Request, Response},
    kubernetes::{Address, ApiServer, expiry},
};

pub struct Server {
    pub url: String,
    pub api: Api,
    pub cloud: Mutex<Cloud>,
    pub cloud_writes: AtomicUsize,
    pub last_write: Mutex<Instant>,
    /// Each open watch holds a clone.
    watching: Arc<()>,
}

impl Server {
    pub async fn start(api: Api) -> Result<Arc<Self>> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        // As the API server's.
        let listener = socket.listen(4096)?;
        let server = Arc::new(Self {
            url: format!("http://{}", listener.local_addr()?),
            api,
            cloud: Mutex::new(Cloud::new(fastrand::Rng::with_seed(1))),
            cloud_writes: AtomicUsize::new(0),
            last_write: Mutex::new(Instant::now()),
            watching: Arc::default(),
        });
        let routes = Router::new().fallback(receive).with_state(server.clone());
        tokio::spawn(axum::serve(listener.tap_io(|it| drop(it.set_nodelay(true))), routes).into_future());
        Ok(server)
    }

    pub fn watches(&self) -> usize {
        Arc::strong_count(&self.watching) - 1
    }

    fn fake(&self) -> MutexGuard<'_, ApiServer> {
        let Api::Fake(api) = &self.api else { unreachable!("the real one answers for itself") };
        api.lock()
    }

    /// Gives None if that is the API server's to do.
    fn answer(&self, request: &Request) -> Option<Response> {
        let path = request.segments();
        let is_chatter = path.iter().any(|it| ["v3", "leases"].contains(it) || it.ends_with("reviews"));
        let is_cloud = !path.first().is_some_and(|it| it.starts_with("api"));
        if request.is_write() && !is_chatter {
            *self.last_write.lock() = Instant::now();
            self.cloud_writes.fetch_add(is_cloud.into(), Relaxed);
        }
        match path.last() {
            _ if is_cloud => Some(self.cloud.lock().handle(request)),
            Some(&"tokenreviews" | &"subjectaccessreviews") => {
                let status = json!({"authenticated": true, "user": {}, "allowed": true});
                Some(Response::new(201, &json!({"metadata": {}, "spec": {}, "status": status})))
            }
            _ => None,
        }
    }

    fn watch(self: Arc<Self>, request: &Request) -> Body {
        let (address, cursor) = (Address::of(request), request.number("resourceVersion"));
        let end = Instant::now() + Duration::from_secs(request.number("timeoutSeconds"));
        let changes = self.fake().changes(&address.plural);
        Body::from_stream(stream::unfold(Some((self, address, changes, cursor)), move |state| async move {
            let (server, address, mut changes, mut cursor) = state?;
            while Instant::now() < end {
                let lines = server.fake().events(&address, &mut cursor);
                match lines {
                    None => return Some((anyhow::Ok(expiry()), None)),
                    Some(lines) if lines.is_empty() => timeout_at(end, changes.changed()).await.ok()?.ok()?,
                    Some(lines) => return Some((Ok(lines), Some((server, address, changes, cursor)))),
                }
            }
            None
        }))
    }
}

async fn receive(
    State(server): State<Arc<Server>>,
    head: http::request::Parts,
    body: Bytes,
) -> http::Response<Body> {
    let request = Request::received(&head.method, &head.uri.to_string(), &head.headers, &body);
    let whole = |Response { status, body }| (status, Body::from(body));
    let watching = request.param("watch").map(|_| server.watching.clone());
    let (status, mut body) = match (server.answer(&request), &server.api) {
        (Some(response), _) => whole(response),
        (None, Api::Real(real)) => {
            real.forward(head, body).await.unwrap_or_else(|error| (502, error.to_string().into()))
        }
        (None, Api::Fake(_)) if watching.is_some() => (200, server.clone().watch(&request)),
        (None, Api::Fake(api)) => whole(api.lock().handle(&request)),
    };
    if let Some(watching) = watching {
        body = Body::from_stream(body.into_data_stream().inspect(move |_| drop(watching.clone())));
    }
    http::Response::builder().status(status).header("x-subject-token", "0").body(body).expect("a status")
}
