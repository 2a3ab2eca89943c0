//! The gRPC API, generated from `kuryr/v1/*.proto`.

tonic::include_proto!("kuryr.v1");

/// The encoded descriptors, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Where the agent listens, unless `runtime_dir` is changed.
pub const AGENT_SOCKET: &str = "/run/kuryr/agent/grpc.sock";
