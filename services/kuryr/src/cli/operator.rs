//! The arguments of the commands that look at a whole installation.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use ipnet::Ipv4Net;

use super::{ConfigArgs, Output};

/// With none of these, the installation's settings are read from the cluster.
#[derive(Debug, Args)]
pub struct SettingsArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    /// The folder of a kustomize overlay, whose settings and credentials to use
    #[arg(short = 'k', long, value_name = "DIR", conflicts_with_all = ["config_file", "config_dir"])]
    pub overlay: Option<PathBuf>,
    /// The entry of clouds.yaml to log in with, in place of the installation's credentials
    #[arg(long, value_name = "NAME")]
    pub cloud: Option<String>,
}

#[derive(Debug, Args)]
pub struct OperatorArgs {
    #[command(flatten)]
    pub settings: SettingsArgs,
    /// By default $KUBECONFIG, then ~/.kube/config
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    #[arg(short, long, value_enum, default_value_t = Output::Table)]
    pub output: Output,
}

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// Block until all is well
    #[arg(long)]
    pub wait: bool,
    /// How long to wait at most, such as 90s or 10m
    #[arg(long, value_name = "TIME", default_value = "5m", requires = "wait")]
    pub timeout: jiff::SignedDuration,
    #[command(flatten)]
    pub operator: OperatorArgs,
}

#[derive(Debug, Args)]
pub struct SweepArgs {
    /// Consent to the deletion of so many orphans of one kind, where [kubernetes] max_orphans holds them back
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    pub max_orphans: u32,
    #[command(flatten)]
    pub operator: OperatorArgs,
}

#[derive(Debug, Args)]
pub struct DescribeArgs {
    pub kind: Described,
    pub name: String,
    /// By default that of the kubeconfig's context
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// For a Service: the node whose table to show; by default any
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    #[command(flatten)]
    pub operator: OperatorArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Described {
    #[value(alias = "po")]
    Pod,
    #[value(alias = "svc")]
    Service,
    #[value(alias = "ns")]
    Namespace,
    #[value(name = "networkpolicy", alias = "netpol")]
    NetworkPolicy,
    #[value(alias = "no")]
    Node,
}

#[derive(Debug, Args)]
pub struct PurgeArgs {
    /// By default that of the kubeconfig's cluster; without either, the IDs in the cloud are listed
    #[arg(long, value_name = "ID")]
    pub cluster_id: Option<String>,
    /// Do not ask
    #[arg(long)]
    pub yes: bool,
    /// Remove ACTIVE ports too, although pods may be running on them
    #[arg(long)]
    pub even_active: bool,
    #[command(flatten)]
    pub operator: OperatorArgs,
}

#[derive(Debug, Args)]
pub struct InitArgs {
    /// Where the nodes find Kuryr's image, with its tag
    #[arg(long, value_name = "REFERENCE", required_unless_present = "in_cluster")]
    pub image: Option<String>,
    /// Write no overlay; store the settings in the cluster, for manifests that are applied already
    #[arg(long, conflicts_with_all = ["image", "dir"])]
    pub in_cluster: bool,
    /// The entry of clouds.yaml to log in with, here and in the cluster
    #[arg(long, value_name = "NAME", env = "OS_CLOUD")]
    pub cloud: String,
    /// Where to write the overlay
    #[arg(long, value_name = "DIR", default_value = "kuryr")]
    pub dir: PathBuf,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
    /// One subnet for all pods, in place of one for each namespace
    #[arg(long)]
    pub flat: bool,
    /// By default kubeadm's podSubnet, else 10.128.0.0/14
    #[arg(long, value_name = "CIDR")]
    pub pod_range: Option<Ipv4Net>,
    /// The main range of cluster IPs; by default the cluster is asked
    #[arg(long, value_name = "CIDR")]
    pub service_range: Option<Ipv4Net>,
    /// For the own ports of nodes that are not VMs
    #[arg(long, value_name = "CIDR", default_value = "100.64.0.0/16")]
    pub host_range: Ipv4Net,
    /// The ID of a subnet of nodes that are VMs; needed if other ports of the project have their addresses too
    #[arg(long, value_name = "ID")]
    pub node_subnet: Vec<String>,
    /// Put no security group on the VMs' ports; only name the rules that theirs lack
    #[arg(long)]
    pub keep_node_groups: bool,
    /// Who serves LoadBalancer Services that have no class; by default a cloud controller, if the cluster has or awaits one
    #[arg(long, value_name = "OWNER")]
    pub load_balancers: Option<LoadBalancers>,
    /// A name or an ID; needed if the cloud has several
    #[arg(long, value_name = "NETWORK")]
    pub external_network: Option<String>,
    /// Octavia's provider; by default ovn, else the cloud's first
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,
    /// How the nodes reach the API server; by default the kubeconfig's server
    #[arg(long, value_name = "URL")]
    pub api_root: Option<String>,
    /// By default $KUBECONFIG, then ~/.kube/config
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    #[arg(short, long, value_enum, default_value_t = Output::Table)]
    pub output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum LoadBalancers {
    Kuryr,
    Other,
}

#[derive(Debug, Subcommand)]
pub enum Upgrade {
    /// Show what a takeover adopts, changes and closes; exits with 0, 1 for warnings, 2 for failures, 255 on an error
    Check(OperatorArgs),
    /// Turn the annotations of the original's releases before Victoria into records
    #[command(alias = "update-annotations")]
    Convert(OperatorArgs),
}

#[derive(Debug, Args)]
pub struct DowngradeArgs {
    pub step: Downgrade,
    /// Without this, only list what would be done
    #[arg(long)]
    pub yes: bool,
    #[command(flatten)]
    pub settings: SettingsArgs,
    /// By default $KUBECONFIG, then ~/.kube/config
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Downgrade {
    /// With the control services stopped: leave records on which the original can start
    Prepare,
    /// On a node whose agent has stopped: remove idle links, and leave running pods to the original's daemon
    Node,
    /// Once the original has given pods its own security groups: delete ours
    Finish,
}
