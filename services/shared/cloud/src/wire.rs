//! What carries a request to the cloud: the network, or a simulation.

use reqwest::{RequestBuilder, StatusCode, header::HeaderMap};

use crate::error::with_causes;

/// Answers in place of the network, and keeps the request's deadline.
#[cfg(feature = "simulation")]
pub type Server = std::sync::Arc<
    dyn Fn(reqwest::Request) -> futures::future::BoxFuture<'static, Result<Reply, Silence>> + Send + Sync,
>;

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The end of a message, by which the cloud's operator finds the call in the logs.
    pub(crate) fn request_id(&self) -> String {
        self.header("x-openstack-request-id").map(|id| format!(" (request {id})")).unwrap_or_default()
    }
}

/// Why no whole reply came.
#[derive(Debug, Default)]
pub struct Silence {
    pub cause: String,
    pub malformed: bool,
    pub unsent: bool,
    pub late: bool,
}

impl From<reqwest::Error> for Silence {
    fn from(error: reqwest::Error) -> Self {
        let (malformed, unsent, late) = (error.is_builder(), error.is_connect(), error.is_timeout());
        Self { cause: with_causes(&error.without_url()), malformed, unsent, late }
    }
}

#[derive(Clone)]
pub(crate) enum Wire {
    Network,
    #[cfg(feature = "simulation")]
    Memory(Server),
}

impl Wire {
    pub async fn send(&self, request: RequestBuilder) -> Result<Reply, Silence> {
        #[cfg(feature = "simulation")]
        if let Wire::Memory(server) = self {
            return server(request.build()?).await;
        }
        let response = request.send().await?;
        let (status, headers) = (response.status(), response.headers().clone());
        Ok(Reply { status, headers, body: response.bytes().await?.into() })
    }
}
