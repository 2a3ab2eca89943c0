//! `kuryr uninstall`. Every step can run twice, so after a failure the same command goes on.

mod gates;
mod kubernetes;

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt};
use kuryr_runtime::{host_name, k8s::cluster_id};

pub use self::{gates::remove_gates, kubernetes::remove_leases};
use crate::{
    cli::{Uninstall, UninstallArgs},
    installation::{Installation, NAMESPACE},
    inventory::Inventory,
    operator::{connect, list, require_stopped},
    terminal::{Consent, print},
};

pub async fn run(args: UninstallArgs) -> Result<()> {
    let consent = Consent(args.yes);
    match args.part {
        Uninstall::Cluster => {
            let client = connect(args.kubeconfig.as_deref(), &args.settings.config.sources).await?;
            let installation = Installation::read(&client, &args.settings).await?;
            let (config, cloud) = (&installation.config, installation.cloud()?);
            let mut inventory =
                Inventory::new(config, &cloud, &cluster_id(&client, &config.kubernetes).await?).await?;
            inventory.require_lent_router_unused().await?;
            if args.yes {
                require_stopped(&client).await?;
            }
            remove_gates(&client, consent).await?;
            // First, since admission webhooks lose their network with the cloud's part.
            kubernetes::remove(&client, consent).await?;
            let ours = inventory.list().await?;
            inventory.with_init = true;
            let of_init = inventory.list().await?.len().saturating_sub(ours.len());
            inventory.with_init = false;
            inventory.remove_if(consent, &ours).await?;
            if of_init > 0 {
                print(&format!(
                    "{of_init} resources that `kuryr init` made stay in the cloud; `kuryr purge` removes them\n"
                ))?;
            }
            name_old_settings(&client).await?;
        }
        Uninstall::Node => {
            let config = Arc::new(Installation::on_host(&args.settings)?);
            let node = kuryr_agent::Leftovers::find(config.clone(), &host_name()?).await?;
            // First, so that the runtime stops calling.
            for path in super::install::files(&args.bin_dir, &config.cni_daemon.cni_conf_dir) {
                if path.symlink_metadata().is_ok() && consent.to_remove(path.display())? {
                    std::fs::remove_file(path)?;
                }
            }
            if consent.to_remove(&node)? {
                node.remove().await?;
            }
        }
    }
    print(if args.yes { "done\n" } else { "nothing has changed; add --yes, and pods lose their network\n" })
}

/// kustomize makes one for each version of kuryr.conf, and deletes only the last. Nothing but the name marks them.
async fn name_old_settings(client: &Client) -> Result<()> {
    let maps = list(&Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE), Default::default()).await?;
    let names =
        Vec::from_iter(maps.iter().map(|it| it.name_any()).filter(|name| name.starts_with("kuryr-config")));
    if names.is_empty() {
        return Ok(());
    }
    print(&format!(
        "earlier settings stay; to remove them: kubectl -n {NAMESPACE} delete configmap {}\n",
        names.join(" ")
    ))
}
