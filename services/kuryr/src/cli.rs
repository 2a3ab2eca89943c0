//! The command line.

mod local;
mod operator;
mod pool;
mod traffic;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use kuryr_config::{Source, Sources};

pub use self::{local::*, operator::*, pool::*, traffic::*};

/// Neutron ports for Kubernetes pods, and Octavia load balancers for Services.
#[derive(Debug, Parser)]
#[command(name = "kuryr", version, propagate_version = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make or find what a cluster needs in the cloud, and write its kustomize overlay
    Init(InitArgs),
    /// Check the cloud and the nodes, and say how to fix each finding
    Doctor(OperatorArgs),
    /// Show each part's replicas, and all that waits or is degraded; exits with 0 only if all is well
    Status(StatusArgs),
    /// Follow a connection, and name the first thing that stops it
    Explain(ExplainArgs),
    /// List pods' connections that were refused or never answered
    Flows(FlowsArgs),
    /// Send real packets in a throw-away namespace, and give a likely cause for each failure
    Connectivity(ConnectivityArgs),
    /// Show an object's cloud resources, and what it waits for
    Describe(DescribeArgs),
    /// List drift and orphans, and change nothing
    Audit(OperatorArgs),
    /// Remove from the cloud all that a cluster created, even if it is gone
    Purge(PurgeArgs),
    /// Prepare a takeover from the original Kuryr-Kubernetes (also run as kuryr-k8s-status)
    #[command(subcommand)]
    Upgrade(Upgrade),
    /// Hand the cluster back to the original
    Downgrade(DowngradeArgs),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    /// Watch Kubernetes and stream it to the other services
    Watcher(ConfigArgs),
    /// Give pods their Neutron ports, and keep the pools
    IpamPort(ConfigArgs),
    /// Give Services their load balancers and floating IPs
    Lb(ConfigArgs),
    /// Turn NetworkPolicies into security groups
    Policy(ConfigArgs),
    /// Wire this node's ports and serve its CNI plugin (also run as kuryr-daemon)
    Agent(ConfigArgs),
    /// Run all the control services in one process (also run as kuryr-k8s-controller)
    Controller(ConfigArgs),
    /// Check the configuration, and print the effective settings without secrets
    CheckConfig(ConfigArgs),
    /// Print the custom resource definitions
    Crds,
    /// Install the CNI plugin and its configuration on this node
    InstallCni(InstallArgs),
    /// List, fill and drain the nodes' pools of idle ports
    Pool(PoolArgs),
    /// Show where this node sends the connections to each Service; run it beside the agent
    Table(TableArgs),
    /// Have every replica compare the cloud with the cluster now, and repair it
    Sweep(SweepArgs),
    /// What other commands run inside a pod
    #[command(subcommand, hide = true)]
    Local(Local),
    /// Remove what a stopped Kuryr has left; pods lose their network
    Uninstall(UninstallArgs),
}

impl Command {
    pub fn code_of_errors(&self) -> u8 {
        if matches!(self, Self::Upgrade(Upgrade::Check(_))) { 255 } else { 1 }
    }

    fn config(&mut self) -> Option<&mut ConfigArgs> {
        match self {
            Self::Watcher(config)
            | Self::IpamPort(config)
            | Self::Lb(config)
            | Self::Policy(config)
            | Self::Agent(config)
            | Self::Controller(config)
            | Self::CheckConfig(config) => Some(config),
            Self::Uninstall(UninstallArgs { settings, .. })
            | Self::Downgrade(DowngradeArgs { settings, .. }) => Some(&mut settings.config),
            Self::Doctor(operator)
            | Self::Status(StatusArgs { operator, .. })
            | Self::Explain(ExplainArgs { operator, .. })
            | Self::Flows(FlowsArgs { operator, .. })
            | Self::Connectivity(ConnectivityArgs { operator, .. })
            | Self::Sweep(SweepArgs { operator, .. })
            | Self::Audit(operator)
            | Self::Describe(DescribeArgs { operator, .. })
            | Self::Purge(PurgeArgs { operator, .. })
            | Self::Upgrade(Upgrade::Check(operator) | Upgrade::Convert(operator)) => {
                Some(&mut operator.settings.config)
            }
            Self::Init(_) | Self::Completion { .. } | Self::Crds | Self::InstallCni(_) => None,
            Self::Pool(_) | Self::Local(_) | Self::Table(_) => None,
        }
    }
}

