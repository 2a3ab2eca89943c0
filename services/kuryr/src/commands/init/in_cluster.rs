//! Stores the configuration where manifests that are applied already look for it.

use anyhow::Result;
use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use kuryr_runtime::k8s::failed;
use serde::Serialize;

use super::Step;
use crate::{installation::NAMESPACE, operator::Namespaced};

pub async fn store(
    client: &Client,
    is_dry_run: bool,
    configuration: &str,
    secrets: Vec<(&str, Vec<u8>)>,
    steps: &mut Vec<Step>,
) -> Result<()> {
    let named = |name: &str| ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
    let data = Some(secrets.into_iter().map(|(name, content)| (name.into(), ByteString(content))).collect());
    let secret = Secret { metadata: named("kuryr-credentials"), data, ..Secret::default() };
    steps.push(create(client, is_dry_run, "Secret", secret).await?);
    let data = Some([("kuryr.conf".into(), configuration.into())].into());
    let map = ConfigMap { metadata: named("kuryr-config"), data, ..ConfigMap::default() };
    steps.push(create(client, is_dry_run, "ConfigMap", map).await?);
    Ok(())
}

/// One that exists stays: the operator may have edited it.
async fn create<K: Namespaced + Serialize>(
    client: &Client,
    is_dry_run: bool,
    kind: &'static str,
    object: K,
) -> Result<Step> {
    let (api, name) = (Api::<K>::namespaced(client.clone(), NAMESPACE), object.name_any());
    let outcome = match api.get_metadata_opt(&name).await.map_err(failed(&format!("read {name}")))? {
        Some(_) => "found",
        None if is_dry_run => "would be created",
        None => api
            .create(&PostParams::default(), &object)
            .await
            .map(|_| "created")
            .map_err(failed(&format!("create {name}")))?,
    };
    Ok(Step { kind, name, id: String::new(), outcome })
}
