//! The arguments of the commands that look at connections.

use clap::Args;

use super::OperatorArgs;

#[derive(Debug, Args)]
pub struct ExplainArgs {
    /// [NAMESPACE/]POD, an address, node:NAME, or port:NAME for a VM's Neutron port (or its ID)
    pub from: String,
    /// The same, or service:[NAMESPACE/]NAME
    pub to: String,
    /// Such as 80, 53/UDP, or a port's name
    #[arg(value_name = "PORT[/PROTOCOL]")]
    pub port: String,
    /// For names without one; by default that of the kubeconfig's context
    #[arg(short, long)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub operator: OperatorArgs,
}

#[derive(Debug, Args)]
pub struct FlowsArgs {
    /// Only those of this namespace's pods
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// Only those of this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub pod: Option<String>,
    /// Only those of this node's pods
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Go on with each new failure; `-o json` then gives one object a line
    #[arg(short, long)]
    pub follow: bool,
    #[command(flatten)]
    pub operator: OperatorArgs,
}

#[derive(Debug, Args)]
pub struct ConnectivityArgs {
    /// The server's node, and then the other client's; by default the first two that take pods
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',')]
    pub nodes: Vec<String>,
    /// Make no load balancer and no floating IP, as when this machine cannot reach the external network
    #[arg(long)]
    pub no_floating_ip: bool,
    /// How long each check may go on failing; six times this for pods and the load balancer to come up
    #[arg(long, value_name = "TIME", default_value = "20s")]
    pub timeout: jiff::SignedDuration,
    #[command(flatten)]
    pub operator: OperatorArgs,
}
