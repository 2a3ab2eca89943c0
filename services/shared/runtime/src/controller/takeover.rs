//! Whether the original's controller still runs. It holds no Lease and may be on any host, so it is known by
//! what it does: it takes its finalizer off a deleted KuryrPort that has no pod.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client,
    api::{DeleteParams, ListParams, PostParams},
};
use kuryr_proto::{Pod, object::Body};
use kuryr_records::{KuryrPort, kuryr_port::FINALIZER};
use tokio::time::{Instant, sleep};

use crate::{
    k8s::{failed, finalizers, or_gone, status},
    sharding::lease::{ROLE_LABEL, is_replica},
    stream::Change,
};

/// At rest it answers in a second, but it can be starved, and one wrong verdict lets every service write beside it.
pub const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_secs(1);

/// A Lease that nobody holds. It says that the original has served the cluster.
pub const TAKEOVER: &str = "kuryr-takeover";

/// Whether some Kuryr has served the cluster. Services follow different kinds, and each must see it.
pub fn has_left_traces(snapshot: &[Change]) -> bool {
    snapshot.iter().any(|change| match change {
        Change::Upsert(Body::Pod(pod)) => pod.has_finalizer,
        Change::Upsert(Body::Service(service)) => service.has_finalizer,
        Change::Upsert(Body::NetworkPolicy(policy)) => policy.has_finalizer,
        Change::Upsert(Body::KuryrLoadBalancer(_)) => true,
        _ => false,
    })
}

/// Shards' Leases outlive their holders, until `kuryr downgrade prepare` or `kuryr uninstall`.
pub async fn has_been_succeeded(client: &Client, namespace: &str) -> Result<bool> {
    let leases = Api::<Lease>::namespaced(client.clone(), namespace);
    let leases =
        leases.list(&ListParams::default().labels(ROLE_LABEL)).await.map_err(failed("list Leases"))?;
    Ok(!leases.iter().all(is_replica))
}

pub async fn note_takeover(client: &Client, namespace: &str) -> Result<()> {
    let mut note = Lease::default();
    note.metadata.name = Some(TAKEOVER.into());
    match Api::namespaced(client.clone(), namespace).create(&PostParams::default(), &note).await {
        Err(error) if status(&error) != Some(409) => Err(failed("note the takeover in a Lease")(error)),
        _ => Ok(()),
    }
}

pub async fn was_taken_over(client: &Client, namespace: &str) -> Result<bool> {
    let note = Api::<Lease>::namespaced(client.clone(), namespace).get_opt(TAKEOVER).await;
    Ok(note.map_err(failed("read a Lease"))?.is_some())
}

pub async fn is_running(client: &Client, namespace: &str, service: &str) -> Result<bool> {
    // Each try has a decoy of its own, or it could take another replica's fresh one for proof. One that is left is a
    // record with no pod, which ipam-port removes.
    let name = format!("kuryr-{service}-decoy-{:012x}", fastrand::u64(..1 << 48));
    let api = Api::<KuryrPort>::namespaced(client.clone(), namespace);
    let mut decoy = KuryrPort::of(&Pod { name: name.clone(), ..Pod::default() }, serde_json::json!({}));
    decoy.metadata.owner_references = None;
    api.create(&PostParams::default(), &decoy).await.map_err(failed("create a decoy KuryrPort"))?;
    or_gone(api.delete(&name, &DeleteParams::default()).await)
        .map_err(failed("delete the decoy KuryrPort"))?;
    let deadline = Instant::now() + PATIENCE;
    loop {
        sleep(POLL).await;
        let is_last = Instant::now() >= deadline;
        let Some(uid) = finalizers::live_uid(api.clone(), &name).await? else { return Ok(true) };
        if is_last {
            return finalizers::take_off_record(&api, &name, &uid, FINALIZER).await.map(|()| false);
        }
    }
}
