//! The arguments of `kuryr pool`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Output;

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
    /// Let the nodes' pools follow the configuration and demand again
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
