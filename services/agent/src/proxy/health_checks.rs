//! `healthCheckNodePort`: tells another's load balancer whether this node has backends of a Service.

use std::collections::{BTreeMap, HashMap};

use axum::{Router, http::StatusCode};
use kuryr_proto::Key;
use serde_json::json;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::task::AbortOnDropHandle;

/// The Service, and how many of its ready endpoints are on the node.
pub type Answer = (Key, usize);

#[derive(Default)]
pub struct Listeners(HashMap<u16, (watch::Sender<Answer>, AbortOnDropHandle<()>)>);

impl Listeners {
    /// A port that is taken, as by kube-proxy, is tried again by the next call.
    pub async fn set(&mut self, wanted: &BTreeMap<u16, Answer>) {
        self.0.retain(|port, _| wanted.contains_key(port));
        for (port, answer) in wanted {
            if let Some((present, _)) = self.0.get(port) {
                present.send_replace(answer.clone());
                continue;
            }
            match kuryr_runtime::listen(*port).await {
                Ok(listener) => {
                    let (sender, answer) = watch::channel(answer.clone());
                    let server = AbortOnDropHandle::new(tokio::spawn(serve(listener, answer)));
                    self.0.insert(*port, (sender, server));
                }
                Err(error) => tracing::debug!("healthCheckNodePort: {error:#}"),
            }
        }
    }
}

async fn serve(listener: TcpListener, answer: watch::Receiver<Answer>) {
    let respond = async move || {
        let (service, count) = answer.borrow().clone();
        let name = json!({"namespace": service.namespace, "name": service.name});
        let body = json!({"service": name, "localEndpoints": count, "serviceProxyHealthy": true});
        // A connection that stayed open would outlive the Service.
        let headers = [
            ("content-type", "application/json".to_owned()),
            ("connection", "close".to_owned()),
            ("x-load-balancing-endpoint-weight", count.to_string()),
        ];
        (if count > 0 { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, headers, body.to_string())
    };
    // It retries every error itself.
    let _ = axum::serve(listener, Router::new().fallback(respond)).await;
}
