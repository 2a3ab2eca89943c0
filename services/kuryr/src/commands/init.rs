//! `kuryr init`. Each resource is looked for before it is made, so the command can run again after any failure.

mod account;
mod cloud;
mod in_cluster;
mod nodes;
mod overlay;
mod ranges;

use anyhow::{Context, Result, ensure};
use kuryr_config::Config;
use kuryr_runtime::k8s::{cluster_id, operator_client};
use serde::Serialize;

use crate::{
    cli::{InitArgs, LoadBalancers, Output},
    distribution::Distribution,
    installation::Installation,
    node_groups,
    operator::kube_config,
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
    let image = args.image.as_deref().map(overlay::Image::parse).transpose()?;
    let kube = kube_config(args.kubeconfig.as_deref()).await?;
    let (url, client) = (kube.cluster_url.clone(), operator_client(kube)?);
    let distribution = Distribution::find(&client).await?;
    let is_local = ["localhost", "127.0.0.1", "[::1]"].contains(&url.host().unwrap_or_default());
    let own = (!is_local).then(|| url.to_string().trim_end_matches('/').to_owned());
    let api_root = args.api_root.clone().or(distribution.api_root.map(String::from)).or(own);
    let api_root = api_root.with_context(|| format!("the nodes cannot reach {url}; pass --api-root"))?;
    ensure!(
        ![&api_root, &args.cloud].iter().any(|it| it.contains(char::is_control)),
        "a name has a control character"
    );
    let mut config = Config::from_text("")?;
    config.neutron.cloud = Some(args.cloud.clone());
    let (id, cluster) =
        (cluster_id(&client, &config.kubernetes).await?, Snapshot::read(&client, None).await?);
    let ranges = ranges::Ranges::choose(&args, &client).await?;
    let needs = node_groups::needs(&client, &config, &[ranges.pods.into()]).await?;
    let other = match args.load_balancers {
        None => distribution.load_balancers,
        Some(owner) => (owner == LoadBalancers::Other).then_some("another controller"),
    };

    let cloud = Installation::of(config).cloud()?;
    let mut builder = cloud::Builder::new(&cloud, &args, &id).await?;
    ensure!(
        !args.in_cluster || builder.identity.account.is_delegated,
        "--in-cluster needs an application credential, so that the cluster holds no password"
    );
    let built = builder.build(&ranges, &cluster, &needs).await;
    let cloud::Builder { mut steps, identity, mark, .. } = builder;
    let written = async {
        let built = cloud::Built { shares_load_balancers: other.is_some(), ..built? };
        let login =
            account::delegate(&identity, &mark, built.node_subnets.is_empty(), &args, &mut steps).await?;
        let (text, secrets) =
            (overlay::configuration(&api_root, &built), overlay::credentials(&args.cloud, login)?);
        match &image {
            Some(image) => {
                let has_room_for_two = cluster.nodes.values().filter(|node| !node.cordoned).count() > 1;
                let components = Vec::from_iter(
                    distribution.component.into_iter().chain(has_room_for_two.then_some("ha")),
                );
                overlay::write(&args, image, &components, &text, secrets, &mut steps)?
            }
            None => in_cluster::store(&client, args.dry_run, &text, secrets, &mut steps).await?,
        }
        anyhow::Ok((built, Config::from_text(&text)?))
    };
    let written = written.await;
    let row =
        |step: &Step| [step.kind.to_owned(), step.name.clone(), step.id.clone(), step.outcome.to_owned()];
    args.output.show(&steps, || table(["KIND", "NAME", "ID", "OUTCOME"], steps.iter().map(row)))?;
    let (built, installed) = written?;
    if built.provider.is_empty() {
        eprintln!("\nThe cloud has no Octavia: the nodes serve all Services, and none gets a floating IP.");
    } else if let Some(other) = other {
        let class = &installed.lb.load_balancer_class;
        eprintln!(
            "\nLoadBalancer Services are left to {other}, unless they have `loadBalancerClass: {class}`."
        );
    }
    let findings = super::doctor::preflight(&installed, &client, &cluster, &cloud, built.lacking).await?;
    if !findings.is_empty() {
        eprint!("\n{findings}");
    }
    if !args.dry_run && !args.in_cluster && matches!(args.output, Output::Table) {
        eprintln!("\nNext: kubectl apply -k {}", args.dir.display());
    }
    Ok(())
}
