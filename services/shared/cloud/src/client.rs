//! The request stack, and the conventions that OpenStack services share: wrapped resources and paging.

use std::collections::HashSet;
use std::sync::Arc;

use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tower::retry::Retry;
use tower::{ServiceBuilder, ServiceExt};
use tracing::{Instrument, field};

use crate::Error;
use crate::access::Access;
use crate::admission::{Admission, Gate};
use crate::metrics::Metrics;
use crate::retry::Retries;
use crate::transport::Transport;
use crate::{call::Call, wire::Reply};

#[derive(Clone)]
pub(crate) struct Client {
    stack: Retry<Retries, Admission<Transport>>,
}

#[derive(Deserialize)]
struct Link {
    rel: String,
    href: String,
}

impl Client {
    pub fn new(access: Arc<Access>, gate: Arc<Gate>, metrics: Metrics) -> Client {
        // Retries are outermost, so that a call holds no slot while it pauses, and each try obeys the limits.
        let stack = ServiceBuilder::new()
            .retry(Retries::default())
            .layer_fn(|inner| Admission { gate: gate.clone(), inner })
            .service(Transport { access, metrics });
        Client { stack }
    }

    pub async fn send(&self, call: &Call) -> Result<Reply, Error> {
        let span = tracing::info_span!(
            "cloud",
            %call,
            priority = ?call.priority,
            otel.name = format!("{} {} {}", call.service.name, call.method, call.resource),
            otel.kind = "client",
            otel.status_code = field::Empty,
            status = field::Empty,
            request_id = field::Empty,
        );
        let result = self.stack.clone().oneshot(Arc::new(call.clone())).instrument(span.clone()).await;
        match &result {
            Ok(reply) => span
                .record("status", reply.status.as_u16())
                .record("request_id", reply.header("x-openstack-request-id")),
            Err(error) => span
                .record("status", error.status.map(|status| status.as_u16()))
                .record("otel.status_code", "error"),
        };
        result
    }

    /// Sends the call and returns the member `key` of its reply.
    pub async fn fetch<T: DeserializeOwned>(&self, call: &Call, key: &str) -> Result<T, Error> {
        call.read(&self.send(call).await?, key)
    }

    /// Every page of the collection `key`, or an error: never a part.
    pub async fn list<T: DeserializeOwned>(&self, call: Call, key: &str) -> Result<Vec<T>, Error> {
        self.sift(call, key, Some).await
    }

    /// As `list`, but of each page it holds on only to what `keep` makes of the items.
    pub async fn sift<T: DeserializeOwned, Kept>(
        &self,
        mut call: Call,
        key: &str,
        keep: impl Fn(T) -> Option<Kept>,
    ) -> Result<Vec<Kept>, Error> {
        let mut items = Vec::new();
        let mut visited = HashSet::new();
        loop {
            let reply = self.send(&call).await?;
            let page = call.members(&reply)?;
            items.extend(call.member::<Vec<T>>(&reply, &page, key)?.into_iter().filter_map(&keep));
            let links: Option<Vec<Link>> = call.member(&reply, &page, &format!("{key}_links"))?;
            let Some(next) = links.into_iter().flatten().find(|link| link.rel == "next") else {
                return Ok(items);
            };
            // Only the query is taken. Behind a proxy the link may name a host that is out of reach, or that
            // must not see the token.
            let url = Url::parse(&next.href)
                .map_err(|cause| call.unreadable(&reply, format!("next link: {cause}")))?;
            let linked = url.query_pairs().into_owned();
            if call.service.links_keep_filters {
                call.query = linked.collect();
            } else {
                call.query.retain(|(name, _)| name != "marker");
                call.query.extend(linked.filter(|(name, _)| name == "marker"));
            }
            if !visited.insert(call.query.clone()) {
                return Err(call.unreadable(&reply, "its next link leads back to an earlier page"));
            }
        }
    }
}
