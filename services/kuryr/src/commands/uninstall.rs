//! `kuryr uninstall`. Every step can run twice, so after a failure the same command goes on.

mod gates;
mod kubernetes;

use anyhow::Result;
use kuryr_runtime::{host_name, k8s::cluster_id};

pub use self::{gates::remove_gates, kubernetes::remove_leases};
use crate::{
    cli::{Uninstall, UninstallArgs},
    inventory::Inventory,
    operator::{Installation, connect, require_stopped},
    terminal::{Consent, print},
};

pub async fn run(args: UninstallArgs) -> Result<()> {
    let (config, consent) = (std::sync::Arc::new(args.config.sources.load()?), Consent(args.yes));
    match args.part {
        Uninstall::Cluster => {
            config.require_controller()?;
            let client = connect(args.kubeconfig.as_deref(), &args.config.sources).await?;
            let cloud = Installation::of((*config).clone()).cloud()?;
            let inventory =
                Inventory::new(&config, &cloud, &cluster_id(&client, &config.kubernetes).await?).await?;
            inventory.require_lent_router_unused().await?;
            if args.yes {
                require_stopped(&client).await?;
            }
            remove_gates(&client, consent).await?;
            // First, since admission webhooks lose their network with the cloud's part.
            kubernetes::remove(&client, consent).await?;
            inventory.remove_if(consent, &inventory.list().await?).await?;
        }
        Uninstall::Node => {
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
