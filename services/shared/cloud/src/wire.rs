//! What carries a request to the cloud: the network, or a simulation.

use std::sync::Arc;

use futures::future::BoxFuture;
use reqwest::{Request, RequestBuilder};

use crate::call::Reply;
use crate::error::with_causes;

/// Answers in place of the network, and keeps the request's deadline.
pub type Server = Arc<dyn Fn(Request) -> BoxFuture<'static, Result<Reply, Silence>> + Send + Sync>;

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
    Memory(Server),
}

impl Wire {
    pub async fn send(&self, request: RequestBuilder) -> Result<Reply, Silence> {
        if let Wire::Memory(server) = self {
            return server(request.build()?).await;
        }
        let response = request.send().await?;
        let (status, headers) = (response.status(), response.headers().clone());
        Ok(Reply { status, headers, body: response.bytes().await?.into() })
    }
}
