//! The admission webhook. It puts the gate on any pod that it is shown, so it knows nothing that a caller could
//! learn: the registration chooses the pods.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::body::{Body, to_bytes};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::ByteString;
use kuryr_config::Config;
use kuryr_records::READINESS_GATE;
use kuryr_runtime::{Service, k8s::Cluster};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    net::TcpStream,
    sync::OnceCell,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

/// How long the API server waits for an answer, before it admits the pod as it is.
pub const TIMEOUT: Duration = Duration::from_secs(2);
/// The API server's own limit on a request.
const MOST_BYTES: usize = 3 << 20;
/// From one address, and from all.
const MOST_CALLS: [usize; 2] = [32, 128];

pub struct Webhook {
    config: Arc<Config>,
    cluster: Cluster,
    port: u16,
    identity: OnceCell<Identity>,
}

/// Its key never leaves this process.
pub struct Identity {
    pub url: String,
    pub certificate: String,
    acceptor: TlsAcceptor,
}

impl Webhook {
    /// Listens only if gates are on.
    pub async fn start(service: &mut Service, config: Arc<Config>, cluster: Cluster) -> Result<Arc<Self>> {
        let mut listener = None;
        if config.lb.readiness_gate_timeout.is_some() {
            listener =
                Some(kuryr_runtime::listen(config.lb.webhook_port).await.context("the webhook of lb")?);
        }
        let port = listener.as_ref().map(|it| it.local_addr()).transpose()?.map_or(0, |own| own.port());
        let webhook = Arc::new(Self { config, cluster, port, identity: OnceCell::new() });
        let Some(listener) = listener else { return Ok(webhook) };
        let (own, mut turns) = (webhook.clone(), Turns::default());
        service.spawn(async move {
            loop {
                let Ok((stream, peer)) = listener.accept().await else {
                    sleep(TIMEOUT / 10).await;
                    continue;
                };
                let Some(turn) = turns.take(peer.ip()) else { continue };
                // Before it has one, it is not registered either.
                let Some(acceptor) = own.identity.get().map(|it| it.acceptor.clone()) else { continue };
                tokio::spawn(async move {
                    let served = timeout(TIMEOUT, serve(acceptor, stream)).await;
                    if let Err(error) = served.unwrap_or_else(|late| Err(late.into())) {
                        tracing::debug!("a call of the webhook from {peer} failed: {error:#}");
                    }
                    drop(turn);
                });
            }
        });
        Ok(webhook)
    }

    pub async fn identity(&self) -> Result<&Identity> {
        let make = async || {
            let advice = "cannot find this host's address; set [lb] webhook_address";
            let ip = match self.config.lb.webhook_address {
                Some(ip) => ip,
                None => self.cluster.own_address().await.context(advice)?,
            };
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let certificate = rcgen::CertificateParams::new([ip.to_string()])?.self_signed(&key)?;
            let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
            let tls = ServerConfig::builder_with_provider(kuryr_runtime::process::tls::provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![certificate.der().clone()], key)?;
            let url = format!("https://{}/", SocketAddr::new(ip, self.port));
            Ok(Identity { url, certificate: certificate.pem(), acceptor: Arc::new(tls).into() })
        };
        self.identity.get_or_try_init(make).await
    }
}

/// The callers under way. No pod that floods the port may keep the API server out.
#[derive(Default)]
struct Turns(Vec<Arc<IpAddr>>);

impl Turns {
    /// The turn ends when this is dropped.
    fn take(&mut self, peer: IpAddr) -> Option<Arc<IpAddr>> {
        self.0.retain(|turn| Arc::strong_count(turn) > 1);
        let own = self.0.iter().filter(|turn| ***turn == peer).count();
        (own < MOST_CALLS[0] && own < MOST_CALLS[1] - self.0.len())
            .then(|| self.0.push_mut(peer.into()).clone())
    }
}

/// One call for each connection, so that an idle caller holds no turn.
async fn serve(acceptor: TlsAcceptor, stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let call = service_fn(|request: Request<Incoming>| async {
        let answer = answer(&to_bytes(Body::new(request.into_body()), MOST_BYTES).await?)?;
        anyhow::Ok(Response::builder().header("content-type", "application/json").body(answer.to_string())?)
    });
    let stream = TokioIo::new(acceptor.accept(stream).await?);
    Ok(http1::Builder::new().keep_alive(false).serve_connection(stream, call).await?)
}

#[derive(Deserialize)]
struct Review {
    request: Admission,
}

#[derive(Deserialize)]
struct Admission {
    uid: String,
    object: Pod,
}

#[derive(Deserialize)]
struct Pod {
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    readiness_gates: Option<Vec<Gate>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Gate {
    condition_type: String,
}

fn answer(review: &[u8]) -> Result<Value> {
    // The parser's own text could quote a pod's secrets.
    let Admission { uid, object } =
        serde_json::from_slice::<Review>(review).ok().context("it is no review of a pod")?.request;
    let gate = json!({"conditionType": READINESS_GATE});
    let patch = match object.spec.readiness_gates {
        Some(gates) if gates.iter().any(|gate| gate.condition_type == READINESS_GATE) => json!([]),
        Some(_) => json!([{"op": "add", "path": "/spec/readinessGates/-", "value": gate}]),
        None => json!([{"op": "add", "path": "/spec/readinessGates", "value": [gate]}]),
    };
    let patch = ByteString(patch.to_string().into_bytes());
    let response = json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch});
    Ok(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_gets_the_gate_once_and_keeps_its_others() {
        let paths = |gates: Value| {
            let review = json!({"request": {"uid": "u", "object": {"spec": {"readinessGates": gates}}}});
            let response = answer(review.to_string().as_bytes()).unwrap()["response"].take();
            assert_eq!((&response["uid"], &response["allowed"]), (&json!("u"), &json!(true)));
            let patch: ByteString = serde_json::from_value(response["patch"].clone()).unwrap();
            let patch: Vec<Value> = serde_json::from_slice(&patch.0).unwrap();
            Vec::from_iter(patch.into_iter().map(|mut step| step["path"].take()))
        };
        assert_eq!(paths(Value::Null), ["/spec/readinessGates"]);
        assert_eq!(paths(json!([{"conditionType": "other"}])), ["/spec/readinessGates/-"]);
        assert!(paths(json!([{"conditionType": READINESS_GATE}])).is_empty());
        assert!(answer(b"{\"request\": {}}").is_err());
    }

    #[test]
    fn callers_that_hold_all_they_can_leave_room_for_another() {
        let mut turns = Turns::default();
        let mut flood = |last: u8| Vec::from_iter(std::iter::from_fn(|| turns.take([10, 0, 0, last].into())));
        let held = [1, 2, 3, 4, 5].map(&mut flood);
        assert_eq!(held.each_ref().map(Vec::len), [32, 32, 32, 16, 8]);
        drop(held);
        assert_eq!(flood(1).len(), 32);
    }
}
