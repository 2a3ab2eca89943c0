//! One try of one call.

use std::time::{Duration, Instant};

use reqwest::{
    RequestBuilder, Url,
    header::{ACCEPT, IF_MATCH},
};

use crate::{
    Error,
    call::Call,
    metrics::Metrics,
    wire::{Reply, Wire},
};

/// Completes `request` from `call`, sends it and reads the whole reply, all within the deadline.
pub(crate) async fn exchange(
    call: &Call,
    url: &Url,
    request: RequestBuilder,
    timeout: Duration,
    wire: &Wire,
    metrics: &Metrics,
) -> Result<Reply, Error> {
    let mut request =
        request.header(ACCEPT, "application/json").timeout(timeout.saturating_add(call.extra_time));
    if let Some(body) = &call.body {
        request = request.json(body);
    }
    if let Some(condition) = &call.if_match {
        request = request.header(IF_MATCH, condition);
    }
    let started = Instant::now();
    let result = wire.send(request).await;
    let status = match &result {
        Ok(reply) => reply.status.as_str(),
        Err(silence) if silence.late => "timeout",
        Err(_) => "error",
    };
    let elapsed = started.elapsed();
    metrics.record(call, status, elapsed);
    tracing::debug!(%call, status, ?elapsed, "called the cloud");
    match result {
        Ok(reply) if reply.status.is_success() => Ok(reply),
        Ok(reply) => Err(call.refused(&reply)),
        Err(cause) => Err(call.unanswered(url, cause)),
    }
}
