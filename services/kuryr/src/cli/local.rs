//! What other commands and the manifests run inside a pod. None of it is for people, and any release may change it.

use clap::{Subcommand, ValueEnum};

#[derive(Debug, Subcommand)]
pub enum Local {
    /// The startup probe
    Started,
    /// The agent's failed connections, one JSON object a line; with --follow, until the input ends
    Flows {
        #[arg(long)]
        namespace: String,
        #[arg(long)]
        pod: String,
        #[arg(long)]
        follow: bool,
    },
    /// The ports that the agent has wired, as JSON
    Ports,
    /// One sweep of this host's replica, as JSON
    Sweep { service: String, max_orphans: u32 },
    /// Answer the calls below
    Echo,
    /// Make one call, and fail with the reason
    Call { kind: CallKind, target: String },
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum CallKind {
    Tcp,
    /// A datagram as large as the link's MTU, there and back
    FullSize,
    Dns,
}
