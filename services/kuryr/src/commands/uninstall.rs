//! `kuryr uninstall`. Every step can run twice, so after a failure the same command goes on.

mod cloud;
mod kubernetes;

use anyhow::Result;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use kuryr_runtime::{host_name, kubernetes::failed};

use crate::cli::{Uninstall, UninstallArgs};

/// Says what goes, and lets it go only if the operator has agreed.
#[derive(Clone, Copy)]
struct Consent(bool);

impl Consent {
    /// True if it is to be done.
    fn to(self, what: impl std::fmt::Display) -> Result<bool> {
        super::print(&format!("{} {what}\n", if self.0 { "removing" } else { "would remove" }))?;
        Ok(self.0)
    }
}

pub async fn run(args: UninstallArgs) -> Result<()> {
    let (config, consent) = (std::sync::Arc::new(args.config.sources.load()?), Consent(args.yes));
    match args.part {
        Uninstall::Cluster => {
            config.require_controller()?;
            let client = super::connect(args.kubeconfig.as_deref()).await?;
            let system = Api::<Namespace>::all(client.clone()).get_metadata("kube-system").await;
            let uid = system.map_err(failed("read the cluster"))?.uid();
            let id = config.kubernetes.cluster_id.clone().or(uid).unwrap_or_default();
            let cloud = cloud::Leftovers::new(&config, args.config.sources, &id).await?;
            kubernetes::require_stopped(&client, consent).await?;
            // First, since admission webhooks lose their network with the cloud's part.
            kubernetes::remove(&client, consent).await?;
            cloud.remove(consent).await?;
        }
        Uninstall::Node => {
            let node = kuryr_agent::Leftovers::find(config.clone(), &host_name()?).await?;
            // First, so that the runtime stops calling.
            for path in super::install::files(&args.bin_dir, &config.cni_daemon.cni_conf_dir) {
                if path.symlink_metadata().is_ok() && consent.to(path.display())? {
                    std::fs::remove_file(path)?;
                }
            }
            if consent.to(&node)? {
                node.remove().await?;
            }
        }
    }
    super::print(if args.yes {
        "done\n"
    } else {
        "nothing has changed; add --yes, and pods lose their network\n"
    })
}
