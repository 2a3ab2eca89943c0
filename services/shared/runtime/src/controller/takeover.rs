//! Whether the original's controller still runs. It holds no Lease and may be on any host, so it is known by
//! what it does: it takes its finalizer off a deleted KuryrPort that has no pod.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use kuryr_proto::{Pod, object::Body};
use kuryr_records::{KuryrPort, kuryr_port::FINALIZER};
use tokio::time::sleep;

use crate::{
    k8s::{failed, finalizers, or_gone, status},
    process::clock,
    sharding::lease::{ROLE_LABEL, is_replica},
};

/// At rest it answers in a second, but it can be starved, and one wrong verdict lets every service write beside it.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A Lease that nobody holds. It says that the original has served the cluster, and is renewed when that answers a decoy.
pub const TAKEOVER: &str = "kuryr-takeover";

/// What a snapshot shows of who has served the cluster.
#[derive(Default)]
pub(super) struct Traces {
    /// Of either Kuryr, since ours have the original's names.
    pub has_finalizers: bool,
    /// Only we write them, and a downgrade deletes them. They outlast the Leases if their namespace is deleted.
    has_ledgers: bool,
}

impl Traces {
    pub fn see(&mut self, body: &Body) {
        match body {
            Body::Pod(pod) => self.has_finalizers |= pod.has_finalizer,
            Body::Service(service) => self.has_finalizers |= service.has_finalizer,
            Body::NetworkPolicy(policy) => self.has_finalizers |= policy.has_finalizer,
            Body::KuryrLoadBalancer(_) => self.has_finalizers = true,
            Body::KuryrNode(_) => self.has_ledgers = true,
            _ => {}
        }
    }

    pub fn are_the_original_s(&self) -> bool {
        self.has_finalizers && !self.has_ledgers
    }
}

/// Shards' Leases outlive their holders, until `kuryr downgrade prepare` or `kuryr uninstall`.
pub async fn has_been_succeeded(client: &Client, namespace: &str) -> Result<bool> {
    let leases = Api::<Lease>::namespaced(client.clone(), namespace);
    let leases =
        leases.list(&ListParams::default().labels(ROLE_LABEL)).await.map_err(failed("list Leases"))?;
    Ok(!leases.iter().all(is_replica))
}

/// The first service to start decides. From then on, the traces can be its own.
pub async fn note_takeover(client: &Client, namespace: &str) -> Result<()> {
    if has_been_succeeded(client, namespace).await? {
        return Ok(());
    }
    write_note(&Api::namespaced(client.clone(), namespace), Lease::default()).await
}

pub async fn was_taken_over(client: &Client, namespace: &str) -> Result<bool> {
    Ok(read_note(&Api::namespaced(client.clone(), namespace)).await?.is_some())
}

/// Whether it answers this service's decoy, or meanwhile another's. Whoever starts first lets all start, so
/// each must go by what all have seen.
pub async fn is_running(client: &Client, namespace: &str, service: &str) -> Result<bool> {
    if has_been_succeeded(client, namespace).await? {
        return Ok(false);
    }
    let leases = Api::namespaced(client.clone(), namespace);
    let before = last_answer(&leases).await?;
    // Each try has a decoy of its own, or it could take another replica's fresh one for proof. One that is left is a
    // record with no pod, which ipam-port removes.
    let name = format!("kuryr-{service}-decoy-{:012x}", fastrand::u64(..1 << 48));
    let api = Api::<KuryrPort>::namespaced(client.clone(), namespace);
    let mut decoy = KuryrPort::of(&Pod { name: name.clone(), ..Pod::default() }, serde_json::json!({}));
    decoy.metadata.owner_references = None;
    let decoy =
        api.create(&PostParams::default(), &decoy).await.map_err(failed("create a decoy KuryrPort"))?;
    or_gone(api.delete(&name, &DeleteParams::default()).await)
        .map_err(failed("delete the decoy KuryrPort"))?;
    let mut has_answered_another = false;
    for _ in 0..PATIENCE.as_secs() {
        sleep(Duration::from_secs(1)).await;
        if finalizers::live_uid(api.clone(), &name).await?.is_none() {
            // Our own ipam-port answers too, once it has started.
            if has_been_succeeded(client, namespace).await? {
                return Ok(false);
            }
            return note_answer(&leases).await.map(|()| true);
        }
        has_answered_another = last_answer(&leases).await? != before;
        if has_answered_another {
            break;
        }
    }
    finalizers::take_off_record(&api, &name, &decoy.uid().unwrap_or_default(), FINALIZER).await?;
    Ok(has_answered_another)
}

async fn read_note(leases: &Api<Lease>) -> Result<Option<Lease>> {
    leases.get_opt(TAKEOVER).await.map_err(failed("read a Lease"))
}

/// Only its changes count, so the hosts' clocks need not agree.
async fn last_answer(leases: &Api<Lease>) -> Result<Option<MicroTime>> {
    Ok(read_note(leases).await?.and_then(|note| note.spec?.renew_time))
}

async fn note_answer(leases: &Api<Lease>) -> Result<()> {
    let mut note = read_note(leases).await?.unwrap_or_default();
    note.spec.get_or_insert_default().renew_time = Some(MicroTime(clock::now()));
    write_note(leases, note).await
}

/// A conflict means that another service has just written it.
async fn write_note(leases: &Api<Lease>, mut note: Lease) -> Result<()> {
    note.metadata.name = Some(TAKEOVER.into());
    let written = match note.metadata.resource_version {
        Some(_) => leases.replace(TAKEOVER, &PostParams::default(), &note).await,
        None => leases.create(&PostParams::default(), &note).await,
    };
    match written {
        Err(error) if status(&error) != Some(409) => Err(failed("note the takeover in a Lease")(error)),
        _ => Ok(()),
    }
}
