//! The API server of a trial: the fake, or the real one that `KUBECONFIG` names.

use anyhow::Result;
use axum::body::{Body, Bytes};
use http::{
    Method,
    header::{ACCEPT, CONTENT_TYPE},
};
use kuryr_integration::kube::KURYR;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::kubernetes::{ApiServer, key};

pub enum Api {
    Fake(Mutex<ApiServer>),
    Real(Real),
}

/// Kubernetes' own controllers must be stopped: they would evict the pods of nodes that have no kubelet.
pub struct Real {
    client: kube::Client,
    turns: Semaphore,
}

fn collection(plural: &str, namespace: &str) -> String {
    let group = match plural {
        "networkpolicies" => "/apis/networking.k8s.io/v1",
        "endpointslices" => "/apis/discovery.k8s.io/v1",
        "kuryrports" | "kuryrloadbalancers" => KURYR,
        _ => "/api/v1",
    };
    match namespace {
        "" => format!("{group}/{plural}"),
        _ => format!("{group}/namespaces/{namespace}/{plural}"),
    }
}

impl Real {
    pub async fn connect() -> Result<Self> {
        let client = kube::Client::try_from(kube::Config::infer().await?)?;
        Ok(Self { client, turns: Semaphore::new(8) })
    }

    async fn call(&self, method: Method, path: &str, body: &Value) -> Value {
        let _turn = self.turns.acquire().await;
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, kind);
        let answer = self.client.request(request.body(body.to_string().into_bytes()).expect("a path")).await;
        answer.unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    /// Passes a service's request on, with our credentials.
    pub async fn forward(&self, mut head: http::request::Parts, body: Bytes) -> Result<(u16, Body)> {
        let kept = head.headers.iter().filter(|(name, _)| [ACCEPT, CONTENT_TYPE].contains(name));
        head.headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        let response = self.client.send(http::Request::from_parts(head, body.into())).await?;
        Ok((response.status().as_u16(), Body::new(response.into_body())))
    }
}

impl Api {
    pub async fn create(&self, plural: &str, object: Value) {
        let (namespace, name) = key(&object);
        match self {
            Self::Fake(api) => drop(api.lock().create(plural, object).expect("a new name")),
            Self::Real(_) if plural == "namespaces" && name == "kube-system" => {}
            Self::Real(real) => {
                real.call(Method::POST, &collection(plural, &namespace), &object).await;
                if plural == "namespaces" {
                    let account = json!({"metadata": {"name": "default"}});
                    real.call(Method::POST, &collection("serviceaccounts", &name), &account).await;
                }
            }
        }
    }

    /// As kubelet would.
    pub async fn run_pod(&self, key: &(String, String), ip: &str) {
        let status = json!({"status": {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]}});
        match self {
            Self::Fake(api) => drop(api.lock().patch("pods", key, &status).expect("no pod is deleted")),
            Self::Real(real) => {
                let path = format!("{}/{}/status", collection("pods", &key.0), key.1);
                real.call(Method::PATCH, &path, &status).await;
            }
        }
    }

    pub async fn count(&self, plural: &str) -> usize {
        match self {
            Self::Fake(api) => api.lock().count(plural),
            Self::Real(real) => {
                let page = real.call(Method::GET, &(collection(plural, "") + "?limit=1"), &json!({})).await;
                let rest = page["metadata"]["remainingItemCount"].as_u64().unwrap_or_default();
                page["items"].as_array().map_or(0, Vec::len) + rest as usize
            }
        }
    }
}
