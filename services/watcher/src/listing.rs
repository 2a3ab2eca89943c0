//! One whole list of a kind, as normalized objects.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, bail};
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
    Request::new(match resource(T::KIND).unwrap_or_default() {
        ("", plural) => format!("/api/v1/{plural}"),
        (group, plural) => format!("/apis/{group}/{}/{plural}", T::VERSION),
    })
}

/// The objects, and their resource version.
type Listed = (HashMap<Key, Packed>, u64);

/// `deadline` is that of one page.
pub async fn list<T: Watched>(client: &Client, fields: Option<String>, deadline: Duration) -> Result<Listed> {
    let mut listed = HashMap::new();
    let mut params = ListParams { field_selector: fields, ..ListParams::default().limit(PAGE) };
    loop {
        let page = timeout(deadline, client.request::<Page<T>>(request::<T>().list(&params)?)).await??;
        listed
            .extend(page.items.into_iter().flatten().map(T::normalize).map(|body| (body.key(), body.into())));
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

/// For a command that looks once. A kind whose CRD is missing has no objects.
pub async fn list_once(client: &Client, kind: Kind, field_selector: Option<String>) -> Result<Vec<Body>> {
    let deadline = Duration::from_secs(60);
    let listed = match kind {
        Kind::Pod => list::<n::Pod>(client, field_selector, deadline).await,
        Kind::Node => list::<n::Node>(client, field_selector, deadline).await,
        Kind::Namespace => list::<n::Namespace>(client, field_selector, deadline).await,
        Kind::Service => list::<n::Service>(client, field_selector, deadline).await,
        Kind::EndpointSlice => list::<n::EndpointSlice>(client, field_selector, deadline).await,
        Kind::NetworkPolicy => list::<n::NetworkPolicy>(client, field_selector, deadline).await,
        Kind::Ingress => list::<n::Ingress>(client, field_selector, deadline).await,
        Kind::OpenshiftRoute => list::<n::OpenshiftRoute>(client, field_selector, deadline).await,
        Kind::KuryrNode => list::<n::KuryrNode>(client, field_selector, deadline).await,
        Kind::KuryrPort => list::<n::KuryrPort>(client, field_selector, deadline).await,
        Kind::KuryrNetwork => list::<n::KuryrNetwork>(client, field_selector, deadline).await,
        Kind::KuryrGroupSet => list::<n::KuryrGroupSet>(client, field_selector, deadline).await,
        Kind::KuryrLoadBalancer => list::<n::KuryrLoadBalancer>(client, field_selector, deadline).await,
        _ => bail!("no command reads the kind {kind:?}"),
    };
    match listed {
        Ok((objects, _)) => Ok(objects.values().filter_map(|it| it.unpack().body).collect()),
        Err(error) if error.downcast_ref().and_then(status) == Some(404) => Ok(Vec::new()),
        Err(error) => {
            bail!("cannot list {}: {}", resource(kind).unwrap_or_default().1, describe(error.as_ref()))
        }
    }
}
