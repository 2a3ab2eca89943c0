//! One whole list of a kind, as normalized objects.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::{Client, api::ListParams, core::Request};
use kuryr_proto::{Key, Kind, object::Body};
use kuryr_runtime::k8s::{describe, status};
use serde::{Deserialize, de::IgnoredAny};
use tokio::time::timeout;

use crate::{
    normalize::{self as n, Watched, resource},
    packed::Packed,
};

const PAGE: u32 = 500;

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    /// An empty list of metadata has `null` here.
    items: Option<Vec<T>>,
}

pub fn request<T: Watched>() -> Request {
    request_in::<T>(None)
}

fn request_in<T: Watched>(namespace: Option<&str>) -> Request {
    let within = namespace.map(|name| format!("namespaces/{name}/")).unwrap_or_default();
    Request::new(match resource(T::KIND).unwrap_or_default() {
        ("", plural) => format!("/api/v1/{within}{plural}"),
        (group, plural) => format!("/apis/{group}/{}/{within}{plural}", T::VERSION),
    })
}

/// The objects, and their resource version.
type Listed = (BTreeMap<Key, Packed>, u64);

/// `deadline` is that of one page.
pub async fn list<T: Watched>(client: &Client, fields: Option<String>, deadline: Duration) -> Result<Listed> {
    list_in::<T>(client, None, fields, deadline).await
}

async fn list_in<T: Watched>(
    client: &Client,
    namespace: Option<&str>,
    fields: Option<String>,
    deadline: Duration,
) -> Result<Listed> {
    let mut listed = BTreeMap::new();
    let mut params = ListParams { field_selector: fields, ..ListParams::default().limit(PAGE) };
    loop {
        let page =
            timeout(deadline, client.request::<Page<T>>(request_in::<T>(namespace).list(&params)?)).await??;
        listed.extend(
            page.items.into_iter().flatten().map(T::normalize).map(|body| (body.key(), Packed::from(&body))),
        );
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok((listed, page.metadata.resource_version.unwrap_or_default().parse()?));
        }
    }
}

/// The resource version that the kind has reached.
pub async fn version<T: Watched>(client: &Client, fields: Option<String>, deadline: Duration) -> Result<u64> {
    let request = request::<T>()
        .list_metadata(&ListParams { field_selector: fields, ..ListParams::default().limit(1) })?;
    let page: Page<IgnoredAny> = timeout(deadline, client.request(request)).await??;
    Ok(page.metadata.resource_version.unwrap_or_default().parse()?)
}

/// The caller lacks the right to that list.
#[derive(Debug)]
pub struct Forbidden(String);

impl std::fmt::Display for Forbidden {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Forbidden {}

/// For a command that looks once. A kind whose CRD is missing has no objects.
pub async fn list_once(
    client: &Client,
    kind: Kind,
    namespace: Option<&str>,
    fields: Option<String>,
) -> Result<Vec<Body>> {
    let is_name = |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    ensure!(
        namespace.is_none_or(is_name),
        "{:?} is not the name of a namespace",
        namespace.unwrap_or_default()
    );
    let deadline = Duration::from_secs(60);
    let listed = match kind {
        Kind::Pod => list_in::<n::Pod>(client, namespace, fields, deadline).await,
        Kind::Node => list_in::<n::Node>(client, namespace, fields, deadline).await,
        Kind::Namespace => list_in::<n::Namespace>(client, namespace, fields, deadline).await,
        Kind::Service => list_in::<n::Service>(client, namespace, fields, deadline).await,
        Kind::EndpointSlice => list_in::<n::EndpointSlice>(client, namespace, fields, deadline).await,
        Kind::NetworkPolicy => list_in::<n::NetworkPolicy>(client, namespace, fields, deadline).await,
        Kind::ClusterNetworkPolicy => {
            list_in::<n::ClusterNetworkPolicy>(client, namespace, fields, deadline).await
        }
        Kind::KuryrIdentity => list_in::<n::KuryrIdentity>(client, namespace, fields, deadline).await,
        Kind::Ingress => list_in::<n::Ingress>(client, namespace, fields, deadline).await,
        Kind::OpenshiftRoute => list_in::<n::OpenshiftRoute>(client, namespace, fields, deadline).await,
        Kind::KuryrNode => list_in::<n::KuryrNode>(client, namespace, fields, deadline).await,
        Kind::KuryrPort => list_in::<n::KuryrPort>(client, namespace, fields, deadline).await,
        Kind::KuryrNetwork => list_in::<n::KuryrNetwork>(client, namespace, fields, deadline).await,
        Kind::KuryrGroupSet => list_in::<n::KuryrGroupSet>(client, namespace, fields, deadline).await,
        Kind::KuryrLoadBalancer => list_in::<n::KuryrLoadBalancer>(client, namespace, fields, deadline).await,
        _ => bail!("no command reads the kind {kind:?}"),
    };
    match listed {
        Ok((objects, _)) => Ok(objects.values().filter_map(|it| it.unpack().body).collect()),
        Err(error) if error.downcast_ref().and_then(status) == Some(404) => Ok(Vec::new()),
        Err(error) => {
            let text =
                format!("cannot list {}: {}", resource(kind).unwrap_or_default().1, describe(error.as_ref()));
            Err(if error.downcast_ref().and_then(status) == Some(403) {
                Forbidden(text).into()
            } else {
                anyhow!(text)
            })
        }
    }
}
