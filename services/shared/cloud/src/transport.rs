//! The bottom of the stack: one try of a call, with a token and a deadline.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;

use reqwest::StatusCode;

use crate::access::Access;
use crate::error::NOT_IN_CATALOG;
use crate::exchange::exchange;
use crate::keystone::Login;
use crate::metrics::Metrics;
use crate::profile::web_url;

use crate::{Error, ErrorKind};
use crate::{call::Call, wire::Reply};

#[derive(Clone)]
pub(crate) struct Transport {
    pub access: Arc<Access>,
    pub metrics: Metrics,
}

impl tower::Service<Arc<Call>> for Transport {
    type Response = Reply;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Reply, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Arc<Call>) -> Self::Future {
        let this = self.clone();
        Box::pin(async move {
            let result = this.send_logged_in(&call).await;
            this.access.note_outcome(call.service.name, result.as_ref().err());
            result
        })
    }
}

impl Transport {
    async fn send_logged_in(&self, call: &Call) -> Result<Reply, Error> {
        let login = self.access.login().await?;
        match self.send(&login, call).await {
            // The service has not looked at the request, so even a create may be sent again.
            Err(error) if error.status == Some(StatusCode::UNAUTHORIZED) => {
                self.send(&*self.access.replace(&login).await?, call).await
            }
            result => result,
        }
    }

    async fn send(&self, login: &Login, call: &Call) -> Result<Reply, Error> {
        let misconfigured = |error| call.error(ErrorKind::Config, error);
        let session = &login.session;
        let endpoint = match &call.endpoint {
            Some(endpoint) => web_url("endpoint_override", endpoint)?,
            None => session.get_endpoint(call.service, None::<&str>).await.map_err(|error| {
                let is_absent = error.kind() == openstack::ErrorKind::EndpointNotFound;
                Error { fault: is_absent.then(|| NOT_IN_CATALOG.to_owned()), ..misconfigured(error) }
            })?,
        };
        let url = call.url(endpoint)?;
        // The session's own `send` would not tell a refused connection from a lost reply.
        let http = session.client().inner();
        let request = http.request(call.method.clone(), url.clone());
        let request = session.auth_type().authenticate(http, request).await.map_err(misconfigured)?;
        exchange(call, &url, request, login.timeout, &self.access.wire, &self.metrics).await
    }
}
