//! The frame of one service: its tasks, probes and metrics, and how it stops.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::gethostname;
use prometheus_client::{encoding::text, registry::Registry};
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::timeout,
};

use crate::process::{health::Health, runtime_dir::RuntimeDir};

pub type Stop = tokio_util::sync::CancellationToken;

/// How long tasks get to finish. Whatever is cut short then is safe to cut short, as in a crash.
const DRAIN: Duration = Duration::from_secs(4);
/// Connections not yet accepted. The default is 128, and thousands of agents come back to a watcher.
const BACKLOG: u32 = 4096;

pub struct Service {
    pub name: &'static str,
    pub health: Health,
    pub registry: Registry,
    pub stop: Stop,
    tasks: JoinSet<Result<()>>,
    /// Kept until all tasks have ended, since a successor starts as soon as it is free.
    pub(crate) dir: Option<RuntimeDir>,
}

impl Service {
    pub fn new(name: &'static str, stop: Stop) -> Self {
        Self {
            name,
            health: Health::default(),
            registry: Registry::default(),
            stop,
            tasks: JoinSet::new(),
            dir: None,
        }
    }

    /// Runs a task that watches `stop` itself, and is waited for. An error or a panic stops the service.
    pub fn spawn_draining(&mut self, task: impl Future<Output = Result<()>> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Runs a task that is dropped at `stop`. An error or a panic stops the service.
    pub fn spawn(&mut self, task: impl Future<Output = Result<()>> + Send + 'static) {
        let stop = self.stop.clone();
        self.tasks.spawn(async move { stop.run_until_cancelled(task).await.unwrap_or(Ok(())) });
    }

    /// Serves the probes, and the metrics registered so far.
    pub async fn serve_http(&mut self, health_port: u16, metrics_port: u16) -> Result<()> {
        let registry = Arc::new(std::mem::take(&mut self.registry));
        let metrics = get(move || async move {
            let mut body = String::new();
            // Writing to a string cannot fail.
            let _ = text::encode(&mut body, &registry);
            ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
        });
        let metrics = Router::new().route("/metrics", metrics);
        let servers = [(health_port, self.health.router(), "probes"), (metrics_port, metrics, "metrics")];
        for (port, router, what) in servers {
            let listener = listen(port).await.with_context(|| format!("the {what} of {}", self.name))?;
            self.spawn(async { Ok(axum::serve(listener, router).await?) });
        }
        Ok(())
    }

    /// Ends once the service has been stopped, or a task has failed, and the rest have drained.
    pub async fn wait(mut self) -> Result<()> {
        let result = loop {
            tokio::select! {
                () = self.stop.cancelled() => break Ok(()),
                Some(ended) = self.tasks.join_next() => match ended {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => break Err(error),
                    Err(panic) => break Err(anyhow!(panic)),
                }
            }
        };
        self.stop.cancel();
        if timeout(DRAIN, async { while self.tasks.join_next().await.is_some() {} }).await.is_err() {
            tracing::warn!("{} stops with work still under way after {DRAIN:?}", self.name);
            self.tasks.abort_all();
        }
        result.context(self.name)
    }
}

/// Listens on every address of both families, or of IPv4 where the host has no IPv6.
pub async fn listen(port: u16) -> Result<TcpListener> {
    let bind = |socket: TcpSocket, any: IpAddr| {
        socket.set_reuseaddr(true)?;
        socket.bind((any, port).into())?;
        socket.listen(BACKLOG)
    };
    let listener = match TcpSocket::new_v6().and_then(|it| bind(it, Ipv6Addr::UNSPECIFIED.into())) {
        Err(error) if error.kind() != std::io::ErrorKind::AddrInUse => {
            TcpSocket::new_v4().and_then(|it| bind(it, Ipv4Addr::UNSPECIFIED.into()))
        }
        bound => bound,
    };
    listener.with_context(|| format!("cannot listen on port {port}"))
}

/// A token that SIGTERM or SIGINT cancels.
pub fn stop_on_signal() -> Result<Stop> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = Stop::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        drop(guard);
    });
    Ok(stop)
}

/// This host's name in Kubernetes.
pub fn host_name() -> Result<String> {
    match std::env::var("KUBERNETES_NODE_NAME") {
        Ok(name) if !name.is_empty() => Ok(name),
        _ => Ok(gethostname().context("cannot read the host name")?.to_string_lossy().to_lowercase()),
    }
}

/// Raises the soft limit to the hard one. containerd and systemd set it to 1024.
pub fn allow_open_files() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
