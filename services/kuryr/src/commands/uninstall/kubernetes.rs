//! Kuryr's finalizers, records, CRDs and Leases.

use anyhow::Result;
use k8s_openapi::{
    api::{
        admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
        core::v1::{Pod, Service},
        networking::v1::{Ingress, NetworkPolicy},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use kuryr_records::load_balancer::summarize;
use kuryr_runtime::{
    controller::takeover::TAKEOVER,
    k8s::{
        failed,
        finalizers::{self, Object},
        or_gone,
    },
};
use serde_json::json;

use crate::{
    operator::{Namespaced, api_of, leases, list, list_all},
    terminal::Consent,
};

const GUARD: &str = "kuryr-guard";
const GUARDED_LABEL: &str = "app.kubernetes.io/name";

/// Also those of the original.
fn is_ours(finalizer: &str) -> bool {
    let domain = finalizer.split('/').next().unwrap_or_default();
    domain == "kuryr.openstack.org" || domain.ends_with(".kuryr.openstack.org")
}

pub async fn remove(client: &Client, consent: Consent) -> Result<()> {
    release::<Pod>(client, consent).await?;
    release::<Service>(client, consent).await?;
    release::<Ingress>(client, consent).await?;
    release::<NetworkPolicy>(client, consent).await?;
    for crd in kuryr_records::crds() {
        remove_kind(client, &crd, consent).await?;
    }
    lift_guard(Api::<ValidatingAdmissionPolicyBinding>::all(client.clone()), consent).await?;
    lift_guard(Api::<ValidatingAdmissionPolicy>::all(client.clone()), consent).await?;
    remove_leases(client, consent).await
}

pub async fn remove_leases(client: &Client, consent: Consent) -> Result<()> {
    let takeover = ListParams::default().fields(&format!("metadata.name={TAKEOVER}"));
    let leases = [leases(client).await?, list(&Api::all(client.clone()), takeover).await?].concat();
    if !leases.is_empty() && consent.to_remove(format!("{} Leases", leases.len()))? {
        for lease in leases {
            let deleted = api_of(client, &lease).delete(&lease.name_any(), &DeleteParams::default()).await;
            or_gone(deleted).map_err(failed("delete a Lease"))?;
        }
    }
    Ok(())
}

async fn release<K: Namespaced>(client: &Client, consent: Consent) -> Result<()> {
    let mut held = list_all::<K>(client).await?;
    held.retain(|object| object.finalizers().iter().any(|finalizer| is_ours(finalizer)));
    if !held.is_empty()
        && consent.to_remove(format!("the finalizers of {} {}", held.len(), K::plural(&())))?
    {
        for object in held {
            let (api, uid) = (api_of(client, &object), object.uid().unwrap_or_default());
            for finalizer in object.finalizers().iter().filter(|finalizer| is_ours(finalizer)) {
                finalizers::set(&api, &object.name_any(), &uid, finalizer, false).await?;
            }
        }
    }
    Ok(())
}

/// A merge patch that takes our finalizers off the version that was read.
fn without_finalizers(object: &impl ResourceExt) -> Patch<serde_json::Value> {
    let others = Vec::from_iter(object.finalizers().iter().filter(|finalizer| !is_ours(finalizer)));
    Patch::Merge(json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": others}}))
}

/// Its records go with a CRD.
async fn remove_kind(client: &Client, crd: &CustomResourceDefinition, consent: Consent) -> Result<()> {
    let (crds, name) = (Api::<CustomResourceDefinition>::all(client.clone()), crd.name_any());
    let kind = GroupVersionKind::gvk(&crd.spec.group, &crd.spec.versions[0].name, &crd.spec.names.kind);
    let kind = ApiResource::from_gvk_with_plural(&kind, &crd.spec.names.plural);
    let records = list(&Api::<DynamicObject>::all_with(client.clone(), &kind), ListParams::default()).await?;
    if crds.get_metadata_opt(&name).await.map_err(failed("read a CRD"))?.is_none()
        || !consent.to_remove(format!("the CRD {name}, with {} records", records.len()))?
    {
        return Ok(());
    }
    let params = PatchParams::default();
    for record in records.iter().filter(|_| kind.kind == "KuryrRouter") {
        unpublish_router(client, record.data["spec"]["address"].as_str().unwrap_or_default()).await?;
    }
    for record in records.iter().filter(|record| !record.finalizers().is_empty()) {
        let api = match record.namespace() {
            Some(namespace) => Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, &kind),
            None => Api::all_with(client.clone(), &kind),
        };
        if kind.kind == "KuryrLoadBalancer" {
            unpublish(client, record).await?;
        }
        let patched = api.patch(&record.name_any(), &params, &without_finalizers(record)).await;
        or_gone(patched).map_err(failed("remove a record's finalizer"))?;
    }
    // The API server takes a moment to forget the guard, and none to see that this is not under it.
    let unguarded = Patch::Merge(json!({"metadata": {"labels": {GUARDED_LABEL: null}}}));
    or_gone(crds.patch_metadata(&name, &params, &unguarded).await).map_err(failed("unlabel a CRD"))?;
    or_gone(crds.delete(&name, &DeleteParams::default()).await).map_err(failed("delete a CRD"))
}

/// The floating IP may soon be a stranger's.
async fn unpublish(client: &Client, record: &DynamicObject) -> Result<()> {
    let record = summarize(&json!(record));
    let api = Api::<Service>::namespaced(client.clone(), &record.namespace);
    let Some(ip) = record.floating_ip else { return Ok(()) };
    let service = api.get_opt(&record.name).await.map_err(failed("read a Service"))?;
    let mut ingress = service.and_then(|it| it.status?.load_balancer?.ingress).unwrap_or_default();
    ingress.retain(|entry| entry.ip.as_ref() != Some(&ip.address));
    let patch = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": ingress}}}));
    or_gone(api.patch_status(&record.name, &PatchParams::default(), &patch).await)
        .map_err(failed("write a Service's status"))
}

async fn unpublish_router(client: &Client, address: &str) -> Result<()> {
    for ingress in list_all::<Ingress>(client).await? {
        let (api, name) = (api_of(client, &ingress), ingress.name_any());
        let mut entries = ingress.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
        if entries.extract_if(.., |entry| entry.ip.as_deref() == Some(address)).count() > 0 {
            let patch = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": entries}}}));
            or_gone(api.patch_status(&name, &PatchParams::default(), &patch).await)
                .map_err(failed("write an Ingress's status"))?;
        }
    }
    Ok(())
}

async fn lift_guard<K: Object>(api: Api<K>, consent: Consent) -> Result<()> {
    let Some(guard) = api.get_opt(GUARD).await.map_err(failed("read the guard"))? else { return Ok(()) };
    if consent.to_remove(format!("the {} {GUARD}", K::kind(&())))? {
        let patched = api.patch_metadata(GUARD, &PatchParams::default(), &without_finalizers(&guard)).await;
        or_gone(patched).map_err(failed("remove the guard's finalizer"))?;
        or_gone(api.delete(GUARD, &DeleteParams::default()).await).map_err(failed("delete the guard"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use kuryr_records::{POD_FINALIZER, SERVICE_FINALIZER, kuryr_port, load_balancer, network};

    #[test]
    fn our_finalizers_are_known_by_their_domain() {
        let records = [kuryr_port::FINALIZER, load_balancer::FINALIZER, network::FINALIZER];
        assert!(records.into_iter().chain([POD_FINALIZER, SERVICE_FINALIZER]).all(super::is_ours));
        assert!(!["notkuryr.openstack.org/a", "a.test/kuryr.openstack.org"].into_iter().any(super::is_ours));
    }
}
