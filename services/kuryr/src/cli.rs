//! The command line.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use kuryr_config::{Source, Sources};

/// Neutron ports for Kubernetes pods, and Octavia load balancers for Services.
#[derive(Debug, Parser)]
#[command(name = "kuryr", version, propagate_version = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Watch Kubernetes and stream it to the other services
    Watcher(ConfigArgs),
    /// Give pods their Neutron ports, and keep the stock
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
    /// List, fill and drain the nodes' stocks of idle ports
    Pool(PoolArgs),
    /// Say whether policy allows a connection, and whether Neutron agrees; run it beside the policy service
    Explain(ExplainArgs),
    /// Remove what a stopped Kuryr has left; pods lose their network
    Uninstall(UninstallArgs),
}

#[derive(Debug, Args)]
pub struct UninstallArgs {
    pub part: Uninstall,
    /// Without this, only list what would go
    #[arg(long)]
    pub yes: bool,
    #[command(flatten)]
    pub config: ConfigArgs,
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
pub struct ExplainArgs {
    /// The pod that connects
    #[arg(value_name = "[NAMESPACE/]POD")]
    pub source: String,
    /// The pod that it connects to
    #[arg(value_name = "[NAMESPACE/]POD")]
    pub destination: String,
    /// Such as 80, or 53/UDP
    #[arg(value_name = "PORT[/PROTOCOL]")]
    pub port: String,
    /// The policy service's [DEFAULT] runtime_dir
    #[arg(long, value_name = "DIR", default_value = "/run/kuryr")]
    pub runtime_dir: PathBuf,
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
}

#[derive(Debug, Args)]
pub struct PoolArgs {
    #[command(subcommand)]
    pub action: PoolAction,
    /// By default $KUBECONFIG, then ~/.kube/config
    #[arg(long, value_name = "FILE", global = true)]
    pub kubeconfig: Option<PathBuf>,
}

#[derive(Debug, Subcommand)]
pub enum PoolAction {
    /// Show each node's ports by state
    List {
        #[command(flatten)]
        nodes: Nodes,
        #[arg(short, long, value_enum, default_value_t = Output::Table)]
        output: Output,
    },
    /// Keep exactly this many idle ports on the nodes, until `reset`
    Fill {
        #[command(flatten)]
        nodes: Nodes,
        /// Idle ports for each node
        #[arg(long, value_parser = clap::value_parser!(u32).range(..=i64::from(kuryr_records::LARGEST_POOL)))]
        size: u32,
        #[command(flatten)]
        wait: Wait,
    },
    /// Delete the nodes' idle ports and keep none, until `reset`
    Drain {
        #[command(flatten)]
        nodes: Nodes,
        #[command(flatten)]
        wait: Wait,
    },
    /// Let the nodes' stocks follow the configuration and demand again
    Reset {
        #[command(flatten)]
        nodes: Nodes,
    },
}

#[derive(Debug, Args)]
pub struct Nodes {
    /// All nodes if none is named
    #[arg(value_name = "NODE")]
    pub names: Vec<String>,
}

#[derive(Debug, Args)]
pub struct Wait {
    /// Stop waiting after this long with no progress; 0 does not wait
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub timeout: u64,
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
    let matches = Cli::command().get_matches_from(args);
    let mut command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    if let Command::Watcher(args)
    | Command::IpamPort(args)
    | Command::Lb(args)
    | Command::Policy(args)
    | Command::Agent(args)
    | Command::Controller(args)
    | Command::Uninstall(UninstallArgs { config: args, .. })
    | Command::CheckConfig(args) = &mut command
        && let Some((_, matches)) = matches.subcommand()
    {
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
}
