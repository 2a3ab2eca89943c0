//! The client of the Kubernetes API.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use http::{HeaderValue, Request, Uri, header::AUTHORIZATION};
use ipnet::IpNet;
use k8s_openapi::api::{core::v1::Namespace, networking::v1::ServiceCIDR};
use kube::{
    Api, Client,
    api::ListParams,
    client::{Body, ClientBuilder},
    config::{KubeConfigOptions, Kubeconfig},
};
use kuryr_config::Kubernetes;
pub use kuryr_records::version;
use tokio::net::{UdpSocket, lookup_host};
use tower::{
    timeout::TimeoutLayer,
    util::{MapRequestLayer, MapResponseLayer},
};

const DEFAULT_API_ROOT: &str = "https://localhost:6443";

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub url: Uri,
}

impl Cluster {
    /// Makes no call.
    pub async fn new(settings: &Kubernetes) -> Result<Self> {
        crate::process::tls::install();
        let mut config = match &settings.kubeconfig {
            Some(path) => {
                from_kubeconfig(path).await.with_context(|| format!("kubeconfig {}", path.display()))?
            }
            None => from_options(settings)?,
        };
        if let Some(root) = &settings.api_root {
            config.cluster_url = root.parse().with_context(|| format!("[kubernetes] api_root {root:?}"))?;
        }
        config.accept_invalid_certs |= !settings.ssl_verify_server_crt;
        config.connect_timeout = Some(settings.watch_connection_timeout);
        // Callers have their own backoff; kube's retries would outlast their deadlines.
        config.default_retry = false;
        let token_file = token_file(settings);
        if let Some(path) = &token_file {
            bearer(path)?;
        }
        let url = config.cluster_url.clone();
        let authorize = move |mut request: Request<Body>| {
            match token_file.as_deref().map(bearer) {
                Some(Ok(token)) => drop(request.headers_mut().insert(AUTHORIZATION, token)),
                Some(Err(error)) => tracing::warn!("{error:#}"),
                None => {}
            }
            request
        };
        let client = ClientBuilder::try_from(config)
            .context("cannot set up the Kubernetes client")?
            .with_layer(&MapRequestLayer::new(authorize))
            .with_layer(&MapResponseLayer::new(super::nesting::clip))
            .with_layer(&TimeoutLayer::new(settings.watch_read_timeout))
            .build();
        Ok(Self { client, url })
    }

    /// The address from which this host reaches the API server. Connecting a UDP socket sends nothing.
    pub async fn own_address(&self) -> Result<IpAddr> {
        let host = self.url.host().context("api_root has no host")?.trim_matches(['[', ']']);
        let server = lookup_host((host, 443)).await?.next().context("api_root has no address")?;
        let any: IpAddr =
            if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(server).await?;
        Ok(socket.local_addr()?.ip())
    }
}

/// For a command that a person runs.
pub fn operator_client(config: kube::Config) -> Result<Client> {
    Ok(ClientBuilder::try_from(config)?.with_layer(&MapResponseLayer::new(super::nesting::clip)).build())
}

/// What marks this cluster's resources in the cloud.
pub async fn cluster_id(client: &Client, settings: &Kubernetes) -> Result<String> {
    if let Some(id) = &settings.cluster_id {
        return Ok(id.clone());
    }
    let namespace = Api::<Namespace>::all(client.clone()).get_metadata("kube-system").await;
    let namespace = namespace.map_err(failed("read the namespace kube-system"))?;
    namespace.metadata.uid.context("kube-system has no UID")
}

/// Empty for a cluster before 1.33, which does not tell.
pub async fn cluster_ip_ranges(client: &Client) -> Vec<IpNet> {
    let ranges = Api::<ServiceCIDR>::all(client.clone()).list(&ListParams::default()).await;
    let ranges = ranges.inspect_err(|error| tracing::debug!("cannot list ServiceCIDRs: {error}"));
    let cidrs = ranges.into_iter().flatten().flat_map(|range| range.spec?.cidrs).flatten();
    cidrs.filter_map(|cidr| cidr.parse().ok()).collect()
}

/// The file of the token with which this process calls the API server, if it has one.
pub fn token_file(settings: &Kubernetes) -> Option<PathBuf> {
    settings.token_file.clone().filter(|_| settings.kubeconfig.is_none())
}

/// Read for each use, so that a rotated token takes effect at once.
pub(crate) fn bearer(path: &Path) -> Result<HeaderValue> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read the token in {}", path.display()))?;
    let token = text.lines().next().unwrap_or_default().trim();
    match HeaderValue::try_from(format!("Bearer {token}")) {
        Ok(mut value) if !token.is_empty() => {
            value.set_sensitive(true);
            Ok(value)
        }
        _ => bail!("the first line of {} is not a token", path.display()),
    }
}

pub async fn from_kubeconfig(path: &Path) -> Result<kube::Config> {
    let file = Kubeconfig::read_from(path)?;
    Ok(kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
}

fn from_options(settings: &Kubernetes) -> Result<kube::Config> {
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    let mut config = kube::Config::new(Uri::from_static(DEFAULT_API_ROOT));
    if let Some(path) = settings.ssl_ca_crt_file.as_ref().filter(|_| settings.ssl_verify_server_crt) {
        let roots =
            CertificateDer::pem_file_iter(path).and_then(|all| all.map(|root| Ok(root?.to_vec())).collect());
        let option = format!("[kubernetes] ssl_ca_crt_file {}", path.display());
        let roots: Vec<_> = roots.context(option.clone())?;
        anyhow::ensure!(!roots.is_empty(), "{option} holds no certificate");
        config.root_cert = Some(roots);
    }
    if settings.token_file.is_none() {
        let text = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        config.auth_info.client_certificate = text(&settings.ssl_client_crt_file);
        config.auth_info.client_key = text(&settings.ssl_client_key_file);
    }
    Ok(config)
}

/// The HTTP status with which the API server refused a call.
pub fn status(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// For `map_err`: says what could not be done.
pub fn failed(what: &str) -> impl FnOnce(kube::Error) -> anyhow::Error {
    move |error| anyhow::anyhow!("cannot {what}: {}", describe(&error))
}

/// Counts "already gone" as done.
pub fn or_gone<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(error) if status(&error) != Some(404) => Err(error),
        _ => Ok(()),
    }
}

/// An error with each of its causes once; kube's errors repeat their sources.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    if let Some(kube::Error::Api(status)) = error.downcast_ref() {
        return format!("the API server answered {}: {}", status.code, status.message);
    }
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
