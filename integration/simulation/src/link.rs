//! The network between one process and the world.

use std::{sync::Arc, time::Duration};

use axum::body::Body;
use futures::{FutureExt, stream};
use kuryr_cloud::{Reply, Server, Silence};
use kuryr_runtime::k8s::Cluster;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    faults::Mishap,
    http::{Request, Response},
    kubernetes::{Address, expiry},
    world::{Shared, Target},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Power {
    On,
    /// Its calls wait, and are all carried out when it thaws, however stale they are by then.
    Frozen,
    Off,
}

#[derive(Clone)]
pub struct Link {
    pub world: Shared,
    pub name: Arc<str>,
    pub power: watch::Sender<Power>,
}

fn silence(cause: &str) -> Silence {
    Silence { cause: cause.into(), ..Silence::default() }
}

impl Link {
    /// Waits while it is frozen.
    async fn is_alive(&self) -> bool {
        self.power
            .subscribe()
            .wait_for(|power| *power != Power::Frozen)
            .await
            .is_ok_and(|it| *it == Power::On)
    }

    /// A call that has left goes on, whatever becomes of its caller.
    async fn carry(&self, target: Target, request: Request) -> Result<Response, Silence> {
        let link = self.clone();
        let journey = async move {
            if !link.is_alive().await {
                return Err(Silence { unsent: true, ..silence("the process is dead") });
            }
            let (fate, epoch) = {
                let mut world = link.world.lock();
                (world.fate(target, &request), world.api_epoch())
            };
            sleep(fate.delays[0]).await;
            if target == Target::Kubernetes && (epoch.is_none() || epoch != link.world.lock().api_epoch()) {
                return Err(Silence { unsent: true, ..silence("the API server is down") });
            }
            if fate.is_carried_out {
                link.world.lock().excuse_if_late(&request, epoch);
            }
            let answer = fate.is_carried_out.then(|| link.world.lock().serve(&link.name, target, &request));
            if fate.kills_caller {
                link.power.send_replace(Power::Off);
            }
            sleep(fate.delays[1]).await;
            let arrives = link.is_alive().await && !fate.is_lost;
            fate.answer
                .or(answer)
                .filter(|_| arrives)
                .ok_or(Silence { unsent: !fate.is_carried_out, ..silence("lost") })
        };
        tokio::spawn(journey).await.unwrap_or_else(|_| Err(silence("the fake has panicked")))
    }

    pub fn cloud(&self) -> Server {
        let link = self.clone();
        Arc::new(move |request: reqwest::Request| {
            let (link, limit) = (link.clone(), request.timeout().copied().unwrap_or(Duration::MAX));
            let body = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
            let request =
                Request::received(request.method(), request.url().as_str(), request.headers(), body);
            async move {
                let is_create = request.method == "POST" && request.path.iter().any(|it| it == "ports");
                let mishap = link.world.lock().weather.mishap.take_if(|_| is_create);
                if let Some(mishap) = mishap {
                    let _ = link.carry(Target::Cloud, request).await;
                    match mishap {
                        // Past the hook, which ends the run at any other panic.
                        Mishap::Panic => std::panic::resume_unwind(Box::new(())),
                        Mishap::Hang => return std::future::pending().await,
                    }
                }
                let late = |_| Silence { late: true, ..silence("timed out") };
                let Response { status, body } =
                    timeout(limit, link.carry(Target::Cloud, request)).await.map_err(late)??;
                let token =
                    (http::HeaderName::from_static("x-subject-token"), link.world.lock().cloud.token.into());
                Ok(Reply {
                    status: status.try_into().expect("a status"),
                    headers: [token].into_iter().collect(),
                    body: body.into(),
                })
            }
            .boxed()
        })
    }

    pub fn cluster(&self) -> Cluster {
        let link = self.clone();
        let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let link = link.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await?;
                let request = Request::received(&head.method, &head.uri.to_string(), &head.headers, &body);
                let (status, body) = match request.param("watch") {
                    Some(_) if link.world.lock().api_epoch().is_none() => {
                        return Err("the API server is down".into());
                    }
                    Some(_) => (200, link.watch(&request)),
                    None => {
                        let response =
                            link.carry(Target::Kubernetes, request).await.map_err(|it| it.cause)?;
                        (response.status, Body::from(response.body))
                    }
                };
                Ok::<_, tower::BoxError>(http::Response::builder().status(status).body(body)?)
            }
        });
        Cluster {
            client: kube::Client::new(service, "default"),
            url: http::Uri::from_static("http://kubernetes.test"),
        }
    }

    /// Each watch lags on its own, so kinds overtake each other. It can also break, or fall silent.
    fn watch(self, request: &Request) -> Body {
        let (address, end) =
            (Address::of(request), Instant::now() + Duration::from_secs(request.number("timeoutSeconds")));
        let changes = self.world.lock().api.changes(&address.plural);
        let epoch = self.world.lock().api_epoch();
        let state = Some((self, address, changes, request.number("resourceVersion")));
        Body::from_stream(stream::unfold(state, move |state| async move {
            let (link, address, mut changes, mut cursor) = state?;
            let lines = loop {
                if epoch != link.world.lock().api_epoch() {
                    return Some((Err("the API server has stopped"), None));
                }
                match link.world.lock().api.events(&address, &mut cursor) {
                    Some(lines) if lines.is_empty() => {}
                    Some(lines) => break lines,
                    None => return Some((Ok(expiry()), None)),
                }
                timeout_at(end, changes.changed()).await.ok()?.ok()?;
            };
            let (fault, lag) = {
                let world = &mut *link.world.lock();
                (
                    (world.dice.f64() < world.weather.failures).then(|| world.dice.u8(..8)),
                    world.dice.u64(1..30),
                )
            };
            if link.world.lock().weather.lagging == Some(&address.plural) {
                sleep(Duration::from_secs(3)).await;
            }
            match fault {
                Some(0) => std::future::pending().await,
                Some(1 | 2) => return Some((Err("the connection broke"), None)),
                Some(_) => sleep(Duration::from_millis(lag * 150)).await,
                None => sleep(Duration::from_millis(lag)).await,
            }
            link.is_alive().await.then(|| (Ok(lines), Some((link, address, changes, cursor))))
        }))
    }
}
