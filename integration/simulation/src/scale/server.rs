//! The fakes behind one HTTP port, with no delays and no faults.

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
use futures::stream;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    net::TcpListener,
    time::{Instant, timeout_at},
};

use crate::{
    cloud::Cloud,
    http::{Request, Response},
    kubernetes::{Address, ApiServer, expiry},
};

pub struct Server {
    pub url: String,
    pub api: Mutex<ApiServer>,
    pub cloud: Mutex<Cloud>,
    pub cloud_writes: AtomicUsize,
    pub last_write: Mutex<Instant>,
    /// Each open watch holds a clone.
    watching: Arc<()>,
}

impl Server {
    pub async fn start() -> Result<Arc<Self>> {
        let (listener, mut dice) = (TcpListener::bind("127.0.0.1:0").await?, fastrand::Rng::with_seed(1));
        let server = Arc::new(Self {
            url: format!("http://{}", listener.local_addr()?),
            api: Mutex::new(ApiServer::new(dice.fork())),
            cloud: Mutex::new(Cloud::new(dice)),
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

    fn answer(&self, request: &Request) -> Response {
        let path = request.segments();
        let is_chatter = path.iter().any(|it| ["v3", "leases"].contains(it) || it.ends_with("reviews"));
        let is_cloud = !path.first().is_some_and(|it| it.starts_with("api"));
        if request.is_write() && !is_chatter {
            *self.last_write.lock() = Instant::now();
            self.cloud_writes.fetch_add(is_cloud.into(), Relaxed);
        }
        match path.last() {
            _ if is_cloud => self.cloud.lock().handle(request),
            Some(&"tokenreviews" | &"subjectaccessreviews") => {
                let status = json!({"authenticated": true, "user": {}, "allowed": true});
                Response::new(201, &json!({"metadata": {}, "spec": {}, "status": status}))
            }
            _ => self.api.lock().handle(request),
        }
    }

    fn watch(self: Arc<Self>, request: &Request) -> Body {
        let (address, cursor) = (Address::of(request), request.number("resourceVersion"));
        let end = Instant::now() + Duration::from_secs(request.number("timeoutSeconds"));
        let changes = self.api.lock().changes(&address.plural);
        let state = Some((self.watching.clone(), self, address, changes, cursor));
        Body::from_stream(stream::unfold(state, move |state| async move {
            let (count, server, address, mut changes, mut cursor) = state?;
            while Instant::now() < end {
                let lines = server.api.lock().events(&address, &mut cursor);
                match lines {
                    None => return Some((anyhow::Ok(expiry()), None)),
                    Some(lines) if lines.is_empty() => timeout_at(end, changes.changed()).await.ok()?.ok()?,
                    Some(lines) => return Some((Ok(lines), Some((count, server, address, changes, cursor)))),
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
    let (status, body) = match request.param("watch") {
        Some(_) => (200, server.watch(&request)),
        None => {
            let Response { status, body } = server.answer(&request);
            (status, body.into())
        }
    };
    http::Response::builder().status(status).header("x-subject-token", "0").body(body).expect("a status")
}
