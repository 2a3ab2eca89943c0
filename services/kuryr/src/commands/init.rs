//! `kuryr init`. Each resource is looked for before it is made, so the command can run again after any failure.

mod account;
mod cloud;
mod nodes;
mod overlay;
mod ranges;

use anyhow::{Result, ensure};

use kuryr_config::Config;
use kuryr_runtime::k8s::{cluster_id, operator_client};
use serde::Serialize;

use crate::{
    cli::{InitArgs, Output},
    kube_proxy,
    operator::{Installation, kube_config},
    snapshot::Snapshot,
    terminal::table,
};

/// One resource or file.
#[derive(Serialize)]
struct Step {
    kind: &'static str,
    name: String,
    /// Empty for one that a dry run would create.
    id: String,
    outcome: &'static str,
}

pub async fn run(args: InitArgs) -> Result<()> {
    let image = overlay::Image::parse(&args.image)?;
    let kube = kube_config(args.kubeconfig.as_deref()).await?;
    let is_local = ["localhost", "127.0.0.1", "[::1]"].contains(&kube.cluster_url.host().unwrap_or_default());
    let url = &kube.cluster_url;
    ensure!(args.api_root.is_some() || !is_local, "the nodes cannot reach {url}; pass --api-root");
    let api_root = args.api_root.clone().unwrap_or(url.to_string().trim_end_matches('/').to_owned());
    let (client, mut config) = (operator_client(kube)?, Config::from_text("")?);
    config.neutron.cloud = Some(args.cloud.clone());
    let (id, cluster) =
        (cluster_id(&client, &config.kubernetes).await?, Snapshot::read(&client, None).await?);
    let ranges = ranges::Ranges::choose(&args, &client).await?;

    let cloud = Installation::of(config).cloud()?;
    let mut builder = cloud::Builder::new(&cloud, &args, &id).await?;
    let built = builder.build(&ranges, &cluster).await;
    let cloud::Builder { mut steps, identity, mark, .. } = builder;
    let written = async {
        let built = built?;
        let login =
            account::delegate(&identity, &mark, built.node_subnets.is_empty(), &args, &mut steps).await?;
        overlay::write(&args, &image, &api_root, &built, login, &mut steps).map(|()| built)
    };
    let written = written.await;
    let row =
        |step: &Step| [step.kind.to_owned(), step.name.clone(), step.id.clone(), step.outcome.to_owned()];
    args.output.show(&steps, || table(["KIND", "NAME", "ID", "OUTCOME"], steps.iter().map(row)))?;
    let built = written?;
    if built.provider.is_empty() {
        eprintln!("\nThe cloud has no Octavia: the nodes serve all Services, and none gets a floating IP.");
    }
    let installed = Config::from_text(&overlay::configuration(&api_root, &built))?;
    let findings = super::doctor::preflight(&installed, &client, &cluster, &cloud).await?;
    if !findings.is_empty() {
        eprint!("\n{findings}");
    }
    if let Some(finding) = kube_proxy::check(&client, &installed, &cluster).await? {
        eprintln!("\nwarning: {}\n{}", finding.details, finding.notes().join("\n"));
    }
    if !args.dry_run && matches!(args.output, Output::Table) {
        eprintln!("\nNext: kubectl apply -k {}", args.dir.display());
    }
    Ok(())
}