pub fn completion(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kuryr", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[derive(Debug, Args)]
pub struct UninstallArgs {
    pub part: Uninstall,
    /// Without this, only list what would go
    #[arg(long)]
    pub yes: bool,
    #[command(flatten)]
    pub settings: SettingsArgs,
    /// For `cluster`; by default $KUBECONFIG, then ~/.kube/config
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// For `node`: where the container runtime looks for plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    pub bin_dir: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Uninstall {
    /// Finalizers, records and CRDs, and what bears the cluster's mark in the cloud
    Cluster,
    /// This node's CNI files, links, switch ports and nftables table
    Node,
}

#[derive(Debug, Args)]
pub struct TableArgs {
    /// By default all
    #[arg(value_name = "NAMESPACE[/NAME]")]
    pub name: Option<String>,
    /// The agent's [DEFAULT] runtime_dir
    #[arg(long, value_name = "DIR", default_value = "/run/kuryr")]
    pub runtime_dir: PathBuf,
    #[arg(short, long, value_enum, default_value_t = Output::Table)]
    pub output: Output,
}

#[derive(Debug, Args)]
pub struct ConfigArgs {
    /// A configuration file; later files and directories override earlier ones
    #[arg(long, value_name = "FILE")]
    config_file: Vec<PathBuf>,
    /// A directory whose *.conf files are read in order of name
    #[arg(long, value_name = "DIR")]
    config_dir: Vec<PathBuf>,
    /// Log debug messages
    #[arg(short, long)]
    debug: bool,
    #[arg(skip)]
    pub sources: Sources,
}

#[derive(Debug, Args)]
pub struct InstallArgs {
    /// Where the container runtime looks for plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    pub bin_dir: PathBuf,
    /// Where the container runtime looks for their configuration
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    pub conf_dir: PathBuf,
    /// A plugin list to install in place of the built-in one
    #[arg(long, value_name = "FILE")]
    pub conf: Option<PathBuf>,
    /// First wait until the original's daemon no longer listens on this address
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub after: Option<std::net::SocketAddr>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

/// Exits on a mistake, or after printing help.
pub fn parse(args: impl IntoIterator<Item = OsString>) -> Command {
    let mut args: Vec<_> = args.into_iter().collect();
    let called =
        args.first().and_then(|path| Path::new(path).file_name()?.to_str()).unwrap_or("kuryr").to_owned();
    let implied = [("kuryr-k8s-controller", "controller"), ("kuryr-daemon", "agent")];
    if let Some((_, command)) = implied.iter().find(|(name, _)| *name == called) {
        args.splice(..1, ["kuryr".into(), command.into()]);
    }
    if called == "kuryr-k8s-status" {
        // The original takes its options ahead of the command too.
        if let Some(at) = args.iter().position(|arg| arg == "upgrade").filter(|at| at + 1 < args.len()) {
            args[1..at + 2].rotate_right(2);
        } else if args.get(1).is_some_and(|arg| arg == "version") {
            args[1] = "--version".into();
        }
    }
    let matches = Cli::command().get_matches_from(args);
    let mut command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let innermost = std::iter::successors(Some(&matches), |outer| Some(outer.subcommand()?.1)).last();
    if let Some((args, matches)) = command.config().zip(innermost) {
        args.sources = Sources { paths: in_given_order(args, matches), program: called, debug: args.debug };
    }
    command
}

fn in_given_order(args: &ConfigArgs, matches: &ArgMatches) -> Vec<Source> {
    let places = |id| matches.indices_of(id).into_iter().flatten();
    let files = places("config_file").zip(args.config_file.iter().cloned().map(Source::File));
    let dirs = places("config_dir").zip(args.config_dir.iter().cloned().map(Source::Dir));
    let mut sources: Vec<_> = files.chain(dirs).collect();
    sources.sort_by_key(|(place, _)| *place);
    sources.into_iter().map(|(_, source)| source).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_original_s_name_selects_the_service_and_sources_keep_their_order() {
        let line = "/usr/bin/kuryr-daemon --config-file a --config-dir b --config-file=c -d";
        let Command::Agent(args) = parse(line.split(' ').map(Into::into)) else { panic!("not the agent") };
        assert_eq!(format!("{:?}", args.sources.paths), r#"[File("a"), Dir("b"), File("c")]"#);
        assert!(args.sources.debug && args.sources.program == "kuryr-daemon");
    }

    #[test]
    fn the_original_s_status_program_takes_its_options_on_either_side() {
        Cli::command().debug_assert();
        let line = "kuryr-k8s-status --config-file a upgrade check --config-file b";
        let Command::Upgrade(Upgrade::Check(args)) = parse(line.split(' ').map(Into::into)) else { panic!() };
        assert_eq!(format!("{:?}", args.settings.config.sources.paths), r#"[File("a"), File("b")]"#);
    }
}
