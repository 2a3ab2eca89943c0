//! Finalizers and owners. Every write names the UID that it is meant for, so it cannot touch a namesake.

use std::fmt::Debug;

use anyhow::Result;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    core::Request,
};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::k8s::{failed, or_gone};

pub trait Object: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug {}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug> Object for K {}

/// Adds or removes one finalizer of a built-in object, leaving the others as they are.
///
/// It writes through the status of a kind that has one, as cloud controllers do for Services. A webhook on updates of the object itself
/// may be down for want of this very write: its Service has no load balancer, or its old pod holds the name.
pub async fn set<K: Object>(
    api: &Api<K>,
    name: &str,
    uid: &str,
    finalizer: &str,
    present: bool,
) -> Result<()> {
    let list = if present { "finalizers" } else { "$deleteFromPrimitiveList/finalizers" };
    let patch = Patch::Strategic(json!({"metadata": {"uid": uid, list: [finalizer]}}));
    let (request, params) = (Request::new(api.resource_url()), PatchParams::default());
    let request = match K::kind(&()) == NetworkPolicy::kind(&()) {
        true => request.patch(name, &params, &patch),
        false => request.patch_subresource("status", name, &params, &patch),
    };
    // Nothing of the answer is needed, and a pod is long to parse.
    let patched = api.clone().into_client().request_text(request?).await;
    or_gone(patched).map_err(failed(if present { "add the finalizer" } else { "remove the finalizer" }))
}

/// The UID of the object that has this name, by a live read.
pub async fn live_uid<K: Object>(api: Api<K>, name: &str) -> Result<Option<String>> {
    let found =
        api.get_metadata_opt(name).await.map_err(failed(&format!("read the {} {name}", K::kind(&()))))?;
    Ok(found.and_then(|object| object.uid()))
}

/// Custom resources have no strategic merge, so the whole list is replaced at the version that was read.
/// False if the record is a namesake.
async fn set_on_record<K: Object>(
    api: &Api<K>,
    name: &str,
    uid: &str,
    finalizer: &str,
    present: bool,
) -> kube::Result<bool> {
    let mut record = api.get_metadata(name).await?;
    if record.metadata.uid.as_deref() != Some(uid) {
        return Ok(false);
    }
    record.finalizers_mut().retain(|other| other != finalizer);
    record.finalizers_mut().extend(present.then(|| finalizer.to_owned()));
    let patch = json!({"metadata": {"resourceVersion": record.resource_version(), "finalizers": record.finalizers()}});
    api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(|_| true)
}

/// Fails if the record is gone, so that nothing is made for it.
pub async fn add_to_record<K: Object>(api: &Api<K>, name: &str, uid: &str, finalizer: &str) -> Result<()> {
    let added = set_on_record(api, name, uid, finalizer, true).await.map_err(failed("add the finalizer"))?;
    anyhow::ensure!(added, "it has been replaced");
    Ok(())
}

pub async fn take_off_record<K: Object>(api: &Api<K>, name: &str, uid: &str, finalizer: &str) -> Result<()> {
    or_gone(set_on_record(api, name, uid, finalizer, false).await).map_err(failed("remove the finalizer"))
}

/// Takes our finalizer off one of our records, and deletes it.
pub async fn remove_record<K: Object>(api: &Api<K>, name: &str, uid: &str, finalizer: &str) -> Result<()> {
    let remove = async {
        if set_on_record(api, name, uid, finalizer, false).await? {
            let only_this = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
            api.delete(name, &DeleteParams::default().preconditions(only_this)).await?;
        }
        Ok(())
    };
    or_gone(remove.await).map_err(failed(&format!("remove its {}", K::kind(&()))))
}
