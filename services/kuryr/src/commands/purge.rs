//! `kuryr purge`. The marks in the cloud are all that it needs.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use kuryr_cloud::{Cloud, Ownership, Priority};
use kuryr_config::Config;
use kuryr_proto::pod::Life;
use kuryr_runtime::k8s::cluster_id;

use crate::{
    cli::PurgeArgs,
    installation::Installation,
    inventory::{Inventory, Resource},
    operator::{connect, require_stopped},
    snapshot::Snapshot,
    terminal::{is_confirmed, table},
};

pub async fn run(PurgeArgs { cluster_id: named, yes, even_active, operator: args }: PurgeArgs) -> Result<()> {
    let (settings, client) =
        (&args.settings, connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await);
    let installation = match (Installation::given(settings)?, &client) {
        (Some(given), _) => given,
        // The cluster may be another than the one to purge.
        (None, _) if settings.cloud.is_some() => {
            Installation::of(Config::from_text("")?).logging_in(settings)?
        }
        (None, Ok(client)) => Installation::read(client, settings).await?,
        (None, Err(_)) => bail!("with no cluster to ask, pass --cloud, or the overlay's folder with -k"),
    };
    let (config, cloud) = (&installation.config, installation.cloud()?);
    let live = match &client {
        Ok(client) => cluster_id(client, &config.kubernetes).await.ok().map(|id| (client, id)),
        Err(_) => None,
    };
    let Some(id) = named.or(live.as_ref().map(|(_, id)| id.clone())).or(config.kubernetes.cluster_id.clone())
    else {
        let marked = marked_clusters(&cloud).await?;
        bail!("no cluster answers; pass --cluster-id. The cloud has marks of: {marked:?}");
    };
    let mut inventory = Inventory::new(config, &cloud, &id).await?;
    inventory.with_init = true;
    inventory.require_lent_router_unused().await?;
    let resources = inventory.list().await?;
    let labels = Vec::from_iter(resources.iter().map(Resource::label));
    let rows = labels.iter().map(|it| [it.kind, it.id, it.name].map(String::from));
    args.output.show(&labels, || match labels.is_empty() {
        true => format!("Nothing bears the mark of the cluster {id}.\n"),
        false => table(["RESOURCE", "ID", "NAME"], rows),
    })?;
    if resources.is_empty() {
        return Ok(());
    }
    let plugged = resources
        .iter()
        .filter(
            |it| matches!(it, Resource::Port(port) if port.status == "ACTIVE" && !port.is_router_interface()),
        )
        .count();
    if plugged > 0 {
        eprintln!(
            "warning: {plugged} of these ports are ACTIVE, so the cluster may still have running nodes"
        );
    }
    if !yes && !is_confirmed(&format!("Remove these {} resources of the cluster {id}?", resources.len()))? {
        eprintln!("Nothing has changed; add --yes to remove them.");
        return Ok(());
    }
    let mut is_seen_stopped = false;
    if let Some((client, _)) = live.filter(|(_, live)| *live == id) {
        require_stopped(client).await?;
        let pods = Snapshot::read(client, None).await?.pods;
        is_seen_stopped = pods.values().all(|pod| pod.life() == Life::Finished || pod.addresses.is_empty());
    }
    ensure!(
        plugged == 0 || is_seen_stopped || even_active,
        "nothing has changed, because pods may be running on the ACTIVE ports; stop the nodes, or add --even-active"
    );
    inventory.remove(&resources).await?;
    eprintln!("Removed {} resources.", resources.len());
    Ok(())
}

async fn marked_clusters(cloud: &Cloud) -> Result<BTreeSet<String>> {
    let neutron = cloud.neutron(Priority::Urgent);
    let ports = neutron.ports(&[]).await?.into_iter().map(|port| port.description);
    let networks = neutron.networks(&[]).await?.into_iter().map(|network| network.description);
    let marks = ports.chain(networks);
    Ok(marks.filter_map(|text| Ownership::cluster_of(&text).map(str::to_owned)).collect())
}
