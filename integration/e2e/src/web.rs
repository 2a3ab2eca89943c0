//! Blocking HTTP calls. Polling through them costs far less than starting a program each time.

use std::{error::Error, sync::LazyLock, time::Duration};

use reqwest::{Client, ClientBuilder, RequestBuilder};
use tokio::runtime::{Builder, Runtime};

use crate::wait::Seen;

pub(crate) static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime"));

pub(crate) fn client() -> ClientBuilder {
    Client::builder().no_proxy().tls_built_in_root_certs(false).timeout(Duration::from_secs(30))
}

pub(crate) fn send(request: RequestBuilder) -> Seen<(u16, String)> {
    RUNTIME
        .block_on(async {
            let response = request.send().await?;
            Ok((response.status().as_u16(), response.text().await?))
        })
        .map_err(|error: reqwest::Error| format!("{error}: {:?}", error.source()))
}

/// The root page of a server, whose address may be IPv6.
pub fn url(ip: &str, port: u16) -> String {
    if ip.contains(':') { format!("http://[{ip}]:{port}/") } else { format!("http://{ip}:{port}/") }
}

/// The status and the body.
pub fn get(host: &str, port: u16, path: &str) -> Seen<(u16, String)> {
    static PLAIN: LazyLock<Client> =
        LazyLock::new(|| client().pool_max_idle_per_host(0).build().expect("an HTTP client"));
    send(PLAIN.get(format!("http://{host}:{port}{path}")))
}

/// Succeeds if both probes of a process say "ok".
pub fn healthy(host: &str, port: u16) -> Seen {
    ["/ready", "/alive"].into_iter().try_for_each(|path| match get(host, port, path)? {
        (200, body) if body.trim() == "ok" => Ok(()),
        other => Err(format!("{host}:{port}{path} gives {other:?}")),
    })
}

/// The sum of a Prometheus page's samples of one name whose labels pass the test; `None` if there are none.
pub fn metric(page: &str, name: &str, labels: impl Fn(&str) -> bool) -> Option<f64> {
    page.lines()
        .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '))
        .filter(|(set, _)| (set.is_empty() || set.starts_with('{')) && labels(set))
        .filter_map(|(_, value)| value.parse::<f64>().ok())
        .reduce(|sum, value| sum + value)
}
